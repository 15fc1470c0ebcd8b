import asyncio
import json

import pytest

from covo_fsm import Agent, Approve, Deny, InvalidArguments, Reject, StoreError, UsageError, tool
from covo_fsm.testing import ScriptedProvider, call, check_trace
from tests.durable.processes import in_child
from tests.durable.support import WatchedStore, results, shop
from tests.support import outline, record


async def paused(store, ledger, batch="send:c refund:a refund:b"):
    """An agent whose session "s" waits, and the ids of the pending calls."""
    agent = shop(store, ledger, batch)
    result = await agent.run("Go.", session_id="s")
    assert result.status == "paused" and list(result.pending) == await agent.pending("s")
    return agent, *(each.id for each in result.pending)


def test_a_call_paused_in_one_process_and_approved_in_two_others_runs_once(make_store, ledger):
    agent = shop(make_store(), ledger, "refund:a")
    result = in_child(agent.run, "Go.")  # with no id, so it is given one
    decisions = {result.pending[0].id: Approve(by="desk")}
    assert ledger.ran == []
    assert in_child(agent.resume, result.session_id, decisions).output == "done"
    with pytest.raises(UsageError, match="not pending"):
        in_child(agent.resume, result.session_id, decisions)
    assert ledger.ran == ["a"]


async def test_decisions_are_matched_by_id_and_the_rest_stay_pending(store, ledger):
    agent, a, b = await paused(store, ledger)
    result = await agent.resume("s", {b: Approve(by="desk")})
    assert [each.id for each in result.pending] == [a] and ledger.ran == ["c", "b"]
    assert len(agent.model.requests) == 1

    result = await agent.resume("s", {a: Reject("Too late.", by="manager")})
    told = results(await agent.history("s"))
    assert result.output == "done" and ledger.ran == ["c", "b"]
    assert "Too late." in told["a"].text and told["a"].is_error
    assert [told[label].decided_by for label in "abc"] == ["manager", "desk", None]


@pytest.mark.parametrize(
    ("bad", "error", "cause"),
    [
        (lambda b: {"nope": Approve()}, UsageError, "'nope' is not pending"),
        (lambda b: {b: True}, UsageError, "not Approve or Reject"),
        (lambda b: {b: Approve({"label": None})}, InvalidArguments, "label"),
        (lambda b: {b: Approve(["b"])}, InvalidArguments, "must be a dict"),
    ],
)
async def test_one_bad_decision_means_that_none_is_acted_on(store, ledger, bad, error, cause):
    agent, a, b = await paused(store, ledger)
    before = await store.read("s")
    with pytest.raises(error, match=cause):
        await agent.resume("s", {a: Approve(), **bad(b)})
    assert await store.read("s") == before and ledger.ran == ["c"]


async def test_a_new_prompt_settles_pending_calls_as_not_run(store, ledger):
    agent, a, _ = await paused(store, ledger)
    events = record(agent)
    told = results((await agent.run("Never mind.", session_id="s")).messages)
    assert "not run" in told["a"].text and "not run" in told["b"].text
    assert not any(event.type.startswith("tool_") for event in events)
    with pytest.raises(UsageError, match="not pending"):
        await agent.resume("s", {a: Approve()})
    assert ledger.ran == ["c"]


@pytest.mark.parametrize(("euros", "paid", "ending"), [(20, [20], "ok"), (900, [], "Too much.")])
async def test_edited_arguments_are_guarded_again_and_told(store, euros, paid, ending):
    payments = []

    def limit(context):
        if context.arguments["euros"] > 100:
            raise Deny("Too much.")

    @tool(needs_approval=True, before=[limit])
    def pay(euros: int) -> str:
        """Pay."""
        payments.append(euros)
        return "ok"

    agent = Agent(ScriptedProvider([call("pay", euros=80), "done"]), tools=[pay], store=store)
    (waiting,) = (await agent.run("Go.", session_id="s")).pending
    await agent.resume("s", {waiting.id: Approve({"euros": euros})})
    told = agent.model.requests[-1].messages[-1].text
    assert payments == paid and f'{{"euros":{euros}}}' in told and told.endswith(ending)


async def test_a_streamed_resume_takes_up_the_open_calls_first(store, ledger):
    agent, a = await paused(store, ledger, "refund:a")
    async with agent.stream(session_id="s", decisions={a: Approve()}) as run:
        events = [event async for event in run]
    check_trace(events)
    assert outline(events)[1:4] == [
        "turn_start",
        "tool_execution_start",
        "tool_execution_end:completed",
    ]


async def test_a_resume_that_stops_before_its_call_keeps_the_decision(store, ledger):
    agent, a = await paused(store, ledger, "refund:a")

    def cancel_as_it_starts(records):
        if records and json.loads(records[0])["data"].get("state") == "started":
            run.cancel()

    stopped = shop(WatchedStore(store, after=cancel_as_it_starts), ledger, "refund:a")
    run = await stopped.start(session_id="s", decisions={a: Approve(by="desk")})
    await asyncio.gather(run.result(), return_exceptions=True)
    assert ledger.ran == [] and [each.id for each in await agent.pending("s")] == [a]
    assert results((await agent.resume("s")).messages)["a"].decided_by == "desk"
    assert ledger.ran == ["a"]


@pytest.mark.parametrize("fails_at", [1, 2])
@pytest.mark.parametrize("committed", [False, True])
async def test_no_approved_call_starts_unless_its_record_is_written(
    store, ledger, fails_at, committed
):
    """The writes are the decision, and that the call starts. A failed one may have landed."""
    agent, a = await paused(store, ledger, "refund:a")
    writes = []

    def fail(records):
        writes.extend(records[:1])
        if records and len(writes) == fails_at:
            raise StoreError("the disk is gone")

    failing = WatchedStore(store, **{"after" if committed else "before": fail})
    with pytest.raises(StoreError, match="disk is gone"):
        await shop(failing, ledger, "refund:a").resume("s", {a: Approve()})
    assert ledger.ran == []
    result = await agent.resume("s", {each.id: Approve() for each in await agent.pending("s")})
    assert result.output == "done"
    assert ledger.ran == ([] if committed and fails_at == 2 else ["a"])
