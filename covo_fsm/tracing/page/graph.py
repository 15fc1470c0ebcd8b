"""The machine as an SVG that fits a side panel, laid out without Graphviz.

The states stand in a column, in the machine's order. An edge to the next state runs straight down,
and any other takes a lane beside the column.
"""

from collections.abc import Iterator
from html import escape
from typing import NamedTuple

from covo_fsm.diagrams import ASIDES, Arrow, Box, Graph
from covo_fsm.machine import SILENT

HALF_WIDTH, HEAD, LINE, GAP, LANE, CORNER, MARGIN = 80, 30, 17, 38, 22, 8, 6
LEFT, RIGHT = -1, 1


class Route(NamedTuple):
    """Where an edge runs: between which heights, on which side, and how far out."""

    upper: int
    lower: int
    side: int
    lane: int


def draw(graph: Graph) -> str:
    """The picture, with the element ids of `covo-fsm diagram`. The page's style colours it."""
    tops, parts, y = {}, [], 0
    for box in graph.boxes:
        height, markup = _box(box, y)
        tops[box.name] = y
        parts.append(markup)
        y += height
        parts += (_straight(a, y) for a in graph.arrows if a.on_main_chain and a.source == box.name)
        y += GAP
    routes: list[Route] = []
    detours = (arrow for arrow in graph.arrows if not arrow.on_main_chain)
    for arrow in sorted(detours, key=lambda a: abs(tops[a.source] - tops[a.dest])):
        upper, lower = sorted((tops[arrow.source], tops[arrow.dest]))
        routes.append(_route(upper, lower, routes))
        parts.append(_detour(arrow, routes[-1], downward=tops[arrow.source] == upper))
    reach = HALF_WIDTH + LANE * max(route.lane for route in routes) + 4 * MARGIN
    view = f"{-reach} {-MARGIN} {2 * reach} {y - GAP + 2 * MARGIN}"
    return f'<svg viewBox="{view}" role="img" aria-label="The state machine">{"".join(parts)}</svg>'


def _box(box: Box, top: int) -> tuple[int, str]:
    lines = [[a] for a in box.internal if a.trigger not in ASIDES | SILENT]
    if asides := [a for a in box.internal if a.trigger in ASIDES]:
        lines.append(asides)
    height = HEAD + LINE * len(lines) + (3 if lines else 0)
    inside = (part for n, line in enumerate(lines) for part in _line(line, HEAD - 2 + n * LINE))
    return height, (
        f'<g transform="translate(0 {top})">'
        f'<g id="state__{box.name}" class="state{" taken" if box.visited else ""}">'
        f'<rect x="{-HALF_WIDTH}" width="{2 * HALF_WIDTH}" height="{height}" rx="{CORNER}"/>'
        f'<text y="{HEAD / 2}">{box.name}</text></g>{"".join(inside)}</g>'
    )


def _line(arrows: list[Arrow], y: int) -> Iterator[str]:
    width = 2 * (HALF_WIDTH - MARGIN) / len(arrows)
    for n, arrow in enumerate(arrows):
        x = MARGIN - HALF_WIDTH + n * width
        yield _edge(
            arrow,
            f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{LINE - 1}" rx="4"/>'
            f'<text x="{x + width / 2:.1f}" y="{y + LINE // 2}">'
            f"{arrow.trigger.removeprefix('history_')}</text>",
        )


def _straight(arrow: Arrow, y: int) -> str:
    return _edge(
        arrow,
        f'<path d="M0 {y}v{GAP - 6}"/>'
        f'<polygon points="0,{y + GAP} -4,{y + GAP - 7} 4,{y + GAP - 7}"/>'
        f'<text class="beside" x="7" y="{y + GAP / 2 - 2}">{arrow.trigger}</text>',
    )


def _route(upper: int, lower: int, shorter: list[Route]) -> Route:
    """The side with the fewest crossings, and there the first lane outside the shorter edges."""
    choices = []
    for side in (LEFT, RIGHT):
        beside = [r for r in shorter if r.side == side and r.upper < lower and upper < r.lower]
        crossings = sum(r.upper < upper or lower < r.lower for r in beside)
        choices.append((crossings, 1 + max((r.lane for r in beside), default=0), side))
    _, lane, side = min(choices)
    return Route(upper, lower, side, lane)


def _detour(arrow: Arrow, route: Route, downward: bool) -> str:
    side = route.side
    spread = 9 * (route.lane - 2)  # outer lanes also meet their boxes further out
    upper, lower = route.upper + HEAD // 2 + 3 - spread, route.lower + HEAD // 2 + spread + 3
    start, end, turn = (upper, lower, CORNER) if downward else (lower, upper, -CORNER)
    wall, x = side * HALF_WIDTH, side * (HALF_WIDTH + LANE * route.lane)
    bend, neck = x - side * CORNER, wall + side * 7
    return _edge(
        arrow,
        f'<path d="M{wall} {start}H{bend}Q{x} {start} {x} {start + turn}V{end - turn}'
        f'Q{x} {end} {bend} {end}H{neck}"/>'
        f'<polygon points="{wall},{end} {neck},{end - 4} {neck},{end + 4}"/>'
        f'<text transform="translate({x + side * 10} {(upper + lower) / 2}) rotate({side * 90})">'
        f"{arrow.trigger}</text>",
    )


def _edge(arrow: Arrow, shapes: str) -> str:
    classes = "edge" + " internal" * (arrow.source == arrow.dest) + " taken" * bool(arrow.count)
    tooltip = escape("\n".join(line.text for line in arrow.label))
    return f'<g id="{arrow.id}" class="{classes}"><title>{tooltip}</title>{shapes}</g>'
