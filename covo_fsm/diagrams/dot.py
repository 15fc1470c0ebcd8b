"""Diagrams as Graphviz text. Each has its own background, so it reads on any page."""

from collections.abc import Iterator, Sequence
from html import escape
from itertools import pairwise
from urllib.parse import quote

from covo_fsm.diagrams.chart import Chart, Link, Node
from covo_fsm.diagrams.graph import SCOPES, Arrow, Box, Graph, Line
from covo_fsm.diagrams.sequence import Row, lanes_of

INK, FAINT, TAKEN = "#1f2937", "#6b7280", "#15803d"
COLOURS = {"when": FAINT, "guard": "#9a3412", "part": "#7e22ce", "callback": "#1d4ed8"}
COLOURS |= {"trigger": INK, "text": INK, "refusal": "#b91c1c"}
LINK_COLOURS = {"handoff": "#7e22ce", "signal": "#0e7490", "unknown": FAINT, "plain": FAINT}
NODE_STYLES = {
    "start": f'shape=circle, style=filled, fillcolor="{INK}", width=0.16',
    "stage": 'fillcolor="#eef3fb"',
    "tool": 'fillcolor="#eef3fb"',
    "agent": "fillcolor=white, peripheries=2",
    "note": 'style=filled, fillcolor="#fffdf3", color="#c9c2a4"',
    "taken": f'color="{TAKEN}", penwidth=2',
    "current": 'fillcolor="#fde68a", color="#b45309", penwidth=2.5',
}
NOTE = 'border="1" cellpadding="4" bgcolor="#fffdf3" color="#c9c2a4"'
SCOPE_FILLS = ("#f5f7fb", "#e7edf6")
FONT = 'fontname="Helvetica"'
TABLE = '<table border="0" cellspacing="0" cellpadding="3">'
ROW_FILLS = {"note": SCOPE_FILLS[1], "stage": "#fde68a", "denial": "#fee2e2"}
ROW_LINKS = {
    "call": f'color="{INK}"',
    "answer": f'color="{INK}", style=dashed',
    "denial": f'color="{COLOURS["refusal"]}", arrowhead=tee, arrowsize=1.2',
}
ROW_HEIGHT, CHARACTER_WIDTH = 30, 6.7  # in points, for 11-point Courier


def _text(text: str) -> str:
    # Graphviz expands \N and the like even in HTML labels, and some versions trip over "]".
    return escape(text).replace("\\", "\\\\").replace("]", "&#93;")


def _colour(arrow: Arrow) -> str:
    return INK if arrow.count is None else TAKEN if arrow.count else FAINT


def _cell(label: Sequence[Line], colour: str = INK, attributes: str = "") -> str:
    lines = []
    for kind, text in label:
        text = f"<b>{_text(text)}</b>" if kind == "trigger" and colour != FAINT else _text(text)
        lines.append(
            f'<font color="{colour if kind == "trigger" else COLOURS[kind]}">{text}</font>'
        )
    return f'<tr><td align="left" balign="left"{attributes}>{"<br/>".join(lines)}<br/></td></tr>'


def _node(box: Box) -> str:
    title = f'<tr><td><font point-size="16"><b>{box.name}</b></font></td></tr>'
    # Only a cell with a tooltip and a target becomes an element with an id.
    rows = "".join(
        _cell(a.label, _colour(a), f' id="{a.id}" tooltip="{a.trigger}" target="_self"')
        for a in box.internal
    )
    marks = f'class="state taken", color="{TAKEN}", penwidth=2.5' if box.visited else "class=state"
    label = f"{TABLE}{title}{'<hr/>' if rows else ''}{rows}</table>"
    return f'{box.name} [id="state__{box.name}", group=chain, {marks}, label=<{label}>]'


def _scope(graph: Graph, depth: int) -> Iterator[str]:
    yield from (_node(box) for box in graph.boxes if box.depth == depth)
    if depth < len(SCOPES):
        side = "r" if depth else "l"  # the corner that no edge passes
        yield f"subgraph cluster_{depth + 1} {{"
        yield (
            f'  graph [id="scope__{depth + 1}", label="{SCOPES[depth]} scope", margin=12, '
            f'labeljust={side}, labelloc=b, style="rounded,filled", color="#b6c2d2", '
            f'fillcolor="{SCOPE_FILLS[depth]}"]'
        )
        yield from (f"  {line}" for line in _scope(graph, depth + 1))
        yield "}"


def _edge(arrow: Arrow) -> str:
    attributes = [f'id="{arrow.id}"', f'color="{_colour(arrow)}"']
    if arrow.on_main_chain:
        attributes.append("weight=100")
    if arrow.count == 0:
        attributes.append("style=dashed")
    elif arrow.count:
        attributes += ['class="taken"', "penwidth=2.5"]
    elif arrow.on_main_chain:
        attributes.append("penwidth=2.5")
    attributes.append(f"label=<{TABLE}{_cell(arrow.label, _colour(arrow))}</table>>")
    return f"{arrow.source} -> {arrow.dest} [{', '.join(attributes)}]"


def state_dot(graph: Graph) -> str:
    """The main chain runs straight down, inside the boxes of its scopes."""
    return _document(
        "machine",
        "ranksep=0.25, nodesep=0.3",
        f'node [shape=box, style="rounded,filled", fillcolor=white, color="{INK}", margin=0.06]',
        *_scope(graph, 0),
        *map(_edge, graph.arrows),
    )


