"""A call's valid arguments as JSON data, in the forms that guards, people and functions need."""

from contextlib import suppress
from decimal import Decimal
from typing import Any

from covo_fsm.errors import InvalidArguments
from covo_fsm.tools.definition import Tool
from covo_fsm.tools.results import UnfaithfulResult, as_data

Arguments = dict[str, Any]


def value_in(values: Arguments, tool: Tool, name: str, sent: Any) -> Any:
    """What the function gets for the argument of this name."""
    return values.get(tool.keyword_of(name), tool.default_values.get(name, sent))


def normal_form(tool: Tool, data: Arguments, values: Arguments) -> Arguments:
    """What the function will get: after its types' validators, and with inner defaults.

    A guard or a rule that saw the model's own spelling could be passed by another.
    """
    normal = dict(data)
    for name, sent in data.items():
        value = value_in(values, tool, name, sent)
        if type(value) in (str, int, float, bool):
            normal[name] = value
        elif value is not sent:
            # Data that does not give the value again has lost something, as a masked secret has.
            with suppress(UnfaithfulResult, InvalidArguments, ValueError):
                written = as_data(value)
                is_whole = written == sent or isinstance(value, Decimal)
                if is_whole or tool.value_of(name, data | {name: written}) == value:
                    normal[name] = _with_numbers_of(sent, written)
    return normal


def _with_numbers_of(sent: Any, written: Any) -> Any:
    """A `Decimal` is written as text. One that came as a number stays that."""
    if isinstance(sent, dict) and isinstance(written, dict):
        return {key: _with_numbers_of(sent.get(key), item) for key, item in written.items()}
    if isinstance(sent, list) and isinstance(written, list) and len(sent) == len(written):
        return list(map(_with_numbers_of, sent, written))
    return sent if type(sent) in (int, float) and written == str(sent) else written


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


def as_sparse_as(sent: Arguments, tool: Tool, approved: Arguments) -> Arguments:
    """Approved arguments without the inner defaults that `in_full` would add to `sent` today.

    Pydantic would take them as set, and an update with `exclude_unset` would overwrite with them.
    """
    with suppress(InvalidArguments):
        data, values = tool.parse(sent)
        full = in_full(tool, data, values)
        return {k: _sparse(v, data.get(k), full.get(k)) for k, v in approved.items()}
    return approved


def _sparse(approved: Any, sent: Any, full: Any) -> Any:
    if isinstance(approved, dict) and isinstance(sent, dict):
        return {
            key: _sparse(item, sent.get(key), full.get(key))
            for key, item in approved.items()
            if key in sent or key not in full or item != full[key]
        }
    if isinstance(approved, list) and isinstance(sent, list) and len(approved) == len(sent):
        return list(map(_sparse, approved, sent, full))
    return approved
