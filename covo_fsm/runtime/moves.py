"""Moves in a flow. Each is the model of `flow.machine`, which picks the edge and calls it back."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from covo_fsm._support.callbacks import awaited
from covo_fsm.flows import Edge
from covo_fsm.hooks.chain import pay_back
from covo_fsm.hooks.contexts import RunContext
from covo_fsm.machine.events import Cause, StageChange
from covo_fsm.messages import Message, ToolResult
from covo_fsm.rules.case import Outcome
from covo_fsm.runtime.passage import Passage
from covo_fsm.runtime.recorder import Also
from covo_fsm.runtime.run import Run
from covo_fsm.runtime.stop import Stopped
from covo_fsm.sessions.records import Record, StageRecord


class Move:
    """What a call's move and a signal's have in common."""

    def __init__(self, run: Run, context: RunContext[Any], trigger: str, cause: Cause) -> None:
        self.state = self.source = run.session.stage or ""
        self.run = run
        self.context = context
        self.trigger = trigger
        self.cause = cause

    async def holds(self, edge: Edge | None) -> bool:
        if edge is None or edge.when is None:
            return edge is not None
        with self.run.stop.patient():
            return bool(await awaited(edge.when(self.context)))

    async def announce(self, edge: Edge | None) -> None:
        run = self.run
        run.enter_stage()
        run.lifecycle.fire(StageChange(self.source, self.state, self.trigger, self.cause))
        if edge and edge.after:
            await pay_back(
                [*reversed(edge.after)], self.context, run.stop.request, run.stop.patient
            )


Write = Callable[[Also], Awaitable[ToolResult | None]]


class CallEnding(Move):
    """Stores a governed call's result, in one write with its move and what rules remember.

    Args:
        write: Stores the result with more records, as `Recorder.result` does.
    """

    def __init__(self, run: Run, passage: Passage, result: ToolResult, write: Write) -> None:
        super().__init__(run, passage.context, result.name, "tool")
        self._write = write
        self._passage = passage
        self._result = result
        self._outcome: Outcome = "unknown"
        self._is_handoff = False
        self._is_tried = False
        self._stored: ToolResult | None = None

    async def make(self) -> ToolResult | None:
        """Returns the result as stored. If a `when` or a rule raises, the outcome is unknown."""
        outcomes: tuple[Outcome, ...] = self._passage.outcome(), "unknown"
        for outcome in outcomes:
            try:
                await self._make(outcome)
            except BaseException as error:
                self.run.stop.request(error)
            if self._is_tried:
                break
        return self._stored

    async def _make(self, outcome: Outcome) -> None:
        graph, self._outcome = self._passage.graph, outcome
        self.cause = "unknown" if outcome == "unknown" else "tool"
        with self.run.stop.patient():
            await self._passage.conclude(self._result.text, outcome)
        if not (graph and outcome != "nothing" and await graph.move(self, self.trigger)):
            await self.store(None)

    async def holds(self, edge: Edge | None) -> bool:
        if edge is None or self._outcome == "unknown":
            return edge is None and self._outcome == "unknown"
        self._is_handoff = edge.kind == "handoff"
        return (self._outcome == "returned" or bool(edge.when)) and await super().holds(edge)

    async def store(self, dest: str | None) -> None:
        def also(stored: Message) -> Sequence[Record]:
            moves = [StageRecord(dest, "handoff" if self._is_handoff else "final")] if dest else []
            return [*self._passage.news(stored), *moves]

        self._is_tried = True
        self._stored = await self._write(also)
        if self._stored is None:
            raise Stopped
        try:
            await self._passage.tell_callers(self._stored)
        except BaseException as error:  # the move is stored, and must still be announced
            self.run.stop.request(error)
