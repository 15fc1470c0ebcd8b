"""Stages, edges, handoffs and signals."""

import asyncio
import inspect
from functools import partial
from types import SimpleNamespace

import pytest

from covo_fsm import (
    Agent,
    ApprovalRequired,
    Approve,
    Deny,
    Flow,
    IllegalTransition,
    ModelSettings,
    Reject,
    RunDenied,
    SessionBusy,
    SessionNotFound,
    UsageError,
    UserMessage,
)
from covo_fsm.sessions import decode
from covo_fsm.stores import MemoryStore
from covo_fsm.testing import call, check_trace
from tests.flows.support import calls, checkout, moves, noting, replying, shop, skips


@pytest.mark.parametrize(
    ("reply", "ran", "stage"),
    [
        ("pay", "", "identify"),
        ("verify pay pay", "verify pay", "paying"),
        ("verify cancel pay", "verify cancel", "identify"),
        ("verify:false pay", "verify", "identify"),
        ("verify:break pay", "verify", "identify"),
        ("verify pay:decline pay", "verify pay pay", "paying"),
        ("verify pay:false", "verify pay", "quoted"),
        ("verify pay:break pay", "verify pay", "review"),
    ],
)
async def test_calls_are_judged_in_order(reply, ran, stage):
    agent = shop(flow=checkout)
    assert (await agent.play(calls(reply))).stage == stage
    assert agent.ran == ran.split() and (await agent.session("s")).stage == stage
    assert {reason for _, reason in skips(agent)} <= {"denied"}
    check_trace(agent.events)


async def test_a_stage_sets_the_prompt_tools_model_and_settings_within_a_run():
    expert, ran, flow = replying(), [], Flow()
    flow.stage("front", prompt="Greet.")
    flow.stage(
        "back",
        prompt=lambda context: f"In {context.stage}.",
        tools=[noting(ran, "fix")],
        model=expert,
        settings=ModelSettings(temperature=0),
    )
    flow.handoff("front", "back", "It is broken.")
    options = {"system_prompt": "Be kind.", "settings": ModelSettings(seed=1)}
    agent = Agent(
        replying(call("transfer_to_back")), flow=flow, tools=[noting(ran, "own")], **options
    )
    assert (await agent.run("Hi.", session_id="s")).stage == "back"
    [first], [second] = agent.model.requests, expert.requests
    assert [each.name for each in first.tools] == ["own", "transfer_to_back"]
    assert [each.name for each in second.tools] == ["own", "fix"]
    assert (first.system_prompt, second.system_prompt) == (
        "Be kind.\n\nGreet.",
        "Be kind.\n\nIn back.",
    )
    assert second.settings == ModelSettings(seed=1, temperature=0)

    chosen = replying()
    await agent.run("Hi.", session_id="s", model=chosen, settings=ModelSettings(temperature=1))
    assert chosen.requests[0].settings == ModelSettings(seed=1, temperature=1)


@pytest.mark.parametrize(("how", "stage"), [("ok", "b"), ("false", "c"), ("other", "a")])
async def test_the_first_edge_that_holds_is_taken(how, stage):
    def forking(tools):
        flow = Flow()
        for name in "abc":
            flow.stage(name)
        for dest, result in (("b", {"order": 1, "how": "ok"}), ("c", False)):
            flow.edge(
                "a", dest, on=tools.pay, when=lambda c, r=result: c.result == r, unknown="stay"
            )
        return flow

    assert (await shop(flow=forking).play(calls(f"pay:{how}"))).stage == stage


async def test_the_library_makes_the_move_and_it_is_stored_with_the_result():
    async def after(context):
        stack.extend(frame.filename for frame in inspect.stack())
        last[:] = [type(decode(line)).__name__ for line in (await agent.store.read("s"))[-2:]]

    stack, last = [], []
    agent = shop(flow=partial(checkout, after=after))
    await agent.play(calls("verify pay"))
    assert any("transitions" in name for name in stack) and last == ["MessageRecord", "StageRecord"]

    agent.config.flow.machine.get_transitions("verify")[0].add_callback("before", stack.append)
    await agent.play(calls("verify"), session_id="t")
    assert stack[-1].transition.dest == "quoted"


@pytest.mark.parametrize(
    ("part", "stage"), [("when", "review"), ("after", "paying"), ("guard", "quoted")]
)
async def test_a_function_that_raises_fails_the_run(part, stage):
    agent = shop(flow=partial(checkout, **{part: lambda context: 1 / 0}))
    with pytest.raises(ZeroDivisionError):
        await agent.play(calls("verify pay pay"))
    assert (await agent.session("s")).stage == stage
    assert agent.ran.count("pay") == (part != "guard")
    check_trace(agent.events)


