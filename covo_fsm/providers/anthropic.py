"""Anthropic's Messages protocol: the requests."""

import re
from typing import Any

from covo_fsm._support.json import dumps
from covo_fsm.errors import UnsupportedContent
from covo_fsm.messages import (
    AssistantMessage,
    Image,
    Message,
    Part,
    ToolCall,
    UserMessage,
)
from covo_fsm.model import ModelRequest, ToolSpec
from covo_fsm.providers import schemas
from covo_fsm.providers.anthropic_reader import (
    AnthropicReader,
)
from covo_fsm.providers.layout import Block, laid_out
from covo_fsm.providers.protocol import (
    Wire,
    array,
    by_role,
    fitting_id,
    fitting_name,
    present,
    request_body,
    spliced,
)

VERSION = "2023-06-01"
MAX_TOKENS = 8192  # the API has no default
CALL_ID = re.compile(r"[A-Za-z0-9_-]+")


class AnthropicWire(Wire):
    name = "anthropic"
    reader = AnthropicReader

    def path(self) -> tuple[str, str]:
        return "/messages" if self.origin.endswith("/v1") else "/v1/messages", ""

    def headers(self, key: str) -> dict[str, str]:
        return present({"anthropic-version": VERSION, "x-api-key": key or None})

    def body(self, request: ModelRequest) -> bytes:
        settings = request.settings
        tools = self.each_once(request.tools, _tool)
        schema = request.output and schemas.fitted(request.output, schemas.ANTHROPIC)
        output = {
            "effort": settings.reasoning_effort,
            "format": {"type": "json_schema", "schema": schema} if schema else None,
        }
        thinking: dict[str, Any] | None = (
            {"type": "adaptive"} if settings.reasoning_effort else None
        )
        if (budget := settings.thinking_budget) is not None:
            thinking = (
                {"type": "enabled", "budget_tokens": budget} if budget else {"type": "disabled"}
            )
        # Writing to the cache costs extra, so a lone question is not cached unless asked.
        cache = bool(tools or request.messages[1:]) if settings.cache is None else settings.cache
        fields = {
            "model": self.model,
            "max_tokens": settings.max_tokens or MAX_TOKENS + (budget or 0),
            "system": schemas.instructions(request, schema) or None,
            "messages": by_role(self.encoded(request.messages), b"content"),
            "stream": self.streaming,
            "tools": array(tools) if tools else None,
            "tool_choice": _tool_choice(request) if tools else None,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "stop_sequences": settings.stop,
            "thinking": thinking,
            "output_config": present(output) or None,
            "cache_control": {"type": "ephemeral"} if cache else None,
        }
        return request_body(fields, request)

    def encode(self, message: Message) -> tuple[bytes, bytes]:
        """A message's role, and its blocks."""
        if isinstance(message, AssistantMessage):
            blocks = [
                _block(value, rest) for value, rest in laid_out(message, self.native(message))
            ]
            return b"assistant", spliced(filter(None, blocks))
        if isinstance(message, UserMessage):
            if not (content := spliced(filter(None, map(_part, message.parts)))):
                raise UnsupportedContent("Anthropic takes no prompt that is only blank text")
            return b"user", content
        parts = list(filter(None, map(_part, (message.text, *message.attachments))))
        result = {
            "type": "tool_result",
            "tool_use_id": fitting_id(message.call_id, CALL_ID),
            "content": parts if message.attachments else message.text or "(no output)",
            "is_error": message.is_error,
        }
        return b"user", spliced([result])


def _block(value: str | ToolCall | None, rest: Block) -> Block | None:
    if isinstance(value, ToolCall):
        call = {"id": fitting_id(value.id, CALL_ID), "name": fitting_name(value.name)}
        return {"type": "tool_use", **call, "input": value.arguments, **rest}
    if value is None:
        return rest
    return {"type": "text", "text": value, **rest} if value.strip() else None  # or it is refused


def _part(part: Part) -> Block | None:
    if isinstance(part, str):
        return _block(part, {})
    kind = "image" if isinstance(part, Image) else "document"
    media_type = part.media_type or ""
    source: Block = {"type": "base64", "media_type": media_type, "data": part.base64}
    if kind == "document" and media_type.startswith("text/") and part.data is not None:
        try:
            source = {
                "type": "text",
                "media_type": "text/plain",
                "data": part.data.decode("utf-8-sig"),
            }
        except UnicodeError:
            raise UnsupportedContent("Anthropic takes a text File only in UTF-8") from None
    elif kind == "document" and media_type not in ("", "application/pdf"):
        how = " by URL" if part.url else ""
        raise UnsupportedContent(f"Anthropic takes no File of type {media_type}{how}")
    if part.url and not part.url.lower().startswith(("https://", "http://")):
        raise UnsupportedContent(f"Anthropic takes no {kind} URL but http(s); pass its bytes")
    return {"type": kind, "source": {"type": "url", "url": part.url} if part.url else source}


def _tool(tool: ToolSpec) -> bytes:
    return dumps(
        {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
    )


def _tool_choice(request: ModelRequest) -> Block | None:
    choice = request.tool_choice or "auto"
    kind = {"auto": "auto", "none": "none", "required": "any"}.get(choice)
    chosen: Block = {"type": kind} if kind else {"type": "tool", "name": choice}
    if request.settings.parallel_tool_calls is False and kind != "none":
        chosen["disable_parallel_tool_use"] = True
    return None if chosen == {"type": "auto"} else chosen