def _flow_node(node: Node) -> str:
    attributes = [NODE_STYLES[style] for style in (node.kind, node.mark) if style]
    attributes.append(f'class="{node.kind} {node.mark}"'.replace(' "', '"'))
    if node.kind == "stage" and not node.agent:
        attributes.append(f'id="stage__{quote(node.title, safe="")}"')
    label = f"<{_table(node)}>" if node.title else '""'
    return f"{node.id} [{', '.join(attributes)}, label={label}]"


def _table(node: Node) -> str:
    size, side = (12, "left") if node.kind == "note" else (14, "center")
    title = f'<font point-size="{size}" color="{INK}"><b>{_text(node.title)}</b></font>'
    rows = f'<tr><td align="{side}">{title}</td></tr>{_cell(node.lines) if node.lines else ""}'
    return f"{TABLE}{rows}</table>"


def _flow_link(link: Link) -> str:
    colour = LINK_COLOURS.get(link.kind, INK)
    colour = colour if link.count is None else TAKEN if link.count else FAINT
    attributes = [f'color="{colour}"']
    if link.count:
        attributes += ['class="taken"', "penwidth=2.5"]
    if link.kind == "unknown" or link.dest.kind == "agent":
        attributes.append("style=dashed")
    elif link.kind == "tool":
        attributes.append("weight=4")
    if link.is_mutual:
        attributes.append("dir=both")
    if link.label:
        attributes.append(f"label=<{TABLE}{_cell(link.label, colour)}</table>>")
    return f"{link.source.id} -> {link.dest.id} [{', '.join(attributes)}]"


def flow_dot(chart: Chart) -> str:
    """The notes are its caption, since a tall box among the stages would push them apart."""
    lines = [f'node [shape=box, style="rounded,filled", color="{INK}", margin="0.12,0.05"]']
    for number, (agent, nodes) in enumerate(chart.groups.items()):
        boxes = [_flow_node(node) for node in nodes]
        frame = f'subgraph cluster_{number} {{ graph [style=rounded, color="#b6c2d2", margin=12]'
        lines += [frame, *boxes, "}"] if agent else boxes
    lines += map(_flow_link, chart.links)
    if notes := "".join(f"<tr><td {NOTE}>{_table(note)}</td></tr>" for note in chart.notes):
        lines.append(f'label=<<table border="0" cellspacing="8">{notes}</table>>')
    return _document("flow", "ranksep=0.4, nodesep=0.45", *lines)


def _places(lanes: list[str], rows: Sequence[Row]) -> dict[str, float]:
    """Each lane stands far enough from those before it for the text between them."""
    x = {lanes[0]: 0.0}
    for before, lane in pairwise(lanes):
        lengths = [(before, len(before) + len(lane))]
        for row in rows:
            for near, far in ((row.source, row.dest), (row.dest, row.source)):
                if far == lane and near in x:
                    lengths.append((near, len(row.text)))
        x[lane] = max(x[other] + CHARACTER_WIDTH * length + 24 for other, length in lengths)
    return x


def sequence_dot(rows: Sequence[Row]) -> str:
    """Graphviz has no layout for a sequence, so every node is given its place."""
    lanes = lanes_of(rows)
    x = _places(lanes, rows)
    lines = ['node [shape=point, width=0, color=none, label="", fontname="Courier"]']
    for n, lane in enumerate(lanes):
        lines += [
            f'lane{n} [pos="{x[lane]:.0f},0", shape=box, style="rounded,filled", width=1, '
            f'color="{INK}", fillcolor="{SCOPE_FILLS[-1]}", {FONT}, fontsize=14, '
            f"label=<{_text(lane)}>]",
            f'foot{n} [pos="{x[lane]:.0f},{-ROW_HEIGHT * (len(rows) + 1.5):.0f}"]',
            f'lane{n} -> foot{n} [dir=none, color="#b6c2d2"]',
        ]
    for n, row in enumerate(rows):
        y = -ROW_HEIGHT * (n + 1.5)
        middle = (x[row.source] + x[row.dest]) / 2
        lines.append(
            f'text{n} [pos="{middle:.0f},{y + 11:.0f}", id="row__{n}", shape=box, style=filled, '
            f'fillcolor="{ROW_FILLS.get(row.kind, "white")}", margin="0.05,0.02", height=0, '
            f"label=<{_text(row.text)}>]"
        )
        if row.source != row.dest:
            lines += [
                f'from{n} [pos="{x[row.source]:.0f},{y:.0f}"]',
                f'to{n} [pos="{x[row.dest]:.0f},{y:.0f}"]',
                f"from{n} -> to{n} [{ROW_LINKS[row.kind]}]",
            ]
    return _document("sequence", "layout=nop, splines=false, outputorder=edgesfirst", *lines)


def _document(name: str, layout: str, *lines: str) -> str:
    defaults = [
        f'graph [{layout}, bgcolor=white, pad=0.2, {FONT}, fontsize=11, fontcolor="{FAINT}"]',
        f'node [{FONT}, fontsize=11, fontcolor="{INK}"]',
        f"edge [{FONT}, fontsize=11, arrowsize=0.7]",
    ]
    return "\n  ".join([f"digraph {name} {{", *defaults, *lines]) + "\n}\n"
