"""The way from a call to a value: availability, validation, guards, middleware, the function."""

import asyncio
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from covo_fsm._support.json import json_copy
from covo_fsm._support.threads import WAITING_THREAD, ThreadCall, on_new_thread
from covo_fsm.errors import ApprovalRequired, InvalidArguments, ToolPaused, ToolTimeout, UsageError
from covo_fsm.hooks.chain import Hook, Pair, Phases, awaited, pay_back, run_guards, status_of_call
from covo_fsm.hooks.contexts import RunContext, ToolContext
from covo_fsm.hooks.extensions import Middleware
from covo_fsm.machine.lifecycle import is_async
from covo_fsm.model import ToolSpec
from covo_fsm.tools.definition import Tool, from_function
from covo_fsm.tools.results import fetch


class Toolbox:
    """An agent's tools, with the hooks and middleware that all of them pass through."""

    def __init__(self, timeout: float | None, on_waiting_thread: bool) -> None:
        self.tools: dict[str, Tool] = {}
        self.hooks: list[Pair] = []
        self.middleware: list[Middleware] = []
        self.timeout = timeout
        self.on_waiting_thread = on_waiting_thread
        self._specs: tuple[ToolSpec, ...] = ()
        self._all_enabled = True

    def add(self, tools: Iterable[Callable[..., Any]]) -> None:
        """Register tools, making them from plain functions where needed."""
        for given in tools:
            tool = given if isinstance(given, Tool) else from_function(given)
            if tool.name in self.tools:
                raise UsageError(f"there are two tools named {tool.name!r}")
            if tool.needs_self:
                raise UsageError(f"tool {tool.name!r} is a method: take it from an instance")
            self.tools[tool.name] = tool
        self._specs = tuple(tool.spec for tool in self.tools.values())
        self._all_enabled = all(tool.options.enabled is True for tool in self.tools.values())

    async def offered(self, context: RunContext[Any]) -> tuple[ToolSpec, ...]:
        """The tools that are enabled now."""
        if self._all_enabled:
            return self._specs
        tools = self.tools.values()
        return tuple([t.spec for t in tools if await _decide(t.options.enabled, context)])

    async def admit(
        self, context: ToolContext[Any], offered: tuple[ToolSpec, ...] | None = None
    ) -> "Execution":
        """Find a call's tool and validate its arguments. Raises `InvalidArguments`.

        `offered` is what the model was shown, if that is known.
        """
        tool = self.tools.get(context.name)
        shown = None if offered is None or offered is self._specs else {t.name for t in offered}
        if (
            tool is None
            or (shown is not None and tool.name not in shown)
            or not (self._all_enabled or await _decide(tool.options.enabled, context))
        ):
            names = [t.name for t in await self.offered(context) if not shown or t.name in shown]
            raise InvalidArguments(
                f"There is no tool named {context.name[:100]!r}. "
                f"The tools are: {', '.join(names if offered != () else ()) or 'none'}."
            )
        if malformed := context._call.malformed:
            raise InvalidArguments(f"Invalid arguments for {tool.name}: {malformed}")
        return Execution(self, tool, context)

    async def invoke(self, context: ToolContext[Any]) -> Any:
        """Make one call outside a run, and return the tool's value."""
        execution = await self.admit(context)
        owed: list[Hook] = []
        task = asyncio.current_task()
        assert task is not None
        cancellations = task.cancelling()
        try:
            await run_guards(execution.phases.get("before_tool", ()), context, owed)
            await execution.run()
            context._ended("completed", None)
        except BaseException as error:
            context._ended(status_of_call(error), error)
            raise
        finally:
            await pay_back(owed, context)
        if task.cancelling() > cancellations:  # the tool finished in spite of one
            raise asyncio.CancelledError
        return context.result


async def _decide(option: Any, context: RunContext[Any]) -> bool:
    return bool(await awaited(option(context)) if callable(option) else option)


