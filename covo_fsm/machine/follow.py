"""Following a sequence of events through the table, from any program."""

from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from typing import Any

from covo_fsm._support.lines import numbered_lines
from covo_fsm.errors import IllegalTransition, InvalidFormat
from covo_fsm.machine.dispatch import TRIGGERS, legal_events
from covo_fsm.machine.event_json import from_json
from covo_fsm.machine.events import AgentEvent, Event
from covo_fsm.machine.position import Position
from covo_fsm.machine.table import SCOPES, State

REMEMBERED_RUNS = 10_000  # that have ended; a stray event of an older one is illegal all the same


class TraceViolation(IllegalTransition, AssertionError):
    """A trace breaks the table. It has the `line`, counting from 1, and the `open_scopes`."""

    def __init__(self, line: int, run_id: str, run: Position, event: str, problem: str) -> None:
        super().__init__(run.state, event, legal_events(run))
        self.line = line
        self.run_id = run_id
        self.open_scopes = _open_scopes(run)
        scopes = ", ".join(self.open_scopes) or "none"
        self.args = (f"line {line}, run {run_id!r:.80}: {problem} Open scopes: {scopes}.",)


def _open_scopes(run: Position) -> tuple[str, ...]:
    scopes = [scope for scope in SCOPES[run.state] if scope != "tool"]  # which its calls stand for
    scopes += [f"running call {id!r:.80}" for id in sorted(run.running)[:10]]
    return (*scopes, *(f"waiting call {id!r:.80}" for id in sorted(run.waiting)[:10]))


def _event(line: int, item: AgentEvent | str | bytes | Mapping[str, Any]) -> AgentEvent:
    try:
        event = item if isinstance(item, Event) else from_json(item)
    except (InvalidFormat, TypeError) as error:
        raise InvalidFormat(f"line {line}: {error}") from None
    if not isinstance(event, Event):
        raise InvalidFormat(f'line {line}: an event needs a "type"')
    return event


def read_trace(path: str | PathLike[str]) -> Iterator[tuple[int, AgentEvent]]:
    """Each event of a JSON Lines file ("-" is standard input), with its line's number."""
    return ((number, _event(number, line)) for number, line in numbered_lines(path))


class _Run(Position):
    next_seq = 0
    last_line = 0


def follow(
    events: Iterable[tuple[int, AgentEvent]], *, must_end: bool = True
) -> Iterator[tuple[AgentEvent, State, State]]:
    """Each of the numbered `events`, with the states before and after it.

    Raises `TraceViolation` at an illegal one; and with `must_end`, for a run that has no end.
    """
    under_way: dict[str, _Run] = {}
    ended: dict[str, _Run] = {}
    for line, event in events:
        if event.seq is None and event.type == "custom":  # a snapshot, which is no transition
            continue
        id = event.run_id
        run = under_way.get(id) or ended.get(id) or under_way.setdefault(id, _Run())
        source, trigger = run.state, TRIGGERS[event.type]
        try:
            row = trigger.edge(run, event).row
        except IllegalTransition as error:
            raise TraceViolation(line, id, run, error.event, str(error)) from None
        if event.seq not in (None, run.next_seq):
            problem = f"{event.type} in state {source} has seq {event.seq}, not {run.next_seq}."
            raise TraceViolation(line, id, run, event.type, problem)
        run.state = row.dest or source
        run.arrive(row, event)
        run.next_seq += 1
        run.last_line = line
        if run.state == "agent_end":
            ended[id] = under_way.pop(id)
            if len(ended) > 2 * REMEMBERED_RUNS:
                ended = dict(list(ended.items())[REMEMBERED_RUNS:])
        yield event, source, run.state
    for id, run in under_way.items() if must_end else ():
        others = f" So do {len(under_way) - 1} more runs." if len(under_way) > 1 else ""
        legal = ", ".join(legal_events(run))
        problem = f"it stops in state {run.state}, with no agent_end.{others} Legal here: {legal}."
        raise TraceViolation(run.last_line, id, run, "the end of the trace", problem)


def check_trace(events: Iterable[AgentEvent | str | bytes | Mapping[str, Any]]) -> None:
    """Raise `TraceViolation`, an `AssertionError`, unless each run is legal and complete.

    The events may be objects, JSON text or parsed JSON, and runs may be interleaved.
    """
    for _ in follow((line, _event(line, item)) for line, item in enumerate(events, 1)):
        pass
