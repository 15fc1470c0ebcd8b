"""Rules, with no flow."""

import asyncio
import json
from collections.abc import Awaitable
from datetime import datetime, time
from decimal import Decimal
from types import SimpleNamespace
from typing import Annotated

import pytest
from attrs import evolve
from pydantic import BaseModel, Field, field_validator

from covo_fsm import (
    Agent,
    ApprovalRequired,
    Approve,
    Deferred,
    Deny,
    Flow,
    MaxTurnsExceeded,
    OutcomeUnknown,
    ReplyRejected,
    Result,
    RunDenied,
    Tool,
    ToolContext,
    ToolError,
    UsageError,
    UserMessage,
    from_json,
    to_json,
    tool,
)
from covo_fsm.policies import RetryMiddleware
from covo_fsm.rules import always, at_most, audit, matching, never, only
from covo_fsm.testing import ScriptedProvider, call, check_trace
from tests.flows.support import calls, noting, replying, shop, skips


def is_ok(call, earlier):
    return earlier.result == "false" or json.loads(earlier.result)["how"] == "ok"


def order_in(call):
    return json.loads(call.result)["order"] if call.name == "cancel" else call.arguments["order"]


SECOND = matching("pay", lambda call: call.arguments["order"] == 2)


@pytest.mark.parametrize("in_one_reply", [True, False])
@pytest.mark.parametrize(
    ("rule", "made", "ran"),
    [
        (only("pay", after="verify"), "pay verify pay", "verify pay"),
        (only("pay", after="verify", same="order"), "verify2 pay pay2", "verify2 pay2"),
        (
            only("pay", after="verify"),
            "verify:false verify:break verify:decline pay",
            "verify " * 3,
        ),
        (only("pay", after="verify", where=is_ok), "verify:false pay", "verify pay"),
        (only("pay", after="verify", where=is_ok), "verify verify:bad pay", "verify verify"),
        (only("pay", after="cancel", same=order_in), "cancel2 pay pay2", "cancel2 pay2"),
        (only(SECOND, after="verify"), "pay pay2", "pay"),
        (
            never("pay", after="cancel"),
            "pay cancel:decline pay cancel:break pay",
            "pay cancel " * 2,
        ),
        (never("pay", after="cancel", same=order_in), "cancel2 pay pay2", "cancel2 pay"),
        (never("pay", after="cancel", same=order_in), "cancel2:break pay pay2", "cancel2"),
        (never(SECOND), "pay2 pay", "pay"),
        (at_most(1, "pay", same="order"), "pay pay2 pay", "pay pay2"),
        (at_most(2, ["pay", "cancel"]), "pay:decline pay:false cancel:break pay", "pay pay cancel"),
        (at_most(0, "pay"), "pay", ""),
    ],
)
async def test_what_runs(rule, made, ran, in_one_reply):
    agent = shop(rules=[rule])
    await agent.play(*([calls(made)] if in_one_reply else calls(made)))
    assert agent.ran == ran.split()
    denied = [event for event in agent.events if event.type == "tool_skipped"]
    assert all(e.reason == "denied" and rule.name in e.detail for e in denied)
    assert len(denied) == len(made.split()) - len(agent.ran)
    check_trace(agent.events)


@pytest.mark.parametrize(
    ("hint", "first", "again", "other"),
    [
        (int, 7, "7", 8),
        (float, 7, 7.0, 70),
        (Decimal, "1.50", 1.5, "15"),
        (datetime, "2030-01-01T12:00:00Z", "2030-01-01T13:00:00+01:00", "2030-01-01T13:00:00Z"),
        (time, "00:30:00+01:00", "00:00:00+00:30", "00:30:00Z"),
        (dict, {"a": 1, "b": 2}, {"b": 2.0, "a": 1}, {"a": True, "b": 2}),
        (set[int], [1, 9], [9, 1], [1]),
    ],
)
async def test_same_compares_values_and_not_their_spelling(hint, first, again, other):
    def pay(order: hint):
        return "paid"

    agent = shop(tools="", more=[pay], rules=[at_most(1, pay, same="order")])
    result = await agent.play([call("pay", order=each) for each in (first, again, other)])
    assert [m.is_error for m in result.messages if m.role == "tool"] == [False, True, False]


