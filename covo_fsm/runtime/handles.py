"""What callers hold of a run that is under way."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from covo_fsm._support import django
from covo_fsm._support.log import log
from covo_fsm._support.threads import on_thread_of_task
from covo_fsm.hooks.chain import status_of
from covo_fsm.machine.events import AgentEvent
from covo_fsm.machine.lifecycle import Handler
from covo_fsm.machine.table import State
from covo_fsm.messages import Prompt
from covo_fsm.result import Output, RunResult
from covo_fsm.runtime.feeds import Feed, Log, Pipe
from covo_fsm.runtime.loop import AgentLoop

if TYPE_CHECKING:
    from covo_fsm.tools.partial import PartialOutput

T = TypeVar("T")
NO_READER = Feed()


def _wake(visitor: "Future[None]") -> None:
    with suppress(InvalidStateError):
        visitor.set_result(None)


class Controls:
    """What any thread may do with a run."""

    def __init__(self, run: AgentLoop) -> None:
        self._run = run

    @property
    def run_id(self) -> str:
        """The id that the run's events carry."""
        return self._run.run_id

    @property
    def session_id(self) -> str | None:
        """The run's session, if it has one."""
        return self._run.session.id

    @property
    def state(self) -> State:
        """The machine's state now, which may be ahead of the events that you have read."""
        return self._run.lifecycle.state

    def _partial(self) -> "PartialOutput":
        from covo_fsm.tools.partial import PartialOutput

        return PartialOutput(self._run.config.output_type, self._run.config.output)

    def steer(self, prompt: Prompt) -> None:
        """Add a user message before the next turn. Raises `RunEnded` if it is too late."""
        self._run.steer(prompt)

    def cancel(self) -> None:
        """Stop the run. Its scopes close, and `result` then raises `RunCancelled`."""
        self._run.cancel("the run was cancelled")

    def subscribe(self, handler: Handler) -> Callable[[], None]:
        """Call `handler` with the snapshots, then each later event. Returns what unsubscribes."""
        return self._run.subscribe(handler)


