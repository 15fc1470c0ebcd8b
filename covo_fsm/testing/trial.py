"""One scenario, played on a new harness."""

from collections.abc import Callable
from contextlib import suppress

from covo_fsm.testing.faults import IN_WORDS
from covo_fsm.testing.harness import Harness
from covo_fsm.testing.laws import Violation
from covo_fsm.testing.model import Unplayable
from covo_fsm.testing.runner import Runner
from covo_fsm.testing.scenario import Scenario, Step

Make = Callable[[], Harness]


class Trial:
    """If `hurried`, no sleep of a run is waited for. `impatience` divides the timeout."""

    def __init__(self, make: Make, scenario: Scenario, hurried: bool, impatience: int = 1) -> None:
        self.scenario = scenario
        self.violation: Violation | None = None
        self.harness = make()
        with Runner(watched=True) as runner:
            runner.loop.skip_from = 0 if hurried else self.harness.timeout
            self.harness.timeout /= impatience
            try:
                runner.run(_play(self.harness, scenario))
            except Violation as violation:
                self.violation = violation
        self.in_real_time = not (hurried and runner.loop.has_skipped)

    def told(self, code: str, *names: str) -> str:
        """What was found and which faults led to it, with code that uses the steps and `names`."""
        faults = "".join(
            f"\nIn run {number}, {IN_WORDS[kind]} {point}."
            for number, seen in enumerate(self.harness.seen, 1)
            for kind, point in seen.struck
        )
        imports = "    from covo_fsm import ToolCall\n" * ("ToolCall(" in code)
        imports += f"    from covo_fsm.testing import {', '.join(['Fault', 'Step', *names])}\n"
        return f"{self.violation}{faults}\n\nTo see it again:\n\n{imports}{code}"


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
