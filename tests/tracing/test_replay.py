import asyncio
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from covo_fsm import (
    Agent,
    Approve,
    AssistantMessage,
    ContextOverflow,
    CovoError,
    Deny,
    Image,
    InvalidFormat,
    ProviderError,
    RateLimitError,
    Reject,
    ToolCall,
    ToolContext,
    ToolError,
    Usage,
    UsageError,
    UserMessage,
    current_run,
    tool,
)
from covo_fsm.policies import CompactionHook, Redactor, Summarise
from covo_fsm.providers import Finish
from covo_fsm.testing import ScriptedProvider, call, use_model
from covo_fsm.testing.strategies import model_scripts
from covo_fsm.tracing import RecordedRun, ReplayProvider, Tracer, replay
from tests.support import add, outline, record
from tests.tracing.conftest import Bench

KEY = "sk-abcdefghijklmnopqrstuvwx"
RAN = []


async def work(context: ToolContext, how: str, waits: int = 0) -> object:
    RAN.append(how)
    context.emit("began", how)
    for step in range(waits):
        await asyncio.sleep(0)
        context.update(step)
    errors = {"break": KeyError(KEY), "refuse": ToolError("no: never"), "deny": Deny("not you")}
    if how in errors:
        raise errors[how]
    if how == "steer":
        context.steer("One more thing")
    return ["See", Image(b"1", "image/png")] if how == "draw" else {"how": how}


@tool(needs_approval=True)
async def pay(amount: int, pin_token: int = 0) -> str:
    RAN.append("pay")
    return f"paid {amount}"


class Policy:
    name = "policy"

    def init(self, agent): ...
    def dispose(self): ...

    def lifecycle_hook(self):
        return self

    def before_hooks(self):
        return [self.guard]

    def after_hooks(self):
        return [lambda context: context.emit("after", context.call_id)]

    def guard(self, context):
        context.emit("before", context.call_id)
        if context.arguments.get("how") == "forbidden":
            raise Deny("forbidden")

    def before_turn(self, context):
        context.state["turns"] = context.state.get("turns", 0) + 1
        context.emit("turns", context.state["turns"])


class NoRudeness:
    def check_response(self, context):
        if "rude" in context.response.text:
            raise Deny("be polite")


def parts(**more):
    return {"tools": [work, pay, add], "extensions": [Policy()], **more}


async def replays_the_same(db, **more):
    RAN.clear()
    for run in db.runs():
        (await replay(run, Agent(**parts(**more)))).assert_same()
    assert RAN == []


HOWS = ["fine", "break", "refuse", "deny", "forbidden", "draw", "steer", KEY]
CALLS = st.one_of(
    st.builds(lambda h, w: call("work", how=h, waits=w), st.sampled_from(HOWS), st.integers(0, 4)),
    st.sampled_from(
        [
            call("pay", amount=5, pin_token=1234),
            call("nope"),
            call("work"),
            ToolCall("", "work", {}, "cut"),
        ]
    ),
)
STEPS = st.lists(st.sampled_from(["prompt", "continue", "approve", "edit", "reject"]), max_size=3)
DECISIONS = {
    "approve": Approve(by="a"),
    "edit": Approve({"amount": 1, "pin_token": 99}),
    "reject": Reject("no", "b"),
}


@pytest.mark.parametrize(
    "error",
    [
        ProviderError("away", status_code=503, retryable=True, retry_after=0),
        ProviderError("no such model", status_code=404),
        ProviderError("oops", status_code=400),
        ProviderError("invalid image", status_code=400),
        ContextOverflow("too long"),
    ],
    ids=str,
)
async def test_runs_that_fail_for_good_replay_the_same(db, error):
    agent = db.agent([call("work", how="draw", waits=0), *[error] * 200], **parts())
    for _ in range(3):
        with pytest.raises(ProviderError):
            await agent.run("Go on. " * 500, session_id="s")
    await replays_the_same(db)


async def test_a_replayed_failure_has_its_status(db):
    with pytest.raises(RateLimitError) as recorded:
        await db.agent([RateLimitError("No credit.", status_code=429)]).run("Go.")
    with pytest.raises(RateLimitError) as replayed:
        await Agent(ReplayProvider(db.runs()[0])).run("Go.")
    assert (replayed.value.status_code, str(replayed.value)) == (429, str(recorded.value))


