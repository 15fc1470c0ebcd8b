"""The laws about what a run sends, runs and stores. They trust none of the engine's own checks.

A user's middleware, hook or transform may change a message on purpose. So each stretch of the
engine's is judged by itself: from the kit's last probe on one side to its first on the other.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from covo_fsm._support.json import dumps, well_formed
from covo_fsm.errors import CovoError
from covo_fsm.machine import events as e
from covo_fsm.machine.event_json import public_view
from covo_fsm.messages import AssistantMessage, Image, Message, ToolResult, UserMessage
from covo_fsm.result import Approve
from covo_fsm.sessions.history import open_calls
from covo_fsm.testing.insides import walk
from covo_fsm.testing.laws import Law, Violation
from covo_fsm.testing.seen import BROKEN, SECRET, Seen, SessionLog

PERSIST = "before_message_persist"
LEFT_OUT = "left out"  # every note that stands in for something missing says this


def offered(seen: Seen) -> list[Message]:
    """The messages that the engine meant to store, before any hook of the user's."""
    return [c.subject for c in seen.hook_calls if (c.probe, c.phase) == ("outer", PERSIST)]


def _appended(events: Iterable[e.AgentEvent]) -> list[Message]:
    return [event.message for event in events if isinstance(event, e.HistoryAppend)]


def history(seen: Seen) -> None:
    """Each request has a result for each call. The prompt is stored first, and each result."""
    for sent in seen.sent:
        _require_results(sent.request.messages)
    for first in seen.sent[:1]:
        stored = _appended(seen.events[: first.events_before])
        for guard in seen.passed("inner", "before_agent_run"):
            prompt = UserMessage(guard.subject)
            writes = [c.context for c in seen.passed("outer", PERSIST) if c.subject == prompt]
            passed = [c.subject for c in seen.passed("inner", PERSIST) if c.context in writes]
            if not any(message in stored for message in passed):
                raise Law.HISTORY.broken("the model was asked before the prompt was stored")
    answered = {getattr(message, "call_id", "") for message in offered(seen)}
    for end in () if seen.has_lost_writes else seen.of_type(e.ToolExecutionEnd):
        if end.result and end.call_id not in answered:
            raise Law.HISTORY.broken(f"the result of {end.name} was not stored")


def _require_results(messages: Sequence[Message]) -> None:
    due: list[str] = []
    ids: Counter[str] = Counter()
    for message in messages:
        if isinstance(message, ToolResult):
            if not due or due.pop(0) != message.call_id:
                how = f"the result for {message.call_id!r} is out of place in a request"
                raise Law.HISTORY.broken(how)
        elif due:
            break
        elif isinstance(message, AssistantMessage):
            due = [call.id for call in message.tool_calls]
            ids.update(due)
    if due:
        raise Law.HISTORY.broken(f"call {due[0]!r} has no result in a request")
    if ids and ids.most_common(1)[0][1] > 1:
        raise Law.HISTORY.broken("two calls in a request share an id")


def nothing_is_lost(seen: Seen) -> None:
    """The store's half of no ruin: a history only grows, unless someone asks to replace it."""
    may_replace = seen.is_errand or not seen.is_alone
    is_replaced = may_replace and seen.of_type(e.HistoryReplace)
    if not is_replaced and list(seen.stored[: len(seen.before)]) != list(seen.before):
        raise Law.NO_RUIN.broken("the store has lost or changed a message that it had")


def replay(seen: Seen) -> None:
    """The history events, the store and the caller's result agree."""
    if seen.history() != list(seen.stored):
        raise Law.REPLAY.broken(
            "the history events do not add up to the stored history; "
            "was a message changed in place, or a write lost?"
        )
    result = seen.error.result if isinstance(seen.error, CovoError) else seen.result
    if result is not None and list(result.messages) != list(seen.stored):
        raise Law.REPLAY.broken("the caller's result does not have the stored history")


