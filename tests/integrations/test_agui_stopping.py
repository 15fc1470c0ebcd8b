"""A hang-up, which is both the official client's Stop and a page refresh."""

import asyncio

import pytest

from covo_fsm import Agent
from covo_fsm.integrations.agui import session_id
from covo_fsm.model import Delta, Finish
from covo_fsm.testing import ScriptedProvider, call
from tests.integrations.agui_support import Client, say, shown, text_of


class Refunds:
    """A model that, while a refund is wanted, says a word and calls for one when told to `go`."""

    def __init__(self):
        self.go, self.waiting, self.refunded = asyncio.Event(), asyncio.Event(), []
        self.script = ScriptedProvider(lambda request: call("refund"))

    async def refund(self):
        self.refunded.append(80)

    async def stream(self, request):
        is_wanted = not self.refunded and request.messages[-1].text != "Never mind"
        yield Delta("text", "Wait." if is_wanted else "Done.")
        if is_wanted:
            self.waiting.set()
            await self.go.wait()
            async for item in self.script.stream(request):
                yield item
        else:
            yield Finish()


async def hung_up(below=False, **options):
    model, body = Refunds(), say("Refund")
    agent = Agent(model, tools=[model.refund])
    if below:
        lead = ScriptedProvider([call("clerk", prompt="Refund"), "Done."])
        agent = Agent(lead, tools=[agent.as_tool("clerk", "Refunds.")])
    client = Client(agent, **options)
    connection = client.open(body)
    await model.waiting.wait()
    await connection.drop()
    return model, agent.attach(session_id("u", "t")), client, body


async def status(run):
    return [event async for event in run][-1].status


@pytest.mark.parametrize("below", [False, True])
async def test_no_tool_starts_after_a_hang_up(below):
    model, run, _, _ = await hung_up(below)
    model.go.set()
    assert (await status(run), model.refunded) == ("cancelled", [])


@pytest.mark.parametrize("seconds", [0, 0.01])
async def test_a_run_that_no_one_comes_back_to_is_cancelled(seconds):
    model, run, client, body = await hung_up(reconnect_within=seconds)
    assert await status(run) == "cancelled"
    model.go.set()
    assert ((await client.connect())[-1]["code"], model.refunded) == ("unfinished", [])
    await Client(Agent(model, tools=[model.refund], store=client.app._agent.store)).run(body)
    assert model.refunded == [80]


@pytest.mark.parametrize("path", ["/", "/connect"])
@pytest.mark.parametrize("before_the_call", [True, False])
async def test_a_client_that_comes_back_in_time_gets_the_whole_run(before_the_call, path):
    model, run, client, body = await hung_up()
    if not before_the_call:
        model.go.set()
        await status(run)
    again = client.open(body, path)
    await again.until("Wait.")
    model.go.set()
    events = await again.events()
    assert (text_of(events)[-5:], events[-1]["outcome"]) == ("Done.", {"type": "success"})
    assert model.refunded == [80]


@pytest.mark.parametrize("how", ["late", "cancel"])
async def test_connecting_does_not_undo_a_stop(how):
    model, run, client, body = await hung_up(reconnect_within=0.05 if how == "late" else 10)
    model.go.set()
    await status(run)
    await asyncio.sleep(0.06)
    if how == "cancel":
        assert (await client.post(body, "/cancel")).status_code == 202
    assert ((await client.connect())[-1]["code"], model.refunded) == ("unfinished", [])


async def test_a_new_message_after_a_hang_up_stops_the_run_at_once():
    model, run, client, _ = await hung_up()
    events = await client.run(say("Never mind"))
    assert shown(events) == [("user", "Refund"), ("user", "Never mind")]
    assert (await status(run), model.refunded) == ("cancelled", [])


async def test_a_run_may_be_told_to_need_no_listener():
    model, run, _, _ = await hung_up(reconnect_within=None)
    model.go.set()
    assert (await status(run), model.refunded) == ("completed", [80])
