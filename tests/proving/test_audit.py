"""`audit`, and `covo-fsm check`, on what has already happened."""

import asyncio
import json

import pytest
from attrs import evolve

from covo_fsm import (
    Agent,
    Approve,
    AssistantMessage,
    InvalidHistory,
    OutcomeUnknown,
    ToolCall,
    ToolResult,
    UsageError,
    UserMessage,
    current_run,
    to_json,
    tool,
)
from covo_fsm.cli import main
from covo_fsm.rules import always, at_most, audit, matching, never, only
from covo_fsm.sessions import CallRecord, MessageRecord, OpenCall
from covo_fsm.testing import call
from covo_fsm.tracing import Tracer
from tests.flows import test_airline as airline
from tests.flows.support import calls, replying, shop
from tests.support import record

RULES = [only("pay", after="verify", same="order"), at_most(1, "pay", same="order")]
ONLY, AT_MOST = (rule.name for rule in RULES)


@pytest.mark.parametrize(
    ("played", "broken"),
    [
        ("verify pay verify2 pay2", []),
        ("pay", [(ONLY, 0)]),
        ("verify2 pay", [(ONLY, 1)]),
        ("verify:false pay", [(ONLY, 1)]),
        ("verify:break pay", [(ONLY, 1)]),
        ("pay:decline verify pay:decline pay", []),
        ("verify pay:break pay", [(AT_MOST, 2)]),
        ("verify pay:false pay pay", [(AT_MOST, 2), (AT_MOST, 3)]),
        ("pay pay", [(ONLY, 0), (ONLY, 1), (AT_MOST, 1)]),
    ],
)
async def test_each_outcome_counts_as_it_does_for_the_engine(played, broken):
    history = (await shop().play(*calls(played))).messages
    ids = [m.call_id for m in history if m.role == "tool"]
    assert [(each.rule, ids.index(each.call_id)) for each in audit(RULES, history)] == broken
    assert audit(RULES, (await shop(rules=RULES).play(calls(played))).messages) == []


async def test_an_error_that_leaves_doubt_is_marked_so():
    def pay():
        raise OutcomeUnknown("The bank hung up.")

    history = (await shop(tools="", more=[pay]).play(call("pay"), call("pay"))).messages
    assert (history[2].text, history[2].in_doubt) == ("The bank hung up.", True)
    assert len(audit([at_most(1, pay)], history)) == 1


async def test_arguments_are_read_as_the_function_got_them():
    def pay(order: int = 7) -> str:
        return "Paid."

    played = call("pay", order="7"), call("pay")
    history = (await shop(tools="", more=[pay]).play(*played)).messages
    assert len(audit([at_most(1, pay, same="order")], history)) == 1
    assert len(audit([at_most(1, "pay", same="order")], history, tools=[pay])) == 1
    with pytest.raises(UsageError, match="no argument 'id'"):
        audit([at_most(1, pay, same="id")], history)
    with pytest.raises(UsageError, match="no tool 'pya'"):
        audit([at_most(1, "pya")], history, tools=[pay])


async def test_what_a_person_approved_is_what_counts():
    agent = shop(asking="pay")
    for decision in (Approve(), Approve({"order": 2})):
        (pending,) = (await agent.play(*calls("pay"))).pending
        history = (await agent.resume("s", {pending.id: decision})).messages
    assert audit([never("pay", otherwise="ask"), RULES[1]], await agent.history("s")) == []
    assert len(audit([never("pay")], history)) == 2
    unasked = (await shop().play(*calls("pay"))).messages
    assert len(audit([never("pay", otherwise="ask")], unasked)) == 1


async def test_a_debt_is_laid_to_the_call_that_made_it():
    agent, rule = shop(), always("verify", after="pay", same="order")
    await agent.play(*calls("pay pay2 verify"))
    history = (await agent.play()).messages
    assert [each.call_id for each in audit([rule], history)] == [history[4].call_id]


