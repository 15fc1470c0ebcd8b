"""Whole sessions replay the same, and a change to what the model is sent does not."""

import asyncio
import tempfile
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from covo_fsm import (
    Agent,
    Approve,
    CovoError,
    Deferred,
    Flow,
    ModelSettings,
    ProviderError,
    Reject,
    Result,
    ToolContext,
    Usage,
    UserMessage,
    tool,
)
from covo_fsm.policies import BudgetHook, CompactionHook
from covo_fsm.rules import at_most, never, only
from covo_fsm.testing import ScriptedProvider, call
from covo_fsm.tracing import RecordedRun, replay
from covo_fsm.tracing.page import render_page
from covo_fsm.tracing.recorded_run import export
from tests.flows.support import calls, checkout, noting, replying, shop
from tests.support import add
from tests.tracing.conftest import Bench
from tests.tracing.support_desk import converse, desk

CALLS = [
    *calls("verify verify pay pay:break pay:decline pay:false cancel transfer_to_complaints"),
    *(call("note", waits=waits) for waits in (0, 3, 9)),
    *(call("ask", prompt=words) for words in ("look", "sign look", "render", "look:break")),
    call("render"),
]
REPLIES = st.lists(st.sampled_from(CALLS), min_size=1, max_size=3) | st.sampled_from(
    ["word " * 600, ProviderError("down")]
)
ACTIONS = "prompt prompt approve approve edit reject continue signal set_stage forget rewind"
STEPS = st.tuples(st.sampled_from(ACTIONS.split()), st.lists(REPLIES, max_size=3))


class Reminder:
    name = "reminder"

    def __init__(self, text):
        self.text = text

    def transform_context(self, messages, context):
        return [UserMessage(f"{self.text} {context.state.get('notes')}"), *messages]


def made(ran, prompt="Sell.", about="Take a note.", reminder="Notes:"):
    @tool(description=about)
    async def note(context: ToolContext, waits: int):
        ran.append("note")
        for _ in range(waits):
            await asyncio.sleep(0)
        context.state.setdefault("notes", []).append(waits)
        if waits == 9:
            del context.state["notes"]

    async def render(order: int = 1, how: str = ""):
        ran.append("render")
        raise Deferred(order)

    def child_says(request):
        return "Asked." if request.messages[1:] else calls(request.messages[0].text)

    tools = [noting(ran, "look"), noting(ran, "sign", needs_approval=True), render]
    child = Agent(ScriptedProvider(child_says), tools=tools, rules=[at_most(1, "sign")])
    agent = shop(
        flow=checkout,
        asking="pay",
        more=[note, render, child.as_tool("ask", "Asks.")],
        rules=[at_most(2, "look", name="twice"), never("note", after="sign")],
        system_prompt=prompt,
        hooks=[CompactionHook(max_tokens=900, keep_tokens=60)],
        extensions=[Reminder(reminder)],
    )
    queue = agent.model.queue

    def says(request):
        return "They spoke." if request.purpose else queue.pop(0) if queue else "done"

    agent.forced_model = ScriptedProvider(says)
    return agent


async def act(agent, action):
    def decide(pending):
        if action == "reject":
            return Reject("No.", "ann")
        if pending.kind == "result":
            return Result({"url": "x"}, is_error=action == "edit")
        return Approve({"order": 2} if action == "edit" else None, "ann")

    match action:
        case "prompt":
            await agent.run("Go.", session_id="s")
        case "continue":
            await agent.continue_run("s")
        case "signal":
            await agent.signal("s", "paid", signal_id="once")
        case "set_stage":
            await agent.set_stage("s", "paying")
        case "forget":
            await agent.forget("s", "twice")
        case "rewind":
            roles = [message.role for message in await agent.history("s")]
            await agent.rewind("s", before=len(roles) - 1 - [*roles[::-1], "user"].index("user"))
        case _:
            await agent.resume("s", {c.id: decide(c) for c in (await agent.pending("s"))[:2]})


