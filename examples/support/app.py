"""A support flow behind FastAPI, with a page that shows the stage. The store is support.db.

pip install "covo-fsm[ag-ui]" fastapi uvicorn
python app.py [MODEL] [--port 8000]    # such as openai:gpt-6-luna; with none, a scripted model
covo-fsm diagram --agent app.py:make_agent
"""

import argparse
import re
from contextlib import asynccontextmanager
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.staticfiles import StaticFiles

from covo_fsm import Agent, Deny, Flow, ToolContext, tool
from covo_fsm.integrations.agui import AGUIApp, Caller
from covo_fsm.rules import only
from covo_fsm.stores import SQLiteStore
from covo_fsm.testing import ScriptedProvider, call


def sample_orders():
    """By customer. A shop has these in its database; here a restart resets them."""
    return {
        "customer-1": {"A1": {"item": "a kettle", "euros": 80, "status": "delivered"}},
        "customer-2": {"B2": {"item": "a lamp", "euros": 45, "status": "on its way"}},
    }


def find(context, order):
    """`deps` holds the caller's own orders, so the model cannot be talked into another's."""
    if order not in context.deps:
        raise Deny(f"There is no order {order} on this account.")
    return context.deps[order]


@tool
def look_up(context: ToolContext, order: str) -> str:
    """Tell what an order holds, what it cost and where it is."""
    return "Order {} is {item} for {euros} euros. It is {status}.".format(
        order, **find(context, order)
    )


def check_refund(context):
    """A guard runs before anyone is asked to approve, and again after."""
    order = find(context, context.arguments["order"])
    if order["status"] == "refunded" or not 0 < context.arguments["euros"] <= order["euros"]:
        raise Deny("That order has been refunded already, or did not cost that much.")


@tool(needs_approval=True)
async def refund(context: ToolContext, order: str, euros: int) -> str:
    """Pay an order back."""
    check_refund(context)  # two chats can pass the guard together
    find(context, order)["status"] = "refunded"
    return f"I have refunded {euros} euros for order {order}."


flow = Flow()
flow.stage("welcome", prompt="Ask for the order's number, and look it up.")
flow.stage("helping", prompt="Help with the order. Refund it if asked to.", tools=[look_up])
flow.stage("refunded", prompt="Confirm the refund, and offer more help.")
flow.stage("review", prompt="The refund may have failed. Say that our staff will check it.")

flow.edge(["welcome", "refunded"], "helping", on=look_up, unknown="stay")
flow.edge("helping", "refunded", on=refund, guard=check_refund, unknown="review")
flow.edge("review", "welcome", signal="checked")  # your back office calls agent.signal

rules = [only(refund, after=look_up, same="order")]


def scripted(request):
    """Stands in for a model: it looks an order up, and refunds it if asked to."""
    last = request.messages[-1]
    prompt = next(m.text for m in reversed(request.messages) if m.role == "user")
    if not (order := re.search(r"\b[A-Z]\d+\b", prompt.upper())):
        return slowly("I can look up an order or refund it. What is its number?")
    if last.role == "user":
        return [*slowly("Let me look that up."), call("look_up", order=order[0])]
    if last.name == "look_up" and not last.is_error and "refund" in prompt.lower():
        euros = int(re.search(r"(\d+) euros", last.text)[1])
        return [
            *slowly(f"{last.text} Please confirm."),
            call("refund", order=order[0], euros=euros),
        ]
    return slowly(last.text)


def slowly(text):
    return [piece for word in re.findall(r"\s*\S+", text) for piece in (0.06, word)]


def make_agent(model=None, database="support.db"):
    return Agent(
        model or ScriptedProvider(scripted),
        system_prompt="You are a shop's support agent.",
        flow=flow,
        rules=rules,
        store=SQLiteStore(database),
    )


def create_app(model=None, database="support.db"):
    orders = sample_orders()
    agent = make_agent(model, database)

    async def stand_in_sign_in(request: Request) -> Caller | None:
        """NOT A SIGN-IN: it believes a header. Check your session cookie or token here."""
        user = request.headers.get("x-demo-user")
        return Caller(user, deps=orders[user]) if user in orders else None

    @asynccontextmanager
    async def lifespan(app):
        async with agent:
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

    @app.get("/stages")
    def stages():
        """Each stage with the ways out of it, for the page to show."""
        exits = {stage: [] for stage in flow.stages}
        for edge in flow.edges:
            exits[edge.source].append(f"{edge.trigger} → {edge.dest}")
            if edge.unknown in flow.stages:
                exits[edge.source].append(f"outcome unknown → {edge.unknown}")
        return exits

    app.mount("/agent", AGUIApp(agent, stand_in_sign_in, include=["history"]))
    app.mount("/", StaticFiles(directory=Path(__file__).parent / "page", html=True))
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    uvicorn.run(create_app(options.model), host="127.0.0.1", port=options.port)
