"""`prove` on flows whose answer is known."""

from typing import Annotated, Any, Literal, Optional

import pytest

from covo_fsm import Agent, Flow, UsageError, tool
from covo_fsm.policies import ToolPermissions
from covo_fsm.rules import always, at_most, matching, never, only
from covo_fsm.testing import proof, prove
from covo_fsm.testing.goals import may_return_false


def named(name, returns=str, **options):
    def act(order: int = 1):
        raise AssertionError("prove runs no tool")

    act.__annotations__["return"] = returns
    return tool(act, name=name, **options)


verify, pay, edit, lint = named("verify", bool), named("pay"), named("edit"), named("lint")


def checkout(unknown="review", pay=pay, **on_verify):
    flow = Flow()
    for name in ("identify", "quoted", "paying", "review", "done"):
        flow.stage(name)
    flow.edge("identify", "quoted", on=verify, unknown="stay", **on_verify)
    flow.edge("quoted", "paying", on=pay, unknown=unknown)
    flow.edge("paying", "review", signal="doubted")
    flow.edge(["paying", "review"], "done", signal="paid")
    return flow


def path_of(agent, rule):
    with pytest.raises(AssertionError, match="can be broken") as failure:
        prove(agent, holds=[rule])
    return str(failure.value).splitlines()[2].strip()


def test_a_sound_flow_is_proved():
    holds = [at_most(1, pay), only(pay, after=verify), never(verify, after=pay)]
    assert prove(Agent(flow=checkout()), holds=holds, reaches=["done", "identify", pay]) is None


def test_an_unknown_outcome_that_stays_pays_twice():
    path = path_of(Agent(flow=checkout("stay")), at_most(1, pay))
    assert path == "verify → pay (outcome unknown) → pay"
    prove(Agent(flow=checkout("stay"), rules=[at_most(1, pay)]), holds=[at_most(1, pay)])


def test_false_leaves_the_stage_as_it_was():
    path = path_of(Agent(flow=checkout(pay=named("pay", bool))), at_most(1, pay))
    assert path == "verify → pay returns False → pay"


def test_a_when_may_take_false_and_the_message_says_so():
    with pytest.raises(AssertionError, match=r"(?s)verify returns False → pay.*when= on verify"):
        prove(Agent(flow=checkout(when=lambda c: c.result)), holds=[only(pay, after=verify)])


def test_a_signal_may_come_at_any_time():
    flow = checkout()
    flow.edge("review", "quoted", signal="retry")
    path = path_of(Agent(flow=flow), at_most(1, pay))
    assert path == "verify → pay (outcome unknown) → signal retry → pay"


def test_a_rule_that_asks_or_looks_at_data_may_go_either_way():
    for rule in (
        at_most(1, pay, same="order"),
        at_most(1, matching(pay, id)),
        at_most(1, pay, otherwise="ask"),
    ):
        assert path_of(Agent(tools=[pay], rules=[rule]), at_most(1, pay)).startswith("pay → pay")
    by_order = Agent(tools=[pay, verify], rules=[only(pay, after=verify, same="order")])
    prove(by_order, holds=[only(pay, after=verify)])
    where = Agent(tools=[pay, verify], rules=[only(pay, after=verify, where=lambda a, b: True)])
    assert path_of(where, only(pay, after=verify)) == "verify returns False → pay"


def test_a_property_that_asks_holds_where_approval_is_certain():
    asked = never(pay, otherwise="ask")
    prove(Agent(tools=[named("pay", needs_approval=True)]), holds=[asked], reaches=[pay])
    prove(Agent(tools=[pay], rules=[asked]), holds=[asked], reaches=[pay])
    assert path_of(Agent(tools=[named("pay", needs_approval=id)]), asked) == "pay"


def test_always_binds_only_while_its_tool_is_offered():
    rule = always(lint, after=edit)
    prove(Agent(tools=[edit, lint], rules=[rule]), holds=[rule])
    assert path_of(Agent(tools=[edit, lint]), rule) == "edit → answer"
    flow = Flow()
    flow.stage("code", tools=[edit, lint])
    flow.stage("chat")
    flow.handoff("code", "chat", "To talk.")
    assert path_of(Agent(flow=flow, rules=[rule]), rule) == "edit → transfer_to_chat → answer"


