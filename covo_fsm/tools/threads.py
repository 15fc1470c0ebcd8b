"""The threads that sync tools run on. They are bounded, and a shutdown waits for them.

A thread cannot be stopped. A timeout or a cancellation just leaves it running, but a program that
ends would kill it in the middle of its work. So Ctrl-C, closing an agent and exiting wait for each
thread, once, for up to `SHUTDOWN_WAIT`.
"""

import asyncio
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from covo_fsm._support import django
from covo_fsm._support.process import ExitStage, PerProcess, at_exit
from covo_fsm._support.slots import Slots
from covo_fsm._support.threads import Job, ThreadCall, on_new_thread

MAX_THREADS = 256
SHUTDOWN_WAIT = 10.0
POLL = 0.01

# A thread may wait for others, as middleware does for its tool. With one bound for all, those that
# wait could take every slot. So each depth has its own.
_depth = ContextVar("covo_fsm_thread_depth", default=0)
_slots: PerProcess[dict[int, Slots]] = PerProcess(dict)
_running: "PerProcess[set[ToolThread]]" = PerProcess(set)


def thread_slot() -> Slots:
    """Hold this from starting a `ToolThread` to the end of the wait for it."""
    by_depth, depth = _slots.value, _depth.get()
    return by_depth.get(depth) or by_depth.setdefault(depth, Slots(lambda: MAX_THREADS))


class ToolThread(ThreadCall):
    """One call of a sync tool or middleware, for the agent with this id."""

    def __init__(
        self, func: Callable[[], Any], start: Callable[[Job], None], agent_id: int
    ) -> None:
        def deeper() -> Any:
            _depth.set(_depth.get() + 1)
            running.add(self)
            try:
                return func() if start is on_new_thread else django.call_in_request(func)
            finally:
                running.discard(self)

        running = _running.value
        self.agent_id = agent_id
        self.interrupts: set[BaseException] = set()  # those that a `_sync` call has seen
        self.has_had_its_wait = False
        super().__init__(deeper, start)

    async def result_at_shutdown(self, is_shutdown: Callable[[BaseException], bool]) -> Any:
        """Wait for the function. A cancellation ends the wait, unless it is part of a shutdown."""
        try:
            return await self.result()
        except asyncio.CancelledError as cancellation:
            if is_shutdown(cancellation) or self.interrupts or _ctrl_c_counter()():
                await _wait_for([self])
            if not self.is_done:
                raise
        return self.outcome()


def note_interrupt(error: BaseException) -> None:
    """If this is a Ctrl-C or an exit, tell the running threads. A second one ends their wait."""
    if isinstance(error, KeyboardInterrupt | SystemExit):
        for thread in list(_running.value):
            thread.interrupts.add(error)


def _ctrl_c_counter() -> Callable[[], int]:
    """`asyncio.run` turns Ctrl-C into a plain cancellation. Only its signal handler knows."""
    handler = getattr(signal.getsignal(signal.SIGINT), "func", None)
    runner = getattr(handler, "__self__", None)
    return lambda: getattr(runner, "_interrupt_count", 0)


def _while_running(threads: Iterable[ToolThread]) -> Iterator[None]:
    """Go on until the threads are done, the time is up, or Ctrl-C has come twice."""
    waited_for = [thread for thread in threads if not thread.has_had_its_wait]
    for thread in waited_for:
        thread.has_had_its_wait = True
    deadline, ctrl_cs = time.monotonic() + SHUTDOWN_WAIT, _ctrl_c_counter()
    while time.monotonic() < deadline and ctrl_cs() < 2:
        if all(thread.is_done or len(thread.interrupts) > 1 for thread in waited_for):
            return
        yield


async def _wait_for(threads: Iterable[ToolThread]) -> None:
    for _ in _while_running(threads):
        with suppress(asyncio.CancelledError):  # a loop that shuts down cancels every task
            await asyncio.sleep(POLL)


async def wait_for_threads_of(agent_id: int) -> None:
    """Wait for the threads that an agent's runs have left running, unless this is one of them."""
    threads = [thread for thread in list(_running.value) if thread.agent_id == agent_id]
    for _ in () if _depth.get() else _while_running(threads):
        await asyncio.sleep(POLL)


@at_exit(ExitStage.TOOLS)
def _wait_at_exit() -> None:
    for _ in _while_running(list(_running.value)):
        time.sleep(POLL)
