"""`Flow`: declaring stages, and the edges between them."""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from importlib import import_module
from types import MappingProxyType
from typing import Any

from transitions.extensions.asyncio import AsyncMachine

from covo_fsm.errors import UsageError
from covo_fsm.flows.graph import Graph
from covo_fsm.flows.parts import STAY, Edge, Stage
from covo_fsm.hooks.chain import Hook, require_takes
from covo_fsm.hooks.contexts import RunContext
from covo_fsm.model import ModelSettings, Provider
from covo_fsm.providers.names import resolve_all
from covo_fsm.tools.definition import Tool, from_function
from covo_fsm.tools.web_search import require_governable

Hooks = Hook | Sequence[Hook]
MAX_NAME = 200


class Flow:
    """The stages that a conversation goes through. The first that is declared is the initial one.

    A flow holds no state, and agents can share it. Once an agent has it, it cannot be changed.
    """

    def __init__(self) -> None:
        self._stages: dict[str, Stage] = {}
        self._edges: list[Edge] = []
        self._tools: dict[str, Tool] = {}
        self._handoffs: dict[str, str] = {}  # the stage that each of those tools leads to
        self._graph: Graph | None = None
        self._is_sealed = False

    def stage(
        self,
        name: str,
        *,
        prompt: str | Callable[[RunContext[Any]], str | Awaitable[str]] | None = None,
        tools: Iterable[Callable[..., Any]] = (),
        model: Provider | str | Sequence[Provider | str] | None = None,
        settings: ModelSettings | None = None,
    ) -> None:
        """Declare a stage.

        Args:
            name: Sessions store it, so it should not change.
            prompt: Text, or a function of the context, that follows the agent's system prompt.
            tools: Offered in this stage, beside the agent's own and those on its edges.
            model: In place of the agent's.
            settings: Laid over the agent's.
        """
        self._begin_change()
        _check_name(name, "a stage's name")
        if name in self._stages:
            raise UsageError(f"there are two stages named {name!r}")
        if name == STAY:
            raise UsageError(f'a stage cannot be named "{STAY}", which is a value of unknown=')
        if not isinstance(prompt, str | None):
            require_takes(prompt, 1, f"the prompt of stage {name!r}, unless it is text,")
        if not isinstance(settings, ModelSettings | None):
            raise UsageError(f"the settings of stage {name!r} must be a ModelSettings")
        if isinstance(tools, str) or not isinstance(tools, Iterable):
            raise UsageError(f"the tools of stage {name!r} must be a list")
        own = tuple(self._tool(each, f"stage {name!r}") for each in tools)
        self._stages[name] = Stage(name, prompt, own, resolve_all(model), settings)

    def edge(
        self,
        source: str | Sequence[str],
        dest: str,
        *,
        on: Callable[..., Any] | None = None,
        signal: str | None = None,
        when: Hook | None = None,
        guard: Hooks | None = None,
        after: Hooks | None = None,
        unknown: str | None = None,
    ) -> None:
        """Declare an edge from one stage, or from each of several.

        Args:
            source: Where it begins.
            dest: Where it leads.
            on: The tool whose success takes the edge. It is offered in the source.
            signal: Or else the name that `agent.signal` takes the edge by.
            when: A function of the context, which has the `result` or the signal's `data`.
                Of the edges with one trigger, the first that holds is taken.
            guard: Runs before the call or the move, and refuses by raising.
            after: Runs at most once, when the move is stored.
            unknown: Where a call leads that may or may not have happened: a stage, or "stay".
        """
        self._begin_change()
        what = f"the edge from {source!r} to {dest!r}"
        if (on is None) == (signal is None):
            raise UsageError(f"{what} needs either on=, a tool, or signal=, a name")
        if when is not None:
            require_takes(when, 1, f"when= of {what}")
        if signal is not None:
            _check_name(signal, f"the signal of {what}")
            if unknown is not None:
                raise UsageError(f"{what} is a signal's, which has no unknown outcome")
            self._add(source, dest, guard, after, kind="signal", trigger=signal, when=when)
            return
        tool = self._tool(on, what)
        require_governable([tool], what)
        if not isinstance(unknown, str):
            raise UsageError(
                f"{what} must say where an unknown outcome of {tool.name} leads, such as a timeout "
                f'or a crash: unknown="a stage", or unknown="{STAY}" if it is harmless to repeat. '
                "There is no default, since one would either repeat it or leave sessions stuck"
            )
        fields = {"trigger": tool.name, "tool": tool, "when": when, "unknown": unknown}
        self._add(source, dest, guard, after, kind="tool", **fields)

    def handoff(
        self,
        source: str | Sequence[str],
        dest: str,
        description: str,
        *,
        guard: Hooks | None = None,
        after: Hooks | None = None,
    ) -> None:
        """Declare an edge that the model takes by calling `transfer_to_DEST`.

        `description` tells it when to. `source`, `dest`, `guard` and `after` are as in `edge`.
        """
        self._begin_change()
        _check_name(dest, "the stage of a handoff")
        name = "transfer_to_" + re.sub(r"[^A-Za-z0-9_-]", "_", dest)
        if name in self._tools or self._handoffs.setdefault(name, dest) != dest:
            raise UsageError(f"the handoff to {dest!r} needs the name {name!r}, which is taken")

        async def transfer() -> str:
            return f"The conversation is now in the stage {dest}. Go on as its instructions say."

        tool = from_function(transfer, name, description, {"idempotent": True})
        self._add(source, dest, guard, after, kind="handoff", trigger=name, tool=tool)

    @property
    def stages(self) -> Mapping[str, Stage]:
        """The stages by name, in order."""
        return MappingProxyType(self._stages)

    @property
    def edges(self) -> tuple[Edge, ...]:
        """The edges in order, each with one source."""
        return tuple(self._edges)

    @property
    def graph(self) -> Graph:
        """The flow as a whole. Raises `UsageError` if it has a mistake."""
        self._graph = self._graph or Graph(self._stages, self._edges)
        return self._graph

    @property
    def machine(self) -> AsyncMachine:
        """The `transitions` machine that makes the moves."""
        return self.graph.machine

    def diagram(self, **options: Any) -> Any:
        """A picture of the flow. It takes the options of `covo_fsm.diagrams.flow_diagram`."""
        return import_module("covo_fsm.diagrams").flow_diagram(self, **options)

    def seal(self) -> None:
        """Check the flow, and refuse any later change. An agent does this when it is made."""
        self._is_sealed = bool(self.graph)

    def _begin_change(self) -> None:
        if self._is_sealed:
            raise UsageError("an agent has this flow, so it cannot be changed; declare it first")
        self._graph = None

    def _tool(self, given: Any, owner: str) -> Tool:
        if not callable(given):
            raise UsageError(f"{owner} takes a tool or a function, not {given!r:.60}")
        tool = given if isinstance(given, Tool) else from_function(given)
        known = self._tools.setdefault(tool.name, tool)
        if tool.name in self._handoffs or not known.is_same_as(tool):
            raise UsageError(f"{owner}: the flow has another tool named {tool.name!r}")
        return known

    def _add(self, source: Any, dest: str, guard: Any, after: Any, **fields: Any) -> None:
        sources = source if isinstance(source, list | tuple) and source else [source]
        for name in (*sources, dest):
            _check_name(name, "a stage's name")
        for option, given in (("guard", guard), ("after", after)):
            listed = given if isinstance(given, list | tuple) else [given]
            fields[option] = () if given is None else tuple(listed)
            for hook in fields[option]:
                require_takes(hook, 1, f"{option}= of the edge from {source!r} to {dest!r}")
        self._edges += [Edge(source=each, dest=dest, **fields) for each in sources]


def _check_name(name: object, what: str) -> None:
    if not isinstance(name, str) or not name.strip() or len(name) > MAX_NAME:
        raise UsageError(f"{what} is text of 1 to {MAX_NAME} characters, not {name!r:.60}")