async def test_no_one_is_asked_about_a_call_that_another_guard_denies():
    def ask(context):
        raise ApprovalRequired

    def deny(context):
        raise Deny("too much")

    agent = shop(flow=partial(checkout, guard=[ask, deny]))
    assert (await agent.play(calls("verify pay"))).status == "completed"
    assert skips(agent) == [("pay", "denied")]


@pytest.mark.parametrize(("decision", "ran"), [(Approve(), "pay"), (Reject(), "cancel")])
async def test_a_call_behind_a_pending_one_waits_and_needs_no_decision(decision, ran):
    agent = shop(flow=checkout, asking="pay")
    [pending] = (await agent.play(calls("verify pay cancel pay"))).pending
    assert (await agent.resume("s", {pending.id: decision})).status == "completed"
    assert agent.ran == ["verify", ran]


async def test_an_approved_call_is_judged_in_the_stage_that_it_finds():
    agent = shop(flow=checkout, asking="pay")
    [pending] = (await agent.play(calls("verify pay"))).pending
    assert (await agent.set_stage("s", "done")).pending == (pending,)
    await agent.resume("s", {pending.id: Approve()})
    assert agent.ran == ["verify"] and skips(agent)[-1] == ("pay", "denied")


async def test_a_run_with_no_session_keeps_its_stage_when_it_pauses():
    hook = SimpleNamespace(after_agent_run=lambda context: context.state.update(noted=True))
    agent = shop(flow=checkout, asking="pay", hooks=[hook])
    result = await agent.play(calls("verify pay"), session_id=None)
    assert (await agent.session(result.session_id)).stage == "quoted"


async def crashed(**options):
    """An agent on a copy of a session that was made while `pay` ran."""

    async def copy(context, call_next):
        if context.name == "pay":
            await fresh.import_session("s", await first.export_session("s"))
        return await call_next(context)

    first, fresh = shop(flow=checkout, middleware=[copy]), shop(flow=checkout, **options)
    await first.play(calls("verify pay"))
    return fresh


@pytest.mark.parametrize("way", ["resume", "prompt", "signal"])
async def test_a_crash_leads_to_the_unknown_stage(way):
    agent = await crashed()
    if way == "signal":
        await agent.signal("s", "paid")
    else:
        await (agent.resume("s") if way == "resume" else agent.play(calls("pay")))
    assert moves(agent)[0] == ("review", "unknown") and agent.ran == []
    check_trace(agent.events)


async def test_a_signal_moves_once_and_the_model_hears_of_it_without_its_data():
    seen = []

    def signalled(tools):
        flow = checkout(tools)
        flow.edge("done", "done", signal="note", after=lambda context: seen.append(context.data))
        return flow

    agent = shop(flow=signalled)
    await agent.play(calls("verify pay"))
    for _ in range(2):
        assert (await agent.signal("s", "paid", signal_id="evt")).stage == "done"
    await agent.signal("s", "note", data="SECRET")
    await agent.play()
    told = [message.text for message in agent.model.requests[-1].messages[-3:]]
    assert "paid" in told[0] and "note" in told[1] and told[2] == "Go."
    assert seen == ["SECRET"] and "SECRET" not in await agent.export_session("s")
    assert moves(agent)[2:] == [("done", "signal")] * 2
    check_trace(agent.events)


async def test_the_model_is_not_told_of_a_signal_that_no_edge_took():
    flow = Flow()
    flow.stage("a")
    flow.edge("a", "a", signal="paid", when=lambda context: context.data >= 500)
    agent = Agent(replying(), flow=flow)
    await agent.set_stage("s", "a")
    await agent.signal("s", "paid", data=1)
    assert len((await agent.run("Hi.", session_id="s")).messages) == 2


async def test_a_finished_session_still_gives_its_answer_after_a_signal():
    agent = shop(flow=checkout)
    await agent.play(calls("verify pay"), "Thanks.")
    await agent.signal("s", "paid")
    assert [(await agent.resume("s")).output for _ in range(2)] == ["Thanks."] * 2
    await agent.continue_run("s")
    assert "paid" in agent.model.requests[-1].messages[-1].text


