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


def example(schema: Any, text: str, root: Any = None, depth: int = 0) -> Any:
    """A small value with `text` in its strings. It may miss patterns and other fine print."""
    root = root or schema
    if not isinstance(schema, dict) or depth > DEEPEST:
        return None

    def inner(part: Any) -> Any:
        return example(part, text, root, depth + 1)

    if "$ref" in schema:
        return inner(root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2]))
    if "const" in schema or "enum" in schema:
        return schema["const"] if "const" in schema else schema["enum"][0]
    if members := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return inner(members[0 if depth < DEEPEST // 2 else -1])  # null comes last
    kind = schema.get("type", "string")
    match kind if isinstance(kind, str) else kind[-1]:
        case "object":
            return {
                k: inner(schema.get("properties", {}).get(k, {}))
                for k in schema.get("required", ())
            }
        case "array":
            count = schema.get("minItems", int(depth < DEEPEST // 2))
            return list(map(inner, schema.get("prefixItems") or [schema.get("items", {})] * count))
        case "integer" | "number":
            least = schema.get("minimum", schema.get("exclusiveMinimum", 0) + 1)
            return min(math.ceil(least), schema.get("maximum", math.inf))
        case "string":
            plain = text.ljust(schema.get("minLength", 0), "x")[: schema.get("maxLength")]
            return FORMATS.get(schema.get("format", ""), plain)
        case other:
            return True if other == "boolean" else None
