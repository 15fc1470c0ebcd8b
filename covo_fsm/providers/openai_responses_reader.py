"""OpenAI's Responses protocol: the replies."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from covo_fsm.messages import Usage
from covo_fsm.model import Delta, DeltaKind, Finish, ReplyItem
from covo_fsm.providers.failures import Failed
from covo_fsm.providers.layout import Block, call_mark, kept_whole, text_mark, without
from covo_fsm.providers.reader import Reader, arguments_text, count, decoder, text_of

# What each kind of item streams, and the events that bring it.
KINDS: dict[str, DeltaKind] = {
    "message": "text",
    "reasoning": "thinking",
    "function_call": "tool_call",
}
DELTAS = {
    "response.output_text.delta": "message",
    "response.reasoning_summary_text.delta": "reasoning",
    "response.reasoning_text.delta": "reasoning",
    "response.function_call_arguments.delta": "function_call",
}
ENDINGS = {"response.completed", "response.incomplete", "response.failed"}


class _Response(Struct, gc=False):
    status: str | None = None
    output: list[Block] | None = None
    usage: dict[str, Any] | None = None
    incomplete_details: dict[str, Any] | None = None
    error: Any = None


class _Event(Struct, gc=False):
    type: str = ""
    delta: Any = None
    output_index: int | None = None
    item_id: str | None = None
    item: Block | None = None
    response: _Response | None = None
    error: Any = None
    code: Any = None
    message: Any = None


_parse_event, _parse_response = decoder(_Event), decoder(_Response)


class _Item:
    """An output item, and what has been told of it."""

    def __init__(self, index: int, block: Block) -> None:
        self.index = index
        self.block = block
        self.kind = KINDS.get(block["type"])
        self.told: list[str] = []
        self.source = ""
        self.done = False


class ResponsesReader(Reader):
    def __init__(self, origin: str) -> None:
        super().__init__(origin)
        self._items: list[_Item] = []
        self._by_key: dict[object, _Item] = {}  # by output index, item id and call id
        self._finish: Finish | None = None

    def event(self, data: bytes) -> Sequence[ReplyItem]:
        if data == b"[DONE]":
            return ()
        event = _parse_event(data)
        if item_type := DELTAS.get(event.type):
            item = self._by_key.get(
                event.item_id if event.output_index is None else event.output_index
            )
            if item is None or item.kind != KINDS[item_type]:
                return ()  # its text will come with the whole item
            # Reasoning may come both summarised and in full. One telling is enough.
            item.source = item.source or event.type
            if item.source != event.type or not (text := text_of(event.delta)):
                return ()
            item.told.append(text)
            return (Delta(item.kind, text, item.index),)
        if event.type == "error" or event.error:
            raise Failed(event.error or {"message": event.message, "code": event.code})
        if event.type in ("response.output_item.added", "response.output_item.done"):
            return self._read_item(
                event.item or {}, event.output_index, event.type.endswith("done")
            )
        if event.type in ENDINGS and event.response:
            return self._read_response(event.response, event.type.removeprefix("response."))
        return ()

    def whole(self, body: bytes) -> Sequence[ReplyItem]:
        response = _parse_response(body)
        if response.output is None and not response.error:
            raise ValueError("it has no output")
        return self._read_response(response, response.status or "completed")

    def _read_item(self, block: Block, position: int | None, done: bool) -> list[Delta]:
        # llama.cpp gives no output_index, and names a call by its call_id.
        keys = [
            key
            for key in (position, block.get("id"), block.get("call_id"))
            if key not in (None, "")
        ]
        item = self._by_key.get(keys[0]) if keys else None
        deltas = []
        if item is None or item.block["type"] != block["type"]:
            self._items.append(item := _Item(len(self._items), block))
            if item.kind == "tool_call":
                call_id, name = text_of(block.get("call_id")), text_of(block["name"])
                deltas.append(Delta("tool_call", "", item.index, call_id, name))
        self._by_key.update(dict.fromkeys(keys, item))
        if done and not item.done:
            item.block, item.done = block, True
            told, whole = "".join(item.told), _content(block)
            if whole.startswith(told) and item.kind and (rest := whole[len(told) :]):
                item.told.append(rest)
                deltas.append(Delta(item.kind, rest, item.index))
            elif whole and whole != told and item.kind == "tool_call":
                raise ValueError("a call's arguments differ from those that were streamed")
            elif whole and whole != told and item.kind == "text" and whole.split() != told.split():
                raise ValueError("a message's text differs from that which was streamed")
        return deltas

    def _read_response(self, response: _Response, status: str) -> list[ReplyItem]:
        if response.status in ("failed", "cancelled"):  # whatever its event is called
            status = response.status
        if response.error or status not in ("completed", "incomplete"):
            raise Failed(response.error or f"the response is {status}")
        self.done = True
        items: list[ReplyItem] = []
        # An item's own `done` counts: its encrypted content differs from the one in here.
        if not self._items or not all(item.done for item in self._items):
            self._by_key |= dict(enumerate(self._items))
            for position, block in enumerate(response.output or ()):
                items += self._read_item(block, position, done=True)
        else:  # items of a type may be missing from the stream, and be only here
            streamed = Counter(item.block["type"] for item in self._items)
            for block in response.output or ():
                streamed[block["type"]] -= 1
                if streamed[block["type"]] < 0 and block["type"] in ("message", "function_call"):
                    items += self._read_item(block, None, done=True)
        usage = response.usage or {}
        given, made = (
            usage.get("input_tokens_details") or {},
            usage.get("output_tokens_details") or {},
        )
        counts = usage.get("input_tokens"), usage.get("output_tokens"), given.get("cached_tokens")
        more = given.get("cache_write_tokens"), made.get("reasoning_tokens")
        self._finish = self._ending(response, "incomplete" in (status, response.status))
        return [*items, Usage(*map(count, (*counts, *more)))]

    def _ending(self, response: _Response, incomplete: bool) -> Finish:
        if incomplete or any(
            item.done and item.block.get("status") == "incomplete" and item.kind
            for item in self._items
        ):
            reason = text_of((response.incomplete_details or {}).get("reason"))
            return Finish("length" if reason in ("max_output_tokens", "") else "filter", reason)
        layout = []
        for item in self._items:
            if item.kind == "text":
                for part in item.block.get("content") or ():
                    if part.get("type") == "refusal":
                        return Finish("refusal", text_of(part.get("refusal")))
                rest = without(item.block, "type", "role", "content")
                layout.append(text_mark(sum(map(len, item.told)), rest))
            elif item.kind == "tool_call":
                layout.append(
                    call_mark(without(item.block, "type", "call_id", "name", "arguments"))
                )
            elif item.done:
                layout.append(kept_whole(without(item.block)))
        return Finish(native=self.native(layout))

    def finish(self) -> Finish | None:
        return self._finish


def _content(block: Block) -> str:
    if block["type"] == "function_call":
        return arguments_text(block.get("arguments"))
    parts = (block.get("summary") or block.get("content")) if block["type"] in KINDS else None
    return "".join(text_of(part.get("text")) for part in parts or ())
