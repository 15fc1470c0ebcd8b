"""An agent's tools, hooks and prompts, gathered from itself and then from its extensions."""

from collections.abc import Callable, Iterable
from inspect import iscoroutinefunction
from time import time
from typing import Any

from covo_fsm._support.json import json_copy
from covo_fsm.errors import UsageError
from covo_fsm.hooks.chain import CALLBACK_OF, LifecycleChain, Pair, name_of, require_takes
from covo_fsm.hooks.contexts import RunContext
from covo_fsm.hooks.extensions import Extension
from covo_fsm.hooks.lifecycle import PHASES
from covo_fsm.machine.events import Custom
from covo_fsm.tools.executor import Toolbox

# Methods that only hand over parts, and so may not be async.
PLAIN_MEMBERS = (
    "tools",
    "before_hooks",
    "after_hooks",
    "middleware",
    "lifecycle_hook",
    "snapshot_events",
)
MEMBERS = (*PLAIN_MEMBERS, "init", "dispose", "system_prompt_suffix", "transform_context")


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
    for member, arguments in (("transform_context", 2), ("snapshot_events", 1), ("init", 1)):
        if member in present:
            require_takes(getattr(extension, member), arguments, f"{name}.{member}")
    if "lifecycle_hook" not in present and (phases := present.intersection(PHASES)):
        raise UsageError(f"{name}.{min(phases)} would never be called: add lifecycle_hook()")


def functions(
    things: Any, what: str, arguments: int | None = None
) -> tuple[Callable[..., Any], ...]:
    """A list of functions that user code gave, checked."""
    if not isinstance(things, Iterable) or isinstance(things, str):
        raise UsageError(f"{what} must be a list, not {type(things).__name__}")
    listed = tuple(things)
    for thing in listed:
        if not callable(thing):
            raise UsageError(f"{what} must hold functions, not {thing!r:.60}")
        if arguments is not None:
            require_takes(thing, arguments, f"in {what}, {name_of(thing)}")
        elif isinstance(thing, type) and hasattr(thing, "name"):
            raise UsageError(f"{thing.__name__} is no tool; an extension goes in extensions=")
    return listed


class Parts:
    """What a run works with. It does not change while the agent is open."""

    def __init__(self, toolbox: Toolbox, hooks: LifecycleChain[Any], system_prompt: Any) -> None:
        self.toolbox = toolbox
        self.hooks = hooks
        self.system_prompts: list[tuple[str, Any]] = [("system_prompt", system_prompt or "")]
        self.transforms: list[tuple[str, Callable[..., Any]]] = []
        self._snapshots: list[tuple[str, Callable[..., Any]]] = []

    def register(self, extension: Extension) -> None:
        """Add an extension's parts, after those already here."""
        name = extension.name

        def listed(member: str, arguments: int | None = None) -> tuple[Callable[..., Any], ...]:
            return functions(
                getattr(extension, member, tuple)(), f"what {name}.{member} returns", arguments
            )

        tools = listed("tools")
        try:
            self.toolbox.add(tools)
        except UsageError as error:
            raise UsageError(f"{name}.tools: {error}") from None
        pair = Pair(name, listed("before_hooks", 1), listed("after_hooks", 1))
        if pair.before or pair.after:
            self.toolbox.hooks.append(pair)
        self.toolbox.middleware += listed("middleware", 2)
        if suffix := getattr(extension, "system_prompt_suffix", None):
            self.system_prompts.append((f"{name}.system_prompt_suffix", lambda _: suffix()))
        if transform := getattr(extension, "transform_context", None):
            self.transforms.append((name, transform))
        if snapshot := getattr(extension, "snapshot_events", None):
            self._snapshots.append((name, snapshot))
        # The methods that may be named like phases, and are none.
        known = [*MEMBERS, *(getattr(hook, "__name__", "") for hook in pair.before + pair.after)]
        if lifecycle_hook := getattr(extension, "lifecycle_hook", None):
            hook = lifecycle_hook()
            try:
                self.hooks.add(hook, name, known if hook is extension else ())
            except UsageError as error:
                raise UsageError(f"{name}.lifecycle_hook: {error}") from None
        elif not pair.before and not pair.after:
            for member in set(dir(extension)).difference(known):
                if member.startswith(("before_", "after_")) and callable(
                    getattr(extension, member)
                ):
                    raise UsageError(
                        f"{name}.{member} would never be called: give it from before_hooks(), "
                        "after_hooks() or lifecycle_hook()"
                    )

    def hook_names(self) -> dict[str, tuple[str, ...]]:
        """The owners of the hooks behind each name in the table, in the order that they run."""
        toolbox = self.toolbox
        own = [Pair(t.name, t.options.before, t.options.after) for t in toolbox.tools.values()]
        phases = {**self.hooks.phases, "before_tool": (*own, *toolbox.hooks)}
        names = {}
        for guard, callback in CALLBACK_OF.items():
            pairs = phases.get(guard, ())
            names[callback] = tuple(pair.owner for pair in reversed(pairs) if pair.after)
            names[guard] = tuple(pair.owner for pair in pairs if pair.before)
        asking = [tool.name for tool in toolbox.tools.values() if tool.options.needs_approval]
        names["before_tool"] += tuple(f"{name} (needs_approval)" for name in asking)
        names["middleware"] = tuple(map(name_of, toolbox.middleware))
        names["transform_context"] = tuple(owner for owner, _ in self.transforms)
        return names

    def snapshot_events(self, context: RunContext[Any]) -> list[Custom]:
        """What the extensions tell a new listener."""
        events = []
        for owner, snapshot in self._snapshots:
            for item in snapshot(context) or ():
                match item:
                    case Custom(name=str(name), data=data) | (str(name), data):
                        header = {"run_id": context.run_id, "session_id": context.session_id}
                        events.append(Custom(name, json_copy(data), timestamp=time(), **header))  # type: ignore[arg-type]
                    case _:
                        raise UsageError(
                            f"{owner}.snapshot_events must give Custom events or (name, data) "
                            f"pairs, not {item!r:.60}"
                        )
        return events
