"""What the readers of all protocols share. A reader turns bytes into pieces, with no I/O."""

import json
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import msgspec

from covo_fsm._support.json import dumps, parse_bounded
from covo_fsm.messages import Native
from covo_fsm.model import Finish, ReplyItem
from covo_fsm.providers.layout import Layout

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


class Reader:
    """Reads one reply. Raises `Failed` at an error object, and anything else at nonsense."""

    done = False
    """Whether the protocol's last word has been read."""

    def __init__(self, origin: str) -> None:
        self.origin = origin

    def event(self, data: bytes) -> Sequence[ReplyItem]:
        """Read the data of one server-sent event."""
        raise NotImplementedError

    def whole(self, body: bytes) -> Sequence[ReplyItem]:
        """Read a reply that was not streamed."""
        raise NotImplementedError

    def finish(self) -> Finish | None:
        """How the reply ended, or `None` if it has not."""
        raise NotImplementedError

    def native(self, layout: Layout) -> Native | None:
        """What to keep of a reply's layout: nothing, if it is just some text and then calls."""
        plain = not any(e["block"] or (n and "text" in e) for n, e in enumerate(layout))
        return None if plain else self.kept(layout)

    def kept(self, data: Any) -> Native:
        """Data that is to go back to the provider, just as a store will give it back."""
        return Native(self.origin, parse_bounded(dumps(data).decode()))


def text_of(value: Any) -> str:
    """A field that is text, or missing."""
    if not isinstance(value, str | None):
        raise ValueError(f"expected text, got {value!r:.40}")
    return value or ""


def count(value: Any) -> int:
    """A field that is a number of tokens, or missing."""
    return msgspec.convert(value or 0, Count)


def decoder(kind: type[T]) -> Callable[[bytes], T]:
    """A function that parses JSON and checks its shape."""
    decode = msgspec.json.Decoder(kind).decode

    def parse(data: bytes) -> T:
        try:
            return decode(data)
        except msgspec.DecodeError:
            if b"\\ud" not in data.lower():
                raise
        # A server may split an emoji's two escapes between events, which msgspec refuses.
        return msgspec.convert(json.loads(data), kind)

    return parse


def arguments_text(arguments: Any) -> str:
    """A call's arguments as JSON text, whether they came as text or as an object."""
    if isinstance(arguments, str | None):
        return arguments or ""
    return dumps(arguments).decode()
