"""A session with one of everything that a trace can hold, for replay and for the page."""

from dataclasses import dataclass
from decimal import Decimal

from attrs import evolve

from covo_fsm import (
    Agent,
    Approve,
    AssistantMessage,
    Deferred,
    Flow,
    Image,
    ModelSettings,
    Reject,
    Result,
    ToolContext,
    Usage,
    tool,
)
from covo_fsm.policies import RetryMiddleware
from covo_fsm.rules import at_most
from covo_fsm.testing import call
from tests.flows.support import replying


@dataclass
class Order:
    total: Decimal
    lost: bool


class NoCardNumbers:
    def before_message_persist(self, context):
        if context.message.role != "user":
            context.message = evolve(
                context.message, text=context.message.text.replace("4242", "****")
            )


def desk(ran, policy="Never refund over 100 euros.", about="Refund an order.", asks="Be brief."):
    """The agent. Each tool that runs adds its name to `ran`."""

    async def verify(context: ToolContext, email: str) -> bool:
        """Check that this is a customer."""
        ran.append("verify")
        context.state["customer"] = email
        return True

    @tool(idempotent=True)
    def get_order(order: str) -> Order:
        """Read an order."""
        ran.append("get_order")
        if ran.count("get_order") == 1:
            raise ConnectionError("the orders service hung up")
        return Order(Decimal("89.50"), lost=True)

    @tool(needs_approval=True, description=about)
    async def refund(order: str, euros: int) -> str:
        ran.append("refund")
        return f"Refunded {euros} euros to the card 4242."

    @tool(needs_approval=True)
    async def coupon(percent: int) -> str:
        """Give a coupon."""
        ran.append("coupon")
        return "Given."

    @tool(needs_approval=True)
    async def open_claim(parcel: str) -> str:
        """Claim the parcel's value from the carrier."""
        ran.append("open_claim")
        return "Claim 77 is open."

    async def print_label(parcel: str) -> dict:
        """Have a label printed. It takes a while."""
        ran.append("print_label")
        raise Deferred({"ticket": 5})

    carrier = Agent(
        replying(call("open_claim", parcel="P-9"), "The claim is open."),
        system_prompt=asks,
        tools=[open_claim],
    )
    flow = Flow()
    flow.stage("identify", prompt="Find out who the customer is.")
    flow.stage("serve", prompt="Look at the order.")
    flow.stage("lost", prompt="The parcel is lost.", tools=[coupon])
    flow.stage("refunded")
    flow.stage("review")
    flow.stage("done")
    flow.stage("complaints")
    flow.edge("identify", "serve", on=verify, unknown="stay")
    flow.edge("serve", "lost", on=get_order, when=lambda c: c.result.total > 5, unknown="stay")
    flow.edge("lost", "refunded", on=refund, unknown="review")
    flow.edge(["refunded", "review"], "done", signal="settled", when=lambda c: c.data["ok"])
    flow.handoff("done", "complaints", "The customer has a complaint.")
    model = replying()
    model.name, model.price = "gpt-5", lambda usage: usage.total_tokens / 200_000
    return Agent(
        model,
        system_prompt=lambda c: f"{policy}\nThe customer: {c.state.get('customer', 'unknown')}",
        tools=[carrier.as_tool("carrier", "Deals with the carrier."), print_label],
        flow=flow,
        rules=[at_most(1, "open_claim", name="one claim")],
        hooks=[NoCardNumbers()],
        middleware=[RetryMiddleware(wait=0.01)],
        settings=ModelSettings(temperature=0.2),
    )


async def converse(agent, session="support-4812"):
    """Play the whole session."""

    def says(*replies):
        agent.model.queue += [[0.004, *reply, Usage(1200, 80, 1024)] for reply in replies]

    says(
        [call("refund", order="A-1042", euros=89), call("verify", email="ada@example.com")],
        [AssistantMessage("Let me look.", "First the order."), call("get_order", order="A-1042")],
        [call("coupon"), call("carrier", prompt="Claim parcel P-9.")],
    )
    prompt = ["Order A-1042 never arrived.", Image(b"x" * 48_213, "image/png", name="door.png")]
    (claim,) = (await agent.run(prompt, session_id=session)).pending
    says([call("coupon", percent=50), call("refund", order="A-1042", euros=89)])
    (gift,) = (await agent.resume(session, {claim.id: Approve(by="ann")})).pending
    no = Reject("Coupons stop at 20 percent.", by="ben")
    (pay,) = (await agent.resume(session, {gift.id: no})).pending
    says([call("print_label", parcel="P-10")])
    edit = Approve({"order": "A-1042", "euros": 80}, by="ben")
    (job,) = (await agent.resume(session, {pay.id: edit})).pending
    says(["80 euros are on their way to the card 4242."])
    await agent.resume(session, {job.id: Result({"label": "L-3"}, by="printer")})
    await agent.signal(session, "settled", data={"ok": True}, signal_id="evt-7")
    says([call("transfer_to_complaints")], ["I am sorry to hear that."])
    await agent.run("That took too long.", session_id=session, prompt_id="late")
    await agent.rewind(session, before="late")
    await agent.forget(session, "one claim")
    await agent.set_stage(session, "review")