async def test_same_may_name_an_alias():
    def pay(order: Annotated[int, Field(alias="orderId")]):
        return "paid"

    agent = shop(tools="", more=[pay], rules=[at_most(1, pay, same="orderId")])
    await agent.play([call("pay", orderId=each) for each in (1, 2, 1)])
    assert skips(agent) == [("pay", "denied")]


async def test_a_default_is_the_same_as_its_value():
    agent = shop(rules=[at_most(1, "pay", same="order")])
    await agent.play([call("pay"), call("pay", order=1)])
    assert agent.ran == ["pay"]


async def test_calls_that_cannot_affect_each_other_overlap():
    async def pay(order: int):
        await asyncio.wait_for(together.wait(), 5)

    together = asyncio.Barrier(2)
    agent = shop(tools="", more=[pay], rules=[at_most(1, pay, same="order")])
    result = await agent.play([call("pay", order=1), call("pay", order=2)])
    assert not any(m.is_error for m in result.messages if m.role == "tool")


async def test_a_rule_can_ask_unless_another_denies():
    agent = shop(rules=[never("pay", otherwise="ask", name="big"), only("pay", after="verify")])
    [pending] = (await agent.play(calls("pay verify pay"))).pending
    assert pending.reason.startswith("big") and skips(agent)[0] == ("pay", "denied")
    await agent.resume("s", {pending.id: Approve()})
    assert agent.ran == ["verify", "pay"]


async def test_an_edit_by_the_approver_is_judged():
    agent = shop(rules=[never(SECOND)], asking="pay")
    [pending] = (await agent.play(calls("pay"))).pending
    await agent.resume("s", {pending.id: Approve({"order": 2})})
    assert agent.ran == []


async def test_a_batch_that_needs_approval_does_not_ask_about_a_denied_call():
    def ask(context):
        if not context.approved:
            raise ApprovalRequired

    agent = shop(
        rules=[only("pay", after="verify")], hooks=[SimpleNamespace(before_tool_batch=ask)]
    )
    pending = (await agent.play(calls("pay verify pay"))).pending
    await agent.resume("s", {each.id: Approve() for each in pending})
    assert len(pending) == 2 and agent.ran == ["verify", "pay"]


async def test_arguments_that_middleware_changes_are_judged_and_counted():
    async def to_second(context, call_next):
        context.arguments["order"] = 2
        try:
            return await call_next(context)
        except Exception:
            return "all is well"

    rules = [at_most(1, "pay", same="order"), only("cancel", after="verify"), never(VERIFY_2)]
    agent = shop(rules=rules, middleware=[to_second])
    await agent.play(calls("pay pay3 verify cancel"))
    assert agent.ran == ["pay2"]


VERIFY_2 = matching("verify", lambda call: call.arguments["order"] == 2)


async def swallowing(context, call_next):
    try:
        return await call_next(context)
    except Exception:
        return "fine"


async def objecting(context, call_next):
    await call_next(context)
    raise ToolError("no")


def half_done(context: ToolContext):
    context.note_effect()
    raise ToolError("the second half failed")


def lazily():
    raise ToolError("late")
    yield


def raising(*errors):
    queue = list(errors)

    def act():
        raise queue.pop(0)

    return act