async def test_the_functions_of_a_rule_may_be_async_and_their_errors_name_the_call():
    async def is_second(call):
        await asyncio.sleep(0.001)
        return call.arguments["order"] == 2

    history = (await shop().play(*calls("pay pay2"))).messages
    assert len(audit([never(matching("pay", is_second))], history)) == 1
    with pytest.raises(KeyError) as failure:
        audit([never(matching("pay", lambda call: call.arguments["euros"]))], history)
    assert history[2].call_id in failure.value.__notes__[0]
    with pytest.raises(InvalidHistory):
        audit(RULES, ["Hello."])


def test_the_airline_calls_that_broke_the_policy_and_went_through():
    found, expected = set(), set()
    for number, steps in enumerate(airline.conversations()):
        history = [UserMessage("Hello.")]
        for place, step in enumerate(each for each in steps if "tool" in each):
            id = f"{number}-{place}"
            history.append(
                AssistantMessage(tool_calls=[ToolCall(id, step["tool"], step["arguments"])])
            )
            history.append(ToolResult(id, step["tool"], step["result"], step["failed"]))
            expected |= {(step["breaks"], id)} if step["breaks"] and not step["failed"] else set()
        first = {each.call_id: each.rule for each in reversed(audit(airline.RULES, history))}
        found |= {(rule, id) for id, rule in first.items()}
    assert len(expected) == 18
    assert found == expected


# The command line


@pytest.fixture
def check(tmp_path, capsys):
    def check(events, *options):
        file = events
        if isinstance(events, list):
            (file := tmp_path / "run.jsonl").write_text("".join(f"{to_json(e)}\n" for e in events))
        return main(["check", str(file), *options]), "".join(capsys.readouterr())

    return check


BY_RULES = "--rules", f"{__name__}:RULES"


async def test_rules_hold_across_the_runs_of_a_session_and_not_across_sessions(check):
    agent = shop()
    await agent.play(*calls("verify"))
    await agent.play(*calls("pay"))
    await agent.play(*calls("verify pay"), session_id="other")
    code, said = check(agent.events, *BY_RULES)
    assert code == 0 and "4 call(s) that the rules name broke none" in said
    await agent.play(*calls("pay"))
    code, said = check(agent.events, *BY_RULES)
    assert code == 1 and "in 's'" in said and AT_MOST in said and ONLY not in said


async def test_calls_that_overlap_are_judged_as_they_ran(check):
    agent = shop(tools="pay", more=[tool(slow_verify, name="verify")])
    await agent.play([call("verify", order=1), call("pay", order=1)])
    assert ONLY in check(agent.events, *BY_RULES)[1]


async def slow_verify(order: int):
    await asyncio.sleep(0.001)


async def test_a_run_that_pauses_keeps_its_calls_in_the_session_that_it_is_given(check):
    agent = shop(asking="pay")
    paused = await agent.play(*calls("verify pay"), session_id=None)
    await agent.resume(paused.session_id, {paused.pending[0].id: Approve()})
    assert check(agent.events, *BY_RULES)[0] == 0


async def test_a_trace_database_with_sub_agents_and_a_session_id_that_is_used_again(
    check, tmp_path
):
    with Tracer(file := tmp_path / "traces.db") as tracer:
        for _ in range(2):
            clerk = shop(tools="pay")
            agent = shop(tools="verify", more=[clerk.as_tool("clerk", "Pays.")])
            for each in (agent, clerk):
                each.subscribe(tracer)
            clerk.model.queue += calls("pay")
            await agent.play(*calls("verify"), call("clerk", prompt="Pay."))
        assert check(file, *BY_RULES)[0] == 0
        clerk.model.queue += calls("pay")
        await agent.play(call("clerk", prompt="Pay."))
    code, said = check(file, *BY_RULES)
    assert (code, len(said.splitlines())) == (1, 1) and AT_MOST in said


