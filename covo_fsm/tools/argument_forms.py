"""A call's valid arguments as guards and rules see them."""

from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from enum import Enum
from typing import Any

from covo_fsm.tools.definition import Tool
from covo_fsm.tools.fields import pydantic_name
from covo_fsm.tools.results import UnfaithfulResult, as_data

Arguments = dict[str, Any]
LISTS_OF_FIELDS = (
    "__pydantic_fields__",
    "__dataclass_fields__",
    "__attrs_attrs__",
    "__struct_fields__",
    "_fields",
)


def value_in(values: Arguments, tool: Tool, name: str, sent: Any) -> Any:
    """What the function gets for the argument of this name."""
    return values.get(tool.keyword_of(name), tool.default_values.get(name, sent))


def normal_form(tool: Tool, data: Arguments, values: Arguments) -> Arguments:
    """What the function will get: after its types' validators, and with inner defaults.

    A guard or a rule that saw the model's own spelling could be passed by another.
    """
    return {name: _as_got(value_in(values, tool, name, sent), sent) for name, sent in data.items()}


def _as_got(value: Any, sent: Any) -> Any:
    value = without_root(value)
    if value is sent or value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Decimal):
        return sent if str(sent) == str(value) else str(value)
    if isinstance(value, bytes) or hasattr(value, "get_secret_value"):
        return sent
    if isinstance(sent, list) and isinstance(value, list | tuple) and len(sent) == len(value):
        return list(map(_as_got, value, sent))
    parts = named_parts(value) if isinstance(sent, dict) else {}
    # What was sent is read from the value itself, since a serializer may mask it or leave it out.
    given = {key: _as_got(part, sent[key]) for key, part in parts.items() if key in sent}
    if parts and len(given) == len(parts):
        return given
    with suppress(UnfaithfulResult, ValueError):
        written = as_data(value)
        if isinstance(written, dict) and isinstance(sent, dict):
            return written | given
        if type(written) is type(sent) or isinstance(value, Enum):  # not an id made into a record
            return written
    return sent | given if given else sent


def without_root(value: Any) -> Any:
    """A Pydantic `RootModel` is written as what it holds."""
    return value.root if getattr(type(value), "__pydantic_root_model__", False) else value


def named_parts(value: Any) -> dict[str, Any]:
    """The items of a mapping or the fields of a record, under their keys in JSON."""
    if isinstance(value, Mapping):
        return {str(key.value if isinstance(key, Enum) else key): v for key, v in value.items()}
    cls = type(value)
    listed = (getattr(cls, each) for each in LISTS_OF_FIELDS if hasattr(cls, each))
    names = (getattr(field, "name", field) for field in next(listed, ()))
    parts = {pydantic_name(cls, name): getattr(value, name, None) for name in names}
    return parts | (getattr(value, "__pydantic_extra__", None) or {})
