"""`start`, `attach` and `events(after=)`."""

import asyncio
import threading

import pytest

from covo_fsm import Agent, EventsLost, RunCancelled, SessionBusy, SessionNotFound, ToolContext
from covo_fsm.runtime.feeds import BACKLOG
from covo_fsm.runtime.runs import KEPT_FOR_ATTACH
from covo_fsm.testing import ScriptedProvider, call, check_trace
from tests.durable.support import shop
from tests.support import record


class Tally:
    """An extension whose events are changes, and whose snapshot is the total."""

    name = "tally"

    def init(self, agent): ...

    def dispose(self): ...

    def tools(self):
        async def count(context: ToolContext) -> str:
            """Count one."""
            context.state["total"] = context.state.get("total", 0) + 1
            context.emit("add", 1)
            return "counted"

        return [count]

    def snapshot_events(self, context):
        return [("total", context.state.get("total", 0))]


def total(events):
    known = None
    for event in events:
        if event.type == "custom":
            known = event.data if event.name == "total" else known + event.data
    return known


async def listen(run, after=None):
    return [event async for event in run.events(after)]


def numbered(events):
    return [event for event in events if event.seq is not None]


async def test_a_listener_that_attaches_at_any_event_misses_nothing(store):
    script = [[call("count"), call("count")], ["One more.", call("count")], "All three are done."]
    agent = Agent(ScriptedProvider(script), extensions=[Tally()], store=store)
    await agent.__aenter__()
    events, listeners, subscribers = record(agent), [], []

    def attach(event):
        run = agent.attach("s")
        for after in None, event.seq, event.seq // 2:
            listeners.append((after, asyncio.create_task(listen(run, after))))
        subscribers.append((event.seq, heard := []))
        run.subscribe(heard.append)

    agent.subscribe(attach)
    await (await agent.start("Go.", session_id="s")).result()
    check_trace(events)
    assert len(subscribers) == len(events) > 30
    for after, listener in listeners:
        heard = await listener
        assert numbered(heard) == events[0 if after is None else after + 1 :]
        assert total(heard) == 3
    for seq, heard in subscribers:
        assert numbered(heard) == events[seq + 1 :]
        assert total(heard) == 3


async def test_listeners_on_other_threads_and_loops_hear_the_same(store, ledger):
    joined = threading.Barrier(3)

    async def wait_for_listeners(context):
        if context.turn == 1:
            await asyncio.to_thread(joined.wait, 60)
        return "Be brief."

    async def on_its_own_loop():
        heard = []
        async for event in agent.attach("s"):
            heard.append(event)
            if event.seq == 0:
                joined.wait(60)
        return heard, (await agent.attach("s").result()).output

    def with_no_loop():
        heard = agent.attach_sync("s").events()
        first = next(heard)
        joined.wait(60)
        return [first, *heard], agent.attach_sync("s").result().output

    agent = shop(store, ledger, "send:a charge:b", system_prompt=wait_for_listeners)
    events = record(agent)
    await agent.start("Go.", session_id="s")
    listeners = asyncio.to_thread(asyncio.run, on_its_own_loop()), asyncio.to_thread(with_no_loop)
    assert await asyncio.gather(*listeners) == [(events, "done")] * 2


@pytest.mark.parametrize("words", [BACKLOG - 100, BACKLOG + 100])
async def test_a_stalled_listener_never_slows_the_run_and_is_told_of_a_gap(words):
    agent = Agent(ScriptedProvider(["word " * words]))
    run = await agent.start("Go.", session_id="s")
    keeping_up, stalled = asyncio.create_task(listen(run)), run.events()
    first = await anext(stalled)
    await run.result()
    events = await keeping_up
    assert [event.seq for event in events] == list(range(len(events))) and len(events) > words
    if words < BACKLOG:
        assert [first, *[event async for event in stalled]] == events
    else:
        with pytest.raises(EventsLost):
            [event async for event in stalled]
        assert await listen(run) == events[-BACKLOG:]


async def test_a_run_outlives_its_listeners_and_holds_its_session_until_it_ends(store):
    agent = Agent(ScriptedProvider([["Wait", 3600.0], "done"]), store=store)
    run = await agent.start("Go.", session_id="s")
    async for event in run:
        if event.type == "message_update":
            break
    for wait in run.result(), listen(run):
        waiter = asyncio.create_task(wait)
        await asyncio.sleep(0)
        waiter.cancel()
        await asyncio.wait([waiter])
    for action in agent.run("Again.", session_id="s"), agent.delete_session("s"):
        with pytest.raises(SessionBusy):
            await action
    assert run.state == "message" and len(await agent.history("s")) == 1
    agent.attach("s").cancel()
    with pytest.raises(RunCancelled):
        await run.result()
    assert (await agent.run("Again.", session_id="s")).output == "done"


async def test_only_a_sessions_latest_run_and_only_recent_ones_can_be_attached_to():
    agent = Agent(ScriptedProvider(lambda request: "ok"))
    for number in range(KEPT_FOR_ATTACH + 1):
        await (await agent.start("Go.", session_id=str(number))).result()
    await agent.delete_session("1")
    await agent.run("Not detached.", session_id="2")
    for session in "0", "1", "2", "unknown":
        with pytest.raises(SessionNotFound):
            agent.attach(session)
    assert (await listen(agent.attach("3")))[-1].type == "agent_end"


def test_the_sync_twins_start_steer_and_reconnect(make_store, ledger):
    steered = threading.Event()
    with shop(make_store(), ledger, "send:a", moment=lambda: steered.wait(60)) as agent:
        run = agent.start_sync("Go.", session_id="s")
        seen = next(event for event in run if event.type == "tool_execution_start")
        agent.attach_sync("s").steer("Left!")
        steered.set()
        rest = list(agent.attach_sync("s").events(after=seen.seq))
        assert rest == list(run)[seen.seq + 1 :] and rest[-1].type == "agent_end"
        assert [m.text for m in run.result().messages] == ["Go.", "", "did a", "Left!", "done"]
        assert agent.sessions_sync() == ["s"] and agent.pending_sync("s") == []
        agent.delete_session_sync("s")
        assert agent.history_sync("s") == []
