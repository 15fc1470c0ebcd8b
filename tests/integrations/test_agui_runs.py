"""Approvals, dropped connections and requests that are sent again."""

import asyncio

import pytest

from covo_fsm import Agent, BaseLifecycleHook, Deny, StoreError, ToolContext, tool
from covo_fsm.integrations.agui import session_id
from covo_fsm.model import Delta
from covo_fsm.stores import MemoryStore, SQLiteStore
from covo_fsm.testing import ScriptedProvider, call
from tests.integrations.agui_support import (
    Client,
    Halting,
    answer,
    of_type,
    say,
    shown,
    states,
    text_of,
)

SESSION = session_id("u", "t")
SUCCESS = {"type": "success"}


class Shop:
    """Replicas of an agent that pays when asked to."""

    def __init__(self, store=None, needs_approval=False):
        self.store, self.paid = store or MemoryStore(), []

        @tool(needs_approval=needs_approval)
        async def pay(euros: int):
            self.paid.append(euros)

        self.pay = pay

    def respond(self, request):
        return call("pay", euros=5) if request.messages[-1].text == "Pay" else "Done."

    def replica(self, store=None, **options):
        model = ScriptedProvider(self.respond)
        return Client(Agent(model, tools=[self.pay], store=store or self.store, **options))

    async def history(self):
        return await Agent(store=self.store).history(SESSION)

    async def prompts(self):
        return [message.text for message in await self.history() if message.role == "user"]


async def paused():
    shop = Shop(needs_approval=True)
    client = shop.replica()
    (interrupt,) = (await client.run(say("Pay")))[-1]["outcome"]["interrupts"]
    return shop, client, interrupt


async def test_an_approver_sees_the_call_also_after_a_restart():
    shop, _, interrupt = await paused()
    assert interrupt["metadata"] == {"name": "pay", "arguments": {"euros": 5}}
    assert (await shop.replica().connect())[-1]["outcome"]["interrupts"] == [interrupt]
    assert shop.paid == []


@pytest.mark.parametrize(
    ("decision", "paid", "told"),
    [
        ({"approved": True}, [5], ""),
        ({"approved": False, "reason": "Too much."}, [], "Too much."),
        ({"status": "cancelled", "approved": True}, [], "rejected"),
    ],
)
async def test_a_decision_is_acted_on_once_and_says_who_made_it(decision, paid, told):
    shop, client, interrupt = await paused()
    body = answer(interrupt, **decision)
    for again in (body, body, {**body, "runId": "another"}):
        assert (await client.run(again))[-1]["outcome"] == SUCCESS
    _, _, result, _ = await shop.history()
    assert (shop.paid, result.decided_by) == (paid, "u")
    assert told in result.text


async def test_a_decision_cannot_be_changed_or_moved_to_another_call():
    shop, client, interrupt = await paused()
    other = {"id": f"{interrupt['toolCallId']}:{'0' * 16}"}
    assert (await client.post(answer(other, approved=True))).status_code == 409
    await client.run(answer(interrupt, approved=False))
    assert (await client.post(answer(interrupt, approved=True))).status_code == 409
    assert shop.paid == []


async def test_a_new_message_sets_cancelled_interrupts_aside():
    shop, client, interrupt = await paused()
    body = say("Never mind", resume=answer(interrupt, "cancelled")["resume"])
    for again in (body, body, {**body, "runId": "another"}):
        assert (await client.run(again))[-1]["outcome"] == SUCCESS
    assert (shop.paid, await shop.prompts()) == ([], ["Pay", "Never mind"])


async def test_a_second_user_cannot_read_or_approve():
    shop, client, interrupt = await paused()
    assert shown(await client.connect(user="v")) == []
    assert (await client.post(answer(interrupt, approved=True), user="v")).status_code == 409
    assert shown(await client.run(say("Hi"), user="v")) == [("user", "Hi")]
    assert shop.paid == []
    assert (await client.connect())[-1]["outcome"]["interrupts"] == [interrupt]


