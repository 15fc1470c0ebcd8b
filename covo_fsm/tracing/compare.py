"""Finding where two runs differ, apart from what may differ between any two."""

from collections.abc import Iterator, Sequence
from itertools import filterfalse, groupby, zip_longest
from typing import Any, NamedTuple

from attrs import frozen

from covo_fsm import (
    AgentEvent,
    Custom,
    MessageEnd,
    MessageUpdate,
    ToolExecutionEnd,
    TurnEnd,
    TurnStart,
)
from covo_fsm._support.credentials import MASK
from covo_fsm._support.json import dumps
from covo_fsm._support.terminal import printable
from covo_fsm.machine import to_data
from covo_fsm.tracing.external_calls import LLM_CALL, TOOL_CALL
from covo_fsm.tracing.masking import Data, Masker

INCIDENTAL = {"run_id", "session_id", "parent_run_id", "seq", "timestamp", "decisions", "repeat"}
ADDED_LATER = ("approved", "in_doubt")  # to a result; a trace of version 1 has neither
LEFT_OUT = "covo_fsm.left_out"


@frozen
class Difference:
    """The first event that differs, and the first `field` of it. A run that is over has `None`."""

    recorded: AgentEvent | None
    replayed: AgentEvent | None
    field: str
    was: Any
    now: Any

    def __str__(self) -> str:
        where = f"event {self.recorded.seq} ({self.recorded.type})" if self.recorded else "the end"
        was, now = (f"{value!r:.300}" for value in (self.was, self.now))
        return printable(f"the replay differs at {where}: {self.field} was {was}, and is now {now}")


class _Entry(NamedTuple):
    event: AgentEvent
    data: Data


def is_incidental(event: AgentEvent) -> bool:
    """What a request leaves out may have been learned in earlier runs, which a recording lacks."""
    return isinstance(event, Custom) and event.name == LEFT_OUT


def first_difference(
    recorded: Sequence[AgentEvent], replayed: Sequence[AgentEvent], mask: Masker
) -> Difference | None:
    """Compare runs whose updates are merged. Of an unfinished one, its whole turns count."""
    old, new = _in_order(recorded, mask), _in_order(replayed, mask)
    if recorded[-1].type != "agent_end":
        ends = [n for n, entry in enumerate(old, 1) if entry.event.type == "turn_end"]
        old, new = (entries[: max(ends, default=1)] for entries in (old, new))
    for was, now in zip_longest(old, new):
        if was is None or now is None or was.event.type != now.event.type:
            types = (entry and entry.data["type"] for entry in (was, now))
            return Difference(was and was.event, now and now.event, "type", *types)
        if any(_unequal(was.data, now.data, "")):
            for found in _unequal(was.data, mask(now.data), ""):
                return Difference(was.event, now.event, *found)
    return None


def _unequal(was: Any, now: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(was, dict) and isinstance(now, dict) and was.keys() == now.keys():
        for key in was:
            yield from _unequal(was[key], now[key], f"{path}.{key}".lstrip("."))
    elif isinstance(was, list) and isinstance(now, list) and len(was) == len(now):
        for index, pair in enumerate(zip(was, now, strict=True)):
            yield from _unequal(*pair, f"{path}[{index}]")
    elif not _fits(was, now):
        yield path, was, now


def _fits(was: Any, now: Any) -> bool:
    """Equal, where a mask stands for anything."""
    if not (isinstance(was, str) and isinstance(now, str) and MASK in was):
        return bool(was == MASK or (was == now and isinstance(was, bool) == isinstance(now, bool)))
    first, *middle, last = was.split(MASK)
    place = len(first)
    for piece in middle:
        if (place := now.find(piece, place)) < 0:
            return False
        place += len(piece)
    return now.startswith(first) and now[place:].endswith(last)


def _in_order(events: Sequence[AgentEvent], mask: Masker) -> list[_Entry]:
    """The events, with those of a batch of several calls sorted: by call, then the custom ones."""

    def place(entry: _Entry) -> tuple[int, bytes]:
        if entry.event.type == "custom":
            return len(calls), dumps(mask(entry.data))
        return calls.get(_call_of(entry.data), -1), b""

    entries: list[_Entry] = []
    calls: dict[str | None, int] = {}
    start, cancelled = 0, set[str | None]()
    for event in filterfalse(is_incidental, events):
        data = _essential(event, cancelled)
        if isinstance(event, TurnEnd) and calls and event.status == "cancelled":
            del entries[start:]  # how far each call got was a race with whoever cancelled
        elif isinstance(event, TurnEnd) and len(calls) > 1:
            entries[start:] = sorted(entries[start:], key=place)
        entries.append(_Entry(event, data))
        if isinstance(event, TurnStart):
            start, calls = len(entries), {id: n for n, id in enumerate(event.turn.open_calls)}
        elif isinstance(event, MessageEnd):
            start, calls = len(entries), {c.id: n for n, c in enumerate(event.message.tool_calls)}
    return entries


def _call_of(data: Data) -> str | None:
    call_id: str | None = data.get("message", data).get("call_id")
    return call_id


def _essential(event: AgentEvent, cancelled: set[str | None]) -> Data:
    data = {key: value for key, value in to_data(event).items() if key not in INCIDENTAL}
    for message in filter(
        None, [data.get("result"), data.get("message"), *data.get("messages", ())]
    ):
        for key in ADDED_LATER:
            message.pop(key, None)
    if isinstance(event, ToolExecutionEnd) and event.status == "cancelled":
        cancelled.add(event.call_id)
        del data["result"]  # it says whether the tool itself had begun, which a stand-in never has
    elif event.type == "history_append" and _call_of(data) in cancelled:
        del data["message"]["text"]
    elif isinstance(event, MessageUpdate) and event.kind == "tool_call":
        del data["delta"]  # `message_end` has the arguments, parsed
    elif event.type == "agent_end":
        del data["usage"]  # a tool that does not run calls no `add_usage`
    elif event.type == "history_replace":
        runs = groupby(data["messages"], key=lambda message: message["role"])
        data["messages"] = [m for _, r in runs for m in sorted(r, key=lambda m: _call_of(m) or "")]
    elif data.get("name") in (LLM_CALL, TOOL_CALL) and isinstance(data.get("data"), dict):
        data["data"] = data["data"] | {"duration": None}
    return data
