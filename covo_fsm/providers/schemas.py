"""Schemas, cut down to what a provider takes. The whole of each is still enforced here."""

import re
from collections import Counter
from collections.abc import Set
from typing import Any, NamedTuple

from covo_fsm._support.json import dumps
from covo_fsm._support.schema import Schema, subschemas
from covo_fsm.model import ModelRequest, OutputSpec, ToolSpec
from covo_fsm.providers.schema_drafts import current, flattened, put_in_words

COMMON = frozenset(
    {"type", "description", "enum", "anyOf", "$ref", "$defs", "items", "format"}
    | {"properties", "required", "additionalProperties"}
)
BOUNDS = frozenset({"minimum", "maximum", "minItems", "maxItems"})
FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
RARE_SYNTAX = re.compile(r"\(\?[=!<]|\\[pPk1-9]")  # lookarounds, Unicode classes, back references


class Subset(NamedTuple):
    """The part of JSON Schema that a provider enforces in an answer, and takes from a tool."""

    keywords: Set[str]
    requires_all: bool = False  # no property may be optional
    open_objects: bool = False  # a dict with any keys, or a value of any type
    recursion: bool = True
    rare_syntax: bool = True  # in a pattern
    parameter_name: str = "(?s).*"
    limits: tuple[tuple[str, int], ...] = ()  # of what `_sizes` counts


OPENAI = Subset(
    COMMON | BOUNDS | {"pattern", "multipleOf", "exclusiveMinimum", "exclusiveMaximum"},
    requires_all=True,
    rare_syntax=False,
    limits=(("properties", 5000), ("enum values", 1000), ("depth", 10)),
)
ANTHROPIC = Subset(
    COMMON,
    recursion=False,
    parameter_name="[A-Za-z0-9_.-]{1,64}",
    limits=(("unions", 16), ("optional properties", 24)),
)
GEMINI = Subset(COMMON | BOUNDS | {"prefixItems"}, open_objects=True)


def parameters(tool: ToolSpec, subset: Subset) -> Schema:
    """A tool's schema, in a form that does not get the whole request refused."""
    schema = flattened(current(tool.parameters))
    for part in subschemas(schema):
        put_in_words(part, _unread_pattern(part, subset))
    properties = schema["properties"]
    if odd := [name for name in properties if not re.fullmatch(subset.parameter_name, name)]:
        # The model can still give them, as further properties.
        required = schema.get("required", [])
        told = {name: properties.pop(name) for name in odd}
        schema["further properties"] = told
        schema["further required"] = [name for name in required if name in told]
        put_in_words(schema, ["further properties", "further required"])
        schema["required"] = [name for name in required if name not in told]
        schema["additionalProperties"] = True
    return schema


def _unread_pattern(part: Schema, subset: Subset) -> list[str]:
    unread = not subset.rare_syntax and RARE_SYNTAX.search(str(part.get("pattern", "")))
    return ["pattern"] if unread else []


def fitted(output: OutputSpec, subset: Subset) -> Schema | None:
    """An output's schema within a subset, or `None` if its shape cannot be put that way."""
    key = repr((sorted(subset.keywords), subset[1:]))
    if key not in output.encoded:
        schema = current(output.schema)
        fits = (
            all(_fit(part, subset) for part in subschemas(schema))
            and (subset.recursion or not _recurs(schema))
            and all(_sizes(schema)[what] <= limit for what, limit in subset.limits)
        )
        output.encoded[key] = schema if fits else None
    result: Schema | None = output.encoded[key]
    return result


def _fit(part: Schema, subset: Subset) -> bool:
    if not subset.requires_all:  # or else the model must write the value, and so has to know it
        part.pop("default", None)
    if "oneOf" in part:
        part["anyOf"] = part.pop("oneOf")
    if "const" in part:
        part["enum"] = [part.pop("const")]
    if "$ref" in part:
        if part.keys() - {"$ref", "$defs"}:  # nothing may stand beside it
            part["anyOf"] = [{"$ref": part.pop("$ref")}]
    elif "properties" in part:
        part.setdefault("additionalProperties", False)
        if subset.requires_all:
            part["required"] = list(part["properties"])
    elif not subset.open_objects and (
        part.get("type") == "object" or not part.keys() & {"type", "anyOf", "enum"}
    ):
        return False
    if "allOf" in part or ("prefixItems" in part and "prefixItems" not in subset.keywords):
        return False
    if not subset.open_objects and part.get("additionalProperties", False) is not False:
        return False
    lost = [key for key in part if key not in subset.keywords]
    lost += ["format"] * (part.get("format", "date") not in FORMATS)
    put_in_words(part, lost + _unread_pattern(part, subset))
    return True


def _sizes(schema: Schema) -> Counter[str]:
    sizes = Counter(depth=_depth(schema))
    for part in subschemas(schema):
        properties = part.get("properties", {})
        sizes["properties"] += len(properties)
        sizes["optional properties"] += len(properties.keys() - part.get("required", ()))
        sizes["enum values"] += len(part.get("enum", ()))
        sizes["unions"] += "anyOf" in part or isinstance(part.get("type"), list)
    return sizes


def _depth(schema: Any) -> int:
    """How deep objects are nested, where no reference is followed."""
    if not isinstance(schema, dict):
        return 0
    own = [*schema.get("properties", {}).values(), *schema.get("anyOf", ()), schema.get("items")]
    depth = ("properties" in schema) + max(map(_depth, own))
    return max([depth, *map(_depth, schema.get("$defs", {}).values())])


def _recurs(schema: Schema) -> bool:
    if any(part.get("$ref") == "#" for part in subschemas(schema)):
        return True
    refers = {
        f"#/$defs/{name}": {inner["$ref"] for inner in subschemas(part) if "$ref" in inner}
        for name, part in schema.get("$defs", {}).items()
    }
    while leaves := [name for name, targets in refers.items() if not targets & refers.keys()]:
        for name in leaves:
            del refers[name]
    return bool(refers)


def instructions(request: ModelRequest, enforced: Any) -> str:
    """The system prompt. Where the provider enforces no schema, it asks for the output in words.

    So it does after an answer that did not fit: some servers ignore a schema and do not say so.
    """
    if request.output is None or (enforced and not request.reformatting):
        return request.system_prompt
    ask = "Give your final answer as JSON alone, with no other text. It must fit this JSON Schema:"
    return f"{request.system_prompt}\n\n{ask}\n{dumps(request.output.schema).decode()}".lstrip()
