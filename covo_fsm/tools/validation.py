"""Checking JSON data against the very schema that the model was shown."""

import math
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from covo_fsm._support.json import json_copy, loads
from covo_fsm.errors import UsageError
from covo_fsm.tools.keywords import mended, remembering

Schema = dict[str, Any]

SCALARS = {"string": (str,), "integer": (int,), "number": (int, float), "boolean": (bool,)}
SCALAR_TEXT = re.compile(r"true|false|-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
MOST_PROBLEMS_TOLD = 5
MAPS_OF_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


class Invalid(Exception):
    """Data that does not fit, with the path to the place."""

    def __init__(self, problem: str, path: list[Any] | None = None) -> None:
        self.problem = problem
        self.path = path or []

    def __str__(self) -> str:
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.path)
        return f"{path.removeprefix('.')[:200]}: {self.problem[:2000]}" if path else self.problem


def subschemas(schema: Any) -> Iterator[Schema]:
    """A schema and all schemas within it. The caller may edit each as it comes."""
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in list(schema.items()):
            if keyword in MAPS_OF_SCHEMAS and isinstance(value, dict):
                yield from subschemas(list(value.values()))
            elif keyword not in ("enum", "const", "default", "examples"):
                yield from subschemas(value)


def check_schema(schema: object) -> None:
    """Raise `UsageError` unless a hand-written schema is valid and complete in itself."""
    import jsonschema
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise UsageError('parameters must be a JSON Schema of "type": "object"')
    if not isinstance(schema.get("$schema", ""), str):
        raise UsageError("$schema must be text")
    try:
        _dialect(schema).check_schema(schema)
        resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
        for part in subschemas(schema):
            for ref in (part.get("$ref"), part.get("$dynamicRef")):
                if isinstance(ref, str) and type(resolver.lookup(ref).contents) not in (dict, bool):
                    raise UsageError(f"$ref {ref!r} does not point to a schema")
    except jsonschema.SchemaError as error:
        raise UsageError(f"invalid JSON Schema at {error.json_path}: {error.message}") from None
    except Unresolvable as error:
        raise UsageError(f"$ref {error.ref!r} is not in the schema, and is never fetched") from None


def _dialect(schema: Schema) -> Any:
    import jsonschema

    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)


class Validator:
    """Enforces a schema. Its one leniency is a number or a boolean that came as a string."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._required = set(schema.get("required", ()))
        # Most calls are a few unconstrained scalars, which need not wait for jsonschema's import.
        self._scalars: dict[str, tuple[type, ...]] | None = None
        if schema.get("type") == "object" and schema.keys() <= _PLAIN_OBJECT:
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
        return mended(_dialect(self.schema), _causes)(schema, registry=Registry())

    def accepts(self, data: Any) -> bool:
        """Whether the data fits as it is."""
        with remembering():
            return bool(self._full.is_valid(data))

    def validate(self, data: Any) -> Any:
        """A valid copy of the data. Raises `Invalid`."""
        if self._is_plain(data):
            return dict(data)
        try:
            holder = [json_copy(data)]
            while errors := self._errors(holder[0]):
                if not sum(_unquote(holder, error) for error in errors):
                    raise Invalid("; ".join(map(_explain, errors[:MOST_PROBLEMS_TOLD])))
        except RecursionError:
            raise Invalid("nested too deeply") from None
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


_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "description", "$defs"}


def _causes(error: Any) -> list[Any]:
    """The errors at the bottom of one. For a union, those of the member that came nearest."""
    members: dict[Any, list[Any]] = {}
    for inner in error.context:
        # The error of a `false` member has no path.
        members.setdefault(next(iter(inner.relative_schema_path), None), []).extend(_causes(inner))
    depth = len(error.absolute_path)

    def distance(errors: list[Any]) -> tuple[bool, int, int]:
        faults = [(e.validator, len(e.absolute_path) - depth) for e in errors if not _is_quoted(e)]
        tags = [("const", 1), ("enum", 1), ("const", 0), ("enum", 0), ("additionalProperties", 0)]
        return ("type", 0) in faults, sum(fault in tags for fault in faults), len(faults)

    nearest = min(members.values(), key=distance, default=[error])
    faults = [each for each in nearest if not _is_quoted(each)]
    return faults[:MOST_PROBLEMS_TOLD] or nearest


def _is_quoted(error: Any) -> bool:
    """Whether taking the quotes off a number or a boolean would mend this error."""
    if not (isinstance(error.instance, str) and SCALAR_TEXT.fullmatch(error.instance)):
        return False
    value, wanted = loads(error.instance), error.validator_value
    if error.validator == "type":
        names = [wanted] if isinstance(wanted, str) else wanted
        return any(type(value) in SCALARS.get(name, ()) for name in names)
    choices = {"enum": wanted, "const": [wanted]}.get(error.validator, ())
    return any(type(value) is type(choice) and value == choice for choice in choices)


def _unquote(holder: list[Any], error: Any) -> bool:
    if not _is_quoted(error):
        return False
    parent: Any = holder
    path: list[Any] = [0, *error.absolute_path]
    *steps, last = path
    for step in steps:
        parent = parent[step]
    if changed := isinstance(parent[last], str):
        parent[last] = loads(parent[last])
    return changed


def _explain(error: Any) -> str:
    message = error.message
    if len(message) > 300:  # it quotes the value, which may be huge
        message = f"{message[:100]} ... {message[-200:]}"
    return str(Invalid(message, list(error.absolute_path)))
