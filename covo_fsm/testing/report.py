"""What a check that has passed went through."""

from collections import Counter
from collections.abc import Iterable

from attrs import field, fields, frozen

from covo_fsm.machine.events import AgentEnd, AgentEvent, StageChange, ToolExecutionStart


@frozen
class Report:
    """What a check exercised. Each field counts by name.

    Attributes:
        runs: The runs, by how they ended.
        tools: The calls that started. The kit's own tools are named `kit_*`.
        edges: The edges of the engine's table, by their event, and a flow's, as "source -> dest".
        hooks: The phases whose hooks were called.
        faults: The faults that struck, by kind.
    """

    runs: Counter[str] = field(factory=Counter)
    tools: Counter[str] = field(factory=Counter)
    edges: Counter[str] = field(factory=Counter)
    hooks: Counter[str] = field(factory=Counter)
    faults: Counter[str] = field(factory=Counter)

    def count(self, events: Iterable[AgentEvent]) -> None:
        """Add the runs, tools and edges that these events show."""
        for event in events:
            self.edges[str(event.type)] += 1
            if isinstance(event, StageChange):
                self.edges[f"{event.source} -> {event.dest}"] += 1
            elif isinstance(event, ToolExecutionStart):
                self.tools[event.name] += 1
            elif isinstance(event, AgentEnd):
                self.runs[event.status] += 1

    def __str__(self) -> str:
        lines = []
        for part in fields(Report):
            counts = sorted(getattr(self, part.name).items())
            listed = ", ".join(f"{name} ({count})" for name, count in counts)
            lines.append(f"{part.name}: {listed or 'none'}")
        return "\n".join(lines)
