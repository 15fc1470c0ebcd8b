"""OpenAI's Responses protocol: the requests. Every request carries the whole history."""

import re

from covo_fsm._support.json import dumps
from covo_fsm.errors import UnsupportedContent, UsageError
from covo_fsm.messages import AssistantMessage, Image, Message, Part, ToolCall, UserMessage
from covo_fsm.model import ModelRequest, ToolSpec
from covo_fsm.providers import schemas
from covo_fsm.providers.layout import Block, laid_out
from covo_fsm.providers.openai_responses_reader import (
    ResponsesReader,
)
from covo_fsm.providers.protocol import Wire, array, fitting_id, fitting_name, request_body, spliced

CALL_ID = re.compile(r".{1,64}")
REASONING_MODEL = re.compile(r"(o[0-9]|gpt-[5-9])(?!.*chat)")


class ResponsesWire(Wire):
    name = "openai-responses"
    reader = ResponsesReader

    def path(self) -> tuple[str, str]:
        return "/responses", ""

    def body(self, request: ModelRequest) -> bytes:
        settings, choice, output = request.settings, request.tool_choice, request.output
        if settings.stop:
            raise UsageError("the Responses API has no stop sequences; leave `stop` out")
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
        reasons = effort or REASONING_MODEL.match(self.model)  # others refuse to be asked
        fields = {
            "model": self.model,
            "instructions": schemas.instructions(request, schema) or None,
            "input": array(list(filter(None, self.encoded(request.messages)))),
            "stream": self.streaming,
            "tools": array(tools) if tools else None,
            "tool_choice": {"type": "function", "name": choice} if named else choice,
            "parallel_tool_calls": settings.parallel_tool_calls if tools else None,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "max_output_tokens": settings.max_tokens,
            "reasoning": {"effort": effort, "summary": "auto"} if effort else None,
            "include": ["reasoning.encrypted_content"] if reasons else None,
            "text": text,
        }
        return request_body(fields, request)

    def encode(self, message: Message) -> bytes:
        """A message's items."""
        if isinstance(message, AssistantMessage):
            return spliced(
                filter(None, (_item(*each) for each in laid_out(message, self.native(message))))
            )
        if isinstance(message, UserMessage):
            content = message.content
            return dumps(
                {
                    "role": "user",
                    "content": content if isinstance(content, str) else list(map(_part, content)),
                }
            )
        parts = [_part(part) for part in (message.text, *message.attachments) if part]
        result = {
            "type": "function_call_output",
            "call_id": fitting_id(message.call_id, CALL_ID),
            "output": parts if message.attachments else message.text,
        }
        return dumps(result)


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
        return {"type": "message", "role": "assistant", "content": value, **rest} if value else None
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
    described = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return dumps({"type": "function", **described, "strict": False})
