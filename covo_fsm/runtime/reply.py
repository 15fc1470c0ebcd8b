"""A provider's pieces, joined into one reply by the same rules for every provider."""

from collections.abc import Sequence, Set

from covo_fsm._support.json import well_formed
from covo_fsm.errors import CutReply, EmptyReply, ProviderError, Refusal, TransportError
from covo_fsm.machine.events import MessageUpdate
from covo_fsm.messages import NO_USAGE, AssistantMessage
from covo_fsm.model import Delta, Finish, ToolSpec
from covo_fsm.tools.reading import read_call

MAX_CHARACTERS = 32 * 2**20
MAX_PIECES = 2_000_000
MAX_CALLS = 10_000


class _Call:
    __slots__ = ("id", "name", "pieces")

    def __init__(self, id: str) -> None:
        self.id = id
        self.name = ""
        self.pieces: list[str] = []


class Reply:
    """One attempt's reply, so far. Call ids are made unique against `taken`, as they arrive."""

    def __init__(self, taken: Set[str], offered: Sequence[ToolSpec] = ()) -> None:
        self._offered = offered
        self.usage = NO_USAGE
        self.finish: Finish | None = None
        self._taken = taken
        self._texts: dict[str, list[str]] = {"text": [], "thinking": []}
        self._calls: dict[int, _Call] = {}
        self._ids: set[str] = set()
        self._size = self._pieces = 0

    def add(self, delta: Delta) -> MessageUpdate:
        """Take a piece, and return the event that tells of it."""
        kind, text = delta.kind, delta.text
        self._size += len(text)
        self._pieces += 1
        if self._size > MAX_CHARACTERS or self._pieces > MAX_PIECES:
            raise ProviderError(
                f"the reply is over the limit of {MAX_CHARACTERS} characters or {MAX_PIECES} pieces"
            )
        if kind != "tool_call":
            self._texts[kind].append(text)
            return MessageUpdate(kind, text)
        call = self._calls.get(delta.index)
        if call is None:
            if len(self._calls) == MAX_CALLS:
                raise ProviderError(f"the reply is over the limit of {MAX_CALLS} tool calls")
            call = self._calls[delta.index] = _Call(self._unique(delta.call_id))
        if delta.name:
            call.name = delta.name
        call.pieces.append(text)
        return MessageUpdate(kind, text, call.id, call.name)

    def _unique(self, id: str) -> str:
        number = len(self._taken) + len(self._ids)
        while not id or id in self._taken or id in self._ids:
            number += 1
            id = f"call{number:05}"  # nine letters and digits, which is all that Mistral takes
        self._ids.add(id)
        return id

    def message(self) -> AssistantMessage:
        """The reply as far as it has arrived."""
        return AssistantMessage(
            "".join(self._texts["text"]),
            "".join(self._texts["thinking"]),
            [
                read_call(c.id, c.name, "".join(c.pieces), self._offered)
                for c in self._calls.values()
            ],
            self.finish.native if self.finish else None,
            self.finish is not None and self.finish.reason == "pause",
        )

    def require_whole(self, message: AssistantMessage) -> None:
        """Law 7: raise unless the reply is a success."""
        if self.finish is None:
            raise TransportError("the stream ended before the reply did", retryable=True)
        reason, detail = self.finish.reason, well_formed(self.finish.detail)
        if reason == "length":
            raise CutReply("the reply was cut by the token limit", hint="raise max_tokens")
        if reason == "filter":
            raise CutReply(f"the provider cut the reply: {detail or 'content filter'}")
        if reason == "refusal":
            raise Refusal(detail or "the model refused to answer")
        if reason == "stop" and not message.tool_calls and not message.text.strip():
            only = ", only thinking" if message.thinking else ""
            raise EmptyReply(f"the reply has no text and no tool call{only}")
