"""Calling the async engine from sync code, through an event loop on a daemon thread."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine
from functools import partial, wraps
from queue import SimpleQueue
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from covo_fsm._support import django
from covo_fsm._support.forks import BackgroundThread
from covo_fsm._support.process import ExitStage, PerProcess, at_exit
from covo_fsm._support.threads import (
    BLOCKED_LOOPS,
    WAITING_THREAD,
    Job,
    on_new_thread,
    on_thread_of_task,
)
from covo_fsm.runtime.stop import GRACE
from covo_fsm.tools.threads import note_interrupt

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")


class _LoopThread(BackgroundThread):
    def __init__(self) -> None:
        super().__init__(self._serve, "covo-fsm-loop")
        self.loop = asyncio.new_event_loop()
        self.start()

    def _serve(self) -> None:
        loop = self.loop
        loop.run_forever()
        if tasks := asyncio.all_tasks(loop):
            for task in tasks:
                task.cancel()
            loop.run_until_complete(asyncio.wait(tasks))
        loop.run_until_complete(loop.shutdown_asyncgens())  # this closes idle connections
        loop.close()

    def finish(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.join(GRACE + 1)


class _SharedThread:
    """The one loop of a process's `_sync` calls, which starts at the first of them."""

    def __init__(self) -> None:
        self.thread: _LoopThread | None = None
        self._lock = threading.Lock()

    def get(self) -> _LoopThread:
        with self._lock:
            self.thread = self.thread or _LoopThread()
            return self.thread


_shared = PerProcess(_SharedThread)
# Set below a call that blocks the shared loop: nothing there can use that loop.
_shared_is_blocked = contextvars.ContextVar("covo_fsm_blocked", default=False)


@at_exit(ExitStage.RUNS)
def _end_shared_loop() -> None:
    thread, _shared.value.thread = _shared.value.thread, None
    if thread is not None:
        thread.finish()


class Bridge:
    """Runs coroutines for the calling thread, which can take jobs from them while it waits."""

    def __init__(self) -> None:
        shared = _shared.value
        self.temporary = _shared_is_blocked.get() or threading.current_thread() is shared.thread
        self._thread = _LoopThread() if self.temporary else shared.get()
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        self._lock = threading.Lock()
        self._open = True
        self._caller = threading.current_thread()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._open = False
        while not self._jobs.empty():
            on_new_thread(self._jobs.get())
        if self.temporary:
            self._thread.finish()

    def _submit(self, job: Job, otherwise: Callable[[Job], None] = on_new_thread) -> None:
        is_busy = threading.current_thread() is self._caller  # in a tool's `asyncio.run`
        with self._lock:
            (self._jobs.put if self._open and not is_busy else otherwise)(job)

    def _offer_thread(self, has_loop: bool) -> None:
        if not django.is_in_use():
            WAITING_THREAD.set(self._submit)
        elif has_loop:  # Django refuses queries on such a thread
            django.lend_thread(on_thread_of_task)
        else:
            django.lend_thread(partial(self._submit, otherwise=on_thread_of_task))

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for a coroutine. An exception in this thread cancels it, and waits for its end."""
        loop = self._thread.loop
        tasks: list[asyncio.Task[None]] = []
        outcome: list[tuple[Any, BaseException | None]] = []

        blocked = (*BLOCKED_LOOPS.get(), asyncio._get_running_loop())

        async def main() -> None:
            BLOCKED_LOOPS.set(blocked)
            _shared_is_blocked.set(self.temporary)
            try:
                self._offer_thread(has_loop=blocked[-1] is not None)
                outcome.append((await work, None))
            except BaseException as error:  # even SystemExit, which would end the shared loop
                outcome.append((None, error))
            self._jobs.put(lambda: None)

        def cancel() -> None:
            for task in tasks:
                loop.call_soon(task.cancel)  # after its first step, so that `main` sees it

        loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(main())))
        try:
            self._serve_until(outcome)
        except BaseException:
            loop.call_soon_threadsafe(cancel)
            self._serve_until(outcome)
            raise
        value, error = outcome.pop()
        if error is not None:
            raise error
        result: T = value
        return result

    def _serve_until(self, outcome: list[Any]) -> None:
        try:
            while not outcome:
                self._jobs.get()()
        except BaseException as error:
            note_interrupt(error)
            raise


def call_sync(work: Coroutine[Any, Any, T]) -> T:
    """Wait for one coroutine."""
    with Bridge() as bridge:
        return bridge.call(work)


def sync_twin(
    method: Callable[Concatenate[S, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[S, P], T]:
    """An async method as one that waits for its result."""

    @wraps(method, assigned=("__module__", "__annotations__"))
    def twin(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = call_sync(getattr(self, method.__name__)(*args, **kwargs))
        return result

    twin.__name__, twin.__doc__ = (
        f"{method.__name__}_sync",
        f"The sync twin of `{method.__name__}`.",
    )
    return twin
