"""The scenarios that every check plays, besides the random ones."""

from collections.abc import Iterator, Mapping, Sequence

from covo_fsm.flows import Flow
from covo_fsm.flows.graph import Graph
from covo_fsm.testing.samples import ARGUMENTS, PROMPTS, RESULTS, TEXTS
from covo_fsm.testing.scenario import Fault, Kind, Place, Scenario, Step
from covo_fsm.tools.examples import STYLES

MOST = 20  # tools or stages that get scenarios of their own
CROWD = 24  # calls of one tool in one reply


def times(count: int, word: str) -> str:
    """A reply that says one thing many times."""
    return " ".join([word] * count)


# Between them, these take every edge of the table. Faults go at each point of the middle step.
CONVERSATIONS: tuple[Scenario, ...] = (
    (
        Step(session="b", replies=["one"]),
        Step(replies=["retryable", "text one tool failing"]),
        Step(replies=["one"]),
    ),
    (Step(replies=["approval invalid approval"]), Step("approve"), Step("continue")),
)
FAULTS: Mapping[Place, Sequence[Kind]] = {
    "event": ("leave", "subscriber", "crash", "steer", "listen"),
    "hook": ("deny", "ask", "error", "stop"),
    "store": ("error", "cancel_twice", "crash"),
    "tool": ("error", "cancel_twice"),
    "model": ("error", "cancel_twice"),
    "wait": ("cancel",),
}
# Each of the user's tools gets these, at the points that concern it.
TOOL_FAULTS: Mapping[Place, Sequence[Kind]] = {
    "hook": ("deny", "ask"),
    "tool": ("error",),
    "wait": ("cancel",),
}
# One call is decided, one is held and one stays pending, as the tools change under them.
HALF_DECIDED: Scenario = (
    Step(replies=["approval once approval"], parallel=1),
    Step("approve_first", parallel=1, upgraded=True),
    Step("resume", upgraded=True),
)
RECOVERED: Scenario = (Step(), Step(replies=["one once tool"]), Step("resume", restart=True))

ALL_TOOLS: Scenario = (Step(replies=["all"]), Step("approve"), Step(session="b", replies=["all"]))
PLAIN: tuple[Scenario, ...] = (
    ALL_TOOLS,
    (Step(replies=["own"]), Step(session="b", replies=["own"], overlap=True), Step("compact")),
    (Step(replies=["own approval"]), Step("reject", replies=["unknown", "tool cut"]), Step()),
    (Step(replies=["approval"]), Step(replies=["empty"]), Step("continue", replies=["fatal"])),
    HALF_DECIDED,
    (Step(replies=["approval sync approval"]), Step("reject_first"), Step("edit", stream=False)),
    (Step(replies=["huge sync", "image complains"]), Step(replies=["refused"])),
    (Step(replies=["oversize"]), Step(replies=["mistyped", "silence", "tool filtered"])),
    (Step(replies=["thinking tool unmetered", "thinking text unmetered"]), Step(session=None)),
    (Step(replies=["tool"]), Step("compact"), Step(replies=["own tool"]), Step("continue")),
)
RESTARTS: tuple[Scenario, ...] = (
    (Step(replies=["own approval"]), Step("approve", replies=["own tool"], restart=True)),
    (Step(replies=["own tool"]), Step("continue", replies=["own tool"], restart=True)),
    (Step(replies=["own tool"]), Step(replies=["own tool"], restart=True)),
    (Step(replies=["approval"]), Step("reject", restart=True), Step("compact", restart=True)),
)
# Sessions that send the very same, after each has had input of its own, and sessions side by side.
_ALIKE = Step(prompt="word", replies=["tool:same own:same", "once:same tool:same own:same"])
SHARING: tuple[Scenario, ...] = (
    tuple(
        step
        for name in "ab"
        for step in (
            Step(session=name, replies=["own"]),
            Step(session=name, prompt="word", replies=_ALIKE.replies),
            Step("approve", name),
        )
    ),
    (_ALIKE, Step(session="b", prompt="word", replies=_ALIKE.replies, overlap=True)),
    (Step(replies=["tool", "own once", "sync"]), Step(session="b", overlap=True)),
    (Step(replies=["approval"]), Step(session="b", replies=["approval"]), Step("approve")),
    (Step(replies=["tool", "fatal"]), Step(session="b", replies=["own tool"])),
    tuple(
        Step(session=name, replies=["one tool tool"] * (1 + n % 3), overlap=True, stream=n % 2 > 0)
        for n, name in enumerate("abcdefghijkl")
    ),
)
# Batches of many sizes, so that a cut at any distance from the end falls after some call.
_TURNS = [times(count, "tool") for count in (1, 2, 3, 1, 5, 2, 7, 1, 4, 1, 6, 3)]
LONG: tuple[Scenario, ...] = (
    (*[Step(replies=_TURNS)] * 3, Step(session="b", replies=_TURNS), Step(replies=_TURNS[:6])),
    (Step(replies=[times(70, "tool"), "own"]),),
    (*[Step(replies=["one"])] * 14, Step("compact")),
    (Step(prompt="long", replies=["returns:long tool returns:long", "text:long tool"]),) * 3,
)
REPEATED_FAULTS: tuple[Scenario, ...] = (
    (Step(replies=[times(CROWD, "failing"), times(CROWD, "complains"), "tool"]),),
    (Step(replies=[times(CROWD, "tool")], fault=Fault("cancel", 0, "tool")), Step(replies=["own"])),
    (Step(fault=Fault("cancel", 0, "model")),) * 12,
    (Step(replies=["retryable", "fatal"]),) * 12,
)
VARIED: tuple[Scenario, ...] = (
    *((Step(prompt=name, replies=["tool"]), Step(prompt=name)) for name in PROMPTS),
    *((Step(replies=[f"text:{name} tool", f"text:{name}"]),) for name in TEXTS),
    *((Step(replies=[f"returns:{name}"]),) for name in RESULTS),
    *((Step(replies=[f"any:{name} all:{name}"]), Step("approve")) for name in ARGUMENTS),
)
FIXED = (*CONVERSATIONS, *PLAIN, *RESTARTS, *SHARING, *VARIED, *LONG)


