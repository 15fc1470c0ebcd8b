"""One agent for the whole process. A run's `deps` is the customer."""

import re

from asgiref.sync import sync_to_async
from django.conf import settings

from covo_fsm import Agent, Deny, RunContext, ToolContext, ToolError, tool
from covo_fsm.stores import PostgresStore, SQLiteStore
from covo_fsm.testing import ScriptedProvider, call


@sync_to_async
def instructions(context: RunContext) -> str:
    customer = context.deps
    return f"You help {customer.username}, who has {customer.orders.count()} orders with our shop."


async def own_order(context: ToolContext) -> None:
    if not await context.deps.orders.filter(pk=context.arguments["order"]).aexists():
        raise Deny("The customer has no such order.")


@tool
async def list_orders(context: ToolContext):
    """List the customer's orders."""
    return context.deps.orders.order_by("id").values("id", "item", "refunded")


@tool(before=own_order)
def refund(context: ToolContext, order: int) -> str:
    """Refund one of the customer's orders."""
    if not context.deps.orders.filter(pk=order, refunded=False).update(refunded=True):
        raise ToolError(f"Order {order} was refunded before.")
    return f"Refunded order {order}."


def scripted(request):
    last = request.messages[-1]
    if last.role != "user":
        return last.text
    number = re.search(r"\d+", last.text)
    return call("refund", order=int(number[0])) if number else call("list_orders")


database = settings.POSTGRES
store = PostgresStore(f"dbname={database}") if database else SQLiteStore("sessions.db")
agent = Agent(
    settings.SHOP_MODEL or ScriptedProvider(scripted),
    system_prompt=instructions,
    tools=[list_orders, refund],
    store=store,
)


def run_options(customer):
    """Each customer has one conversation, and can reach no other."""
    return {"session_id": f"customer-{customer.pk}", "deps": customer}
