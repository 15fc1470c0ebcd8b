"""`context.state`: checking that it is JSON data, and finding what has changed in it."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec
from attrs import frozen

from covo_fsm._support.json import MAX_DEPTH, bounded, dumps, loads
from covo_fsm.errors import UsageError

State = dict[str, Any]


@frozen
class Change:
    """By its `action`, sets or deletes what is at `path`, or puts `value` in its `[start:end]`."""

    action: Literal["set", "delete", "splice"]
    path: tuple[Any, ...]
    value: Any = None
    start: int = 0
    end: int = 0


def snapshot(state: State, unchanged: bytes) -> bytes:
    """The state as JSON, as of one moment. Raises `UsageError` if JSON would alter it.

    Tools on other threads may be writing to it. The encoder is never interrupted by them, but the
    state may have moved on by the time that it is compared with its copy.
    """
    try:
        encoded = dumps(state)
        if encoded == unchanged or bounded(loads(encoded)) == state:
            return encoded
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError):
        encoded = b""
    culprits = [f"[{key!r}]" for key, value in dict(state).items() if not _is_json({key: value})]
    if encoded and not culprits:
        return encoded
    raise UsageError(
        f"context.state{next(iter(culprits), '')} is not JSON data: use text keys, and dict, list, "
        f"str, int, float or None, at most {MAX_DEPTH} levels deep"
    )


def _is_json(value: Any, levels: int = MAX_DEPTH) -> bool:
    if isinstance(value, dict):
        items = dict(value).items()  # a copy, which no thread can change as it is walked
        return levels > 0 and all(type(k) is str and _is_json(v, levels - 1) for k, v in items)
    if isinstance(value, list):
        return levels > 0 and all(_is_json(item, levels - 1) for item in list(value))
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, str | int | None)


def changes_between(old: bytes, new: bytes) -> tuple[Change, ...] | None:
    """What turns one snapshot into the other, or `None` if the whole is no longer than that."""
    state = loads(old)
    changes = tuple(_changes(state, loads(new), ()))
    if len(dumps(changes)) >= len(new):
        return None
    apply(changes, state)
    return changes if dumps(state) == new else None  # Python takes True for 1, and JSON does not


def _changes(old: Any, new: Any, path: tuple[Any, ...]) -> Iterator[Change]:
    kind = type(new) if type(old) is type(new) else None
    if kind and old == new:
        return
    if kind is dict:
        # A key that is set anew goes last, so those that have moved are deleted first.
        in_place = _in_order(new, old)
        yield from (Change("delete", (*path, key)) for key in old if key not in in_place)
        for key, value in new.items():
            if key in in_place:
                yield from _changes(old[key], value, (*path, key))
            else:
                yield Change("set", (*path, key), value)
    elif kind is list and (dropped := _dropped_from_start(old, new)):
        yield Change("splice", path, [], 0, dropped)
        yield from _changes(old[dropped:], new, path)
    elif kind is list and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _changes(*pair, (*path, index))
    elif kind is list or kind is str:
        start = _shared_start(old, new)
        tail = _shared_start(old[start:][::-1], new[start:][::-1])
        yield Change("splice", path, new[start : len(new) - tail], start, len(old) - tail)
    else:
        yield Change("set", path, new)


def _in_order(new_keys: Iterable[str], old_keys: Iterable[str]) -> set[str]:
    """The longest start of `new_keys` that is in the same order among `old_keys`."""
    remaining = iter(old_keys)
    return {key for key in new_keys if key in remaining}


def _dropped_from_start(old: list[Any], new: list[Any]) -> int:
    """How far a list of the latest so many things has moved on."""
    dropped = old.index(new[0]) if new and new[0] in old else 0
    return dropped if old[dropped:] == new[: len(old) - dropped] else 0


def _shared_start(one: Any, other: Any) -> int:
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])


def apply(changes: Iterable[Change], state: State) -> None:
    """Make changes, in place. Raises `LookupError`, `TypeError` or `ValueError` at a misfit."""
    for change in changes:
        *steps, last = change.path
        owner: Any = state
        for step in steps:
            owner = owner[step]
        if isinstance(owner, dict) and not isinstance(last, str):
            raise TypeError(f"a key is text, not {last!r:.40}")
        bounded(change.value, MAX_DEPTH - len(change.path))
        if change.action == "set":
            owner[last] = change.value
        elif change.action == "delete":
            del owner[last]
        elif isinstance(whole := owner[last], str):
            owner[last] = whole[: change.start] + change.value + whole[change.end :]
        elif isinstance(whole, list) and isinstance(change.value, list):
            whole[change.start : change.end] = change.value
        else:
            raise TypeError("a splice puts text in text, or a list in a list")