def no_false_success(seen: Seen) -> None:
    """A reply that is broken, empty or rejected is not completed, stored or shown to hooks."""
    broken = Law.NO_FALSE_SUCCESS.broken
    completed = [end for end in seen.of_type(e.MessageEnd) if end.status == "completed"]
    for end in completed:
        text = end.aside or end.message.text
        if BROKEN in text:
            raise broken("a reply that was cut or broken ended as completed")
        if not text and not end.message.tool_calls:
            raise broken("an empty reply ended as completed")
    if any(BROKEN in message.text for message in seen.stored):
        raise broken("a reply that was cut or broken was stored")
    for message in offered(seen):
        if message.role == "assistant" and all(message != end.message for end in completed):
            raise broken("a reply that had not completed was stored")
    for call in seen.hook_calls:
        if call.phase == "after_model_call" and call.status == "rejected" and call.subject.text:
            raise broken("a rejected reply was shown to an after-hook")


def at_most_once(seen: Seen) -> None:
    """The model, which might repeat a call, is never told that one did not run when it did."""
    calls = {c.id: c for m in seen.stored if isinstance(m, AssistantMessage) for c in m.tool_calls}
    for message in offered(seen):
        if isinstance(message, ToolResult) and message.is_error and "not run" in message.text:
            call = calls.get(message.call_id)
            note = str(call.arguments.get("note")) if call else ""
            if note in seen.session.notes and seen.session.ran[note]:
                raise Law.AT_MOST_ONCE.broken(f"{message.name} ran, and its result says it did not")


def no_leaks(seen: Seen) -> None:
    """An unexpected exception's text is not sent, stored or shown to a browser."""
    if SECRET in seen.sent_text or SECRET in repr(seen.stored):
        how = "the text of an unexpected exception reached the model, or its history"
        raise Law.NO_LEAKS.broken(how)
    if any(getattr(x, "error", None) and SECRET in str(public_view(x)) for x in seen.events):
        raise Law.NO_LEAKS.broken("the text of an unexpected exception is in a public view")


def consent(seen: Seen) -> None:
    """A call that was ever pending runs only on an `Approve`, with the arguments shown."""
    earlier, decisions = seen.session.approved, seen.decisions or {}
    approved = dict(earlier)
    for call in seen.pending_before:
        if decision := decisions.get(call.id):
            is_approval = isinstance(decision, Approve)
            edited = getattr(decision, "arguments", None)
            approved[call.id] = [edited or call.arguments] if is_approval else []
    asked = [x.call_id for x in seen.of_type(e.ToolSkipped) if x.reason == "pending"]
    asked += [call.id for call in seen.pending if call.kind == "approval"]
    approved = {id: [] for id in asked} | approved
    for id, name, arguments in seen.arrivals:
        needs_approval = id in approved or seen.tools[name].options.needs_approval is True
        if needs_approval and not approved.get(id):
            raise Law.CONSENT.broken(f"{name} ran with no Approve")
        if needs_approval and arguments not in approved[id]:
            raise Law.CONSENT.broken(f"{name} ran with {arguments}, not {approved[id][-1]}")
    _require_held_calls_wait(seen)
    if not seen.of_type(e.TurnStart):  # the decisions may not be on record, so either may stand
        approved = {id: earlier.get(id, []) + each for id, each in approved.items()}
    seen.session.approved = approved


def _require_held_calls_wait(seen: Seen) -> None:
    undecided = ""
    for event in seen.events:
        if (isinstance(event, e.ToolSkipped) and event.reason == "pending") or (
            isinstance(event, e.ToolExecutionEnd) and event.status == "paused"
        ):
            undecided = event.name
        elif undecided and isinstance(event, e.ToolExecutionStart):
            overlaps = seen.tools[event.name].parallel
            if not overlaps or seen.agent.config.max_parallel_tools == 1:
                raise Law.CONSENT.broken(f"{event.name} overtook {undecided}, which is pending")


def approval_counts(seen: Seen) -> None:
    """Once all that is pending has been approved, the very same is not asked again."""
    asked = {x.call_id: x.name for x in seen.of_type(e.ToolSkipped) if x.reason == "pending"}
    is_plain = seen.action == "approve" and not seen.struck and not seen.of_type(e.MessageStart)
    if is_plain and asked and asked.keys() == {call.id for call in seen.pending_before}:
        how = f"{min(asked.values())} was approved, and a guard asks again; see context.approved"
        raise Law.NO_RUIN.broken(how)


