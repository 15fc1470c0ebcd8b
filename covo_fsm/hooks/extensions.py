"""What an extension is. These are protocols: an extension needs no base class."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Protocol, runtime_checkable

from covo_fsm.hooks.contexts import RunContext, ToolContext
from covo_fsm.hooks.lifecycle import HookResult, LifecycleHook
from covo_fsm.machine.events import Custom
from covo_fsm.messages import Message

ToolHook = Callable[[ToolContext[Any]], object]
CallNext = Callable[[ToolContext[Any]], Any]
Middleware = Callable[[ToolContext[Any], CallNext], Any]


@runtime_checkable
class Extension(Protocol):
    """Adds parts to an agent. Set `shareable = True` if it may serve several at once.

    It may also have `after_init(agent)`, which is called once the agent has all its parts.
    """

    @property
    def name(self) -> str:
        """A name that no other extension of the agent has."""
        ...

    def init(self, agent: Any, /) -> HookResult:
        """Called as the agent opens, before the extension is asked for its parts.

        It can see and invoke the agent's own tools, and those of the extensions before it.
        """

    def dispose(self) -> HookResult:
        """Called once as the agent closes, if `init` returned."""


@runtime_checkable
class ToolProvider(Protocol):
    """An extension with tools.

    It may also have `tools_for_turn(context)`, sync or async, to give each turn others instead.
    """

    def tools(self) -> Iterable[Callable[..., Any]]:
        """Its tools, or plain functions to make into tools."""
        ...


@runtime_checkable
class HookProvider(Protocol):
    """An extension with hooks around every tool call. Either method may be left out."""

    def before_hooks(self) -> Iterable[ToolHook]:
        """Guards, which raise `Deny` or `ApprovalRequired`."""
        ...

    def after_hooks(self) -> Iterable[ToolHook]:
        """Hooks that run, in reverse, for each call that all its guards passed."""
        ...


@runtime_checkable
class MiddlewareProvider(Protocol):
    """An extension that wraps the execution of tools."""

    def middleware(self) -> Iterable[Middleware]:
        """Functions of `(context, call_next)`. The first is outermost."""
        ...


@runtime_checkable
class SystemPromptProvider(Protocol):
    """An extension that adds to the system prompt."""

    def system_prompt_suffix(self) -> str | Awaitable[str]:
        """Text to append after a blank line. It is asked for each turn."""
        ...


@runtime_checkable
class TransformContextProvider(Protocol):
    """An extension that changes what the model is sent, and not what is stored."""

    def transform_context(
        self, messages: list[Message], context: RunContext[Any], /
    ) -> Sequence[Message] | Awaitable[Sequence[Message]]:
        """The messages to send this turn."""
        ...


@runtime_checkable
class LifecycleProvider(Protocol):
    """An extension with a lifecycle hook."""

    def lifecycle_hook(self) -> LifecycleHook[Any] | object:
        """The hook, which may be the extension itself."""


@runtime_checkable
class EventSnapshotProvider(Protocol):
    """An extension that tells a late listener what it has missed."""

    def snapshot_events(self, context: RunContext[Any], /) -> Iterable[Custom | tuple[str, Any]]:
        """This session's current state, as `Custom` events or `(name, data)` pairs. Not async."""
        ...
