"""A diagram, and the functions that make one."""

from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args

from attrs import field, frozen

from covo_fsm.agent import Agent
from covo_fsm.diagrams import files, images
from covo_fsm.diagrams.dot import sequence_dot, state_dot
from covo_fsm.diagrams.graph import HookNames, Move, build_graph
from covo_fsm.diagrams.mermaid import sequence_mermaid, state_mermaid
from covo_fsm.diagrams.sequence import build_rows
from covo_fsm.errors import UsageError
from covo_fsm.machine.events import AgentEvent
from covo_fsm.machine.follow import follow, read_trace

Format = Literal["mermaid", "dot", "svg", "png"]
View = Literal["compact", "full"]
File = str | PathLike[str]
Trace = File | Iterable[AgentEvent]

SUFFIXES: dict[str, Format] = {
    ".mmd": "mermaid",
    ".mermaid": "mermaid",
    ".dot": "dot",
    ".gv": "dot",
    ".svg": "svg",
    ".png": "png",
}


@frozen
class Diagram:
    """A picture, as Mermaid and as DOT text. It shows itself in a notebook."""

    mermaid: str = field(repr=False)
    dot: str = field(repr=False)

    def render(self, format: Format) -> bytes:
        """The content of a file in this format. SVG and PNG need the `diagrams` extra."""
        match format:
            case "mermaid":
                return self.mermaid.encode()
            case "dot":
                return self.dot.encode()
            case "svg":
                return images.svg(self.dot)
            case "png":
                return images.png(self.dot)
        raise UsageError(f"the format is one of {', '.join(get_args(Format))}, not {format!r}")

    def save(self, path: File, format: Format | None = None, *, check: bool = False) -> bool:
        """Write a file, in its suffix's format by default, and return whether it was stale.

        With `check`, nothing is written.
        """
        path = Path(path)
        if (format := format or SUFFIXES.get(path.suffix.lower())) is None:
            raise UsageError(f"give a format, or end {path} with one of {', '.join(SUFFIXES)}")
        if check and format == "png":
            raise UsageError("a PNG cannot be checked: it differs from one Graphviz to the next")
        old = files.read(path).replace(b"\r\n", b"\n") if path.exists() else b""
        if format == "svg":
            stale = not images.is_svg_of(self.dot, old)
        else:
            stale = format == "png" or old != self.render(format)
        if stale and not check:
            files.replace(path, self.render(format))
        return stale

    def inject(self, path: File, format: Format | None = None, *, check: bool = False) -> bool:
        """Fill the marked block of a Markdown file, and return whether it was stale.

        The format is Mermaid by default, or DOT. With `check`, nothing is written.
        """
        path, format = Path(path), format or "mermaid"
        if format not in ("mermaid", "dot"):
            raise UsageError(f"a Markdown block holds mermaid or dot, not {format}")
        old = files.read(path)
        new = files.with_block(old, f"```{format}\n{self.render(format).decode()}```", str(path))
        if new != old and not check:
            files.replace(path, new)
        return new != old

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        try:
            return {"image/svg+xml": self.render("svg").decode()}
        except UsageError:  # no Graphviz; JupyterLab draws Mermaid itself
            return {"text/markdown": f"```mermaid\n{self.mermaid}```"}


def state_diagram(
    agent: Agent[Any, Any] | HookNames | None = None,
    *,
    trace: Trace | None = None,
    view: View = "compact",
) -> Diagram:
    """The machine's states and edges, with an agent's hooks and the path that a trace took.

    An agent is opened, and left open; async code may pass `await agent.hook_names()` in its place.
    A trace is a list of events, or the path of a JSON Lines file.
    """
    full = _is_full(view)
    hooks = agent.hook_names_sync() if isinstance(agent, Agent) else agent
    if not isinstance(hooks, Mapping | None):
        raise UsageError(f"expected an Agent or its hook_names(), not a {type(agent).__name__}")
    graph = build_graph(full, hooks or {}, None if trace is None else _moves(trace))
    return Diagram(state_mermaid(graph), state_dot(graph))


def sequence_diagram(trace: Trace, *, view: View = "compact") -> Diagram:
    """A trace's events in order, as arrows between the agent, its model and its tools."""
    rows = build_rows(_is_full(view), _moves(trace))
    return Diagram(sequence_mermaid(rows), sequence_dot(rows))


def _is_full(view: View) -> bool:
    if view not in get_args(View):
        raise UsageError(f"the view is compact or full, not {view!r}")
    return view == "full"


def _moves(trace: Trace) -> Iterator[Move]:
    events = read_trace(trace) if isinstance(trace, str | PathLike) else enumerate(trace, 1)
    moves = follow(events, must_end=False)  # a crashed run is worth drawing too
    if (first := next(moves, None)) is None:
        raise UsageError("the trace has no events")
    yield first
    yield from moves
