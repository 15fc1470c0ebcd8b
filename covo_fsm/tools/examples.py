"""Made-up data that fits a JSON Schema, for scripted calls and answers."""

import math
from typing import Any

FORMATS = {
    "date": "2030-01-07",
    "date-time": "2030-01-07T12:00:00Z",
    "time": "12:00:00",
    "duration": "PT1H",
    "uuid": "00000000-0000-4000-8000-000000000000",
    "email": "someone@example.com",
    "uri": "https://example.com/",
}
DEEPEST = 8
STYLES = ("full", "least", "negative")


def example(schema: Any, text: str, root: Any = None, depth: int = 0, style: str = "") -> Any:
    """A small value that fits `schema`, with `text` in its strings. It may miss the fine print.

    In the `style` "full" it has optional fields too, and last choices. In "least" it is as empty as
    may be, and in "negative" its numbers are below zero where they may be. For a part of a schema,
    `root` is the whole and `depth` how far down the part is.
    """
    root = root or schema
    if not isinstance(schema, dict) or depth > DEEPEST:
        return None

    def inner(part: Any) -> Any:
        return example(part, text, root, depth + 1, style)

    is_full, is_least = style == "full" and depth < DEEPEST // 2, style == "least"

    if "$ref" in schema:
        return inner(root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2]))
    if "const" in schema or "enum" in schema:
        return schema["const"] if "const" in schema else schema["enum"][-is_full]
    if members := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return inner(members[-1 if is_least or depth >= DEEPEST // 2 else 0])  # null comes last
    kind = schema.get("type", "string")
    match kind if isinstance(kind, str) else kind[-1]:
        case "object":
            properties = schema.get("properties", {})
            keys = [*schema.get("required", ()), *(properties if is_full else ())]
            return {key: inner(properties.get(key, {})) for key in keys}
        case "array":
            count = schema.get("minItems", int(depth < DEEPEST // 2 and not is_least))
            return list(map(inner, schema.get("prefixItems") or [schema.get("items", {})] * count))
        case "integer" | "number":
            usual = {"least": 0, "negative": -3, "full": 2}.get(style, 1)
            least = schema.get("minimum", schema.get("exclusiveMinimum", usual - 1) + 1)
            return min(math.ceil(least), schema.get("maximum", math.inf))
        case "string":
            plain = "" if is_least else text
            plain = plain.ljust(schema.get("minLength", 0), "x")[: schema.get("maxLength")]
            return FORMATS.get(schema.get("format", ""), plain)
        case other:
            return not is_least if other == "boolean" else None
