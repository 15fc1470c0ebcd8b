"""A support flow behind FastAPI, with a page that shows the stage.

pip install "covo-fsm[ag-ui]" fastapi uvicorn
python app.py [MODEL] [--port 8000]    # such as openai:gpt-6-luna; with none, a scripted model
covo-fsm diagram --agent app.py:make_agent

The chats are in support.db, and the orders in shop.db. Delete both to start afresh.
"""

import argparse
import re
import sqlite3
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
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

SAMPLE_ORDERS = [
    ("A1", "customer-1", "a kettle", 80, "delivered"),
    ("B2", "customer-2", "a lamp", 45, "on its way"),
]


def query(file, statement, *values):
    """Run one statement on the shop's database, commit it, and return its rows."""
    with closing(sqlite3.connect(file)) as database, database:
        database.row_factory = sqlite3.Row
        return database.execute(statement, values).fetchall()


def open_shop(file, orders=SAMPLE_ORDERS):
    query(file, "CREATE TABLE IF NOT EXISTS orders (id PRIMARY KEY, customer, item, euros, status)")
    for order in orders:
        query(file, "INSERT OR IGNORE INTO orders VALUES (?, ?, ?, ?, ?)", *order)


@dataclass
class Account:
    """A run's `deps`: the caller's own orders, so the model cannot be talked into another's."""

    shop: Path
    customer: str

    def find(self, order):
        statement = "SELECT * FROM orders WHERE id = ? AND customer = ?"
        if rows := query(self.shop, statement, order, self.customer):
            return rows[0]
        raise Deny(f"There is no order {order} on this account.")

    def mark_refunded(self, order):
        """One statement checks and writes, since two chats can pass a guard together."""
        statement = """UPDATE orders SET status = 'refunded'
            WHERE id = ? AND customer = ? AND status != 'refunded' RETURNING id"""
        if not query(self.shop, statement, order, self.customer):
            raise Deny(f"Order {order} has been refunded already.")


@tool
def look_up(context: ToolContext[Account], order: str) -> str:
    """Tell what an order holds, what it cost and where it is."""
    found = context.deps.find(order)
    return "Order {id} is {item} for {euros} euros. It is {status}.".format_map(found)


def check_refund(context):
    """A guard runs before anyone is asked to approve, and again after."""
    order = context.deps.find(context.arguments["order"])
    if order["status"] == "refunded":
        raise Deny(f"Order {order['id']} has been refunded already.")
    if not 0 < context.arguments["euros"] <= order["euros"]:
        raise Deny(f"Order {order['id']} did not cost that much.")


@tool(needs_approval=True)
def refund(context: ToolContext[Account], order: str, euros: int) -> str:
    """Pay an order back."""
    context.deps.mark_refunded(order)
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
    is_refundable = last.name == "look_up" and not last.is_error and "refunded" not in last.text
    if is_refundable and "refund" in prompt.lower():
        euros = int(re.search(r"(\d+) euros", last.text)[1])
        return [
            *slowly(f"{last.text} Please confirm."),
            call("refund", order=order[0], euros=euros),
        ]
    return slowly(in_plain_words(last) if last.is_error else last.text)


def in_plain_words(error):
    """An error is written for the model, which does not read it out to a customer."""
    if ours := re.search(r"(There is no order|Order) \w+ [^.]*\.", error.text):
        return ours[0]
    if error.decided_by and not error.approved:
        return "All right, I have not refunded it."
    return "Sorry, I could not finish that. Our staff will check it."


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
    shop = Path(database).with_name("shop.db")
    open_shop(shop)
    agent = make_agent(model, database)

    async def stand_in_sign_in(request: Request) -> Caller | None:
        """NOT A SIGN-IN: it believes a header. Check your session cookie or token here."""
        user = request.headers.get("x-demo-user")
        return Caller(user, Account(shop, user)) if user in ("customer-1", "customer-2") else None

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
