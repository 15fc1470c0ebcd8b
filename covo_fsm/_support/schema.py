"""Walking a JSON Schema, alone or beside data."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

MAPS_OF_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
NOT_THERE = (LookupError, TypeError, ValueError)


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


def pointed_at(root: Any, ref: str) -> Any:
    """The part that a reference such as "#/$defs/a" points at. Raises one of `NOT_THERE`."""
    for step in unquote(ref).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        root = root[int(key) if isinstance(root, list) else key]
    return root


def map_leaves(
    data: Any, root: Schema, kind: type, change: Callable[[Any, list[Schema]], Any]
) -> Any:
    """A copy of data, with `change(leaf, rules)` in place of each leaf of one `kind`.

    The rules are all the schemas that may apply at that place, whichever member of a union fits.
    """

    def visit(value: Any, schemas: list[Any]) -> Any:
        if not isinstance(value, (dict, list, kind)):
            return value
        rules = list(_alternatives(schemas, root))
        if isinstance(value, dict):
            return {k: visit(v, [_property(rule, k) for rule in rules]) for k, v in value.items()}
        if isinstance(value, list):
            return [visit(v, [_item(rule, i) for rule in rules]) for i, v in enumerate(value)]
        return change(value, rules)

    return visit(data, [root])


def _alternatives(schemas: list[Any], root: Schema) -> Iterator[Schema]:
    """The schemas, and all that they refer to or are made of, each once."""
    queue, seen = list(schemas), set()
    for schema in queue:
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            for keyword in ("anyOf", "oneOf", "allOf"):
                queue += schema.get(keyword, ())
            if "$ref" in schema:
                with suppress(*NOT_THERE):
                    queue.append(pointed_at(root, schema["$ref"]))


def _property(schema: dict[str, Any], key: str) -> Any:
    if key in schema.get("properties", ()):
        return schema["properties"][key]
    patterned = list(schema.get("patternProperties", {}).values())
    return {"anyOf": [schema.get("additionalProperties"), *patterned]}


def _item(schema: dict[str, Any], index: int) -> Any:
    first = schema.get("prefixItems", ())
    return first[index] if index < len(first) else schema.get("items")
