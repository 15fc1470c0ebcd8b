"""A run as it was recorded, and its form as JSON Lines."""

from collections.abc import Iterable, Iterator
from os import PathLike
from typing import Any, Self

from attrs import field, frozen

from covo_fsm import AgentEvent, AgentStart, InvalidFormat, Message, from_json
from covo_fsm._support.json import dumps, loads
from covo_fsm.machine import TraceViolation, follow_trace, structure, to_data
from covo_fsm.tracing.masking import Data

Counted = dict[str, tuple[tuple[str, str], ...]]


@frozen
class RecordedRun:
    """A run's events, and the `history` and `state` that it began with.

    Attributes:
        emitted_by: The call whose tool emitted a `custom` event, by the event's `seq`.
        memory: What rules remembered as it began.
        counted: For each call that was open, the rules and keys that had counted it.
        undelivered: How many messages were waiting for the model: steering, and news of signals.
    """

    events: tuple[AgentEvent, ...] = field(repr=lambda events: f"<{len(events)} events>")
    history: tuple[Message, ...] = field(default=(), repr=False)
    state: dict[str, Any] = field(factory=dict, repr=False)
    emitted_by: dict[int | None, str] = field(factory=dict, repr=False)
    memory: dict[str, dict[str, Any]] = field(factory=dict, repr=False)
    counted: Counted = field(factory=dict, repr=False)
    undelivered: int = field(default=0, repr=False)

    @property
    def run_id(self) -> str:
        """The run's id."""
        return self.events[0].run_id

    @property
    def finished(self) -> bool:
        """Whether the recording goes as far as `agent_end`."""
        return self.events[-1].type == "agent_end"

    @classmethod
    def from_data(cls, data: Iterable[Data]) -> Self:
        """The run in the parsed lines of an export. Raises `InvalidFormat`."""
        lines = list(data)
        events: list[Any] = [from_json(line) for line in lines]
        if not events or not isinstance(events[0], AgentStart):
            raise InvalidFormat("a recorded run begins with agent_start")
        if any(getattr(event, "run_id", None) != events[0].run_id for event in events):
            raise InvalidFormat("a recorded run holds the events of one run, and nothing else")
        try:
            legal = tuple(
                event for event, _, _ in follow_trace(enumerate(events, 1), must_end=False)
            )
        except TraceViolation as violation:
            raise InvalidFormat(str(violation)) from None
        return cls(
            legal,
            structure(lines[0].get("history", ()), tuple[Message, ...]),
            structure(lines[0].get("state", {}), dict[str, Any]),
            {x.get("seq"): x["call_id"] for x in lines if x["type"] == "custom" and "call_id" in x},
            structure(lines[0].get("memory", {}), dict[str, dict[str, Any]]),
            structure(lines[0].get("counted", {}), Counted),
            structure(lines[0].get("undelivered", 0), int),
        )

    @classmethod
    def read(cls, path: str | PathLike[str]) -> Self:
        """The run in a file that `covo-fsm traces export` wrote. Raises `InvalidFormat`."""
        with open(path, "rb") as file:
            try:
                return cls.from_data(loads(line) for line in file if not line.isspace())
            except (ValueError, TypeError, RecursionError) as error:
                raise InvalidFormat(f"{path}: {error}") from None

    def lines(self) -> Iterator[str]:
        """The export: each event as a line of JSON, with the other fields added to theirs."""
        began: Data = {"history": list(map(to_data, self.history)), "state": self.state}
        began |= {"memory": self.memory, "counted": self.counted, "undelivered": self.undelivered}
        for event in self.events:
            data = to_data(event)
            if event is self.events[0]:
                data |= {key: value for key, value in began.items() if value}
            elif event.seq in self.emitted_by:
                data["call_id"] = self.emitted_by[event.seq]
            yield dumps(data).decode()
