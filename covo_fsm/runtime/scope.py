"""A phase of a run, from its guards to its after-hooks. Closing one is written here, once."""

from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import Any

from covo_fsm.errors import Deny, RunDenied, describe
from covo_fsm.hooks.chain import Hook, Phases, pay_back, run_guards, status_of
from covo_fsm.hooks.contexts import RunContext
from covo_fsm.machine.dispatch import take
from covo_fsm.machine.events import AgentEvent, Step
from covo_fsm.machine.table import Phase
from covo_fsm.result import Status
from covo_fsm.runtime.run import Run
from covo_fsm.runtime.stop import Stopped

Closing = Callable[[Status, str | None], AgentEvent | Step]


class Scope:
    """`await scope.open(event)`, then `async with scope:` fires `closing`, whatever happens.

    The machine calls `guard`, `write` and `callback` as it takes those two edges. An exception
    that reaches the run, a turn or a batch ends the run, and they close with the run's status.
    """

    __slots__ = ("closing", "context", "hooked", "owed", "run")

    def __init__(
        self,
        run: Run,
        context: RunContext[Any],
        closing: Closing | None = None,
        phases: Phases | None = None,
    ) -> None:
        self.run = run
        self.context = context
        self.closing = closing
        self.hooked = run.config.chain.phases if phases is None else phases
        self.owed: dict[Phase, list[Hook]] = {}

    async def open(
        self, event: AgentEvent | Step, status: Callable[[BaseException], Status] = status_of
    ) -> None:
        """Fire the opening transition. If it is refused, run the after-halves owed, and raise."""
        try:
            await take(self.run.lifecycle, event, self)
        except BaseException as refusal:
            stopped = isinstance(refusal, Stopped)
            cause = (self.run.stop.cause or refusal) if stopped else refusal
            self.context._ended(status(cause), cause)
            if self.context.status == "failed":  # it comes before what an after-half may raise
                self.run.stop.record(cause)
            for phase in reversed(self.owed):
                await self.callback(phase)
            raise

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        context = self.context
        self.judge(error)
        assert self.closing is not None and context._status is not None
        event = self.closing(context._status, describe(context._error))
        self.closing = None  # it may refer back to the scope, which would wait for the collector
        await take(self.run.lifecycle, event, self)

    def judge(self, error: BaseException | None) -> None:
        """Settle the status that the scope closes with."""
        stop = self.run.stop
        if error is not None:
            stop.record(as_run_error(error))
        if stop.cause is not None:
            self.context._ended(status_of(stop.cause), stop.cause)
        elif self.context._status is None:
            self.context._status = "completed"

    async def guard(self, phase: Phase) -> bool:
        with self.run.stop.interruptible():
            await self._run_guards(phase)
        self.run.stop.check()
        return True

    def _run_guards(self, phase: Phase) -> Awaitable[None]:
        owed = self.owed[phase] = []
        return run_guards(self.hooked[phase], self.context, owed)

    async def write(self, event: Any) -> Any:
        return event

    async def callback(self, phase: Phase) -> None:
        if owed := self.owed.get(phase):
            await pay_back(owed, self.context, self.run.stop.request, self.run.stop.patient)


class InnerScope(Scope):
    """A model attempt or a tool call, which has an outcome of its own: the run may go on."""

    __slots__ = ()

    def judge(self, error: BaseException | None) -> None:
        if isinstance(error, Stopped):
            self.context._ended("cancelled", self.run.stop.cause)
        elif error is not None:
            self.run.stop.record(as_run_error(error))
            self.context._ended("failed", error)
        elif self.context._status is None:
            self.context._status = "completed"


def as_run_error(error: BaseException) -> BaseException:
    """A guard's `Deny` reaches the caller as `RunDenied`."""
    if not isinstance(error, Deny) or isinstance(error, RunDenied):
        return error
    denied = RunDenied(error.reason)
    denied.__cause__ = error
    return denied
