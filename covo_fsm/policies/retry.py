"""Running a failed tool again, where that is safe."""

import asyncio
from copy import deepcopy
from typing import Any

from covo_fsm import (
    ApprovalRequired,
    CallNext,
    Deferred,
    Deny,
    ToolContext,
    ToolError,
    ToolPaused,
    ToolTimeout,
    UsageError,
)

# Answers, refusals and mistakes, which another attempt would only repeat.
FINAL = (ToolPaused, Deferred, ToolError, Deny, ApprovalRequired, UsageError)


class RetryMiddleware:
    """Tries a call again after an exception or a timeout, if its tool is `idempotent`.

    Args:
        retries: The most attempts after the first.
        wait: Seconds before the first retry. It doubles each time.
        on: The exceptions to retry. A `ToolError` is an answer, and is never retried.
    """

    def __init__(
        self,
        retries: int = 2,
        *,
        wait: float = 0.5,
        on: type[Exception] | tuple[type[Exception], ...] = Exception,
    ) -> None:
        if retries < 0 or wait < 0:
            raise UsageError("retries and wait must not be negative")
        kinds = on if isinstance(on, tuple) else (on,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
            raise UsageError(f"on is a subclass of Exception, or a tuple of them, not {on!r:.60}")
        self._retries = retries
        self._wait = wait
        self._on = on

    async def __call__(self, context: ToolContext[Any], call_next: CallNext) -> Any:
        for attempt in range(self._retries if context.idempotent else 0):
            arguments = deepcopy(context.arguments)
            try:
                return await call_next(context)
            except self._on as error:
                if isinstance(error, FINAL) and not isinstance(error, ToolTimeout):
                    raise
            context.arguments = arguments  # or inner middleware would change them twice
            await asyncio.sleep(self._wait * 2**attempt)
        return await call_next(context)
