"""A JSON Schema in the plain forms of draft 2020-12, which are all that providers agree on."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from covo_fsm._support.json import dumps, json_copy
from covo_fsm._support.schema import NOT_THERE, Schema, pointed_at, subschemas

DEFINITION = "#/$defs/"
NOT_AT_THE_ROOT = ("$ref", "allOf", "anyOf", "oneOf", "not", "enum", "const")


def current(original: Schema) -> Schema:
    """A copy that means the same, with no older draft's forms, and with `items` on each array."""
    schema: Schema = json_copy(original)
    schema.pop("$schema", None)
    if _gather_definitions(schema):
        schema = json_copy(schema)  # so that no part is in two places
    for part in subschemas(schema):
        if isinstance(part.get("required"), bool):
            del part["required"]
        if "#" in str(part.get("$id")):
            del part["$id"]
        for bound in ("minimum", "maximum"):
            exclusive = f"exclusive{bound.title()}"
            if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and bound in part:
                part[exclusive] = part.pop(bound)
        if isinstance(part.get("items"), list):
            part["prefixItems"] = part["items"]
            part["items"] = part.pop("additionalItems", True)
        kind = part.get("type")
        if kind == "array" or (isinstance(kind, list) and "array" in kind):
            _give_items(part)
    return schema


def _gather_definitions(schema: Schema) -> bool:
    """Make each reference point into `$defs`, so that other parts can move. Was any changed?"""
    names: dict[str, str] = {}
    gathered = {}
    for part in subschemas(schema):
        ref = str(part.get("$ref"))
        if not ref.startswith("#/") or re.fullmatch(r"#/\$defs/[^/]+", ref):
            continue
        with suppress(*NOT_THERE):  # it is relative to an inner `$id`
            target = pointed_at(schema, ref)
            name = names.setdefault(ref, f"{re.sub(r'[^A-Za-z0-9]', '', ref)[-40:]}_{len(names)}")
            gathered[name], part["$ref"] = target, DEFINITION + name
    if gathered:
        schema.pop("definitions", None)
        schema["$defs"] = schema.get("$defs", {}) | gathered
    return bool(gathered)


def _give_items(array: Schema) -> None:
    if isinstance(items := array.get("items", True), dict):
        return
    first = array.get("prefixItems", [])
    if items is False:
        array["maxItems"] = min(len(first), array.get("maxItems", len(first)))
    # After a whole tuple, `items` binds nothing. It is for servers that read nothing else.
    is_whole = first and array.get("maxItems") == len(first)
    array["items"] = _any_of(first) if is_whole else {}


def _any_of(options: list[Any]) -> Any:
    distinct = list({dumps(option): json_copy(option) for option in options}.values())
    return distinct[0] if len(distinct) == 1 else {"anyOf": distinct}


def flattened(schema: Schema) -> Schema:
    """A current schema as one object with properties. The choices at its root are told in words."""
    schema["properties"], required = _members(schema, schema, set())
    if required:
        schema["required"] = required
    schema.pop("$ref", None)
    put_in_words(schema, [keyword for keyword in NOT_AT_THE_ROOT if keyword in schema])
    return {"type": "object"} | schema


def _members(part: Any, root: Schema, seen: set[str]) -> tuple[Schema, list[str]]:
    """The properties that an object may have in any of its forms, and those that all need."""
    if not isinstance(part, dict):
        return {}, []
    always = list(part.get("allOf", ()))
    if (ref := part.get("$ref", "")).startswith(DEFINITION) and ref not in seen:
        seen.add(ref)
        always.append(pointed_at(root, ref))
    properties, required = dict(part.get("properties", {})), list(part.get("required", ()))
    for each in always:
        more, needed = _members(each, root, seen)
        properties, required = more | properties, required + needed
    for keyword in ("anyOf", "oneOf"):
        forms = [_members(each, root, seen) for each in part.get(keyword, ())]
        options: dict[str, list[Any]] = {}
        for more, _ in forms:
            for name, option in more.items():
                options.setdefault(name, []).append(option)
        properties = {name: _any_of(each) for name, each in options.items()} | properties
        if forms:
            required += [name for name in forms[0][1] if all(name in form[1] for form in forms)]
    return properties, list(dict.fromkeys(required))


def put_in_words(part: Schema, keywords: Iterable[str]) -> None:
    """Move some keywords into the description, where the model can still read them."""
    if told := {keyword: part.pop(keyword) for keyword in keywords if keyword in part}:
        part["description"] = f"{part.get('description', '')} {dumps(told).decode()}".lstrip()
