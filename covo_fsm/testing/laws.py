"""The laws, as checks on what was seen of one run. They trust none of the engine's own checks."""

import os
import sysconfig
import traceback
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import CodeType

from attrs import define, field

from covo_fsm.errors import describe
from covo_fsm.machine import events as e
from covo_fsm.machine.follow import TraceViolation, check_trace
from covo_fsm.messages import AssistantMessage, Message, ToolResult
from covo_fsm.model import ModelRequest

SECRET = "kit-secret"  # in the text of an exception that the model must not see
BROKEN = "kit-broken"  # in the text of a reply that must not be stored

LAWS = {
    1: "nesting",
    2: "guards",
    3: "pairs",
    4: "subscribers",
    5: "history",
    6: "replay",
    7: "no false success",
    8: "at most once",
    9: "nothing left behind",
    10: "no leaks",
}
PACKAGE = f"{Path(__file__).parent.parent}{os.sep}"
LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib")))


class Violation(AssertionError):
    """Something that a check found."""


def broken(law: int, how: str) -> Violation:
    """The error for a broken law."""
    return Violation(f"law {law} ({LAWS[law]}) is broken: {how}")


def is_theirs(code: CodeType) -> bool:
    """Whether this is the user's code: not ours, generated, or a library's."""
    return not code.co_filename.startswith((PACKAGE, *LIBRARIES, "<attrs", "<cattrs", "<frozen"))


def unexpected(error: BaseException) -> Violation:
    """The error for an exception that nothing in the scenario accounts for."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    theirs = list(filter(is_theirs, codes))
    # A cancellation is the fault of the code that let it out, not of the code that it struck.
    place = -1 if isinstance(error, Exception) else 0
    where = f" in {theirs[place].co_qualname}" if theirs else ""
    violation = Violation(f"there was an unexpected exception{where}: {describe(error)}")
    violation.__cause__ = error
    return violation


def marker(session_id: str) -> str:
    """A word that is in all the input of one session, and in none of another's."""
    return f"private-{zlib.crc32(session_id.encode()):08x}"


@define
class Seen:
    """All that was observed of one run."""

    before: Sequence[Message]
    events: list[e.AgentEvent] = field(factory=list)
    second_copy: list[e.AgentEvent] = field(factory=list)  # from a subscriber after the faulty one
    snapshots: list[e.AgentEvent] = field(factory=list)
    requests: list[ModelRequest] = field(factory=list)
    hook_calls: list[tuple[str, str, object]] = field(factory=list)  # probe, phase, context
    refused: list[object] = field(factory=list)  # the ids of calls that a probe refused


def check_events(seen: Seen) -> None:
    """Laws 1 and 4."""
    try:
        check_trace(seen.events)
    except TraceViolation as violation:
        raise broken(1, str(violation)) from None
    if seen.events != seen.second_copy:
        raise broken(4, "two subscribers saw different sequences")
    for event in seen.events:
        if isinstance(event, e.ToolExecutionStart) and event.call_id in seen.refused:
            raise broken(2, f"{event.name} started although a guard refused it")


def check_pairs(seen: Seen) -> None:
    """Law 3: for each context, the after-halves mirror the before-halves that returned."""
    owed: dict[int, list[tuple[str, str]]] = {}
    for probe, phase, context in seen.hook_calls:
        half, _, name = phase.partition("_")
        stack = owed.setdefault(id(context), [])
        if half == "before":
            stack.append((probe, name))
        elif half == "after" and (not stack or stack.pop() != (probe, name)):
            raise broken(3, f"{phase} ran out of order, twice, or without its before-half")
    for stack in filter(None, owed.values()):
        raise broken(3, f"after_{stack[-1][1]} never ran")


def check_request(request: ModelRequest) -> None:
    """Laws 5 and 10."""
    due: list[str] = []
    ids: Counter[str] = Counter()
    for message in request.messages:
        if isinstance(message, ToolResult):
            if not due or due.pop(0) != message.call_id:
                raise broken(5, f"the result for {message.call_id!r} is out of place in a request")
        elif due:
            break
        elif isinstance(message, AssistantMessage):
            due = [call.id for call in message.tool_calls]
            ids.update(due)
    if due:
        raise broken(5, f"call {due[0]!r} has no result in a request")
    if ids and ids.most_common(1)[0][1] > 1:
        raise broken(5, "two calls in a request share an id")
    if SECRET in repr(request):
        raise broken(10, "the text of a tool's unexpected exception reached the model")


def check_history(seen: Seen, stored: Sequence[Message]) -> None:
    """Laws 6 and 7."""
    folded = list(seen.before)
    for event in seen.events:
        if isinstance(event, e.HistoryAppend):
            folded.append(event.message)
        elif isinstance(event, e.HistoryReplace):
            folded = list(event.messages)
        elif isinstance(event, e.MessageEnd) and event.status == "completed":
            text = event.aside or event.message.text
            if BROKEN in text:
                raise broken(7, "a reply that was cut or broken ended as completed")
            if not text and not event.message.tool_calls:
                raise broken(7, "an empty reply ended as completed")
    if folded != list(stored):
        raise broken(
            6,
            "the history events do not add up to the stored history; "
            "was a message changed in place, or a write lost?",
        )
    if any(BROKEN in message.text for message in stored):
        raise broken(7, "a reply that was cut or broken was stored")


def check_apart(seen: Seen, other_sessions: Mapping[str, str]) -> None:
    """No session may see another's. They are given as ids by name."""
    for place, things in [
        ("a request", seen.requests),
        ("a snapshot", seen.snapshots),
        ("an event", seen.events),
    ]:
        text = repr(things).lower() if other_sessions else ""
        for other, id in other_sessions.items():
            if marker(id) in text:
                raise Violation(
                    f"sessions are not kept apart: input of session {other!r} is in {place} of "
                    "another; keep it in context.state"
                )