class Handle(Controls, Generic[Output]):
    """A run in its own task. `make_run` is given the feed that this kind of handle reads."""

    def __init__(self, make_run: Callable[[Feed], AgentLoop], feed: Feed = NO_READER) -> None:
        super().__init__(make_run(feed))
        self._ended = asyncio.Event()
        self._result_asked = False
        self._visitors: set[Future[None]] = set()  # those who wait on other loops

    def _start(self, when_done: "Callable[[Handle[Any]], None]") -> None:
        self._when_done = when_done
        if callable(feed := self._run.feed):
            self._run.lifecycle.subscribe(feed)
        self._task = self._run.loop.create_task(self._run.drive(), name="covo-fsm run")
        self._task.add_done_callback(self._done)

    def _done(self, task: "asyncio.Task[None]") -> None:
        if task.cancelled():  # from outside, before its first step: the session is still held
            self._run.stop.record(asyncio.CancelledError())
            self._task = self._run.loop.create_task(self._run.release())
            self._task.add_done_callback(self._done)
        else:
            self._finished()

    def _finished(self) -> None:
        self._run.feed.end()
        self._ended.set()
        self._when_done(self)
        for visitor in list(self._visitors):
            _wake(visitor)

    async def _on_its_loop(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Once the run has ended, its loop may be gone, and any loop can do the work."""
        loop = self._run.loop
        if self._ended.is_set() or loop is asyncio.get_running_loop():
            return await work()
        there: Future[T] = Future()
        woken: Future[None] = Future()

        def start() -> None:
            if not self._ended.is_set() and not woken.cancelled():
                task = loop.create_task(work())
                task.add_done_callback(lambda _: finish(task))
                woken.add_done_callback(lambda _: self._run.on_loop(task.cancel))

        def finish(task: "asyncio.Task[T]") -> None:
            if not task.cancelled():
                error = task.exception()
                there.set_exception(error) if error else there.set_result(task.result())
            _wake(woken)

        self._visitors.add(woken)
        try:
            self._run.on_loop(start)
            if not self._ended.is_set():
                await asyncio.wrap_future(woken)
        finally:
            self._visitors.discard(woken)
        return there.result() if there.done() else await self._on_its_loop(work)

    async def result(self) -> RunResult[Output]:
        """Wait for the end. Returns the result of a completed or paused run, and else raises."""
        self._result_asked = True
        await self._on_its_loop(self._ended.wait)
        return self._outcome()

    def _outcome(self) -> RunResult[Output]:
        if self._run.stop.cause is not None:
            raise self._run.stop.cause
        assert self._run.result is not None
        return self._run.result

    async def _see_out(self) -> None:
        """Wait for the end. If the caller is cancelled, so is the run, and the caller waits on."""
        cancelled = None
        while not self._ended.is_set():
            try:
                await self._on_its_loop(self._ended.wait)
            except asyncio.CancelledError as error:
                cancelled = error
                if self._task.cancelling() and not self._run.is_stopping:
                    self._run.is_closing = True  # every task is cancelled: the loop is ending
                self._run.cancel("the run's caller was cancelled")
        if cancelled is not None:
            self._log_unheard_failure()
            raise cancelled

    def _unheard_failure(self) -> BaseException | None:
        cause = self._run.stop.cause
        unheard = cause is not None and not self._result_asked and status_of(cause) != "cancelled"
        return cause if unheard or isinstance(cause, KeyboardInterrupt) else None

    def _log_unheard_failure(self) -> None:
        failure, caller = self._unheard_failure(), self._run.caller
        if failure and caller and caller.host.is_stopping and status_of(failure) == "denied":
            return  # as by its caller's budget, which that run reports
        if failure:
            log.error("run %s failed, with no caller waiting", self.run_id, exc_info=failure)


class _ReadHandle(Handle[Output], AsyncIterable[AgentEvent]):
    async def partial_output(self) -> AsyncIterator[Output]:
        """The answer so far, each time that it has grown, and last the validated output.

        Each value replaces the one before, and after a retry or a rejection they start afresh.
        Fields that have yet to arrive are `None`. It reads the events, and raises as `result` does.
        """
        so_far = self._partial()
        async for event in self:
            for value in so_far.after(event):
                yield value
        if (result := await self.result()).status == "completed":
            yield result.output


class StreamedRun(_ReadHandle[Output]):
    """What `agent.stream` gives. Iterate over it for the events."""

    def __init__(self, make_run: Callable[[Feed], AgentLoop]) -> None:
        self._pipe = Pipe()
        super().__init__(make_run, self._pipe)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> AgentEvent:
        pipe = self._pipe
        if pipe.events or await pipe.fill():
            return pipe.events.popleft()
        raise StopAsyncIteration

    async def result(self) -> RunResult[Output]:
        """Wait for the result, or raise. The run no longer waits for its reader."""
        self._run.on_loop(self._pipe.let_go)
        return await super().result()

    async def _leave(self, with_error: bool) -> None:
        """End the block. A failure that `result` has not reported must not pass for success."""
        self._run.cancel("the consumer left the stream")
        await self._see_out()
        if with_error:
            self._log_unheard_failure()
        elif not self._result_asked and (failure := self._unheard_failure()):
            raise failure


class DetachedRun(_ReadHandle[Output]):
    """What `agent.start` and `agent.attach` give. It runs on whether or not anyone listens."""

    def __init__(self, make_run: Callable[[Feed], AgentLoop]) -> None:
        self._log = Log()
        super().__init__(make_run, self._log)

    def _start(self, when_done: "Callable[[Handle[Any]], None]") -> None:
        context = copy_context()
        if django.is_in_use():  # the run may outlive the request, and its thread
            context.run(django.lend_thread, on_thread_of_task)
        context.run(super()._start, when_done)

    async def events(self, after: int | None = None) -> AsyncIterator[AgentEvent]:
        """The snapshots, then the events after that `seq` (or all that are kept), to the end.

        Raises `EventsLost` if the listener is further behind than the run keeps events.
        """
        batch, position = await self._join(after)
        for event in batch:
            yield event
        while batch := await self._take(position):
            position += len(batch)
            for event in batch:
                yield event

    def __aiter__(self) -> AsyncIterator[AgentEvent]:
        return self.events()

    async def _join(self, after: int | None) -> tuple[Sequence[AgentEvent], int]:
        async def join() -> tuple[Sequence[AgentEvent], int]:
            return self._log.join(after, self._run.config.snapshots(self._run.context))

        return await self._on_its_loop(join)

    async def _take(self, after: int) -> Sequence[AgentEvent]:
        return await self._on_its_loop(partial(self._log.take, after))

    def _finished(self) -> None:
        self._log_unheard_failure()
        super()._finished()
