"""Events as the JSON data that a trace keeps: updates merged, bulk left out, secrets masked."""

from collections.abc import Iterable, Iterator
from typing import Any, get_args

from attrs import fields_dict

from covo_fsm import (
    AgentEvent,
    AgentStart,
    Message,
    MessageEnd,
    MessageUpdate,
    ToolExecutionEnd,
    ToolExecutionUpdate,
)
from covo_fsm._support.credentials import MASK
from covo_fsm.machine import unstructure
from covo_fsm.tracing.masking import IN_A_DECISION, NESTED, WRITTEN, Data, Masker, Slot


def message_data(message: Message) -> Data:
    """A message without what can be neither read nor redacted: native data, and files' bytes."""
    data: Data = unstructure(message, brief=True)
    data.pop("native", None)
    parts = data.get("attachments") or data.get("content")
    if type(parts) is list:
        for part in filter(lambda part: isinstance(part, dict), parts):
            if "data" in part:
                part["data"] = ""
            elif part["url"][:5].lower() == "data:":
                part["url"] = part["url"].partition(",")[0] + ","
    return data


class Capture:
    """One run. A message's updates wait for its end, so that no secret is seen in halves."""

    def __init__(self, mask: Masker) -> None:
        self._mask = mask
        self._seq = 0
        self._session_id: str | None = None
        self._output: dict[str, tuple[str, Data]] = {}  # by call: its lead, and its latest update
        self._held: dict[tuple[str, str | None], list[Any]] = {}  # first update, name, *pieces

    def take(self, events: Iterable[AgentEvent], notes: dict[int | None, Data]) -> list[Data]:
        """The data of the run's next events. `notes` has more fields for some, by their `seq`."""
        taken: list[Data] = []
        slots: list[Slot] = []
        last_message, last_data = None, {}  # each message comes twice: as it ends, and as stored
        for event in self._merged(events):
            data = event.__dict__.copy()
            del data["run_id"]
            data["type"], written, place = _SHAPES[type(event)]
            if type(event) is AgentStart:
                self._session_id = self._mask.session_id(event.session_id)
                data["decisions"] = event.decisions and unstructure(event.decisions)
                for decision in (data["decisions"] or {}).values():
                    slots += ((decision, key) for key in decision.keys() & IN_A_DECISION)
            elif type(event) is ToolExecutionUpdate and isinstance(event.data, str):
                self._mask_if_split(data)
            elif self._output and type(event) is ToolExecutionEnd:
                self._output.pop(event.call_id, None)
            data["session_id"] = self._session_id
            data["seq"] = self._seq + len(taken)
            if event.seq in notes:
                data.update(notes[event.seq])
                slots += _remembered_calls(data.get("memory", {}))
            for key in written:
                if data.get(key):
                    slots.append((data, key))
            if place == "messages":
                data[place] = list(map(message_data, data[place]))
                slots += ((message, None) for message in data[place])
            elif place and (message := data[place]):
                if message is not last_message:
                    last_message, last_data = message, message_data(message)
                    slots.append((last_data, None))
                data[place] = last_data
            taken.append(data)
        self._seq += len(taken)
        self._mask.in_place(slots)
        return taken

    def _mask_if_split(self, update: Data) -> None:
        """A tool's text is not held back, since it shows what a killed process was doing."""
        lead, previous = self._output.get(update["call_id"], ("", {}))
        split, lead = self._mask.across(lead, update["data"])
        if split:  # the previous one may be in the file by now
            previous["data"] = update["data"] = MASK
        elif (text := update["data"])[-1:].strip() and self._mask.may_begin_secret(lead):
            update["data"] = text.removesuffix(text.rsplit(maxsplit=1)[-1]) + MASK
        self._output[update["call_id"]] = lead, update

    def _merged(self, events: Iterable[AgentEvent]) -> Iterator[AgentEvent]:
        held = self._held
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


def _remembered_calls(memory: dict[str, Data]) -> Iterator[Slot]:
    """What a `where` keeps. The rest of the memory is rules' names, hashes and counts."""
    for values in memory.values():
        for call in values.values():
            if isinstance(call, dict) and call:
                yield from ((call, "arguments"), (call, "result"))


def _shape(cls: type[AgentEvent]) -> tuple[str, tuple[str, ...], str | None]:
    """An event's type, its written fields, and the one that holds messages."""
    names = {*fields_dict(cls), *(["state"] if cls is AgentStart else [])}
    return cls.type.value, tuple(names & WRITTEN), next(iter(names & NESTED), None)


_SHAPES = {cls: _shape(cls) for cls in get_args(AgentEvent)}
