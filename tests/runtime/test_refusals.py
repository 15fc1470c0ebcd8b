"""What each guard's refusal does, and how `check_response` holds a reply back."""

import pytest

from covo_fsm import (
    Deny,
    LifecycleChain,
    ProviderError,
    ReplyRejected,
    RunDenied,
    UsageError,
    to_json,
    tool,
)
from covo_fsm.hooks.lifecycle import PHASE_METHODS
from covo_fsm.testing.scripted import call
from tests.runtime.support import Boom, Hook, of_type, raising, scripted, texts
from tests.support import add, outline

DENY = raising(Deny("not today"))
ASKED = ["agent_start", "turn_start", "message_start", "message_end:completed"]
DENIED = ["turn_end:denied", "agent_end:denied"]


@pytest.mark.parametrize(
    ("guard", "expected", "stored"),
    [
        ("before_any_run", [], []),
        ("before_agent_run", [], []),
        ("before_turn", ["agent_start", "agent_end:denied"], ["go"]),
        ("before_model_call", ["agent_start", "turn_start", *DENIED], ["go"]),
        ("before_message_persist", ["agent_start", "agent_end:denied"], []),
    ],
)
async def test_a_refusal_before_the_request_ends_the_run_as_denied(guard, expected, stored):
    agent, events = scripted(hooks=[Hook(**{guard: DENY})])
    with pytest.raises(RunDenied, match="not today") as caught:
        await agent.run("go", session_id="s")
    assert (outline(events), agent.model.requests) == (expected, [])
    assert texts(await agent.history("s")) == stored
    assert caught.value.result.status == "denied"


@pytest.mark.parametrize(
    "options",
    [{"hooks": [Hook(before_tool_batch=DENY)]}, {"tools": [tool(add, before=DENY)]}],
    ids=["batch", "tool"],
)
async def test_a_refused_call_has_the_reason_as_its_result_and_the_run_goes_on(options):
    agent, events = scripted(**options)
    assert (await agent.run("go")).output == "done"
    assert outline(events)[:6] == [*ASKED, "tool_skipped:denied", "turn_end:completed"]
    told = agent.model.requests[1].messages[-1]
    assert (told.text, told.is_error) == ("not today", True)


def refusing(role):
    return Hook(before_message_persist=lambda c: DENY(c) if c.message.role == role else None)


async def test_a_neutral_result_stands_in_for_a_refused_one():
    agent, _ = scripted(hooks=[refusing("tool")])
    with pytest.raises(RunDenied):
        await agent.run("go", session_id="s")
    *_, reply, result = await agent.history("s")
    assert result.call_id == reply.tool_calls[0].id
    assert "withheld" in result.text and "3" not in result.text
    assert (await agent.run("again", session_id="s")).output == "done"


async def test_the_calls_of_a_reply_that_may_not_be_stored_are_skipped():
    agent, events = scripted(hooks=[refusing("assistant")])
    with pytest.raises(RunDenied):
        await agent.run("go", session_id="s")
    assert outline(events) == [*ASKED, "tool_skipped:cancelled", *DENIED]
    assert texts(await agent.history("s")) == ["go"]


@pytest.mark.parametrize(
    "guard",
    [name for name in PHASE_METHODS if name.startswith(("before_", "check_"))],
)
async def test_a_guard_that_breaks_fails_the_run_with_its_exception(guard):
    agent, events = scripted(hooks=[Hook(**{guard: raising(error := Boom())})])
    with pytest.raises(Boom) as caught:
        await agent.run("go")
    assert caught.value is error
    assert not of_type(events, "tool_execution_start")
    assert outline(events)[-1:] == ([] if guard.endswith("_run") else ["agent_end:failed"])


async def test_a_guard_that_returns_false_is_an_error_and_not_a_pass():
    agent, _ = scripted(hooks=[Hook(before_turn=lambda _: False)])
    with pytest.raises(UsageError, match="raise Deny"):
        await agent.run("go")


def test_a_misspelt_phase_is_an_error():
    with pytest.raises(UsageError, match="before_trun"):
        scripted(hooks=[Hook(before_trun=DENY)])


@pytest.mark.parametrize(
    "wrap", [list, lambda hooks: [LifecycleChain(hooks)]], ids=["flat", "nested"]
)
async def test_hooks_that_passed_are_paid_back_in_reverse_when_a_later_guard_refuses(wrap):
    paid = []

    def hook(name, **before):
        return Hook(after_turn=lambda context: paid.append((name, context.status)), **before)

    agent, _ = scripted(
        hooks=[hook("a"), *wrap([hook("b"), hook("c", before_turn=DENY), hook("d")])]
    )
    with pytest.raises(RunDenied):
        await agent.run("go")
    assert paid == [("b", "denied"), ("a", "denied")]


def no_rudeness(context):
    if "rude" in context.response.text:
        raise Deny("be kind")


async def test_a_rejected_reply_is_shown_to_the_model_alone_and_its_calls_never_run():
    script = [["rude", call("add", a=1, b=2)], "kind"]
    agent, events = scripted(script, hooks=[Hook(check_response=no_rudeness)])
    result = await agent.run("go", session_id="s")
    assert texts(result.messages) == texts(await agent.history("s")) == ["go", "kind"]
    assert outline(events)[3:6] == ["message_end:rejected", "turn_end:rejected", "turn_start"]
    assert not any("rude" in to_json(event) or "tool" in event.type for event in events)
    _, own, reason = texts(agent.model.requests[1].messages)
    assert own == "rude" and "be kind" in reason


async def test_corrections_are_bounded():
    agent, events = scripted(
        lambda _: "rude", hooks=[Hook(check_response=no_rudeness)], max_corrections=1
    )
    with pytest.raises(ReplyRejected, match="be kind"):
        await agent.run("go")
    assert (len(agent.model.requests), events[-1].status) == (2, "rejected")


@pytest.mark.parametrize(("holds", "early"), [(True, 0), (False, 2)])
async def test_updates_wait_for_the_check_unless_the_hook_opts_out(holds, early):
    seen = []
    hook = Hook(check_response=lambda _: seen.extend(events), holds_updates=holds)
    agent, events = scripted(["two words"], hooks=[hook])
    await agent.run("go")
    assert len(of_type(seen, "message_update")) == early
    assert [event.delta for event in of_type(events, "message_update")] == ["two", " words"]


async def test_unchecked_text_of_a_broken_stream_is_in_no_event():
    script = [["rude", ProviderError("down", retryable=True, retry_after=0)], "kind"]
    agent, events = scripted(script, hooks=[Hook(check_response=no_rudeness)])
    assert (await agent.run("go")).output == "kind"
    assert not any("rude" in to_json(event) for event in events)
