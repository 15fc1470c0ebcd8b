"""The kit's own event loop: any task on it is the work's, and no fault in the work can hang it."""

import asyncio
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Container, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from types import FrameType
from typing import Any, Self, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from covo_fsm.errors import RunCancelled
from covo_fsm.hooks.contexts import current_run
from covo_fsm.testing.laws import PACKAGE, Law, Violation, is_theirs, unexpected
from covo_fsm.testing.watchdog import Interrupted, Watchdog

T = TypeVar("T")

TIMEOUT = 3.0
MOMENT = 0.001
WIND_DOWN = 0.25  # seconds that a cancelled task gets to end
RUNTIME = f"{PACKAGE}runtime"
LONG_SLEEP, MOST_SLEEP = 0.05, 50  # seconds: of one sleep that counts, and of all in a run

# True in an `init`, and so in all tasks that descend from one.
OPENING: ContextVar[bool] = ContextVar("covo_fsm_kit_opening", default=False)

_undying: list["asyncio.Task[Any]"] = []  # collecting one would run its code once more

if sys.platform == "win32":
    _Base = asyncio.ProactorEventLoop
else:
    _Base = asyncio.SelectorEventLoop


class Loop(_Base):
    """Skips a run's own sleeps of `skip_from` seconds or more. Timeouts keep real time.

    Attributes:
        timers: Those that the user's code has set, each with the name of that code.
    """

    def __init__(self) -> None:
        super().__init__()
        self.skip_from = TIMEOUT
        self.has_skipped = False
        self.background: WeakSet[asyncio.Task[Any]] = WeakSet()
        self.unhandled: list[BaseException] = []
        self.timers: list[tuple[asyncio.TimerHandle, str]] = []
        self.watchdog = Watchdog()
        self._slept: defaultdict[str, float] = defaultdict(float)  # by run
        self._sleeps: WeakKeyDictionary[asyncio.Future[None], float] = WeakKeyDictionary()
        self._waits_for: WeakKeyDictionary[Any, FrameType] = WeakKeyDictionary()  # by task
        self._each_turn: list[Callable[[], None]] = []

    def create_task(self, coro: Any, **options: Any) -> "asyncio.Task[Any]":
        task: asyncio.Task[Any] = super().create_task(coro, **options)
        if OPENING.get():
            self.background.add(task)
        return task

    def call_later(self, delay: float, callback: Any, *args: Any, **named: Any) -> Any:  # type: ignore[override]
        caller = sys._getframe(1)
        if caller.f_code is asyncio.sleep.__code__:
            delay = self._shortened(delay, sys._getframe(2))
            self._sleeps[args[0]] = self.time() + delay
        elif caller.f_code is asyncio.wait_for.__code__:
            self._waits_for[asyncio.current_task()] = caller
        timer = super().call_later(delay, callback, *args, **named)
        # A timer that only calls a library, such as to release a semaphore, does no harm.
        code = getattr(getattr(callback, "func", callback), "__code__", None)
        if code and is_theirs(caller.f_code) and (is_theirs(code) or PACKAGE in code.co_filename):
            self.timers.append((timer, caller.f_code.co_qualname))
        return timer

    def _shortened(self, delay: float, sleeper: FrameType) -> float:
        if sleeper.f_code.co_filename.startswith(RUNTIME):
            return 0  # the wait before a retry, which the kit's own model has no need of
        run = current_run() if delay >= self.skip_from else None
        if not run or not _code(asyncio.current_task()).startswith(PACKAGE):
            return delay
        self._slept[run.run_id] += min(delay, 1) if delay >= LONG_SLEEP else 0
        if self._slept[run.run_id] >= MOST_SLEEP:  # as a rate limit does
            run.stop(RunCancelled("the kit does not wait for the wall clock"))
        self.has_skipped = True
        return 0

    def end_next_sleep(self) -> None:
        """Wake the task whose sleep ends first."""
        if sleeps := [sleep for sleep in self._sleeps if not sleep.done()]:
            min(sleeps, key=self._sleeps.__getitem__).set_result(None)

    def has_swallowed_cancellation(self) -> bool:
        """Whether this task runs on though it was cancelled, and the user's code is to blame."""
        task = asyncio.current_task()
        if task is None or not task.cancelling():
            return False
        # In Python 3.11, `wait_for` swallows one that comes just as its work ends.
        work = self._waits_for[task].f_locals.get("fut") if task in self._waits_for else None
        return not asyncio.isfuture(work) or work.cancelled()

    @contextmanager
    def at_each_turn(self, callback: Callable[[], None]) -> Iterator[None]:
        """Call a function each time that all tasks are waiting."""
        self._each_turn.append(callback)
        try:
            yield
        finally:
            self._each_turn.remove(callback)

    def _run_once(self) -> None:
        for callback in self._each_turn:
            callback()
        super()._run_once()  # type: ignore[misc]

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
    """Like `asyncio.Runner`, but it also works where a loop is running, from a thread.

    If it is `watched`, its loop's watchdog looks out for code that blocks.
    """

    def __init__(self, watched: bool = False) -> None:
        self.loop = Loop()
        self._watching = self.loop.watchdog.watching if watched else nullcontext
        self._thread = ThreadPoolExecutor(1, "covo-fsm-kit")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._thread, suppress(Violation):  # what blocks now has been reported
            self.run(self._wind_down())
        self.loop.close()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine to its end."""
        if asyncio._get_running_loop() is not None:
            return self._thread.submit(self.run, work).result()
        with self._watching():
            return self.loop.run_until_complete(work)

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


async def within(
    seconds: float, work: Coroutine[Any, Any, T], what: str, hurrying: bool = False
) -> T:
    """The work's result. If it raises or takes too long, that is a `Violation`.

    With `hurrying`, no sleep of any task keeps it waiting.
    """

    async def guarded() -> T:
        try:
            return await work
        except Violation:
            raise
        except (Exception, asyncio.CancelledError, Interrupted) as error:
            raise unexpected(error) from error

    task = asyncio.create_task(guarded())
    loop = running_loop()
    deadline = loop.time() + seconds
    while not (await asyncio.wait([task], timeout=MOMENT if hurrying else seconds))[0]:
        if loop.time() > deadline or not hurrying:
            raise stuck(what, seconds)
        loop.end_next_sleep()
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
