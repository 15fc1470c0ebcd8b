"""Edit and regenerate, and the requests that only look like them."""

import asyncio
from contextlib import suppress

import pytest

from covo_fsm import Agent, Deny, StoreError, tool
from covo_fsm.integrations.agui import session_id
from covo_fsm.stores import MemoryStore
from covo_fsm.testing import ScriptedProvider, call
from tests.integrations.agui_support import (
    Client,
    Halting,
    answer,
    refusal,
    say,
    sending,
    tab,
    user,
)
from tests.integrations.test_agui_runs import Proxy


class Chat:
    """Each `client` is a restart. Replies are numbered, unless they are in `queue`."""

    def __init__(self):
        self.store, self.queue = MemoryStore(), []
        self.model = ScriptedProvider(self.reply)

    def reply(self, request):
        return self.queue.pop(0) if self.queue else f"r{len(self.model.requests)}"

    def client(self, store=None, hooks=()):
        tools = [tool(lambda: "paid", name="pay", needs_approval=True), tool(lambda: 1, name="one")]
        return Client(Agent(self.model, tools=tools, hooks=hooks, store=store or self.store))

    async def after(self, *bodies):
        for body in bodies:
            await self.client().run(body)
        history = await Agent(store=self.store).history(session_id("u", "t"))
        return " ".join(message.text for message in history if message.text)


async def two_turns():
    chat = Chat()
    await chat.after(say("a", id="a"), say("b", id="b"))
    return chat, await tab(chat.client())


def edited(body, place, text):
    return sending(body, body["messages"][place] | {"content": text}, keep=place)


CHANGES = {
    "regenerate": (lambda body: sending(body, keep=3), "a r1 b r3"),
    "regenerate the first": (lambda body: sending(body, keep=1), "a r3"),
    "edit": (lambda body: edited(body, 2, "c"), "a r1 c r3"),
    "edit the first": (lambda body: edited(body, 0, "c"), "c r3"),
    "edit under a new id": (lambda body: sending(body, user("c"), keep=2), "a r1 c r3"),
}


@pytest.mark.parametrize("name", CHANGES)
async def test_a_change_is_made_once_however_often_it_is_sent(name):
    (chat, body), (change, expected) = await two_turns(), CHANGES[name]
    body = change(body)
    assert await chat.after(body, body, sending(body)) == expected
    assert await chat.after(say("b", id="b")) == expected  # a late copy of what was taken back


@pytest.mark.parametrize("name", CHANGES)
async def test_a_stale_tab_takes_nothing_back(name):
    chat, stale = await two_turns()
    await chat.after(say("d"))
    response = await chat.client().post(CHANGES[name][0](stale))
    is_new = name == "edit under a new id"
    assert response.status_code == (200 if is_new else 409)
    assert await chat.after() == "a r1 b r2 d r3" + " c r4" * is_new


async def test_the_same_reply_again_is_still_news_to_a_stale_tab():
    chat, body = await two_turns()
    chat.queue += ["r2"]
    assert await chat.after(sending(body, keep=3), sending(body, keep=3)) == "a r1 b r2"
    assert await chat.after(sending(await tab(chat.client()), keep=3)) == "a r1 b r4"


@pytest.mark.parametrize("kept", [slice(0), slice(-1, None), slice(-2, None), slice(None, None, 3)])
async def test_a_client_that_sends_part_of_the_conversation_loses_nothing(kept):
    chat, body = await two_turns()
    body["messages"] = body["messages"][kept]
    assert await chat.after(sending(body, user("c"))) == "a r1 b r2 c r3"


@pytest.mark.parametrize("earlier", [[], ["a"]])
async def test_the_newest_message_alone_goes_on_after_a_failure(earlier):
    chat = Chat()
    before = await chat.after(*map(say, earlier))
    chat.queue += [call("one"), RuntimeError()]
    await chat.after(say("b"))
    body = await tab(chat.client())
    again = sending(body, body["messages"][-3], keep=0)
    assert (await chat.after(again)).startswith(f"{before} b 1 r".strip())


async def test_what_cannot_be_done_as_asked_is_refused():
    chat, body = await two_turns()
    inside = sending(edited(body, 0, "c"), *body["messages"][1:])
    assert "send no messages after it" in await refusal(chat.client(), inside)
    assert "end the messages with a user" in await refusal(chat.client(), sending(body, keep=2))
    assert "last state back" in await refusal(chat.client(), sending(body, keep=3, state={}))
    assert "empty" in await refusal(chat.client(), edited(body, 2, " "))

    class Refuses:
        def before_any_run(self, context):
            raise Deny("secret")

    refused = await refusal(chat.client(hooks=[Refuses()]), edited(body, 2, "c"))
    assert (refused, await chat.after()) == ("403 the request was refused", "a r1 b r2")


async def test_a_regenerate_drops_a_pending_call():
    chat, _ = await two_turns()
    chat.queue += [call("pay")]
    (interrupt,) = (await chat.client().run(say("c")))[-1]["outcome"]["interrupts"]
    resume = answer(interrupt, "cancelled")["resume"]
    body = sending(await tab(chat.client()), keep=5, resume=resume)
    assert await chat.after(body, body) == "a r1 b r2 c r4"


async def test_a_prompt_that_comes_between_the_check_and_the_rewind_stays():
    chat, body = await two_turns()
    slow = Proxy(chat.store)
    slow.may_open = asyncio.Event()
    late = asyncio.create_task(refusal(chat.client(slow), edited(body, 2, "c")))
    await slow.opening.wait()
    await chat.after(say("d"))
    slow.may_open.set()
    assert ((await late)[:3], await chat.after()) == ("409", "a r1 b r2 d r3")


@pytest.mark.parametrize("writes", range(5))
@pytest.mark.parametrize("name", CHANGES)
async def test_a_change_sent_again_finishes_what_a_lost_replica_left(name, writes):
    (chat, body), (change, expected) = await two_turns(), CHANGES[name]
    chat.queue += ["r3", "r3"]
    body = change(body)
    with suppress(StoreError):
        await chat.client(Proxy(chat.store, writes)).post(body)
    assert await chat.after(body) == expected


@pytest.mark.parametrize("name", CHANGES)
async def test_a_change_that_is_cancelled_can_be_sent_again(name):
    (chat, body), (change, expected) = await two_turns(), CHANGES[name]
    client, body = Client(Agent(Halting(), store=chat.store)), change(body)
    connection = client.open(body)
    await connection.until("First half")
    await client.post(body, "/cancel")
    assert (await connection.events())[-1]["outcome"] == {"type": "cancelled"}
    assert await chat.after(body) == expected