def going_well(tools: Sequence[str]) -> Scenario:
    """Runs in which nothing goes wrong, with each of these tools by itself."""
    steps = [Step(replies=["tool tool"]), Step(), Step(replies=["once", "sync"])]
    for name in tools[:MOST]:
        steps += [Step(replies=[f"{name}:usual"]), Step("approve")]
    return steps


def without_faults(
    tools: Sequence[str], flow: Flow | None, words: Sequence[str], run_tools: bool
) -> Iterator[Scenario]:
    """The fixed scenarios, and those that suit a component's tools, flow and `words`."""
    yield from FIXED
    yield going_well(tools)
    yield Step(replies=["any:large" if run_tools else "any:large all:large"]), Step("approve")
    for prompt in [*words[:MOST], " ".join(words)] if words else ():
        yield (Step(prompt=prompt, replies=["echo tool", "echo"]),)
    for name in tools[:MOST]:
        yield Step(replies=[f"{name}:usual"]), Step("approve")
        yield [Step(session=session, replies=[f"{name}:same"]) for session in "ab"]
    for word in ("once", "once:same", "tool:same", *(f"{name}:usual" for name in tools[:MOST])):
        yield Step(replies=[times(CROWD, word)]), Step("approve")
    if flow:
        yield from _through(flow.graph)


def _through(graph: Graph) -> Iterator[Scenario]:
    """Each tool edge, by the shortest way there. Then each stage's tools, by `set_stage` too."""
    ways: dict[str, Scenario] = {graph.initial: ()}
    for name in (reached := [graph.initial]):
        edges = (edge for edges in graph.leaving[name].values() for edge in edges if edge.tool)
        for edge in edges if len(reached) <= MOST else ():
            yield (way := (*ways[name], Step(replies=[f"{edge.trigger}:usual"]), Step("approve")))
            if ways.setdefault(edge.dest, way) is way:
                reached.append(edge.dest)
                for variant in STYLES:
                    yield *way, Step(replies=[f"own:wrong own:{variant}"]), Step("approve")
    for name, tools in graph.offers.items():
        calls = [f"{tool.name}:usual" for tool in tools[:MOST]] or ["tool"]
        yield [
            step for call in calls for step in (Step(replies=[call], stage=name), Step("approve"))
        ]
