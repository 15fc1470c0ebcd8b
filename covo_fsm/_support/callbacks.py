"""Settings that may change while a program runs, such as a key that expires."""

import inspect
from collections.abc import Awaitable, Callable
from typing import TypeAlias, TypeVar, cast

from covo_fsm._support.threads import ThreadCall, on_new_thread

T = TypeVar("T")
Source: TypeAlias = T | Callable[[], T] | Callable[[], Awaitable[T]]


async def fresh(source: Source[T]) -> T:
    """`source` itself, or what it returns now, if it is a function.

    A sync function may block, so it runs on a thread. An async one may belong to the
    application's event loop, so await this there, and not on a loop of our own.
    """
    if not callable(source):
        return source
    if inspect.iscoroutinefunction(source):
        return cast(T, await source())
    value = await ThreadCall(source, on_new_thread).result()
    return cast(T, await value if inspect.isawaitable(value) else value)  # as from a lambda
