"""Calling an application's functions, which may be sync or async."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar, cast

from covo_fsm._support.threads import ThreadCall, on_new_thread

T = TypeVar("T")
# A setting that may change while a program runs, such as a key that expires.
Source: TypeAlias = T | Callable[[], T] | Callable[[], Awaitable[T]]


async def awaited(value: Any) -> Any:
    """The result of a call of a function that may be sync or async."""
    return await value if inspect.isawaitable(value) else value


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
    return cast(T, await awaited(value))  # as from a lambda
