"""A run's answer while it is still arriving."""

import dataclasses
import types
import typing
from contextlib import suppress
from functools import lru_cache
from typing import Any, get_args, get_origin

from covo_fsm._support.json import WrittenFloat
from covo_fsm._support.schema import Schema, map_leaves
from covo_fsm.machine.events import AgentEvent, MessageStart, MessageUpdate
from covo_fsm.tools.fields import Field, fields_of, is_record, pydantic_name
from covo_fsm.tools.hints import CONTAINERS, QUALIFIERS, Shapes
from covo_fsm.tools.output import FENCE, LANGUAGE, WRAPPER, OutputShape
from covo_fsm.tools.reading import FRACTION_OR_EXPONENT, read_number
from covo_fsm.tools.validation import Validator

# The whole text is read again only once it has grown by this share, which keeps the time linear.
GROWTH = 1 / 32
SHORT = 1000  # characters, up to which it is read for each piece
OPEN = "\uffff"  # a noncharacter, put at the start of a string that has yet to end


class PartialOutput:
    """Follows a run's events. Each attempt at a reply starts afresh."""

    def __init__(self, output_type: Any, shape: OutputShape | None) -> None:
        self._type = output_type
        self._shape = shape
        self._begin()

    def _begin(self) -> None:
        self._pieces: list[str] = []
        self._length = self._read_length = 0
        self._value: Any = None

    def after(self, event: AgentEvent) -> list[Any]:
        """The value so far, in a list that is empty if there is nothing new."""
        if type(event) is MessageStart:
            self._begin()
        if type(event) is not MessageUpdate or event.kind != "text":
            return []
        self._pieces.append(event.delta)
        self._length += len(event.delta)
        if self._length - self._read_length <= max(self._length - SHORT, 0) * GROWTH:
            return []
        self._read_length, text = self._length, "".join(self._pieces)
        self._pieces = [text]
        if self._shape is None:
            return [text]
        value = built(self._type, self._data_in(text, self._shape))
        with suppress(Exception):  # a class's own `__eq__` may need all of its fields
            if value is None or value == self._value:
                return []
        self._value = value
        return [value]

    def _data_in(self, text: str, shape: OutputShape) -> Any:
        import jiter

        if not text.lstrip().startswith(("{", "[")):
            text = LANGUAGE.sub("", text.partition(FENCE)[2].lstrip("`"), count=1)
        if not (text := text.lstrip()).startswith(("{", "[")):
            return None
        try:
            json = _with_safe_end(text).encode(errors="replace")
            data = jiter.from_json(
                json, partial_mode="trailing-strings", float_mode="lossless-float"
            )
        except ValueError:
            return None
        if shape.is_wrapped and not (isinstance(data, dict) and data.keys() <= {WRAPPER}):
            data = {WRAPPER: data}
        if FRACTION_OR_EXPONENT.search(text):
            data = map_leaves(data, shape.spec.schema, jiter.LosslessFloat, _number)
        return data.get(WRAPPER) if shape.is_wrapped else data


def _number(written: object, rules: list[Schema]) -> Any:
    return read_number(WrittenFloat(str(written)), rules)


def _with_safe_end(json: str) -> str:
    """At the end, 71 may yet become 717710, and so may "71. A number goes; a string is marked."""
    unescaped = json.replace("\\\\", "  ").replace('\\"', "  ")
    if unescaped.count('"') % 2:
        start = unescaped.rfind('"') + 1
        return json[:start] + OPEN + json[start:]
    shorter = json.rstrip("0123456789.eE+-")
    return shorter if shorter.rstrip().endswith((":", ",", "[")) else json


def built(hint: Any, data: Any) -> Any:
    """A value of a type from a part of its data. Whatever has yet to arrive is `None`.

    Validators and `__init__` are bypassed where they can be, as they refuse what is not whole.
    """
    try:
        return None if data is None else _built(hint, data)
    except Exception:  # it does not fit, or not yet; only the whole answer is judged
        return None


