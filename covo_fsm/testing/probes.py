"""What the kit puts around a component: hooks and middleware that watch, and bring faults."""

import asyncio
from collections.abc import Callable, Mapping
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

from covo_fsm.hooks.contexts import RunContext, ToolContext
from covo_fsm.machine import TABLE
from covo_fsm.testing.faults import PLAYING, Playing
from covo_fsm.testing.laws import Law
from covo_fsm.testing.model import KIT_TOOLS
from covo_fsm.testing.seen import HookCall

TOOL_PHASES = {"before_tool", "after_tool"}
LIFECYCLE_PHASES = {name for row in TABLE for name in row.guards + row.callbacks} - TOOL_PHASES
SUBJECTS = {
    "before_agent_run": "prompt",
    "before_model_call": "request",
    "before_message_persist": "message",
    "after_model_call": "response",
}


class Probes:
    """Parts that go before all of the user's (`outer`), and after them (`inner`)."""

    def __init__(self, run_tools: bool, holds_updates: bool, wraps_tools: bool) -> None:
        self.run_tools = run_tools
        self._holds_updates = holds_updates
        self._wraps_tools = wraps_tools
        self._started: set[str] = set()  # idempotency keys
        self._interrupted: set[str] = set()  # the same

    def around(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """An agent's hooks, middleware and extensions, with the probes on both sides."""
        outer, inner = self._extension("outer"), self._extension("inner")
        inner.lifecycle_hook = lambda: self._lifecycle_hook("inner")
        inner.middleware = lambda: [self._inner_middleware] * self._wraps_tools
        first = [self._outer_middleware] * self._wraps_tools
        return {
            "hooks": [self._lifecycle_hook("outer"), *options.get("hooks", ())],
            "middleware": [*first, *options.get("middleware", ())],
            "extensions": [outer, *options.get("extensions", ()), inner],
        }

    # Hooks

    def _extension(self, probe: str) -> SimpleNamespace:
        return SimpleNamespace(
            name=f"covo-fsm-kit-{probe}",
            before_hooks=lambda: [self._hook(probe, "before_tool")],
            after_hooks=lambda: [self._hook(probe, "after_tool")],
        )

    def _lifecycle_hook(self, probe: str) -> object:
        hooks = {phase: self._hook(probe, phase) for phase in LIFECYCLE_PHASES}
        return SimpleNamespace(holds_updates=self._holds_updates, **hooks)

    def _hook(self, probe: str, phase: str) -> Callable[[RunContext[Any]], Any]:
        """The outer probe is a plain function, and the inner one waits."""

        def plain(context: RunContext[Any]) -> None:
            if playing := PLAYING.get(context.session_id):  # else a component has called
                _enter(playing, probe, phase, context).has_returned = True

        async def waiting(context: RunContext[Any]) -> None:
            if playing := PLAYING.get(context.session_id):
                call = _enter(playing, probe, phase, context)
                await playing.linger()
                call.has_returned = True

        return plain if probe == "outer" else waiting

    # Middleware

    async def _outer_middleware(self, context: ToolContext[Any], call_next: Any) -> Any:
        if (playing := PLAYING.get(context.session_id)) is None:
            return await call_next(context)
        seen = playing.seen
        seen.arrivals.append((context.call_id, context.name, deepcopy(context.arguments)))
        try:
            result = await call_next(context)
        finally:
            seen.returned.pop(context.call_id, None)  # the tool's own, which middleware may change
        seen.returned[context.call_id] = result.copy() if type(result) is list else result
        task = asyncio.current_task()
        if task and task.cancelling() and context.idempotency_key in self._interrupted:
            seen.found.append(Law.NOTHING_LEFT_BEHIND.broken("middleware swallowed CancelledError"))
        return result

    async def _inner_middleware(self, context: ToolContext[Any], call_next: Any) -> Any:
        key, playing = context.idempotency_key, PLAYING.get(context.session_id)
        if playing and key in self._started and not context.idempotent:
            twice = Law.AT_MOST_ONCE.broken(f"a call of {context.name} was started twice")
            playing.seen.found.append(twice)
        self._started.add(key)
        if not self.run_tools and context.name not in KIT_TOOLS:
            return "(not run)"
        try:
            return await call_next(context)
        except asyncio.CancelledError:
            self._interrupted.add(key)
            raise
        except Exception:
            self._started.discard(key)  # asked again, the engine repeats the error, not the call
            raise


def _enter(playing: Playing, probe: str, phase: str, context: RunContext[Any]) -> HookCall:
    seen, task = playing.seen, asyncio.current_task()
    if phase == "before_any_run":
        playing.context = context
    if not phase.startswith("after_") and task is not None and task.cancelling():
        swallowed = f"a hook swallowed CancelledError in {phase}"
        seen.found.append(Law.NOTHING_LEFT_BEHIND.broken(swallowed))
    subject = getattr(context, SUBJECTS[phase]) if phase in SUBJECTS else None
    seen.hook_calls.append(call := HookCall(probe, phase, context, context.status, subject))
    try:
        playing.reach("hook", phase)
    except Exception:
        call.has_raised = True
        raise
    return call
