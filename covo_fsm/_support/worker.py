"""A thread that does blocking work in order, for a store or a tracer."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TypeVar

from covo_fsm._support.forks import BackgroundThread
from covo_fsm._support.process import PerProcess
from covo_fsm._support.threads import Job, ThreadCall

T = TypeVar("T")


class _Queue:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.jobs: SimpleQueue[Job] = SimpleQueue()
        self.has_thread = False


class Worker:
    """Starts when there is work, and calls `tick` every `seconds`. It ends once that says so."""

    def __init__(self, tick: Callable[[], bool], seconds: float) -> None:
        self._tick = tick
        self._seconds = seconds
        self._queue = PerProcess(_Queue)

    @property
    def is_running(self) -> bool:
        """Whether it has a thread now."""
        return self._queue.value.has_thread

    def submit(self, job: Job) -> None:
        """Queue a job that no one waits for."""
        queue = self._queue.value
        with queue.lock:
            if not queue.has_thread:
                BackgroundThread(self._serve, "covo-fsm-store").start()
                queue.has_thread = True
            queue.jobs.put(job)

    async def call(self, func: Callable[[], T]) -> T:
        """Wait for a function. If the caller is cancelled, it may still run."""
        result: T = await ThreadCall(func, self.submit).result()
        return result

    async def finish(self, func: Callable[[], T]) -> T:
        """Wait for a function to its end. A cancellation is put off until the next wait."""
        result: T = await ThreadCall(func, self.submit).finish()
        return result

    def tick_now(self) -> None:
        """Tick once the queued jobs are done. It takes no lock, so a finalizer may call it."""
        if self.is_running:
            self._queue.value.jobs.put(self._make_tick_due)

    def _make_tick_due(self) -> None:
        self._next_tick = 0.0

    def _serve(self) -> None:
        queue = self._queue.value
        self._next_tick = monotonic() + self._seconds
        while True:
            if (wait := self._next_tick - monotonic()) > 0:
                with suppress(Empty):
                    queue.jobs.get(timeout=wait)()
                continue
            self._next_tick = monotonic() + self._seconds
            if not self._tick():
                with queue.lock:
                    if queue.jobs.empty():
                        queue.has_thread = False
                        return