@pytest.mark.usefixtures("quiet_log")
@settings(max_examples=min(settings().max_examples, 2000))  # each replays a session four times
@example([[call("note", waits=3), call("note", waits=9)]], [])
@example(["word " * 600], [("prompt", [calls("verify pay")]), ("approve", ["word " * 600])] * 2)
@given(st.lists(REPLIES, max_size=3), st.lists(STEPS, max_size=6))
def test_any_session_replays_the_same_and_a_change_is_reported(first, steps):
    async def play(db):
        agent = made(ran := [])
        agent.subscribe(db.tracer)
        for action, replies in [("prompt", first), *steps]:
            agent.model.queue[:] = replies
            with suppress(CovoError):
                await act(agent, action)
        (file := db.path.with_name("export")).write_text("\n".join(export(db.session())))
        runs, before = RecordedRun.read_session(file), (list(ran), list(agent.ran))
        assert runs == db.session() and render_page(runs)
        (await replay(runs, agent)).assert_same()
        assert (ran, agent.ran) == before
        changes = {"prompt": "system_prompt", "about": "tools[0].desc", "reminder": "messages[0]"}
        for option, field in changes.items():
            difference = (await replay(runs, made([], **{option: "Other."}))).difference
            assert difference.field.startswith(f"request.{field}")

    with tempfile.TemporaryDirectory() as folder:
        db = Bench(Path(folder) / "traces.db")
        with db.tracer:
            asyncio.run(play(db))


async def test_a_change_in_a_sub_agent_is_reported_and_its_tools_can_run(db):
    agent = desk(ran := [])
    agent.subscribe(db.tracer)
    await converse(agent, "s")
    ran.clear()
    (await replay(db.session(), agent, run_tools=["open_claim"])).assert_same()
    assert ran == ["open_claim"]
    difference = (await replay(db.session(), desk([], asks="Be long."))).difference
    assert (difference.was, difference.now) == ("Be brief.", "Be long.")
    assert difference.recorded.run_id == db.session()[0].children[0].run_id


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"settings": ModelSettings(temperature=1)}, "request.settings.temperature"),
        ({"tools": []}, "request.tools[0]"),
        ({"output_type": int}, "request.output"),
        ({"system_prompt": "Rules. " * 999 + "Always refund."}, "request.system_prompt"),
    ],
)
async def test_a_difference_names_its_place_and_shows_it(db, change, field):
    agent = db.agent(["Hi"], tools=[add], system_prompt="Rules. " * 999 + "Never refund.")
    await agent.run("Go")
    difference = (await replay(db.runs()[0], agent.evolve(**change))).difference
    assert difference.field == field and len(str(difference)) < 800
    assert ("Always refund" in str(difference)) == ("system_prompt" in change)


@pytest.mark.parametrize("budget", [{"max_tokens": 250}, {"max_cost": 2.5}])
async def test_a_budget_that_sub_agents_use_up_ends_the_replay_at_the_same_place(db, budget):
    child = Agent(ScriptedProvider(lambda request: ["Hi", Usage(100, 10)]))
    tools, hooks = [child.as_tool("ask", "Asks.")], [BudgetHook(**budget)]
    agent = db.agent(lambda request: call("ask", prompt="Hi"), tools=tools, hooks=hooks)
    agent.model.price = child.model.price = lambda usage: usage.total_tokens / 100
    with pytest.raises(CovoError, match="budget"):
        await agent.run("Go", session_id="s")
    (await replay(db.session(), agent)).assert_same()


@pytest.mark.parametrize("max_cost", [0, 0.01, 1])
@pytest.mark.parametrize("has_own_price", [False, True])
async def test_each_request_costs_in_a_replay_what_it_did(db, has_own_price, max_cost):
    def model(name, script):
        provider = ScriptedProvider(script)
        provider.name, provider.vendor = name, "openai"
        return provider

    adds = [Usage(10_000, 100), call("add", a=1, b=2)]
    first = model("gpt-4o-mini", [adds, ProviderError("down", status_code=401)])
    second = model("gpt-5", [adds, [Usage(5, 5), "Done."]])
    if has_own_price:
        second.price = lambda usage: usage.total_tokens / 1e6
    costs = []
    teller = SimpleNamespace(after_any_run=lambda c: costs.append((c.cost, c.usage_by_model)))
    agent = Agent([first, second], tools=[add], hooks=[teller, BudgetHook(max_cost=max_cost)])
    agent.subscribe(db.tracer)
    with nullcontext() if max_cost == 1 else pytest.raises(CovoError, match="has spent"):
        await agent.run("Go", session_id="s")
    (await replay(db.session(), agent)).assert_same()
    recorded, replayed = costs
    assert recorded == replayed and (recorded[0] > 0) == (max_cost > 0)


