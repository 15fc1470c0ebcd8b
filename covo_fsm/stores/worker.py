"""A thread on which a store does its blocking work, in order."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TypeVar

from covo_fsm._support.threads import Job, ThreadCall

T = TypeVar("T")


class Worker:
    """Starts when there is work, and calls `tick` every `seconds`. It ends once that says so."""

    def __init__(self, tick: Callable[[], bool], seconds: float) -> None:
        self._tick = tick
        self._seconds = seconds
        self._reset()

    def _reset(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        self._running = False

    def submit(self, job: Job) -> None:
        """Queue a job that no one waits for."""
        if self._pid != os.getpid():  # threads do not survive a fork
            self._reset()
        with self._lock:
            if not self._running:
                threading.Thread(target=self._serve, name="covo-fsm-store", daemon=True).start()
                self._running = True
            self._jobs.put(job)

    async def call(self, func: Callable[[], T]) -> T:
        """Wait for a function. If the caller is cancelled, it may still run."""
        result: T = await ThreadCall(func, self.submit).result()
        return result

    async def finish(self, func: Callable[[], T]) -> T:
        """Wait for a function to its end. A cancellation is put off until the next wait."""
        result: T = await ThreadCall(func, self.submit).finish()
        return result

    def tick_now(self) -> None:
        """Have the thread end at once if it is no longer needed."""
        self._next_tick = 0.0

    def _serve(self) -> None:
        self._next_tick = monotonic() + self._seconds
        while True:
            if (wait := self._next_tick - monotonic()) > 0:
                with suppress(Empty):
                    self._jobs.get(timeout=wait)()
                continue
            self._next_tick = monotonic() + self._seconds
            if not self._tick():
                with self._lock:
                    if self._jobs.empty():
                        self._running = False
                        return
