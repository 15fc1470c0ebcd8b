"""Where a run stands, and the rules that the table's edges ask of it."""

from typing import Any

from covo_fsm.machine.events import (
    MessageEnd,
    ToolExecutionEnd,
    ToolExecutionStart,
    ToolExecutionUpdate,
    ToolSkipped,
    TurnStart,
)
from covo_fsm.machine.table import SCOPES, Row, State


class Position:
    """The machine's model: a state, and what a flat state cannot hold about the turn."""

    def __init__(self) -> None:
        self.state: State = "idle"
        self.has_had_turn = False  # other than an aside
        self.answered = False
        self.waiting: set[str] = set()
        self.running: set[str] = set()
        self.hooks: Any = None  # of the latest edge that had any

    @property
    def depth(self) -> int:
        """How deep the state lies: 0 outside a run, 1 in it, 2 in a turn, 3 in message or tool."""
        return len(SCOPES[self.state])

    def arrive(self, row: Row, event: Any) -> None:
        """Take note of an event whose edge has been taken."""
        if row.when is None:  # the edges that ask about the turn are those that change it
            return
        kind = type(event)
        if kind is ToolExecutionStart:
            self.waiting.remove(event.call_id)
            self.running.add(event.call_id)
        elif kind is ToolExecutionEnd:
            self.running.remove(event.call_id)
        elif kind is MessageEnd:
            self.answered = event.status != "failed"
            if self.state == "tool":
                self.waiting = {call.id for call in event.message.tool_calls}
        elif kind is TurnStart:
            self.has_had_turn |= not event.turn.purpose
            self.answered = False
            self.waiting = set(event.turn.open_calls)
        elif kind is ToolSkipped:
            self.waiting.remove(event.call_id)

    # The rules. Each docstring says what its rule needs, and is quoted when it refuses.

    def takes_up_nothing(self, event: TurnStart) -> bool:
        """No open calls."""
        return not event.turn.open_calls

    def takes_up_calls(self, event: TurnStart) -> bool:
        """Open calls with distinct ids, and no earlier turn but asides."""
        calls = event.turn.open_calls
        return not self.has_had_turn and 0 < len(calls) == len(set(calls))

    def unanswered(self, event: object) -> bool:
        """A turn whose earlier attempts all failed."""
        return not self.answered

    def asks_for_tools(self, event: MessageEnd) -> bool:
        """A completed reply whose calls have distinct ids."""
        calls = event.message.tool_calls
        return event.status == "completed" and 0 < len(calls) == len({call.id for call in calls})

    def asks_for_nothing(self, event: MessageEnd) -> bool:
        """A completed reply without calls, or a failed, rejected or cancelled one."""
        if event.status == "completed":
            return not event.message.tool_calls
        return event.status in ("failed", "rejected", "cancelled")

    def call_waits(self, event: ToolExecutionStart | ToolSkipped) -> bool:
        """The id of a waiting call."""
        return event.call_id in self.waiting

    def call_runs(self, event: ToolExecutionUpdate | ToolExecutionEnd) -> bool:
        """The id of a running call."""
        return event.call_id in self.running

    def calls_settled(self, event: object) -> bool:
        """That no call waits or runs."""
        return not self.waiting and not self.running
