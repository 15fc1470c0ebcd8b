"""Runs as they were recorded, and their form as JSON Lines."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from operator import itemgetter
from os import PathLike
from typing import Any, get_args

from attrs import evolve, field, fields_dict, frozen

from covo_fsm import AgentEvent, AgentStart, InvalidFormat, InvalidHistory, Message, from_json
from covo_fsm._support.json import dumps, loads
from covo_fsm.machine import TraceViolation, follow_trace, structure, to_data, unstructure
from covo_fsm.tracing.notes import PARTS, Data, Notes, Request, changes, message_data, message_in
from covo_fsm.tracing.version_1 import calls_in_words

Messages = tuple[Message, ...]

NO_NOTES = Notes()
_NOTED_ON = {cls: fields_dict(Notes).keys() - fields_dict(cls) for cls in get_args(AgentEvent)}
DAMAGE = InvalidHistory, ValueError, TypeError, LookupError, AttributeError, RecursionError


@frozen
class RecordedRun:
    """One run of a trace.

    Attributes:
        events: With each message's updates merged.
        history: The messages that it began with.
        requests: What the model was sent, by the `seq` of each `message_start`.
        notes: What else is known, by the `seq` of an event.
        children: The runs that began within this one, such as its sub-agents'.
    """

    events: tuple[AgentEvent, ...] = field(repr=lambda events: f"<{len(events)} events>")
    history: Messages = field(default=(), repr=False)
    requests: dict[int | None, Request] = field(factory=dict, repr=False)
    notes: dict[int | None, Notes] = field(factory=dict, repr=False)
    children: list["RecordedRun"] = field(factory=list, repr=False)

    @property
    def run_id(self) -> str:
        """The run's id."""
        return self.events[0].run_id

    @property
    def start(self) -> AgentStart:
        """Its first event."""
        assert isinstance(self.events[0], AgentStart)
        return self.events[0]

    @property
    def state(self) -> Data:
        """The `state` that it began with."""
        return self.noted(self.start).state

    @property
    def finished(self) -> bool:
        """Whether the recording goes as far as `agent_end`."""
        return self.events[-1].type == "agent_end"

    def noted(self, event: AgentEvent) -> Notes:
        """The notes on an `event` of this run."""
        return self.notes.get(event.seq, NO_NOTES)

    def family(self) -> list["RecordedRun"]:
        """This run, and all that began within it at any depth."""
        return [self, *(run for child in self.children for run in child.family())]

    def lines(self) -> Iterator[str]:
        """The export of this run and its children."""
        return export([self])

    @classmethod
    def read(cls, path: str | PathLike[str]) -> "RecordedRun":
        """The run in a file that `covo-fsm traces export` wrote. Raises `InvalidFormat`."""
        run, *more = cls.read_session(path)
        if more:
            raise InvalidFormat(f"{path} holds {len(more) + 1} runs: use RecordedRun.read_session")
        return run

    @classmethod
    def read_session(cls, path: str | PathLike[str]) -> list["RecordedRun"]:
        """The same for any number of runs, such as those of `export --session`."""
        by_run = defaultdict(list)
        with open(path, "rb") as file:
            try:
                for line in (loads(line) for line in file if not line.isspace()):
                    by_run[line.get("run_id")].append(line)
                return nested(list(map(RunReader().read, by_run.values() or [[]])))
            except DAMAGE as error:
                raise InvalidFormat(f"{path}: {error}") from None


def nested(runs: Sequence[RecordedRun]) -> list[RecordedRun]:
    """Give each run to its parent, if that came before it, and return the rest."""
    earlier: dict[str | None, RecordedRun] = {}
    tops: list[RecordedRun] = []
    for run in runs:
        parent = earlier.get(run.start.parent_run_id or run.noted(run.start).within)
        (parent.children if parent else tops).append(run)
        earlier[run.run_id] = run
    return tops


