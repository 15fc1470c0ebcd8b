"""`Decimal` arguments in rules. JSON holds one as text, and a rule's function needs the number."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

from covo_fsm.rules.keys import field_names

Place = Sequence[str | int]  # the keys that lead to a value in JSON data


def _keeping_type(operation: Callable[..., Any]) -> Any:
    def method(self: Decimal, *args: Any, **keywords: Any) -> Any:
        result = operation(self, *map(_by_its_digits, args), **keywords)
        return Amount(result) if isinstance(result, Decimal) else result

    return method


def _by_its_digits(value: object) -> object:
    if isinstance(value, float | str):
        with suppress(InvalidOperation):
            return Decimal(str(value))
    return value


class Amount(Decimal):
    """A `Decimal` that takes a float, or a number in text, for the digits that it is written with.

    Those are what `json.loads` finds in a result, and a plain `Decimal("19.90") <= 19.9` is false.
    """

    __slots__ = ()
    __hash__ = Decimal.__hash__


_OPERATORS = "eq ne lt le gt ge add radd sub rsub mul rmul truediv rtruediv abs neg pos round"
for _name in ("quantize", *(f"__{each}__" for each in _OPERATORS.split())):
    setattr(Amount, _name, _keeping_type(getattr(Decimal, _name)))


def places_of_decimals(value: Any, data: Any, place: Place) -> Iterator[Place]:
    """Where the `data` that was written of a `value` stands for a `Decimal`."""
    if isinstance(value, Decimal):
        yield place
    elif isinstance(data, dict | list):
        keys = list(data) if isinstance(data, dict) else range(len(data))
        for key, part in _parts(value, keys):
            if type(part) not in (str, int, float, bool):
                yield from places_of_decimals(part, data[key], (*place, key))


def _parts(value: Any, keys: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Each key of a value's data, with the part that it was written from."""
    if isinstance(value, Collection):
        parts = list(value.values() if isinstance(value, Mapping) else value)
    elif set(names := field_names(value) or ()).issuperset(keys):
        parts = [getattr(value, key) for key in keys]
    else:  # some are written under an alias
        parts = [getattr(value, name) for name in names]
    return list(zip(keys, parts, strict=True)) if len(keys) == len(parts) else []


def put_amounts(data: Any, places: Sequence[Place]) -> None:
    """Make an `Amount` of the value at each place, unless a persist hook has masked or moved it."""
    for *way, last in places:
        with suppress(LookupError, TypeError, InvalidOperation):
            holder = data
            for key in way:
                holder = holder[key]
            holder[last] = Amount(str(holder[last]))
