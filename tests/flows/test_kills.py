"""SIGKILL on either side of every write of a story with a flow and rules, and each recovery."""

import asyncio
import itertools
import os
from contextlib import suppress

import pytest

from covo_fsm import Agent, Approve, Flow, IllegalTransition, SessionNotFound, tool
from covo_fsm.rules import at_most, never, only
from covo_fsm.runtime.tool_call import Call
from covo_fsm.stores import SQLiteStore
from covo_fsm.testing import call, check_trace
from tests.durable.processes import Child, die, in_child
from tests.durable.support import Ledger, WatchedStore
from tests.flows.support import replying
from tests.support import record

GREEDY = "pay verify pay pay ship ship courier courier refund"


def greedy():
    names = GREEDY.split()
    return [call(name, prompt="Go.") if name == "courier" else call(name) for name in names]


def shop(store, ledger):
    """Only the flow keeps `pay` to one call. Only rules do so for `ship` and a courier's `tip`."""

    def noting(name, **options):
        async def act():
            ledger.add("ran", name, None)
            return "Done."

        return tool(act, name=name, **options)

    flow = Flow()
    for name in "identify", "quoted", "paying", "review", "done":
        flow.stage(name)
    flow.edge("identify", "quoted", on=noting("verify", idempotent=True), unknown="stay")
    flow.edge("quoted", "paying", on=noting("pay", needs_approval=True), unknown="review")
    flow.edge(["paying", "review"], "done", signal="paid")
    courier = Agent(replying(*[[call("tip"), call("tip")], "done"] * 4), tools=[noting("tip")])
    rules = [
        only("ship", after="pay"),
        at_most(1, "ship"),
        at_most(1, "tip"),
        never("refund", after="pay"),
        only("refund", after="verify"),
    ]
    tools = [noting("ship"), noting("refund"), courier.as_tool("courier", "Delivers.")]
    return Agent(replying(), tools=tools, flow=flow, rules=rules, store=store)


async def approve_all(agent, result):
    while result.pending:
        decisions = {each.id: Approve() for each in result.pending}
        result = await agent.resume(result.session_id, decisions)


async def ask_for_everything(agent, session):
    agent.model.queue.append(greedy())
    await approve_all(agent, await agent.run("Go.", session_id=session))


async def story(path, ledger, session, fatal):
    moments = itertools.count()

    def moment(records):
        if records and next(moments) == fatal:
            die()

    async with shop(WatchedStore(SQLiteStore(path), moment, moment), ledger) as agent:
        await ask_for_everything(agent, session)
        await agent.signal(session, "paid", signal_id="bank-1")
    return next(moments)


def outcomes(messages, name):
    """For each call of the tool that may have happened, whether it is known to have returned."""
    told = [m for m in messages if m.role == "tool" and m.name == name]
    return [not m.is_error for m in told if not m.is_error or "outcome unknown" in m.text]


def require_stage_fits_results(view):
    paid = outcomes(view.messages, "pay")
    if paid:
        assert view.stage in ("done", "paying" if paid == [True] else "review")
    elif view.messages:
        assert view.stage == ("quoted" if any(outcomes(view.messages, "verify")) else "identify")


async def recover(path, ledger, session, recovery):
    async with shop(SQLiteStore(path), ledger) as agent:
        events, before = record(agent), await agent.session(session)
        require_stage_fits_results(before)
        with suppress(SessionNotFound, IllegalTransition):
            if recovery == "resume":
                await approve_all(agent, await agent.resume(session))
            elif recovery == "signal":
                await agent.signal(session, "paid", signal_id="bank-1")
        recovered = await agent.session(session)
        require_stage_fits_results(recovered)
        if recovery == "signal":
            may_have_paid = "pay" in ledger.ran or bool(outcomes(recovered.messages, "pay"))
            assert (recovered.stage == "done") == may_have_paid
        await ask_for_everything(agent, session)
        require_stage_fits_results(view := await agent.session(session))
    check_trace(events)

    [paid] = outcomes(view.messages, "pay")
    shipped, ran = outcomes(view.messages, "ship"), ledger.ran
    assert ran.count("pay") <= 1, "paid twice"
    assert "pay" in ran or not paid
    assert len(shipped) == paid and sum(shipped) <= ran.count("ship") <= len(shipped)
    assert ran.count("tip") <= 1 and "refund" not in ran
    assert "pay" not in ran or "verify" in ran[: ran.index("pay")]
    return paid, "pay" in ran


def kill_and_recover(tmp_path, choose, recovery):
    def new_case():
        session = os.urandom(8).hex()
        return tmp_path / "agent.db", Ledger(tmp_path / session), session

    whole = new_case()
    count = in_child(story, *whole, None)
    assert whole[1].ran == ["verify", "pay", "ship", "tip"]
    moments, endings = choose(range(count)), set()
    for moment in moments:
        case = new_case()
        with Child(story, *case, moment) as child:
            child.wait_until_killed()
        try:
            endings.add(asyncio.run(recover(*case, recovery)))
        except Exception as error:
            error.add_note(f"killed at moment {moment} of {count}")
            raise
    if len(moments) == count:  # paid; and in doubt, with the money taken and without
        assert endings == {(True, True), (False, True), (False, False)}


@pytest.mark.parametrize("recovery", ["resume", "new prompt", "signal"])
def test_no_law_breaks_when_a_process_is_killed_at_a_write(tmp_path, sample, recovery):
    kill_and_recover(tmp_path, lambda moments: sample(moments, 5), recovery)


@pytest.mark.deep
def test_the_checks_catch_an_engine_that_pays_again(tmp_path, monkeypatch):
    monkeypatch.setattr(Call, "_must_not_repeat", lambda self: False)
    with pytest.raises(AssertionError, match="paid twice"):
        kill_and_recover(tmp_path, list, "resume")
