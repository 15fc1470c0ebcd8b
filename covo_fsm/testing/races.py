"""Calls that overlap must come to no more than the same calls, one at a time."""

from collections import Counter
from collections.abc import Callable

from attrs import evolve

from covo_fsm.machine.events import ToolExecutionEnd
from covo_fsm.testing.laws import Suspicion
from covo_fsm.testing.model import KIT_TOOLS
from covo_fsm.testing.scenario import Scenario, words_of
from covo_fsm.testing.trial import Trial


def race_in(trial: Trial, play: Callable[[Scenario], Trial]) -> Suspicion | None:
    """Judge a trial that begins with one reply, which makes one call several times."""
    if not trial.scenario or any(step.fault or step.parallel for step in trial.scenario):
        return None
    first, *rest = trial.scenario
    words = words_of(first.replies[0]) if len(first.replies) == 1 else []
    if len(words) < 2 or any(word != words[0] for word in words) or not _ends(trial):
        return None
    single = play([evolve(first, replies=[words[:1]]), *rest])
    serial = play([evolve(step, parallel=1) for step in trial.scenario])
    if single.violation or serial.violation:
        return None
    name = _ends(trial)[0].name
    got, due = len(_ends(trial)), len(_ends(serial))
    if got <= due and not _looks_cached(serial, name):
        got, due = (each.harness.probes.unrepeatable[name] for each in (trial, serial))
    if got > due:
        return Suspicion(
            f"there is a race: of {len(words)} calls of {name}, {got} get through side by side, "
            f"and {due} one at a time; mark a call where it is checked, with no await between"
        )
    one, each, together = map(_changes, (single, serial, trial))
    for path in sorted(one):
        if 0 != one[path] == together[path] != each[path]:
            return Suspicion(
                f"there is a race: {len(words)} calls of {name} change {path} by {one[path]} side "
                f"by side, and by {each[path]} one at a time; is it read before an await, and "
                "written after?"
            )
    return None


def _ends(trial: Trial) -> list[ToolExecutionEnd]:
    ends = (end for seen in trial.harness.seen for end in seen.of_type(ToolExecutionEnd))
    return [end for end in ends if end.status == "completed"]


def _looks_cached(serial: Trial, name: str) -> bool:
    """A tool of the user's may be harmless to repeat, and not say so."""
    return name not in KIT_TOOLS and len({e.result and e.result.text for e in _ends(serial)}) == 1


def _changes(trial: Trial) -> Counter[str]:
    changes = trial.harness.at_last.copy()
    changes.subtract(trial.harness.gauges.at_first)
    return changes
