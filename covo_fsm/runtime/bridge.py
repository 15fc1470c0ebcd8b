"""Calling the async engine from sync code, through an event loop on a daemon thread."""

import asyncio
import atexit
import contextvars
import os
import threading
from collections.abc import Coroutine
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from covo_fsm._support.threads import WAITING_THREAD, Job, on_new_thread
from covo_fsm.runtime.stop import GRACE

T = TypeVar("T")


class _LoopThread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="covo-fsm-loop", daemon=True)
        self.loop = asyncio.new_event_loop()
        self.start()

    def run(self) -> None:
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


_lock = threading.Lock()
_shared: "_LoopThread | None" = None
_inherited: list[object] = []
# Set below a call that blocks the shared loop: nothing there can use that loop.
_shared_is_blocked = contextvars.ContextVar("covo_fsm_blocked", default=False)


def _shared_thread() -> _LoopThread:
    global _shared
    with _lock:
        _shared = _shared or _LoopThread()
        return _shared


def _after_fork() -> None:
    global _lock, _shared
    _inherited.append(_shared)  # collecting it would disturb the parent, whose sockets it shares
    _lock, _shared = threading.Lock(), None


@atexit.register
def _at_exit() -> None:
    global _shared
    if _shared is not None:
        _shared.finish()
        _shared = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Bridge:
    """Runs coroutines for the calling thread, which can take jobs from them while it waits."""

    def __init__(self) -> None:
        self.temporary = _shared_is_blocked.get() or threading.current_thread() is _shared
        self._thread = _LoopThread() if self.temporary else _shared_thread()
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        self._lock = threading.Lock()
        self._open = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._open = False
        while not self._jobs.empty():
            on_new_thread(self._jobs.get())
        if self.temporary:
            self._thread.finish()

    def _submit(self, job: Job) -> None:
        with self._lock:
            (self._jobs.put if self._open else on_new_thread)(job)

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for a coroutine. An exception in this thread cancels it, and waits for its end."""
        loop = self._thread.loop
        tasks: list[asyncio.Task[None]] = []
        outcome: list[tuple[Any, BaseException | None]] = []

        async def main() -> None:
            WAITING_THREAD.set(self._submit)
            _shared_is_blocked.set(self.temporary)
            try:
                outcome.append((await work, None))
            except BaseException as error:  # even SystemExit, which would end the shared loop
                outcome.append((None, error))
            self._jobs.put(lambda: None)

        def cancel() -> None:
            for task in tasks:
                loop.call_soon(task.cancel)  # after its first step, so that `main` sees it

        loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(main())))
        try:
            while not outcome:
                self._jobs.get()()
        except BaseException:
            loop.call_soon_threadsafe(cancel)
            while not outcome:
                self._jobs.get()()
            raise
        value, error = outcome.pop()
        if error is not None:
            raise error
        result: T = value
        return result


def call_sync(work: Coroutine[Any, Any, T]) -> T:
    """Wait for one coroutine."""
    with Bridge() as bridge:
        return bridge.call(work)
