"""Anthropic's Messages protocol: the replies."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from covo_fsm.errors import TransportError
from covo_fsm.messages import Usage
from covo_fsm.model import Delta, Finish, FinishReason, ReplyItem
from covo_fsm.providers.calls import Call
from covo_fsm.providers.failures import Failed
from covo_fsm.providers.layout import Block, call_mark, kept_whole, text_mark, without
from covo_fsm.providers.reader import (
    BREAK,
    NO_CALL,
    RESTARTED,
    Reader,
    arguments_text,
    count,
    decoder,
    text_of,
)
from covo_fsm.providers.wire import present
from covo_fsm.tools.reading import read_json

FINISH_REASONS: dict[str, FinishReason] = {
    "end_turn": "stop",
    "tool_use": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
    "pause_turn": "pause",
    "compaction": "pause",
    "schema_enforcement_failed": "malformed",
}
OFF_SCHEMA = "it does not fit the schema of the output, or of the tool that it calls"


class _Message(Struct, gc=False):
    id: Any = None
    model: Any = None
    content: list[Block] | None = None
    stop_reason: str | None = None
    usage: dict[str, Any] | None = None
    error: Any = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int = 0
    delta: Block | None = None
    content_block: Block | None = None
    message: _Message | None = None
    usage: dict[str, Any] | None = None
    error: Any = None


_parse_event, _parse_message = decoder(_Event), decoder(_Message)


class _Open:
    """A block, and the pieces of its fields so far."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.kind = block["type"]
        self.length = 0
        self.call: Call | None = None
        self.after_break = False
        self.pieces: dict[str, list[str]] = {}


class AnthropicReader(Reader):
    def __init__(self, origin: str) -> None:
        super().__init__(origin)
        self._blocks: dict[int, _Open] = {}
        self._counts: dict[str, Any] = {}
        self._stop_reason: str | None = None
        self._has_text = self._needs_break = False

    def event(self, data: bytes) -> Sequence[ReplyItem] | None:
        event = _parse_event(data)
        if event.type == "content_block_delta":
            return self._continue(event.index, event.delta or {})
        if event.error:
            raise Failed(event.error)
        if event.type == "content_block_start":
            return self._start(event.index, event.content_block or {})
        if event.type == "message_start" and event.message:
            return self._read_message(event.message)
        if event.type == "message_delta":
            self._note_stop(text_of((event.delta or {}).get("stop_reason")))
            return [self._usage(event.usage)]
        self.done = event.type == "message_stop"
        return None

    def whole(self, body: bytes) -> Sequence[ReplyItem]:
        message = _parse_message(body)
        if message.error:
            raise Failed(message.error)
        if message.content is None:
            raise ValueError("it has no content")
        self.done = True
        return self._read_message(message)

    def _note_stop(self, reason: str | None) -> None:
        """A later reason must not hide that the reply was cut."""
        if reason and FINISH_REASONS.get(self._stop_reason or "end_turn") in ("stop", "pause"):
            self._stop_reason = reason

    def _read_message(self, message: _Message) -> list[ReplyItem]:
        self.identify(message.id, message.model)
        self._note_stop(message.stop_reason)
        blocks = enumerate(message.content or ())
        return [
            *(d for n, block in blocks for d in self._start(n, block)),
            self._usage(message.usage),
        ]

    def _start(self, index: int, block: Block) -> Sequence[Delta]:
        if index in self._blocks:
            raise TransportError(RESTARTED, retryable=True)
        self._blocks[index] = opened = _Open(block)
        if opened.kind not in ("text", "thinking", "redacted_thinking"):
            self._needs_break = self._has_text
        if opened.kind == "tool_use":
            opened.call = self.calls.begin(text_of(block.get("id")), text_of(block["name"]))
            return self.calls.add(opened.call, arguments_text(block.get("input")))
        deltas = []
        if opened.kind == "text":
            opened.after_break, self._needs_break, self._has_text = self._needs_break, False, True
            deltas += [Delta("text", BREAK)] * opened.after_break
        if opened.kind in ("text", "thinking") and (text := text_of(block.get(opened.kind))):
            opened.length = len(text)
            deltas.append(Delta(opened.kind, text))
        return deltas

    def _continue(self, index: int, delta: Block) -> Sequence[Delta] | None:
        opened = self._blocks[index]
        if opened.kind == "text" and "text" in delta:
            opened.length += len(text := text_of(delta["text"]))
            return (Delta("text", text),) if text else None
        if opened.call and "partial_json" in delta:
            text = text_of(delta["partial_json"])
            return self.calls.add(opened.call, text) if text else None
        if not any(without(delta, "type").values()):
            return None
        for field, value in delta.items():
            if field == "citation":
                opened.block["citations"] = opened.block.get("citations") or []
                opened.block["citations"].append(value)
            elif field != "type" and isinstance(value, str):
                opened.pieces.setdefault(field, []).append(value)
        thinking = text_of(delta.get("thinking"))
        return (Delta("thinking", thinking),) if thinking else ()

    def _usage(self, usage: dict[str, Any] | None) -> Usage:
        counts = self._counts = self._counts | present(usage or {})  # later ones replace, not add
        read = count(counts.get("cache_read_input_tokens"))
        written = count(counts.get("cache_creation_input_tokens"))
        thinking = count((counts.get("output_tokens_details") or {}).get("thinking_tokens"))
        given = count(counts.get("input_tokens")) + read + written
        searches = count((counts.get("server_tool_use") or {}).get("web_search_requests"))
        return Usage(given, count(counts.get("output_tokens")), read, written, thinking, searches)

    def finish(self) -> Finish | None:
        if not self.done or not self._stop_reason:
            return None
        reason = FINISH_REASONS.get(self._stop_reason, "filter")
        for opened in self._blocks.values():
            self.cite(opened.block.get("citations"))
        if reason not in ("stop", "pause", "malformed"):
            return Finish(reason, "" if reason == "refusal" else self._stop_reason)
        layout = []
        for opened in self._blocks.values():
            block = opened.block
            for field, pieces in opened.pieces.items():
                if field != "partial_json":
                    block[field] = text_of(block.get(field)) + "".join(pieces)
                elif text := "".join(pieces):
                    block["input"] = read_json(text)
            if opened.after_break:  # a block of its own, which is left out as it is blank
                layout.append(text_mark(len(BREAK), {}))
            if opened.kind == "text":
                layout.append(text_mark(opened.length, without(block, "type", "text")))
            elif opened.kind == "tool_use":
                layout.append(call_mark(without(block, "type", "id", "name", "input")))
            elif opened.kind != "thinking" or block.get("signature"):
                layout.append(kept_whole(block))
        native = self.native(layout)
        if self._stop_reason == "tool_use" and not self.calls.all:
            return Finish("malformed", NO_CALL, native)
        return Finish(reason, OFF_SCHEMA if reason == "malformed" else "", native)
