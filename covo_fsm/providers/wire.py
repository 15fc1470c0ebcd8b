"""What the wire protocols share. A wire turns a request into bytes, with no I/O."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import sha256
from itertools import pairwise
from operator import itemgetter
from typing import Any, ClassVar, TypeVar

import msgspec
from attrs import evolve

from covo_fsm._support.json import dumps
from covo_fsm._support.log import logger
from covo_fsm.errors import InvalidHistory, UnsupportedContent, UsageError
from covo_fsm.messages import AssistantMessage, Image, Message, UserMessage
from covo_fsm.model import ModelRequest, SearchSpec, ToolSpec
from covo_fsm.providers import stretches
from covo_fsm.providers.families import Family
from covo_fsm.providers.reader import NONSENSE, Reader
from covo_fsm.providers.search import OPTIONS, SWITCHES
from covo_fsm.providers.settings import changes
from covo_fsm.providers.vendors import Vendor

T = TypeVar("T")
Cached = TypeVar("Cached", Message, ToolSpec)

log = logger("covo_fsm.providers")

LEFT_OUT = "%s (%s) does not take %s=%r in this request, so it is left out"
# How a user's message begins in OpenAI's protocols. The space tells it from others at a glance.
PROMPT = b' {"role":"user","content":'
GO_ON = UserMessage("Continue.")
NEXT_REPLY = AssistantMessage("")


class Wire:
    """One protocol, as spoken to one model at one address."""

    name: ClassVar[str]
    reader: ClassVar[type[Reader]]
    maker: ClassVar[str]  # of the protocol
    key_header: ClassVar[str] = ""  # if the key is no bearer token
    lacks: ClassVar[tuple[str, ...]] = ()  # the settings that it has no field for

    def __init__(
        self, model: str, address: str, vendor: Vendor, family: Family, streaming: bool
    ) -> None:
        self.model = model
        self.address = address
        self.vendor = vendor
        self.streaming = streaming
        self.family = family
        self.origin = f"{self.name} {address} {model}"
        self._described = f"{model} ({self.name} {address})"
        self._cache_key = f"{self.origin} {hash(vendor)}"
        self._warned_of: set[str] = set()
        self._taken_as_it_is: object = None  # the latest settings that needed no change

    def path(self) -> tuple[str, str]:
        """The path under the address, and the query."""
        raise NotImplementedError

    def headers(self, key: str, users: dict[str, str]) -> dict[str, str]:
        """The headers of every request, with the user's own."""
        name, value = self.key_header, key
        if not name or self.vendor.cloud:
            name, value = "authorization", f"Bearer {key}"
        return ({name: value} if key else {}) | users

    def body(self, request: ModelRequest) -> bytes:
        """The request as JSON, in the model's terms, with the user's `extra` merged in."""
        if request.settings is not self._taken_as_it_is:
            request = self._in_its_terms(request)
        if SearchSpec in map(type, request.tools):
            request = self._with_search_as_extra(request)
        fields, extra = present(self.fields(request)), request.settings.extra
        return dumps(merged(fields, extra) if extra else fields)

    def _in_its_terms(self, request: ModelRequest) -> ModelRequest:
        settings = request.settings
        changed, left_out = changes(settings, self.family)
        if changed:
            request = evolve(request, settings=evolve(settings, **changed))
        else:
            self._taken_as_it_is = settings
        left_out += [name for name in self.lacks if getattr(request.settings, name) is not None]
        for name in left_out:
            if name not in self._warned_of:
                self._warned_of.add(name)
                log.warning(LEFT_OUT, self.model, self.name, name, getattr(settings, name))
        return request

    def _with_search_as_extra(self, request: ModelRequest) -> ModelRequest:
        """The same request, as a user would write it who knew this vendor's switch."""
        settings, extra = request.settings, request.settings.extra
        search = next(tool for tool in request.tools if isinstance(tool, SearchSpec))
        functions = tuple(tool for tool in request.tools if tool is not search)
        choice = request.tool_choice
        if choice == search.name or (choice == "required" and not functions):
            raise UsageError("tool_choice cannot force WebSearch; ask for a search in the prompt")
        if choice != "none":
            ours = self.search_fields(search, functions)
            extra = {**extra, **merged(ours, extra)}  # their `None` has yet to remove its field
            if "tools" in ours:
                extra["tools"] = [*ours["tools"], *(settings.extra.get("tools") or ())]
        return evolve(request, tools=functions, settings=evolve(settings, extra=extra))

    def search_fields(self, search: SearchSpec, functions: Sequence[ToolSpec]) -> dict[str, Any]:
        """The fields that turn this search on. Or `UsageError`."""
        switch = SWITCHES.get((self.vendor.search, self.name))
        options = present({name: getattr(search, name) for name in OPTIONS})
        if switch is None:
            problem = "we know of no search there. If it is a gateway to one, name the vendor="
        elif switch.models not in self.model:
            problem = f"in this protocol, only the {switch.models} models can"
        elif refused := options.keys() - switch.options:
            problem = f"its search has no {min(refused)}"
        elif functions and not self.family.search_with_tools:
            problem = "not beside other tools. Use a later model, or search in a sub-agent"
        else:
            return present(switch.fields(options, self.family))
        raise UsageError(f"{self._described} cannot run WebSearch: {problem}")

    def fields(self, request: ModelRequest) -> dict[str, Any]:
        """The fields of the request. Those that are `None` are not sent."""
        raise NotImplementedError

    def encode(self, message: Message) -> Any:
        """One message in the form that `body` puts together. Raises `UnsupportedContent`."""
        raise NotImplementedError

    def conversation(
        self,
        messages: Sequence[Message],
        join: Callable[[Sequence[Message]], list[bytes]],
        form: str = "",
    ) -> list[bytes]:
        """The items of a request's array of messages. `join` gives them for any part of it."""
        if len(messages) < 2 * stretches.LENGTH:
            return join(_with_turns_to_go_on(messages))
        way = stretches.Stretches(
            f"{self._cache_key}{form} stretch",
            lambda part: join(_with_turns_to_go_on(part)),
            self.stands_alone,
        )
        return list(filter(None, way.items(messages)))

    def stands_alone(self, reply: Message) -> bool:
        """Whether a reply is sent the same whatever other replies there are."""
        return True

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
                    raise UnsupportedContent(f"{self._described} takes no {what}")
                if part.url and not self.vendor.urls:
                    raise UnsupportedContent(f"{self._described} fetches no URL; pass the bytes")
        elif self.native(message) is not None:
            try:
                return self.encode(message)
            except NONSENSE as error:
                problem = f"a reply's native data is not as {self._described} gave it: {error}"
                raise InvalidHistory(problem) from None
        return self.encode(message)

    def native(self, message: AssistantMessage) -> Any:
        """What this very model gave with a reply, to have it back; or `None`.

        Data that names no model is for any model at its address.
        """
        native, ours = message.native, (self.origin, f"{self.name} {self.address}")
        return native.data if native and native.provider in ours else None

    def each_once(
        self, items: Iterable[Cached], encode: Callable[[Cached], T], form: str = ""
    ) -> list[T]:
        """Encode messages or tools, reusing what earlier requests encoded in the same form."""
        key = self._cache_key + form
        return [i.encoded.get(key) or i.encoded.setdefault(key, encode(i)) for i in items]


