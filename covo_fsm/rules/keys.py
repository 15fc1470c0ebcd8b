"""The key under which a rule remembers a call. Equal values give one key, however spelt."""

from collections.abc import Mapping, Set
from dataclasses import fields, is_dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from enum import Enum
from hashlib import sha256
from typing import Any

import attrs

from covo_fsm.errors import UsageError

ONE_KEY = ""  # of a rule with no `same`
ANY_KEY = "*"  # of a call whose key is not known, and which therefore counts for every key


def key_of(value: object) -> str:
    """A hash, so that a key is short, and the value itself is never stored."""
    return sha256(ascii(_canonical(value)).encode()).hexdigest()[:32]


def _canonical(value: Any) -> Any:
    if value is None or type(value) in (str, bool):
        return value
    if isinstance(value, Enum):
        return _canonical(value.value)
    if isinstance(value, int | float | Decimal):
        return _number(Decimal(str(value) if isinstance(value, float) else value))
    if isinstance(value, datetime) and value.utcoffset() is not None:
        return str(value.astimezone(UTC))
    if isinstance(value, time) and value.utcoffset() is not None:
        return str(datetime.combine(date(2000, 1, 2), value).astimezone(UTC).timetz())
    if isinstance(value, Mapping):
        return {"fields": sorted(ascii(_canonical(item)) for item in value.items())}
    if isinstance(value, Set):
        return {"members": sorted(ascii(_canonical(item)) for item in value)}
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if hasattr(value, "get_secret_value"):  # whose text is the same for every secret
        return _canonical(value.get_secret_value())
    if (names := _field_names(value)) is not None:
        return _canonical({name: getattr(value, name) for name in names})
    kind: Any = type(value)
    if kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__:
        raise UsageError(f"a rule cannot compare values of {kind.__name__}; use JSON data")
    return str(value)


def _number(value: Decimal) -> tuple[Any, ...]:
    sign, digits, exponent = value.as_tuple()
    if not isinstance(exponent, int):
        return (str(value),)
    significant = "".join(map(str, digits)).rstrip("0")
    return (sign, significant, exponent + len(digits)) if significant else (0,)


def _field_names(value: Any) -> Any:
    kind = type(value)
    if is_dataclass(kind):
        return [each.name for each in fields(kind) if each.compare]
    if attrs.has(kind):
        return [each.name for each in attrs.fields(kind) if each.eq]
    return getattr(kind, "model_fields", None) or getattr(kind, "__struct_fields__", None)
