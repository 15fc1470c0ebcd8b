"""The values that users' own code has, which are the likeliest to get through it."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, time
from decimal import Decimal
from enum import Enum
from functools import partial
from inspect import isfunction
from itertools import chain, islice
from types import CodeType, SimpleNamespace
from typing import Any

import attrs

from covo_fsm.testing.laws import is_theirs

Scalar = str | int | float | bool


def constants_in(things: Iterable[object], texts: re.Pattern[str]) -> list[Scalar]:
    """The numbers and some texts in users' code, and in the data and functions that it names.

    A guard that compares with 500 is best tried at 500 and 501.
    """
    found: dict[tuple[type, Any], None] = {}
    queue, seen = list(things), set()
    for thing in islice(queue, 2000):
        if type(thing) in (int, float) and abs(thing) < 2**53:  # type: ignore[arg-type]
            found |= dict.fromkeys((type(thing), thing + step) for step in (0, 1))  # type: ignore[operator]
        elif isinstance(thing, str) and texts.fullmatch(thing):
            found[str, thing] = None
        elif id(thing) not in seen:
            seen.add(id(thing))
            queue += islice(_parts_of(thing), 100)
    return [value for _, value in found]


def _parts_of(thing: Any) -> Iterable[object]:
    if isinstance(thing, dict):
        return chain(thing, thing.values())
    if isinstance(thing, set | frozenset):
        return sorted(thing, key=repr)
    if isinstance(thing, list | tuple):
        return thing
    if isinstance(thing, Enum):
        return [thing.value]
    if isinstance(thing, Decimal):
        return [float(thing)] if thing.is_finite() else []
    if isinstance(thing, date | time):
        return [thing.isoformat()]
    if isinstance(thing, CodeType):
        return _written_in(thing)
    if isinstance(thing, partial):
        return thing.func, thing.args, thing.keywords
    if not isfunction(function := getattr(thing, "__func__", thing)):
        is_data = is_dataclass(thing) or attrs.has(type(thing)) or type(thing) is SimpleNamespace
        return [getattr(thing, name) for name in dir(thing) if is_data and name[0] != "_"]
    if not is_theirs(code := function.__code__):
        return [getattr(function, "__wrapped__", None)]
    named = [function.__globals__.get(name) for name in code.co_names]
    with suppress(ValueError):  # a variable that has no value yet
        named += [cell.cell_contents for cell in function.__closure__ or ()]
    return [code, *named, getattr(getattr(thing, "__self__", None), "__dict__", None)]


def _written_in(code: CodeType) -> Iterator[object]:
    """Its constants, and what `Decimal("9.50")` and `date(2030, 12, 25)` would make of them."""
    yield from code.co_consts
    for place, constant in enumerate(code.co_consts):
        with suppress(ArithmeticError, TypeError, ValueError):
            if isinstance(constant, str) and "Decimal" in code.co_names:
                yield Decimal(constant)
            elif type(constant) is int and constant > 1900 and "date" in code.co_names:
                yield date(*code.co_consts[place : place + 3])