@pytest.mark.parametrize("same", ["runId", "messages", "both"])
async def test_a_request_sent_again_after_a_restart_adds_nothing(same, tmp_path):
    first, second = SQLiteStore(tmp_path / "s.db"), SQLiteStore(tmp_path / "s.db")
    shop, body = Shop(first), say("Pay")
    await shop.replica().run(body)
    await shop.replica().run(say("Thanks"))
    again = body if same == "both" else {**say("Pay"), same: body[same]}
    events = await shop.replica(second).run(again)
    assert (shown(events)[-1], events[-1]["outcome"]) == (("assistant", "Done."), SUCCESS)
    assert (shop.paid, await shop.prompts()) == ([5], ["Pay", "Thanks"])
    await first.aclose()
    await second.aclose()


async def test_the_same_text_under_new_ids_is_a_new_prompt():
    shop = Shop()
    for _ in range(2):
        await shop.replica().run(say("Pay"))
    assert shop.paid == [5, 5]


@pytest.mark.parametrize("reused", [{"id": "m"}, {"runId": "r"}])
async def test_an_id_used_for_other_text_is_a_conflict(reused):
    client = Shop().replica()
    await client.run(say("Hi", id="m", runId="r"))
    assert (await client.post(say("Other", **reused))).status_code == 409


class Proxy:
    """A store that fails after some writes, or that waits before it opens a session."""

    def __init__(self, store, writes=1000):
        self.store, self.writes = store, writes
        self.read, self.delete, self.sessions = store.read, store.delete, store.sessions
        self.opening, self.may_open = asyncio.Event(), None

    async def open(self, session_id):
        self.opening.set()
        if self.may_open:
            await self.may_open.wait()
        self.journal = await self.store.open(session_id)
        self.records, self.close = self.journal.records, self.journal.close
        return self

    async def append(self, records, checkpoint=False):
        self.writes -= 1
        if self.writes < 0:
            raise StoreError("gone")
        await self.journal.append(records, checkpoint=checkpoint)


@pytest.mark.parametrize("open_call", [False, True])
@pytest.mark.parametrize("writes", range(4))
async def test_a_request_sent_again_finishes_what_a_lost_replica_left(writes, open_call):
    shop, body = Shop(), say("Pay")
    if open_call:  # which is settled in a write of its own, before the prompt
        earlier = Shop(shop.store, needs_approval=True)
        await earlier.replica().run(say("Pay"))
    assert (await shop.replica(Proxy(shop.store, writes)).run(body))[-1]["type"] == "RUN_ERROR"
    assert (await shop.replica().run(body))[-1]["outcome"] == SUCCESS
    assert (shop.paid, await shop.prompts()) == ([5], ["Pay"] * (1 + open_call))
    assert (await shop.history())[-1].text == "Done."


async def test_a_twin_that_runs_between_the_check_and_the_start_is_noticed():
    shop, body = Shop(), say("Pay")
    slow = Proxy(shop.store)
    slow.may_open = asyncio.Event()
    late = asyncio.create_task(shop.replica(slow).run(body))
    await slow.opening.wait()
    await shop.replica().run(body)
    slow.may_open.set()
    events = await late
    assert (shown(events)[-1], events[-1]["outcome"]) == (("assistant", "Done."), SUCCESS)
    assert (shop.paid, await shop.prompts()) == ([5], ["Pay"])


@pytest.mark.parametrize("phase", ["before_any_run", "before_message_persist"])
async def test_a_refused_prompt_can_be_sent_again(phase):
    def refuse(context):
        raise Deny("no")

    shop, body, hook = Shop(), say("Pay"), BaseLifecycleHook()
    setattr(hook, phase, refuse)
    events = await shop.replica(hooks=[hook]).run(body)
    assert (shown(events), events[-1]["code"]) == ([], "denied")
    await shop.replica().run(body)
    assert shop.paid == [5]


