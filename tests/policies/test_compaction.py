import asyncio
from itertools import dropwhile
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covo_fsm import (
    Approve,
    AssistantMessage,
    ContextOverflow,
    InvalidHistory,
    ProviderError,
    RunCancelled,
    ToolCall,
    ToolResult,
    Usage,
    UsageError,
    UserMessage,
)
from covo_fsm.model import Finish
from covo_fsm.policies import AuditHook, CompactionHook, Summarise, Trim
from covo_fsm.policies.compaction import estimate_tokens, split
from covo_fsm.stores import MemoryStore, SQLiteStore
from covo_fsm.testing import ScriptedProvider
from tests.policies.support import ADD, REFUND, Gate, leftovers, scripted
from tests.support import record

OLD = [UserMessage("old " * 200), AssistantMessage("older " * 200)]
TEXT = st.integers(1, 200).map(lambda size: "x" * size)


@st.composite
def histories(draw):
    messages = [UserMessage(draw(TEXT))]
    for step, calls in enumerate(draw(st.lists(st.integers(-1, 3), max_size=10))):
        ids = [f"c{step}-{n}" for n in range(calls)]
        text = f"{step}{draw(TEXT)}"
        reply = AssistantMessage(text, tool_calls=[ToolCall(id, "add") for id in ids])
        messages.append(UserMessage(text) if calls < 0 else reply)
        messages += [ToolResult(id, "add", draw(TEXT)) for id in draw(st.permutations(ids))]
    return messages


@given(histories(), st.integers(0, 600))
def test_any_cut_keeps_the_last_step_its_prompt_and_calls_with_their_results(history, keep):
    dropped, kept = split(history, keep)
    assert sorted(dropped + kept, key=history.index) == history
    last_step = max(i for i, m in enumerate(history) if m.role != "tool")
    assert kept[last_step - len(history) :] == history[last_step:]
    assert [m for m in history if m.role == "user"][-1] in kept
    assert kept[0].role == "user"
    calls = {c.id for m in kept if m.role == "assistant" for c in m.tool_calls}
    assert calls == {m.call_id for m in kept if m.role == "tool"}
    work = list(dropwhile(lambda message: message.role == "user", kept))
    assert len(work) <= len(history[last_step:]) or sum(map(estimate_tokens, work)) <= keep


async def with_history(agent, history=OLD):
    await agent.run("seed", session_id="s", model=ScriptedProvider(["ok"]))
    await agent.replace_history("s", lambda context: history)
    return agent


