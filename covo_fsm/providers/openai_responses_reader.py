"""OpenAI's Responses protocol: the replies."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from covo_fsm.errors import TransportError
from covo_fsm.messages import Usage
from covo_fsm.model import Delta, DeltaKind, Finish, ReplyItem
from covo_fsm.providers.calls import Call
from covo_fsm.providers.failures import Failed
from covo_fsm.providers.layout import Block, call_mark, kept_whole, text_mark, without
from covo_fsm.providers.reader import (
    BREAK,
    RESTARTED,
    Reader,
    arguments_text,
    count,
    decoder,
    text_of,
)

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
    id: Any = None
    model: Any = None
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
    annotation: Any = None
    response: _Response | None = None
    error: Any = None
    code: Any = None
    message: Any = None


_parse_event, _parse_response = decoder(_Event), decoder(_Response)


class _Item:
    """An output item, and what has been told of it."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.kind = KINDS.get(block["type"])
        self.call: Call | None = None
        self.lead = ""  # a break after an earlier message
        self.told: list[str] = []
        self.source = ""  # the one type of event that tells it in pieces
        self.done = False
        # What follows commentary shows whether it is text or thinking. Until then it is held.
        self.is_held = self.kind == "text" and block.get("phase") == "commentary"
        if self.is_held:
            self.source = "none"


class ResponsesReader(Reader):
    def __init__(self, origin: str) -> None:
        super().__init__(origin)
        self._items: list[_Item] = []
        self._by_key: dict[object, _Item] = {}  # by output index, item id and call id
        self._has_text = False
        self._ending: tuple[_Response, str] | None = None

    def event(self, data: bytes) -> Sequence[ReplyItem] | None:
        if data == b"[DONE]":
            return None
        event = _parse_event(data)
        if item_type := DELTAS.get(event.type):
            if not (text := text_of(event.delta)):
                return None
            item = self._by_key.get(
                event.item_id if event.output_index is None else event.output_index
            )
            if item is None or item.kind != KINDS[item_type]:
                return ()  # its text will come with the whole item
            # Reasoning may come both summarised and in full. One telling is enough.
            item.source = item.source or event.type
            return self._tell(item, text) if item.source == event.type else ()
        if event.type == "error" or event.error:
            raise Failed(event.error or {"message": event.message, "code": event.code})
        if event.type in ("response.output_item.added", "response.output_item.done"):
            return self._read_item(
                event.item or {}, event.output_index, event.type.endswith("done")
            )
        if event.response:
            if event.type in ENDINGS:
                return self._read_response(event.response, event.type.removeprefix("response."))
            if event.type == "response.created" and self._items:
                raise TransportError(RESTARTED, retryable=True)
            self.identify(event.response.id, event.response.model)
        self.cite([event.annotation])
        return None if event.output_index is None else ()  # the work of a server's tool counts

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
        deltas: list[Delta] = []
        if item is None or item.block["type"] != block["type"]:
            deltas += self._release("text" if block["type"] == "function_call" else "thinking")
            self._items.append(item := _Item(block))
            if item.kind == "tool_call":
                item.call = self.calls.begin(text_of(block.get("call_id")), text_of(block["name"]))
                deltas += self.calls.add(item.call, "")
        self._by_key.update(dict.fromkeys(keys, item))
        if done and not item.done:
            item.block, item.done = block, True
            deltas += self._tell_rest(item)
        return deltas

    def _release(self, kind: DeltaKind) -> Sequence[Delta]:
        """Tell held commentary: as text if it goes with a call, and else as thinking."""
        if not self._items or not (item := self._items[-1]).is_held:
            return ()
        item.kind, item.is_held = kind, False
        return self._tell_rest(item)

    def _tell(self, item: _Item, text: str) -> Sequence[Delta]:
        assert item.kind
        item.told.append(text)
        if item.call:
            return self.calls.add(item.call, text)
        if len(item.told) == 1 and item.kind == "text":
            item.lead, self._has_text = BREAK * self._has_text, True
            text = item.lead + text
        return (Delta(item.kind, text),)

    def _tell_rest(self, item: _Item) -> Sequence[Delta]:
        """Tell what a whole item has beyond its pieces."""
        if not item.kind or not item.done or item.is_held:
            return ()
        whole = _content(item.block)
        told = "".join(item.call.pieces if item.call else item.told)
        if whole.startswith(told):
            return self._tell(item, whole[len(told) :]) if whole != told else ()
        if whole and item.kind == "tool_call":
            raise ValueError("a call's arguments differ from those that were streamed")
        if whole and item.kind == "text" and whole.split() != told.split():
            raise ValueError("a message's text differs from that which was streamed")
        return ()

    def _read_response(self, response: _Response, status: str) -> list[ReplyItem]:
        if response.status in ("failed", "cancelled"):  # whatever its event is called
            status = response.status
        if response.error or status not in ("completed", "incomplete"):
            raise Failed(response.error or f"the response is {status}")
        self.done, self._ending = True, (response, status)
        self.identify(response.id, response.model)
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
        items += self._release("text" if self.calls.all else "thinking")
        usage = response.usage or {}
        given, made = (
            usage.get("input_tokens_details") or {},
            usage.get("output_tokens_details") or {},
        )
        counts = usage.get("input_tokens"), usage.get("output_tokens"), given.get("cached_tokens")
        more = given.get("cache_write_tokens"), made.get("reasoning_tokens")
        searches = sum(block["type"] == "web_search_call" for block in response.output or ())
        return [*items, Usage(*map(count, (*counts, *more, searches)))]

    def finish(self) -> Finish | None:
        if self._ending is None:
            return None
        response, status = self._ending
        # A gateway may put a message's annotations in only one of these places.
        for block in (*(item.block for item in self._items), *(response.output or ())):
            if block["type"] == "message":
                for part in block.get("content") or ():
                    self.cite(part.get("annotations"))
        if "incomplete" in (status, response.status) or any(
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
                layout.append(text_mark(len(item.lead) + sum(map(len, item.told)), rest))
            elif item.kind == "tool_call":
                layout.append(
                    call_mark(without(item.block, "type", "call_id", "name", "arguments"))
                )
            elif item.done:
                layout.append(kept_whole(without(item.block)))
        return Finish(native=self.native(layout))


def _content(block: Block) -> str:
    if block["type"] == "function_call":
        return arguments_text(block.get("arguments"))
    parts = (block.get("summary") or block.get("content")) if block["type"] in KINDS else None
    return "".join(text_of(part.get("text")) for part in parts or ())
