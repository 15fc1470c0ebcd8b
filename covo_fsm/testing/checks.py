"""One-call checks. Each is sync, takes a factory, and raises `AssertionError`."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from inspect import signature
from typing import Any, TypedDict, Unpack

from covo_fsm.agent import Agent
from covo_fsm.errors import UsageError
from covo_fsm.hooks.chain import name_of
from covo_fsm.hooks.extensions import Extension
from covo_fsm.rules import Rule
from covo_fsm.sessions.store import Store
from covo_fsm.testing.goals import Reaches
from covo_fsm.testing.harness import Harness
from covo_fsm.testing.hunt import hunt
from covo_fsm.testing.hunt.story import Story
from covo_fsm.testing.laws import Violation, unexpected
from covo_fsm.testing.report import Report
from covo_fsm.testing.runner import TIMEOUT, Runner
from covo_fsm.testing.scenario import Scenario, Step
from covo_fsm.testing.search import IMPATIENCE, Trial, search
from covo_fsm.testing.store_contract import check_contract
from covo_fsm.testing.switches import forbid_model_requests

LISTED_PARTS = ("hooks", "extensions", "middleware", "tools")


class CheckOptions(TypedDict, total=False):
    """What the checks take besides their factory."""

    scenario: Scenario | Story | None
    """Play this alone, as a failure prints it."""
    deps: Any
    run_tools: bool
    """Whether your own tools really run. If not, a stand-in answers, inside your middleware."""
    arguments: Mapping[str, Mapping[str, Any]]
    """Arguments for your tools, by name, where ones made up from the schema will not do."""
    timeout: float
    """The seconds after which a run counts as stuck."""


def _require_factory(check: str, factory: object) -> None:
    if not callable(factory):
        raise UsageError(f"{check} takes a function that makes a new one each time, or a class")


def _check(
    check: str,
    factory: Callable[[], Any],
    as_options: Callable[[Any], Mapping[str, Any]],
    options: CheckOptions,
) -> Report:
    __tracebackhide__ = True
    _require_factory(check, factory)
    if unknown := options.keys() - CheckOptions.__annotations__:
        raise UsageError(f"{check} has no option {min(unknown)!r}")
    settings: dict[str, Any] = dict(options)
    only = settings.pop("scenario", None)
    whole, report = name_of(factory), Report()
    parts: dict[tuple[str, int], str] = {}  # names, by option and place

    def make(without: tuple[str, int] | None = None, **changes: Any) -> Harness:
        nonlocal whole
        whole = name_of(component := factory())
        given = dict(as_options(component))
        parts.update(
            {(key, n): name_of(p) for key in LISTED_PARTS for n, p in enumerate(given.get(key, ()))}
        )
        if without:
            key, place = without
            given[key] = [part for n, part in enumerate(given[key]) if n != place]
        try:
            return Harness(given, report=report, **settings | changes)
        except UsageError as error:
            raise unexpected(error) from error

    def culprit(scenario: Scenario) -> str:
        def fails(make: Callable[[], Harness]) -> bool:
            return Trial(make, scenario, True, IMPATIENCE).violation is not None

        if Trial(lambda: Harness({}), scenario, hurried=True).violation:
            return "covo-fsm itself, and none of your parts"
        harmless = partial(make, run_tools=False)  # the part left out may be what guards a tool
        if check != "check_agent" or not fails(harmless):
            return whole
        needed = [name for at, name in list(parts.items()) if not fails(partial(harmless, at))]
        return " and ".join(needed) or whole

    with forbid_model_requests():
        trial = search(make) if only is None else Trial(make, only, hurried=False)
        if trial is None or trial.violation is None:
            return report
        blamed = culprit(trial.scenario)
    name = getattr(factory, "__name__", "")
    shown = [f"{key}={value!r}" for key, value in settings.items() if key != "deps"]
    shown += ["deps=deps"] * ("deps" in settings)
    steps = "".join(f"        {step!r},\n" for step in trial.scenario)
    arguments = ", ".join([name if name.isidentifier() else "factory", *shown])
    raise AssertionError(
        f"With {blamed}, {trial.violation}\n\nTo see it again:\n\n"
        f"    from covo_fsm.testing import Fault, Step, {check}\n"
        f"    {check}({arguments}, scenario=[\n{steps}    ])"
    ) from trial.violation.__cause__


def check_extension(factory: Callable[[], Extension], **options: Unpack[CheckOptions]) -> Report:
    """Check an extension. Its tools really run, unless `run_tools=False`."""
    __tracebackhide__ = True
    return _check(
        "check_extension", factory, lambda extension: {"extensions": [extension]}, options
    )


def check_hook(factory: Callable[[], object], **options: Unpack[CheckOptions]) -> Report:
    """Check a lifecycle hook."""
    __tracebackhide__ = True
    return _check("check_hook", factory, lambda hook: {"hooks": [hook]}, options)


def _options_of(agent: object) -> Mapping[str, Any]:
    """The arguments that make an agent like this one, but for its model and store."""
    if not isinstance(agent, Agent):
        raise UsageError(f"check_agent's factory must return an Agent, not {type(agent).__name__}")
    names = signature(Agent).parameters.keys() - {"model", "store", "max_retries"}
    return {name: getattr(agent.config, name) for name in names}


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
    if is_story or ((holds or reaches) and scenario is None):
        hunt(factory, lambda: _options_of(factory()), holds, reaches, hunted, **options)
    return hunted if is_story else hunted + _check("check_agent", factory, _options_of, options)


def check_store(factory: Callable[[], Store], **options: Unpack[CheckOptions]) -> Report:
    """Check a store against its contract, then under an agent. It deletes what it has written."""
    __tracebackhide__ = True
    _require_factory("check_store", factory)
    if options.get("scenario") is None:
        try:
            with Runner() as runner:
                runner.run(check_contract(factory, options.get("timeout", TIMEOUT)))
        except Violation as violation:
            raise AssertionError(f"With {name_of(factory)}, {violation}") from violation.__cause__
    return _check("check_store", factory, lambda store: {"store": store}, options)