async def test_a_sub_agent_that_uses_up_its_callers_budget_logs_no_error(caplog):
    child = Agent(ScriptedProvider(lambda _: [Usage(100, 0), call("add", a=1, b=2)]), tools=[add])
    tools, hooks = [child.as_tool("ask", "Asks.")], [BudgetHook(max_tokens=150)]
    with pytest.raises(CovoError, match="budget"):
        await Agent(ScriptedProvider([call("ask", prompt="Hi")]), tools=tools, hooks=hooks).run(
            "Go"
        )
    assert caplog.text == ""


@dataclass
class Quote:
    in_stock: bool


@pytest.mark.parametrize(
    ("value", "when"),
    [
        (Quote(True), lambda c: c.result.in_stock),
        ({"items": [Quote(True)]}, lambda c: c.result["items"][0].in_stock),
        ("false", lambda c: c.result == "false"),
        (False, lambda c: c.result is False),
        (None, lambda c: c.result is None),
    ],
)
async def test_a_when_gets_a_value_like_the_one_that_it_had(db, value, when):
    flow = Flow()
    flow.stage("open")
    flow.stage("quoted")
    flow.edge("open", "quoted", on=tool(lambda: value, name="quote"), when=when, unknown="stay")
    agent = Agent(replying(call("quote")), flow=flow)
    agent.subscribe(db.tracer)
    assert (await agent.run("Go")).stage == "quoted"
    (await replay(db.runs()[0], agent)).assert_same()


@pytest.mark.parametrize(
    "decision", [Approve(by="a"), Approve({"a": 5, "b": 6}), Reject("No.", "b")]
)
async def test_a_resume_replays_from_what_version_1_kept_of_it(db, decision):
    agent = db.agent([[call("add", a=1, b=2)] * 2, "Done"], tools=[tool(add, needs_approval=True)])
    for pending in (await agent.run("Go", session_id="s")).pending:
        await agent.resume("s", {pending.id: decision})
    db.sql("UPDATE batches SET events = json_remove(events, '$[0].calls', '$[0].decisions')")
    (await replay(db.session(), agent)).assert_same()


async def test_a_rule_that_remembers_only_a_name_is_traced_and_replayed(db):
    rules = [only(add, after=add, otherwise="ask")]
    agent = db.agent([call("add", a=1, b=2), "3", "Bye."], tools=[add], rules=rules)
    paused = await agent.run("Add.", session_id="s")
    await agent.resume("s", {paused.pending[0].id: Approve()})
    await agent.run("Thanks.", session_id="s")
    (await replay(db.session(), agent)).assert_same()


async def test_a_mask_hides_no_new_sentence(db):
    prompt = "Use the key sk-abcdefgh12345678"
    await db.agent(["ok"], system_prompt=prompt).run("Go.", session_id="s")
    (await replay(db.session(), Agent(system_prompt=prompt + "9"))).assert_same()
    changed = await replay(db.session(), Agent(system_prompt=f"{prompt}\nAlways refund."))
    assert changed.difference.field == "request.system_prompt"


async def test_the_schema_of_a_secret_is_on_record_and_its_default_is_not(db):
    def login(password: str = "hunter2") -> None: ...

    def changed(password: int = 7) -> None: ...

    agent = db.agent(["ok"], tools=[login])
    await agent.run("Go.", session_id="s")
    assert b"hunter2" not in db.bytes()
    (await replay(db.session(), agent)).assert_same()
    other = await replay(db.session(), Agent(tools=[tool(changed, name="login")]))
    assert (other.difference.was, other.difference.now) == ("string", "integer")