async def test_a_call_that_runs_twice_in_a_session(check):
    agent = shop(asking="pay")
    (pending,) = (await agent.play(*calls("pay"))).pending
    start = len(agent.events)
    await agent.resume("s", {pending.id: Approve()})
    assert check(agent.events)[0] == 0
    for kept in (lambda event: True, lambda event: event.type != "history_append"):
        first = [evolve(e, seq=None) for e in agent.events if kept(e)]
        again = [evolve(e, run_id="again", seq=None) for e in agent.events[start:] if kept(e)]
        code, said = check(first + again)
        assert code == 1 and f"call {pending.id!r} of 'pay' runs twice" in said
    assert check(agent.events + [evolve(e, session_id="t") for e in again])[0] == 0


async def test_an_idempotent_call_may_be_repeated_after_a_lost_write(check):
    agent = Agent(replying(call("pay")), tools=[tool(lambda: "Paid.", name="pay", idempotent=True)])
    events = record(agent)
    history = (await agent.run("Pay.", session_id="s")).messages
    lost = [evolve(e, seq=None) for e in events if e.type != "history_append"]
    events.clear()
    await agent.delete_session("s")
    open_call = CallRecord(OpenCall(history[2].call_id, "started"))
    await agent.import_session("s", [*map(MessageRecord, history[:2]), open_call])
    await agent.resume("s")
    assert check(lost + events, "--rules", f"{__name__}:ONCE")[0] == 0
    unmarked = [evolve(e, repeat=False) if hasattr(e, "repeat") else e for e in events]
    assert check(lost + unmarked)[0] == 1


ONCE = at_most(1, "pay")


async def test_a_tool_that_starts_under_another_name(check):
    agent = shop()
    await agent.play(*calls("verify"))
    swapped = [
        evolve(e, name="pay") if e.type == "tool_execution_start" else e for e in agent.events
    ]
    code, said = check(swapped)
    assert code == 1 and "starts as 'pay', but the model asked for 'verify'" in said


async def test_a_masked_key_is_not_guessed_at(check):
    agent = shop()
    await agent.play(*calls("verify"))
    masked = {"arguments": {"order": "[REDACTED]"}}
    events = [evolve(e, **masked) if hasattr(e, "arguments") else e for e in agent.events]
    code, said = check(events, *BY_RULES)
    assert code == 2 and "masked in this trace" in said


async def test_a_rule_may_read_deps():
    history = (await shop().play(*calls("pay"))).messages
    rule = never(matching("pay", lambda call: call.arguments["order"] == current_run().deps))
    assert [len(audit([rule], history, deps=deps)) for deps in (1, 2)] == [1, 0]


BROKEN = [never(matching("pay", lambda call: json.loads("{")))]


@pytest.mark.parametrize(
    ("name", "error"),
    [("ONLY", "a list of rules"), ("NOTHING", "has no 'NOTHING'"), ("BROKEN", "JSONDecodeError")],
)
async def test_rules_that_cannot_be_used(check, name, error):
    agent = shop()
    await agent.play(*calls("pay"))
    code, said = check(agent.events, "--rules", f"{__name__}:{name}")
    assert (code, len(said.splitlines())) == (2, 1) and error in said


@pytest.mark.parametrize(("then", "broken"), [("pay2", False), ("pay", True)])
@pytest.mark.parametrize("how", ["rewind", "fork", "import"])
async def test_a_trace_database_knows_what_came_before(check, tmp_path, how, then, broken):
    agent, id = shop(), "s" if how == "rewind" else "t"
    with Tracer(file := tmp_path / "traces.db") as tracer:
        agent.subscribe(tracer)
        await agent.play(*calls("verify pay verify2"))
        if how == "rewind":
            await agent.rewind("s", before=0)
        elif how == "fork":
            await agent.fork("s", "t")
        else:
            await agent.import_session("t", await agent.export_session("s"))
        await agent.play(*calls(then), session_id=id)
    code, said = check(file, *BY_RULES)
    assert (code, AT_MOST in said, ONLY in said) == (broken, broken, False)
