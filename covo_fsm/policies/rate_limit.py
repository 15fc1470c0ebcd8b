"""A limit on how often the model is asked."""

import asyncio
import threading
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Hashable
from time import monotonic
from typing import Any, Literal

from covo_fsm import BaseLifecycleHook, Deny, ModelContext, UsageError
from covo_fsm._support.callbacks import awaited


class RateLimitHook(BaseLifecycleHook[Any]):
    """Allows `max_calls` model requests, retries included, in any `seconds`, for each key.

    The count lives in this object: it spans runs and agents, and not processes.

    Args:
        key: A function of the context, such as for the user. By default all share one count.
        on_limit: Whether a request over the limit waits, or is denied.
    """

    def __init__(
        self,
        max_calls: int,
        seconds: float = 60.0,
        *,
        key: Callable[[ModelContext[Any]], Hashable | Awaitable[Hashable]] = lambda _: None,
        on_limit: Literal["wait", "deny"] = "wait",
    ) -> None:
        if not (isinstance(max_calls, int) and max_calls >= 1 and seconds > 0):
            raise UsageError("max_calls must be an integer of at least 1, and seconds above 0")
        if not callable(key):
            raise UsageError("key is a function of the context")
        if on_limit not in ("wait", "deny"):
            raise UsageError(f'on_limit is "wait" or "deny", not {on_limit!r}')
        self._max_calls = max_calls
        self._seconds = seconds
        self._key = key
        self._on_limit = on_limit
        self._lock = threading.Lock()
        self._calls: OrderedDict[Hashable, deque[float]] = OrderedDict()  # least recent key first

    async def before_model_call(self, context: ModelContext[Any]) -> None:
        key = await awaited(self._key(context))
        while wait := self._take(key):
            if self._on_limit == "deny":
                raise Deny(
                    f"over the rate limit of {self._max_calls} model calls in {self._seconds:g} s; "
                    f"try again in {wait:.1f} s"
                )
            await asyncio.sleep(wait)

    def _take(self, key: Hashable) -> float:
        """Count a call and return 0, or return the seconds until there is room for one."""
        with self._lock:
            now = monotonic()
            horizon = now - self._seconds
            while self._calls and next(iter(self._calls.values()))[-1] <= horizon:
                self._calls.popitem(last=False)
            calls = self._calls.setdefault(key, deque(maxlen=self._max_calls))
            if len(calls) == self._max_calls and calls[0] > horizon:
                return calls[0] - horizon
            calls.append(now)
            self._calls.move_to_end(key)
            return 0
