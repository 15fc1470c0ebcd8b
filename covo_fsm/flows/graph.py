"""A whole flow: checked, indexed, and built into a `transitions` machine."""

from collections.abc import Awaitable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from covo_fsm.errors import UsageError
from covo_fsm.flows.parts import STAY, Edge, Stage
from covo_fsm.hooks.chain import Hook
from covo_fsm.machine.ordered import OrderedMachine
from covo_fsm.tools.collection import Tools


class Mover(Protocol):
    """The machine's model, for one move. With no `edge`, it is the move of an unknown outcome."""

    state: str

    async def holds(self, edge: Edge | None) -> bool:
        """The condition: whether this is the edge to take."""

    async def store(self, dest: str) -> None:
        """Before the state changes."""

    async def announce(self, edge: Edge | None) -> None:
        """After it has."""


class Graph:
    """Making one raises `UsageError` for a mistake in the flow.

    Attributes:
        initial: The name of the first stage.
        tools: All tools of the flow.
        offers: For each stage, its tools and those of the edges that leave it.
        leaving: For each stage, the edges that leave it, by trigger.
        movers: The names of the tools that are on any edge.
    """

    def __init__(self, stages: Mapping[str, Stage], edges: Sequence[Edge]) -> None:
        if not stages:
            raise UsageError("a flow needs a stage")
        self.stages = dict(stages)
        self.initial = next(iter(stages))
        self.leaving: dict[str, dict[str, list[Edge]]] = {name: {} for name in stages}
        offers = {name: {t.name: t for t in stage.tools} for name, stage in stages.items()}
        for edge in edges:
            self._add(edge)
            if edge.tool:
                offers[edge.source][edge.trigger] = edge.tool
        self.offers = {name: tuple(tools.values()) for name, tools in offers.items()}
        self.tools = Tools({t.name: t for tools in self.offers.values() for t in tools}.values())
        self.movers = frozenset(edge.trigger for edge in edges if edge.tool)
        for edge in edges:
            if not edge.tool and edge.trigger in self.tools:
                raise UsageError(f"{edge}: a signal cannot have the name of a tool")
        self._require_reachable()
        self.machine = self._build()

    def _add(self, edge: Edge) -> None:
        for name in (edge.source, edge.dest, *{edge.unknown} - {STAY}):
            if name not in self.stages:
                raise UsageError(f"{edge}: there is no stage {name!r}. {self.listed}")
        earlier = self.leaving[edge.source].setdefault(edge.trigger, [])
        if any(each.unknown != edge.unknown for each in earlier):
            raise UsageError(
                f"{edge}: another edge of that tool has unknown={earlier[0].unknown!r}"
            )
        # Only a `when` takes a tool's `False`, so there such an edge can come last.
        if any(each.when is None for each in earlier) and not (edge.when and edge.tool):
            raise UsageError(f"{edge} can never be taken, since an earlier one has no when=")
        earlier.append(edge)

    @property
    def listed(self) -> str:
        """The stages, for an error's message."""
        return f"The stages: {', '.join(self.stages):.2000}"

    def after_unknown(self, stage: str, tool: str) -> str | None:
        """Where a call leads from a stage if its outcome is unknown; `None` if it stays."""
        edges = self.leaving.get(stage, {}).get(tool)
        return edges[0].unknown if edges and edges[0].unknown != STAY else None

    def _require_reachable(self) -> None:
        reached, queue = {self.initial}, [self.initial]
        for name in queue:
            edges = (edge for each in self.leaving[name].values() for edge in each)
            new = {dest for edge in edges for dest in (edge.dest, edge.unknown)} - reached - {STAY}
            reached |= new
            queue += new
        for name in self.stages:
            if name not in reached:
                raise UsageError(f"no edge leads from {self.initial!r} to the stage {name!r}")

    def _build(self) -> OrderedMachine:
        machine = OrderedMachine(list(self.stages))
        for source, by_trigger in self.leaving.items():
            for trigger, edges in by_trigger.items():
                ways: list[tuple[Edge | None, str]] = [(edge, edge.dest) for edge in edges]
                if edges[0].unknown != STAY:
                    ways.append((None, edges[0].unknown))
                for edge, dest in ways:
                    steps: Any = {
                        "conditions": partial(_holds, edge),
                        "before": _store,
                        "after": partial(_announce, edge),
                    }
                    machine.add_transition(trigger, source, dest, **steps)
        return machine

    def guards(self, stage: str | None, trigger: str) -> list[Hook]:
        """The guards of a trigger's edges from a stage, in order, and each once."""
        edges = self.leaving.get(stage or "", {}).get(trigger, ())
        guards = [guard for edge in edges for guard in edge.guard]
        return [guard for place, guard in enumerate(guards) if guard not in guards[:place]]

    async def move(self, mover: Mover, trigger: str) -> bool:
        """Have the machine take the first edge that holds. Returns whether one did."""
        if trigger not in self.leaving.get(mover.state, ()):
            return False
        event: Any = self.machine.events[trigger]
        return bool(await event.trigger(mover))


def _holds(edge: Edge | None, fired: Any) -> Awaitable[bool]:
    mover: Mover = fired.model
    return mover.holds(edge)


def _store(fired: Any) -> Awaitable[None]:
    mover: Mover = fired.model
    return mover.store(fired.transition.dest)


def _announce(edge: Edge | None, fired: Any) -> Awaitable[None]:
    mover: Mover = fired.model
    return mover.announce(edge)
