"""The application's flows as SVGs, laid out as the machine is: the stages stand in a column."""

from collections import defaultdict
from html import escape

from covo_fsm import StageChange
from covo_fsm.tracing.page import graph
from covo_fsm.tracing.page.notes import label
from covo_fsm.tracing.recorded_run import RecordedRun

LONGEST_NAME = 18  # characters that fit in a box
GAP = 52
Edges = tuple[tuple[str, str, str], ...]


class _Picture:
    """Elements have numbers for ids, since a stage can have any name."""

    def __init__(self, number: int, edges: Edges) -> None:
        self.id = f"flow{number}"
        self.stages: dict[str, int] = {}
        self.triggers: dict[tuple[int, int], dict[str, None]] = defaultdict(dict)
        self.taken: set[str] = set()
        for source, trigger, dest in edges:
            self.edge(source, trigger, dest)

    def stage(self, name: str) -> str:
        return f"{self.id}-{self.stages.setdefault(name, len(self.stages))}"

    def edge(self, source: str, trigger: str, dest: str) -> str:
        id = f"{self.stage(source)}-{self.stage(dest)}"
        self.triggers[self.stages[source], self.stages[dest]][trigger] = None
        return id

    def draw(self) -> str:
        pitch, parts, routes = graph.HEAD + GAP, [], list[graph.Route]()
        for name, place in self.stages.items():
            shapes = graph.box(_short(name), graph.HEAD)
            box = self._element(self.stage(name), "state", name, shapes)
            parts.append(f'<g transform="translate(0 {place * pitch})">{box}</g>')
        for source, dest in sorted(self.triggers, key=lambda ends: abs(ends[0] - ends[1])):
            names = ", ".join(self.triggers[source, dest])
            if dest == source + 1:
                shapes = graph.straight(_short(names), source * pitch + graph.HEAD, GAP)
            else:
                upper, lower = sorted((source * pitch, dest * pitch))
                upper -= 2 * graph.CORNER * (source == dest)  # room for its two bends
                routes.append(graph.route(upper, lower, routes))
                shapes = graph.detour(_short(names), routes[-1], downward=source <= dest)
            id = f"{self.id}-{source}-{self.id}-{dest}"
            parts.append(self._element(id, "edge", names, shapes))
        height = len(self.stages) * pitch - GAP
        picture = graph.svg(parts, routes, height, "The flow")
        return f'<div id="{self.id}" class="flow" hidden>{picture}</div>'

    def _element(self, id: str, kind: str, tooltip: str, shapes: str) -> str:
        return graph.element(id, kind + " taken" * (id in self.taken), label(tooltip), shapes)


class FlowPictures:
    """One for each different flow. If a run's is not on record, it has the moves that were made."""

    def __init__(self) -> None:
        self._pictures: dict[Edges, _Picture] = {}
        self._by_run: dict[str, _Picture] = {}

    def visit(self, run: RecordedRun, stage: str | None, move: StageChange | None) -> list[str]:
        """The ids to light at a step: of the picture, the stage, and any edge."""
        if stage is None:
            return []
        if run.run_id not in self._by_run:
            edges = run.noted(run.start).flow
            new = _Picture(len(self._pictures), edges)
            self._by_run[run.run_id] = self._pictures.setdefault(edges, new)
        picture = self._by_run[run.run_id]
        lit = [picture.id, picture.stage(stage)]
        if move and move.cause not in ("set_stage", "rewind"):
            trigger = move.trigger + "?" * (move.cause == "unknown")
            lit.append(picture.edge(move.source, trigger, move.dest))
        picture.taken.update(lit)
        return lit

    def draw(self) -> str:
        """All of them, hidden."""
        return "".join(picture.draw() for picture in self._pictures.values())


def _short(name: str) -> str:
    return escape(label(name[:LONGEST_NAME]) + "…" * (len(name) > LONGEST_NAME))
