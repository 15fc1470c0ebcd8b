"""An output schema, cut down to what a provider can enforce. The whole is still enforced here."""

from collections.abc import Set
from typing import Any, NamedTuple

from covo_fsm._support.json import dumps, json_copy
from covo_fsm.model import ModelRequest, OutputSpec
from covo_fsm.tools.validation import Schema, subschemas

COMMON = frozenset(
    {"type", "description", "enum", "anyOf", "$ref", "$defs", "items", "format"}
    | {"properties", "required", "additionalProperties"}
)
BOUNDS = frozenset({"minimum", "maximum", "minItems", "maxItems"})
FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}


class Subset(NamedTuple):
    """The part of JSON Schema that a provider takes."""

    keywords: Set[str]
    requires_all: bool = False  # no property may be optional
    open_objects: bool = False  # a dict with any keys, or a value of any type
    recursion: bool = True


OPENAI = Subset(
    COMMON | BOUNDS | {"pattern", "multipleOf", "exclusiveMinimum", "exclusiveMaximum"},
    requires_all=True,
)
ANTHROPIC = Subset(COMMON, recursion=False)
GEMINI = Subset(COMMON | BOUNDS | {"prefixItems"}, open_objects=True)


def fitted(output: OutputSpec, subset: Subset) -> Schema | None:
    """The schema within a subset, or `None` if its shape cannot be put that way."""
    key = repr((sorted(subset.keywords), subset[1:]))
    if key not in output.encoded:
        schema = json_copy(output.schema)
        fits = all(_fit(part, subset) for part in subschemas(schema))
        output.encoded[key] = schema if fits and (subset.recursion or not _recurs(schema)) else None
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
    if told := {key: part.pop(key) for key in lost}:
        part["description"] = f"{part.get('description', '')} {dumps(told).decode()}".lstrip()
    return True


def _recurs(schema: Schema) -> bool:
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