class Execution:
    """One valid call of one tool."""

    __slots__ = (
        "_data",
        "_failure",
        "_shown",
        "_values",
        "box",
        "context",
        "phases",
        "started",
        "tool",
    )

    def __init__(self, box: Toolbox, tool: Tool, context: ToolContext[Any]) -> None:
        self.box = box
        self.tool = tool
        self.context = context
        self.started = False
        self._failure: BaseException | None = None
        self._data, self._values = tool.parse(context.arguments)
        options = tool.options
        context._idempotent = options.idempotent
        self.phases: Phases = {}
        guarded = options.before or options.after or options.needs_approval or box.hooks
        if guarded:
            own = Pair(tool.name, options.before, options.after)
            pairs = (own, *box.hooks, Pair(tool.name, (self._last_guard,), ()))
            self.phases = {"before_tool": pairs, "after_tool": pairs}
        # A guard must see what the function will get, also where the model left it to a default.
        self._shown = tool.defaults | self._data if tool.defaults else self._data
        context.arguments = json_copy(self._shown) if guarded or box.middleware else self._shown

    @property
    def arguments(self) -> dict[str, Any]:
        """A copy of the validated arguments."""
        copy: dict[str, Any] = json_copy(self._data)
        return copy

    async def _last_guard(self, context: ToolContext[Any]) -> None:
        # Approval comes last, so that no one is asked about a call that would be denied anyway.
        option = False if context.approved else self.tool.options.needs_approval
        needed = await awaited(option(context)) if callable(option) else option
        if needed is None:  # a forgotten `return` must not wave the call through
            raise UsageError(f"needs_approval of {context.name} must return True or False")
        if needed:
            raise ApprovalRequired(f"{context.name} needs approval")
        if context.arguments != self._shown:
            raise UsageError(f"a guard changed the arguments of {context.name}; middleware may")

    async def run(self) -> None:
        """Run the middleware and the function. The value is then the context's `result`."""
        self.context._result = await self._through(0)

    async def _through(self, layer: int) -> Any:
        if layer == len(self.box.middleware):
            return await self._call_once()
        middleware = self.box.middleware[layer]
        loop, loop_thread = asyncio.get_running_loop(), threading.get_ident()
        own_task = asyncio.current_task(loop)
        others: set[asyncio.Task[Any] | None] = set()  # tasks that are inside `call_next`
        over = False

        async def inward() -> Any:
            if over:
                raise UsageError(f"call_next was called after the call of {self.tool.name} ended")
            others.add(task := asyncio.current_task(loop))
            try:
                return await self._through(layer + 1)
            finally:
                others.discard(task)

        def call_next(context: ToolContext[Any] = self.context) -> Any:
            if context is not self.context:
                raise UsageError("pass call_next the context that the middleware was given")
            if threading.get_ident() == loop_thread:
                return inward()
            return asyncio.run_coroutine_threadsafe(inward(), loop).result()

        try:
            if is_async(middleware):
                return await awaited(await middleware(self.context, call_next))
            # Sync middleware needs a `call_next` that blocks, and so a thread of its own.
            thread = ThreadCall(partial(middleware, self.context, call_next), on_new_thread)
            return await awaited(await thread.result_if_done())
        finally:
            over = True
            if left := [task for task in others - {own_task} if task and task.cancel()]:
                await asyncio.wait(left)

    async def _call_once(self) -> Any:
        """Law 8 holds against middleware too: a second `call_next` needs an idempotent tool."""
        tool, context = self.tool, self.context
        if self.started and (not tool.options.idempotent or isinstance(self._failure, ToolPaused)):
            raise self._failure or UsageError(f"{tool.name} has run, and is not idempotent")
        if context._host.is_stopping:  # and middleware has swallowed the cancellation
            raise asyncio.CancelledError
        values = self._parsed_again() if self.box.middleware else self._values
        self.started = True
        try:
            seconds = tool.options.timeout or self.box.timeout
            call = tool.bind(values, context)
            return await (self._call(call) if seconds is None else self._timed(call, seconds))
        except Exception as error:
            self._failure = error
            raise

    def _parsed_again(self) -> dict[str, Any]:
        given = self.context.arguments
        if isinstance(given, dict):  # a default that middleware has left alone stays the function's
            left = self._shown.keys() - self._data.keys()
            given = {k: v for k, v in given.items() if k not in left or v != self._shown[k]}
        return self.tool.parse(given)[1]

    async def _timed(self, call: Callable[[], Any], seconds: float) -> Any:
        try:
            async with asyncio.timeout(seconds) as limit:
                return await self._call(call)
        except TimeoutError:
            if not limit.expired():
                raise
        raise ToolTimeout(f"{self.tool.name} timed out after {seconds:g} s: outcome unknown.")

    async def _call(self, call: Callable[[], Any]) -> Any:
        if self.tool.is_async:
            value = fetch(await call(), on_loop=True)
            return value if type(value) is str else await awaited(value)
        start = (self.box.on_waiting_thread and WAITING_THREAD.get()) or on_new_thread
        value = await ThreadCall(lambda: fetch(call(), on_loop=False), start).result_if_done()
        return await awaited(value)
