"""`Decimal` arguments in rules. JSON holds one as text, and a rule's function needs the number."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

from covo_fsm.tools.argument_forms import named_parts, without_root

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
    parts: Iterable[tuple[Any, Any]] = ()
    if isinstance(value := without_root(value), Decimal):
        yield place
    elif isinstance(data, dict):
        parts = (each for each in named_parts(value).items() if each[0] in data)
    elif isinstance(data, list) and isinstance(value, Collection) and len(value) == len(data):
        parts = enumerate(value)
    for key, part in parts:
        if part is not data[key]:
            yield from places_of_decimals(part, data[key], (*place, key))


def put_amounts(data: Any, places: Sequence[Place]) -> None:
    """Make an `Amount` of the value at each place, unless a persist hook has masked or moved it."""
    for *way, last in places:
        with suppress(LookupError, TypeError, InvalidOperation):
            holder = data
            for key in way:
                holder = holder[key]
            holder[last] = Amount(str(holder[last]))
