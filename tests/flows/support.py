"""A shop whose tools note what they did, for the tests of flows and rules."""

from types import SimpleNamespace

from covo_fsm import Agent, Flow, ToolError, tool
from covo_fsm.testing import ScriptedProvider, call
from tests.support import record


def replying(*replies):
    """A model that gives these replies, and then answers "done" for ever."""
    queue = list(replies)
    model = ScriptedProvider(lambda _: queue.pop(0) if queue else "done")
    model.queue = queue
    return model


def noting(ran, name, **options):
    """A tool that does as its `how` says."""

    async def act(order: int = 1, how: str = "ok"):
        ran.append(name if order == 1 else f"{name}{order}")
        if how == "decline":
            raise ToolError("declined")
        if how == "break":
            raise RuntimeError("broken")
        return False if how == "false" else {"order": order, "how": how}

    return tool(act, name=name, **options)


def shop(*, rules=(), tools="verify pay cancel", asking="", flow=None, **options):
    """An agent with `ran`, its `events`, and `play`, which runs one prompt on some replies."""
    ran = []
    made = {name: noting(ran, name, needs_approval=name in asking) for name in tools.split()}
    own = options.pop("more", [])
    if flow:
        options["flow"] = flow(SimpleNamespace(**made))
    agent = Agent(replying(), tools=own if flow else [*made.values(), *own], rules=rules, **options)

    async def play(*replies, session_id="s"):
        agent.model.queue += replies
        return await agent.run("Go.", session_id=session_id)

    agent.ran, agent.events, agent.play = ran, record(agent), play
    return agent


def checkout(tools, **on_pay):
    flow = Flow()
    for name in ("identify", "quoted", "paying", "review", "done", "complaints"):
        flow.stage(name, prompt=f"In {name}.")
    flow.edge("identify", "quoted", on=tools.verify, unknown="stay")
    flow.edge("quoted", "identify", on=tools.cancel, unknown="stay")
    flow.edge("quoted", "paying", on=tools.pay, unknown="review", **on_pay)
    flow.edge(["paying", "review"], "done", signal="paid")
    flow.handoff("quoted", "complaints", "The customer has a complaint.")
    return flow


def calls(text):
    """Such as "verify pay:break pay2": a name, an order if not 1, and how it goes."""
    made = []
    for word in text.split():
        name, _, how = word.partition(":")
        order = int(name[-1]) if name[-1].isdigit() else 1
        made.append(call(name.rstrip("0123456789"), order=order, how=how or "ok"))
    return made


def skips(agent):
    return [(e.name, e.reason) for e in agent.events if e.type == "tool_skipped"]


def moves(agent):
    return [(e.dest, e.cause) for e in agent.events if e.type == "stage_change"]