async def halfway(**options):
    model, body = Halting(), say("Hi")
    agent = Agent(model)
    client = Client(agent, **options)
    connection = client.open(body)
    await connection.until("First half")
    return model, agent, client, body, connection


@pytest.mark.parametrize("path", ["/", "/connect"])
async def test_a_dropped_connection_leaves_a_run_to_come_back_to(path):
    model, agent, client, body, first = await halfway()
    await first.drop()
    second = client.open(body, path)
    await second.until("First half")
    model.go.set()
    events = await second.events()
    assert (shown(events), text_of(events)) == ([("user", "Hi")], "First half, second half.")
    assert states(events)[0] == {"machine": "message"}
    assert (model.requests, len(await agent.history(SESSION))) == (1, 2)
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_busy_thread_is_a_conflict_and_only_its_user_can_cancel():
    model, agent, client, body, connection = await halfway()
    replica = Client(Agent(model, store=agent.store))
    assert (await client.post(say("More"))).status_code == 409
    assert (await replica.post(body)).status_code == 409
    assert (await replica.connect())[-1]["code"] == "unfinished"
    assert (await client.post(body, "/cancel", user="v")).status_code == 404
    assert (await client.post(body, "/cancel")).status_code == 202
    events = await connection.events()
    assert (shown(events), events[-1]["outcome"]) == ([("user", "Hi")], {"type": "cancelled"})


async def test_an_old_request_does_not_take_up_a_newer_one_that_failed():
    model, old = ScriptedProvider(["Hello.", RuntimeError()]), say("Hi")
    client = Client(Agent(model))
    await client.run(old)
    await client.run(say("More"))
    assert (await client.run(old))[-1]["code"] == "unfinished"
    assert len(model.requests) == 2


async def test_a_silence_is_filled_with_comments_and_closing_the_agent_ends_the_stream():
    _, agent, _, _, connection = await halfway(keep_alive=0.001)
    await connection.until("\n\n: keep-alive\n\n: keep-alive\n\n")
    await agent.aclose()
    assert (await connection.events())[-1]["outcome"] == {"type": "cancelled"}


async def test_a_stalled_reader_is_let_go_and_the_run_finishes():
    words = ["x" * 2**20] * 8
    agent = Agent(ScriptedProvider([[Delta("text", word) for word in words]]))
    client, ended = Client(agent), asyncio.Event()
    agent.subscribe(lambda event: event.type == "agent_end" and ended.set())
    connection = client.open(say("Hi"))
    connection.reading.clear()
    await ended.wait()
    connection.reading.set()
    assert (await connection.events())[-1]["code"] == "behind"
    assert shown(await client.connect())[-1] == ("assistant", "".join(words))


async def test_a_burst_of_small_events_does_not_end_a_stream():
    async def count(context: ToolContext):
        for number in range(12_000):
            context.update(number)

    client = Client(Agent(ScriptedProvider([call("count"), "ok"]), tools=[count]))
    events = await client.run(say("Hi"))
    assert (len(of_type(events, "CUSTOM")), events[-1]["outcome"]) == (12_000, SUCCESS)


async def test_a_sub_agents_call_is_approved_through_its_parent():
    shop = Shop(needs_approval=True)
    clerk = Agent(ScriptedProvider(shop.respond), tools=[shop.pay]).as_tool("clerk", "Pays.")
    client = Client(Agent(ScriptedProvider([call("clerk", prompt="Pay"), "ok"]), tools=[clerk]))
    (interrupt,) = (await client.run(say("Hi")))[-1]["outcome"]["interrupts"]
    assert interrupt["metadata"] == {"name": "pay", "arguments": {"euros": 5}}
    assert (await client.run(answer(interrupt, approved=True)))[-1]["outcome"] == SUCCESS
    assert shop.paid == [5]