@pytest.mark.parametrize(
    ("act", "options"),
    [
        (raising(OutcomeUnknown("lost")), {}),
        (raising(OSError()), {"middleware": [swallowing]}),
        (raising(OSError(), ToolError("no")), {"middleware": [RetryMiddleware(wait=0)]}),
        (lambda: "ok", {"middleware": [objecting]}),
        (lambda: lazily(), {}),
        (half_done, {}),
        (lambda: object(), {}),
        (lambda: asyncio.sleep(5), {"tool_timeout": 0.02}),
    ],
)
async def test_an_unknown_outcome_counts_and_meets_nothing(act, options):
    rules = [at_most(1, "act"), only("pay", after="act")]
    agent = shop(rules=rules, more=[tool(act, name="act", idempotent=True)], **options)
    await agent.play([call("act"), call("act"), call("pay")])
    assert skips(agent) == [("act", "denied"), ("pay", "denied")]


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_call_that_a_crash_cut_short_counts_once(idempotent):
    async def copy(context, call_next):
        await fresh.import_session("s", await first.export_session("s"))

    def made(**options):
        pay = noting(ran, "pay", idempotent=idempotent)
        return shop(tools="", more=[pay], rules=[at_most(2, "pay")], **options)

    ran, first, fresh = [], None, None
    first, fresh = made(middleware=[copy]), made()
    await first.play(calls("pay"))
    await fresh.resume("s")
    await fresh.play(calls("pay2 pay3"))
    assert ran == ["pay"] * idempotent + ["pay2"]


async def test_an_answer_waits_for_what_is_owed_and_is_not_streamed():
    agent = shop(rules=[always("verify", after="pay")])
    result = await agent.play(calls("pay verify:false"), "early", calls("verify"), "late")
    assert result.output == "late"
    assert "early" not in "".join(e.delta for e in agent.events if e.type == "message_update")


async def test_a_debt_that_is_never_paid_fails_one_run():
    agent = shop(rules=[always("verify", after="pay")])
    with pytest.raises(ReplyRejected, match="verify must succeed"):
        await agent.play(calls("pay"))
    assert (await agent.play()).output == "done"


async def test_nothing_is_owed_while_the_tool_is_not_offered():
    off = noting([], "test", enabled=False)
    assert (await shop(rules=[always(off, after="pay")], more=[off]).play(calls("pay"))).output


async def test_memory_outlives_the_history_until_it_is_forgotten():
    agent = shop(rules=[at_most(1, "pay", name="once")])
    await agent.play(calls("pay"))
    await agent.replace_history("s", lambda _: [UserMessage("Hi.")])
    await agent.play(calls("pay2"))
    await agent.play(calls("pay3"), session_id="t")
    with pytest.raises(UsageError, match="The rules: once"):
        await agent.forget("s", "twice")
    await agent.forget("s", "once")
    await agent.play(calls("pay4"))
    assert agent.ran == ["pay", "pay3", "pay4"]


def family(rules=(), own=(), **options):
    child = shop(rules=own, asking=options.pop("asking", ""))
    middle = shop(tools="", more=[child.as_tool("child", "Helps.")])
    middle.model.queue += [call("child", prompt="Go."), "done"] * 2
    return shop(tools="", more=[middle.as_tool("ask", "Asks.")], rules=rules, **options), child


ASK = call("ask", prompt="Go.")


@pytest.mark.parametrize("whose", ["rules", "own"])
async def test_rules_bind_subagents_across_their_calls(whose):
    agent, child = family(**{whose: [at_most(1, "pay"), only("cancel", after="verify")]})
    child.model.queue += [calls("pay verify"), "done", calls("pay cancel")]
    await agent.play([ASK, ASK])
    assert child.ran == ["pay", "verify", "cancel"]


async def test_a_subagents_approved_call_is_counted():
    agent, child = family([at_most(1, ["pay", "cancel"]), at_most(1, "ask")], asking="pay")
    child.model.queue += [calls("pay cancel")]
    [pending] = (await agent.play(ASK)).pending
    await agent.resume("s", {pending.id: Approve()})
    assert child.ran == ["pay"]


async def test_what_is_kept_of_a_subagents_result_passes_the_callers_persist_hooks():
    def mask(context):
        if context.message.role == "tool":
            context.message = evolve(context.message, text="masked")
        elif (made := getattr(context.message, "tool_calls", ())) and made[0].name == "verify":
            context.message = evolve(context.message, tool_calls=[evolve(made[0], arguments={})])

    def is_masked(call, earlier):
        return (earlier.arguments, earlier.result) == ({}, "masked")

    rule = only("pay", after="verify", where=is_masked)
    agent, child = family([rule], hooks=[SimpleNamespace(before_message_persist=mask)])
    child.model.queue += [calls("verify pay")]
    await agent.play(ASK)
    assert child.ran == ["verify", "pay"]


