"""Finds code that blocks an event loop, from a thread that looks at the loop's stack."""

import asyncio
import gc
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from covo_fsm.testing.laws import PACKAGE, Suspicion, Violation, is_theirs

POLL = 0.01
# Looks in a row that find one call of the user's at one instruction, or just under way. A look
# needs the interpreter's lock, so a busy machine or a garbage collection adds none.
WAITING, COMPUTING = 4, 25
CALLBACK = asyncio.Handle._run.__code__


class Interrupted(BaseException):
    """Ends a call that would keep the loop for ever."""


def blocks(name: str, how: str = "") -> Suspicion:
    """The error for a function that keeps all other runs waiting."""
    return Suspicion(f"{name} blocks the event loop{how}; await, or use asyncio.to_thread")


class Watchdog:
    """Watches one loop.

    Attributes:
        patience: The seconds after which any callback is interrupted. That works in the main
            thread, and not on Windows.
        is_strict: Whether a short stall in the user's code is a finding too.
    """

    def __init__(self) -> None:
        self.patience: float | None = None
        self.is_strict = False
        self.found: Violation | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch this thread. At the end, what was found is raised in place of what came of it."""
        thread, done = threading.current_thread(), threading.Event()
        can_interrupt = thread is threading.main_thread() and sys.platform != "win32"
        arguments = (thread.ident, done, can_interrupt)
        watcher = threading.Thread(target=self._watch, args=arguments, name="covo-fsm-watchdog")
        try:
            with ExitStack() as stack:
                if can_interrupt:
                    previous = signal.signal(signal.SIGURG, _interrupt)
                    stack.callback(signal.signal, signal.SIGURG, previous)
                watcher.start()
                stack.callback(watcher.join)
                stack.callback(done.set)
                yield
        finally:
            if found := self.found:
                self.found = None
                raise found from None

    def _watch(self, thread: int, done: threading.Event, can_interrupt: bool) -> None:
        before: list[object] = [None] * 3
        looks = [0] * 3
        while not done.wait(POLL):
            if not (stack := _look_at(thread)):
                before = [None] * 3
                continue
            outside = (f for f in stack if is_theirs(f.f_code) or PACKAGE in f.f_code.co_filename)
            call = next(outside, stack[-1])
            now: list[object] = [(stack[0], stack[0].f_lasti), call, stack[-1]]
            looks = [n + 1 if a == b else 1 for n, a, b in zip(looks, now, before, strict=True)]
            before, (at_instruction, in_call, in_callback) = now, looks
            names = [frame.f_code.co_qualname for frame in stack if is_theirs(frame.f_code)]
            is_slow = at_instruction >= WAITING or in_call >= COMPUTING
            if self.is_strict and is_slow and is_theirs(call.f_code):
                self.found = self.found or blocks(names[0])
            if self.patience and in_callback * POLL > self.patience:
                self.found = blocks(names[0] if names else "a callback", " and is still waiting")
                self.patience = WAITING * POLL  # so that the rest winds down soon
                if can_interrupt:
                    signal.pthread_kill(thread, signal.SIGURG)


def _look_at(thread: int) -> list[FrameType]:
    was_enabled = gc.isenabled()
    gc.disable()  # in Python 3.11, a collection within `_current_frames` can deadlock
    try:
        return _callback_frames(sys._current_frames()[thread])
    finally:
        if was_enabled:
            gc.enable()


def _callback_frames(innermost: FrameType) -> list[FrameType]:
    """The frames of the callback that the loop is in. An import comes once, and does not count."""
    frames = []
    for frame, _ in traceback.walk_stack(innermost):
        frames.append(frame)
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            break
        if frame.f_code is CALLBACK:
            return frames
    return []


def _interrupt(_: int, frame: FrameType | None) -> None:
    if frame and _callback_frames(frame):
        raise Interrupted
