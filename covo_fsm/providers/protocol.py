"""What the wire protocols share. A wire turns a request into bytes, with no I/O."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any, ClassVar, TypeVar

import msgspec

from covo_fsm._support.json import dumps
from covo_fsm.errors import InvalidHistory, UnsupportedContent
from covo_fsm.messages import AssistantMessage, Image, Message, UserMessage
from covo_fsm.model import ModelRequest, ToolSpec
from covo_fsm.providers.reader import NONSENSE, Reader
from covo_fsm.providers.vendors import Vendor

T = TypeVar("T")
Cached = TypeVar("Cached", Message, ToolSpec)


class Wire:
    """One protocol, as spoken to one model at one address."""

    name: ClassVar[str]
    reader: ClassVar[type[Reader]]

    def __init__(self, model: str, address: str, vendor: Vendor, streaming: bool) -> None:
        self.model = model
        self.vendor = vendor
        self.streaming = streaming
        self.origin = f"{self.name} {address}"
        self._cache_key = f"{self.origin} {model} {hash(vendor)}"

    def path(self) -> tuple[str, str]:
        """The path under the address, and the query."""
        raise NotImplementedError

    def headers(self, key: str) -> dict[str, str]:
        """The headers of every request."""
        return {"authorization": f"Bearer {key}"} if key else {}

    def body(self, request: ModelRequest) -> bytes:
        """The request as JSON."""
        raise NotImplementedError

    def encode(self, message: Message) -> Any:
        """One message in the form that `body` puts together. Raises `UnsupportedContent`."""
        raise NotImplementedError

    def encoded(self, messages: Iterable[Message]) -> list[Any]:
        """Each message as `encode` gives it, if the vendor takes what it has attached."""
        return self.each_once(messages, self._encode_if_taken)

    def _encode_if_taken(self, message: Message) -> Any:
        if not isinstance(message, AssistantMessage):
            for part in message.parts if isinstance(message, UserMessage) else message.attachments:
                if isinstance(part, str):
                    continue
                taken = self.vendor.images if isinstance(part, Image) else self.vendor.files
                if not taken or (part.media_type and not re.fullmatch(taken, part.media_type)):
                    what = f"{type(part).__name__} of type {part.media_type or 'unknown'}"
                    raise UnsupportedContent(f"{self.model} ({self.origin}) takes no {what}")
        elif self.native(message) is not None:
            try:
                return self.encode(message)
            except NONSENSE as error:
                problem = f"a reply's native data is not as {self.origin} gave it: {error}"
                raise InvalidHistory(problem) from None
        return self.encode(message)

    def native(self, message: AssistantMessage) -> Any:
        """What this very provider gave with a reply, to have it back; or `None`."""
        native = message.native
        return native.data if native and native.provider == self.origin else None

    def each_once(self, items: Iterable[Cached], encode: Callable[[Cached], T]) -> list[T]:
        """Encode messages or tools, reusing what earlier requests encoded."""
        key = self._cache_key
        return [i.encoded.get(key) or i.encoded.setdefault(key, encode(i)) for i in items]


def array(items: Sequence[bytes]) -> msgspec.Raw:
    """Encoded items as a JSON array."""
    return msgspec.Raw(b"[%b]" % b",".join(items))


def spliced(blocks: Iterable[Any]) -> bytes:
    """Blocks as JSON, to go among others in an array."""
    return dumps(list(blocks))[1:-1]


def by_role(messages: Iterable[Sequence[bytes]], field: bytes) -> msgspec.Raw:
    """Messages joined into turns. Each is a role, its blocks, and any for a user's turn after it.

    The role "tool" is the user's, in a turn that holds nothing else.
    """
    turns, role, form = [], b"", b'{"role":"%%b","%b":[%%b]}' % field
    blocks: list[bytes] = []
    after: list[bytes] = []
    for message in (*messages, (b"", b" ")):
        if not message[1]:
            continue
        if message[0] != role:
            if blocks:
                turns.append(form % (b"user" if role == b"tool" else role, b",".join(blocks)))
            if after:
                turns.append(form % (b"user", b",".join(after)))
            role, blocks, after = message[0], [], []
        blocks.append(message[1])
        after += message[2:]
    return array(turns)


def fitting_id(id: str, pattern: re.Pattern[str]) -> str:
    """A call's id, or where another provider's does not fit, one that is always made from it."""
    return id if pattern.fullmatch(id) else sha256(id.encode()).hexdigest()[:9]


def fitting_name(name: str) -> str:
    """A name that a model made up must not get every later request refused."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name[:64]) or "_"


def present(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that have a value."""
    return {name: value for name, value in fields.items() if value is not None}


def request_body(fields: Mapping[str, Any], request: ModelRequest) -> bytes:
    """The fields that have a value, with the user's `extra` merged in."""
    extra = request.settings.extra
    return dumps(_merged(present(fields), extra) if extra else present(fields))


def _merged(ours: Any, theirs: Any) -> Any:
    if isinstance(ours, dict) and isinstance(theirs, Mapping):
        return ours | present({key: _merged(ours.get(key), new) for key, new in theirs.items()})
    if isinstance(ours, msgspec.Raw) and isinstance(theirs, list):  # such as the provider's tools
        return [*msgspec.json.decode(ours, type=list[msgspec.Raw]), *theirs]
    return theirs
