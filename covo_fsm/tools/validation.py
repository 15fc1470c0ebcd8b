"""Checking JSON data against the very schema that the model was shown."""

import math
from functools import cached_property, reduce
from operator import getitem
from typing import Any

from covo_fsm._support.json import bounded, json_copy
from covo_fsm._support.schema import Schema, subschemas
from covo_fsm.errors import UsageError
from covo_fsm.tools.reading import keep_digits, read_json
from covo_fsm.tools.schema_keywords import (
    NULL_FOR_OPTIONAL,
    formats,
    is_python_pattern,
    remembering,
    validator_class,
)

SCALARS = {"string": (str,), "integer": (int,), "number": (int, float), "boolean": (bool,)}
TYPES = {**SCALARS, "array": (list,), "object": (dict,), "null": (type(None),)}
PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "description", "$defs"}
# Marks a schema whose data goes to a before-validator of the user's. It is never shown.
PREPROCESSED = "x-preprocessed"
MOST_PROBLEMS_TOLD = 5


class Invalid(Exception):
    """Data that does not fit, with the path to the place."""

    def __init__(self, problem: str, path: list[Any] | None = None) -> None:
        self.problem = problem
        self.path = path or []

    def __str__(self) -> str:
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.path)
        path = path.lstrip(".")
        return f"{path[:200]}: {self.problem[:2000]}" if path else self.problem


class NoSchema(Exception):
    """A type that JSON cannot express."""


def check_schema(schema: object) -> None:
    """Raise `UsageError` unless a hand-written schema is valid and complete in itself."""
    import jsonschema
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise UsageError('parameters must be a JSON Schema of "type": "object"')
    if not isinstance(schema.get("$schema", ""), str):
        raise UsageError("$schema must be text")
    try:
        _dialect(schema).check_schema(schema, format_checker=formats())
        resolver = Registry().resolver_with_root(Resource.from_contents(schema, DRAFT202012))
        for part in subschemas(schema):
            for ref in (part.get("$ref"), part.get("$dynamicRef")):
                if isinstance(ref, str) and not _is_schema(resolver, ref):
                    raise UsageError(f"$ref {ref!r} does not point to a schema")
    except jsonschema.SchemaError as error:
        raise UsageError(f"invalid JSON Schema at {error.json_path}: {error.message}") from None
    except Unresolvable as error:
        raise UsageError(f"$ref {error.ref!r} is not in the schema, and is never fetched") from None
    if any("unevaluatedProperties" in part for part in subschemas(schema)):
        patterns = (p for part in subschemas(schema) for p in part.get("patternProperties", ()))
        if not all(map(is_python_pattern, patterns)):  # jsonschema gives them to `re`
            raise UsageError("with unevaluatedProperties, patternProperties must be Python's")


def _is_schema(resolver: Any, ref: str) -> bool:
    try:
        return isinstance(resolver.lookup(ref).contents, dict | bool)
    except (AttributeError, TypeError, ValueError):  # it leads into a list or a scalar
        return False


def _dialect(schema: Schema) -> Any:
    import jsonschema

    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)


