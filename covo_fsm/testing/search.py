"""Looking for a scenario that fails, and making it short."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import product

from attrs import evolve

from covo_fsm.errors import Deny
from covo_fsm.machine.events import ToolSkipped
from covo_fsm.testing import world
from covo_fsm.testing.harness import Harness
from covo_fsm.testing.laws import Suspicion, Violation
from covo_fsm.testing.races import race_in
from covo_fsm.testing.report import Report
from covo_fsm.testing.scenario import Fault, Kind, Place, Scenario, Step, can_strike, simpler
from covo_fsm.testing.trial import Make, Trial

RANDOM_SCENARIOS = 40
MOST_ALIKE = {"event": 1, "wait": 8}  # points of one sort that get a fault; elsewhere two
SHRINK_SECONDS = 3.0  # of CPU, so that a busy machine gets as far; and twice that in all
IMPATIENCE = 15  # a guess at a simpler scenario gets this many times less than the timeout
STUCK = "still waiting"


class Search:
    """Plays scenarios on the harnesses that `make` gives, and counts what they exercise.

    Attributes:
        refusals: The reasons for which runs and calls were denied.
    """

    def __init__(self, make: Make, report: Report | None = None) -> None:
        self.report = report or Report()
        self.refusals: Counter[str] = Counter()
        self._make = make
        self._hurried = True
        self._gauges: set[str] | None = set()

    def like(self, make: Make) -> "Search":
        """A search of other harnesses, that knows what this one has learnt."""
        other = Search(make)
        other._gauges = self._gauges
        return other

    def _harness(self) -> Harness:
        harness = self._make()
        harness.known_gauges = self._gauges
        return harness

    def learn(self) -> Trial:
        """Find out which levels of the component are gauges. Returns a trial of no steps."""
        opened = self.attempt((), hurried=True)
        if isinstance(opened.violation, Suspicion):
            opened = self.attempt((), hurried=True)
        if not opened.violation:
            self._gauges = None
            scenario = world.going_well(opened.harness.own_tools)
            trial = Trial(self._harness, scenario, hurried=True)
            self._gauges = set() if trial.violation else trial.harness.gauges.learnt
        return opened

    def attempt(self, scenario: Scenario, hurried: bool, impatience: int = 1) -> Trial:
        """Play one scenario, with the variants that show a race."""

        def play(steps: Scenario) -> Trial:
            return Trial(self._harness, steps, hurried, impatience)

        trial = play(scenario)
        trial.violation = trial.violation or race_in(trial, play)
        for seen in trial.harness.seen:
            self.report.count(seen.events)
            self.report.hooks.update(c.phase for c in seen.hook_calls if c.probe == "inner")
            self.report.faults.update(kind for kind, _ in seen.struck)
            self.refusals.update(
                s.detail for s in seen.of_type(ToolSkipped) if s.reason == "denied"
            )
            self.refusals.update([seen.error.reason] if isinstance(seen.error, Deny) else [])
        return trial

    def replay(self, scenario: Scenario) -> Trial:
        """Play this alone. Only if a run goes wrong and a level stays changed is more needed."""
        trial = self.attempt(scenario, hurried=False)
        harness = trial.harness
        if trial.violation or all(seen.went_well for seen in harness.seen):
            return trial
        if harness.at_last != harness.gauges.at_first:
            self.learn()
            return self.attempt(scenario, hurried=False)
        return trial

    def at_each_tool(self, tools: Sequence[str]) -> Iterator[Scenario]:
        """Faults around each tool. They come first, since a slow tool makes the rest take long."""
        for name, index in product(tools[: world.MOST], (0, 1)):  # it may run only once approved
            story = Step(replies=[f"{name}:usual"]), Step("approve")
            yield from with_each_fault(self._make, story, world.TOOL_FAULTS, index, True, name)

    def hostile(self, is_store: bool) -> Iterator[Scenario]:
        """The other faults. To a store, those in hooks and events are nothing new."""
        faults = {at: kinds for at, kinds in world.FAULTS.items() if at == "store" or not is_store}
        for conversation in world.CONVERSATIONS:
            yield from with_each_fault(self._make, conversation, faults, thinned=True)
        for story in (world.HALF_DECIDED, world.RECOVERED):
            yield from with_each_fault(self._make, story, {"store": ["crash"]}, thinned=True)
        yield from world.REPEATED_FAULTS
        yield from drawn()

    def failure(self, scenarios: Iterable[Scenario]) -> Trial | None:
        """A short scenario that fails, if there is one. Neither haste nor chance is the cause."""
        for scenario in scenarios:
            trial = self.attempt(scenario, self._hurried)
            if not (violation := trial.violation):
                continue
            may_be_chance = isinstance(violation, Suspicion)
            impatience = impatience_with(violation)
            if may_be_chance and not self.attempt(scenario, self._hurried, impatience).violation:
                continue
            if short := self.shrunk(trial):
                return short
            if trial.in_real_time and not may_be_chance:
                return trial
            # This component needs its sleeps, unless they have only moved the fault.
            self._hurried &= may_be_chance or any(step.fault for step in scenario)
        return None

    def shrunk(self, failed: Trial) -> Trial | None:
        """The simplest scenario that is soon found to fail too, as played in real time."""
        found, cpu, wall = [failed.scenario], time.process_time(), time.monotonic()
        candidates = simpler(failed.scenario)
        while candidate := next(candidates, None):
            if max(time.process_time() - cpu, (time.monotonic() - wall) / 2) > SHRINK_SECONDS:
                break
            if self.attempt(candidate, True, impatience_with(failed.violation)).violation:
                found.append(candidate)
                candidates = simpler(candidate)
        for scenario in [*found[:0:-1][:2], found[0]]:  # a hurried guess may be wrong
            if (short := self.attempt(scenario, hurried=False)).violation:
                return short
        return None


def impatience_with(violation: Violation | None) -> int:
    """Only a wait is worth cutting short. Else a pause of the machine would pass for a failure."""
    return IMPATIENCE if STUCK in str(violation) else 1


@cache
def drawn() -> list[Scenario]:
    """The random scenarios, which are the same each time."""
    from covo_fsm.testing.strategies import scenarios  # first: its error names the extra

    import hypothesis  # isort: skip

    found: list[Scenario] = []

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
        found.append(scenario)

    draw()
    return found


def with_each_fault(
    make: Make,
    scenario: Scenario,
    kinds: Mapping[Place, Sequence[Kind]],
    index: int = 1,
    thinned: bool = False,
    tool: str | None = None,
) -> Iterator[Scenario]:
    """The scenario with one fault of these kinds in the step at `index`, at each point in turn.

    If `thinned`, points that are like several earlier ones are passed over. With a `tool`, so are
    those that are not about it.
    """
    before, step, after = scenario[:index], scenario[index], scenario[index + 1 :]
    rehearsal = Trial(make, [*before, step], hurried=True)
    if rehearsal.violation:
        yield rehearsal.scenario
        rehearsal = Trial(make, [*before, step], hurried=False)
    points, alike = rehearsal.harness.seen[index].points, Counter[object]()
    for place in kinds:
        for kind, (at, point) in product(kinds[place], enumerate(points[place])):
            alike[sort := (kind, point.name if place == "event" else point)] += 1
            if thinned and alike[sort] > MOST_ALIKE.get(place, 2):
                continue
            if can_strike(kind, place, point.name) and tool in (None, point.subject):
                fault = Fault(kind, at, None if Fault(kind, at).where == place else place)
                yield [*before, evolve(step, fault=fault), *after]
