"""The laws about the course of one run. They trust none of the engine's own checks."""

import asyncio
from collections import Counter, defaultdict

from covo_fsm.errors import CovoError, Deny, MaxTurnsExceeded, ProviderError, ReplyRejected
from covo_fsm.machine import events as e
from covo_fsm.machine.follow import TraceViolation, check_trace
from covo_fsm.sessions.history import open_calls
from covo_fsm.testing.crashing import Crashed
from covo_fsm.testing.laws import Law, Violation
from covo_fsm.testing.model import USAGE
from covo_fsm.testing.seen import HookCall, Seen

# Each guard, with the event that it lets through, and the event that its after-hook follows.
SCOPES = {
    "any_run": ("agent_start", "agent_end"),
    "turn": ("turn_start", "turn_end"),
    "model_call": ("message_start", "message_end"),
    "tool": ("tool_execution_start", "tool_execution_end"),
}


def nesting(seen: Seen) -> None:
    """The events are those of one whole run, or there are none."""
    try:
        check_trace(seen.events)
    except TraceViolation as violation:
        raise Law.NESTING.broken(str(violation)) from None
    if len({event.run_id for event in seen.events}) > 1:
        raise Law.NESTING.broken("the events of one run have different run ids")


def _hooked(seen: Seen, type: str) -> list[e.AgentEvent]:
    """The events of a type, but for those of a hook's own turn, which has no turn hooks."""
    return [
        event
        for event in seen.events
        if event.type == type
        and not (isinstance(event, e.TurnStart | e.TurnEnd) and event.turn.purpose)
    ]


def guards(seen: Seen) -> None:
    """Guards run in order up to the first refusal, and nothing starts that has not passed them."""
    chains: defaultdict[tuple[int, str], list[HookCall]] = defaultdict(list)
    for call in seen.hook_calls:
        if not call.phase.startswith("after_"):
            chains[id(call.context), call.phase].append(call)
    for (_, phase), calls in chains.items():
        if [call.probe for call in calls] not in (["outer"], ["outer", "inner"]):
            raise Law.GUARDS.broken(f"the guards of {phase} ran out of order, or twice")
        if len(calls) > 1 and not calls[0].has_returned:
            raise Law.GUARDS.broken(f"a guard of {phase} ran after another had refused")
    passed = {getattr(call.context, "call_id", "") for call in seen.passed("inner", "before_tool")}
    for event in seen.of_type(e.ToolExecutionStart):
        if event.call_id not in passed:
            raise Law.GUARDS.broken(f"{event.name} started although a guard refused it")
    for name, (start, _) in SCOPES.items():
        if len(_hooked(seen, start)) > len(seen.passed("inner", f"before_{name}")):
            raise Law.GUARDS.broken(f"{start} came although before_{name} had not passed")
    if len(seen.sent) > len(seen.of_type(e.MessageStart)):
        raise Law.GUARDS.broken("the model was asked with no message_start")


def pairs(seen: Seen) -> None:
    """For each context, the after-halves mirror the before-halves that returned."""
    owed: defaultdict[int, list[tuple[str, str]]] = defaultdict(list)
    for call in seen.hook_calls:
        half, _, name = call.phase.partition("_")
        stack = owed[id(call.context)]
        if half == "before" and call.has_returned:
            stack.append((call.probe, name))
        elif half == "after" and (not stack or stack.pop() != (call.probe, name)):
            how = f"{call.phase} ran out of order, twice, or without its before-half"
            raise Law.PAIRS.broken(how)
        elif half == "after" and call.status is None:
            raise Law.PAIRS.broken(f"{call.phase} was not told the outcome")
    for stack in filter(None, owed.values()):
        raise Law.PAIRS.broken(f"after_{stack[-1][1]} never ran")
    told = Counter((call.phase, call.status) for call in seen.hook_calls if call.probe == "inner")
    for name, (_, end) in SCOPES.items():
        ended = Counter((f"after_{name}", getattr(x, "status", None)) for x in _hooked(seen, end))
        if ended - told:
            raise Law.PAIRS.broken(f"after_{name} was told another outcome than {end} has")


def stopping(seen: Seen) -> None:
    """A stop interrupts no after-hook or persist hook, and nothing starts after it."""
    for call in seen.hook_calls:
        is_patient = call.phase.startswith("after_") or call.phase == "before_message_persist"
        if is_patient and not (call.has_returned or call.has_raised):
            raise Law.PAIRS.broken(f"{call.phase} was interrupted")
    for event in () if seen.stopped_at is None else seen.events[seen.stopped_at :]:
        if event.type.endswith("_start"):
            raise Law.GUARDS.broken(f"{event.type} came after the run was stopped")


def subscribers(seen: Seen) -> None:
    """All subscribers, and the consumer of a stream, see one sequence."""
    if any(copy != seen.events for copy in seen.copies):
        raise Law.SUBSCRIBERS.broken("two subscribers saw different sequences")
    if seen.read != seen.events[: len(seen.read)]:
        raise Law.SUBSCRIBERS.broken("the stream's consumer saw another sequence")


def nothing_left_behind(seen: Seen) -> None:
    """No reply stays open, and a caller gets `CancelledError` if and only if it was cancelled."""
    if seen.open_replies:
        raise Law.NOTHING_LEFT_BEHIND.broken("the model's reply was left open")
    if isinstance(seen.error, asyncio.CancelledError) != seen.was_cancelled:
        what = "was lost" if seen.was_cancelled else "came unasked"
        raise Law.NOTHING_LEFT_BEHIND.broken(f"CancelledError {what}")


def outcome(seen: Seen) -> None:
    """The caller gets the result, or the first thing that stopped the run."""
    result, error, causes = seen.result, seen.error, seen.causes
    if causes and error is None and not seen.has_left:
        raise Law.SUBSCRIBERS.broken(f"the caller never got the exception {causes[0]}")
    if error in causes[1:]:
        raise Violation(f"the caller got a later exception, and not the first: {causes[0]}")
    if result is not None:
        # A job is pending too, but its call has a result that says so.
        is_paused = bool(result.pending and open_calls(seen.stored)) and not seen.is_errand
        status = seen.of_type(e.AgentEnd)[-1].status
        if not result.status == status == ("paused" if is_paused else "completed"):
            how = f"a run that ended {status} looked {result.status} to its caller"
            raise Law.NO_FALSE_SUCCESS.broken(how)
    if seen.is_alone:
        _outcome_is_accounted_for(seen)


def _outcome_is_accounted_for(seen: Seen) -> None:
    result, error = seen.result, seen.error
    if result and result.usage.input_tokens != USAGE.input_tokens * seen.metered:
        raise Violation("a run's usage is not that of its requests")
    usual = (Deny, ProviderError, Crashed, MaxTurnsExceeded)
    is_expected = error in seen.causes or isinstance(error, usual)
    if isinstance(error, Exception) and not is_expected:
        raise Violation(f"nothing accounts for the run's end by {error!r}")
    is_denial = isinstance(error, Deny) and not isinstance(error, ReplyRejected)
    if isinstance(error, CovoError) and is_denial and error.result.status != "denied":
        raise Law.GUARDS.broken(f"a run that was denied ended {error.result.status}")


RUN_LAWS = (nesting, subscribers, guards, pairs, nothing_left_behind, outcome, stopping)
