"""One tool call within a run: its events, its result, and what law 8 needs on record."""

from typing import TYPE_CHECKING, Any

from attrs import evolve

from covo_fsm._support.json import dumps, json_copy
from covo_fsm.errors import (
    ApprovalRequired,
    Deny,
    InvalidArguments,
    ToolError,
    ToolPaused,
    UnsupportedContent,
)
from covo_fsm.hooks.chain import log, status_of_call
from covo_fsm.hooks.contexts import ToolContext
from covo_fsm.machine.events import SkipReason, ToolExecutionEnd, ToolExecutionStart, ToolSkipped
from covo_fsm.messages import File, Image, ToolCall, ToolResult
from covo_fsm.model import ToolSpec
from covo_fsm.result import Resumption, Status
from covo_fsm.runtime.persist import append
from covo_fsm.runtime.results import CANCELLED, EDITED, FAILED, REJECTED, UNKNOWN, not_run
from covo_fsm.runtime.scope import InnerScope
from covo_fsm.runtime.stop import Stopped
from covo_fsm.sessions.session import OpenCall
from covo_fsm.tools.executor import Execution
from covo_fsm.tools.results import render

if TYPE_CHECKING:
    from covo_fsm.runtime.state import RunState


class _CallScope(InnerScope):
    __slots__ = ()

    async def write(self, event: ToolExecutionStart) -> ToolExecutionStart:
        """A call must stop being pending on record before it starts."""
        record = self.run.session.calls[event.call_id]
        if record.pending is not None:
            async with self.run.writing:
                await self.run.session.update(evolve(record, pending=None))
                if self.run.is_stopping:  # it will not start after all
                    await self.run.session.update(record)
                    raise Stopped
        return event


