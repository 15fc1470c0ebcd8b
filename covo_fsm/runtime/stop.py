"""The stopping rule: a stop is recorded, and interrupts only code that may be interrupted.

A plain `task.cancel()` would land anywhere, such as between a store's write and its event. So code
that waits does so inside a `Region`, and a stop cancels only the tasks that are inside one.
"""

import asyncio
from types import TracebackType

from covo_fsm._support.log import log
from covo_fsm.hooks.chain import status_of

GRACE = 5.0  # seconds that a hook may run on after a stop
LATE_GRACE = 1.0  # the least that a hook gets, however late it starts


class Stopped(BaseException):
    """Unwinds the engine's own frames after a stop. User code sees `CancelledError` instead."""


class Stop:
    """Why a run ends early, if it does. The first cause wins."""

    __slots__ = ("cause", "deadline", "loop", "regions")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.cause: BaseException | None = None
        self.deadline: float | None = None
        self.regions: set[Region] = set()

    def record(self, error: BaseException) -> None:
        """Note a cause, for an exception that is unwinding the run by itself."""
        if isinstance(error, Stopped) or error is self.cause:
            return
        if self.cause is None:
            self.cause = error
        elif status_of(error) == "failed":
            log.error("a further error in a run that is already ending", exc_info=error)

    def request(self, error: BaseException) -> None:
        """Note a cause, and interrupt the run."""
        self.record(error)
        self.interrupt()

    def interrupt(self) -> None:
        """Cancel what may be interrupted, and start the clock for what may not."""
        if self.deadline is None:
            self.deadline = self.loop.time() + GRACE
            for region in self.regions:
                region.schedule_cancel()

    def check(self) -> None:
        """Raise `Stopped` if the run is stopping."""
        if self.cause is not None:
            raise Stopped

    def interruptible(self) -> "Region":
        """For opening guards, transforms, the model request, retry waits and tools."""
        self.check()
        return Region(self, patient=False)

    def patient(self) -> "Region":
        """For persist hooks and after-hooks, which a stop lets finish, within `GRACE`."""
        return Region(self, patient=True)


class Region:
    """A stretch of one task that a stop may cancel. The cancellation leaves it as `Stopped`."""

    __slots__ = ("_cancels", "_patient", "_stop", "_task", "_timer")

    def __init__(self, stop: Stop, patient: bool) -> None:
        self._stop = stop
        self._patient = patient
        self._cancels = 0
        self._timer: asyncio.Handle | None = None

    def __enter__(self) -> None:
        stop = self._stop
        self._task = asyncio.current_task(stop.loop)
        stop.regions.add(self)
        if stop.deadline is not None:
            self.schedule_cancel()

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._stop.regions.discard(self)
        if self._timer is not None:
            self._timer.cancel()
            for _ in range(self._cancels):
                self._task.uncancel()  # type: ignore[union-attr]
        if isinstance(error, asyncio.CancelledError):
            if not self._cancels:  # it came from outside
                self._stop.request(error)
            raise Stopped from None

    def schedule_cancel(self) -> None:
        # Always through the loop: by then the task is suspended in here, or has left.
        loop, deadline = self._stop.loop, self._stop.deadline or 0
        if self._patient or self._cancels:
            self._timer = loop.call_at(max(deadline, loop.time() + LATE_GRACE), self._cancel)
        else:
            self._timer = loop.call_soon(self._cancel)

    def _cancel(self) -> None:
        self._cancels += 1
        self._task.cancel()  # type: ignore[union-attr]
        self.schedule_cancel()  # for code that swallows it
