"""OpenAI's Responses protocol: the requests. Every request carries the whole history."""

import re
from collections.abc import Sequence
from typing import Any

from covo_fsm._support.json import dumps
from covo_fsm.errors import UnsupportedContent
from covo_fsm.messages import AssistantMessage, Image, Message, Part, ToolCall, UserMessage
from covo_fsm.model import ModelRequest, ToolSpec
from covo_fsm.providers import schemas
from covo_fsm.providers.http import HttpProvider
from covo_fsm.providers.layout import Block, Piece, laid_out, without
from covo_fsm.providers.openai_responses_reader import ResponsesReader
from covo_fsm.providers.wire import (
    Wire,
    array,
    fitting_id,
    fitting_name,
    prompt,
    prompts_joined,
    spliced,
)

CALL_ID = re.compile(r".{1,64}")
ENCRYPTED_REASONING = array([b'"reasoning.encrypted_content"'])


class ResponsesWire(Wire):
    name = "openai-responses"
    reader = ResponsesReader
    maker = "openai"
    lacks = ("stop", "seed", "thinking_budget")

    def path(self) -> tuple[str, str]:
        return "/responses", ""

    def fields(self, request: ModelRequest) -> dict[str, Any]:
        settings, choice, output = request.settings, request.tool_choice, request.output
        tools = self.each_once(request.tools, _tool)
        schema = output and schemas.fitted(output, schemas.OPENAI)
        text = None
        if output and schema:
            text = {
                "format": {
                    "type": "json_schema",
                    "name": output.name,
                    "schema": schema,
                    "strict": True,
                }
            }
        effort = settings.reasoning_effort
        named = choice not in (None, "auto", "none", "required")
        return {
            "model": self.model,
            "instructions": schemas.instructions(request, schema) or None,
            "input": array(self.conversation(request.messages, self._items)),
            "stream": self.streaming,
            "store": False,
            "tools": array(tools) if tools else None,
            "tool_choice": {"type": "function", "name": choice} if named else choice,
            "parallel_tool_calls": settings.parallel_tool_calls if tools else None,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "max_output_tokens": settings.max_tokens,
            "reasoning": {"effort": effort, "summary": "auto"} if effort else None,
            "include": ENCRYPTED_REASONING if effort or self.family.reasons else None,
            "text": text,
        }

    def _items(self, messages: Sequence[Message]) -> list[bytes]:
        return prompts_joined(list(filter(None, self.encoded(messages))), "input_text")

    def encode(self, message: Message) -> bytes:
        """A message's items."""
        if isinstance(message, AssistantMessage):
            pieces = _returnable(list(laid_out(message, self.native(message))))
            return spliced(filter(None, (_item(*each) for each in pieces)))
        if isinstance(message, UserMessage):
            content = message.content
            return prompt(dumps(content if isinstance(content, str) else list(map(_part, content))))
        parts = [_part(part) for part in (message.text, *message.attachments) if part]
        result = {
            "type": "function_call_output",
            "call_id": fitting_id(message.call_id, CALL_ID),
            "output": parts if message.attachments else message.text,
        }
        return dumps(result)


def _returnable(pieces: list[Piece]) -> list[Piece]:
    """A reply's items, less the reasoning that would be refused."""
    while pieces and pieces[-1][1].get("type") == "reasoning":  # it needs the item that followed
        pieces.pop()
    if not any(_is_only_an_id(rest) for _, rest in pieces):
        return pieces
    # Nothing is stored, so the id names nothing. The ids of the other items would ask for it.
    return [(value, without(rest, "id")) for value, rest in pieces if value is not None]


def _is_only_an_id(item: Block) -> bool:
    has_reasoning = item.get("encrypted_content") or item.get("content")
    return item.get("type") == "reasoning" and not has_reasoning


def _item(value: str | ToolCall | None, rest: Block) -> Block | None:
    if isinstance(value, ToolCall):
        call = {"call_id": fitting_id(value.id, CALL_ID), "name": fitting_name(value.name)}
        return {
            "type": "function_call",
            **call,
            "arguments": dumps(value.arguments).decode(),
            **rest,
        }
    if value is None:
        return rest
    if "id" not in rest:
        plain = {"type": "message", "role": "assistant", "content": value}
        return plain | without(rest, "status") if value else None
    # Even when empty: the reasoning before it is refused without it.
    content = [{"type": "output_text", "text": value, "annotations": []}]
    return {
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": content,
        **rest,
    }


def _part(part: Part) -> Block:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if isinstance(part, Image):
        return {"type": "input_image", "image_url": part.uri, "detail": "auto"}
    if (part.media_type or "").startswith(("audio/", "video/")):
        raise UnsupportedContent(f"the Responses API takes no File of type {part.media_type}")
    if part.url:
        return {"type": "input_file", "file_url": part.url}
    from mimetypes import guess_extension

    name = part.name or f"file{guess_extension(part.media_type or '') or ''}"
    return {"type": "input_file", "filename": name, "file_data": part.uri}


def _tool(tool: ToolSpec) -> bytes:
    # Left to itself, the API makes a schema strict, and so every optional parameter required.
    parameters = schemas.parameters(tool, schemas.OPENAI)
    described = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return dumps({"type": "function", **described, "strict": False})


class OpenAIResponses(HttpProvider):
    """OpenAI's Responses API, or any server that speaks it."""

    wire_class = ResponsesWire
    default_vendor = "openai-responses"
