"""An agent and a trace to draw, and the table's edges to compare with."""

from covo_fsm import Agent, Approve, Flow, Lifecycle, tool
from covo_fsm.machine import TABLE
from covo_fsm.rules import at_most, only
from covo_fsm.testing import ScriptedProvider, call
from tests.support import add, record

EDGES = {(s, row.trigger, row.dest or s): row for row in TABLE for s in row.sources}
MAIN_EDGES = {e for e in EDGES if e[1] not in ("history_append", "history_replace", "custom")}

# Each name, and how it must read in a picture.
AWKWARD_NAMES = {
    name: name.replace("\n", "\\n").replace("\0", "\\u0000").replace("\uffff", "\\uffff")
    for name in [
        'a"b\'c"]; x --> y["',
        "one\ntwo\n```\n<!-- /covo-fsm:diagram -->",
        "<img src=x onerror=alert(1)></td>",
        "&lt; &#65; #quot; & ; %% {a|b}",
        "\\N \\G \\n \\",
        "**b** _i_ __init__ `c` [l](u) ![i](u) ~~s~~",
        "$$x^2$$ fa:fa-car www.example.com",
        "direction LR",
        "style a:#fff; wrap: end",
        "%%{init: {'theme': 'dark'}}%%",
        "]",
        "é 日本 😀 \0 \uffff",
    ]
}


class Named:
    """An extension with a hook of every kind."""

    def __init__(self, name):
        self.name = name

    def lifecycle_hook(self):
        return self

    def before_turn(self, context): ...

    def after_turn(self, context): ...

    def before_message_persist(self, context): ...

    def before_hooks(self):
        return [lambda context: None]

    def transform_context(self, messages, context):
        return messages


def hooks_of(*names):
    with Agent(ScriptedProvider([]), extensions=[Named(name) for name in names]) as agent:
        return agent.hook_names_sync()


def two_turns():
    """The events of a run with two calls, and then an answer of three words."""
    model = ScriptedProvider([[call("add", a=1, b=2), call("add", a=3, b=4)], "Three and seven"])
    with Agent(model, tools=[add]) as agent:
        events = record(agent)
        agent.run_sync("a private prompt")
    return events


def customs(names):
    """The events of a run that only emits custom events."""
    run = Lifecycle()
    start = run.emit("agent_start")
    return [start, *(run.emit("custom", {"name": name}) for name in names), run.emit("agent_end")]


def named(name, **options):
    """A tool that takes an order, and succeeds."""

    def function(order: int = 1) -> str:
        return "ok"

    return tool(function, name=name, description=name, **options)


def within_limit(context): ...


def notify(context): ...


def in_stock(context):
    return True


def shop(*replies):
    """An agent with each kind of edge, rules, and a sub-agent."""
    verify, look_up, quote, pay = map(named, ["verify", "look_up", "quote", "pay"])
    helper = Agent(ScriptedProvider([call("search"), "Found."] * 2), tools=[named("search")])
    flow = Flow()
    flow.stage("identify")
    flow.stage("serve", tools=[look_up])
    for name in ("quoted", "paying", "review", "done"):
        flow.stage(name)
    flow.stage("complaints", tools=[helper.as_tool(name="research", description="Finds out.")])
    flow.edge("identify", "serve", on=verify, unknown="stay")
    flow.edge("serve", "quoted", on=quote, when=in_stock, unknown="stay")
    flow.edge("quoted", "serve", on=named("cancel"), unknown="stay")
    flow.edge("quoted", "paying", on=pay, guard=within_limit, after=notify, unknown="review")
    flow.edge(["paying", "review"], "done", signal="payment_received")
    flow.handoff("serve", "complaints", "The customer has a complaint.")
    rules = [only(quote, after=look_up, same="order"), at_most(1, pay, name="once")]
    return Agent(ScriptedProvider(replies), tools=[named("faq")], flow=flow, rules=rules)


def delegation():
    """An agent and its trace: two sub-agents at once, a denial, and an approval."""
    children = {name: Agent(ScriptedProvider(["Done."])) for name in ("legal", "user")}
    tools = [child.as_tool(name=name, description=name) for name, child in children.items()]
    asking = [call(name, prompt=f"A private task for {name}") for name in children]
    model = ScriptedProvider([asking, call("pay"), call("pay"), "Paid."])
    tools.append(named("pay", needs_approval=True))
    agent = Agent(model, tools=tools, rules=[at_most(1, "pay", name="once", reason="private")])
    events = record(agent)
    for child in children.values():
        child.subscribe(events.append)
    (pending,) = agent.run_sync("Go", session_id="s").pending
    agent.resume_sync("s", {pending.id: Approve()})
    return agent, events


def shop_trace():
    """It pays too early, quotes before it looks up, and then goes through to the end."""
    names = ["pay", "verify", "quote", "look_up", "quote", "cancel", "quote", "pay"]
    with shop([call(name) for name in names], "Thank you.") as agent:
        events = record(agent)
        agent.run_sync("a private prompt", session_id="s")
        agent.signal_sync("s", "payment_received")
    return events