@settings(max_examples=settings().max_examples * 6 // 5)
@example([[call("work", how="fine", waits=2)] * 2], [], False, 9)
@example([[call("pay", amount=5, pin_token=1234)] * 3], ["continue", "edit", "reject"], False, None)
@example([[call("pay", amount=5, pin_token=1234)] * 3], ["approve", "prompt"], True, None)
@given(model_scripts(CALLS), STEPS, st.booleans(), st.none() | st.integers(0, 25))
def test_any_scripted_conversation_replays_to_the_same_events(script, steps, holds, cancel_at):
    more = {"hooks": [NoRudeness()] * holds}

    async def converse(db):
        agent = db.agent([*["rude"] * holds, *script, *["Done"] * 9], **parts(**more))
        agent.subscribe(lambda event: event.seq == cancel_at and handle.cancel())
        for step in ["prompt", *steps]:
            pending = await agent.pending("s")
            decisions = {c.id: DECISIONS[step] for c in pending[:2]} if step in DECISIONS else None
            with suppress(CovoError):
                prompt = "Go" if step == "prompt" else None
                handle = await agent.start(prompt, session_id="s", decisions=decisions)
                await handle.result()
        await replays_the_same(db, **more)

    with tempfile.TemporaryDirectory() as folder:
        db = Bench(Path(folder) / "traces.db")
        with db.tracer:
            asyncio.run(converse(db))


OPEN_CALL = [UserMessage("Go"), AssistantMessage(tool_calls=[ToolCall("c", "work", {"how": "x"})])]


@pytest.mark.parametrize(
    ("script", "options", "history"),
    [
        (["not json", "[1]"], {"output_type": list[int]}, None),
        (["rude", '{"value": 1}'], {"output_type": list[int], "hooks": [NoRudeness()]}, None),
        (["rude"] * 3, {"hooks": [NoRudeness()]}, None),
        ([["Wait", Finish("pause")], "Done"], {}, None),
        ([[], AssistantMessage("Hi", "Hm")], {}, None),
        ([["So", RateLimitError("x", status_code=429, retryable=True, retry_after=0)]], {}, None),
        ([call("work", how="fine")] * 3, {"max_turns": 2}, None),
        ([[call("work", how="fine", waits=n) for n in (9, 0, 4)], "Done"], {}, None),
        ([call("pay", amount=1)], {}, None),
        (["Done"], {}, OPEN_CALL),
    ],
)
async def test_runs_with_no_session_replay(db, script, options, history):
    with suppress(CovoError):
        await db.agent(script, **parts(**options)).run("Go", history=history)
    await replays_the_same(db, **options)


async def test_an_agent_in_use_is_replayed_and_left_as_it_was(db):
    phases = []

    class Counted(Policy):
        def init(self, agent):
            phases.append("init")

        def dispose(self):
            phases.append("dispose")

    script = [call("work", how="fine"), "Done", call("work", how="again"), "Done again"]
    agent = db.agent(script, **parts(extensions=[Counted()]))
    await agent.run("Go", session_id="s")
    (run,), before, seen = db.runs(), await agent.session("s"), record(agent)
    RAN.clear()
    for outcome in await asyncio.gather(replay(run, agent), replay(run, agent)):
        outcome.assert_same()
    assert (seen, RAN, phases, db.runs()) == ([], [], ["init"], [run])
    assert await agent.session("s") == before
    assert (await agent.run("Go", session_id="s")).output == "Done again" and RAN == ["again"]


async def test_bad_arguments_to_replay_are_named(db):
    agent = db.agent(["Hi"], tools=[add])
    await agent.run("Go")
    (run,) = db.runs()
    for arguments, run_tools, said in [
        (("run.jsonl", agent), False, "RecordedRun.read"),
        ((run, {"tools": [add]}), False, "then an Agent"),
        ((run, agent), "add", "a list of names"),
        ((run, agent), ["ad"], "no such tool"),
    ]:
        with pytest.raises(UsageError, match=said):
            await replay(*arguments, run_tools=run_tools)


@pytest.mark.parametrize("decision", [Approve(by="a"), Approve({"amount": 9}), Reject("no", "b")])
async def test_a_sub_agent_that_pauses_replays_without_running(db, decision):
    child = Agent(ScriptedProvider([[call("pay", amount=1)] * 2, "Paid"]), tools=[pay])
    agent = db.agent([call("child", prompt="Pay"), "Done"], tools=[child.as_tool("child", "Pays")])
    result = await agent.run("Go", session_id="s")
    await agent.continue_run("s")
    for each in result.pending:
        result = await agent.resume("s", {each.id: decision})
    assert result.output == "Done"
    RAN.clear()
    (await replay(db.session(), agent)).assert_same()
    for run in db.session():
        (await replay(run.children[0], child)).assert_same()
    assert RAN == []


async def test_the_plain_provider_makes_up_nothing_for_a_reply_that_was_withheld(db):
    busy = ProviderError("busy", retryable=True, retry_after=0)
    await db.agent([busy, "rude", "Polite"], hooks=[NoRudeness()]).run("Go")
    result = await Agent(ReplayProvider(db.runs()[0]), hooks=[NoRudeness()]).run("Go")
    assert [message.text for message in result.messages] == ["Go", "Polite"]


async def test_a_failover_replays(db):
    first = ScriptedProvider([ProviderError("down")])
    first.name = "first"
    await db.agent([]).run("Go", model=[first, ScriptedProvider(["Hi"])])
    (await replay(db.runs()[0], Agent())).assert_same()


async def test_a_replaced_history_replays(db):
    agent = db.agent(["Hi"], **parts())
    await agent.run("Go", session_id="s")
    await agent.replace_history("s", lambda context: [UserMessage("A summary")])
    await replays_the_same(db)


async def test_what_a_threaded_tool_recorded_is_emitted_again(db):
    def ask() -> str:
        db.tracer.record_llm("small", usage=Usage(4, 2), duration=0.1)
        return "ok"

    await db.agent([[call("ask"), call("ask")], "Done"], tools=[ask]).run("Go")
    outcome = await replay(db.runs()[0], Agent(tools=[ask]))
    outcome.assert_same()
    assert outcome.events[-1].usage == Usage(8, 4)


async def test_a_changed_hook_is_reported_at_its_first_event(db):
    await db.agent([call("add", a=1, b=2), "3"], tools=[add]).run("Go")

    def refuse(context):
        raise Deny("no")

    outcome = await replay(db.runs()[0], Agent(tools=[tool(add, before=refuse)]))
    difference = outcome.difference
    assert (difference.recorded.type, difference.replayed.type) == (
        "tool_execution_start",
        "tool_skipped",
    )
    with pytest.raises(AssertionError, match=rf"event {difference.recorded.seq} \(tool_exec"):
        outcome.assert_same()


async def test_a_hook_that_no_longer_emits_is_reported_among_parallel_calls(db):
    await db.agent([[call("work", how="a", waits=3), call("work", how="b")], "Ok"], **parts()).run(
        "Go"
    )
    quiet = Policy()
    quiet.before_hooks = list
    assert (await replay(db.runs()[0], Agent(**parts(extensions=[quiet])))).difference


async def test_a_run_that_is_now_denied_differs_at_its_start(db):
    class Closed:
        def before_any_run(self, context):
            raise Deny("closed")

    await db.agent(["Hi"]).run("Go")
    outcome = await replay(db.runs()[0], Agent(hooks=[Closed()]))
    assert (outcome.difference.was, outcome.difference.now) == ("agent_start", None)


@pytest.mark.parametrize(
    ("run_tools", "differs"), [(False, False), (["work"], False), (["add"], True), (True, True)]
)
async def test_a_changed_tool_runs_only_when_told_to(db, run_tools, differs):
    await db.agent([call("add", a=1, b=2), "3"], tools=[add]).run("Go")

    def broken(a: int, b: int) -> int:
        return a - b

    agent = Agent(tools=[tool(broken, name="add"), work])
    outcome = await replay(db.runs()[0], agent, run_tools=run_tools, compare_requests=False)
    found = outcome.difference and (outcome.difference.field, outcome.difference.now)
    assert found == (("result.text", "-1") if differs else None)


async def test_a_call_that_was_denied_does_not_run_when_its_guard_is_gone(db):
    await db.agent([call("work", how="forbidden"), "Ok"], **parts()).run("Go")
    RAN.clear()
    assert (await replay(db.runs()[0], Agent(tools=[work, pay, add]))).difference and RAN == []


@pytest.mark.parametrize(("word", "same"), [("code", True), ("kode", False)])
async def test_a_mask_stands_for_anything_and_the_rest_must_match(db, word, same):
    def tools(word):
        return [tool(lambda: f"the {word} is ACME-{len(RAN)}.", name="look")]

    with Tracer(db.path, redact=Redactor([r"ACME-\d+"])) as tracer:
        await db.agent([call("look"), "Ok"], tracer, tools=tools("code")).run("Go")
    outcome = await replay(db.runs()[0], Agent(tools=tools(word)), run_tools=True)
    assert (outcome.difference is None) is same


async def test_a_prompt_that_a_hook_rewrote_and_a_hooks_own_steering(db):
    class Hook:
        def before_agent_run(self, context):
            context.prompt = f"Please: {context.prompt}"

        def after_turn(self, context):
            if context.turn == 1:
                current_run().steer("Sure?")

    await db.agent(["Yes", "Sure"], hooks=[Hook()]).run("Go")
    for options in ({}, {"prompt": "Go", "steer": False}):
        (await replay(db.runs()[0], Agent(hooks=[Hook()]), **options)).assert_same()
    assert (await replay(db.runs()[0], Agent(hooks=[Hook()]), prompt="Stop")).difference


async def test_an_export_replays_whole_or_unfinished_and_feeds_a_plain_agent(db, tmp_path):
    agent = db.agent(["Hi", call("work", how="fine"), "Done"], **parts())
    for _ in range(2):
        await agent.run("Go", session_id="s")
    run, file = db.runs()[1], tmp_path / "run.jsonl"
    lines = list(run.lines())
    for count in range(1, len(lines) + 1):
        file.write_text("\n".join(lines[:count]))
        (await replay(RecordedRun.read(file), agent)).assert_same()
    assert RecordedRun.read(file) == run
    assert (await Agent(ReplayProvider(run), **parts()).run("Any")).output == "Done"
    with use_model(agent, ReplayProvider(run)):
        assert (await agent.run("Any")).output == "Done"
    assert outline((await replay(run, agent)).events) == outline(run.events)


@pytest.mark.parametrize("text", ["", "nonsense", "[1]", '{"type": "turn_start"}'])
def test_a_file_that_is_no_export_is_refused(tmp_path, text):
    (tmp_path / "run.jsonl").write_text(text)
    with pytest.raises(InvalidFormat, match=r"run\.jsonl"):
        RecordedRun.read(tmp_path / "run.jsonl")


@pytest.mark.parametrize("call_id", ["c1", "the_token", KEY[:11]])
async def test_decisions_are_recorded_masked_and_replayed(db, call_id):
    calls = [ToolCall(id, "pay", {"amount": 5}) for id in (call_id, "other")]
    agent = db.agent([calls, "Done"], **parts())
    await agent.run("Go", session_id="s")
    edit = Approve({"amount": 1, "pin_token": 987654321987}, by=f"ann {KEY}")
    await agent.resume("s", {call_id: edit, "other": Reject(f"not with {KEY}")})
    resumed = db.runs()[1]
    assert resumed.events[0].decisions == {
        call_id: Approve({"amount": 1, "pin_token": "[REDACTED]"}, by="ann [REDACTED]"),
        "other": Reject("not with [REDACTED]"),
    }
    assert KEY.encode() not in db.bytes() and b"987654321987" not in db.bytes()
    await replays_the_same(db)
    (await replay(resumed, agent, run_tools=True)).assert_same()
    assert RAN == ["pay"]


def compacting(writer=None):
    return CompactionHook(Summarise(writer), max_tokens=60, keep_tokens=10)


@pytest.mark.parametrize("summary", ["They spoke.", ProviderError("down")])
@pytest.mark.parametrize("has_own_model", [False, True])
async def test_a_run_with_compaction_replays(db, summary, has_own_model):
    def hooks():
        writer = ScriptedProvider([summary])
        writer.name = "small"
        return [compacting(writer if has_own_model else None)]

    script = ["word " * 100, *[summary] * (not has_own_model), call("add", a=1, b=2), "3"]
    agent = db.agent(script, tools=[add], hooks=hooks())
    await agent.run("Talk", session_id="s")
    assert (await agent.run("Add", session_id="s")).output == "3"
    run = db.runs()[1]
    assert [e.turn.purpose for e in run.events if e.type == "turn_start"] == ["summary", "", ""]
    assert db.sql("SELECT turns FROM runs WHERE run_id = ?", run.run_id) == [(2,)]
    (await replay(run, Agent(tools=[add], hooks=hooks()))).assert_same()
    assert (await Agent(ReplayProvider(run), tools=[add]).run("Add")).output == "3"


async def test_a_compaction_after_an_overflow_and_one_on_demand_replay(db):
    hook = CompactionHook(keep_tokens=10)
    script = ["word " * 100, ContextOverflow("full"), "They spoke.", "word " * 100]
    agent = db.agent([*script, ProviderError("down"), "Again."], hooks=[hook])
    for prompt in ("Talk", "More"):
        await agent.run(prompt, session_id="s")
    with pytest.raises(ProviderError):
        await hook.compact(agent, "s")
    await hook.compact(agent, "s")
    runs = db.runs()
    assert [sum(e.type == "history_replace" for e in run.events) for run in runs] == [0, 1, 0, 1]
    for run in runs:
        (await replay(run, agent)).assert_same()


async def test_a_run_that_leaves_out_what_an_earlier_one_found_too_long_replays(db):
    agent = db.agent(["word " * 5000, ContextOverflow("full"), "Short", "Shorter"], **parts())
    for prompt in ("Talk", "More", "Again"):
        await agent.run(prompt, session_id="s")
    assert "covo_fsm.left_out" in [getattr(event, "name", "") for event in db.runs()[2].events]
    await replays_the_same(db)
