"""The phases of a run that an application can guard and observe."""

from collections.abc import Awaitable, Generator
from typing import Any, Protocol, runtime_checkable

from covo_fsm.hooks.contexts import (
    AgentContext,
    BatchContext,
    Deps,
    ModelContext,
    PersistContext,
    RunContext,
)
from covo_fsm.machine.table import PHASES, TOOL

HookResult = Awaitable[None] | None


class _Nothing:
    """What a no-op returns, so that an override may call `super()` with or without `await`."""

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()


NOTHING = _Nothing()


@runtime_checkable
class LifecycleHook(Protocol[Deps]):
    """Every phase. An agent also takes an object that has only some of these methods.

    A guard refuses by raising `Deny`. Guards run in order, and after-hooks in reverse.
    """

    def before_any_run(self, context: AgentContext[Deps]) -> HookResult:
        """Guards every run: new input, `continue_run` and `resume`."""
        return NOTHING

    def after_any_run(self, context: AgentContext[Deps]) -> HookResult:
        """Follows every run."""
        return NOTHING

    def before_agent_run(self, context: AgentContext[Deps]) -> HookResult:
        """Guards a run with new input."""
        return NOTHING

    def after_agent_run(self, context: AgentContext[Deps]) -> HookResult:
        """Follows a run with new input."""
        return NOTHING

    def before_turn(self, context: RunContext[Deps]) -> HookResult:
        """Guards a turn."""
        return NOTHING

    def after_turn(self, context: RunContext[Deps]) -> HookResult:
        """Follows a turn."""
        return NOTHING

    def before_model_call(self, context: ModelContext[Deps]) -> HookResult:
        """Guards each attempt at a model request."""
        return NOTHING

    def check_response(self, context: ModelContext[Deps]) -> HookResult:
        """Guards a whole reply. A refusal asks the model to correct it."""
        return NOTHING

    def after_model_call(self, context: ModelContext[Deps]) -> HookResult:
        """Follows each attempt at a model request."""
        return NOTHING

    def before_tool_batch(self, context: BatchContext[Deps]) -> HookResult:
        """Guards all calls of a turn together."""
        return NOTHING

    def after_tool_batch(self, context: BatchContext[Deps]) -> HookResult:
        """Follows when every call of the turn has ended or been skipped."""
        return NOTHING

    def before_message_persist(self, context: PersistContext[Deps]) -> HookResult:
        """Guards the storing of a message."""
        return NOTHING

    def after_message_persist(self, context: PersistContext[Deps]) -> HookResult:
        """Follows the storing of a message."""
        return NOTHING


class BaseLifecycleHook(LifecycleHook[Deps]):
    """A no-op for every phase. Override those you need, with `def` or `async def`."""

    holds_updates = True
    """Set to `False` to let a reply stream before this hook's `check_response` has accepted it."""


# The hooks around one call come from tools and extensions, and not from a lifecycle hook.
LIFECYCLE_PHASES = tuple(phase for phase in PHASES if phase != TOOL)
PHASE_METHODS = tuple(name for phase in LIFECYCLE_PHASES for name in phase if name)
