"""Events as the JSON data that a trace keeps: updates merged, bulk left out, secrets masked."""

from collections.abc import Iterable, Iterator
from traceback import format_exception
from typing import Any, get_args

from attrs import fields_dict

from covo_fsm import (
    AgentEvent,
    AgentStart,
    HistoryAppend,
    Message,
    MessageEnd,
    MessageUpdate,
    ModelRequest,
    ToolExecutionEnd,
    ToolExecutionUpdate,
)
from covo_fsm._support.credentials import MASK
from covo_fsm._support.json import dumps, loads
from covo_fsm.machine import describe, unstructure
from covo_fsm.tracing.masking import WRITTEN, Masker, Slot
from covo_fsm.tracing.notes import PARTS, Data, message_data
from covo_fsm.tracing.pieces import Piece
from covo_fsm.tracing.sharing import Sharing

Held = dict[tuple[str, str | None], list[Any]]  # by kind and call: first update, name, *pieces

LONG_TEXT = 65_536  # characters; a longer message is a piece, though two events have it


class Capture:
    """One run. A message's updates wait for its end, so that no secret is seen in halves."""

    def __init__(self, mask: Masker, sharing: Sharing) -> None:
        self._mask = mask
        self._sharing = sharing
        self._seq = 0
        self._session_id: str | None = None
        self._output: dict[str, tuple[str, Data]] = {}  # by call: its lead, and its latest update
        self._held: Held = {}
        self._request: ModelRequest | None = None
        self._sent: tuple[Message, ...] = ()  # in the latest request; at first, the history
        self._appended: dict[int, tuple[int, Message]] = {}  # since then, by id: `seq` and itself
        self._pieces: list[Piece] = []

    def take(
        self, events: Iterable[AgentEvent], notes: dict[int | None, Data]
    ) -> tuple[list[Data], list[Piece]]:
        """The data of the run's next events, and the pieces that it names.

        Args:
            notes: What a `Watch` has noted, by the event's `seq`.
        """
        taken: list[Data] = []
        slots: list[Slot] = []
        self._pieces = []
        messages: dict[int, tuple[Message, Data]] = {}  # each comes as it ends, and as stored
        for event in merged(events, self._held):
            data = event.__dict__.copy()
            del data["run_id"]
            data["type"], written, place = _SHAPES[type(event)]
            data["seq"] = self._seq + len(taken)
            if self._session_id is None and event.session_id:  # a run that pauses is given one
                self._session_id = self._mask.session_id(event.session_id)
            if type(event) is AgentStart:
                data["decisions"] = event.decisions and unstructure(event.decisions)
                slots += ((decision, None) for decision in (data["decisions"] or {}).values())
            elif type(event) is HistoryAppend:
                self._appended[id(event.message)] = data["seq"], event.message
            elif type(event) is ToolExecutionUpdate and isinstance(event.data, str):
                self._mask_if_split(data)
            elif self._output and type(event) is ToolExecutionEnd:
                self._output.pop(event.call_id, None)
            data["session_id"] = self._session_id
            for key in written:
                if data.get(key):
                    slots.append((data, key))
            if place == "messages":
                self._share(data, place, self._sharing.messages(data.pop(place), "history"))
            elif place and (message := data[place]):
                if message.role == "tool" and len(message.text) > LONG_TEXT:
                    self._share(data, place, self._sharing.leaves([data.pop(place)])[0])
                else:
                    if id(message) not in messages:
                        messages[id(message)] = message, message_data(message)
                    data[place] = messages[id(message)][1]
            if event.seq in notes:
                self._add_notes(data, notes[event.seq])
            taken.append(data)
        self._seq += len(taken)
        self._mask.in_place([*slots, *((data, None) for _, data in messages.values())])
        return taken, self._pieces

    def _share(self, data: Data, name: str, piece: Piece) -> None:
        data.setdefault("pieces", {})[name] = piece.hash
        self._pieces.append(piece)

    def _add_notes(self, data: Data, notes: Data) -> None:
        """Each note becomes a piece, or a field of the event."""
        sharing, own = self._sharing, Data()
        for name, value in notes.items():
            match name:
                case "request":
                    self._add_request(data, value)
                case "attempts" if len(value) == 1 and value[0][1] is None:
                    data[name] = [{"began": value[0][0]}]
                case "history":
                    self._sent = value
                    self._share(data, name, sharing.messages(value, name))
                case "state":
                    self._share(data, name, sharing.masked(value))
                case "states":
                    self._add_changes(data, *map(loads, value))
                case "memory":
                    self._share(data, name, sharing.memory(dumps(value)))
                case "flow":
                    self._share(data, name, sharing.flow(value))
                case "attempts":
                    own[name] = [{"began": began, **_failure(error)} for began, error in value]
                case "error":
                    own["traceback"] = _failure(value)["traceback"]
                case "inbox" | "results":
                    own[name] = list(map(message_data, value))
                case "spent":
                    data[name] = list(map(sharing.spend, value))
                case "calls" | "jobs" | "pending" if value:
                    own[name] = unstructure(value, brief=True)
                case "errand" | "arguments":
                    own[name] = value
                case _:
                    data[name] = value
        if own:
            self._mask.in_place([(own, None)])
            data.update(own)

    def _add_changes(self, data: Data, *states: Data) -> None:
        """The keys in which the last state differs from any before it, since calls overlap."""
        *earlier, now = states
        keys = (
            key for old in earlier for key in old | now if old.get(key, ...) != now.get(key, ...)
        )
        changed = dict.fromkeys(keys)
        new = {key: now[key] for key in changed if key in now}
        self._share(data, "changed", self._sharing.masked(dumps(new)))
        data["removed"] = [self._mask(key) for key in changed if key not in now]

    def _add_request(self, data: Data, request: ModelRequest) -> None:
        """Only what has changed. Mostly that is the messages which the run has stored since."""
        for name in PARTS:
            if self._request is None or getattr(request, name) != getattr(self._request, name):
                self._share(data, name, self._sharing.part(request, name))
        messages, kept = request.messages, len(self._sent)
        added = [self._appended.get(id(message)) for message in messages[kept:]]
        if all(added) and messages[:kept] == self._sent:
            data["added"] = [each[0] for each in added if each]
        else:
            self._share(data, "request", self._sharing.messages(messages, "request"))
        self._request, self._sent = request, messages
        self._appended.clear()

    def _mask_if_split(self, update: Data) -> None:
        """A tool's text is not held back, since it shows what a killed process was doing."""
        lead, previous = self._output.get(update["call_id"], ("", {}))
        split, lead = self._mask.across(lead, update["data"])
        if split:  # the previous one may be in the file by now
            previous["data"] = update["data"] = MASK
        elif (text := update["data"])[-1:].strip() and self._mask.may_begin_secret(lead):
            update["data"] = text.removesuffix(text.rsplit(maxsplit=1)[-1]) + MASK
        self._output[update["call_id"]] = lead, update


