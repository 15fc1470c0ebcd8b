"""The content of a message, to and from the protocol's parts."""

import base64
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import msgspec
from attrs import frozen
from starlette.exceptions import HTTPException

from covo_fsm import File, Image, Message

MAX_PARTS = 32
MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
MEDIA_PARTS = ("image", "audio", "video", "document")

# With the slash straight after the host, no two parsers can differ on where it leads.
HTTPS_URL = re.compile(r"https://([^/]+)/[!-~]{0,4096}")

Parts = Sequence[str | Image | File]


class _Source(msgspec.Struct, rename="camel"):
    type: str
    value: str
    mime_type: str | None = None


class _Part(msgspec.Struct):
    type: str
    text: str = ""
    source: _Source | None = None
    metadata: Any = None


Content = str | Annotated[list[_Part], msgspec.Meta(max_length=MAX_PARTS)]


@frozen
class Attachments:
    """What a client may attach. `max_bytes` is for all of a thread's attachments together."""

    media_types: frozenset[str]
    hosts: frozenset[str]
    max_bytes: int

    def read(self, content: Content) -> list[str | Image | File]:
        """A client's content as our parts."""
        if isinstance(content, str):
            return [content]
        return [part.text if part.type == "text" else self._attachment(part) for part in content]

    def _attachment(self, part: _Part) -> Image | File:
        if part.type not in MEDIA_PARTS or (source := part.source) is None:
            known = ", ".join(MEDIA_PARTS)
            raise HTTPException(
                422, f"a part is text, or one of {known} with a source; not {part.type!r:.40}"
            )
        media_type = source.mime_type
        if media_type not in self.media_types:
            allowed = ", ".join(sorted(self.media_types)) or "none"
            raise HTTPException(
                422, f"the mimeType {media_type!r:.80} is not among the media_types: {allowed}"
            )
        kind = Image if media_type.startswith("image/") else File
        name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
        if name is not None and not (isinstance(name, str) and len(name) <= 256):
            raise HTTPException(422, "a filename is text of up to 256 characters")
        if source.type == "url":
            if not ((url := HTTPS_URL.fullmatch(source.value)) and url[1] in self.hosts):
                raise HTTPException(422, "an attachment's URL must be https, on attachment_hosts")
            return kind(None, media_type, source.value, name)
        if source.type != "data":  # a provider's file id could name another user's file
            raise HTTPException(422, f"a source is data or url, not {source.type!r:.40}")
        try:
            return kind(base64.b64decode(source.value, validate=True), media_type, None, name)
        except ValueError:
            raise HTTPException(422, "an attachment's data is not Base64") from None

    def require_room(self, new: Parts, messages: Iterable[Message]) -> None:
        """A client sends them all back with each request, and that must go on fitting."""
        stored = (part for each in messages for part in parts_of(each))
        if (size := _size(new)) and size + _size(stored) > self.max_bytes:
            raise HTTPException(413, f"a thread's attachments may have {self.max_bytes} bytes")


def _size(parts: Iterable[str | Image | File]) -> int:
    return sum(len(part.data or b"") for part in parts if not isinstance(part, str))


def parts_of(message: Message) -> Parts:
    """The parts of a prompt, or of a result that someone gave."""
    if message.role == "tool" and message.decided_by:
        return [message.text, *message.attachments]
    return message.parts if message.role == "user" else ()


def written(parts: Parts) -> Any:
    """Our parts as the protocol's content."""
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else list(map(_written, parts))


def _written(part: str | Image | File) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    family = (part.media_type or part.kind).partition("/")[0]
    source = {"type": "url" if part.url else "data", "value": part.url or part.base64}
    return {
        "type": family if family in MEDIA_PARTS else "document",
        "source": source | {"mimeType": part.media_type},
        "metadata": {"filename": part.name} if part.name else None,
    }


def gist(content: Content) -> str | list[str]:
    """What content says, so that it compares equal after a trip through any client."""
    if isinstance(content, str):
        return content
    values = [part.source.value if part.source else part.text for part in content]
    return values if any(part.source for part in content) else "\n".join(values)


def gist_of(parts: Parts) -> str | list[str]:
    """The `gist` of our parts."""
    return gist(msgspec.convert(written(parts), str | list[_Part]))
