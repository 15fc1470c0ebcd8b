"""One tool call within a run: its guards, its events, its record and its result."""

from collections.abc import Collection
from copy import deepcopy
from functools import partial
from typing import Any, NoReturn

from attrs import evolve

from covo_fsm._support.json import bounded, json_copy
from covo_fsm._support.log import log
from covo_fsm.errors import (
    ApprovalRequired,
    Deferred,
    Deny,
    InvalidArguments,
    StoreError,
    ToolError,
    ToolPaused,
    UnsupportedContent,
    UsageError,
)
from covo_fsm.hooks.chain import Pair, status_of_call
from covo_fsm.hooks.contexts import ToolContext
from covo_fsm.machine.events import SkipReason, ToolExecutionEnd, ToolExecutionStart, ToolSkipped
from covo_fsm.machine.table import TOOL
from covo_fsm.messages import File, Image, ToolCall, ToolResult
from covo_fsm.model import ToolSpec
from covo_fsm.result import Approve, Reject, Resumption, Status
from covo_fsm.rules.case import Count
from covo_fsm.runtime.answers import as_possible_output
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.moves import CallEnding
from covo_fsm.runtime.outcomes import marked_if_misleading, outcome_of
from covo_fsm.runtime.passage import News, Passage
from covo_fsm.runtime.recorder import Recorder
from covo_fsm.runtime.run import Run
from covo_fsm.runtime.scope import InnerScope
from covo_fsm.runtime.stop import Stopped
from covo_fsm.runtime.subagent import AgentTool
from covo_fsm.sessions.records import CallState, OpenCall
from covo_fsm.sessions.session import AWAITED
from covo_fsm.tools import notes
from covo_fsm.tools.execution import Execution
from covo_fsm.tools.results import UnfaithfulResult, as_data, rendered


class _Held(Exception):
    """Refuses a call whose turn has not come."""


def _hold(context: object) -> NoReturn:
    raise _Held


