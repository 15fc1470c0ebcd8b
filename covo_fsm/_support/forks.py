"""Makes a fork wait while one of the package's threads may hold a lock of a C library.

A child inherits each lock as it is, without the thread that would release it. OpenSSL takes its
global locks as a thread connects, and again as the thread ends. A child that is forked just then
hangs for ever in its own first connection.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from covo_fsm._support.process import Callback, around_fork

# A thread that takes longer is waiting for the network, and holds no such lock.
LONGEST_WAIT_SECONDS = 1.0

_forking = threading.Lock()
_busy: set[int] = set()
_ending: deque[int] = deque(maxlen=1024)


@contextmanager
def no_fork() -> Iterator[None]:
    """A fork waits for the end of this block. Any number of threads may be in one."""
    with _forking:
        _busy.add(threading.get_ident())
    try:
        yield
    finally:
        _busy.discard(threading.get_ident())


class BackgroundThread(threading.Thread):
    """A daemon thread. Once its target has returned, a fork waits until it is really gone."""

    def __init__(self, target: Callback, name: str) -> None:
        super().__init__(target=target, name=name, daemon=True)

    def run(self) -> None:
        try:
            super().run()
        finally:
            with _forking:
                _ending.append(threading.get_native_id())


def _is_any_ending() -> bool:
    # `join` returns before the C libraries have cleaned up. Only Linux shows when they have.
    while _ending and not os.path.exists(f"/proc/self/task/{_ending[-1]}"):
        _ending.pop()
    return bool(_ending)


def _before_fork() -> None:
    _forking.acquire()
    deadline = time.monotonic() + LONGEST_WAIT_SECONDS
    while (_busy or _is_any_ending()) and time.monotonic() < deadline:
        time.sleep(0.0005)


def _after_fork() -> None:
    _busy.clear()
    _ending.clear()
    _forking.release()


around_fork(_before_fork, _after_fork)
