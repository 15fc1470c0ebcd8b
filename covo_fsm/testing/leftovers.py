"""What a closed agent must not leave in the process: threads, timers, files and processes."""

import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

from covo_fsm.testing.laws import Law, Suspicion
from covo_fsm.testing.runner import WIND_DOWN, running_loop

NOT_THEIRS = ("covo-fsm", "asyncio_")  # the engine's threads, and the loop's


def _left(what: str) -> Suspicion:
    return Suspicion(str(Law.NOTHING_LEFT_BEHIND.broken(f"{what} after the agent has closed")))


def check_threads(before: set[threading.Thread], may_keep_pool: bool) -> None:
    """Raise if a thread that was not there `before` does not end soon."""
    deadline = time.monotonic() + WIND_DOWN
    for thread in set(threading.enumerate()) - before:
        target = getattr(thread, "_target", None) or getattr(thread, "function", thread.run)
        is_pooled = getattr(target, "__module__", "") == "concurrent.futures.thread"
        is_foreign = isinstance(thread, threading._DummyThread)
        if is_foreign or thread.name.startswith(NOT_THEIRS) or (is_pooled and may_keep_pool):
            continue
        thread.join(max(0, deadline - time.monotonic()))
        if thread.is_alive():
            name = "a ThreadPoolExecutor" if is_pooled else getattr(target, "__qualname__", target)
            raise _left(f"the thread of {name} is still running")


def check_timers() -> None:
    """Raise if a timer that the user's code has set is still due."""
    loop = running_loop()
    for timer, name in loop.timers:
        if not timer.cancelled() and timer.when() > loop.time():
            raise _left(f"a timer that {name} has set is still due")


@contextmanager
def noting_processes(started: list["subprocess.Popen[Any]"]) -> Iterator[None]:
    """Note the child processes that are started."""
    start = subprocess.Popen.__init__

    def noting(process: Any, *arguments: Any, **options: Any) -> None:
        start(process, *arguments, **options)
        started.append(process)

    with patch.object(subprocess.Popen, "__init__", noting):
        yield


def check_processes(started: list["subprocess.Popen[Any]"]) -> None:
    """Raise if one of these does not end soon."""
    for process in started:
        try:
            process.wait(WIND_DOWN)
        except subprocess.TimeoutExpired:
            program = process.args[0] if isinstance(process.args, list | tuple) else "a shell"
            raise _left(f"the child process of {program!s} is still running") from None


def _open_files() -> set[tuple[str, int]]:
    """Each descriptor with its inode, where the system lists them."""
    found = set()
    for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with suppress(OSError):  # that of the listing itself
            found.add((name, os.fstat(int(name)).st_ino))
    return found


@contextmanager
def no_files_left() -> Iterator[None]:
    """Raise if the block leaves a file or a socket open, or a temporary file on the disk."""
    before, folder = _open_files(), tempfile.mkdtemp(prefix="covo-fsm-kit-")
    try:
        with patch.object(tempfile, "tempdir", folder):
            yield
        if names := os.listdir(folder):
            raise _left(f"the temporary file {os.path.join(folder, names[0])} is still there")
        if _open_files() - before:
            raise _left("a file or a socket is still open")
    finally:
        with suppress(OSError):  # what is in it may be in use
            os.rmdir(folder)
