"""A semaphore that any thread and event loop may share."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future


class Slots:
    """Lets up to `size()` in at once. The rest wait, and who comes first is served first."""

    def __init__(self, size: Callable[[], int]) -> None:
        self._size = size
        self._lock = threading.RLock()  # the collector may give a slot back at any point
        self._taken = 0
        self._queue: deque[Future[None]] = deque()

    async def take(self) -> None:
        """Wait for a slot."""
        with self._lock:
            if not self._taken or self._taken < self._size():  # the size may take a system call
                self._taken += 1
                return
            turn: Future[None] = Future()
            self._queue.append(turn)
        try:
            await asyncio.wrap_future(turn)
        except BaseException:
            if not turn.cancel():  # the slot had just been handed over
                self.give_back()
            raise

    def give_back(self) -> None:
        """Hand a slot to whoever has waited longest."""
        with self._lock:
            while self._queue:
                turn = self._queue.popleft()
                if turn.set_running_or_notify_cancel():
                    turn.set_result(None)
                    return
            self._taken -= 1

    __aenter__ = take

    async def __aexit__(self, *_: object) -> None:
        self.give_back()