class RunReader:
    """Makes runs of parsed lines. It raises one of `DAMAGE` if they are no run.

    In an export, a history or a request is given by its `changes` since the session's last one. In
    a database, it is whole or has the `seq` of each message that was `added`.
    """

    def __init__(self, parse: Callable[[bytes], Message] | None = None) -> None:
        self._parse = parse or cache(message_in)  # so that equal messages are one object
        self._latest: dict[tuple[str | None, str], Messages] = {}

    def read(self, lines: list[Data]) -> RecordedRun:
        """One run, without its children."""
        events: list[Any] = [from_json(self._with_messages(line)) for line in lines]
        if not events or not isinstance(events[0], AgentStart):
            raise InvalidFormat("a recorded run begins with agent_start")
        try:
            legal = tuple(each[0] for each in follow_trace(enumerate(events, 1), must_end=False))
        except TraceViolation as violation:
            raise InvalidFormat(str(violation)) from None
        session = events[0].session_id
        history = self._list(lines[0].get("history", ()), (session, "history"), ())
        run, request = RecordedRun(legal, history), Request(history)
        for event, line in zip(events, lines, strict=True):
            if noted := line.keys() & _NOTED_ON[type(event)]:
                run.notes[event.seq] = structure({key: line[key] for key in noted}, Notes)
            if "added" in line:
                messages = request.messages + tuple(events[seq].message for seq in line["added"])
            elif "request" in line:
                messages = self._list(line["request"], (session, "request"), history)
            else:
                continue
            parts = {name: line[name] for name in PARTS if name in line}
            request = run.requests[event.seq] = evolve(request, messages=messages, **parts)
            structure(request.system_prompt, str)
        if "calls" not in lines[0] and (calls := tuple(calls_in_words(events, history))):
            run.notes[run.start.seq] = evolve(run.noted(run.start), calls=calls)
        return run

    def _with_messages(self, line: Data) -> Data:
        for key in ("message", "result"):
            if isinstance(line.get(key), dict):
                line[key] = self._parse(dumps(line[key]))
        for key in ("messages", "inbox", "results"):
            if isinstance(line.get(key), list):
                line[key] = [self._parse(dumps(each)) for each in line[key]]
        return line

    def _list(self, items: Any, key: tuple[str | None, str], first_base: Messages) -> Messages:
        if isinstance(items, tuple) and items:  # whole
            return items
        base, messages = self._latest.get(key, first_base), list[Message]()
        for item in items:
            messages += base[slice(*item)] if type(item) is list else [self._parse(dumps(item))]
        self._latest[key] = tuple(messages)
        return self._latest[key]


def export(runs: Iterable[RecordedRun]) -> Iterator[str]:
    """Each event of some runs and their children as a line of JSON, with its notes, by time."""
    everyone = [each for run in runs for each in run.family()]
    everyone.sort(key=lambda run: run.start.timestamp)
    latest: dict[tuple[str | None, str], Messages] = {}
    lines = [list(_exported(run, latest)) for run in everyone]
    return (dumps(line).decode() for line in heapq.merge(*lines, key=itemgetter("timestamp")))


def _exported(run: RecordedRun, latest: dict[tuple[str | None, str], Messages]) -> Iterator[Data]:
    def listed(messages: Messages, kind: str, first_base: Messages) -> list[Any]:
        key = run.start.session_id, kind
        items, latest[key] = changes(latest.get(key, first_base), messages), messages
        return [item if isinstance(item, list) else message_data(item) for item in items]

    previous = Request()
    for event in run.events:
        notes = run.noted(event)
        line = to_data(event) | unstructure(notes, brief=True)
        for key in line.keys() & {"message", "result"}:
            if isinstance(message := getattr(event, key), Message):
                line[key] |= message_data(message)
        for key in line.keys() & {"messages", "inbox", "results"}:
            line[key] = list(map(message_data, getattr(event if key == "messages" else notes, key)))
        if event is run.start and (history := listed(run.history, "history", ())):
            line["history"] = history
        if request := run.requests.get(event.seq):
            parts = {name: getattr(request, name) for name in PARTS}
            line |= {name: part for name, part in parts.items() if part != getattr(previous, name)}
            line["request"], previous = listed(request.messages, "request", run.history), request
        yield line
