"""Diagrams as Mermaid text, in ASCII. Text colours are left to the page's light or dark theme."""

import re
from collections.abc import Iterable, Iterator, Sequence

from covo_fsm.diagrams.chart import Chart, Node
from covo_fsm.diagrams.graph import SCOPES, Box, Graph, Line
from covo_fsm.diagrams.sequence import Row, lanes_of

# Labels are read as Mermaid, then Markdown, then HTML, so only what is inert in all three stays
# as it is. Even in quotes, "direction LR" is a statement and "www." starts a link.
SPECIAL = re.compile(
    r"[^\w ()\[\]/,]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]|(?<=direction) |^ | $", re.ASCII
)
TAKEN = "stroke:#1f9d55,stroke-width:3px"
CLASSES = {
    "scope": "fill:#8881,stroke:#888",
    "frame": "fill:none,stroke:none",
    "start": "fill:#888,stroke:#888",
    "note": "fill:#8881,stroke:#8888,text-align:left",
    "taken": TAKEN,
    "current": "fill:#f59e0b66,stroke:#d97706,stroke-width:3px",
}
LINK_STYLES = {"handoff": "stroke:#a855f7", "signal": "stroke:#0ea5c6", "unknown": "stroke:#888"}
ROW_LINKS = {"call": "->>", "answer": "-->>", "denial": "-x"}
ROW_FILLS = {"denial": "rgba(239, 68, 68, 0.2)", "stage": "rgba(245, 158, 11, 0.3)"}
SHAPES = {"start": "(({}))", "agent": "[[{}]]", "note": "[{}]"}
# With a curve that misses the points of its layout, Mermaid piles labels on each other.
FLOWCHART = '%%{init: {"flowchart": {"wrappingWidth": 600, "curve": "catmullRom"}}}%%\n'


def _text(text: str) -> str:
    return SPECIAL.sub(lambda match: f"#{ord(match[0])};", text)


def _label(lines: Iterable[Line], is_bold: bool = True) -> str:
    """A Markdown string, which has line breaks and bold text with no HTML."""
    texts = (
        f"**{_text(text)}**" if kind == "trigger" and is_bold else _text(text)
        for kind, text in lines
    )
    return '"`' + "\n".join(texts) + '`"'


def _node(box: Box) -> str:
    lines = [Line("trigger", box.name)]
    for arrow in box.internal:
        texts = [line.text for line in arrow.label]
        lines += (Line("text", text) for text in (texts if texts[2:] else [" ".join(texts)]))
    return f"{box.name}({_label(lines)})"


def _scope(graph: Graph, depth: int) -> Iterator[str]:
    yield from (_node(box) for box in graph.boxes if box.depth == depth)
    if depth < len(SCOPES):
        yield f'subgraph scope{depth + 1} ["{SCOPES[depth]} scope"]'
        yield from (f"  {line}" for line in _scope(graph, depth + 1))
        yield "end"


def state_mermaid(graph: Graph) -> str:
    """A flowchart, since a `stateDiagram` cannot mark single edges."""
    lines = list(_scope(graph, 0))
    for arrow in graph.arrows:
        link = "-.->" if arrow.count == 0 else "==>" if arrow.on_main_chain else "-->"
        lines.append(f"{arrow.source} {link}|{_label(arrow.label, arrow.count != 0)}| {arrow.dest}")
    lines.append(f"classDef scope {CLASSES['scope']}")
    lines.append(f"class {','.join(f'scope{n + 1}' for n in range(len(SCOPES)))} scope")
    lines += (f"style {box.name} {TAKEN}" for box in graph.boxes if box.visited)
    lines += (f"linkStyle {n} {TAKEN}" for n, arrow in enumerate(graph.arrows) if arrow.count)
    return FLOWCHART + _document("flowchart TB", lines)


def _flow_node(node: Node) -> str:
    label = _label([Line("trigger", node.title), *node.lines]) if node.title else '" "'
    return node.id + SHAPES.get(node.kind, "({})").format(label)


def flow_mermaid(chart: Chart) -> str:
    """A flowchart. All but the notes is in one frame, so that they stand beside it."""
    notes = chart.notes
    lines = []
    for number, (agent, nodes) in enumerate(chart.groups.items()):
        boxes = [_flow_node(node) for node in nodes]
        frame = [f'subgraph agent{number} [" "]', *boxes, "end", f"class agent{number} scope"]
        lines += frame if agent else boxes
    for link in chart.links:
        is_quiet = link.kind == "unknown" or link.dest.kind == "agent"
        arrow = "-.->" if is_quiet else "<-->" if link.is_mutual else "-->"
        label = f"|{_label(link.label, link.count != 0)}|" if link.label else ""
        lines.append(f"{link.source.id} {arrow}{label} {link.dest.id}")
    if lines and notes:
        lines = ['subgraph flow [" "]', "direction TB", *lines, "end", "class flow frame"]
    if notes:  # Mermaid puts the first frame on the right
        column = " ~~~ ".join(map(_flow_node, notes))
        lines[:0] = ['subgraph notes [" "]', "direction TB", column, "end", "class notes frame"]
    lines += (f"classDef {name} {style}" for name, style in CLASSES.items())
    for node in chart.nodes:
        lines += (f"class {node.id} {name}" for name in (node.kind, node.mark) if name in CLASSES)
    for number, link in enumerate(chart.links, len(notes[1:])):  # the notes' own links come first
        if style := TAKEN if link.count else link.count is None and LINK_STYLES.get(link.kind):
            lines.append(f"linkStyle {number} {style}")
    return FLOWCHART + _document("flowchart TB", lines)


def sequence_mermaid(rows: Sequence[Row]) -> str:
    """A `sequenceDiagram`."""
    ids = {lane: f"lane{number}" for number, lane in enumerate(lanes_of(rows))}
    lines = [f"participant {id} as {_text(lane)}" for lane, id in ids.items()]
    for source, dest, kind, text in rows:
        if source == dest:
            line = f"Note over {ids[source]}: {_text(text)}"
        else:
            line = f"{ids[source]}{ROW_LINKS[kind]}{ids[dest]}: {_text(text)}"
        lines += [f"rect {ROW_FILLS[kind]}", line, "end"] if kind in ROW_FILLS else [line]
    settings = '%%{init: {"sequence": {"noteMargin": 16}}}%%\n'
    return settings + _document("sequenceDiagram", lines)


def _document(kind: str, lines: Sequence[str]) -> str:
    return "\n".join([kind, *lines]).replace("\n", "\n  ") + "\n"
