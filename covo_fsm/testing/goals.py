"""What a user asks of an agent: properties that must hold, and things that must be reached."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, get_args, get_origin

from covo_fsm.agent import Agent
from covo_fsm.errors import UsageError
from covo_fsm.hooks.chain import name_of
from covo_fsm.rules import Rule
from covo_fsm.rules.rulebook import Rulebook, listed_rules
from covo_fsm.tools.definition import Tool
from covo_fsm.tools.signature import Signature, hint_of_value

Reaches = Iterable[str | Callable[..., Any]]


class Target(NamedTuple):
    """Something to reach."""

    kind: str  # "stage" or "tool"
    name: str

    def __str__(self) -> str:
        return f"the {self.kind} {self.name}"


def checked_goals(
    agent: Agent[Any, Any], tools: list[Tool], holds: Iterable[Rule], reaches: Reaches
) -> tuple[tuple[Rule, ...], list[Target]]:
    """`holds` and `reaches` in one form. A name that is unknown would pass for nothing."""
    properties = listed_rules(holds)
    for rule in properties:
        Rulebook([rule]).check(tools)
    if isinstance(reaches, str) or not isinstance(reaches, Iterable):
        raise UsageError(f"reaches is a list of stages and tools, not {reaches!r:.60}")
    stages = list(agent.config.flow.stages) if agent.config.flow else []
    names = list(dict.fromkeys(tool.name for tool in tools))
    targets = []
    for given in reaches:
        name = given if isinstance(given, str) else name_of(given)
        if given in stages:
            targets.append(Target("stage", name))
        elif name in names:
            targets.append(Target("tool", name))
        else:
            known = ", ".join([*stages, *names]) or "none"
            raise UsageError(f"reaches: {name!r:.80} is no stage or tool. There are: {known:.2000}")
    return properties, targets


def may_return_false(tool: Tool) -> bool:
    """Whether a tool's return annotation allows `False`. Having none does."""
    if tool.agent is not None:
        return tool.agent.config.output is not None and _has_false(tool.agent.config.output_type)
    return _has_false(Signature(tool.func, {}).return_hint())


def _has_false(hint: Any) -> bool:
    origin = get_origin(hint := hint_of_value(hint))
    if origin is None:
        if hint is None or not isinstance(hint, type):
            return hint is not None  # a type variable or an alias, which may stand for anything
        is_protocol = getattr(hint, "_is_protocol", False)
        return is_protocol or hint in (Any, object) or hint.__name__ in ("bool", "bool_")
    match getattr(origin, "__name__", ""):
        case "Literal":
            return any(value is False for value in get_args(hint))
        case "Union" | "UnionType":
            return any(map(_has_false, get_args(hint)))
        case _:
            return not isinstance(origin, type)
