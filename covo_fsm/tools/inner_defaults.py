"""The defaults inside an argument's objects: a person is shown them, and yet they stay unset."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from covo_fsm._support.json import dumps
from covo_fsm.errors import InvalidArguments
from covo_fsm.tools.argument_forms import Arguments
from covo_fsm.tools.definition import Tool
from covo_fsm.tools.results import UnfaithfulResult, as_data

NEARBY_ROWS = 25  # among which the origin of an edited row is looked for


def in_full(tool: Tool, data: Arguments, values: Arguments) -> Arguments:
    """The data, with the defaults inside its objects too, which a deploy might change."""
    with suppress(UnfaithfulResult, InvalidArguments):
        full: Arguments = _completed(data, as_data(values))
        read = tool.parse(full)[1]
        if all(read.get(name) == value for name, value in values.items()):
            return full
    return data


def _completed(given: Any, built: Any) -> Any:
    if isinstance(given, dict) and isinstance(built, dict):
        return given | {key: _completed(given.get(key, item), item) for key, item in built.items()}
    if isinstance(given, list) and isinstance(built, list) and len(given) == len(built):
        return list(map(_completed, given, built))
    return given


def as_sparse_as(sent: Arguments, tool: Tool, approved: Arguments, is_edited: bool) -> Arguments:
    """Approved arguments without the inner defaults that `in_full` would add to `sent` today.

    Pydantic would take them as set, and an update with `exclude_unset` would overwrite with them.
    """

    def sparse(approved: Any, sent: Any, full: Any) -> Any:
        if isinstance(approved, list) and isinstance(sent, list):
            pairs = zip(approved, _origins(approved, full, sent), strict=True)
            return [row if n is None else sparse(row, sent[n], full[n]) for row, n in pairs]
        if not (isinstance(approved, dict) and isinstance(sent, dict)):
            return approved
        filled = full.keys() - sent.keys()
        if is_edited and not filled <= approved.keys():  # written anew, so all of it is meant
            filled = set()
        return {
            key: sparse(item, sent.get(key), full.get(key))
            for key, item in approved.items()
            if key not in filled or item != full[key]
        }

    with suppress(InvalidArguments):
        data, values = tool.parse(sent)
        full = in_full(tool, data, values)
        return {name: sparse(v, data.get(name), full.get(name)) for name, v in approved.items()}
    return approved


def _origins(rows: list[Any], shown: list[Any], sent: list[Any]) -> Iterator[int | None]:
    """The place that each row had among those shown. A person may drop, move, edit and add rows."""
    texts, free = list(map(_text, rows)), dict[bytes, list[int]]()
    for place in reversed(range(len(shown))):
        free.setdefault(_text(shown[place]), []).append(place)
    exact = [free[text].pop() if free.get(text) else None for text in texts]
    left = sorted(place for places in free.values() for place in places)
    for row, origin in zip(rows, exact, strict=True):
        if origin is None and left:
            # Of two that are as like it: the next, or if rows were dropped, the one that sets less.
            scores = [
                (_likeness(row, shown[n]), len(rows) < len(shown) and -_likeness(shown[n], sent[n]))
                for n in left[:NEARBY_ROWS]
            ]
            origin = left.pop(scores.index(max(scores)))
        yield origin


def _text(row: Any) -> bytes:
    return dumps(sorted(row.items()) if isinstance(row, dict) else row)


def _likeness(one: Any, other: Any) -> int:
    if isinstance(one, dict) and isinstance(other, dict):
        return sum(key in other and item == other[key] for key, item in one.items())
    return 0
