"""One-call checks. Each is sync, takes a factory, and raises `AssertionError`."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from inspect import signature
from typing import Any, TypedDict, Unpack

from covo_fsm.agent import Agent
from covo_fsm.errors import UsageError
from covo_fsm.hooks.chain import name_of
from covo_fsm.hooks.extensions import Extension
from covo_fsm.rules import Rule
from covo_fsm.sessions.store import Store
from covo_fsm.testing import world
from covo_fsm.testing.gauges import LISTED_PARTS, parts_in
from covo_fsm.testing.goals import Reaches
from covo_fsm.testing.harness import Harness
from covo_fsm.testing.hunt import hunt
from covo_fsm.testing.hunt.story import Story
from covo_fsm.testing.insides import words_in
from covo_fsm.testing.laws import Violation
from covo_fsm.testing.report import Report
from covo_fsm.testing.runner import TIMEOUT, Runner
from covo_fsm.testing.scenario import Scenario, Step
from covo_fsm.testing.search import Search, drawn, impatience_with
from covo_fsm.testing.store_contract import check_contract
from covo_fsm.testing.switches import forbid_model_requests
from covo_fsm.testing.trial import Trial
from covo_fsm.tools.definition import TOOL_NAME


class CheckOptions(TypedDict, total=False):
    """What the checks take besides their factory.

    Attributes:
        scenario: Play this alone, as a failure prints it.
        deps: For every run.
        run_tools: Whether your own tools really run. If not, a stand-in answers, inside your
            middleware.
        arguments: For your tools, by name, where ones made up from the schema will not do. A name
            that the agent lacks gets a stand-in.
        timeout: The seconds after which a run counts as stuck.
    """

    scenario: Scenario | Story | None
    deps: Any
    run_tools: bool
    arguments: Mapping[str, Mapping[str, Any]]
    timeout: float


def _require_factory(check: str, factory: object) -> None:
    if not callable(factory):
        raise UsageError(f"{check} takes a function that makes a new one each time, or a class")


def _check(
    check: str,
    factory: Callable[[], Any],
    as_options: Callable[[Any], Mapping[str, Any]],
    options: CheckOptions,
    so_far: Report | None = None,
) -> Report:
    __tracebackhide__ = True
    _require_factory(check, factory)
    if unknown := options.keys() - CheckOptions.__annotations__:
        raise UsageError(f"{check} has no option {min(unknown)!r}")
    settings: dict[str, Any] = dict(options)
    only = settings.pop("scenario", None)
    whole = name_of(factory)
    parts: dict[tuple[str, int], str] = {}  # names, by option and place

    def options_of_new(without: tuple[str, int] | None) -> Mapping[str, Any]:
        nonlocal whole
        whole = name_of(component := factory())
        given = dict(as_options(component))
        for key in LISTED_PARTS:
            parts.update({(key, n): name_of(p) for n, p in enumerate(parts_in(given, key))})
        if without:
            key, place = without
            given[key] = [part for n, part in enumerate(parts_in(given, key)) if n != place]
        return given

    def make(without: tuple[str, int] | None = None, **changes: Any) -> Harness:
        return Harness(partial(options_of_new, without), **settings | changes)

    def culprit(failed: Trial) -> str:
        def fails(make: Callable[[], Harness]) -> bool:
            trial = search.like(make).attempt(scenario, True, impatience_with(failed.violation))
            return trial.violation is not None

        scenario = failed.scenario
        with suppress(UsageError):  # the scenario needs the user's tools or flow
            if Trial(lambda: Harness(dict), scenario, hurried=True).violation:
                return "covo-fsm itself, and none of your parts"
        harmless = partial(make, run_tools=False)  # the part left out may be what guards a tool
        if check != "check_agent" or not fails(harmless):
            return whole
        needed = []
        for at, name in list(parts.items()):
            try:
                needed += [name] * (not fails(partial(harmless, at)))
            except UsageError:
                needed.append(name)
        return " and ".join(needed) or whole

    with forbid_model_requests():
        search = Search(make, so_far)
        trial = _explore(search, settings) if only is None else search.replay(only)
        if trial is None or trial.violation is None:
            return search.report
        blamed = culprit(trial)
    name = getattr(factory, "__name__", "")
    shown = [f"{key}={value!r}" for key, value in settings.items() if key != "deps"]
    shown += ["deps=deps"] * ("deps" in settings)
    steps = "".join(f"        {step!r},\n" for step in trial.scenario)
    arguments = ", ".join([name if name.isidentifier() else "factory", *shown])
    code = f"    {check}({arguments}, scenario=[\n{steps}    ])"
    raise AssertionError(f"With {blamed}, {trial.told(code, check)}") from trial.violation.__cause__


def _explore(search: Search, settings: dict[str, Any]) -> Trial | None:
    """Play the whole world. It may add to the `settings` what it takes to get past a guard."""
    __tracebackhide__ = True
    drawn()  # first, so that a missing Hypothesis is told at once
    opened = search.learn()
    if opened.violation:
        return opened
    harness, report = opened.harness, search.report
    tools, words = harness.own_tools, words_in(harness.gauges.parts)
    flow, run_tools = harness.agent.config.flow, harness.probes.run_tools
    if failed := search.failure(search.at_each_tool(tools)):
        return failed
    if failed := search.failure(world.without_faults(tools, flow, words, run_tools)):
        return failed
    if not report.edges["message_start"]:
        missing, advice = "no run asked the model", "the deps= that let a run through"
    elif not report.tools and not tools and (names := list(filter(TOOL_NAME.fullmatch, words))):
        settings["arguments"] = {name: {} for name in names[: world.MOST]}  # an allow-list?
        return _explore(search, settings)
    elif not report.tools or (tools and run_tools and not report.tools.keys() & tools):
        missing = "none of your tools ran" if report.tools else "no tool ran"
        advice = "the deps=, or the arguments={'tool': {...}}, that let a call through"
    else:
        return search.failure(search.hostile(is_store=harness.is_alone))
    why = "".join(f" The usual reason: {why}" for why, _ in search.refusals.most_common(1))
    raise AssertionError(f"The check never got into the component: {missing}. Pass {advice}.{why}")


def check_extension(factory: Callable[[], Extension], **options: Unpack[CheckOptions]) -> Report:
    """Check the extension that `factory` makes. Its tools really run, unless `run_tools=False`."""
    __tracebackhide__ = True
    return _check(
        "check_extension", factory, lambda extension: {"extensions": [extension]}, options
    )


def check_hook(factory: Callable[[], object], **options: Unpack[CheckOptions]) -> Report:
    """Check the lifecycle hook that `factory` makes. It is called anew for each conversation."""
    __tracebackhide__ = True
    return _check("check_hook", factory, lambda hook: {"hooks": [hook]}, options)


def _options_of(agent: object) -> Mapping[str, Any]:
    """The arguments that make an agent like this one, but for its model and store."""
    if not isinstance(agent, Agent):
        raise UsageError(f"check_agent's factory must return an Agent, not {type(agent).__name__}")
    names = signature(Agent).parameters.keys() - {"model", "store", "max_retries"}
    options = {name: getattr(agent.config, name) for name in names}
    return options | {"tools": agent.config.choose_tools or agent.config.tools}


def check_agent(
    factory: Callable[[], Agent[Any, Any]],
    *,
    holds: Iterable[Rule] = (),
    reaches: Reaches = (),
    **options: Unpack[CheckOptions],
) -> Report:
    """Check an agent's parts, on a scripted model and a memory store.

    Its tools do not run, unless `run_tools=True`.

    Args:
        factory: Makes a new agent. It is called for each conversation, and after each crash.
        holds: Rules that a hostile model tries to break. They only watch, and refuse nothing.
        reaches: Stages and tools that it must get to, so that refusing everything is no pass.
    """
    __tracebackhide__ = True
    _require_factory("check_agent", factory)
    options.setdefault("run_tools", False)
    hunted, scenario = Report(), options.get("scenario")
    is_story = scenario is not None and not all(isinstance(step, Step) for step in scenario)
    if scenario is not None and (reaches or (holds and not is_story)):
        unused = "reaches" if reaches else "holds"
        raise UsageError(f"{unused}= is not checked as this scenario plays: drop one of the two")
    if is_story or ((holds or reaches) and scenario is None):
        hunt(factory, lambda: _options_of(factory()), holds, reaches, hunted, **options)
    return hunted if is_story else _check("check_agent", factory, _options_of, options, hunted)


def check_store(factory: Callable[[], Store], **options: Unpack[CheckOptions]) -> Report:
    """Check the store that `factory` makes: against its contract, then under an agent.

    It deletes what it has written.
    """
    __tracebackhide__ = True
    _require_factory("check_store", factory)
    if options.get("scenario") is None:
        try:
            with Runner(watched=True) as runner:
                runner.run(check_contract(factory, options.get("timeout", TIMEOUT)))
        except Violation as violation:
            raise AssertionError(f"With {name_of(factory())}, {violation}") from violation.__cause__
    return _check("check_store", factory, lambda store: {"store": store}, options)