def test_a_sub_agent_may_call_its_tools_in_any_order():
    def clerk(name, **options):
        return Agent(tools=[pay], **options).as_tool(name, "Pays.")

    once = at_most(1, pay)
    assert path_of(Agent(tools=[clerk("a")], rules=[at_most(1, "a")]), once) == "a → pay → pay"
    prove(Agent(tools=[clerk("a")], rules=[once]), holds=[once], reaches=[pay])
    prove(Agent(tools=[clerk("a", rules=[once])]), holds=[once])
    two = Agent(tools=[clerk("a", rules=[once]), clerk("b", rules=[once])])
    assert path_of(two, once) == "a → pay → end of a → b → pay"


def test_a_function_may_choose_a_tool_that_another_agent_limits():
    limited = Agent(tools=[pay], rules=[at_most(1, pay)]).as_tool("till", "Takes money.")
    choosing = Agent(tools=lambda context: [pay]).as_tool("desk", "Helps.")
    for agent in Agent(tools=[limited, choosing]), Agent(flow=checkout(), tools=[choosing]):
        with pytest.raises(AssertionError, match="tools=, if it chooses pay"):
            prove(agent, holds=[at_most(1, pay)])
    prove(Agent(tools=[limited, choosing], rules=[at_most(1, pay)]), holds=[at_most(1, pay)])


def test_a_path_names_the_guards_that_it_leans_on():
    agent = Agent(tools=[pay], extensions=[ToolPermissions({"pay": "deny"})])
    with pytest.raises(AssertionError, match="let it through: permissions"):
        prove(agent, holds=[never(pay)])


def test_what_nothing_reaches():
    agent = Agent(flow=checkout(), rules=[never(pay, after=verify)])
    for target, words in (("done", "the stage done"), (pay, "the tool pay")):
        with pytest.raises(AssertionError, match=f"Nothing reaches {words}"):
            prove(agent, reaches=[target])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({}, "nothing to prove"),
        ({"holds": [at_most(1, "pya")]}, "no tool 'pya'"),
        ({"reaches": ["dne"]}, "'dne' is no stage or tool"),
        ({"holds": [at_most(1, pay, same="order")]}, "looks at data"),
        ({"holds": [never(matching(pay, id))]}, "looks at data"),
        ({"holds": [only(pay, after=verify, where=lambda a, b: True)]}, "looks at data"),
    ],
)
def test_mistakes(options, error):
    with pytest.raises(UsageError, match=error):
        prove(Agent(flow=checkout()), **options)


@pytest.mark.parametrize(
    ("hint", "expected"),
    [
        *((hint, True) for hint in (bool, Any, object, bool | None, Optional[bool], "Unknown")),  # noqa: UP045
        *(
            (hint, True)
            for hint in (Literal[False, "no"], Annotated[bool, ""], str | Literal[False])
        ),
        *((hint, False) for hint in (str, int, None, dict, list[bool], Literal[True, 0], "str")),
    ],
)
def test_which_annotations_allow_false(hint, expected):
    assert may_return_false(named("act", hint)) is expected


def long_flow(stages=100):
    """A chain with ways back. Each fifth step needs a check, which may be made at any time."""
    flow, steps = Flow(), [named(f"step{n}", bool) for n in range(stages - 1)]
    for number in range(stages):
        flow.stage(f"s{number}")
    for number, step in enumerate(steps):
        flow.edge(f"s{number}", f"s{number + 1}", on=step, unknown="stay")
        flow.edge(f"s{number + 1}", f"s{number // 2}", signal="back")
    checks = [named(f"check{n}") for n in range(20)]
    return Agent(
        flow=flow, tools=checks, rules=[only(steps[5 * n], after=checks[n]) for n in range(20)]
    )


def test_twenty_independent_rules_are_no_million_states(monkeypatch):
    monkeypatch.setattr(proof, "MOST_STEPS", 30_000)
    agent = long_flow()
    prove(agent, holds=[only("step98", after="check7"), *agent.config.rules], reaches=["s99"])
    path = path_of(agent, never("step98")).split(" → ")
    assert sorted(path) == sorted(
        [*(f"step{n}" for n in range(99)), *(f"check{n}" for n in range(20))]
    )


def test_past_the_limit_it_says_so(monkeypatch):
    monkeypatch.setattr(proof, "MOST_STEPS", 1000)
    with pytest.raises(UsageError, match=r"too large to decide on at_most.pay."):
        prove(Agent(tools=[pay]), holds=[at_most(5000, pay)])