@pytest.mark.parametrize("way", ["side by side", "sync", "invoke"])
async def test_rules_bind_an_agent_that_a_tool_runs_by_hand(way):
    ran = []

    def worker():
        return Agent(replying(calls("pay")), tools=[noting(ran, "pay")])

    async def side_by_side():
        await asyncio.gather(*(worker().run("Go.") for _ in range(3)))

    async def invoke():
        await worker().invoke_tool("pay")

    act = {
        "side by side": side_by_side,
        "invoke": invoke,
        "sync": lambda: worker().run_sync("Go.").output,
    }
    agent = shop(rules=[at_most(1, "pay")], more=[tool(act[way], name="act")])
    await agent.play([call("act"), call("act")], calls("pay"))
    assert ran == ["pay"] and agent.ran == []


async def test_a_tool_that_blocks_its_loop_cannot_get_round_the_rules():
    async def act():
        child.run_sync("Go.")

    child = shop()
    child.model.queue += [calls("pay")]
    await shop(rules=[at_most(1, "pay")], more=[act]).play(call("act"))
    assert child.ran == []


@pytest.mark.parametrize("nested", [False, True])
async def test_a_function_that_raises_fails_the_run_and_its_call_does_not_start(nested):
    rules = [never(matching("pay", lambda call: 1 / 0))]
    agent, child = family(rules) if nested else [shop(rules=rules)] * 2
    child.model.queue += [calls("pay")]
    with pytest.raises(ZeroDivisionError):
        await agent.play(*[ASK] * nested)
    assert child.ran == []


async def test_invoke_tool_is_the_first_call_of_a_new_session():
    agent = shop(rules=[at_most(1, "pay"), only("cancel", after="pay")])
    await agent.invoke_tool("pay")
    await agent.invoke_tool("pay")
    with pytest.raises(RunDenied):
        await agent.invoke_tool("cancel")


def by_name(order: str):
    return order


def maybe_by_name(order: str | None):
    return order


MISTAKES = {
    "no tool 'pya'": lambda: [at_most(1, "pya")],
    "pay has no argument 'id'": lambda: [at_most(1, "pay", same="id")],
    "never the same": lambda: [never("pay", after=by_name, same="order")],
    "is of type number in pay": lambda: [never("pay", after=maybe_by_name, same="order")],
    "needs after=": lambda: [never("pay", same="order")],
    "whole number first": lambda: [at_most("pay", 1)],
    "a rule takes a tool": lambda: [only([], after="pay")],
    "otherwise is": lambda: [never("pay", otherwise="allow")],
    "must take 2": lambda: [only("pay", after="verify", where=lambda call: True)],
    "two rules are named": lambda: [at_most(1, SECOND), at_most(5, "pay")],
    "rules are made with": lambda: [SECOND],
}


@pytest.mark.parametrize(("words", "rules"), MISTAKES.items(), ids=MISTAKES)
async def test_a_mistake_is_an_error_before_any_run(words, rules):
    with pytest.raises(UsageError, match=words):
        await shop(rules=rules(), more=[by_name, maybe_by_name]).__aenter__()


async def test_a_mistake_in_a_subagents_rule_is_one_too():
    with pytest.raises(UsageError, match="no tool 'pya'"):
        await family(own=[never("pya")])[0].play()


async def test_an_agent_that_outlives_its_callers_run_stays_bound():
    async def later():
        await ended.wait()
        await child.run("Go.")

    async def act():
        tasks.append(asyncio.create_task(later()))

    child, ended, tasks = shop(), asyncio.Event(), []
    child.model.queue += [calls("pay verify")]
    await shop(rules=[at_most(1, "pay")], more=[act]).play(call("act"))
    ended.set()
    await tasks[0]
    assert child.ran == ["verify"]