def _with_turns_to_go_on(messages: Sequence[Message]) -> Sequence[Message]:
    """Put a user's turn between a finished reply and the next: most models refuse to add to one.

    It stays in later requests, as caches and signed thinking depend on what came before.
    """
    kinds = [*map(type, messages), AssistantMessage]
    if (AssistantMessage, AssistantMessage) not in pairwise(kinds):  # as nearly always
        return messages
    spaced = []
    for message, following in pairwise((*messages, NEXT_REPLY)):
        spaced.append(message)
        if message.role == following.role == "assistant" and not message.unfinished:
            spaced.append(GO_ON)
    return spaced


class _Array(list[msgspec.Raw]):
    __slots__ = ()


def array(items: Iterable[bytes]) -> _Array:
    """Encoded items as a JSON array. They are copied only as the whole request is written."""
    return _Array(map(msgspec.Raw, items))


def spliced(blocks: Iterable[Any]) -> bytes:
    """Blocks as JSON, to go among others in an array."""
    return dumps(list(blocks))[1:-1]


def by_role(messages: Iterable[Sequence[bytes]], field: bytes) -> list[bytes]:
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
    return turns


def prompt(content: bytes) -> bytes:
    """A user's message in OpenAI's protocols, given its content as JSON."""
    return b"%b%b}" % (PROMPT, content)


def prompts_joined(items: list[bytes], text_type: str) -> list[bytes]:
    """OpenAI's messages, with neighbouring ones of the user's as one: some servers want turns."""
    first_bytes = bytes(map(itemgetter(0), items))
    if b"  " not in first_bytes:
        return items
    for run in reversed(list(re.finditer(b"  +", first_bytes))):
        contents = [item[len(PROMPT) : -1] for item in items[run.start() : run.end()]]
        if all(content.startswith(b'"') for content in contents):
            joined = b'"%b"' % b"\\n\\n".join(content[1:-1] for content in contents)
        else:
            as_part = b'{"type":"%b","text":%%b}' % text_type.encode()
            parts = (as_part % each if each.startswith(b'"') else each[1:-1] for each in contents)
            joined = b"[%b]" % b",".join(filter(None, parts))
        items[run.start() : run.end()] = [prompt(joined)]
    return items


def fitting_id(id: str, pattern: re.Pattern[str]) -> str:
    """A call's id, or where another provider's does not fit, one that is always made from it."""
    return id if pattern.fullmatch(id) else sha256(id.encode()).hexdigest()[:9]


def fitting_name(name: str) -> str:
    """A name that a model made up must not get every later request refused."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name[:64]) or "_"


def present(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that have a value."""
    return {name: value for name, value in fields.items() if value is not None}


def merged(ours: Any, theirs: Any) -> Any:
    """Our JSON with the user's on top. Their `None` removes a field."""
    if isinstance(ours, _Array) and isinstance(theirs, list):  # such as the provider's tools
        return [*ours, *theirs]
    if not isinstance(ours, dict) or not isinstance(theirs, Mapping):
        return theirs
    if "type" in ours and theirs.get("type", ours["type"]) != ours["type"]:
        ours = {}  # our other fields belong to our type
    return present(ours | {key: merged(ours.get(key), new) for key, new in theirs.items()})
