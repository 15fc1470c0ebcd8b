"""What the kit puts around a component: a model, tools, and hooks that bring faults."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from attrs import define, field

from covo_fsm._support.json import dumps
from covo_fsm.errors import Deny, ProviderError, RunCancelled
from covo_fsm.hooks.contexts import RunContext, ToolContext, current_run
from covo_fsm.hooks.lifecycle import PHASE_METHODS
from covo_fsm.messages import ToolCall, Usage
from covo_fsm.model import Finish, ModelRequest
from covo_fsm.testing.laws import BROKEN, SECRET, Seen, Violation, broken
from covo_fsm.testing.scenario import Step
from covo_fsm.tools.definition import Tool, tool
from covo_fsm.tools.examples import example

MOST_OWN_CALLS = 20  # in a reply that says `own`


class Injected(Exception):
    """An error that the kit raises on purpose."""


async def _work(context: ToolContext[Any], note: str) -> str:
    """A tool of the conformance kit."""
    if context.name == "kit_failing":  # at once, so that calls end in another order than they began
        raise Injected(SECRET)
    await asyncio.sleep(0)
    context.update(note)
    await asyncio.sleep(0)
    return note


KIT_TOOLS = {
    "kit_tool": tool(_work, name="kit_tool", idempotent=True),
    "kit_failing": tool(_work, name="kit_failing", idempotent=True),
    "kit_approval": tool(_work, name="kit_approval", needs_approval=True),
}


@define
class Playing:
    """A step under way."""

    step: Step
    marker: str
    seen: Seen
    replies: list[str]
    hook_calls: int = 0
    injected: Injected | None = None  # one that must reach the caller
    found: list[Violation] = field(factory=list)


class Probes:
    """An extension that comes last, and `outer`, a hook that comes first."""

    name = "covo-fsm-kit"

    def __init__(self, run_tools: bool, arguments: Mapping[str, Mapping[str, Any]]) -> None:
        self.playing: dict[str | None, Playing] = {}  # by session id
        self._started: set[str] = set()  # idempotency keys
        self._interrupted: set[str] = set()  # the same
        self.outer = self._hook("outer")
        self.run_tools = run_tools
        self._arguments = arguments

    def _hook(self, probe: str) -> object:
        methods = {phase: staticmethod(self._phase(probe, phase)) for phase in PHASE_METHODS}
        return type("Probe", (), {"holds_updates": False, **methods})()

    def _phase(self, probe: str, phase: str) -> Callable[[RunContext[Any]], Any]:
        async def hook(context: RunContext[Any]) -> None:
            playing, task = self.playing.get(context.session_id), asyncio.current_task()
            if playing is None:  # a component has called the agent itself
                return
            is_guard = not phase.startswith("after_")
            if is_guard and task is not None and task.cancelling():
                playing.found.append(broken(9, f"a hook swallowed CancelledError in {phase}"))
            fault, number = playing.step.fault, playing.hook_calls
            playing.hook_calls += 1
            kind = fault.kind if fault and fault.at == number else None
            if not is_guard or kind not in ("deny", "error"):
                playing.seen.hook_calls.append((probe, phase, context))
            elif isinstance(context, ToolContext):
                playing.seen.refused.append(context.call_id)
            if kind == "stop":  # it strikes where the next hook first waits
                context.stop(RunCancelled("stopped by the kit"))
            elif kind == "deny" and is_guard:
                raise Deny("refused by the kit")
            elif kind == "error":
                playing.injected = Injected(f"raised by the kit in {phase}")
                raise playing.injected

        return hook

    def lifecycle_hook(self) -> object:
        return self._hook("inner")

    def before_hooks(self) -> list[Any]:
        return [self._phase("inner", "before_tool")]

    def after_hooks(self) -> list[Any]:
        return [self._phase("inner", "after_tool")]

    def middleware(self) -> list[Any]:
        return [self._inner_middleware]

    def _found(self, context: ToolContext[Any], violation: Violation) -> None:
        if playing := self.playing.get(context.session_id):
            playing.found.append(violation)

    async def outer_middleware(self, context: ToolContext[Any], call_next: Any) -> Any:
        """Goes around the user's middleware."""
        result, task = await call_next(context), asyncio.current_task()
        if task and task.cancelling() and context.idempotency_key in self._interrupted:
            self._found(context, broken(9, "middleware swallowed CancelledError"))
        return result

    async def _inner_middleware(self, context: ToolContext[Any], call_next: Any) -> Any:
        key = context.idempotency_key
        if key in self._started and not context.idempotent:
            self._found(context, broken(8, f"a call of {context.name} was started twice"))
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

    def tools(self) -> list[Tool]:
        return list(KIT_TOOLS.values())

    def reply(self, request: ModelRequest) -> list[Any]:
        """The scripted model's next reply in the current run."""
        context = current_run()
        playing = self.playing.get(context.session_id if context else None)
        if playing is None or request.purpose:  # a hook asks the run's model something of its own
            return [self._answer(request, "An aside.")]
        playing.seen.requests.append(request)
        words = playing.replies.pop(0).split() if playing.replies else ["text"]
        own = playing.marker
        pieces: list[Any] = [Usage(10, 5), 0.0]
        if {"cut", "retryable", "fatal"}.intersection(words):
            pieces.append(BROKEN)
        for word in words:
            pieces += self._pieces(word, request, own)
        return [] if "empty" in words else pieces

    def _answer(self, request: ModelRequest, text: str) -> str:
        return dumps(example(request.output.schema, text)).decode() if request.output else text

    def _pieces(self, word: str, request: ModelRequest, own: str) -> list[Any]:
        # Ids are empty or repeated, as some servers' are.
        match word:
            case "text" | "empty":
                return [self._answer(request, f"About {own}"), 0.0]
            case "tool" | "failing" | "approval" | "unknown":
                return [ToolCall("same", f"kit_{word}", {"note": own})]
            case "invalid":
                return [ToolCall("", "kit_tool", {}, malformed="cut")]
            case "own" | "all":
                specs = [spec for spec in request.tools if spec.name not in KIT_TOOLS]
                specs.sort(key=lambda spec: spec.name not in self._arguments)
                calls = [
                    ToolCall(
                        "", s.name, dict(self._arguments.get(s.name, example(s.parameters, own)))
                    )
                    for s in specs[: MOST_OWN_CALLS if word == "own" else None]
                ]
                return calls or self._pieces("tool", request, own)
            case "cut":
                return [Finish("length")]
            case "retryable" | "fatal":
                return [
                    ProviderError("failed for the kit", retryable=word != "fatal", retry_after=0)
                ]
        raise ValueError(f"{word!r} is not a word of a reply; see Step")
