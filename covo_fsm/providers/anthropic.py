"""Anthropic's Messages protocol: the requests."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import quote

from covo_fsm._support.json import dumps
from covo_fsm.errors import UnsupportedContent
from covo_fsm.messages import AssistantMessage, Image, Message, Part, ToolCall, UserMessage
from covo_fsm.model import ModelRequest, ModelSettings, ToolSpec
from covo_fsm.providers import schemas
from covo_fsm.providers.anthropic_reader import AnthropicReader
from covo_fsm.providers.http import HttpProvider
from covo_fsm.providers.layout import Block, laid_out
from covo_fsm.providers.wire import (
    Wire,
    array,
    by_role,
    fitting_id,
    fitting_name,
    merged,
    present,
    spliced,
)

VERSION = "2023-06-01"
VERTEX_VERSION = "vertex-2023-10-16"
MAX_TOKENS = 8192  # the API has no default
CALL_ID = re.compile(r"[A-Za-z0-9_-]+")
THINKING = ("thinking", "redacted_thinking")
# A bound block is refused once anything before it has changed, unless we ask to have it dropped.
DROP_STALE = {"prefix_mismatch_behavior": "drop_block"}
BINDING_BETA = "thinking-binding-controls-2026-08-01"

# A role and its blocks; or a reply's blocks, not yet encoded, if they depend on another reply.
Encoded = tuple[bytes, bytes] | list[Block]


class AnthropicWire(Wire):
    name = "anthropic"
    reader = AnthropicReader
    maker = "anthropic"
    key_header = "x-api-key"
    lacks = ("seed",)

    def path(self) -> tuple[str, str]:
        if self.vendor.cloud == "vertex":
            method = "streamRawPredict" if self.streaming else "rawPredict"
            return f"/publishers/anthropic/models/{quote(self.model, safe='@')}:{method}", ""
        return "/messages" if self.address.endswith("/v1") else "/v1/messages", ""

    def headers(self, key: str, users: dict[str, str]) -> dict[str, str]:
        headers = {"anthropic-version": VERSION} | super().headers(key, users)
        betas = headers.get("anthropic-beta", "")
        if self.family.binds_thinking and BINDING_BETA not in betas:
            headers["anthropic-beta"] = f"{betas},{BINDING_BETA}".lstrip(",")
        return headers

    def fields(self, request: ModelRequest) -> dict[str, Any]:
        settings, family = request.settings, self.family
        tools = self.each_once(request.tools, _tool)
        schema = None
        if request.output and family.json_schema and self.vendor.json_schema:
            schema = schemas.fitted(request.output, schemas.ANTHROPIC)
        output = {
            "effort": None if settings.reasoning_effort == "none" else settings.reasoning_effort,
            "format": {"type": "json_schema", "schema": schema} if schema else None,
        }
        thinking = self._thinking(settings)
        max_tokens = family.max_tokens or MAX_TOKENS + (settings.thinking_budget or 0)
        system = schemas.instructions(request, schema)
        # Writing to the cache costs extra, so a lone question is not cached unless asked.
        cache = (
            bool(tools or len(request.messages) > 1) if settings.cache is None else settings.cache
        )
        on_vertex = self.vendor.cloud == "vertex"
        return {
            "model": None if on_vertex else self.model,
            "anthropic_version": VERTEX_VERSION if on_vertex else None,
            "max_tokens": settings.max_tokens or max_tokens,
            "system": system if system.strip() else None,
            "messages": array(self._messages(request, thinking)),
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

    def _thinking(self, settings: ModelSettings) -> Block | None:
        effort, budget = settings.reasoning_effort, settings.thinking_budget
        if budget:
            return {"type": "enabled", "budget_tokens": budget}
        if budget == 0 or effort == "none":
            return {"type": self.family.thinking_off}
        options = {
            "display": "summarized" if effort else None,
            "block_binding": DROP_STALE if self.family.binds_thinking else None,
        }
        return {"type": "adaptive", **present(options)} if any(options.values()) else None

    def _messages(self, request: ModelRequest, thinking: Block | None) -> list[bytes]:
        extra, form = request.settings.extra, ""
        if self.family.binds_thinking:
            thinking = merged(thinking, extra.get("thinking", {}))
            if "block_binding" not in (thinking or ()):  # as when thinking is off: so we drop them
                form = " unthinking"

        def turns(messages: Sequence[Message]) -> list[bytes]:
            encoded = self.encoded(messages)
            if form:
                encoded = self.each_once(messages, self._unthinking, form)
            if list in map(type, encoded):
                encoded = _paired(messages, encoded, bool(extra.keys() & {"tools", "mcp_servers"}))
            return by_role(encoded, b"content")

        return self.conversation(request.messages, turns, form)

    def stands_alone(self, reply: Message) -> bool:
        return not isinstance(self.encoded([reply])[0], list)

    def _unthinking(self, message: Message) -> Encoded:
        if isinstance(message, AssistantMessage):
            return _reply([b for b in self._blocks(message) if b["type"] not in THINKING])
        return self.encode(message)

    def _blocks(self, message: AssistantMessage) -> list[Block]:
        pieces = laid_out(message, self.native(message))
        return [block for piece in pieces if (block := _block(*piece))]

    def encode(self, message: Message) -> Encoded:
        if isinstance(message, AssistantMessage):
            return _reply(self._blocks(message))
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


def _reply(blocks: list[Block]) -> Encoded:
    return blocks if _unpaired(blocks) else _spoken(blocks)


def _spoken(blocks: list[Block]) -> tuple[bytes, bytes]:
    while blocks and blocks[-1]["type"] in THINKING:  # a message may not end in it
        blocks.pop()
    return b"assistant", spliced(blocks)


def _server_call(block: Block) -> str:
    """The id of the call, if a block is a call to one of Anthropic's own tools, or its result."""
    is_call = str(block["type"]).endswith("_tool_use")
    return str(block.get("id" if is_call else "tool_use_id", ""))


def _unpaired(blocks: Iterable[Block]) -> set[str]:
    counts = Counter(filter(None, map(_server_call, blocks)))
    return {id for id, count in counts.items() if count == 1}


def _paired(messages: Sequence[Message], encoded: list[Any], has_server_tools: bool) -> list[Any]:
    """Leave out each server's call that has no result, and each result that has no call.

    A result may come in the reply after its call's, so the last reply's calls may still wait.
    """
    lone = _unpaired(block for each in encoded if isinstance(each, list) for block in each)
    last = max(n for n, message in enumerate(messages) if message.role != "tool")
    if isinstance(encoded[last], list) and (has_server_tools or last == len(encoded) - 1):
        lone -= {str(block.get("id")) for block in encoded[last]}
    return [
        _spoken([block for block in each if _server_call(block) not in lone])
        if isinstance(each, list)
        else each
        for each in encoded
    ]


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
    schema = schemas.parameters(tool, schemas.ANTHROPIC)
    return dumps({"name": tool.name, "description": tool.description, "input_schema": schema})


def _tool_choice(request: ModelRequest) -> Block | None:
    choice = request.tool_choice or "auto"
    kind = {"auto": "auto", "none": "none", "required": "any"}.get(choice)
    chosen: Block = {"type": kind} if kind else {"type": "tool", "name": choice}
    if request.settings.parallel_tool_calls is False and kind != "none":
        chosen["disable_parallel_tool_use"] = True
    return None if chosen == {"type": "auto"} else chosen


class Anthropic(HttpProvider):
    """Anthropic's Messages API, or any server that speaks it."""

    wire_class = AnthropicWire
    default_vendor = "anthropic"
