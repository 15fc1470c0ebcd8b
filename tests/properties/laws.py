"""The laws, each as a check of one run in a `World`."""

import asyncio
from collections import Counter, defaultdict

from covo_fsm import CovoError, Deny, ProviderError, ReplyRejected, public_view, to_json
from tests.properties.grammar import judge
from tests.properties.world import HOOKS, SECRET
from tests.runtime.support import Boom, of_type, replayed, texts

STARTS = {
    "before_any_run": "agent_start",
    "before_turn": "turn_start",
    "before_model_call": "message_start",
    "before_tool": "tool_execution_start",
}
ENDS = {
    "after_any_run": "agent_end",
    "after_turn": "turn_end",
    "after_model_call": "message_end",
    "after_tool": "tool_execution_end",
}


def _steps(trip):
    """For each context and phase, the hooks that went in and those that came out."""
    steps = defaultdict(lambda: {"in": [], "out": [], "status": []})
    for context, phase, number, step, status in trip.hooks:
        steps[context, phase][step].append(number)
        steps[context, phase]["status"].append(status)
    return steps


def nesting(world, trip):
    assert not trip.events or judge(trip.events) == "complete"
    assert [event.seq for event in trip.events] == list(range(len(trip.events)))
    assert len({event.run_id for event in trip.events}) <= 1


def guards(world, trip):
    passed = Counter()
    for (_, phase), steps in _steps(trip).items():
        if not phase.startswith("after_"):
            assert steps["in"] == list(range(len(steps["in"])))
            assert steps["out"] in (steps["in"], steps["in"][:-1])
            passed[phase] += len(steps["out"]) == HOOKS
    for phase, start in STARTS.items():
        assert len(of_type(trip.events, start)) <= passed[phase], phase
    assert len(trip.requests) <= len(of_type(trip.events, "message_start"))


def pairs(world, trip):
    steps = _steps(trip)
    for context, phase in list(steps):
        if phase != "check_response":
            name = phase.partition("_")[2]
            before, after = steps[context, f"before_{name}"], steps[context, f"after_{name}"]
            assert after["in"] == before["out"][::-1], phase
            assert None not in after["status"], phase
    for phase, end in ENDS.items():
        seen = Counter(s["status"][0] for (_, p), s in steps.items() if p == phase and s["in"])
        assert Counter(event.status for event in of_type(trip.events, end)) <= seen, phase


def stopping(world, trip):
    """A stop interrupts no persist hook or after-hook, and nothing starts after it."""
    for phase in {p for _, p, *_ in trip.hooks if p.startswith("after_") or "persist" in p}:
        steps = Counter(step for _, p, _, step, _ in trip.hooks if p == phase)
        assert steps["in"] - steps["out"] == sum(point == phase for point, _ in trip.raised)
    if trip.stopped_at is not None:
        later = trip.events[trip.stopped_at :]
        for start in (event for event in later if event.type.endswith("_start")):
            # An approved call's start is written down first, and a write is followed by its event.
            assert (start.type, start.name) == ("tool_execution_start", "asks")
            assert start.arguments["key"] not in world.ran


def subscribers(world, trip):
    assert trip.heard[0] == trip.heard[1] == trip.heard[2]
    assert trip.read == trip.events[: len(trip.read)]


def outcome(world, trip):
    """The caller gets the result, or the first thing that stopped the run."""
    fatal = [e for point, e in trip.raised if isinstance(e, Boom) and point != "tool"]
    if trip.result is not None:
        assert not fatal
        assert trip.result.status == trip.events[-1].status
        assert trip.result.status == ("paused" if trip.result.pending else "completed")
        assert trip.result.usage.input_tokens == len(trip.requests)
    if trip.error is not None and not trip.cancelled:
        assert trip.error in fatal or isinstance(trip.error, Deny | ProviderError)
        if isinstance(trip.error, CovoError):
            assert list(trip.error.result.messages) == trip.ended_with
    if trip.error in fatal:
        assert trip.error is fatal[0]
    if isinstance(trip.error, Deny) and not isinstance(trip.error, ReplyRejected):
        assert trip.error.result.status == "denied"


def history(world, trip):
    for request, events in trip.requests:
        due, ids = [], []
        for message in request.messages:
            if message.role == "tool":
                assert message.call_id == due.pop(0)
            else:
                assert not due
                due = [call.id for call in getattr(message, "tool_calls", ())]
                ids += due
        assert not due and len(set(ids)) == len(ids)
        stored = replayed(trip.began_with, events)
        was_told = any(getattr(event, "name", "") == "covo_fsm.left_out" for event in events)
        assert was_told or all(message in request.messages for message in stored)
        assert trip.entry != "prompt" or f"prompt {len(world.trips)}" in texts(stored)
    if not {"store", "before_message_persist"} & {point for point, _ in trip.raised}:
        for end in of_type(trip.events, "tool_execution_end"):
            assert end.result in trip.ended_with


def replay(world, trip):
    assert replayed(trip.began_with, trip.events) == trip.ended_with
    assert trip.result is None or list(trip.result.messages) == trip.ended_with


def no_false_success(world, trip):
    ends = of_type(trip.events, "message_end")
    completed = [end.message for end in ends if end.status == "completed"]
    assert all(message.text.startswith("good") for message in completed)
    new = trip.ended_with[len(trip.began_with) :]
    assert all(message in completed for message in new if message.role == "assistant")
    assert not world.forbidden & set(world.ran)
    if trip.result is not None and trip.result.status == "completed":
        assert trip.result.output.startswith("good")
    for context, phase, _, _, status in trip.hooks:
        if phase == "after_model_call" and status == "rejected":
            assert not context.response.text


def at_most_once(world, trip):
    assert set(world.ran.values()) <= {1}
    assert not world.unapproved
    calls = {c.id: c for m in trip.ended_with for c in getattr(m, "tool_calls", ())}
    for message in trip.ended_with:
        if message.role == "tool" and "not run" in message.text:
            assert calls[message.call_id].arguments.get("key") not in world.ran


def nothing_left_behind(world, trip):
    assert not trip.tasks_left and not world.open_streams
    assert isinstance(trip.error, asyncio.CancelledError) == trip.cancelled


def no_leaks(world, trip):
    assert not any(SECRET in repr(request) for request, _ in trip.requests)
    assert not any(SECRET in to_json(message) for message in trip.ended_with)
    assert not any(SECRET in str(public_view(e)) for e in trip.events if hasattr(e, "error"))


LAWS = (
    nesting,
    guards,
    pairs,
    stopping,
    subscribers,
    outcome,
    history,
    replay,
    no_false_success,
    at_most_once,
    nothing_left_behind,
    no_leaks,
)
