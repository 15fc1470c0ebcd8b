"""Flows and rules in traces: what is shown, what is masked, and what replays."""

import pytest

from covo_fsm import Agent, Approve, ToolError, tool
from covo_fsm.cli import main
from covo_fsm.policies import Redactor, RetryMiddleware
from covo_fsm.rules import at_most, only
from covo_fsm.testing import call
from covo_fsm.tracing import RecordedRun, Tracer, replay
from covo_fsm.tracing.page import render_page
from tests.flows.support import calls, checkout, moves, replying, shop, skips
from tests.tracing.page_runs import data_of

KEY = "sk-abcdefghijklmnopqrstuvwx"


def traced(db, **options):
    agent = shop(**options)
    agent.subscribe(db.tracer)
    return agent


async def assert_all_replay(db, agent):
    ran = list(agent.ran)
    for run in db.runs():
        (db.path.parent / "export").write_text("\n".join(run.lines()))
        (await replay(RecordedRun.read(db.path.parent / "export"), agent)).assert_same()
    assert agent.ran == ran


async def test_the_commands_and_the_page_show_the_stage_and_its_moves(db, capsys):
    agent = traced(db, flow=checkout)
    result = await agent.play(calls("verify pay:break"))
    assert main(["traces", "show", result.run_id, "--db", str(db.path)]) == 0
    assert [line.strip() for line in capsys.readouterr().out.split("\n") if "stage" in line] == [
        "agent_start prompt session=s stage=identify",
        "stage_change identify -> quoted on=verify cause=tool",
        "stage_change quoted -> review on=pay cause=unknown",
        "agent_end completed stage=review",
    ]
    assert main(["traces", "list", "--db", str(db.path)]) == 0
    head, row = capsys.readouterr().out.splitlines()
    assert row[head.index("STAGE") :].startswith("review")
    spans = {s["name"]: s["facts"] for s in data_of(render_page(db.runs()[0].events))["spans"]}
    assert (spans["run"]["Began in"], spans["run"]["Ended in"]) == ("identify", "review")
    assert spans["quoted → review"] == {"Trigger": "pay", "Cause": "unknown"}


def test_a_stage_in_a_trace_cannot_steer_the_terminal(db, capsys):
    result = traced(db, flow=checkout).run_sync("Go.")
    db.sql(r"UPDATE batches SET events = replace(events, 'identify', 'a\u001b[2J')")
    for command in (["list"], ["show", result.run_id]):
        main(["traces", *command, "--db", str(db.path)])
        assert r"a\u001b[2J" in capsys.readouterr().out


@pytest.mark.parametrize("how", ["ok", "false", "decline", "break"])
@pytest.mark.parametrize("governed", [{"flow": checkout}, {"rules": [at_most(1, "pay")]}])
async def test_each_outcome_replays_from_where_its_run_began(db, how, governed):
    agent = traced(db, **governed)
    await agent.play(calls("verify"))
    await agent.play(calls(f"pay:{how} pay"))
    await agent.play(calls("pay"))
    await agent.play(calls(f"verify pay:{how} pay"), session_id=None)
    assert ("pay", "denied") in skips(agent)
    await assert_all_replay(db, agent)


async def test_an_error_after_a_retry_replays_as_unknown(db):
    errors = [ToolError("declined"), RuntimeError()]

    @tool(idempotent=True)
    def pay():
        raise errors.pop()

    def flow(tools):
        tools.pay = pay
        return checkout(tools)

    agent = traced(db, flow=flow, middleware=[RetryMiddleware(wait=0)])
    assert (await agent.play(calls("verify"), call("pay"))).stage == "review"
    await assert_all_replay(db, agent)


async def test_a_when_sees_the_value_and_a_changed_flow_differs_at_the_move(db):
    def wanting(order):
        return lambda tools: checkout(tools, when=lambda context: context.result["order"] == order)

    agent = traced(db, flow=wanting(2))
    await agent.play(calls("verify"), calls("pay"), calls("pay2"))
    assert moves(agent) == [("quoted", "tool"), ("paying", "tool")]
    await assert_all_replay(db, agent)
    difference = (await replay(db.runs()[0], shop(flow=wanting(3)))).difference
    assert (difference.was, difference.recorded.dest) == ("stage_change", "paying")


async def test_runs_with_no_turns_replay(db):
    prompts = []

    class Hook:
        def before_agent_run(self, context):
            prompts.append(context.prompt)

    rules = [at_most(1, "pay", name="once")]
    agent = traced(db, flow=checkout, rules=rules, hooks=[Hook()])
    await agent.set_stage("s", "paying")
    await agent.forget("s", "once")
    await agent.signal("s", "paid", data=KEY)
    await agent.play()
    assert all("Ended in" in render_page(run) for run in db.runs())
    await assert_all_replay(db, agent)
    assert KEY.encode() not in db.bytes()
    assert prompts == ["Go.", "Go."]


async def test_an_approval_replays_in_the_stage_that_it_was_judged_in(db):
    agent = traced(db, flow=checkout, asking="pay")
    (pending,) = (await agent.play(calls("verify pay cancel"))).pending
    assert (await agent.resume("s", {pending.id: Approve()})).stage == "paying"
    await assert_all_replay(db, agent)


async def test_a_call_that_recovery_ran_again_counts_once_in_a_replay(db):
    exports = []

    @tool(idempotent=True)
    async def charge():
        exports.append(await agent.export_session("s"))

    agent = traced(db, more=[charge], rules=[at_most(1, charge)])
    await agent.play(call("charge"))
    await agent.import_session("crashed", exports[0])
    await agent.resume("crashed")
    assert len(exports) == 2
    await assert_all_replay(db, agent)


async def test_a_sub_agent_replays_with_what_its_caller_remembered(db):
    inner = traced(db, rules=[at_most(1, "pay")])
    inner.model.queue += [calls("pay"), "done", calls("pay")]
    ask = call("ask", prompt="Pay.")
    await Agent(replying(ask, ask), tools=[inner.as_tool("ask", "Ask.")]).run("Go.")
    assert skips(inner) == [("pay", "denied")]
    await assert_all_replay(db, inner)


async def test_masking_reaches_what_rules_remember_and_spares_names(db):
    rule = only("pay", after="verify", where=lambda *_: True, name="needs_password")
    agent = shop(flow=checkout, rules=[rule])
    with Tracer(db.path, redact=Redactor(patterns=["quoted|paying"])) as tracer:
        agent.subscribe(tracer)
        await agent.play(calls(f"verify:{KEY}"))
        await agent.play(calls("pay"))
    run = db.runs()[1]
    assert KEY.encode() not in db.bytes()
    assert run.noted(run.start).memory["needs_password"][""]["arguments"] == {
        "order": 1,
        "how": "[REDACTED]",
    }
    assert (run.events[0].stage, run.events[-1].stage) == ("quoted", "paying")
    assert [(e.source, e.dest) for e in run.events if hasattr(e, "dest")] == [("quoted", "paying")]
    await assert_all_replay(db, agent)
