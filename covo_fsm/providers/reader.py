"""What the readers of all protocols share. A reader turns bytes into pieces, with no I/O."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import msgspec

from covo_fsm._support.json import WrittenFloat, dumps, parse_bounded, well_formed
from covo_fsm.errors import ProviderError, TransportError
from covo_fsm.messages import Citation, Native
from covo_fsm.model import Finish, ReplyItem
from covo_fsm.providers.calls import Calls
from covo_fsm.providers.failures import excerpt
from covo_fsm.providers.layout import Layout
from covo_fsm.providers.sse import EventStream
from covo_fsm.providers.think_tags import ThinkTags

MAX_STREAM_BYTES = 256 * 2**20
BREAK = "\n\n"  # between texts that something else stands between, such as a search
NO_CALL = "it ended as if to call a tool, but held no call that could be read"
RESTARTED = "the stream began again in the middle of the reply"

# What data of the wrong shape raises.
NONSENSE = (
    msgspec.MsgspecError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RecursionError,
)

Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]  # so that sums can be written and priced
T = TypeVar("T")


class Unreadable(Exception):
    """A reply that is not of the protocol."""


class Reader:
    """Reads one reply: `feed` it each chunk until it is `done` or they run out, and then `end` it.

    A protocol writes `event`, `whole` and `finish`. They raise `Failed` at an error object, and
    any of `NONSENSE` at data of the wrong shape.
    """

    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.done = False  # the protocol's last word has been read
        self.had_content = False  # the last chunk had more than keep-alives
        self.events = EventStream()
        self.calls = Calls()
        self.think_tags = ThinkTags()
        self.response_id = self.model = ""
        self._titles: dict[str, str] = {}  # of the sources, by URL
        self._size = 0
        self._has_streamed = False

    def event(self, data: bytes) -> Sequence[ReplyItem] | None:
        """Read the data of one server-sent event. `None` is for one that shows no progress."""
        raise NotImplementedError

    def whole(self, body: bytes) -> Sequence[ReplyItem] | None:
        """Read a reply that was not streamed."""
        raise NotImplementedError

    def finish(self) -> Finish | None:
        """How the reply ended, or `None` if it has not."""
        raise NotImplementedError

    def feed(self, chunk: bytes) -> Iterator[ReplyItem]:
        """The pieces that this chunk of the body completes."""
        self.had_content = False
        self._size += len(chunk)
        if self._size > MAX_STREAM_BYTES:
            raise ProviderError(f"the reply is over the limit of {MAX_STREAM_BYTES} bytes")
        for data in self.events.feed(chunk):
            try:
                items = self.event(data)
            except NONSENSE as error:
                raise Unreadable(f"{error}, in: {excerpt(data)}") from None
            if items is not None:
                self.had_content = self._has_streamed = True
                tags = self.think_tags
                yield from items if tags.place == "answer" else tags.sort(items)
            if self.done:
                break

    def end(self) -> Iterator[ReplyItem]:
        """The pieces that are left, and the `Finish` if the reply reached it."""
        if not self.done:
            yield from self.think_tags.sort(self._read_rest())
        yield from self.think_tags.end()
        yield from self.calls.end()
        try:
            finish = self.finish()
        except NONSENSE as error:
            raise Unreadable(str(error)) from None
        if finish:
            cited = tuple(map(Citation, self._titles, self._titles.values()))
            ending = finish.reason, finish.detail, finish.native
            yield Finish(*ending, self.response_id, self.model, cited)

    def _read_rest(self) -> Iterator[ReplyItem]:
        """A reply that was not streamed is all stray text."""
        unended, stray = self.events.end()
        for read, data in ((self.event, unended), (self.whole, stray)):
            try:
                if not data or self.done or (items := read(data)) is None:
                    continue
            except NONSENSE as error:
                # An event may have been cut; whether the reply had ended shows next.
                if data is stray or _is_json(data):
                    raise Unreadable(f"{error}, in: {excerpt(data)}") from None
                continue
            if data is stray and self._has_streamed:
                raise TransportError(RESTARTED, retryable=True)
            self._has_streamed = True
            yield from items

    def identify(self, response_id: object, model: object) -> None:
        """Note the reply's id and model, as they were first reported."""
        if not self.response_id and isinstance(response_id, str):
            self.response_id = well_formed(response_id)
        if not self.model and isinstance(model, str):
            self.model = well_formed(model)

    def cite(self, sources: object) -> None:
        """Note a list of sources, in any vendor's form. An odd one is no reason to lose a reply."""
        for source in sources if isinstance(sources, list) else ():
            match source:
                case str(url):
                    self._titles.setdefault(url, "")
                case {"url": str(url)} | {"uri": str(url)} | {"source": str(url)}:
                    title = source.get("title")
                    if not self._titles.get(url):
                        self._titles[url] = title if isinstance(title, str) else ""
                case {"results": results}:
                    self.cite(results)
                case dict():  # a wrapper, such as {"web": {...}}
                    self.cite([inner for inner in source.values() if isinstance(inner, dict)])

    def native(self, layout: Layout) -> Native | None:
        """What to keep of a reply's layout: nothing, if it is just some text and then calls."""
        layout, thinking = self.calls.drop_repeats(layout), self.think_tags.taken
        for entry in layout:
            if "text" in entry:
                taken = min(thinking, entry["text"])
                entry["text"] -= taken
                thinking -= taken
        plain = not any(e["block"] or (n and "text" in e) for n, e in enumerate(layout))
        return None if plain else self.kept(layout)

    def kept(self, data: Any) -> Native:
        """Data that is to go back to the provider, just as a store will give it back."""
        return Native(self.origin, parse_bounded(dumps(data).decode()))


def _is_json(data: bytes) -> bool:
    with suppress(*NONSENSE):
        json.loads(data)
        return True
    return False


def text_of(value: Any) -> str:
    """A field that is text, or missing."""
    if not isinstance(value, str | None):
        raise ValueError(f"expected text, got {value!r:.40}")
    return value or ""


def count(value: Any) -> int:
    """A field that is a number of tokens, or missing."""
    return msgspec.convert(value or 0, Count)


def decoder(kind: type[T]) -> Callable[[bytes], T]:
    """A function that parses JSON and checks its shape. A call's numbers keep their digits."""
    decode = msgspec.json.Decoder(kind, float_hook=WrittenFloat).decode

    def parse(data: bytes) -> T:
        try:
            return decode(data)
        except msgspec.DecodeError:
            if b"\\ud" not in data.lower():
                raise
        # A server may split an emoji's two escapes between events, which msgspec refuses.
        return msgspec.convert(json.loads(data, parse_float=WrittenFloat), kind)

    return parse


def arguments_text(arguments: Any) -> str:
    """A call's arguments as JSON text, whether they came as text or as an object."""
    if isinstance(arguments, str | None):
        return arguments or ""
    return dumps(arguments).decode()
