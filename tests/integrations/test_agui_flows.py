"""The stage in AG-UI's state, and agents with flows and rules behind it."""

from covo_fsm import Deny
from covo_fsm.integrations.agui import session_id
from covo_fsm.rules import at_most
from tests.flows.support import calls, checkout, shop
from tests.integrations.agui_support import Client, answer, refusal, say, shown, states

SESSION = session_id("u", "t")


def stages(events):
    return list(dict.fromkeys(state["stage"] for state in states(events)))


async def test_the_state_follows_the_stage_through_an_approval_and_a_signal():
    agent = shop(flow=checkout, asking="pay")
    client = Client(agent, public_state=dict)
    idle = {"machine": "idle", "stage": "identify", "session": {}}
    assert states(await client.connect()) == [idle]
    agent.model.queue += [calls("verify pay")]
    events = await client.run(say("Pay."))
    assert stages(events) == ["identify", "quoted"]
    (interrupt,) = events[-1]["outcome"]["interrupts"]
    assert stages(await client.run(answer(interrupt, approved=True))) == ["quoted", "paying"]
    await agent.signal(SESSION, "paid")
    assert states(await client.connect()) == [idle | {"stage": "done"}]
    events = await client.run(say("Thanks."))
    assert [text for role, text in shown(events) if role == "user"] == ["Pay.", "Thanks."]


async def test_a_client_cannot_set_the_stage():
    agent = shop(flow=checkout)
    agent.model.queue += [calls("pay")]
    wish = {"stage": "quoted"}
    assert "422" in await refusal(Client(agent), say("Pay.", **wish))
    events = await Client(agent).run(say("Pay.", state=wish))
    assert (stages(events), agent.ran) == (["identify"], [])


async def test_rules_remember_across_requests_and_add_no_stage():
    agent = shop(rules=[at_most(1, "pay")])
    client = Client(agent)
    for _ in range(2):
        agent.model.queue += [calls("pay")]
        events = await client.run(say("Pay."))
    assert (agent.ran, states(events)[-1]) == (["pay"], {"machine": "agent_end"})


async def test_news_of_a_signal_does_not_pass_for_the_prompt_that_follows_it():
    refusals = [Deny("not now")]

    class Hook:
        def before_message_persist(self, context):
            if context.message.text == "Hello" and refusals:
                raise refusals.pop()

    agent = shop(flow=checkout, hooks=[Hook()])
    await agent.set_stage(SESSION, "paying")
    await agent.signal(SESSION, "paid")
    client, request = Client(agent), say("Hello")
    assert (await client.run(request))[-1]["code"] == "denied"
    assert shown(await client.run(request)) == [("user", "Hello")]