class Call:
    """Takes a waiting call to its end. Nothing escapes: what goes wrong stops the run instead."""

    __slots__ = ("begun", "call", "in_doubt", "offered", "record", "result", "results", "run")

    def __init__(
        self,
        run: "RunState",
        call: ToolCall,
        offered: tuple[ToolSpec, ...] | None,
        results: dict[str, ToolResult],
    ) -> None:
        self.run = run
        self.offered = offered
        self.results = results
        self.begun = False
        self.result: ToolResult | None = None
        # A reply that was not stored has no records.
        self.record = record = run.session.calls.get(call.id) or OpenCall(call.id, run.run_id)
        self.in_doubt = offered is None and (record.pending is None or record.interrupted)
        edited = record.approval.arguments if record.approval else None
        self.call = call if edited is None else ToolCall(call.id, call.name, edited)

    async def settle(self, let_reader_in: bool) -> None:
        """Run the call, or skip it."""
        self.begun = True
        run, record = self.run, self.record
        context = ToolContext(run, self.call, record.run_id, record.approval is not None)
        context._resumed = record.inner
        try:
            if record.rejection or self._must_not_repeat():
                raise Stopped  # no guard is asked; `skip` finds the reason in the record
            if let_reader_in:
                await run.ready()
            with run.stop.interruptible():
                execution = await run.parts.toolbox.admit(context, self.offered)
            run.stop.check()
            scope = _CallScope(run, context, self._end, execution.phases)
            start = ToolExecutionStart(self.call.id, self.call.name, execution.arguments)
            await scope.open(start, status_of_call)
        except BaseException as refusal:
            await self.skip(refusal)
            return
        async with scope:
            await self._execute(execution, context)
        if context.status != "paused":
            await self._store()

    def _must_not_repeat(self) -> bool:
        if not self.in_doubt:
            return False
        tool = self.run.parts.toolbox.tools.get(self.call.name)
        return tool is None or not tool.options.idempotent

    async def _execute(self, execution: Execution, context: ToolContext[Any]) -> None:
        stop = self.run.stop
        try:
            try:
                with stop.interruptible():
                    await execution.run()
            except ToolPaused as pause:
                if not pause.calls:
                    raise
                await self._pause(pause, context)
                return
            self._conclude(*render(context.result), is_error=False)
            if self.result and self.result.attachments:
                self._require_sendable(self.result)
        except (ToolError, Deny) as error:
            context._ended("denied" if isinstance(error, Deny) else "failed", error)
            self._conclude(str(error))
        except Exception as error:
            log.error("tool %s failed", context.name, exc_info=error)
            context._ended("failed", error)
            self._conclude(FAILED)
        except BaseException as error:
            stop.request(error)
            context._ended("cancelled", stop.cause)
            self._conclude(
                UNKNOWN if execution.started or self.in_doubt else not_run(self.record, CANCELLED)
            )

    async def _pause(self, pause: ToolPaused, context: ToolContext[Any]) -> None:
        inner = Resumption(pause.calls, json_copy(pause.memo))
        try:
            async with self.run.writing:
                await self.run.session.update(evolve(self.record, pending=str(pause), inner=inner))
        except Exception as error:
            self.run.stop.request(error)
            raise Stopped from None
        context._ended("paused", None)

    def _require_sendable(self, result: ToolResult) -> None:
        try:
            self.run.require_sendable(result)
        except UnsupportedContent as error:
            self.run.stop.request(UnsupportedContent(f"the result of {result.name}: {error}"))
            note = f"The call ran, but what it attached could not be sent: {error}"
            self.result = evolve(result, text=f"{result.text}\n{note}".lstrip(), attachments=())

    def _end(self, status: Status, error: str | None) -> ToolExecutionEnd:
        return ToolExecutionEnd(status, error, self.call.id, self.call.name, self.result)

    async def skip(self, refusal: BaseException) -> None:
        """Skip the call, for the reason that this exception gives."""
        run, record = self.run, self.record
        if not isinstance(refusal, ApprovalRequired | Deny | InvalidArguments | Stopped):
            run.stop.request(refusal)
        reason, detail = self._why_skipped(refusal)
        if reason == "pending":
            try:
                async with run.writing:
                    pending = evolve(record, pending=detail, interrupted=self.in_doubt)
                    await run.session.update(pending)
            except BaseException as error:
                run.stop.request(error)
                reason, detail = "cancelled", CANCELLED
        run.lifecycle.fire(ToolSkipped(self.call.id, self.call.name, reason, detail))
        # A stop takes no one's chance to decide away: what was pending stays so.
        stopped = reason == "cancelled" and not self._must_not_repeat()
        if reason == "pending" or (stopped and record.pending is not None):
            return
        self._conclude(UNKNOWN if self.in_doubt else not_run(record, detail))
        await self._store()

    def _why_skipped(self, refusal: BaseException) -> tuple[SkipReason, str]:
        if rejection := self.record.rejection:
            return "denied", f"{REJECTED} {rejection.reason}".strip()
        if self._must_not_repeat():
            return "cancelled", UNKNOWN
        if isinstance(refusal, ApprovalRequired):
            return "pending", refusal.reason
        if isinstance(refusal, Deny):
            return "denied", refusal.reason
        if isinstance(refusal, InvalidArguments):
            return "invalid", str(refusal)
        return "cancelled", CANCELLED

    def _conclude(
        self, text: str, attachments: tuple[Image | File, ...] = (), is_error: bool = True
    ) -> None:
        call, decision = self.call, self.record.decision
        if self.record.approval and self.record.approval.arguments is not None:
            text = f"{EDITED}{dumps(call.arguments).decode()}.\n{text}"
        decided_by = decision.by if decision else None
        self.result = ToolResult(call.id, call.name, text, is_error, attachments, decided_by)

    async def _store(self) -> None:
        assert self.result is not None
        if self.call.id in self.run.session.calls:
            stored = await append(self.run, self.result)
            if isinstance(stored, ToolResult):
                self.results[stored.call_id] = stored
