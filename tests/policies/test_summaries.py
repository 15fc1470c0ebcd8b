"""A summary is a model call like any other, and compaction keeps what the run still needs."""

from types import SimpleNamespace

import pytest
from attrs import evolve

from covo_fsm import (
    Agent,
    Approve,
    ContextOverflow,
    Image,
    ModelSettings,
    Refusal,
    RunDenied,
    Usage,
    UsageError,
    UserMessage,
    public_view,
    tool,
)
from covo_fsm.policies import BudgetHook, CompactionHook, Trim
from covo_fsm.providers import Finish
from covo_fsm.testing import ScriptedProvider, call, check_trace
from tests.policies.test_compaction import OLD
from tests.properties.grammar import judge
from tests.runtime.support import Hook, of_type, scripted, texts
from tests.support import record


def is_summary(request):
    return "<conversation>" in request.messages[0].text


def summarising(summary="the gist", otherwise=lambda request: "answer"):
    return ScriptedProvider(lambda request: summary if is_summary(request) else otherwise(request))


def summaries(agent):
    return list(filter(is_summary, agent.model.requests))


async def test_a_summary_has_the_runs_settings_transforms_hooks_and_events():
    def hide(messages, context):
        return [evolve(m, text="hidden") if m.role == "assistant" else m for m in messages]

    seen = []
    agent = Agent(
        summarising(),
        settings=ModelSettings(extra={"store": False}),
        extensions=[SimpleNamespace(name="hiding", transform_context=hide)],
        hooks=[CompactionHook(max_tokens=300), Hook(after_model_call=seen.append)],
    )
    async with agent.stream("new", history=OLD, settings=ModelSettings(seed=7)) as run:
        events = [event async for event in run]
    [request] = summaries(agent)
    assert (request.settings.extra, request.settings.seed) == ({"store": False}, 7)
    assert "hidden" in request.messages[0].text and "older" not in request.messages[0].text
    assert [context.response.text for context in seen] == ["the gist", "answer"]
    assert judge(events) == "complete" and len(of_type(events, "message_start")) == 2
    assert [start.turn.purpose for start in of_type(events, "turn_start")] == ["summary", ""]
    assert [end.message.text for end in of_type(events, "message_end")] == ["", "answer"]
    assert "gist" not in str([public_view(event) for event in events])


async def test_a_guard_that_refuses_a_summary_ends_the_run():
    model = summarising(["the gist", Usage(50, 5)])
    hooks = [BudgetHook(max_tokens=0), CompactionHook(max_tokens=300)]
    events = record(agent := Agent(model, hooks=hooks))
    with pytest.raises(RunDenied):
        await agent.run("new", history=OLD)
    assert model.requests == []
    check_trace(events)


@pytest.mark.parametrize("failure", [Refusal("blocked"), ["half", Finish("filter")]])
async def test_a_summary_that_fails_is_not_paid_for_again_at_each_prompt(failure):
    agent = Agent(summarising(failure), hooks=[CompactionHook(max_tokens=300)])
    await agent.run("Hello.", session_id="s", model=ScriptedProvider(["long " * 400]))
    for prompt in "abcdefgh":
        assert (await agent.run(prompt, session_id="s")).output == "answer"
    assert len(summaries(agent)) == 1


async def test_a_huge_result_is_summarised_from_its_head_and_tail():
    def read() -> str:
        return "x" * 30 * 2**20

    def reply(request):
        if sum(map(len, texts(request.messages))) > 400_000:
            return ContextOverflow("too long")
        if is_summary(request):
            return "the gist"
        return call("read") if request.messages[-1].text == "Read it." else "answer"

    agent, _ = scripted(reply, tools=[read], hooks=[CompactionHook()])
    for prompt in ("Read it.", "Thanks."):
        assert (await agent.run(prompt, session_id="s")).output == "answer"
    assert len(agent.model.requests) < 10


@pytest.mark.parametrize("strategy", [None, Trim()])
async def test_the_task_is_kept_when_steering_follows_it(strategy):
    def steer(context):
        if context.turn == 2:
            context.steer("And be quick.")

    def work(request):
        return "answer" if len(agent.model.requests) > 12 else ["w" * 400, call("add", a=1, b=2)]

    hooks = [Hook(after_turn=steer), CompactionHook(strategy, max_tokens=300)]
    agent = scripted(hooks=hooks)[0]
    agent = Agent(summarising(otherwise=work), tools=agent.config.tools, hooks=hooks)
    events = record(agent)
    result = await agent.run("The task.")
    assert len(of_type(events, "history_replace")) > 1
    assert {"The task.", "And be quick."} <= set(texts(result.messages))
    assert sum("the gist" in text for text in texts(result.messages)) == (strategy is None)


async def test_an_attachment_leaves_a_note():
    photo = UserMessage(["Look.", Image(b"png", "image/png", name="receipt.png")])
    agent = Agent(summarising(), hooks=[CompactionHook(max_tokens=300)])
    result = await agent.run("new", history=[photo, *OLD[1:]])
    assert "receipt.png" in summaries(agent)[0].messages[0].text
    assert "receipt.png" in result.messages[0].text


async def test_a_hook_asks_the_model_only_between_turns():
    async def ask(context):
        replies.append((await context.ask_model([UserMessage("A title?")], purpose="title")).text)

    replies = []
    agent, events = scripted(["answer", "The title"], hooks=[Hook(after_turn=ask)])
    result = await agent.run("Go.")
    assert (result.output, replies, len(result.messages)) == ("answer", ["The title"], 2)
    check_trace(events)
    with pytest.raises(UsageError, match="before_turn and after_turn"):
        await scripted(hooks=[Hook(before_model_call=ask)])[0].run("Go.")


async def test_a_prompt_that_can_never_fit_costs_no_history():
    def reply(request):
        return ContextOverflow("too long") if len(request.messages[-1].text) > 9000 else "answer"

    agent, _ = scripted(reply, hooks=[CompactionHook(Trim(), max_tokens=2000)])
    with pytest.raises(ContextOverflow) as caught:
        await agent.run("x" * 50_000, history=OLD)
    assert list(caught.value.result.messages[:2]) == OLD


@pytest.mark.parametrize("phase", ["before_turn", "after_turn"])
async def test_a_hook_can_ask_the_model_while_a_call_waits_for_approval(phase):
    async def ask(self, context):
        titles.append((await context.ask_model([UserMessage("Title?")], purpose="title")).text)

    def reply(request):
        if request.purpose:
            return "A refund"
        return call("refund") if request.messages[-1].role == "user" else "done"

    titles, refund = [], tool(lambda: "ok", name="refund", needs_approval=True)
    agent = Agent(ScriptedProvider(reply), tools=[refund], hooks=[type("Ask", (), {phase: ask})()])
    events = record(agent)
    [pending] = (await agent.run("Refund it.", session_id="s")).pending
    assert (await agent.resume("s", {pending.id: Approve()})).output == "done"
    assert titles == ["A refund"] * 3
    check_trace(events)


async def test_a_forced_model_also_takes_the_asides_that_name_their_own():
    async def ask(context):
        await context.ask_model([UserMessage("Title?")], models=[own])

    own, forced = ScriptedProvider([]), ScriptedProvider(["A title", "ok"])
    agent = Agent(hooks=[SimpleNamespace(before_turn=ask)])
    agent.forced_model = forced
    assert (await agent.run("Go.")).output == "ok" and own.requests == []
