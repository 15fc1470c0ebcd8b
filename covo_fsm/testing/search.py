"""Looking for a scenario that fails, and making it short."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import product

from attrs import evolve

from covo_fsm.testing.harness import Harness, Unplayable
from covo_fsm.testing.laws import Violation
from covo_fsm.testing.runner import Runner, running_loop
from covo_fsm.testing.scenario import Fault, Kind, Place, Scenario, Step, can_strike, simpler

Make = Callable[[], Harness]

RANDOM_SCENARIOS = 50
SHRINK_SECONDS = 4.0  # of CPU, so that a busy machine gets as far; and three times that in all
IMPATIENCE = 15  # a guess at a simpler scenario gets this many times less than the timeout
STUCK = "still waiting"

# Between them, these take every edge of the table. Faults go at each point of the middle step.
CONVERSATIONS: tuple[Scenario, ...] = (
    (
        Step(session="b", replies=["own"]),
        Step(replies=["retryable", "text own tool failing"]),
        Step(replies=["own"]),
    ),
    (Step(replies=["approval invalid approval"]), Step("approve"), Step("continue")),
)
FAULTS: Mapping[Place, Sequence[Kind]] = {
    "event": ("cancel", "leave", "subscriber", "crash", "steer", "listen"),
    "hook": ("deny", "ask", "error", "stop"),
    "store": ("error", "cancel_twice", "crash"),
    "tool": ("error", "cancel_twice"),
    "model": ("error", "cancel_twice"),
}
# One call is decided, one is held and one stays pending, as the tools change under them.
HALF_DECIDED: Scenario = (
    Step(replies=["approval once approval"], parallel=1),
    Step("approve_first", parallel=1, upgraded=True),
    Step("resume", upgraded=True),
)
WITHOUT_FAULTS: tuple[Scenario, ...] = (
    (Step(replies=["all"]), Step("approve"), Step(session="b", replies=["all"])),
    (Step(replies=["own"]), Step(session="b", replies=["own"], overlap=True), Step("compact")),
    (Step(replies=["own approval"]), Step("reject", replies=["unknown", "tool cut"]), Step()),
    (Step(replies=["approval"]), Step(replies=["empty"]), Step("continue", replies=["fatal"])),
    HALF_DECIDED,
    (Step(replies=["approval sync approval"]), Step("reject_first"), Step("edit", stream=False)),
    (Step(replies=["huge sync", "image complains"]), Step(replies=["refused"])),
    (Step(replies=["oversize"]), Step(replies=["mistyped", "silence", "tool filtered"])),
)


async def _play(harness: Harness, scenario: Scenario) -> None:
    groups: list[list[Step]] = []
    for step in scenario:
        if step.overlap and groups and all(step.session != other.session for other in groups[-1]):
            groups[-1].append(step)
        else:
            groups.append([step])
    await harness.open()
    try:
        for group in groups:
            await harness.play(group)
    except (Violation, Unplayable):
        with suppress(Violation):
            await harness.close(last_prompts=False)
        raise
    await harness.close()


class Trial:
    """One scenario, played on a new harness. If `hurried`, no sleep of a run is waited for."""

    def __init__(self, make: Make, scenario: Scenario, hurried: bool, impatience: int = 1) -> None:
        async def whole() -> None:
            self.harness = harness = make()
            running_loop().skip_from = 0 if hurried else harness.timeout
            harness.timeout /= impatience
            await _play(harness, scenario)

        self.scenario = scenario
        self.violation: Violation | None = None
        with Runner() as runner:
            try:
                runner.run(whole())
            except Violation as violation:
                self.violation = violation
        self.in_real_time = not (hurried and runner.loop.has_skipped)


@cache
def _drawn() -> list[Scenario]:
    from covo_fsm.testing.strategies import scenarios  # first: its error names the extra

    import hypothesis  # isort: skip

    drawn: list[Scenario] = []

    @hypothesis.settings(
        max_examples=RANDOM_SCENARIOS,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(scenarios())
    def draw(scenario: Scenario) -> None:
        drawn.append(scenario)

    draw()
    return drawn


def with_each_fault(
    make: Make, scenario: Scenario, kinds: Mapping[Place, Sequence[Kind]], index: int = 1
) -> Iterator[Scenario]:
    """The scenario with one fault of these kinds in the step at `index`, at each point in turn."""
    before, step, after = scenario[:index], scenario[index], scenario[index + 1 :]
    rehearsal = Trial(make, [*before, step], hurried=True)
    if rehearsal.violation:
        yield rehearsal.scenario
        rehearsal = Trial(make, [*before, step], hurried=False)
    points = rehearsal.harness.seen[index].points
    for place in kinds:
        for kind, (at, phase) in product(kinds[place], enumerate(points[place])):
            if can_strike(kind, phase):
                fault = Fault(kind, at, None if Fault(kind, at).where == place else place)
                yield [*before, evolve(step, fault=fault), *after]


def _all_scenarios(make: Make) -> Iterator[Scenario]:
    drawn = _drawn()  # first, so that a missing Hypothesis is told at once
    yield from CONVERSATIONS + WITHOUT_FAULTS
    for conversation in CONVERSATIONS:
        yield from with_each_fault(make, conversation, FAULTS)
    yield from with_each_fault(make, HALF_DECIDED, {"store": ["crash"]})
    yield from drawn


def _shrunk(make: Make, failed: Trial) -> Scenario:
    # Only a wait is worth cutting short. Otherwise a pause of the machine would pass for a failure.
    scenario, impatience = failed.scenario, IMPATIENCE if STUCK in str(failed.violation) else 1
    cpu, wall, candidates = time.process_time(), time.monotonic(), simpler(scenario)
    while candidate := next(candidates, None):
        if max(time.process_time() - cpu, (time.monotonic() - wall) / 3) > SHRINK_SECONDS:
            break
        if Trial(make, candidate, True, impatience).violation:
            scenario, candidates = candidate, simpler(candidate)
    return scenario


def search(make: Make) -> Trial | None:
    """A short scenario that fails, if there is one. Haste is never the cause of its failure."""
    hurried = True
    for scenario in _all_scenarios(make):
        trial = Trial(make, scenario, hurried)
        if not trial.violation:
            continue
        for _ in range(2):  # an impatient guess may be wrong
            if (short := Trial(make, _shrunk(make, trial), hurried=False)).violation:
                return short
        if trial.in_real_time or (trial := Trial(make, scenario, hurried=False)).violation:
            return trial
        hurried = False  # this component needs its sleeps
    return None
