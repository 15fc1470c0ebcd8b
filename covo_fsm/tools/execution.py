"""The way from a call to a value: validation, guards, middleware, the function."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from time import time
from typing import Any, NamedTuple

from covo_fsm._support import django
from covo_fsm._support.callbacks import awaited
from covo_fsm._support.json import dumps, is_large, json_copy
from covo_fsm._support.threads import (
    WAITING_THREAD,
    Job,
    cancellation_kept,
    off_loop_if,
    on_new_thread,
)
from covo_fsm.errors import (
    ApprovalRequired,
    Deferred,
    InvalidArguments,
    ToolPaused,
    ToolTimeout,
    UsageError,
)
from covo_fsm.hooks.chain import Hook, Pair, pay_back_or_raise, run_guards, status_of_call
from covo_fsm.hooks.contexts import ToolContext
from covo_fsm.hooks.extensions import Middleware
from covo_fsm.hooks.host import CALLER, Caller
from covo_fsm.machine.lifecycle import is_async
from covo_fsm.tools.argument_forms import Arguments, normal_form
from covo_fsm.tools.definition import Tool
from covo_fsm.tools.inner_defaults import as_sparse_as, in_full
from covo_fsm.tools.results import Reading, fetch
from covo_fsm.tools.threads import ToolThread, thread_slot


class Surroundings(NamedTuple):
    """What an agent puts around each of its tools."""

    hooks: tuple[Pair, ...]
    middleware: tuple[Middleware, ...]
    timeout: float | None
    on_calling_thread: bool | None


class FunctionCall:
    """What came of one call of a tool's own function."""

    has_returned = False
    is_complete = False  # all that is lazy in its `value` has been read too
    value: Any = None
    error: Exception | None = None

    def __init__(self) -> None:
        self.began = time()