class Validator:
    """Enforces a schema. A value that does not fit, but can mean only one thing, is read as that.

    `schema` is the schema to show. If parts of it were marked `PREPROCESSED`, `lenient` takes
    anything in their place, and is asked about the data that does not fit.
    """

    def __init__(self, schema: Schema) -> None:
        self.lenient: Validator | None = None
        if any(PREPROCESSED in part for part in subschemas(schema)):
            schema, opened = json_copy(schema), json_copy(schema)
            for part in subschemas(schema):
                part.pop(PREPROCESSED, None)
            for part in subschemas(opened):
                if PREPROCESSED in part:
                    part.clear()
            self.lenient = Validator(opened)
        self.schema = schema
        self._required = set(schema.get("required", ()))
        # Most calls are a few unconstrained scalars, which need not wait for jsonschema's import.
        self._scalars: dict[str, tuple[type, ...]] | None = None
        if schema.get("type") == "object" and schema.keys() <= PLAIN_OBJECT:
            self._scalars = {
                name: SCALARS.get(str(part.get("type")), ())
                for name, part in schema.get("properties", {}).items()
                if isinstance(part, dict) and part.keys() <= {"type", "description", "default"}
            }

    @cached_property
    def _full(self) -> Any:
        from referencing import Registry

        # On meeting `$schema` again through a `$ref`, jsonschema would go back to its own keywords.
        schema = {keyword: value for keyword, value in self.schema.items() if keyword != "$schema"}
        return validator_class(_dialect(self.schema), _causes)(schema, registry=Registry())

    def accepts(self, data: Any) -> bool:
        """Whether the data fits as it is."""
        with remembering():
            return bool((self.lenient or self)._full.is_valid(data))

    def validate(self, data: Any) -> Any:
        """A valid copy of the data. Raises `Invalid`."""
        if self._is_plain(data):
            return dict(data)
        try:
            return self._read(json_copy(data))
        except RecursionError:
            raise Invalid("nested too deeply") from None
        except Invalid:
            if self.lenient is None:
                raise
        return self.lenient.validate(data)

    def _read(self, data: Any) -> Any:
        holder = [data]
        reread: set[tuple[Any, ...]] = set()  # each place once, or two rules could take turns
        while errors := self._errors(holder[0]):
            count = len(reread)
            for error in errors:
                path = (0, *error.absolute_path)
                if path not in reread and _reread(holder, path, error):
                    reread.add(path)
            if len(reread) == count:
                raise Invalid("; ".join(map(_explain, errors[:MOST_PROBLEMS_TOLD])))
            try:
                holder[0] = keep_digits(bounded(holder[0]), self.schema)
            except ValueError as error:
                raise Invalid(str(error)) from None
        return holder[0]

    def _errors(self, data: Any) -> list[Any]:
        with remembering():
            return [cause for error in self._full.iter_errors(data) for cause in _causes(error)]

    def _is_plain(self, data: Any) -> bool:
        scalars = self._scalars
        if scalars is None or not isinstance(data, dict) or not self._required <= data.keys():
            return False
        for name, value in data.items():
            kind = type(value)
            if kind not in scalars.get(name, ()) or (kind is float and not math.isfinite(value)):
                return False
        return True


def _causes(error: Any) -> list[Any]:
    """The errors at the bottom of one. For a union, those of the member that came nearest."""
    members: dict[Any, list[Any]] = {}
    for inner in error.context:
        # The error of a `false` member has no path.
        members.setdefault(next(iter(inner.relative_schema_path), None), []).extend(_causes(inner))
    depth = len(error.absolute_path)

    def distance(errors: list[Any]) -> tuple[bool, int, int]:
        faults = [(e.validator, len(e.absolute_path) - depth) for e in errors if _is_fault(e)]
        tags = [("const", 1), ("enum", 1), ("const", 0), ("enum", 0), ("additionalProperties", 0)]
        return ("type", 0) in faults, sum(fault in tags for fault in faults), len(faults)

    nearest = min(members.values(), key=distance, default=[error])
    faults = [each for each in nearest if _is_fault(each)]
    return faults[:MOST_PROBLEMS_TOLD] or nearest


_NO_READING, _LEFT_OUT = object(), object()


def _is_fault(error: Any) -> bool:
    return _reading(error) is _NO_READING


def _reread(holder: list[Any], path: tuple[Any, ...], error: Any) -> bool:
    """Put the reading of a refused value in its place, if it has one."""
    parent: Any = reduce(getitem, path[:-1], holder)
    # An error in the name of a property has the path of its object.
    if isinstance(parent[path[-1]], dict) or (reading := _reading(error)) is _NO_READING:
        return False
    if reading is _LEFT_OUT:
        del parent[path[-1]]
    else:
        parent[path[-1]] = reading
    return True


def _reading(error: Any) -> Any:
    """The one thing that a refused value can mean, if that loses nothing and meets the rule."""
    value = error.instance
    if error.validator == NULL_FOR_OPTIONAL:
        return _LEFT_OUT
    if error.validator not in ("type", "enum", "const"):
        return _NO_READING
    # Not a float, whose digits as written are gone by now, and not for bytes in Base64.
    if type(value) is int and "contentEncoding" not in error.schema:
        return str(value) if _meets(str(value), error) else _NO_READING
    while type(value) is str:  # it may be JSON that was encoded once too often, or twice
        try:
            value = read_json(value)
        except ValueError:
            break
        if _meets(keep_digits(value, {}), error):
            return value
    return _NO_READING


def _meets(value: Any, error: Any) -> bool:
    wanted = error.validator_value
    if error.validator == "type":
        names = [wanted] if isinstance(wanted, str) else wanted
        return any(type(value) in TYPES.get(name, ()) for name in names)
    choices = wanted if error.validator == "enum" else [wanted]
    return any(type(value) is type(choice) and value == choice for choice in choices)


def _explain(error: Any) -> str:
    message = error.message
    if len(message) > 300:  # it quotes the value, which may be huge
        message = f"{message[:100]} ... {message[-200:]}"
    return str(Invalid(message, list(error.absolute_path)))