def merged(events: Iterable[AgentEvent], held: Held) -> Iterator[AgentEvent]:
    """Events with each message's updates joined by kind. Until its end they wait in `held`."""
    kind = call_id = None
    pieces: list[Any] = []
    for event in events:
        if type(event) is MessageUpdate:
            if event.kind != kind or event.call_id != call_id:
                kind, call_id = event.kind, event.call_id
                pieces = held.setdefault((kind, call_id), [event, None])
            pieces[1] = event.name
            pieces.append(event.delta)
            continue
        if type(event) is MessageEnd:
            for first, name, *deltas in held.values():
                whole = object.__new__(MessageUpdate)  # as `evolve` would, several times faster
                whole.__dict__.update(first.__dict__, delta="".join(deltas), name=name)
                yield whole
            held.clear()
            kind = None
        yield event


def _failure(error: BaseException | None) -> Data:
    return {"error": describe(error), "traceback": error and "".join(format_exception(error))}


def _shape(cls: type[AgentEvent]) -> tuple[str, tuple[str, ...], str | None]:
    """An event's type, its written fields, and the one that holds messages."""
    names = fields_dict(cls).keys() - {"reason"}  # that of a skip is one of our own words
    place = next(iter(names & {"message", "messages", "result"}), None)
    return cls.type.value, tuple(names & WRITTEN), place


_SHAPES = {cls: _shape(cls) for cls in get_args(AgentEvent)}
