"""Finding where two runs differ, apart from what may differ between any two."""

from collections.abc import Iterator
from itertools import zip_longest
from os.path import commonprefix
from typing import Any

import attrs

import covo_fsm as covo
from covo_fsm._support.credentials import MASK
from covo_fsm._support.json import dumps
from covo_fsm._support.terminal import printable
from covo_fsm.tracing.masking import Masker
from covo_fsm.tracing.notes import WITH_SCHEMAS, Request
from covo_fsm.tracing.recorded_run import RecordedRun

INCIDENTAL = {"run_id", "session_id", "parent_run_id", "seq", "timestamp", "decisions", "repeat"}
INCIDENTAL |= {"usage", "native"}
LEFT_OUT = "covo_fsm.left_out"  # which may follow from what earlier runs have found


@attrs.frozen
class Difference:
    """The first event that differs, and the first `field` of it. A run that is over has `None`.

    Attributes:
        recorded: The event on record.
        replayed: The one that came in its place.
        was: The field's value on record.
        now: Its value in the replay.
        has_masks: Whether the recording has masked values, which the replay had to do without.
    """

    recorded: covo.AgentEvent | None
    replayed: covo.AgentEvent | None
    field: str
    was: Any
    now: Any
    has_masks: bool = False

    def __str__(self) -> str:
        where = f"event {self.recorded.seq} ({self.recorded.type})" if self.recorded else "the end"
        texts = [repr(self.was), repr(self.now)]
        start = max(0, len(commonprefix(texts)) - 100)  # noqa: RUF071
        was, now = ("..." * (start > 0) + text[start : start + 300] for text in texts)
        hint = f" (the cause may be a value that is {MASK} on record)" * self.has_masks
        what = f"{self.field} was {was}, and is now {now}{hint}"
        return printable(f"the replay differs at {where}: {what}")


def first_difference(old: RecordedRun, new: RecordedRun, mask: Masker) -> Difference | None:
    """Compare two runs. Of an unfinished one, its whole turns count."""
    steps = [_in_order(run, mask) for run in (old, new)]
    if old.start.entry == "replace_history":  # its function is the caller's, and has not run again
        steps = [[event for event in events if event.type == "history_replace"] for events in steps]
    elif not old.finished:
        ends = [n for n, event in enumerate(steps[0], 1) if event.type == "turn_end"]
        steps = [events[: max(ends, default=1)] for events in steps]
    is_shortened = any(getattr(event, "name", None) == LEFT_OUT for event in old.events)
    is_corrected = False  # a request then quotes a reply that may not be on record
    for was, now in zip_longest(*steps):
        if was is None or now is None or was.type != now.type:
            return Difference(was, now, "type", was and was.type.value, now and now.type.value)
        for path, *values in _unequal(was, now, "", mask):
            return Difference(was, now, path.lstrip("."), *values)
        if was.seq in old.requests and now.seq in new.requests:
            for found in _unequal_requests(old.requests[was.seq], new.requests[now.seq], mask):
                if not ((is_shortened or is_corrected) and found[0].startswith("request.messages")):
                    return Difference(was, now, *found)
        if isinstance(was, covo.MessageEnd) and was.status != "failed":
            is_corrected = was.status == "rejected"
    return None


def _unequal_requests(was: Request, now: Request, mask: Masker) -> Iterator[tuple[str, Any, Any]]:
    for name in attrs.fields_dict(Request):
        old, new, path = getattr(was, name), getattr(now, name), f"request.{name}"
        if name not in WITH_SCHEMAS:
            yield from _unequal(old, new, path, mask)
        elif any(_unequal(old, new, path, None)):
            yield from _unequal(old, mask.schemas(new), path, None)


def _unequal(was: Any, now: Any, path: str, mask: Masker | None) -> Iterator[tuple[str, Any, Any]]:
    """Our own objects are taken apart. Any other value is masked whole, if it differs."""
    if was == now and (not isinstance(was, dict | list | int) or dumps(was) == dumps(now)):
        return
    if attrs.has(type(was)) and type(was) is type(now):
        for name in (f.name for f in attrs.fields(type(was)) if f.eq and f.name not in INCIDENTAL):
            if not (isinstance(was, covo.Image | covo.File) and name in ("data", "url")):
                yield from _unequal(getattr(was, name), getattr(now, name), f"{path}.{name}", mask)
    elif isinstance(was, tuple) or (mask is None and type(was) is type(now) is list):
        for index, pair in enumerate(zip_longest(was, now)):
            yield from _unequal(pair[0], pair[1], f"{path}[{index}]", mask)
    elif mask and any(_unequal(was, now, path, None)):
        yield from _unequal(was, now if attrs.has(type(now)) else mask(now), path, None)
    elif not mask and isinstance(was, dict) and isinstance(now, dict):
        for key in (key for key in was | now if not path.endswith(".data") or key != "duration"):
            yield from _unequal(was.get(key), now.get(key), f"{path}.{key}", None)
    elif not (mask or _fits(was, now, one_word=path.startswith("request"))):
        yield path, was, now


def _fits(was: Any, now: Any, one_word: bool) -> bool:
    """Whether they differ only where a mask stands. With `one_word`, it hides no new sentence."""
    if not (isinstance(was, str) and isinstance(now, str) and MASK in was):
        return bool(was == MASK or (type(was) is not bool and type(now) is not bool and was == now))
    first, *middle, last = was.split(MASK)
    place, hidden = len(first), []
    for piece in middle:
        if (found := now.find(piece, place)) < 0:
            return False
        hidden.append(now[place:found])
        place = found + len(piece)
    hidden.append(now[place:].removesuffix(last))
    has_words = one_word and any(map(str.isspace, "".join(hidden)))
    return now.startswith(first) and now[place:].endswith(last) and not has_words


def is_step(event: covo.AgentEvent) -> bool:
    """Whether a recording and its replay have this kind of event equally often."""
    return event.type != "message_update" and getattr(event, "name", None) != LEFT_OUT


def _in_order(run: RecordedRun, mask: Masker) -> list[covo.AgentEvent]:
    """The steps, with those of a batch of several calls sorted: by call, then the custom ones."""

    def place(event: covo.AgentEvent) -> tuple[int, bytes]:
        if isinstance(event, covo.Custom):
            return len(calls), dumps(mask([event.name, event.data]))
        return calls.get(getattr(getattr(event, "message", event), "call_id", ""), -1), b""

    steps: list[covo.AgentEvent] = []
    start, calls = 0, dict[str, int]()
    for event in filter(is_step, run.events):
        if isinstance(event, covo.TurnEnd) and calls:
            batch = steps[start:]  # if one was cancelled, how far each got was a race
            if any(getattr(each, "status", None) == "cancelled" for each in (*batch, event)):
                del steps[start:]
            elif len(calls) > 1:
                steps[start:] = sorted(batch, key=place)
        steps.append(event)
        if isinstance(event, covo.TurnStart):
            start, calls = len(steps), {id: n for n, id in enumerate(event.turn.open_calls)}
        elif isinstance(event, covo.MessageEnd):
            start, calls = len(steps), {c.id: n for n, c in enumerate(event.message.tool_calls)}
    return steps
