"""The fields of a record class: attrs, dataclass, `TypedDict`, named tuple or msgspec struct."""

import builtins
import dataclasses
import inspect
import sys
import typing
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args, get_origin

import attrs
import msgspec
import typing_extensions

REQUIRED = inspect.Parameter.empty
# What evaluating a postponed annotation raises when it is wrong.
UNRESOLVED = (NameError, AttributeError, SyntaxError, TypeError)


class Field(NamedTuple):
    """A parameter of a tool, or a keyword of a record class."""

    name: str
    hint: Any
    default: Any = REQUIRED  # or `...` for one that cannot be shown
    description: str = ""


def pydantic_name(cls: type, name: str) -> str:
    """The name that a class's schema shows for a field. Only Pydantic's may differ."""
    return alias_of(getattr(cls, "__pydantic_fields__", {}).get(name)) or name


def alias_of(info: Any) -> str | None:
    """The key from which Pydantic reads a field, if its `Field(...)` gives one."""
    alias = getattr(info, "validation_alias", None)
    choices = (getattr(choice, "path", [choice]) for choice in getattr(alias, "choices", [alias]))
    return next((path[0] for path in choices if len(path) == 1), None)


def visible_to(owner: Any, names: Mapping[str, Any]) -> dict[str, Any]:
    """A caller's local names, less those that would hide what a module-level `owner` means."""
    if "<locals>" in getattr(owner, "__qualname__", ""):
        return dict(names)
    module = sys.modules.get(getattr(owner, "__module__", ""))
    return {k: v for k, v in names.items() if not (hasattr(module, k) or hasattr(builtins, k))}


def is_record(cls: Any) -> bool:
    """Whether a class is built from named, typed fields."""
    return (
        typing_extensions.is_typeddict(cls)
        or attrs.has(cls)
        or dataclasses.is_dataclass(cls)
        or issubclass(cls, msgspec.Struct)
        or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    )


def fields_of(record: Any, names: Mapping[str, Any]) -> list[Field]:
    """The keywords that build a record, which may be generic. Raises one of `UNRESOLVED`."""
    cls = get_origin(record) or record
    nested = {name: value for name, value in vars(cls).items() if _is_nested(value, cls)}
    scope = {**visible_to(cls, names), **nested, cls.__name__: cls}
    hints = typing.get_type_hints(cls, None, scope, include_extras=True)
    hints |= _filled_in(record, hints)
    if attrs.has(cls):
        hints = {f.alias: hints.get(f.name, f.type or Any) for f in attrs.fields(cls)}
    defaults: dict[str, Any]
    if typing_extensions.is_typeddict(cls):
        defaults = {key: REQUIRED if key in cls.__required_keys__ else ... for key in hints}
    else:
        defaults = {p.name: p.default for p in inspect.signature(cls).parameters.values()}
    # Under postponed annotations, TypedDict itself does not see these marks.
    marks = {typing.Required: REQUIRED, typing.NotRequired: ...}
    fields = []
    for name, default in defaults.items():
        hint, shown = hints.get(name, Any), ... if default is attrs.NOTHING else default
        fields.append(Field(name, hint, marks.get(get_origin(hint), shown)))
    return fields


def _is_nested(value: Any, cls: type) -> bool:
    return isinstance(value, type) and value.__qualname__.startswith(cls.__qualname__ + ".")


def _filled_in(record: Any, hints: dict[str, Any]) -> dict[str, Any]:
    """The hints, with each type variable as the record, or a subclass's base list, gives it."""
    cls = get_origin(record) or record
    given = dict(zip(getattr(cls, "__parameters__", ()), get_args(record), strict=False))
    inherited: dict[str, Any] = {}
    for base in reversed(vars(cls).get("__orig_bases__", getattr(cls, "__bases__", ()))):
        inherited |= _filled_in(_substitute(base, given), hints)
    # A TypedDict lists its bases' keys among its own.
    copies = inherited if typing_extensions.is_typeddict(cls) else {}
    own = inspect.get_annotations(cls) if isinstance(cls, type) else {}
    return inherited | {
        name: _substitute(hints[name], given)
        for name in own
        if name in hints and not (name in copies and _is_open(hints[name]))
    }


def _is_open(hint: Any) -> bool:
    return isinstance(hint, typing.TypeVar) or bool(
        get_origin(hint) and getattr(hint, "__parameters__", ())
    )


def _substitute(hint: Any, given: dict[Any, Any]) -> Any:
    if isinstance(hint, typing.TypeVar):
        return given.get(hint, hint)
    if _is_open(hint) and get_origin(hint) not in (typing.Generic, typing.Protocol):
        return hint[tuple(given.get(variable, variable) for variable in hint.__parameters__)]
    return hint