def _built(hint: Any, data: Any) -> Any:
    origin, arguments = get_origin(hint) or hint, get_args(hint)
    if hint in (Any, object) or hint is type(data) or isinstance(hint, typing.TypeVar):
        if isinstance(data, dict | list):
            return _container(type(data), (), data)
        return data.removeprefix(OPEN) if isinstance(data, str) else data
    if origin is typing.Annotated or origin in QUALIFIERS:
        return built(arguments[0], data)
    if hasattr(hint, "__supertype__") or hasattr(hint, "__value__"):
        return built(getattr(hint, "__supertype__", None) or hint.__value__, data)
    if origin in (typing.Union, types.UnionType):
        members = sorted(arguments, key=lambda member: -_likeness(member, data))
        if _fields(members[1]) and _likeness(members[0], data) == _likeness(members[1], data):
            return None  # it is too early to tell
        if isinstance(data, dict) and _fields(members[0]):
            return built(members[0], data)
        return next((v for v in (built(each, data) for each in members) if v is not None), None)
    if origin in CONTAINERS:
        return _container(CONTAINERS[origin], arguments, data)
    if (fields := _fields(hint)) is not None:
        return _record(origin, fields, data) if isinstance(data, dict) else None
    return None if isinstance(data, str) and data.startswith(OPEN) else _leaf(hint)(data)


def _container(make: Any, arguments: tuple[Any, ...], data: Any) -> Any:
    if not isinstance(data, dict if make is dict else list):
        return None
    if isinstance(data, dict):
        key, value = arguments or (str, Any)
        pairs = ((built(key, k), built(value, v)) for k, v in data.items())
        return {k: v for k, v in pairs if k is not None}
    is_fixed = make is tuple and arguments and ... not in arguments
    hints = arguments if is_fixed else [arguments[0] if arguments else Any] * len(data)
    items = [built(hint, item) for hint, item in zip(hints, data, strict=False)]
    return make(items[:-1] if items[-1:] == [None] and data[-1] is not None else items)


def _record(cls: Any, fields: dict[str, Field], data: dict[str, Any]) -> Any:
    values = {field.name: built(field.hint, data.get(key)) for key, field in fields.items()}
    if issubclass(cls, dict):
        return {name: value for name, value in values.items() if name in data}
    if hasattr(cls, "model_construct"):
        return cls.model_construct(**values)
    if issubclass(cls, tuple) or hasattr(cls, "__struct_fields__"):
        return cls(**values)
    record = object.__new__(cls)
    names = {each.alias: each.name for each in getattr(cls, "__attrs_attrs__", ())}
    declared = (
        [each.name for each in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    unset = [name for name in (*declared, *names.values()) if not hasattr(record, name)]
    for name, value in (dict.fromkeys(unset) | values).items():
        object.__setattr__(record, names.get(name, name), value)
    return record


def _likeness(hint: Any, data: Any) -> int:
    """How well a member of a union fits some data: by its keys, and by any tag among them."""
    if not isinstance(data, dict) or (fields := _fields(hint)) is None:
        return int(hint is type(data))
    # To build what is nested, here and at each level below, would take exponential time.
    return sum(
        isinstance(value, dict | list) or built(fields[key].hint, value) is not None
        for key, value in data.items()
        if key in fields
    )


@lru_cache(256)
def _fields(hint: Any) -> dict[str, Field] | None:
    """A record's fields, by their keys in JSON."""
    cls = get_origin(hint) or hint
    if not isinstance(cls, type):
        return None
    if known := getattr(cls, "__pydantic_fields__", None):
        return {pydantic_name(cls, name): Field(name, f.annotation) for name, f in known.items()}
    return {field.name: field for field in fields_of(hint, {})} if is_record(cls) else None


@lru_cache(256)
def _leaf(hint: Any) -> Any:
    shapes = Shapes()
    schema, build = shapes.of(hint)
    validator = Validator(shapes.document(schema))
    return lambda data: build(validator.validate(data))
