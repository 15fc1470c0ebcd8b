"""The kit's own event loop: any task on it is the work's, and no fault in the work can hang it."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Container, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, Self, TypeVar
from weakref import WeakSet

from covo_fsm.errors import RunCancelled
from covo_fsm.hooks.contexts import current_run
from covo_fsm.testing.laws import PACKAGE, Law, Violation, is_theirs, unexpected

T = TypeVar("T")

TIMEOUT = 3.0
WIND_DOWN = 0.25  # seconds that a cancelled task gets to end
RUNTIME = f"{PACKAGE}runtime"
LONG_SLEEP, MOST_LONG_SLEEPS = 1.0, 50

# True in an `init`, and so in all tasks that descend from one.
OPENING: ContextVar[bool] = ContextVar("covo_fsm_kit_opening", default=False)

_undying: list["asyncio.Task[Any]"] = []  # collecting one would run its code once more

if sys.platform == "win32":
    _Base = asyncio.ProactorEventLoop
else:
    _Base = asyncio.SelectorEventLoop


class Loop(_Base):
    """Skips a run's own sleeps of `skip_from` seconds or more. Timeouts keep real time."""

    def __init__(self) -> None:
        super().__init__()
        self.skip_from = TIMEOUT
        self.has_skipped = False
        self.background: WeakSet[asyncio.Task[Any]] = WeakSet()
        self.unhandled: list[BaseException] = []
        self._long_sleeps: Counter[str] = Counter()  # by run

    def create_task(self, coro: Any, **options: Any) -> "asyncio.Task[Any]":
        task: asyncio.Task[Any] = super().create_task(coro, **options)
        if OPENING.get():
            self.background.add(task)
        return task

    def call_later(self, delay: float, callback: Any, *args: Any, **named: Any) -> Any:  # type: ignore[override]
        is_sleep = sys._getframe(1).f_code is asyncio.sleep.__code__
        if is_sleep and sys._getframe(2).f_code.co_filename.startswith(RUNTIME):
            delay = 0  # the wait before a retry, which the kit's own model has no need of
        run = current_run() if is_sleep and delay >= self.skip_from else None
        if run and _code(asyncio.current_task()).startswith(PACKAGE):
            self._long_sleeps[run.run_id] += delay >= LONG_SLEEP
            if self._long_sleeps[run.run_id] == MOST_LONG_SLEEPS:  # as a rate limit does
                run.stop(RunCancelled("the kit does not wait for the wall clock"))
            self.has_skipped, delay = True, 0
        return super().call_later(delay, callback, *args, **named)

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        if error := context.get("exception"):
            self.unhandled.append(error)


def _code(task: Any) -> str:
    code = getattr(task and task.get_coro(), "cr_code", None)
    return code.co_filename if code else ""


def running_loop() -> Loop:
    """The loop of the `Runner` that this code runs on."""
    loop = asyncio.get_running_loop()
    assert isinstance(loop, Loop)
    return loop


class Runner:
    """Like `asyncio.Runner`, but it also works where a loop is running, from a thread."""

    def __init__(self) -> None:
        self.loop = Loop()
        self._thread = ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self.run(self._wind_down())
        self.loop.close()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine to its end."""
        if asyncio._get_running_loop() is None:
            return self.loop.run_until_complete(work)
        return self._thread.submit(self.loop.run_until_complete, work).result()

    async def _wind_down(self) -> None:
        if tasks := other_tasks():
            for task in tasks:
                task.cancel()
            _undying.extend((await asyncio.wait(tasks, timeout=WIND_DOWN))[1])
        await self.loop.shutdown_asyncgens()
        await self.loop.shutdown_default_executor()


def other_tasks() -> set["asyncio.Task[Any]"]:
    """All tasks but this one."""
    return asyncio.all_tasks() - {asyncio.current_task()}


def engine_tasks() -> list["asyncio.Task[Any]"]:
    """The tasks of runs, but for those that descend from an `init`."""
    tasks = other_tasks().difference(running_loop().background)
    return [task for task in tasks if _code(task).startswith(RUNTIME)]


async def spin(turns: int = 4) -> None:
    """Wait long enough for a cancellation to land here."""
    for _ in range(turns):
        await asyncio.sleep(0)


async def within(seconds: float, work: Coroutine[Any, Any, T], what: str) -> T:
    """The work's result. If it raises or takes too long, that is a `Violation`."""

    async def guarded() -> T:
        try:
            return await work
        except Violation:
            raise
        except (Exception, asyncio.CancelledError) as error:
            raise unexpected(error) from error

    task = asyncio.create_task(guarded())
    if not (await asyncio.wait([task], timeout=seconds))[0]:
        raise stuck(what, seconds)
    return task.result()


def stuck(what: str, seconds: float) -> Violation:
    """The error for something that has not ended, with the places where users' code waits."""
    places = set()
    for task in other_tasks():
        waiting: Any = task.get_coro()
        while code := getattr(waiting, "cr_code", None):
            if is_theirs(code):
                places.add(code.co_qualname)
            waiting = waiting.cr_await
    where = f" in {', '.join(sorted(places))}" if places else ""
    how = f"{what} is still waiting{where} after {seconds:g} s; is a lock still held?"
    return Law.NOTHING_LEFT_BEHIND.broken(how)


def _is_ending(task: "asyncio.Task[Any]") -> bool:
    """Whether it is cancelled, or is the loop's own closing of a dropped async generator."""
    return bool(task.cancelling()) or type(task.get_coro()).__name__ == "async_generator_athrow"


async def check_tasks(when: str, allowed: Container["asyncio.Task[Any]"] = ()) -> None:
    """Raise if a task is left, other than those `allowed`."""
    deadline = time.monotonic() + WIND_DOWN
    turns = 3  # that a task gets to notice that it has been told to end
    while left := [task for task in other_tasks() if task not in allowed]:
        if all(map(_is_ending, left)) and (seconds := deadline - time.monotonic()) > 0:
            await asyncio.wait(left, timeout=seconds)
        elif (turns := turns - 1) < 0:
            break
        await asyncio.sleep(0)
    else:
        return
    name = max(getattr(task.get_coro(), "__qualname__", "") for task in left)
    raise Law.NOTHING_LEFT_BEHIND.broken(f"the task {name} is still running {when}")
