"""`prove`: what holds of an agent's flow and rules for every model."""

from collections.abc import Iterable
from typing import Any

from covo_fsm.agent import Agent
from covo_fsm.errors import UsageError
from covo_fsm.rules import Rule
from covo_fsm.testing.goals import Reaches, checked_goals
from covo_fsm.testing.proof.goals import Breach, Reach
from covo_fsm.testing.proof.search import Budget, TooLarge, any_path, shortest_path, tightened
from covo_fsm.testing.proof.world import Move, World

MOST_STEPS = 2_000_000  # of the search for each property and each thing to reach
MOST_STEPS_TO_SHORTEN = 200_000


def prove(agent: Agent[Any, Any], *, holds: Iterable[Rule] = (), reaches: Reaches = ()) -> None:
    """Search every way through an agent's flow and rules. It runs no tool, and asks no model.

    Args:
        agent: It is opened, so that its extensions' tools are known.
        holds: Rules that no session may break, whatever the model does and whatever fails.
        reaches: Stages and tools that some session must be able to get to.

    Raises:
        AssertionError: A property can be broken, or nothing reaches something. It gives the path.
        UsageError: A name is unknown, a property looks at data, or the graph is too large.
    """
    __tracebackhide__ = True
    if not isinstance(agent, Agent):
        raise UsageError(f"prove takes an Agent, not {agent!r:.60}")
    tools = agent.reachable_tools_sync()
    properties, targets = checked_goals(agent, tools, holds, reaches)
    if not properties and not targets:
        raise UsageError("there is nothing to prove: pass holds= or reaches=")
    for rule in properties:
        if rule.looks_at_data:
            raise UsageError(
                f"{rule.name} looks at data, which prove does not: test it with check_agent(holds=)"
            )
    world = World(agent, tools)
    for rule in properties:
        if (path := _find(world, Breach(rule))) is not None:
            raise AssertionError(_told(world, Breach(rule), path))
    for target in targets:
        if _find(world, Reach(target)) is None:
            raise AssertionError(f"Nothing reaches {target}: the flow and the rules rule it out.")


def _find(world: World, goal: Breach | Reach) -> list[Move] | None:
    try:
        return any_path(world, goal, Budget(MOST_STEPS))
    except TooLarge:
        raise UsageError(
            f"the graph is too large to decide on {goal}: the limit is {MOST_STEPS:,} steps. "
            "Prove it with fewer rules or lower limits, or test it with check_agent(holds=)"
        ) from None


def _told(world: World, goal: Breach, path: list[Move]) -> str:
    try:
        path, which = shortest_path(world, goal, Budget(MOST_STEPS_TO_SHORTEN)), "A shortest path"
    except TooLarge:
        path, which = tightened(world, goal, path), "A path"
    words = [move.words for move in path]
    if len(words) > 200:
        words[20:-20] = [f"({len(words) - 40} more)"]
    told = f"{goal} can be broken. {which}:\n\n    {' → '.join(words)}"
    if doubts := dict.fromkeys(doubt for move in path for doubt in move.doubts):
        told += (
            f"\n\nThis supposes that these let it through: {'; '.join(doubts)}. "
            "To test what they really do, use check_agent(holds=)."
        )
    return told
