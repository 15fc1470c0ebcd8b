"""What a flow is made of."""

from collections.abc import Callable
from typing import Any, Literal

from attrs import frozen

from covo_fsm.hooks.chain import Hook
from covo_fsm.hooks.contexts import RunContext
from covo_fsm.model import ModelSettings, Provider
from covo_fsm.tools.definition import Tool

STAY = "stay"


@frozen
class Stage:
    """The arguments of `Flow.stage`, checked."""

    name: str
    prompt: str | Callable[[RunContext[Any]], Any] | None
    tools: tuple[Tool, ...]
    models: tuple[Provider, ...]
    settings: ModelSettings | None


@frozen(kw_only=True)
class Edge:
    """The arguments of `Flow.edge` or `Flow.handoff`, checked, for one source.

    Attributes:
        trigger: The name of its tool, or of its signal.
    """

    kind: Literal["tool", "handoff", "signal"]
    source: str
    dest: str
    trigger: str
    tool: Tool | None = None
    when: Hook | None = None
    guard: tuple[Hook, ...] = ()
    after: tuple[Hook, ...] = ()
    unknown: str = STAY

    def __str__(self) -> str:
        return f"the edge from {self.source!r} to {self.dest!r} on {self.trigger!r}"
