"""A guard that looks right, the test that breaks it, and the rule that mends it.

Run it with `pytest examples/test_guard.py`.
"""

import pytest

from covo_fsm import Agent, Deny, ToolContext, tool
from covo_fsm.rules import at_most
from covo_fsm.testing import check_agent


def charge(euros: int) -> str:
    """Charge the customer's card."""
    return "Charged."


def refuse_a_second(context: ToolContext) -> None:
    if context.state.get("charged"):
        raise Deny("This customer has been charged.")


def note_the_charge(context: ToolContext) -> None:
    context.state["charged"] = True


def guarded_by_hand() -> Agent:
    return Agent(tools=[tool(charge, before=refuse_a_second, after=note_the_charge)])


def guarded_by_a_rule() -> Agent:
    return Agent(tools=[charge], rules=[at_most(1, charge)])


def test_a_crash_comes_between_the_charge_and_the_note():
    with pytest.raises(AssertionError, match=r"charge\(1\) → crash → charge\(1\)"):
        check_agent(guarded_by_hand, holds=[at_most(1, charge)], run_tools=True)


def test_the_rule_counts_a_call_before_it_starts():
    check_agent(guarded_by_a_rule, holds=[at_most(1, charge)], reaches=[charge], run_tools=True)
