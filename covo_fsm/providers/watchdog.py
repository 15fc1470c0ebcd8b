"""The limit on how long a request goes without content."""

import asyncio
from typing import Self

from covo_fsm.errors import ProviderError

LONGEST_REPLY = 3600.0  # seconds, for a server that sends a little for ever


class Watchdog:
    """Raises `TimeoutError` in its block, once that has waited `seconds` for content.

    Unlike `asyncio.timeout`, it can be paused around a `yield`, and costs no new timer a chunk.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._waiter = asyncio.current_task()
        self._content_at = self._heard_at = self._loop.time()
        self._longest = max(LONGEST_REPLY, seconds)
        self._ends_at = self._content_at + self._longest
        self._cancelling = self._waiter.cancelling() if self._waiter else 0
        self._has_cancelled = False

    def __enter__(self) -> Self:
        self._timer = self._loop.call_later(self._seconds, self._check)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._timer.cancel()
        if self._waiter and self._has_cancelled:
            only_by_us = self._waiter.uncancel() <= self._cancelling
            if only_by_us and kind is asyncio.CancelledError:
                raise self._timeout()

    def pause(self) -> None:
        """Stop counting: the time until `resume` is the consumer's."""
        self._waiter = None

    def resume(self, had_content: bool, mid_event: bool) -> None:
        """Go on counting, after a chunk. Part of an event counts until it proves a keep-alive."""
        now = self._loop.time()
        if had_content:
            self._content_at = self._heard_at = now
        else:
            self._heard_at = now if mid_event else self._content_at
            if now - self._heard_at > self._seconds:
                raise self._timeout()
        if now > self._ends_at:
            raise ProviderError(f"the reply is over the limit of {self._longest:g} s")
        self._waiter = asyncio.current_task(self._loop)

    def _check(self) -> None:
        left = self._heard_at + self._seconds - self._loop.time()
        if self._waiter is None or left > 0:
            self._timer = self._loop.call_later(left if left > 0 else self._seconds, self._check)
        else:
            self._has_cancelled = self._waiter.cancel()

    def _timeout(self) -> TimeoutError:
        return TimeoutError(f"no content came for {self._seconds:g} s")
