"""Hearing of what no event tells: logged errors, `time.sleep`, and stops."""

import asyncio
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from covo_fsm._support.log import log
from covo_fsm.hooks.contexts import RunContext
from covo_fsm.testing.laws import is_theirs
from covo_fsm.testing.runner import running_loop
from covo_fsm.testing.watchdog import blocks


@contextmanager
def listening(found: Callable[[BaseException], None], is_strict: bool) -> Iterator[None]:
    """Hear of blocking, and of the errors that the engine can only log, at any log level."""
    loop, sleep = running_loop(), time.sleep

    def logged(*_: object, exc_info: Any = None, **__: object) -> None:
        if error := sys.exception() if exc_info is True else exc_info:
            found(error)

    def sleeping(seconds: float) -> None:
        code = sys._getframe(1).f_code
        if seconds and is_theirs(code) and asyncio._get_running_loop() is loop:
            found(blocks(code.co_qualname, " with time.sleep"))
        else:
            sleep(seconds)

    with (
        patch.object(log, "error", logged),
        patch.object(log, "warning", logged),
        patch.object(time, "sleep", sleeping),
        patch.object(loop.watchdog, "is_strict", is_strict),
    ):
        yield


@contextmanager
def noting_stops(errors: list[BaseException]) -> Iterator[None]:
    """Note the errors with which runs are stopped on purpose."""
    stop = RunContext.stop

    def noting(context: RunContext[Any], error: Exception) -> None:
        errors.append(error)
        stop(context, error)

    with patch.object(RunContext, "stop", noting):
        yield
