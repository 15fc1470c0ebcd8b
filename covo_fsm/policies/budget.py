"""A limit on what one run may spend."""

import asyncio
import threading
from contextlib import suppress
from typing import Any

from covo_fsm import (
    AgentContext,
    BaseLifecycleHook,
    BatchContext,
    ModelContext,
    RunContext,
    RunDenied,
    Spend,
    Usage,
    UsageError,
)


class BudgetExceeded(RunDenied):
    """A run has spent its budget."""


class UnknownPrice(BudgetExceeded, UsageError):
    """A run has a budget in dollars, and a model whose price is not known."""


class BudgetHook(BaseLifecycleHook[Any]):
    """Ends a run as `denied` once it and its sub-agents have spent their budget.

    Args:
        max_tokens: Checked before each model request, so the last reply may go over.
        max_cost: In dollars, and checked in the same way. A model whose price is unknown is never
            asked. It needs the `prices` extra, unless each provider has a `price`.
        max_tool_calls: A batch of calls that does not fit is refused whole.
        max_seconds: This interrupts what the run is waiting for.
    """

    def __init__(
        self,
        *,
        max_tokens: int | None = None,
        max_cost: float | None = None,
        max_tool_calls: int | None = None,
        max_seconds: float | None = None,
    ) -> None:
        self._limits = max_tokens, max_cost, max_tool_calls, max_seconds
        given = [limit for limit in self._limits if limit is not None]
        if not given or not all(limit >= 0 for limit in given):
            raise UsageError(
                "give max_tokens, max_cost, max_tool_calls or max_seconds, none of them negative"
            )
        if max_cost is not None:
            with suppress(ImportError):  # now, since it takes too long for an event loop
                import genai_prices.data  # noqa: F401
        self._accounts: dict[str, _Account] = {}  # by run

    def before_any_run(self, context: AgentContext[Any]) -> None:
        account = self._accounts[context.run_id] = _Account(context, *self._limits)
        context.pass_down(hook=account)

    def after_any_run(self, context: AgentContext[Any]) -> None:
        self._accounts.pop(context.run_id).close()

    def before_model_call(self, context: ModelContext[Any]) -> None:
        self._accounts[context.run_id].before_model_call(context)

    def after_model_call(self, context: ModelContext[Any]) -> None:
        self._accounts[context.run_id].after_model_call(context)

    def before_tool_batch(self, context: BatchContext[Any]) -> None:
        self._accounts[context.run_id].before_tool_batch(context)


class _Account:
    """What one run has spent. It is a hook of that run's sub-agents too, on any thread."""

    def __init__(
        self,
        run: RunContext[Any],
        max_tokens: int | None,
        max_cost: float | None,
        max_tool_calls: int | None,
        max_seconds: float | None,
    ) -> None:
        self._run = run
        self._max_tokens = max_tokens
        self._max_tool_calls = max_tool_calls
        self._max_seconds = max_seconds
        self._max_cost = max_cost
        self._tokens = self._tool_calls = 0
        self._dollars = 0.0
        self._counted: dict[int, Spend] = {}  # by id: a sub-agent's reach its caller a second time
        self._lock = threading.Lock()
        self._loop = asyncio.get_running_loop()
        self._timer = None
        if max_seconds is not None:
            self._timer = self._loop.call_later(max_seconds, self._out_of_time)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def before_model_call(self, context: ModelContext[Any]) -> None:
        self._count(context)
        if self._max_tokens is not None and self._tokens >= self._max_tokens:
            raise self._exceeded(f"{self._max_tokens} tokens")
        if self._max_cost is not None:
            self._price_of(Spend.of(context.model, Usage(1, 1)))
            if self._dollars >= self._max_cost:
                raise self._exceeded(f"${self._max_cost:g}")
        self._check_time()

    def after_model_call(self, context: ModelContext[Any]) -> None:
        self._count(context)

    def _count(self, context: RunContext[Any]) -> None:
        with self._lock:
            for each in [each for each in context.spent if id(each) not in self._counted]:
                self._counted[id(each)] = each
                self._tokens += (each.estimate or each.usage).total_tokens
                self._dollars += 0 if self._max_cost is None else self._price_of(each)

    def _price_of(self, request: Spend) -> float:
        if (cost := request.cost) is not None:
            return cost
        problem = (
            f"the price of {request.model!r} is unknown: "
            "give its provider a price(usage), and add_usage a model"
            if request.usage.total_tokens
            else f"{request.model!r} has not said how many tokens it used"
        )
        error = UnknownPrice(f"the run has a budget in dollars, and {problem}")
        self._run.stop(error)
        raise error

    def before_tool_batch(self, context: BatchContext[Any]) -> None:
        self._check_time()
        with self._lock:
            self._tool_calls += len(context.calls)
            is_over = self._max_tool_calls is not None and self._tool_calls > self._max_tool_calls
        if is_over:
            raise self._exceeded(f"{self._max_tool_calls} tool calls")

    def _check_time(self) -> None:
        # A run that never waits gives the timer no chance to fire.
        if self._timer and self._timer.when() <= self._loop.time():
            self._out_of_time()

    def _out_of_time(self) -> None:
        self._exceeded(f"{self._max_seconds:g} seconds")

    def _exceeded(self, budget: str) -> BudgetExceeded:
        """Stop the run. A refusal alone would end only a batch, or only a sub-agent."""
        error = BudgetExceeded(f"the run has spent its budget of {budget}")
        self._run.stop(error)
        return error