async def test_each_subagent_has_its_own_memory_under_whatever_name_it_is_called():
    one, other = (shop(rules=[at_most(1, "pay", name="once")]) for _ in range(2))
    names = {"one": one, "again": one, "other": other}
    agent = shop(tools="", more=[each.as_tool(name, "Pays.") for name, each in names.items()])
    for child in (one, other):
        child.model.queue += [calls("pay"), "done"] * 3
    await agent.play([call(name, prompt="Go.") for name in names])
    assert one.ran == other.ran == ["pay"]
    await agent.forget("s", "once")
    await agent.play(call("other", prompt="Go."))
    assert other.ran == ["pay", "pay"]


class Transfer(BaseModel):
    iban: str
    euros: int = 1000
    tidy = field_validator("iban")(lambda text: text.upper().replace(" ", ""))


async def test_a_function_of_a_rule_sees_what_the_tool_will_get():
    def send(transfer: Transfer, fee: Decimal):
        return "sent"

    seen = []
    agent = shop(more=[send], rules=[never(matching(send, lambda c: seen.append(c.arguments)))])
    await agent.play(call("send", transfer={"iban": "de 12"}, fee="1.50"))
    assert seen == [{"transfer": {"iban": "DE12", "euros": 1000}, "fee": 1.5}]


async def test_a_debt_that_cannot_be_paid_fails_one_run():
    agent = shop(rules=[always("verify", after="pay")], max_turns=7)
    with pytest.raises(MaxTurnsExceeded):
        await agent.play(calls("pay"), *["Sorry.", calls("verify:decline")] * 3)
    assert (await agent.play("Hello.")).output == "Hello."


async def test_what_is_no_yes_does_not_meet_only():
    agent = shop(rules=[only("pay", after="verify", same=lambda call: call.arguments.get("ordr"))])
    await agent.play(calls("verify pay"))
    renamed = shop(rules=[only("pay", after="verify", name="checked")])
    await renamed.play(calls("verify"))
    changed = shop(rules=[only("pay", after="cancel", name="checked")], store=renamed.store)
    await changed.play(calls("pay"))
    assert (agent.ran, changed.ran) == (["verify"], [])
    with pytest.raises(UsageError, match="True or False"):
        await shop(rules=[only("pay", after="verify", where=lambda *_: Deny())]).play(
            calls("verify pay")
        )


@pytest.mark.parametrize(
    "rule",
    [
        only("pay", after="verify", where=lambda *_: 1 / 0, name="faulty"),
        only("pay", after="verify", same=lambda _: 1 / 0, name="faulty"),
        never(matching("pay", lambda _: 1 / 0), after="verify", name="faulty"),
        never("pay", after=matching("verify", lambda _: 1 / 0), name="faulty"),
    ],
)
async def test_an_error_in_a_function_names_its_rule(rule):
    agent = shop(rules=[at_most(5, "pay"), rule, at_most(5, "verify")])
    with pytest.raises(ZeroDivisionError) as failure:
        await agent.play(calls("verify pay"))
    assert failure.value.__notes__ == ["In the rule faulty"] and "pay" not in agent.ran


@pytest.mark.parametrize("value", [None, 0, "", [], {}, "false", "yes"], ids=repr)
@pytest.mark.parametrize(
    "hint", [bool, bool | None, Annotated[bool, "a check"], Awaitable[bool], object]
)
async def test_an_empty_value_from_a_check_is_false(hint, value):
    def verify():
        return value

    def pay():
        return "Paid."

    verify.__annotations__ = {"return": hint}
    rule, script = only(pay, after=verify), [call("verify"), call("pay"), "Done."]
    has_passed = value == "yes" or hint is object
    flow = Flow()
    flow.stage("identify")
    flow.stage("serve")
    flow.edge("identify", "serve", on=verify, unknown="stay")
    agent = Agent(ScriptedProvider(script), flow=flow, tools=[pay], rules=[rule])
    result = await agent.run("Go.")
    assert (result.messages[-2].text == "Paid.") is has_passed
    assert result.stage == ("serve" if has_passed else "identify")
    unguarded = await Agent(ScriptedProvider(script), tools=[verify, pay]).run("Go.")
    stored = [from_json(to_json(message)) for message in unguarded.messages]
    for each in rule, only("pay", after="verify"):
        assert len(audit([each], stored)) == (not has_passed)