def faithful_results(seen: Seen) -> None:
    """From the tool to the first persist hook, from the last to the store, and on to the model."""
    broken, to_store = Law.FAITHFUL_RESULTS.broken, offered(seen)
    for end in seen.of_type(e.ToolExecutionEnd):
        if end.result is None:
            continue
        if end.status == "completed" and not _tells(end.result, seen.returned.get(end.call_id)):
            raise broken(f"the result of {end.name} is not what it returned, and does not say so")
        if end.result not in to_store:
            raise broken(f"the result of {end.name} was changed on its way to the store")
    appended = _appended(seen.events)
    for call in () if seen.has_lost_writes else seen.passed("inner", PERSIST):
        result = call.subject
        if isinstance(result, ToolResult) and result not in appended and not _is_late(seen, result):
            raise broken(f"the result of {result.name} was changed or lost as it was stored")
    requests = [c.subject for c in seen.passed("outer", "before_model_call")]
    if not seen.is_transformed:
        for sent in seen.sent:
            if seen.is_alone or any(sent.request is request for request in requests):
                _require_whole_or_noted(seen, sent.request.messages, sent.events_before)


def _is_late(seen: Seen, result: ToolResult) -> bool:
    """Whether it is a job's, and so is stored as a note."""
    is_open = any(call.id == result.call_id for call in open_calls(seen.before))
    return result.call_id in (seen.decisions or ()) and not is_open


def _tells(result: ToolResult, value: Any) -> bool:
    """Whether a result has a value's texts and images. Other values have no one right form."""
    parts = value if type(value) is list else [value]
    return LEFT_OUT in result.text or all(
        part in result.attachments
        if isinstance(part, Image)
        else type(part) is not str
        or well_formed(part) in result.text
        or dumps(part).decode() in result.text
        for part in parts
    )


def _require_whole_or_noted(seen: Seen, sent: Sequence[Message], events_before: int) -> None:
    results = {message.call_id: message for message in sent if isinstance(message, ToolResult)}
    others = [message for message in sent if not isinstance(message, ToolResult)]
    missing = [
        message
        for message in seen.history(events_before)
        if message != results.get(getattr(message, "call_id", "")) and message not in others
    ]
    for message in missing:
        stand_in = results.get(getattr(message, "call_id", ""))
        if not any(LEFT_OUT in each.text for each in ([stand_in] if stand_in else sent)):
            what = f"the result of {message.name}" if message.role == "tool" else "a message"
            raise Law.FAITHFUL_RESULTS.broken(f"{what} is not sent whole, and no note says so")
    names = (getattr(event, "name", "") for event in seen.events[:events_before])
    if missing and "covo_fsm.left_out" not in names:
        raise Law.FAITHFUL_RESULTS.broken("a request leaves something out, and no event says so")


def steering_once(seen: Seen) -> None:
    """No steering is stored twice."""
    texts = Counter(message.text for message in seen.stored)
    if any(texts[text] > 1 for text in seen.session.steered):
        raise Violation("steering was delivered twice")


def check_steering_arrived(session: SessionLog) -> None:
    """Once a later prompt is answered, all steering has been delivered, unless a write failed."""
    texts = {message.text for message in session.offered}
    if not session.may_lack_steering and not texts.issuperset(session.steered):
        raise Violation("steering was accepted, and never delivered")


def check_apart(seen: Seen, others: Mapping[str, SessionLog]) -> None:
    """No session may see another's. They are given by name."""
    for place, things in [
        ("a request", seen.sent_text),
        ("a snapshot", seen.snapshots),
        ("an event", seen.events),
        ("the state", seen.state),
    ]:
        text = str(things).lower() if others else ""
        for name, other in others.items():
            if other.marker in text:
                raise Violation(
                    f"sessions are not kept apart: input of session {name!r} is in {place} of "
                    "another; keep it in context.state"
                )
    state = seen.hook_calls[0].context.state if seen.hook_calls else {}
    for key, thing in walk(state.items()):
        if isinstance(thing, list | dict):
            _, now = seen.session.containers[id(thing)] = thing, repr(thing)
            if any(each.containers.get(id(thing), (0, now))[1] != now for each in others.values()):
                raise Violation(
                    f"sessions are not kept apart: two have one {type(thing).__name__} in their "
                    f"state, at {key}, and change it; give each a copy"
                )


SESSION_LAWS = (
    history,
    no_false_success,
    nothing_is_lost,
    replay,
    at_most_once,
    no_leaks,
    consent,
    approval_counts,
    faithful_results,
    steering_once,
)
