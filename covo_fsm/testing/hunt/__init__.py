"""`check_agent(holds=, reaches=)`: a hostile model against the real agent."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from attrs import evolve, fields_dict

from covo_fsm._support.extras import needs
from covo_fsm._support.log import log
from covo_fsm.agent import Agent
from covo_fsm.errors import UsageError
from covo_fsm.rules import Rule
from covo_fsm.testing.choosing import reachable_tools
from covo_fsm.testing.goals import Reaches, Target, checked_goals
from covo_fsm.testing.hunt.game import Game, Setup
from covo_fsm.testing.hunt.search import Search
from covo_fsm.testing.hunt.story import Story, as_code, checked, simpler
from covo_fsm.testing.hunt.values import Values
from covo_fsm.testing.report import Report
from covo_fsm.testing.runner import Runner
from covo_fsm.testing.switches import forbid_model_requests
from covo_fsm.tools.definition import Tool

MOST_TRIES_TO_SHRINK = 400
STAND_INS = "No tool has run. If one refuses such a call by itself, pass run_tools=True. "


def hunt(
    factory: object,
    make_options: Callable[[], Mapping[str, Any]],
    holds: Iterable[Rule],
    reaches: Reaches,
    report: Report,
    scenario: Any = None,
    **options: Any,
) -> None:
    """Search, or play one `scenario`. The `options` are those of the checks."""
    __tracebackhide__ = True
    if unknown := options.keys() - fields_dict(Setup):
        raise UsageError(f"check_agent has no option {min(unknown)!r}")
    setup = Setup(make_options, report, **options)
    with _quietly(), forbid_model_requests(), Runner() as runner:
        runner.loop.skip_from = 0
        agent, tools = runner.run(_opened(setup))
        properties, targets = checked_goals(agent, tools, holds, reaches)
        play = partial(_play, runner, evolve(setup, properties=properties))
        if scenario is not None:
            if (game := play(checked(scenario))).violations:
                raise AssertionError(_told(game, factory, options))
            return
        with needs("testing"):  # now, and not once real tools have run
            import_module("hypothesis")
        values = Values(
            setup.arguments, [setup.deps, *_deciders(agent, properties)], setup.run_tools
        )
        search = Search(play, tools, agent.config.flow, properties, values)
        search.run()
        if search.broken:
            raise AssertionError(_told(_shrunk(play, search.broken), factory, options))
    if missed := [target for target in targets if target not in search.reached]:
        raise AssertionError(_unreached(missed, search, setup))


@contextmanager
def _quietly() -> Iterator[None]:
    """The errors that the engine would log are the ones that a story has asked for."""
    log.addFilter(nothing := logging.Filter("nothing"))
    try:
        yield
    finally:
        log.removeFilter(nothing)


async def _opened(setup: Setup) -> tuple[Agent[Any, Any], list[Tool]]:
    async with Agent(**setup.make_options()) as agent:
        return agent, await reachable_tools(agent, setup.deps)


def _play(runner: Runner, setup: Setup, story: Story) -> Game:
    game = Game(setup, story)
    runner.run(game.play())
    if game.error:
        if not setup.run_tools:
            game.error.add_note("No tool has run, so there are no real results: run_tools=True")
        raise game.error
    return game


def _deciders(agent: Agent[Any, Any], properties: Iterable[Rule]) -> Iterator[object]:
    """The user's functions that may tell one argument from another."""
    config = agent.config
    for rule in (*properties, *config.rules):
        yield from (rule.where, rule.same, *(each.predicates for each in rule.tools + rule.after))
    for edge in config.flow.edges if config.flow else ():
        yield from (edge.when, *edge.guard)
    yield from config.middleware
    yield from (tool.options.needs_approval for tool in config.tools)
    for part in (*config.hooks, *config.extensions):
        yield from (getattr(part, "__dict__", None), dict(vars(type(part))))


def _shrunk(play: Callable[[Story], Game], game: Game) -> Game:
    rule, candidates = game.violations[0].rule, simpler(game.story)
    for _ in range(MOST_TRIES_TO_SHRINK):
        if (story := next(candidates, None)) is None:
            break
        if (other := play(story)).violations and other.violations[0].rule == rule:
            game, candidates = other, simpler(story)
    return game


def _told(game: Game, factory: object, options: Mapping[str, Any]) -> str:
    first, name = game.violations[0], getattr(factory, "__name__", "")
    steps = [each if isinstance(each, str) else " + ".join(map(str, each)) for each in game.told]
    given = [f"{key}={key if key == 'deps' else repr(value)}" for key, value in options.items()]
    arguments = ", ".join([name if name.isidentifier() else "factory", "holds=holds", *given])
    moves = "".join(f"        {as_code(move)},\n" for move in game.story)
    stand_ins = "" if options.get("run_tools") else STAND_INS
    return (
        f"{first.rule} is broken:\n\n    {' → '.join(steps)}\n\n{stand_ins}To see it again:\n\n"
        "    from covo_fsm.testing import call, check_agent\n"
        f"    check_agent({arguments}, scenario=[\n{moves}    ])"
    )


def _unreached(missed: list[Target], search: Search, setup: Setup) -> str:
    reached = ", ".join(sorted(name for _, name in search.reached)) or "nothing"
    stuck = (name for name in search.trouble if ("tool", name) not in search.reached)
    lines = [
        f"The check never got to {' or '.join(map(str, missed))}. It got to: {reached:.1000}.",
        *(f"    {name or 'a run'}: {search.trouble[name]:.300}" for name in stuck),
        "Pass the arguments= or deps= that let it through"
        + ("." if setup.run_tools else ", or run_tools=True if that depends on a tool's result."),
    ]
    return "\n".join(lines)