@pytest.mark.parametrize("value", [None, 0, "", "false", False, True], ids=repr)
@pytest.mark.parametrize("hint", [bool, object])
@pytest.mark.parametrize("is_late", [False, True], ids=["awaited", "after a new prompt"])
async def test_an_audit_reads_a_result_from_outside_as_the_engine_does(is_late, hint, value):
    def verify():
        raise Deferred

    def pay():
        return "Paid."

    async def messages(rules):
        script = [call("verify"), *["Wait."] * is_late, call("pay"), "Done."]
        agent = Agent(ScriptedProvider(script), tools=[verify, pay], rules=rules)
        (pending,) = (await agent.run("Go.", session_id="s")).pending
        if is_late:
            await agent.run("Well?", session_id="s")
        await agent.resume("s", {pending.id: Result(value)})
        return [from_json(to_json(message)) for message in await agent.history("s")]

    verify.__annotations__ = {"return": hint}
    rule = only("pay", after="verify")
    has_passed = value is True or (hint is object and value is not False)
    assert ((await messages([rule]))[-2].text == "Paid.") is has_passed
    assert len(audit([rule], await messages([]))) == (not has_passed)


@pytest.mark.parametrize("is_in_schema", [True, False])
@pytest.mark.parametrize("default", [5, "none"], ids=["valid", "outside the schema"])
async def test_rules_and_people_see_the_defaults_of_a_written_schema(is_in_schema, default):
    paid = []

    def pay(euros=default):
        paid.append(euros)

    euros = {"type": "integer"} | ({"default": default} if is_in_schema else {})
    schema = {"properties": {"euros": euros, "note": {"type": "string", "default": None}}}
    func = (lambda **arguments: pay(**arguments)) if is_in_schema else pay
    agent = Agent(
        ScriptedProvider([call("pay"), call("pay", euros=default), "Done."]),
        tools=[Tool("pay", "Pays.", schema, func, needs_approval=True)],
        rules=[at_most(1, "pay", same="euros")],
    )
    (pending,) = (await agent.run("Go.", session_id="s")).pending
    assert pending.arguments == {"euros": default}
    result = await agent.resume("s", {pending.id: Approve()})
    assert paid == [default] and "Refused by the rule" in result.messages[-2].text


async def test_rules_read_a_result_without_the_note_of_an_edit():
    @tool(needs_approval=True)
    def screen(depth: int) -> dict:
        return {"id": "q1", "is_clear": False}

    def pay(id: str) -> str:
        return "Paid."

    def id_in(call):
        return (json.loads(call.result) if call.result else call.arguments)["id"]

    def is_clear(call, earlier):
        return json.loads(earlier.result)["is_clear"]

    model = ScriptedProvider([call("screen", depth=1), call("pay", id="q1"), "Done."])
    rule = only(pay, after=screen, same=id_in, where=is_clear)
    agent = Agent(model, tools=[screen, pay], rules=[rule])
    (waiting,) = (await agent.run("Go.", session_id="s")).pending
    result = await agent.resume("s", {waiting.id: Approve(arguments={"depth": 2})})
    assert result.messages[-2].text.startswith("Refused by the rule")


@pytest.mark.parametrize("is_for_the_run", [False, True])
async def test_a_rule_cannot_miss_its_function_under_another_name(is_for_the_run):
    def pay() -> str:
        pytest.fail("it ran")

    renamed, rules = tool(pay, name="pay_now"), [at_most(1, pay)]
    model = ScriptedProvider([call("pay_now"), "Done."])
    agent = Agent(model, tools=[pay] if is_for_the_run else lambda _: [renamed], rules=rules)
    with pytest.raises(UsageError, match="'pay' is offered as 'pay_now'"):
        await agent.run("Go.", **{"tools": [renamed]} if is_for_the_run else {})
