"""What the kit puts around a component: hooks and middleware that watch, and bring faults."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

from covo_fsm.errors import Deferred
from covo_fsm.hooks.contexts import RunContext, ToolContext
from covo_fsm.machine import TABLE
from covo_fsm.runtime.governor import with_subagents
from covo_fsm.testing.choosing import tools_of_turn
from covo_fsm.testing.faults import PLAYING, Playing
from covo_fsm.testing.laws import Law
from covo_fsm.testing.model import KIT_TOOLS
from covo_fsm.testing.runner import running_loop
from covo_fsm.testing.seen import HookCall, Seen
from covo_fsm.testing.stand_ins import admitting_the_kit, stand_in_answer, stand_in_tool

TOOL_PHASES = {"before_tool", "after_tool"}
LIFECYCLE_PHASES = {name for row in TABLE for name in row.guards + row.callbacks} - TOOL_PHASES
SUBJECTS = {
    "before_agent_run": "prompt",
    "before_model_call": "request",
    "before_message_persist": "message",
    "after_model_call": "response",
}


class Probes:
    """Parts that go before all of the user's (`outer`), and after them (`inner`).

    Args:
        named: Tools that get a stand-in, if the agent has none of that name.

    Attributes:
        calls: How often its hooks have been called, which shows that a run is getting on.
        of_tools: The exceptions that came out of tools.
        unrepeatable: By name, the calls that reached a tool which is not idempotent.
    """

    def __init__(
        self, run_tools: bool, holds_updates: bool, wraps_tools: bool, named: Sequence[str]
    ) -> None:
        self.run_tools = run_tools
        self.has_stood_in = False
        self.of_tools: list[BaseException] = []
        self.calls = 0
        self.unrepeatable: Counter[str] = Counter()
        self._named = named
        self._lacking: list[str] = []
        self._holds_updates = holds_updates
        self._wraps_tools = wraps_tools
        self._started: set[str] = set()  # idempotency keys
        self._interrupted: set[str] = set()  # the same

    def around(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """An agent's hooks, middleware and extensions, with the probes on both sides."""
        outer, inner = self._extension("outer"), self._extension("inner")
        inner.lifecycle_hook = lambda: self._lifecycle_hook("inner")
        inner.init = self._find_lacking
        inner.tools = lambda: list(map(stand_in_tool, self._lacking))
        inner.middleware = lambda: [self._inner_middleware] * self._wraps_tools
        first = [self._outer_middleware] * self._wraps_tools
        return {
            "hooks": [self._lifecycle_hook("outer"), *options.get("hooks", ())],
            "middleware": [*first, *options.get("middleware", ())],
            "extensions": [outer, *map(admitting_the_kit, options.get("extensions", ())), inner],
        }

    def _find_lacking(self, agent: Any) -> None:
        if not agent.config.choose_tools:  # which may yet choose any
            known = {tool.name for each in with_subagents([agent]) for tool in each.tools}
            self._lacking = [name for name in self._named if name not in known]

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
            self.calls += 1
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
        seen, arguments = playing.seen, deepcopy(context.arguments)
        seen.arrivals.append((context.call_id, context.name, arguments))
        try:
            result = await call_next(context)
        finally:
            made = seen.returned.pop(context.call_id, None)  # middleware may have changed that
        seen.returned[context.call_id] = result.copy() if type(result) is list else result
        if context.idempotency_key in self._interrupted:
            _require_not_swallowed(seen, "middleware swallowed CancelledError")
        if context.name in KIT_TOOLS:
            _require_own_result(seen, f"{context.name}({arguments})", made, result)
        return result

    async def _inner_middleware(self, context: ToolContext[Any], call_next: Any) -> Any:
        key, name, playing = context.idempotency_key, context.name, PLAYING.get(context.session_id)
        if playing and key in self._started and not context.idempotent:
            twice = Law.AT_MOST_ONCE.broken(f"a call of {name} was started twice")
            playing.seen.found.append(twice)
        self._started.add(key)
        self.unrepeatable[name] += not context.idempotent
        is_own, tool = name not in KIT_TOOLS, playing.seen.tools.get(name) if playing else None
        try:
            if playing:
                _require_not_swallowed(playing.seen, "middleware swallowed CancelledError")
            if playing and is_own:  # a guard may let no other tool through
                await asyncio.sleep(0)
                playing.reach("tool", about=context)
                await playing.linger()
            if is_own and (name in self._lacking or not self.run_tools):
                self.has_stood_in = True
                return stand_in_answer(tool, playing.seen.session.marker if playing else "")
            result = await call_next(context)
        except asyncio.CancelledError:
            self._interrupted.add(key)
            raise
        except Exception as error:
            self.of_tools.append(error)
            self.has_stood_in |= is_own and isinstance(error, Deferred)  # the kit gives its result
            self._started.discard(key)  # asked again, the engine repeats the error, not the call
            raise
        if playing and tool and tool.is_async:
            _require_not_swallowed(playing.seen, f"the tool {name} swallowed CancelledError")
        return result


def _require_not_swallowed(seen: Seen, how: str) -> None:
    if running_loop().has_swallowed_cancellation():
        seen.found.append(Law.NOTHING_LEFT_BEHIND.broken(how))


def _require_own_result(seen: Seen, call: str, made: Any, result: Any) -> None:
    """A call that did not run may get the result of one like it, but of no other."""
    origins = seen.session.origins
    if result is None and not call.startswith("kit_returns"):
        how = "middleware gave None for a result or a failure; does it lack a return?"
        seen.found.append(Law.FAITHFUL_RESULTS.broken(how))
    elif made is not None and made == result:
        origins.setdefault(repr(result), set()).add(call)
    elif made is None and call not in (calls := origins.get(repr(result), {call})):
        how = f"{call} got the result of {min(calls)}"
        seen.found.append(Law.FAITHFUL_RESULTS.broken(how))


def _enter(playing: Playing, probe: str, phase: str, context: RunContext[Any]) -> HookCall:
    seen = playing.seen
    if phase == "before_any_run":
        playing.context = context
    if phase == "before_turn" and probe == "outer":
        seen.tools |= {tool.name: tool for tool in tools_of_turn(context)}
    if not phase.startswith("after_"):
        _require_not_swallowed(seen, f"a hook swallowed CancelledError in {phase}")
    subject = getattr(context, SUBJECTS[phase]) if phase in SUBJECTS else None
    seen.hook_calls.append(call := HookCall(probe, phase, context, context.status, subject))
    try:
        playing.reach("hook", phase, context)
    except Exception:
        call.has_raised = True
        raise
    return call
