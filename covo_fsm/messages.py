"""The messages of a conversation, the same for every provider."""

import base64
import re
from collections.abc import Iterable, Sequence
from os import PathLike
from typing import Any, ClassVar, Literal, Self

from attrs import field, frozen

from covo_fsm._support.json import read_only, well_formed
from covo_fsm.errors import UsageError

WRITTEN_IF_SET = {"json": "if set"}  # marks a field that JSON leaves out while it has its default
WEB_ADDRESS = re.compile(r"(?ai)https?://[^\x00-\x1f\x7f]+")


@frozen
class Usage:
    """Token counts, and the provider's own searches.

    Attributes:
        input_tokens: All of the input, whether cached or not.
        output_tokens: All of the output, with the reasoning.
        cached_tokens: The part of the input that was read from the provider's cache.
        cache_write_tokens: The part of the input that was written to it.
        reasoning_tokens: The part of the output that was thinking.
        web_searches: How often the provider searched.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    web_searches: int = field(default=0, eq=False, metadata=WRITTEN_IF_SET)

    @property
    def total_tokens(self) -> int:
        """Input and output together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.web_searches + other.web_searches,
        )


NO_USAGE = Usage()


@frozen
class Attachment:
    """Bytes with a media type, or a URL that the provider fetches. We never fetch it.

    Attributes:
        data: The content, unless there is a `url`.
        media_type: Such as "image/png". `data` needs one.
        url: Where the provider finds it.
        name: The file's name.
    """

    kind: ClassVar[str]
    data: bytes | None = field(default=None, repr=False)
    media_type: str | None = None
    url: str | None = None
    name: str | None = None

    def __attrs_post_init__(self) -> None:
        given_bytes = isinstance(self.data, bytes) and self.media_type and self.url is None
        if not given_bytes and not (self.url and self.data is None):
            raise UsageError(f"{type(self).__name__} takes bytes and a media_type, or url=")

    @classmethod
    def from_path(cls, path: str | PathLike[str], media_type: str | None = None) -> Self:
        """Read a file. Its ending gives the `media_type`, unless you do."""
        import mimetypes
        from pathlib import Path

        file = Path(path)
        return cls(file.read_bytes(), media_type or mimetypes.guess_type(file)[0], name=file.name)

    @property
    def base64(self) -> str:
        """The bytes, as providers take them."""
        return base64.b64encode(self.data or b"").decode()

    @property
    def uri(self) -> str:
        """The URL, or the bytes as a `data:` URL."""
        return self.url or f"data:{self.media_type};base64,{self.base64}"


@frozen
class Image(Attachment):
    """A picture, in a prompt or a tool's result."""

    kind: ClassVar[str] = "image"


@frozen
class File(Attachment):
    """A document, such as a PDF, in a prompt or a tool's result."""

    kind: ClassVar[str] = "file"


Part = str | Image | File
Prompt = str | Sequence[Part]


@frozen
class ToolCall:
    """A model's request to run the tool `name`. Its result has the `id` as `call_id`.

    `arguments` is read-only. `malformed` says why the model's were no JSON object; they are then
    `{}`, and the call never runs.
    """

    id: str = field(converter=well_formed)
    name: str = field(default="", converter=well_formed)
    arguments: dict[str, Any] = field(factory=dict, converter=read_only)
    malformed: str | None = None


@frozen
class Citation:
    """The `url` of a page that a reply draws on. `title` is plain text, empty if none was given."""

    url: str = field(converter=well_formed)
    title: str = field(default="", converter=well_formed)


@frozen
class Native:
    """Data of one provider's own, such as signed reasoning. It goes back to that provider alone."""

    provider: str
    data: Any = field(repr=False)


@frozen
class _Message:
    # Providers keep a message's wire form here, so that it is encoded once and not once a turn.
    encoded: dict[str, Any] = field(factory=dict, init=False, eq=False, repr=False)


def _content(prompt: Prompt) -> str | tuple[Part, ...]:
    if isinstance(prompt, str):
        return well_formed(prompt)
    if isinstance(prompt, list | tuple) and all(isinstance(part, Part) for part in prompt):
        return tuple(well_formed(part) if isinstance(part, str) else part for part in prompt)
    raise UsageError(f"a prompt is text, or a list of text, Image and File; got {prompt!r:.80}")


def _calls(calls: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    return tuple(calls)


def _web_pages(citations: Iterable[Citation]) -> tuple[Citation, ...]:
    """Each page once. Applications make links of them, so a `javascript:` URL must not pass."""
    if not citations:
        return ()
    pages: dict[str, Citation] = {}
    for each in citations:
        if not isinstance(each, Citation):
            raise UsageError(f"citations is a list of Citation(url, title), not of {each!r:.60}")
        if WEB_ADDRESS.fullmatch(each.url):
            pages.setdefault(each.url, each)
    return tuple(pages.values())


@frozen
class UserMessage(_Message):
    """A prompt. Its `content` is text, or a sequence of text, images and files."""

    role: ClassVar[Literal["user"]] = "user"
    content: str | tuple[Part, ...] = field(converter=_content)

    @property
    def parts(self) -> tuple[Part, ...]:
        """The content, always as a sequence."""
        return (self.content,) if isinstance(self.content, str) else self.content

    @property
    def text(self) -> str:
        """The text parts, one a line."""
        return "\n".join(part for part in self.parts if isinstance(part, str))


@frozen
class AssistantMessage(_Message):
    """A model's reply.

    Attributes:
        text: What it says.
        thinking: Its reasoning, as far as the provider shows that.
        tool_calls: The calls that it asks for, in order.
        native: Data of the provider's own, which goes back to that provider alone.
        unfinished: Whether its provider paused it. It then goes back, to be continued.
        citations: Its sources in order, each once. Only http and https addresses are kept.
    """

    role: ClassVar[Literal["assistant"]] = "assistant"
    text: str = field(default="", converter=well_formed)
    thinking: str = field(default="", converter=well_formed)
    tool_calls: tuple[ToolCall, ...] = field(default=(), converter=_calls)
    native: Native | None = None
    unfinished: bool = False
    citations: tuple[Citation, ...] = field(
        default=(), converter=_web_pages, metadata=WRITTEN_IF_SET
    )


@frozen
class ToolResult(_Message):
    """What the model is told about one call.

    Attributes:
        name: The tool's.
        text: The tool's value as text or JSON; or if it `is_error`, what went wrong.
        attachments: The images and files in that value.
        decided_by: Who approved or rejected the call.
        approved: Whether a person approved it.
        in_doubt: Whether it may have taken effect, although it is an error.
        is_text: Of a tool that ends the run: whether its value was a `str`, whatever that spells.
        is_false: Whether rules count it as `False`, where its text alone would mislead an audit.
    """

    role: ClassVar[Literal["tool"]] = "tool"
    call_id: str
    name: str = ""
    text: str = field(default="", converter=well_formed)
    is_error: bool = False
    attachments: tuple[Image | File, ...] = ()
    decided_by: str | None = None
    approved: bool = field(default=False, eq=False, metadata=WRITTEN_IF_SET)
    in_doubt: bool = field(default=False, eq=False, metadata=WRITTEN_IF_SET)
    is_text: bool = field(default=False, eq=False, metadata=WRITTEN_IF_SET)
    is_false: bool | None = field(default=None, eq=False, metadata=WRITTEN_IF_SET)


Message = UserMessage | AssistantMessage | ToolResult

EMPTY_REPLY = AssistantMessage()
