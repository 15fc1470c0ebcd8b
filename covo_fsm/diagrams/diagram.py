"""A diagram, and the functions that make one."""

from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args

from attrs import field, frozen

from covo_fsm.agent import Agent
from covo_fsm.diagrams import files, images
from covo_fsm.diagrams.chart import Chart
from covo_fsm.diagrams.dot import flow_dot, sequence_dot, state_dot
from covo_fsm.diagrams.graph import HookNames, Move, build_graph
from covo_fsm.diagrams.mermaid import flow_mermaid, sequence_mermaid, state_mermaid
from covo_fsm.diagrams.sequence import build_rows
from covo_fsm.diagrams.tally import Tally
from covo_fsm.errors import UsageError
from covo_fsm.flows import Flow
from covo_fsm.machine.events import AgentEvent
from covo_fsm.machine.follow import follow, read_trace
from covo_fsm.rules.declaring import Rule
from covo_fsm.rules.rulebook import Rulebook
from covo_fsm.tools.definition import Tool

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
MARKDOWN = (".md", ".markdown", ".mdown", ".mkd", ".mdx", ".qmd", ".rmd")


@frozen
class Diagram:
    """A picture, as `mermaid` and as `dot` text. It shows itself in a notebook."""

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

    def inject(
        self, path: File, format: Format | None = None, *, block: str = "", check: bool = False
    ) -> bool:
        """Fill a marked block of a Markdown file, and return whether it was stale.

        The format is Mermaid by default, or DOT. `block` is the name in the marker, if it has one.
        With `check`, nothing is written.
        """
        path, format = Path(path), format or "mermaid"
        if format not in ("mermaid", "dot"):
            raise UsageError(f"a Markdown block holds mermaid or dot, not {format}")
        if path.suffix.lower() not in MARKDOWN:
            raise UsageError(f"{path} is not Markdown, whose names end in {', '.join(MARKDOWN)}")
        old = files.read(path)
        code = f"```{format}\n{self.render(format).decode()}```"
        new = files.with_block(old, block, code, str(path))
        if new != old and not check:
            files.replace(path, new)
        return new != old

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        try:
            return {"image/svg+xml": self.render("svg").decode()}
        except UsageError:  # no Graphviz; JupyterLab draws Mermaid itself
            return {"text/markdown": f"```mermaid\n{self.mermaid}```"}


def flow_diagram(
    subject: Flow | Agent[Any, Any],
    *,
    trace: Trace | None = None,
    rules: Iterable[Rule] = (),
    current: str | None = None,
) -> Diagram:
    """A flow's stages and edges, with the rules beside them.

    Args:
        subject: A flow; or an agent, which adds its own tools and rules. It is opened, and left
            open. If it has no flow, the picture is of its tools and the rules between them.
        trace: Events, or the path of a JSON Lines file. Its moves and refusals are counted.
        rules: To show as well.
        current: A stage to light.
    """
    flow: Flow | None
    tools: Iterable[Tool] = ()
    if isinstance(subject, Agent):
        subject.reachable_tools_sync()  # an extension's tools are known once it is open
        flow, tools, rules = subject.config.flow, subject.tools, [*subject.config.rules, *rules]
    elif isinstance(subject, Flow):
        flow = subject
    else:
        raise UsageError(f"expected a Flow or an Agent, not a {type(subject).__name__}")
    if current is not None and not (flow and current in flow.stages):
        stages = flow.graph.listed if flow else "The agent has no flow"
        raise UsageError(f"there is no stage {current!r:.80}. {stages}")
    tally = None if trace is None else Tally(event for event, _, _ in _moves(trace))
    chart = Chart(flow, tools, Rulebook(rules), tally, current)
    return Diagram(flow_mermaid(chart), flow_dot(chart))


def state_diagram(
    agent: Agent[Any, Any] | HookNames | None = None,
    *,
    trace: Trace | None = None,
    view: View = "compact",
) -> Diagram:
    """The machine's states and edges, with an agent's hooks and the path that a trace took.

    An agent is opened, and left open; async code may pass `await agent.hook_names()` in its place.
    A trace is a list of events, or the path of a JSON Lines file.

    The "full" `view` adds each edge's rule, and the history's edges and the custom ones.
    """
    full = _is_full(view)
    hooks = agent.hook_names_sync() if isinstance(agent, Agent) else agent
    if not isinstance(hooks, Mapping | None):
        raise UsageError(f"expected an Agent or its hook_names(), not a {type(agent).__name__}")
    graph = build_graph(full, hooks or {}, None if trace is None else _moves(trace))
    return Diagram(state_mermaid(graph), state_dot(graph))


def sequence_diagram(
    trace: Trace, *, view: View = "compact", agent: Agent[Any, Any] | None = None
) -> Diagram:
    """A trace's events in order, between the user, the approver, the agents, models and tools.

    A sub-agent has a lane if its own events are in the trace, or if its caller is given as `agent`.

    The "full" `view` has the history's events and the custom ones too.
    """
    tools = agent.reachable_tools_sync() if agent else ()
    subagents = {tool.name for tool in tools if tool.agent is not None}
    rows = build_rows(_is_full(view), _moves(trace), subagents)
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
