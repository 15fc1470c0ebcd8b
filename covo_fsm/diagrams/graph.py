"""What a state diagram shows, whatever its format."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from attrs import frozen

from covo_fsm._support.terminal import printable
from covo_fsm.machine import MACHINE, table
from covo_fsm.machine.dispatch import Edge
from covo_fsm.machine.events import AgentEvent, EventType
from covo_fsm.machine.table import SILENT, Row

HookNames = Mapping[str, Sequence[str]]
Move = tuple[AgentEvent, str, str]

# The boxes around the states of depth 1 and 2. Inside a turn, message and tool are their own.
SCOPES = table.SCOPES["turn"]
# These fit almost anywhere, and so say nothing about the order of a run.
ASIDES = frozenset({EventType.HISTORY_APPEND, EventType.HISTORY_REPLACE, EventType.CUSTOM})
# An agent's parts that are not in the table: those that run before an edge's guards, and after.
BEFORE_GUARDS = {"message_start": ("transform_context",)}
AFTER_GUARDS = {"tool_execution_start": ("middleware",)}
LONGEST_NAME = 80


class Line(NamedTuple):
    """One line of a label."""

    kind: Literal["trigger", "when", "guard", "part", "callback", "text", "refusal"]
    text: str


@frozen
class Arrow:
    """The edge from `source` to `dest` on `trigger`, with the lines of its `label`.

    `count` is how often a trace took it, if a trace can tell.
    """

    source: str
    trigger: str
    dest: str
    label: tuple[Line, ...]
    count: int | None

    @property
    def id(self) -> str:
        """Its name in a picture."""
        return f"edge__{self.source}__{self.trigger}__{self.dest}"

    @property
    def on_main_chain(self) -> bool:
        """Whether it leads from a state to the next in the machine's order."""
        return (self.source, self.dest) in pairwise(MACHINE.states)


@frozen
class Box:
    """A state, with the `internal` edges that stay in it, and whether a trace has `visited` it.

    `depth` counts the scopes drawn around it.
    """

    name: str
    depth: int
    internal: tuple[Arrow, ...]
    visited: bool


@frozen
class Graph:
    """The states as `boxes`, and as `arrows` the edges that lead from one to another."""

    boxes: tuple[Box, ...]
    arrows: tuple[Arrow, ...]


def shown(name: str) -> str:
    """A name from a user or a model as one short line, in characters that XML can hold."""
    short = name if len(name) <= LONGEST_NAME else name[:LONGEST_NAME] + "..."
    return printable(short).replace("\ufffe", "\\ufffe").replace("\uffff", "\\uffff")


def counted(text: str, count: int) -> str:
    """Text, with how often it happened."""
    return f"{text} \N{MULTIPLICATION SIGN}{count}"


def build_graph(full: bool, hooks: HookNames, moves: Iterable[Move] | None) -> Graph:
    """Read the machine, `full` or compact, and add an agent's hooks and the counts of `moves`."""
    counts = Counter((source, str(event.type), dest) for event, source, dest in moves or ())
    arrows = []
    for trigger, edge in _edges():
        key = (str(edge.source), trigger, str(edge.dest or edge.source))
        count = None if moves is None or trigger in SILENT else counts[key]
        hooked = any(hooks.get(name) for name in edge.row.guards + edge.row.callbacks)
        if full or trigger not in ASIDES or hooked or count:
            arrows.append(Arrow(*key, tuple(_label(edge.row, full, hooks, count)), count))
    visited = {state for source, _, dest in counts for state in (source, dest)}
    boxes = (
        Box(
            name,
            min(len(scopes), len(SCOPES)),
            tuple(arrow for arrow in arrows if arrow.source == arrow.dest == name),
            name in visited,
        )
        for name, scopes in table.SCOPES.items()
    )
    return Graph(tuple(boxes), tuple(arrow for arrow in arrows if arrow.source != arrow.dest))


def _edges() -> Iterator[tuple[str, Edge]]:
    triggers: Mapping[str, Any] = MACHINE.events
    for state in sorted(MACHINE.states):  # in this order, Mermaid draws no crossing
        for name, trigger in triggers.items():
            yield from ((name, edge) for edge in trigger.transitions.get(state, ()))


def _label(row: Row, full: bool, hooks: HookNames, count: int | None) -> Iterator[Line]:
    def hook(kind: Literal["guard", "part", "callback"], name: str, title: str) -> Iterator[Line]:
        owners = hooks.get(name, ())
        if owners or kind != "part":
            yield Line(kind, title)
        for number, owner in enumerate(owners, 1):
            yield Line(kind, f"({number}) {shown(owner)}")

    trigger = row.trigger
    title = f"{trigger} (no event)" if row.silent else trigger
    yield Line("trigger", counted(title, count) if count else title)
    if full and row.when:
        yield Line("when", f"when {row.when}")
    for name in BEFORE_GUARDS.get(trigger, ()):
        yield from hook("part", name, name)
    for name in row.guards:
        yield from hook("guard", name, f"[{name}]")
    for name in AFTER_GUARDS.get(trigger, ()):
        yield from hook("part", name, name)
    for name in row.callbacks:
        yield from hook("callback", name, f"/ {name}")
