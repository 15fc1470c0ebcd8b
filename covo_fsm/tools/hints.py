"""A type hint as a JSON Schema, with the function that builds its values from JSON data.

Both come from one walk, so they cannot disagree. msgspec does the leaves; it cannot do the whole,
because it takes no union of two classes or of two kinds of string, and ignores unknown keys.
"""

import collections.abc as abc
import dataclasses
import datetime
import decimal
import enum
import inspect
import operator
import types
import typing
from collections.abc import Callable, Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

import msgspec
import typing_extensions

from covo_fsm._support.json import dumps, json_copy
from covo_fsm._support.log import log
from covo_fsm._support.schema import Schema, subschemas
from covo_fsm.errors import ToolError
from covo_fsm.tools.fields import REQUIRED, UNRESOLVED, Field, fields_of, is_record
from covo_fsm.tools.reading import DECIMAL_PATTERN
from covo_fsm.tools.schema_keywords import remembering, verdict
from covo_fsm.tools.validation import Invalid, NoSchema, Validator

Build = Callable[[Any], Any]

JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
FORMATS = {datetime.datetime: "date-time", datetime.time: "time"}
CONTAINERS: dict[Any, Any] = {
    **dict.fromkeys((list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable), list),
    **dict.fromkeys((set, abc.Set, abc.MutableSet), set),
    **dict.fromkeys((dict, abc.Mapping, abc.MutableMapping), dict),
    frozenset: frozenset,
    tuple: tuple,
}
# Constraints as msgspec.Meta, annotated-types and Pydantic's Field all name them.
KEYWORDS = {
    "description": "description",
    "gt": "exclusiveMinimum",
    "ge": "minimum",
    "lt": "exclusiveMaximum",
    "le": "maximum",
    "multiple_of": "multipleOf",
    "pattern": "pattern",
}
BOUNDS: dict[str, Callable[[Any, Any], bool]] = {
    **{name: getattr(operator, name) for name in ("gt", "ge", "lt", "le")},
    "multiple_of": lambda value, step: value % step == 0,
}
QUALIFIERS = (typing.Required, typing.NotRequired, typing.Final, typing_extensions.ReadOnly)
LENGTHS = {"string": "Length", "array": "Items", "object": "Properties"}


class Shape(NamedTuple):
    schema: Schema
    build: Build  # takes data that the schema has accepted


def _same(value: Any) -> Any:
    return value


def build_at(key: str | int, build: Build, value: Any) -> Any:
    """Build a part of some data, so that an error in it names its path."""
    try:
        return build(value)
    except Invalid as error:
        error.path.insert(0, key)
        raise
    except RecursionError:
        raise Invalid("nested too deeply") from None
    except (ValueError, TypeError, ArithmeticError, ToolError) as error:
        raise Invalid(str(error), [key]) from None
    except Exception as error:  # from a class of the user's; the text is not for the model
        log.error("a value could not be built", exc_info=error)
        raise Invalid("this value was not accepted", [key]) from None


