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
    for state in graph.boxes:
        height, markup = _state(state, y)
        tops[state.name] = y
        parts.append(markup)
        y += height
        onward = (a for a in graph.arrows if a.on_main_chain and a.source == state.name)
        parts += (_edge(arrow, straight(arrow.trigger, y, GAP)) for arrow in onward)
        y += GAP
    routes: list[Route] = []
    detours = (arrow for arrow in graph.arrows if not arrow.on_main_chain)
    for arrow in sorted(detours, key=lambda a: abs(tops[a.source] - tops[a.dest])):
        upper, lower = sorted((tops[arrow.source], tops[arrow.dest]))
        routes.append(route(upper, lower, routes))
        parts.append(_edge(arrow, detour(arrow.trigger, routes[-1], tops[arrow.source] == upper)))
    return svg(parts, routes, y - GAP, "The state machine")


def svg(parts: list[str], routes: list[Route], height: int, name: str) -> str:
    """A picture that has room for these routes."""
    reach = HALF_WIDTH + LANE * max([2, *(each.lane for each in routes)]) + 4 * MARGIN
    view = f"{-reach} {-2 * MARGIN} {2 * reach} {height + 4 * MARGIN}"
    return f'<svg viewBox="{view}" role="img" aria-label="{name}">{"".join(parts)}</svg>'


def box(text: str, height: int) -> str:
    """A state's shapes. Here and below, `text` is markup."""
    return (
        f'<rect x="{-HALF_WIDTH}" width="{2 * HALF_WIDTH}" height="{height}" rx="{CORNER}"/>'
        f'<text y="{HEAD / 2}">{text}</text>'
    )


def _state(state: Box, top: int) -> tuple[int, str]:
    lines = [[a] for a in state.internal if a.trigger not in ASIDES | SILENT]
    if asides := [a for a in state.internal if a.trigger in ASIDES]:
        lines.append(asides)
    height = HEAD + LINE * len(lines) + (3 if lines else 0)
    inside = (part for n, line in enumerate(lines) for part in _line(line, HEAD - 2 + n * LINE))
    classes = "state" + " taken" * state.visited
    frame = element(f"state__{state.name}", classes, state.name, box(state.name, height))
    return height, f'<g transform="translate(0 {top})">{frame}{"".join(inside)}</g>'


def _line(arrows: list[Arrow], y: int) -> Iterator[str]:
    width = 2 * (HALF_WIDTH - MARGIN) / len(arrows)
    for n, arrow in enumerate(arrows):
        x = MARGIN - HALF_WIDTH + n * width
        yield _edge(
            arrow,
            f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{LINE - 1}" rx="4"/>'
            f'<text x="{x + width / 2:.1f}" y="{y + LINE // 2}">'
            f"{arrow.trigger.removeprefix('history_').removesuffix('_change')}</text>",
        )


def straight(text: str, y: int, length: int) -> str:
    """The shapes of an edge to the next state."""
    tip = y + length
    return (
        f'<path d="M0 {y}v{length - 6}"/><polygon points="0,{tip} -4,{tip - 7} 4,{tip - 7}"/>'
        f'<text class="beside" x="7" y="{y + length / 2 - 2}">{text}</text>'
    )


def route(upper: int, lower: int, shorter: list[Route]) -> Route:
    """The side with the fewest crossings, and there the first lane outside the shorter edges."""
    choices = []
    for side in (LEFT, RIGHT):
        beside = [r for r in shorter if r.side == side and r.upper < lower and upper < r.lower]
        crossings = sum(r.upper < upper or lower < r.lower for r in beside)
        choices.append((crossings, 1 + max((r.lane for r in beside), default=0), side))
    _, lane, side = min(choices)
    return Route(upper, lower, side, lane)


def detour(text: str, route: Route, downward: bool) -> str:
    """The shapes of any other edge."""
    side = route.side
    spread = min(9, 9 * (route.lane - 2))  # outer lanes also meet their boxes further out
    upper, lower = route.upper + HEAD // 2 + 3 - spread, route.lower + HEAD // 2 + spread + 3
    start, end, turn = (upper, lower, CORNER) if downward else (lower, upper, -CORNER)
    wall, x = side * HALF_WIDTH, side * (HALF_WIDTH + LANE * route.lane)
    bend, neck = x - side * CORNER, wall + side * 7
    return (
        f'<path d="M{wall} {start}H{bend}Q{x} {start} {x} {start + turn}V{end - turn}'
        f'Q{x} {end} {bend} {end}H{neck}"/>'
        f'<polygon points="{wall},{end} {neck},{end - 4} {neck},{end + 4}"/>'
        f'<text transform="translate({x + side * 10} {(upper + lower) / 2}) rotate({side * 90})">'
        f"{text}</text>"
    )


def _edge(arrow: Arrow, shapes: str) -> str:
    classes = "edge" + " internal" * (arrow.source == arrow.dest) + " taken" * bool(arrow.count)
    return element(arrow.id, classes, "\n".join(line.text for line in arrow.label), shapes)


def element(id: str, classes: str, tooltip: str, shapes: str) -> str:
    """A state or an edge that the page's script can light."""
    return f'<g id="{id}" class="{classes}"><title>{escape(tooltip)}</title>{shapes}</g>'