async def test_a_signal_that_is_illegal_or_denied_changes_nothing():
    def guard(context):
        if not context.data:
            raise Deny("unsigned")

    flow = Flow()
    flow.stage("a")
    flow.stage("b")
    flow.edge("a", "b", signal="go", guard=guard)
    agent = Agent(flow=flow)
    with pytest.raises(SessionNotFound):
        await agent.signal("s", "go")
    await agent.set_stage("s", "a")
    with pytest.raises(IllegalTransition, match=r"stop is not legal in state a. Legal here: go"):
        await agent.signal("s", "stop")
    with pytest.raises(RunDenied, match="unsigned"):
        await agent.signal("s", "go", signal_id="1")
    assert (await agent.signal("s", "go", data=True, signal_id="1")).stage == "b"


async def test_a_signal_waits_for_a_busy_session():
    async def hold(context):
        holding.set()
        await release.wait()

    holding, release = asyncio.Event(), asyncio.Event()
    agent = shop(flow=partial(checkout, guard=hold))
    running = asyncio.create_task(agent.play(calls("verify pay")))
    await holding.wait()
    waiting = asyncio.create_task(agent.signal("s", "paid"))
    with pytest.raises(SessionBusy):
        await agent.signal("s", "paid", timeout=0.02)
    release.set()
    assert ((await running).stage, (await waiting).stage) == ("paying", "done")


async def test_sessions_outlive_changes_to_the_flow():
    store, other = MemoryStore(), Flow()
    await shop(store=store).play()
    agent = shop(flow=checkout, store=store)
    assert (await agent.session("s")).stage == (await agent.play()).stage == "identify"
    other.stage("new")
    agent = Agent(replying(), flow=other, store=store)
    with pytest.raises(UsageError, match=r"'identify'.*set_stage"):
        await agent.run("Hi.", session_id="s")
    await agent.set_stage("s", "new")
    await agent.replace_history("s", lambda _: [UserMessage("Hi.")])
    assert (await agent.continue_run("s")).stage == "new"


async def test_there_is_no_way_round_the_stage():
    agent = shop(flow=checkout)
    with pytest.raises(RunDenied, match="not available in the stage identify"):
        await agent.invoke_tool("pay")
    assert await agent.invoke_tool("verify")
    with pytest.raises(UsageError, match="session_id"):
        await agent.run("Hi.", history=[])
    child = Agent(tools=[noting([], "pay")]).as_tool("child", "Helps.")
    with pytest.raises(UsageError, match="'pay' is in the flow"):
        await shop(flow=checkout, more=[child]).play()
    with pytest.raises(UsageError, match="'pay' is in the flow"):
        shop(flow=checkout, more=[noting([], "pay")])


async def test_a_subagents_flow_starts_afresh_and_outlasts_a_pause():
    child = shop(flow=checkout, asking="pay")
    child.model.queue += [calls("verify pay"), "paid", calls("pay")]
    ask = call("child", prompt="Buy.")
    agent = shop(tools="", more=[child.as_tool("child", "Buys.")])
    [pending] = (await agent.play(ask, ask)).pending
    assert (await agent.resume("s", {pending.id: Approve()})).stage is None
    assert child.ran == ["verify", "pay"] and skips(child)[-1] == ("pay", "denied")


PAY = noting([], "pay")
MISTAKES = {
    "no stage 'c'": lambda f: f.edge("a", "c", signal="go"),
    "no stage 'x'": lambda f: f.edge("a", "b", on=PAY, unknown="x"),
    "unknown outcome of pay": lambda f: f.edge("a", "b", on=PAY),
    "to the stage 'b'": lambda f: f.edge("b", "a", signal="back"),
    "two stages named 'a'": lambda f: f.stage("a"),
    "either on=": lambda f: f.edge("a", "b"),
    "takes a tool": lambda f: f.edge("a", "b", on="pay", unknown="stay"),
    "must take 1": lambda f: f.edge("a", "b", signal="go", when=lambda: True),
    "never be taken": lambda f: [f.edge("a", to, signal="go") for to in "ab"],
    "has unknown='a'": lambda f: [
        f.edge("a", "b", on=PAY, when=bool.__call__, unknown=u) for u in "ab"
    ],
    "another tool named 'pay'": lambda f: f.stage("c", tools=[PAY, noting([], "pay")]),
    "name of a tool": lambda f: [
        f.edge("a", "b", on=PAY, unknown="a"),
        f.edge("b", "a", signal="pay"),
    ],
    "cannot be changed": lambda f: [f.handoff("a", "b", "Go."), Agent(flow=f), f.stage("c")],
}


@pytest.mark.parametrize(("words", "mistake"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_is_an_error_before_any_run(words, mistake):
    def declare():
        flow = Flow()
        flow.stage("a")
        flow.stage("b")
        mistake(flow)
        Agent(flow=flow)

    with pytest.raises(UsageError, match=words):
        declare()
