"""Running blocking code without blocking the event loop."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from covo_fsm._support import django
from covo_fsm._support.forks import BackgroundThread

T = TypeVar("T")
Job = Callable[[], None]

_jobs_by_task: dict[object, SimpleQueue[Job | None]] = {}


def on_new_thread(job: Job) -> None:
    """A pool would deadlock on nested runs, and keep the process alive for a tool that hangs."""

    def run() -> None:
        try:
            job()
        finally:
            django.close_connections()

    BackgroundThread(run, "covo-fsm-tool").start()


def on_thread_of_task(job: Job) -> None:
    """One thread for all the jobs of the current task, since they may share a cursor."""
    task = asyncio.current_task()
    assert task is not None
    if task not in _jobs_by_task:
        jobs = _jobs_by_task[task] = SimpleQueue()

        def serve() -> None:
            while job := jobs.get():
                job()

        task.add_done_callback(lambda _: _jobs_by_task.pop(task).put(None))
        on_new_thread(serve)
    _jobs_by_task[task].put(job)


def _on_thread_of_request(job: Job) -> None:
    if not django.offer_to_request(job):
        on_new_thread(job)


# This hands a job to the thread that waits in a `_sync` call, or to that of a Django request.
WAITING_THREAD: contextvars.ContextVar[Callable[[Job], None]] = contextvars.ContextVar(
    "covo_fsm_waiting_thread", default=_on_thread_of_request
)
# The event loops that stand still until this code ends, since they wait in a `_sync` call.
BLOCKED_LOOPS: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar(
    "covo_fsm_blocked_loops", default=()
)


async def wait_out(future: "asyncio.Future[Any]") -> None:
    """Wait until a future is done. A cancellation leaves it alone, and strikes at the next wait."""
    cancelled = False
    while not future.done():
        waiter = future.get_loop().create_future()
        future.add_done_callback(lambda _, w=waiter: w.done() or w.set_result(None))  # type: ignore[misc]
        try:
            await waiter
        except asyncio.CancelledError:
            cancelled = True
    if cancelled and (task := asyncio.current_task()):
        task.uncancel()
        task.cancel()


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """Do work in a task of its own. A cancellation of the caller strikes once that has ended."""
    task = asyncio.ensure_future(work)
    await wait_out(task)
    try:
        await asyncio.sleep(0)
    finally:
        error = task.exception()  # which marks it as seen
    if error is not None:
        raise error
    return task.result()


@contextmanager
def cancellation_kept() -> Iterator[None]:
    """If the block finishes in spite of a cancellation, that strikes at its end."""
    task = asyncio.current_task()
    assert task is not None
    before = task.cancelling()
    yield
    if task.cancelling() > before:
        raise asyncio.CancelledError


async def off_loop_if(is_long: bool, work: Callable[[], T]) -> T:
    """Do our own work here, or on a thread if it would keep other runs waiting."""
    result: T = await ThreadCall(work, on_new_thread).result() if is_long else work()
    return result


class ThreadCall:
    """One call of a function on another thread, with the caller's context variables."""

    def __init__(self, func: Callable[[], Any], start: Callable[[Job], None]) -> None:
        self._func = func
        self._context = contextvars.copy_context()
        self._loop = asyncio.get_running_loop()
        self._woken: asyncio.Future[None] = self._loop.create_future()
        self._outcome: tuple[Any, BaseException | None] | None = None
        start(self._run)

    @property
    def is_done(self) -> bool:
        """Whether the function has returned or raised."""
        return self._outcome is not None

    def _run(self) -> None:
        if self._woken.cancelled():  # given up while it was queued
            self._outcome = None, asyncio.CancelledError()
            return
        try:
            self._outcome = self._context.run(self._func), None
        except StopIteration as error:  # which cannot be raised through a coroutine
            self._outcome = None, RuntimeError(repr(error))
        except BaseException as error:
            self._outcome = None, error
        with suppress(RuntimeError):  # the thread outlived the loop
            self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        if not self._woken.done():
            self._woken.set_result(None)

    async def result(self) -> Any:
        """Wait for the function. A cancellation ends the wait, and not the function."""
        await self._woken
        return self.outcome()

    async def finish(self) -> Any:
        """Wait for the function to its end. A cancellation is put off until the next wait."""
        await wait_out(self._woken)
        return self.outcome()

    def outcome(self) -> Any:
        """What a function that is done returned. Or raise what it raised."""
        assert self._outcome is not None
        value, error = self._outcome
        if error is not None:
            raise error
        return value