@pytest.mark.parametrize("store", [lambda path: MemoryStore(), SQLiteStore])
@settings(max_examples=settings().max_examples // 4)
@given(history=histories(), keep=st.integers(0, 600), summarise=st.booleans())
async def test_any_history_goes_on_after_compaction(store, history, keep, summarise):
    strategy = Summarise(ScriptedProvider(["gist"])) if summarise else Trim()
    with TemporaryDirectory() as folder:
        async with scripted(["next"], store=store(f"{folder}/db")) as agent:
            events = record(await with_history(agent, history))
            await CompactionHook(strategy, keep_tokens=keep).compact(agent, "s")
            stored = await agent.history("s")
            replaced = [list(e.messages) for e in events if e.type == "history_replace"]
            assert stored == (replaced or [history])[0]
            assert stored[-1] == history[-1]
            assert ("gist" in stored[0].text) == (summarise and bool(replaced))
            assert (await agent.run("go", session_id="s")).output == "next"
            assert len(agent.models[0].requests[0].messages) == len(stored) + 1


async def test_the_runs_own_model_summarises_unseen_and_its_tokens_count():
    records = []
    hooks = AuditHook(records.append), CompactionHook(max_tokens=300)
    script = [["the streamed gist", Usage(50, 5)], ["answer", Usage(1, 1)]]
    agent = await with_history(scripted(script, *hooks))
    events = record(agent)
    records.clear()
    result = await agent.run("new", session_id="s")
    assert [m.text.splitlines()[-1] for m in result.messages] == [
        "the streamed gist",
        "new",
        "answer",
    ]
    assert [e.delta for e in events if e.type == "message_update"] == ["answer"]
    assert result.usage == Usage(51, 6)
    phases = [r["phase"] for r in records]
    counted = ["history_replace", "before_model_call", "before_message_persist"]
    assert [phases.count(phase) for phase in counted] == [1, 2, 2]


async def test_the_summariser_can_tell_which_call_each_result_answers():
    calls = [ToolCall("c1", "pay", {"to": "a"}), ToolCall("c2", "pay", {"to": "b"})]
    results = [ToolResult("c2", "pay", "first", is_error=True), ToolResult("c1", "pay", "second")]
    history = [OLD[0], AssistantMessage(tool_calls=calls), *results, UserMessage("new")]
    model = ScriptedProvider(["gist"])
    hook = CompactionHook(Summarise(model, instructions="Be short."), keep_tokens=0)
    await hook.compact(await with_history(scripted([]), history), "s")
    [request] = model.requests
    assert request.system_prompt == "Be short."
    for line in ('c2 calls pay({"to": "b"})', "error of c2: first", "result of c1: second"):
        assert line in request.messages[0].text


@pytest.mark.parametrize("too_long", [ContextOverflow("long"), ["cut", Finish("length")]])
async def test_text_that_is_too_long_for_the_summariser_is_summarised_in_halves(too_long):
    agent = scripted([too_long, "one", "two", "answer"], CompactionHook(max_tokens=300))
    assert (await agent.run("new", history=OLD)).messages[0].text.endswith("one\ntwo")
    whole, first, second = (
        request.messages[0].text.split("conversation>")[1][1:-3]
        for request in agent.models[0].requests[:3]
    )
    assert first + second == whole
    assert OLD[1].text in whole


@pytest.mark.parametrize("stand_in", ["a summary", [ToolResult("orphan")]])
async def test_a_strategy_that_makes_an_invalid_history_fails_the_run(stand_in):
    agent = await with_history(scripted([], CompactionHook(lambda *_: stand_in, max_tokens=300)))
    with pytest.raises(InvalidHistory):
        await agent.run("new", session_id="s")
    assert await agent.history("s") == [*OLD, UserMessage("new")]


@pytest.mark.parametrize(
    ("strategy", "error"),
    [
        (Summarise(ScriptedProvider(lambda _: ["half", ProviderError("down")])), ProviderError),
        (Summarise(ScriptedProvider(lambda _: "")), ProviderError),
        (Summarise(ScriptedProvider(lambda _: " \n")), ProviderError),
        (Summarise(ScriptedProvider(lambda _: ContextOverflow("always"))), ContextOverflow),
        (lambda dropped, context: None, TypeError),
    ],
)
async def test_a_failed_strategy_changes_nothing_and_only_compact_raises(strategy, error, caplog):
    hook = CompactionHook(strategy, max_tokens=300)
    agent = await with_history(scripted(["answer"], hook))
    await agent.run("new", session_id="s")
    assert "compaction failed" in caplog.text
    with pytest.raises(error):
        await hook.compact(agent, "s")
    assert await agent.history("s") == [*OLD, UserMessage("new"), AssistantMessage("answer")]


@pytest.mark.parametrize("on_demand", [False, True])
async def test_the_providers_count_brings_about_one_compaction(on_demand):
    hook = CompactionHook(Trim(), max_tokens=5000)
    agent = await with_history(scripted([["a", Usage(5000, 1)], "b", "c"], hook), OLD * 2)
    events = record(agent)
    await agent.run("one", session_id="s")
    if on_demand:
        await hook.compact(agent, "s")
    for prompt in ("two", "three"):
        await agent.run(prompt, session_id="s")
    assert sum(e.type == "history_replace" for e in events) == 1


async def test_each_overflow_of_concurrent_runs_is_compacted_and_tried_again():
    async def model(request):
        await asyncio.sleep(0)
        if len(request.messages) > 3 or request.messages[0] == OLD[0]:
            return ContextOverflow("long")
        done = (
            sum(m.role == "tool" for m in request.messages) and len(agent.models[0].requests) > 12
        )
        return "done" if done else ADD

    hook = CompactionHook(Trim())
    agent = scripted(model, hook)
    results = await asyncio.gather(*(agent.run(prompt, history=OLD) for prompt in "abc"))
    assert [(r.messages[0].text, r.output) for r in results] == [(p, "done") for p in "abc"]
    assert not leftovers(hook)


@pytest.mark.parametrize(("history", "requests"), [(OLD * 4, 6), ([], 1)])
async def test_an_overflow_that_compaction_does_not_cure_is_raised(history, requests):
    hook = CompactionHook(Trim())
    agent = scripted(lambda _: ContextOverflow("long"), hook)
    with pytest.raises(ContextOverflow):
        await agent.run("new", history=history)
    assert len(agent.models[0].requests) == requests
    assert len(agent.models[0].requests[-1].messages) <= 2
    assert not leftovers(hook)


@pytest.mark.parametrize("on_demand", [False, True])
async def test_a_pending_call_survives_compaction(on_demand):
    hook = CompactionHook(Trim(), max_tokens=5000)
    reply = REFUND if on_demand else [REFUND, Usage(5000, 1)]
    agent = await with_history(scripted([reply, "paid"], hook))
    await agent.run("new", session_id="s")
    if on_demand:
        await hook.compact(agent, "s")
    result = await agent.resume("s", {"r1": Approve()})
    assert [m.text for m in result.messages] == ["new", "", "refunded 5", "paid"]


@pytest.mark.parametrize("cancel", [False, True])
async def test_steering_during_compaction_is_delivered_once_even_if_cancelled(cancel):
    gate = Gate()

    async def slowly(request):
        await gate()
        return "gist"

    hook = CompactionHook(Summarise(ScriptedProvider(slowly)), max_tokens=300)
    agent = await with_history(scripted(lambda _: "answer", hook))
    tasks = asyncio.all_tasks()
    run = await agent.start("new", session_id="s")
    await gate.reached.wait()
    run.steer("and this")
    if cancel:
        run.cancel()
        with pytest.raises(RunCancelled):
            await run.result()
        assert await agent.history("s") == [*OLD, UserMessage("new"), UserMessage("and this")]
    else:
        gate.opened.set()
        texts = [m.text for m in (await run.result()).messages]
        assert texts[1:] == ["new", "answer", "and this", "answer"]
    assert asyncio.all_tasks() == tasks


@pytest.mark.parametrize(
    "options", [{"strategy": Trim}, {"strategy": "trim"}, {"max_tokens": 0}, {"keep_tokens": -1}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError):
        CompactionHook(**options)