class Call(InnerScope):
    """Takes a call as far as it can go. Nothing escapes: what goes wrong stops the run instead.

    `offered` is what the model was shown, or `None` if an earlier run stored the call.
    """

    __slots__ = (
        "_config",
        "_execution",
        "_in_doubt",
        "_offered",
        "_passage",
        "_record",
        "_recorder",
        "_result",
        "call",
        "has_begun",
        "stored_result",
    )
    context: ToolContext[Any]

    def __init__(
        self,
        run: Run,
        recorder: Recorder,
        config: Config,
        call: ToolCall,
        offered: tuple[ToolSpec, ...] | None,
    ) -> None:
        # A reply that could not be stored has no records.
        record = run.session.calls.get(call.id) or OpenCall(call.id, "waiting")
        if record.arguments is not None:
            call = ToolCall(call.id, call.name, record.arguments)
        super().__init__(run, ToolContext(run, call, record), self._end, {})
        self.call = call
        self.has_begun = False
        self.stored_result: ToolResult | None = None
        self._recorder = recorder
        self._config = config
        self._offered = offered
        self._record = record
        self._in_doubt = offered is None and record.may_have_run
        self._execution: Execution | None = None
        self._result: ToolResult | None = None
        self._passage: Passage | None = None
        if run.governor and run.governor.concerns(call.name):
            has_begun = offered is None and record.has_begun
            self._passage = Passage(run.governor, self.context, has_begun, self._save_start)

    @property
    def is_open(self) -> bool:
        """Whether it has no result yet."""
        return self.call.id in self.run.session.calls

    @property
    def asked_by(self) -> object:
        """The guards that asked for its approval in this run, if any did."""
        return getattr(self.context, "_asked_by", None)

    # The three ways that a batch can deal with a call

    async def settle(self, let_reader_in: bool) -> None:
        """Run the call, unless something refuses it."""
        self.has_begun = True
        try:
            execution = await self._admit(let_reader_in, has_its_turn=True)
            self.hooked = {TOOL: execution.guards} if execution.guards else {}
            await self.open(self._start(execution), status_of_call)
        except BaseException as refusal:
            await self._skip(refusal)
            return
        async with self:
            await self._execute(execution)
        if self.context.status != "paused":
            await self._store()

    async def hold(self, askers: Collection[object], is_affected: bool) -> None:
        """Keep the call for later, behind one that needs a decision.

        If it needs one too, a person should get both questions at once. So it meets its guards now
        if they are likely to ask: `askers` are those that have asked about other calls. But if an
        earlier call may change the verdict on this one, it `is_affected`, and simply waits.
        """
        try:
            execution = await self._admit(let_reader_in=False)
            if not self._record.decision and not is_affected:
                await self._raise_any_question(execution, askers)
            raise _Held
        except BaseException as refusal:
            await self._skip(refusal)

    async def _raise_any_question(self, execution: Execution, askers: Collection[object]) -> None:
        """Any other verdict is premature, so it is dropped with what the guards put in `state`."""
        state = self.run.session.state
        before = deepcopy(state)
        self.hooked = {TOOL: (*execution.guards, Pair("", (_hold,), ()))}
        try:
            with self.run.stop.interruptible():
                asks = await execution.needs_approval()
            if asks or any(pair in askers for pair in execution.guards):
                await self.open(
                    self._start(execution),
                    lambda e: "paused" if type(e) is _Held else status_of_call(e),
                )
        except ApprovalRequired:
            raise
        except (_Held, Deny):
            if state != before:
                state.clear()
                state.update(before)

    async def refuse(self, refusal: BaseException, is_affected: bool) -> None:
        """Skip the call, as its whole batch has been refused."""
        try:
            if isinstance(refusal, ApprovalRequired):  # no one is asked about an illegal call
                await self._admit(let_reader_in=False, has_its_turn=not is_affected)
                if self._passage and not is_affected:
                    with self.run.stop.interruptible():
                        await self._passage.judge()
        except BaseException as fault:
            refusal = fault
        await self._skip(refusal)

    # Starting

    async def _admit(self, let_reader_in: bool, has_its_turn: bool = False) -> Execution:
        if self._verdict_on_record():
            raise Stopped  # no guard is asked; `_skip` finds the reason in the record
        if let_reader_in:
            await self.run.ready()
        if self._passage and has_its_turn:
            self._passage.require_in_stage()
        try:
            with self.run.stop.interruptible():
                self._execution = await self._config.admit(self.context, self._offered)
        except InvalidArguments as error:
            if not isinstance(self._record.decision, Approve) or self._in_doubt:
                raise
            await self._note(state="approved")  # so that it can be decided anew
            raise UsageError(f"the approved call {self.call.id!r} cannot run. {error}") from None
        self.run.stop.check()
        if self._passage:
            self._passage.guard(self._execution)
        return self._execution

    def _verdict_on_record(self) -> tuple[SkipReason, str] | None:
        record = self._record
        if record.state == "deferred":
            return "pending", AWAITED
        if isinstance(record.decision, Reject):
            return "denied", f"{notes.REJECTED} {record.decision.reason}".strip()
        if self._must_not_repeat():
            return "cancelled", notes.UNKNOWN
        if record.state == "pending":  # whatever the guards would say now
            return "pending", record.reason
        return None

    def _must_not_repeat(self) -> bool:
        if not self._in_doubt:
            return False
        tool = self._config.tools.get(self.call.name)
        return tool is None or not tool.options.idempotent

    def _start(self, execution: Execution) -> ToolExecutionStart:
        return ToolExecutionStart(self.call.id, self.call.name, execution.arguments, self._in_doubt)

    async def write(self, event: ToolExecutionStart) -> ToolExecutionStart:
        """That the call starts is on record before it does, with what its guards put in `state`."""
        record = self._record
        if record.state == "started" and not (self._passage or self.run.session.has_unsaved_state):
            return event
        if record.state == "paused" and isinstance(self._config.tools[event.name], AgentTool):
            self.context._note_progress = self._note_progress
            await self._recorder.save()
        elif self._passage:
            await self._passage.count()
        else:
            await self._recorder.save(evolve(record, state="started"))
        if self.run.is_stopping:  # it will not start after all
            await self._recorder.save(self._record)
            raise Stopped
        return event

    async def _save_start(self, counted: tuple[Count, ...], news: News) -> None:
        record = self._record
        record = record if counted == record.counted else evolve(record, counted=counted)
        await self._recorder.save(evolve(record, state="started"), news=news)
        self._record = record

    async def _note_progress(self, pause: ToolPaused) -> None:
        """A sub-agent stays paused on record, as of its last write, while any call of its is."""
        inner = Resumption(pause.calls, pause.memo) if pause.calls else self._record.inner
        if not await self._note(state="paused" if pause.calls else "started", inner=inner):
            raise StoreError("the session of the sub-agent's caller could not be written")

    # Running

    async def _execute(self, execution: Execution) -> None:
        context, stop = self.context, self.run.stop
        try:
            try:
                with stop.interruptible():
                    await execution.run()
            except ToolPaused as pause:
                if not pause.calls:
                    raise
                inner = Resumption(pause.calls, json_copy(pause.memo))
                await self._pause(state="paused", reason=str(pause), inner=inner)
                return
            except Deferred as later:
                data = bounded(as_data(later.data))
                as_run = await self._as_run(execution)
                await self._pause(state="deferred", data=data, arguments=as_run)
                return
            text, attachments = await rendered(context.result)
            result = self._conclude(text, attachments, is_error=False)
            tool, value = execution.tool, context.result
            self._result = marked_if_misleading(result, value, tool, execution.attempts)
            if tool.options.ends_run:
                self._result = as_possible_output(self.run, self._result, value)
            self._leave_out_unsendable()
        except (ToolError, Deny) as error:
            context._ended("denied" if isinstance(error, Deny) else "failed", error)
            self._conclude(str(error))
        except Exception as error:
            log.error("tool %s failed", context.name, exc_info=error)
            context._ended("failed", error)
            self._conclude(notes.UNREADABLE if type(error) is UnfaithfulResult else notes.FAILED)
        except BaseException as error:
            stop.request(error)
            context._ended("cancelled", stop.cause)
            if not (self._record.state == "paused" and context._note_progress):
                self._in_doubt |= execution.started
                self._conclude_unrun(notes.CANCELLED)

    async def _as_run(self, execution: Execution) -> dict[str, Any]:
        """The arguments that the function got, which middleware may have changed."""
        given = self.context.arguments
        return await execution.in_full() if given == execution.shown else dict(json_copy(given))

    async def _pause(self, **news: Any) -> None:
        if not await self._note(**news):
            raise Stopped
        self.context._ended("paused", None)

    def _leave_out_unsendable(self) -> None:
        result = self._result
        try:
            if result and result.attachments:
                self._config.require_sendable(result)
        except UnsupportedContent as error:
            assert result is not None
            self.run.stop.request(UnsupportedContent(f"the result of {result.name}: {error}"))
            note = f"The call ran, but what it attached could not be sent: {error}"
            self._result = evolve(result, text=f"{result.text}\n{note}".lstrip(), attachments=())

    def _end(self, status: Status, error: str | None) -> ToolExecutionEnd:
        return ToolExecutionEnd(status, error, self.call.id, self.call.name, self._result)

    # Skipping

    async def _skip(self, refusal: BaseException) -> None:
        if not isinstance(refusal, ApprovalRequired | _Held | Deny | InvalidArguments | Stopped):
            self.run.stop.request(refusal)
        reason, detail = self._verdict_on_record() or _verdict_of(refusal)
        if reason in ("pending", "held") and not await self._wait(reason, detail):
            reason, detail = "cancelled", notes.CANCELLED
        self.run.lifecycle.fire(ToolSkipped(self.call.id, self.call.name, reason, detail))
        # A stop takes no one's chance to decide away: what waited for a decision still does.
        is_stopped = reason == "cancelled" and not self._must_not_repeat()
        stays_open = is_stopped and self._record.state not in ("waiting", "started")
        if reason not in ("pending", "held") and not stays_open:
            self._conclude_unrun(detail)
            await self._store()

    async def _wait(self, reason: SkipReason, detail: str) -> bool:
        """Put on record what the call waits for. Returns whether that worked."""
        record = self._record
        if record.state in ("pending", "deferred") or (
            record.state == "paused" and record.decision
        ):
            return True
        if reason == "held":
            return record.state == "paused" or await self._note(state="held")
        assert self._execution is not None
        state: CallState = "approved" if record.decision else "pending"
        try:
            shown = await self._execution.in_full()
        except BaseException as error:
            self.run.stop.request(error)
            return False
        return await self._note(state=state, reason=detail, arguments=shown)

    async def _note(self, **news: Any) -> bool:
        """Change the call's record. If that fails, stop the run and return `False`."""
        record = evolve(self._record, in_doubt=self._in_doubt, **news)
        try:
            await self._recorder.save(record)
        except BaseException as error:
            self.run.stop.request(error)
            return False
        self._record = record
        return True

    # The result

    def _conclude_unrun(self, why: str) -> None:
        self._conclude(notes.UNKNOWN if self._in_doubt else notes.not_run(self._record, why))

    def _conclude(
        self, text: str, attachments: tuple[Image | File, ...] = (), is_error: bool = True
    ) -> ToolResult:
        call, decision = self.call, self._record.decision
        if isinstance(decision, Approve) and decision.arguments is not None:
            text = notes.with_edit(text, decision.arguments)
        result = ToolResult(call.id, call.name, text, is_error, attachments)
        if decision:
            result = evolve(result, decided_by=decision.by, approved=type(decision) is Approve)
        if is_error and outcome_of(self.context, self._execution, self._in_doubt) != "nothing":
            result = evolve(result, in_doubt=True)
        self._result = result
        return result

    async def _store(self) -> None:
        result, passage = self._result, self._passage
        if result and passage and self.is_open:
            write = partial(self._recorder.result, result)
            self.stored_result = await CallEnding(self.run, passage, result, write).make()
        elif result and self.is_open:
            self.stored_result = await self._recorder.result(result)


def _verdict_of(refusal: BaseException) -> tuple[SkipReason, str]:
    if isinstance(refusal, ApprovalRequired):
        return "pending", refusal.reason
    if isinstance(refusal, _Held):
        return "held", notes.HELD
    if isinstance(refusal, Deny):
        return "denied", refusal.reason
    if isinstance(refusal, InvalidArguments):
        return "invalid", str(refusal)
    return "cancelled", notes.CANCELLED
