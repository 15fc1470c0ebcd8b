"""The options of an agent and of a run, and the checks that turn them into a `Config`."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Generic

from typing_extensions import TypedDict

from covo_fsm.errors import UsageError
from covo_fsm.flows import Flow
from covo_fsm.hooks.chain import LifecycleChain, require_takes
from covo_fsm.hooks.contexts import Deps, RunContext
from covo_fsm.messages import Message
from covo_fsm.model import ModelSettings, Provider
from covo_fsm.providers.names import resolve_all
from covo_fsm.result import Decision
from covo_fsm.rules.rulebook import Rulebook
from covo_fsm.runtime.extension_parts import check_extension_shape
from covo_fsm.sessions.store import Store
from covo_fsm.stores.memory import MemoryStore
from covo_fsm.tools.collection import Tools, functions
from covo_fsm.tools.definition import Tool
from covo_fsm.tools.output import OutputShape

Model = Provider | str | Sequence[Provider | str]
SystemPrompt = str | Callable[[RunContext[Deps]], str | Awaitable[str]]
ToolList = Iterable[Callable[..., Any]]
ToolChoice = ToolList | Callable[[RunContext[Deps]], ToolList | Awaitable[ToolList]]


class RunOptions(TypedDict, Generic[Deps], total=False):
    """What any run takes. None of it is stored, so give `resume` what the paused run had.

    Attributes:
        deps: Any object, which tools and hooks find as `context.deps`.
        settings: Laid over the agent's.
        model: In place of the agent's.
        store: In place of the agent's. A run with its own cannot be attached to.
        tools: In place of the agent's. Those of the flow and the extensions stay.
        system_prompt: In place of the agent's. What the stage and the extensions add stays.
        output_type: In place of the agent's.
        max_turns: In place of the agent's.
    """

    deps: Deps
    settings: ModelSettings | None
    model: Model | None
    store: Store | None
    tools: ToolChoice[Deps] | None
    system_prompt: SystemPrompt[Deps] | None
    output_type: Any
    max_turns: int | None


OF_THE_CONFIG = RunOptions.__annotations__.keys() - {"deps"}


class InputOptions(RunOptions[Deps], total=False):
    """The `RunOptions`, and the conversation.

    Attributes:
        session_id: The stored conversation to begin or go on with.
        prompt_id: Makes it safe to send this prompt again.
        history: In place of a session, the messages of a conversation that you keep.
    """

    session_id: str | None
    prompt_id: str | None
    history: Sequence[Message] | None


class StreamOptions(InputOptions[Deps], total=False):
    """The `InputOptions`, and the `decisions` that make the run a `resume`."""

    decisions: Mapping[str, Decision] | None


def config_fields(**options: Any) -> dict[str, Any]:
    """Some of `Agent`'s arguments, checked, as the fields of a `Config`."""
    if unknown := options.keys() - _CHECKS.keys():
        raise TypeError(f"an agent has no option {min(unknown)!r}. It takes: {', '.join(_CHECKS)}")
    fields = {name: _CHECKS[name](value, name) for name, value in options.items()}
    if "model" in fields:
        fields["models"] = fields.pop("model")
    if "tools" in fields:
        fields["tools"], fields["choose_tools"] = fields["tools"]
    if "hooks" in fields:
        fields["chain"] = LifecycleChain(fields["hooks"])
    if "output_type" in fields:
        is_text = fields["output_type"] in (str, None)
        fields["output"] = None if is_text else OutputShape(fields["output_type"])
    return fields


def _listed(things: Any, name: str) -> tuple[Any, ...]:
    if not isinstance(things, Iterable):
        raise UsageError(f"{name} must be a list, not {type(things).__name__}")
    return tuple(things)


def _tools(tools: Any, name: str) -> tuple[Tools, Any]:
    if isinstance(tools, Tool | Iterable) or not callable(tools):
        return Tools(functions(tools, name)), None
    require_takes(tools, 1, f"{name} must be a list. If it is a function of the context, it")
    return Tools(), tools


def _extensions(things: Any, name: str) -> tuple[Any, ...]:
    extensions, names = _listed(things, name), set()
    for extension in extensions:
        check_extension_shape(extension)
        if extension.name in names:
            raise UsageError(f"there are two extensions named {extension.name!r}")
        names.add(extension.name)
    return extensions


def _system_prompt(prompt: Any, name: str) -> Any:
    if not isinstance(prompt, str | None):
        require_takes(prompt, 1, f"{name}, unless it is text,")
    return prompt


def _validator(validate: Any, name: str) -> Any:
    if validate is not None:
        require_takes(validate, 1, f"{name}, a function of the output,")
    return validate


def _flow(flow: Any, name: str) -> Any:
    if not isinstance(flow, Flow | None):
        raise UsageError(f"{name} must be a Flow, not {flow!r:.60}")
    return flow


def _store(store: Any, name: str) -> Any:
    if isinstance(store, type) or not isinstance(store, Store | None):
        raise UsageError(f"{name} must be a Store, such as SQLiteStore(path): {store!r:.60}")
    return MemoryStore() if store is None else store


def _settings(settings: Any, name: str) -> ModelSettings:
    if settings and not isinstance(settings, ModelSettings):
        raise UsageError(f"{name} must be a ModelSettings, not {type(settings).__name__}")
    return settings or ModelSettings()


def _count(least: int, value: Any, name: str) -> int:
    if not isinstance(value, int) or value < least:
        raise UsageError(f"{name} must be an integer of at least {least}, not {value!r}")
    return value


def _seconds(value: Any, name: str) -> Any:
    if value is not None and not value > 0:
        raise UsageError(f"{name} is a number of seconds above 0, not {value!r}")
    return value


_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "model": lambda model, _: resolve_all(model),
    "system_prompt": _system_prompt,
    "tools": _tools,
    "extensions": _extensions,
    "hooks": _listed,
    "middleware": partial(functions, arguments=2),
    "flow": _flow,
    "rules": lambda rules, name: Rulebook(_listed(rules, name)),
    "store": _store,
    "settings": _settings,
    "output_type": lambda output_type, _: output_type,
    "validate_output": _validator,
    "max_turns": partial(_count, 1),
    "max_retries": partial(_count, 0),
    "max_corrections": partial(_count, 0),
    "max_parallel_tools": partial(_count, 1),
    "tool_timeout": _seconds,
    "tools_on_calling_thread": lambda flag, _: None if flag is None else bool(flag),
}