class Shapes:
    """Makes the shapes of one document. `defs` gathers the types that contain themselves."""

    def __init__(self, names: Mapping[str, Any] | None = None) -> None:
        self.defs: dict[str, Schema] = {}
        self._names = dict(names or {})
        self._in_progress: dict[Any, str] = {}
        self._builds: dict[Any, Build] = {}

    def document(self, schema: Schema) -> Schema:
        """A schema together with the definitions that it may refer to."""
        return {**schema, "$defs": self.defs} if self.defs else schema

    def of(self, hint: Any) -> Shape:
        """The shape of any supported hint. Raises `NoSchema`."""
        hint = type(None) if hint is None else hint
        origin, arguments = get_origin(hint) or hint, get_args(hint)
        if hint in (Any, object, REQUIRED):
            return Shape({}, _same)
        if origin is typing.Annotated:
            return self._annotated(hint)
        if origin in (typing.Union, types.UnionType):
            return self._union([self.of(member) for member in arguments])
        if origin in (typing.Literal, typing_extensions.Literal):
            return _choice(arguments)
        if origin in QUALIFIERS and arguments:
            return self.of(arguments[0])
        if isinstance(hint, dataclasses.InitVar):
            return self.of(hint.type)
        if isinstance(hint, typing.TypeVar):
            if hint.__constraints__:
                return self._union([self.of(member) for member in hint.__constraints__])
            return self.of(hint.__bound__ or Any)
        if hasattr(hint, "__supertype__"):  # NewType
            return self.of(hint.__supertype__)
        if hasattr(hint, "__value__") and not arguments:  # a `type` statement
            return self._named(hint, lambda: self.of(hint.__value__))
        if not isinstance(origin, type):
            raise NoSchema(repr(hint))
        if origin in JSON_TYPES:
            return Shape({"type": JSON_TYPES[origin]}, origin if origin in (int, float) else _same)
        if origin is tuple and getattr(hint, "__args__", None) == ():
            return Shape({"type": "array", "maxItems": 0}, tuple)
        if origin in CONTAINERS:
            return self._container(CONTAINERS[origin], arguments)
        if issubclass(origin, enum.Enum):
            return _choice(tuple(origin))
        if hasattr(origin, "__get_pydantic_core_schema__") or hasattr(
            origin, "__pydantic_fields__"
        ):
            return self._pydantic(hint)
        if is_record(origin):
            return self._named(hint, lambda: self._record(hint))
        return _leaf(hint)

    def object(self, fields: list[Field]) -> Shape:
        """The shape of an object with these fields and no others, built as a dict."""
        properties, builds = {}, {}
        for name, hint, default, description in fields:
            try:
                shape = self.of(hint)
            except NoSchema as error:
                raise NoSchema(f"{name}: {error}") from None
            properties[name], builds[name] = dict(shape.schema), shape.build
            if description:
                properties[name].setdefault("description", description)
            is_scalar = isinstance(default, str | int | float | enum.Enum)
            if is_scalar and (shown := json_copy(default)) is not None:  # infinity has no JSON
                properties[name]["default"] = shown
        schema = {
            "type": "object",
            "properties": properties,
            "required": [field.name for field in fields if field.default is REQUIRED],
            "additionalProperties": False,
        }

        def build(data: Any) -> Any:
            return {key: build_at(key, builds[key], value) for key, value in data.items()}

        return Shape(schema, build)

    def _named(self, hint: Any, make: Callable[[], Shape]) -> Shape:
        """A type is written out in place, unless it contains itself."""
        if hint in self._in_progress:
            name = self._in_progress[hint]
            self.defs.setdefault(name, {})
            return Shape({"$ref": f"#/$defs/{name}"}, lambda data: self._builds[hint](data))
        name = self._in_progress[hint] = self._free_name(hint.__name__)
        shape = make()
        del self._in_progress[hint]
        self._builds[hint] = shape.build
        if name in self.defs:
            self.defs[name] = shape.schema
        return shape

    def _free_name(self, name: str) -> str:
        while name in self.defs or name in self._in_progress.values():
            name += "_"
        return name

    def _record(self, hint: Any) -> Shape:
        cls = get_origin(hint) or hint
        try:
            fields = fields_of(hint, self._names)
        except UNRESOLVED as error:
            raise NoSchema(f"{cls.__name__} ({error})") from None
        schema, build = self.object(fields)
        doc = inspect.cleandoc(vars(cls).get("__doc__") or "")
        if doc and not doc.startswith(cls.__name__ + "("):
            schema["description"] = doc
        return Shape(schema, lambda data: cls(**build(data)))

    def _container(self, make: Any, arguments: tuple[Any, ...]) -> Shape:
        if make is dict:
            key, value = map(self.of, arguments or (str, Any))
            schema: Schema = {"type": "object", "additionalProperties": value.schema or True}
            if key.schema == {"type": "integer"}:
                key = Shape({"pattern": "^(0|-?[1-9][0-9]*)$"}, int)
            elif choices := key.schema.get("enum"):
                texts = {c if isinstance(c, str) else dumps(c).decode(): c for c in choices}
                key = Shape({"enum": list(texts)}, lambda text, build=key.build: build(texts[text]))  # type: ignore[misc]
            elif key.schema.get("type", "string") != "string":
                raise NoSchema(f"a dict with keys of {arguments[0]!r}")
            if key.schema.keys() - {"type"}:
                schema["propertyNames"] = key.schema
            return Shape(
                schema,
                lambda data: {
                    build_at(k, key.build, k): build_at(k, value.build, v) for k, v in data.items()
                },
            )
        if make is tuple and arguments and ... not in arguments:
            items = [self.of(argument) for argument in arguments]
            schema = {"type": "array", "prefixItems": [item.schema for item in items]}
            return Shape(
                schema | {"minItems": len(items), "maxItems": len(items)},
                lambda data: tuple(build_at(i, items[i].build, v) for i, v in enumerate(data)),
            )
        member = arguments[0] if arguments else Any
        item = self.of(member)
        if make in (set, frozenset) and (get_origin(member) or member).__hash__ is None:
            raise NoSchema(f"a set of {member!r}, which is not hashable")
        return Shape(
            {"type": "array", "items": item.schema},
            lambda data: make(build_at(i, item.build, value) for i, value in enumerate(data)),
        )

    def _union(self, members: list[Shape]) -> Shape:
        validators: list[Validator] = []
        others = [member for member in members if member.schema != {"type": "null"}]
        others.sort(key=lambda member: member.schema.get("type") == "number")  # it rounds integers

        def build(data: Any) -> Any:
            if data is None and len(others) < len(members):
                return None
            if len(others) == 1:
                return others[0].build(data)
            validators[:] = validators or [Validator(self.document(m.schema)) for m in others]
            with remembering():
                if not (known := verdict(others, data)):
                    known.append(Invalid("fits no member of the union"))
                    for validator, member in zip(validators, others, strict=True):
                        if isinstance(known[0], Invalid) and validator.accepts(data):
                            try:
                                known[0] = build_at(0, member.build, data)
                            except Invalid as error:
                                known[0] = error
            if isinstance(known[0], Invalid):
                raise Invalid(known[0].problem, known[0].path[1:])
            return known[0]

        members = sorted(members, key=lambda member: member.schema == {"type": "null"})
        return Shape({"anyOf": [member.schema for member in members]}, build)

    def _annotated(self, hint: Any) -> Shape:
        inner, *notes = get_args(hint)
        if any(type(note).__module__.startswith(("pydantic", "annotated_types")) for note in notes):
            schema, build = self._pydantic(hint)
        else:
            schema, build = self.of(inner)
        schema = dict(schema)
        for note in notes:
            if isinstance(note, str):
                schema["description"] = note
            elif isinstance(note, msgspec.Meta):
                schema |= _constraints(note, schema)
                build = partial(_within_bounds, note, build)
        return Shape(schema, build)

    def _pydantic(self, hint: Any) -> Shape:
        from covo_fsm.tools import pydantic_types  # it imports Pydantic, as the user has

        schema, build = pydantic_types.shape_of(hint)
        defs = schema.pop("$defs", {})
        renamed = {name: self._free_name(name) for name in defs}
        self.defs |= {renamed[name]: part for name, part in defs.items()}
        for part in (p for root in (schema, *defs.values()) for p in subschemas(root)):
            if "$ref" in part:
                part["$ref"] = "#/$defs/" + renamed[part["$ref"].removeprefix("#/$defs/")]
        return Shape(schema, build)