class Execution:
    """One call of one tool. Making one validates the call, and raises `InvalidArguments`."""

    __slots__ = (
        "_around",
        "_context",
        "_data",
        "_failure",
        "_for_guards",
        "_timeout",
        "_values",
        "attempts",
        "before_function",
        "guards",
        "shown",
        "tool",
    )

    def __init__(self, tool: Tool, context: ToolContext[Any], around: Surroundings) -> None:
        if malformed := context._call.malformed:
            raise InvalidArguments(f"Invalid arguments for {tool.name}: {malformed}")
        self.tool = tool
        self.attempts: list[FunctionCall] = []
        # Gets the arguments that middleware has left, as data and as values, and may refuse them.
        self.before_function: Callable[[Arguments, Arguments], Awaitable[None]] | None = None
        self._context = context
        self._around = around
        self._failure: BaseException | None = None
        self._timeout: asyncio.Timeout | None = None
        given, open_calls = context.arguments, context._host.session.history.open_calls
        if context._record.arguments is not None and context.call_id in open_calls:
            is_edited = getattr(context._record.decision, "arguments", None) is not None
            given = as_sparse_as(open_calls[context.call_id].arguments, tool, given, is_edited)
        self._data, self._values = tool.parse(given)
        self.guards: tuple[Pair, ...] = ()
        if around.hooks or tool.is_guarded:
            own = Pair(tool.name, tool.options.before, tool.options.after)
            self.guards = (own, *around.hooks, Pair(tool.name, (self._last_guard,), ()))
        # Guards and people must see what the function will get, also where it has a default.
        self.shown: dict[str, Any] = tool.defaults | self._data if tool.defaults else self._data
        self._for_guards = self.shown
        if self.guards or context.stage is not None:  # an edge may have some
            self._for_guards = normal_form(tool, self.shown, self._values)
        is_private = not (self.guards or around.middleware or tool.defaults)
        first_seen = self._for_guards if self.guards else self.shown
        context.arguments = first_seen if is_private else json_copy(first_seen)
        context._attempts = self.attempts
        context._idempotent = tool.options.idempotent
        context._timeout = tool.options.timeout or around.timeout

    @property
    def started(self) -> bool:
        """Whether the function has been called."""
        return bool(self.attempts)

    @property
    def values(self) -> Arguments:
        """The arguments as the function's own types, less those that are left to their defaults."""
        return self._values

    def guard_with(self, first: Pair, last: Pair) -> None:
        """Add a guard before all others, and one just before the question of approval."""
        *others, final = self.guards or (Pair(self.tool.name, (self._last_guard,), ()),)
        self.guards = (first, *others, last, final)
        self._context.arguments = json_copy(self._for_guards)

    @property
    def arguments(self) -> dict[str, Any]:
        """A copy of the validated arguments."""
        copy: dict[str, Any] = json_copy(self._data)
        return copy

    async def in_full(self) -> dict[str, Any]:
        """What a person is shown."""
        complete = partial(in_full, self.tool, self.shown, self._values)
        return await off_loop_if(is_large(self._data), complete)

    async def needs_approval(self) -> bool:
        """What the tool's own option says of this call."""
        context = self._context
        option = False if context.approved else self.tool.options.needs_approval
        needed = await awaited(option(context)) if callable(option) else option
        if needed is None:  # a forgotten `return` must not wave the call through
            raise UsageError(f"needs_approval of {context.name} must return True or False")
        return bool(needed)

    async def _last_guard(self, context: ToolContext[Any]) -> None:
        # Approval comes last, so that no one is asked about a call that would be denied anyway.
        if await self.needs_approval():
            raise ApprovalRequired(f"{context.name} needs approval")
        if context.arguments != self._for_guards:
            raise UsageError(f"a guard changed the arguments of {context.name}; middleware may")
        if self._for_guards != self.shown:  # middleware's are parsed again, validators and all
            context.arguments = json_copy(self.shown)

    async def invoke(self, before_start: Callable[[], Awaitable[None]] | None = None) -> Any:
        """Make the call outside any run, hooks and all, and return the tool's value."""
        context = self._context
        owed: list[Hook] = []
        with cancellation_kept():
            try:
                await run_guards(self.guards, context, owed)
                if before_start:
                    await before_start()
                await self.run()
                context._ended("completed", None)
            except BaseException as error:
                context._ended(status_of_call(error), error)
                raise
            finally:
                await pay_back_or_raise(owed, context)
        return context.result

    async def run(self) -> None:
        """Run the middleware and the function. The value is then the context's `result`."""
        context = self._context
        tool = self.tool
        known_as = tool.name if tool.agent is None else tool.agent.known_as or tool.name
        token = CALLER.set(Caller(context._host, context.call_id, tool.parallel, known_as))
        try:
            self._context._result = await self._through(0)
        finally:
            CALLER.reset(token)

    def _through(self, layer: int) -> Awaitable[Any]:
        if layer == len(self._around.middleware):
            return self._call_once()
        return self._through_middleware(layer)

    async def _through_middleware(self, layer: int) -> Any:
        middleware = self._around.middleware[layer]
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

        def call_next(context: ToolContext[Any] = self._context) -> Any:
            if context is not self._context:
                raise UsageError("pass call_next the context that the middleware was given")
            if threading.get_ident() == loop_thread:
                return inward()
            inside = asyncio.run_coroutine_threadsafe(inward(), loop)
            try:
                return inside.result()
            except Exception:  # to a thread, a cancellation would pass for the tool's failure
                if inside.cancelled():
                    raise asyncio.CancelledError from None
                raise

        call = partial(middleware, self._context, call_next)
        try:
            if is_async(middleware):
                return await awaited(await call())
            # Sync middleware needs a `call_next` that blocks, and so a thread of its own.
            async with thread_slot():
                value = await self._on_thread(call, on_new_thread)
            return await awaited(value)
        finally:
            over = True
            if left := [task for task in others - {own_task} if task and task.cancel()]:
                await asyncio.wait(left)

    async def _call_once(self) -> Any:
        """A call runs at most once whatever middleware does, unless its tool is idempotent."""
        tool, host = self.tool, self._context._host
        if self.started and (
            not tool.options.idempotent or isinstance(self._failure, ToolPaused | Deferred)
        ):
            raise self._failure or UsageError(f"{tool.name} has run, and is not idempotent")
        values = self._values
        if self._around.middleware:
            data, values = await off_loop_if(is_large(self._data), self._parsed_again)
            if self.before_function:
                await self.before_function(data, values)
            await host.save_state()
        if host.is_stopping:  # and middleware has swallowed the cancellation
            raise asyncio.CancelledError
        try:
            if tool.is_async and (tool.parallel or host.caller is None):
                return await self._timed(values)
            # A batch keeps its own calls apart, but not those of sub-agents that run side by side.
            alone = host.alone if host.caller and not tool.parallel else nullcontext()
            async with alone, nullcontext() if tool.is_async else thread_slot():
                return await self._timed(values)  # these waits are no part of the tool's time
        except Exception as error:
            self._failure = error
            raise

    def _parsed_again(self) -> tuple[Arguments, Arguments]:
        given = self._context.arguments
        if not self.started and given == self.shown and dumps(given) == dumps(self.shown):
            return self.shown, self._values  # as the guards saw them, down to a default's new id
        if isinstance(given, dict):  # a default that middleware has left alone stays the function's
            left = self.shown.keys() - self._data.keys()
            given = {k: v for k, v in given.items() if k not in left or v != self.shown[k]}
        return self.tool.parse_whole(given)

    async def _timed(self, values: dict[str, Any]) -> Any:
        self.attempts.append(FunctionCall())
        caller = self._context._host.caller
        while caller:
            caller.host.with_effects.add(caller.call_id)
            caller = caller.host.caller
        call = self.tool.bind(values, self._context)
        if (seconds := self._context.timeout) is None:
            return await self._call(call)
        self._timeout = asyncio.timeout(seconds)
        try:
            async with self._timeout:
                return await self._call(call)
        except TimeoutError:
            if not self._timeout.expired():
                raise
        raise ToolTimeout(f"{self.tool.name} timed out after {seconds:g} s: outcome unknown.")

    async def _call(self, call: Callable[[], Any]) -> Any:
        attempt = self.attempts[-1]
        try:
            if self.tool.is_async:
                value = await call()
                attempt.has_returned = True
                value = fetch(value, on_loop=True)
            else:
                value = await self._call_on_thread(call, attempt)
            attempt.value = value if type(value) is str else await awaited(value)
        except Exception as error:
            attempt.error = error
            raise
        attempt.is_complete = True
        return attempt.value

    async def _call_on_thread(self, call: Callable[[], Any], attempt: FunctionCall) -> Any:
        def call_and_fetch() -> Any:
            value = call()
            attempt.has_returned = True
            return fetch(value, on_loop=False, until=reading)

        def is_nearly_done() -> bool:
            return attempt.has_returned and not reading.has_met_lazy

        chosen = self._around.on_calling_thread
        on_caller = django.is_in_use() if chosen is None else chosen
        start = WAITING_THREAD.get() if on_caller else on_new_thread
        reading = Reading()
        try:
            return await self._on_thread(call_and_fetch, start, is_nearly_done)
        finally:
            reading.is_given_up = True

    def _on_thread(
        self,
        call: Callable[[], Any],
        start: Callable[[Job], None],
        is_nearly_done: Callable[[], bool] = bool,
    ) -> Awaitable[Any]:
        thread = ToolThread(call, start, self._context._host.agent_id)
        return thread.result_at_shutdown(lambda error: self._is_shutdown(error) or is_nearly_done())

    def _is_shutdown(self, cancellation: BaseException) -> bool:
        host = self._context._host
        timed_out = self._timeout is not None and self._timeout.expired()
        # If no timeout, middleware or stop has sent it, then the event loop is shutting down.
        if not (timed_out or self._around.middleware or host.is_stopping):
            host.cancelled_from_outside(cancellation)
        return host.is_shutting_down
