"""A server's result as a tool's value."""

import base64
import json
from contextlib import suppress
from typing import Any

from mcp import types

from covo_fsm import Image

# What every provider takes. Any other attachment could end the run, so it is only mentioned.
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
HIDDEN = "[The result has {} content that cannot be shown.]"
VERDICT_TYPES = ("boolean", ["boolean", "null"], ["null", "boolean"])
OPTIONAL_VERDICTS = [[{"type": name} for name in names] for names in VERDICT_TYPES[1:]]


def value_of(result: types.CallToolResult) -> Any:
    """Text, or structured content, or a list of those and images."""
    parts: list[Any] = [_part(block, is_alone=len(result.content) == 1) for block in result.content]
    if result.structured_content is not None:
        parts = _with_data(parts, result)
    elif parts in (["true"], ["false"]):  # as text, a failed check would count as a success
        return parts == ["true"]
    if len(parts) == 1:
        return parts[0]
    return parts if any(isinstance(part, Image) for part in parts) else text_of(parts)


def is_verdict(schema: Any) -> bool:
    """Whether a tool's output schema is that of a `bool`, or of `bool | None`."""
    match schema:
        case {"properties": {"result": dict(result), **others}} if not others:
            return result.get("type") in VERDICT_TYPES or result.get("anyOf") in OPTIONAL_VERDICTS
    return False


def text_of(value: Any) -> str:
    """Such a value as text, with a note for each image."""
    return "\n".join(map(_text, value if isinstance(value, list) else [value]))


def _text(part: Any) -> str:
    if isinstance(part, Image):
        return HIDDEN.format(part.media_type)
    return part if isinstance(part, str) else json.dumps(part, ensure_ascii=False)


def _with_data(parts: list[Any], result: types.CallToolResult) -> list[Any]:
    """Servers say the same thing as text and as data. Keep one of the two, and all else."""
    data = result.structured_content
    texts = [part for part in parts if isinstance(part, str)]
    images = [part for part in parts if isinstance(part, Image)]
    parsed = list(map(_parsed, texts))
    if isinstance(data, dict) and len(data) == 1:  # a value that is no object has to be wrapped
        [(key, value)] = data.items()
        blocks = result.model_dump(mode="json", by_alias=True, exclude_unset=True).get("content")
        if blocks and value in (blocks, _only(blocks)):
            return parts
        joined = [gap.join(texts) for gap in ("", "\n", "\n\n") if texts]
        if value in (texts, parsed, _only(parsed), *joined) or (key == "result" and not texts):
            says_all = key == "result" or isinstance(value, str)  # {"count": 7} says more than 7
            return [value if says_all else data, *images]
    if data == parsed:  # a list, with a block for each item
        return [data, *images]
    fields = data.values() if isinstance(data, dict) else [data]
    repeated = {field for field in fields if isinstance(field, str)}
    repeated |= {text for text, value in zip(texts, parsed, strict=True) if value == data}
    return [*(part for part in parts if isinstance(part, Image) or part not in repeated), data]


def _only(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _part(block: types.ContentBlock, is_alone: bool) -> str | Image:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[{block.name}]({block.uri}) {block.description or ''}".rstrip()
    if not isinstance(block, types.EmbeddedResource):
        return _binary(block.data, block.mime_type)
    if isinstance(block.resource, types.TextResourceContents):
        return block.resource.text if is_alone else f"[{block.resource.uri}]\n{block.resource.text}"
    return _binary(block.resource.blob, block.resource.mime_type)


def _binary(data: str, media_type: str | None) -> str | Image:
    if media_type in IMAGE_TYPES:
        with suppress(ValueError):
            if content := base64.b64decode(data):
                return Image(content, media_type)
    return HIDDEN.format(media_type or "binary")