def _within_bounds(meta: msgspec.Meta, build: Build, data: Any) -> Any:
    """A schema's bounds pass over text, which is how a `Decimal` may come."""
    value = build(data)
    if isinstance(value, decimal.Decimal):
        for name, holds in BOUNDS.items():
            bound = getattr(meta, name)
            if bound is not None and not holds(value, decimal.Decimal(str(bound))):
                raise Invalid(f"{value} does not meet {KEYWORDS[name]} {bound}")
    return value


def _constraints(meta: msgspec.Meta, schema: Schema) -> Schema:
    given = {keyword: getattr(meta, name) for name, keyword in KEYWORDS.items()}
    for member in schema.get("anyOf", [schema]):
        if unit := LENGTHS.get(str(member.get("type"))):
            given |= {f"min{unit}": meta.min_length, f"max{unit}": meta.max_length}
    if meta.tz is not None:
        zoned = {"type": "string", "pattern": r"([Zz]|:[0-9.]+[-+][0-9:]+)$"}
        given |= {"pattern": zoned["pattern"]} if meta.tz else {"not": zoned}
    return {keyword: value for keyword, value in given.items() if value is not None}


def _choice(choices: tuple[Any, ...]) -> Shape:
    values = [json_copy(choice) for choice in choices]
    schema: Schema = {"enum": values}
    if len(kinds := {type(value) for value in values}) == 1 and (kind := kinds.pop()) in JSON_TYPES:
        schema["type"] = JSON_TYPES[kind]
    # In Python, True == 1; in JSON they differ.
    keys = [(isinstance(value, bool), value) for value in values]
    return Shape(schema, lambda data: choices[keys.index((isinstance(data, bool), data))])


def _leaf(hint: Any) -> Shape:
    if issubclass(cls := get_origin(hint) or hint, PathLike):
        return Shape({"type": "string"}, Path if cls is PathLike else cls)
    try:
        schema = msgspec.json.schema(hint)
    except TypeError:
        raise NoSchema(getattr(hint, "__qualname__", repr(hint))) from None
    if hint in FORMATS:
        schema["format"] = FORMATS[hint]
    if hint is decimal.Decimal:
        schema = {"type": ["string", "number"], "pattern": DECIMAL_PATTERN}
    return Shape(schema, lambda data: msgspec.convert(data, hint))
