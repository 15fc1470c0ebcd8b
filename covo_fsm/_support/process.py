"""What happens to the package's threads and connections when the process forks or exits."""

import atexit
import os
from collections.abc import Callable
from enum import IntEnum, auto
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from covo_fsm._support.log import log

T = TypeVar("T")

Callback = Callable[[], None]


class PerProcess(Generic[T]):
    """Holds a `value` that a forked child does not share: locks, threads, sockets, queues.

    `make` is called now, and again in each child as it is forked. So it must be cheap, and leave
    starting threads and connecting for the value's first use. Read `value` anew at each use.

    The child never collects the value that it inherited, since that could close what its parent
    is still using.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self.value = make()
        _holders.add(self)


class ExitStage(IntEnum):
    """The order of work at exit. Each stage may still use what the later ones close."""

    TOOLS = auto()  # wait for the tools that are running
    RUNS = auto()  # end the runs, and the event loop that they are on
    CONNECTIONS = auto()  # close sockets, and end child processes
    TRACES = auto()  # write out what all of that emitted


def at_exit(stage: ExitStage) -> Callable[[Callback], Callback]:
    """Decorate a module's function to have it called as the interpreter exits.

    A forked child calls it too, so it should act on a `PerProcess` value. If it raises, that is
    logged and the rest are called. Ctrl-C skips the rest.
    """

    def register(callback: Callback) -> Callback:
        _exit_callbacks[stage].append(callback)
        # The last to register is called first, so before the program's handlers so far.
        atexit.unregister(_exit)
        atexit.register(_exit)
        return callback

    return register


def around_fork(before: Callback, after: Callback) -> None:
    """For what a child must not inherit at all. `after` is called in the parent and the child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)


_holders: WeakSet[PerProcess[Any]] = WeakSet()
_inherited: list[object] = []
_exit_callbacks: dict[ExitStage, list[Callback]] = {stage: [] for stage in ExitStage}


def _begin_child() -> None:
    for holder in list(_holders):
        _inherited.append(holder.value)
        holder.value = holder._make()


def _exit() -> None:
    for callbacks in _exit_callbacks.values():
        for callback in callbacks:
            try:
                callback()
            except Exception:
                log.exception("could not clean up at exit")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_begin_child)
