"""What an extension adds to an agent, and the mistakes that would keep a part from running."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from inspect import iscoroutinefunction
from typing import Any

from attrs import evolve

from covo_fsm.errors import UsageError
from covo_fsm.hooks.chain import LifecycleChain, Pair, require_takes
from covo_fsm.hooks.extensions import Extension
from covo_fsm.hooks.lifecycle import PHASE_METHODS
from covo_fsm.runtime.choosing import Chooser
from covo_fsm.runtime.config import Config, Owned, require_apart
from covo_fsm.tools.collection import Tools, functions

# Methods that only hand over parts, and so may not be async.
PLAIN_MEMBERS = (
    "tools",
    "before_hooks",
    "after_hooks",
    "middleware",
    "lifecycle_hook",
    "snapshot_events",
)
MEMBERS = (
    *PLAIN_MEMBERS,
    "init",
    "after_init",
    "dispose",
    "system_prompt_suffix",
    "transform_context",
    "tools_for_turn",
)
ARGUMENTS = {"init": 1, "snapshot_events": 1, "tools_for_turn": 1, "transform_context": 2}


def check_extension_shape(extension: object) -> None:
    """Raise `UsageError` for what can be seen to be wrong before `init`."""
    if isinstance(extension, type):
        raise UsageError(f"extension {extension.__name__} is a class; pass an instance of it")
    name = getattr(extension, "name", None)
    if not isinstance(name, str) or not name:
        raise UsageError(
            f"extension {type(extension).__name__} needs a `name` that is text; "
            "a hook goes in hooks="
        )
    present = set(dir(extension))
    for member in MEMBERS:
        if member in present and not callable(method := getattr(extension, member)):
            raise UsageError(f"{name}.{member} must be a method, not a {type(method).__name__}")
        if member in present and member in PLAIN_MEMBERS and iscoroutinefunction(method):
            raise UsageError(f"{name}.{member} must not be async; do the waiting in init")
        # A member that is never found would be a guard that never runs.
        for near in {member + "s", member.removesuffix("s")} & present - {member, "tool"}:
            if member not in present and callable(getattr(extension, near)):
                raise UsageError(f"{name}.{near} would never be called; is {member} meant?")
    for member, arguments in ARGUMENTS.items():
        if member in present:
            require_takes(getattr(extension, member), arguments, f"{name}.{member}")
    if "lifecycle_hook" not in present and (phases := present.intersection(PHASE_METHODS)):
        raise UsageError(f"{name}.{min(phases)} would never be called: add lifecycle_hook()")


class ExtensionParts:
    """The parts of one extension, which is asked for each of them once, after its `init`."""

    def __init__(self, extension: Extension) -> None:
        self.extension = extension
        self._name = extension.name
        tools = self._functions("tools")
        with self._blaming("tools"):
            self._tools = Tools(tools)
        before, after = self._functions("before_hooks", 1), self._functions("after_hooks", 1)
        self._tool_hooks = (Pair(self._name, before, after),) if before or after else ()
        self._middleware = self._functions("middleware", 2)
        self._chain = self._lifecycle_hook(before + after)

    def added_to(self, config: Config) -> Config:
        """A copy of a configuration, with these parts after its own."""
        with self._blaming("tools"):
            if config.flow:
                require_apart(config.flow, self._tools)
            config = config.with_more_tools(self._tools)
        choosers = (
            Chooser(f"{owner}.tools_for_turn", choose, self._tools)
            for owner, choose in self._method("tools_for_turn")
        )
        return evolve(
            config,
            tool_choosers=(*config.tool_choosers, *choosers),
            chain=LifecycleChain([config.chain, self._chain]),
            tool_hooks=config.tool_hooks + self._tool_hooks,
            middleware=config.middleware + self._middleware,
            prompt_suffixes=config.prompt_suffixes + self._method("system_prompt_suffix"),
            transforms=config.transforms + self._method("transform_context"),
            snapshot_sources=config.snapshot_sources + self._method("snapshot_events"),
        )

    def _method(self, member: str) -> Owned:
        method = getattr(self.extension, member, None)
        return ((self._name, method),) if method else ()

    def _functions(self, member: str, takes: int | None = None) -> tuple[Callable[..., Any], ...]:
        given: Any = getattr(self.extension, member, tuple)()
        return functions(given, f"what {self._name}.{member} returns", takes)

    def _lifecycle_hook(self, tool_hooks: Iterable[object]) -> LifecycleChain[Any]:
        extension = self.extension
        chain: LifecycleChain[Any] = LifecycleChain()
        # The methods that may be named like phases, and are none.
        known = [*MEMBERS, *(getattr(hook, "__name__", "") for hook in tool_hooks)]
        if lifecycle_hook := getattr(extension, "lifecycle_hook", None):
            hook = lifecycle_hook()
            with self._blaming("lifecycle_hook"):
                chain.add(hook, self._name, known if hook is extension else ())
        elif not tool_hooks:
            for name in set(dir(extension)).difference(known):
                if name.startswith(("before_", "after_")) and callable(getattr(extension, name)):
                    raise UsageError(
                        f"{self._name}.{name} would never be called: give it from before_hooks(), "
                        "after_hooks() or lifecycle_hook()"
                    )
        return chain

    @contextmanager
    def _blaming(self, member: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(f"{self._name}.{member}: {error}") from None
