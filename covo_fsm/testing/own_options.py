"""A run's own options, each with a mark that shows whether a request was made under it."""

from typing import Any

from attrs import frozen

from covo_fsm.errors import MaxTurnsExceeded
from covo_fsm.machine.events import TurnStart
from covo_fsm.testing.choosing import joined
from covo_fsm.testing.laws import Violation
from covo_fsm.testing.seen import Seen
from covo_fsm.tools.definition import tool

SYSTEM_PROMPT = "The kit's prompt for one run."
MAX_TURNS = 2


@frozen
class KitAnswer:
    """The type of one run's output."""

    text: str


@tool
async def kit_extra() -> str:
    """A tool of the conformance kit."""
    return "Done."


def own_options(seen: Seen, tools: Any) -> dict[str, Any]:
    """What a step passes to its run. The user's parts may count on their own type of output."""
    given: dict[str, dict[str, Any]] = {
        "tools": {"tools": joined(tools, [kit_extra])},
        "choose_tools": {"tools": joined(tools, lambda run: [kit_extra] * (run.turn % 2))},
        "system_prompt": {"system_prompt": SYSTEM_PROMPT},
        "output_type": {"output_type": KitAnswer} if seen.is_alone else {},
        "max_turns": {"max_turns": MAX_TURNS},
    }
    return given[seen.step.own] if seen.step.own else {}


def options_stay_in_their_run(seen: Seen) -> None:
    """Each request is made under its run's own options, and under no other run's."""
    turns = [x for x in seen.of_type(TurnStart) if not (x.turn.purpose or x.turn.open_calls)]
    for sent in seen.sent:
        request, own = sent.request, seen.step.own
        has_extra = any(spec.name == kit_extra.name for spec in request.tools)
        is_typed = request.output is not None and request.output.name == KitAnswer.__name__
        for name, is_there, is_due in [
            ("tools", has_extra, own == "tools" or (own == "choose_tools" and sent.turn % 2 == 1)),
            ("system_prompt", SYSTEM_PROMPT in request.system_prompt, own == "system_prompt"),
            ("output_type", is_typed, own == "output_type"),
        ]:
            if is_there and not is_due:
                raise Violation(f"a request has the {name} of another run or turn")
            if is_due and not is_there and seen.is_alone:
                raise Violation(f"a request lacks its run's own {name}")
    limit = MAX_TURNS if seen.step.own == "max_turns" else seen.agent.config.max_turns
    has_run_out = isinstance(seen.error, MaxTurnsExceeded) and seen.is_alone
    if len(turns) > limit or (has_run_out and len(turns) < limit):
        raise Violation(f"a run whose max_turns is {limit} ended after {len(turns)} turns")
