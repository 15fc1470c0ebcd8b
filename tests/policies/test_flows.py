"""Policies beside a flow, and in runs with no turns."""

import pytest

from covo_fsm import Deny, RunDenied
from covo_fsm.policies import (
    AuditHook,
    BudgetHook,
    CompactionHook,
    GuardrailHook,
    RateLimitHook,
    RetryMiddleware,
    ToolPermissions,
)
from covo_fsm.rules import at_most
from covo_fsm.stores import SQLiteStore
from tests.flows.support import calls, checkout, shop
from tests.policies.support import leftovers

KEY = "sk-abcdefghijklmnopqrstuvwx"
ERRANDS = {
    "replace_history": lambda agent: agent.replace_history("s", lambda context: context.messages),
    "signal": lambda agent: agent.signal("s", "paid", data=KEY),
    "set_stage": lambda agent: agent.set_stage("s", "done"),
    "forget": lambda agent: agent.forget("s", "once"),
}


def refuse(*_):
    raise Deny("no")


async def test_audit_records_have_the_stage_and_each_move():
    records = []
    await shop(flow=checkout, hooks=[AuditHook(records.append)]).play(calls("verify pay:break"))
    keys = "source", "dest", "trigger", "cause", "stage"
    assert [[r[key] for key in keys] for r in records if r["phase"] == "stage_change"] == [
        ["identify", "quoted", "verify", "tool", "quoted"],
        ["quoted", "review", "pay", "unknown", "review"],
    ]
    assert list(dict.fromkeys(r["stage"] for r in records)) == ["identify", "quoted", "review"]
    records.clear()
    await shop(hooks=[AuditHook(records.append)]).play(calls("verify"))
    assert {(r["v"], "stage" in r) for r in records} == {(1, False)}


@pytest.mark.parametrize("entry", ERRANDS)
async def test_no_policy_that_stops_a_prompt_stops_a_run_with_no_turns(entry, tmp_path):
    records, limit = [], RateLimitHook(2, on_limit="deny")
    rules, store = [at_most(1, "pay", name="once")], SQLiteStore(tmp_path / "db")
    async with shop(flow=checkout, rules=rules, hooks=[limit], store=store) as first:
        before = await first.play(calls("verify pay"))
        hooks = [
            AuditHook(records.append),
            BudgetHook(max_tokens=0, max_tool_calls=0, max_seconds=60),
            CompactionHook(refuse, max_tokens=1),
            GuardrailHook(refuse),
        ]
        strict = first.evolve(
            hooks=[*hooks, limit], extensions=[ToolPermissions()], middleware=[RetryMiddleware()]
        )
        result = await ERRANDS[entry](strict)
        assert (result.status, result.messages) == ("completed", before.messages)
        change = {"replace_history": ["history_replace"], "forget": []}.get(entry, ["stage_change"])
        assert [r["phase"] for r in records] == ["before_any_run", *change, "after_any_run"]
        assert records[0]["entry"] == entry and KEY not in str(records)
        assert not any(map(leftovers, hooks))
        with pytest.raises(RunDenied):
            await strict.run("More.", session_id="s")


async def test_an_audit_that_cannot_be_written_refuses_a_signal():
    def broken(record):
        raise OSError("disk full")

    agent = shop(flow=checkout)
    await agent.set_stage("s", "paying")
    with pytest.raises(OSError, match="disk full"):
        await agent.evolve(hooks=[AuditHook(broken)]).signal("s", "paid")
    assert (await agent.session("s")).stage == "paying"
