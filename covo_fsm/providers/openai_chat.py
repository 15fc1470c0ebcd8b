"""OpenAI's Chat Completions protocol: the requests."""

import re
from collections.abc import Sequence
from typing import Any

from attrs import evolve

from covo_fsm._support.json import dumps
from covo_fsm.errors import UnsupportedContent
from covo_fsm.messages import AssistantMessage, File, Image, Message, Part, ToolResult, UserMessage
from covo_fsm.model import ModelRequest, ToolSpec
from covo_fsm.providers import schemas
from covo_fsm.providers.http import HttpProvider
from covo_fsm.providers.openai_chat_reader import ChatReader
from covo_fsm.providers.schema_drafts import current
from covo_fsm.providers.vendors import NEW_LIMIT
from covo_fsm.providers.wire import (
    Wire,
    array,
    fitting_id,
    fitting_name,
    present,
    prompt,
    prompts_joined,
    spliced,
)

AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3"}
NO_REPLY = "(no reply)"  # several servers refuse an empty one


class ChatWire(Wire):
    name = "openai-chat"
    reader = ChatReader
    maker = "openai"
    lacks = ("thinking_budget",)

    def path(self) -> tuple[str, str]:
        return "/chat/completions", ""

    def fields(self, request: ModelRequest) -> dict[str, Any]:
        if request.reformatting and not (
            self.vendor.json_schema and self.vendor.json_schema_with_tools
        ):
            request = evolve(request, tools=())
        settings, vendor, choice = request.settings, self.vendor, request.tool_choice
        system, response_format = self._output_mode(request)
        messages = self.conversation(request.messages, self._messages)
        if system:
            messages.insert(0, dumps({"role": "system", "content": system}))
        tools = self.each_once(request.tools, _tool)
        named = choice not in (None, "auto", "none", "required")
        return {
            "model": self.model,
            "messages": array(messages),
            "stream": self.streaming,
            "stream_options": (
                {"include_usage": True} if self.streaming and vendor.asks_for_usage else None
            ),
            "tools": array(tools) if tools else None,
            "tool_choice": {"type": "function", "function": {"name": choice}} if named else choice,
            "parallel_tool_calls": settings.parallel_tool_calls if tools else None,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            NEW_LIMIT if self.family.reasons else vendor.token_limit: settings.max_tokens,
            "stop": settings.stop,
            vendor.seed: settings.seed,
            "response_format": response_format,
            "reasoning_effort": settings.reasoning_effort,
        }

    def _output_mode(self, request: ModelRequest) -> tuple[str, dict[str, Any] | None]:
        """The system prompt and the `response_format`: one of them asks for the typed output."""
        output, vendor = request.output, self.vendor
        if output is None or (request.tools and not vendor.json_schema_with_tools):
            return schemas.instructions(request, False), None
        if not vendor.json_schema:
            any_json = None if request.tools else {"type": "json_object"}
            return schemas.instructions(request, False), any_json
        strict = schemas.fitted(output, schemas.OPENAI)
        mode = {
            "name": output.name,
            "schema": strict or current(output.schema),
            "strict": bool(strict),
        }
        system = schemas.instructions(request, vendor.shows_schema)
        return system, {"type": "json_schema", "json_schema": mode}

    def _messages(self, messages: Sequence[Message]) -> list[bytes]:
        encoded = self.encoded(messages)
        if not self.vendor.user_after_result or tuple in map(type, encoded):
            encoded = _after_results(messages, encoded, self.vendor.user_after_result)
        return prompts_joined(encoded, "text")

    def _id(self, id: str) -> str:
        return fitting_id(id, re.compile(self.vendor.call_id))

    def encode(self, message: Message) -> Any:
        """A message's JSON. A result with attachments also gives the parts that must follow."""
        if isinstance(message, AssistantMessage):
            return dumps(self._assistant(message))
        if isinstance(message, UserMessage):
            content = message.content
            parts = content if isinstance(content, str) else list(map(self._part, content))
            return prompt(dumps(parts))
        text = message.text or ("See the next message." if message.attachments else "")
        result = dumps({"role": "tool", "tool_call_id": self._id(message.call_id), "content": text})
        if not message.attachments:
            return result
        parts = [self._part(p) for p in (f"From the call {message.call_id}:", *message.attachments)]
        return result, spliced(parts)

    def _part(self, part: Part) -> dict[str, Any]:
        if self.vendor.document_url and isinstance(part, File):
            return {"type": "document_url", "document_url": part.uri}
        return _part(part)

    def _assistant(self, message: AssistantMessage) -> dict[str, Any]:
        echo = self.native(message) or {}
        calls = [
            present(
                {
                    "id": self._id(call.id),
                    "type": "function",
                    "function": {
                        "name": fitting_name(call.name),
                        "arguments": dumps(call.arguments).decode(),
                    },
                    "extra_content": echo.get("calls", {}).get(str(index)),
                }
            )
            for index, call in enumerate(message.tool_calls)
        ]
        text = message.text
        if "think_tags" in echo and "field" not in echo:  # it goes back where it came from
            text = f"<think>{message.thinking}</think>\n\n{text}"
        wire: dict[str, Any] = {"role": "assistant", "content": text or NO_REPLY}
        if calls:
            wire |= {"content": text or None, "tool_calls": calls}
            if self.vendor.reasoning_with_calls:
                wire["reasoning_content"] = ""
        wire |= {key: echo[key] for key in ("reasoning_details", "extra_content") if key in echo}
        if "field" in echo and "reasoning_details" not in echo and self.vendor.echoes_reasoning:
            wire[echo["field"]] = message.thinking
        return wire


def _after_results(
    messages: Sequence[Message], encoded: list[Any], user_may_follow: bool
) -> list[bytes]:
    """A tool message holds text alone, so attachments follow their batch as a user message."""
    placed, parts = [], []
    for message, item, following in zip(messages, encoded, [*messages[1:], None], strict=True):
        if isinstance(item, tuple):
            item, more = item
            parts.append(more)
        placed.append(item)
        if not isinstance(message, ToolResult) or isinstance(following, ToolResult):
            continue
        if not user_may_follow and (parts or isinstance(following, UserMessage)):
            placed.append(dumps({"role": "assistant", "content": "OK"}))
        if parts:
            placed.append(prompt(dumps(array(parts))))
            parts = []
    return placed


def _part(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.uri}}
    if part.url:
        raise UnsupportedContent("Chat Completions takes no File by URL; pass its bytes")
    if part.media_type in AUDIO_FORMATS:
        audio = {"data": part.base64, "format": AUDIO_FORMATS[part.media_type]}
        return {"type": "input_audio", "input_audio": audio}
    if part.media_type != "application/pdf":
        raise UnsupportedContent(f"Chat Completions takes no File of type {part.media_type}")
    return {"type": "file", "file": {"filename": part.name or "file.pdf", "file_data": part.uri}}


def _tool(tool: ToolSpec) -> bytes:
    parameters = schemas.parameters(tool, schemas.OPENAI)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return dumps({"type": "function", "function": function})


class OpenAIChat(HttpProvider):
    """OpenAI's Chat Completions API, or any server that speaks it."""

    wire_class = ChatWire
    default_vendor = "openai"
