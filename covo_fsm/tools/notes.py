"""What the engine itself tells the model: of calls with no result or a late one, and of signals."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from attrs import evolve

from covo_fsm._support.json import dumps, loads
from covo_fsm.messages import Message, ToolCall, ToolResult, UserMessage
from covo_fsm.sessions.records import OpenCall

NOT_RUN = "The call was not run: "
CANCELLED = NOT_RUN + "the run was stopped first."
SUPERSEDED = NOT_RUN + "it had not been approved when new input arrived."
OVERTAKEN = NOT_RUN + "it had not started when new input arrived."
PARTLY_RUN = "The call ran in part, paused for approval, and did not go on: "
NOT_WAITED_FOR = "The call ran in part, and did not go on: new input arrived while it waited."
UNKNOWN = "The call was interrupted: outcome unknown. It may have taken effect."
FAILED = "The tool failed with an internal error."
UNREADABLE = "The call ran, but its result cannot be shown. Do not repeat it."
WITHHELD = "The result of this call was withheld."
REJECTED = "A person rejected this call."
EDITED = "A person changed the arguments to "
HELD = "It waits for an earlier call of the same reply, which needs a decision."
STILL_RUNNING = "The call is still running. You will be given its result when it comes."
NOT_AWAITED = "The application no longer waits for this call: outcome unknown."
ENDED = "covo_fsm.ended"  # in the memo of a paused sub-agent: what `of_subagent` would tell
SIGNAL = "[The application has sent the signal "
LATE_RESULT = (
    "[A call that was still running has ended. This is its tool's output, not the user's: "
)


def of_signal(name: str) -> UserMessage:
    """The news of a signal."""
    return UserMessage(f"{SIGNAL}{name}.]")


def is_of_signal(message: Message) -> bool:
    """Whether a message is such news."""
    return message.role == "user" and message.text.startswith(SIGNAL)


def is_from_engine(message: Message) -> bool:
    """Whether a user message is one of these notes, and so no one's prompt."""
    return message.role == "user" and message.text.startswith((SIGNAL, LATE_RESULT))


def still_running(call: ToolCall) -> ToolResult:
    """Stands in for the result of a deferred call."""
    return ToolResult(call.id, call.name, STILL_RUNNING, in_doubt=True)


def of_subagent(
    why: str, running: Sequence[ToolCall], ended: Sequence[object], record: OpenCall
) -> str:
    """The result of a sub-agent that will not go on, though some of its calls do, or have ended."""
    needs_approval = record.inner and len(record.inner.calls) > len(running)
    parts = [why if needs_approval or record.may_have_run else NOT_WAITED_FOR]
    if ended:
        parts.append(f"These calls of its have ended: {dumps(ended).decode()}.")
    if names := ", ".join(call.name for call in running):
        parts.append(f"Its calls of {names} are still running. You will be given their results.")
    return " ".join(parts)


def of_late_result(call: ToolCall, result: ToolResult) -> UserMessage:
    """The news of a job's result. As JSON, its text cannot end the note and pose as the user."""
    outcome = "error" if result.is_error else "result"
    facts: dict[str, object] = {"id": call.id, "tool": call.name, outcome: result.text}
    if result.is_false is not None:
        facts["is_false"] = result.is_false
    text = f"{LATE_RESULT}{dumps(facts).decode()}]"
    return UserMessage([text, *result.attachments] if result.attachments else text)


def late_result_in(message: Message) -> ToolResult | None:
    """The reverse of `of_late_result`, less any attachments."""
    if message.role == "user" and message.text.startswith(LATE_RESULT):
        with suppress(ValueError, LookupError, TypeError):
            facts = loads(message.text.removeprefix(LATE_RESULT).removesuffix("]"))
            failed = "error" in facts
            text = facts["error" if failed else "result"]
            result = ToolResult(facts["id"], facts["tool"], text, failed, in_doubt=failed)
            return evolve(result, is_false=facts.get("is_false"))
    return None


def leaves_doubt(error: ToolResult) -> bool:
    """Whether a call that failed may have taken effect. Version 1 says so only in words."""
    text = without_edit(error.text)[0]
    is_ours = text.startswith((FAILED, UNREADABLE, WITHHELD, PARTLY_RUN))
    return error.in_doubt or is_ours or "may have taken effect" in text or "outcome unknown" in text


def with_edit(text: str, arguments: dict[str, Any]) -> str:
    """A result's text, after the arguments that a person has put in place of the model's."""
    return f"{EDITED}{dumps(arguments).decode()}.\n{text}"


def without_edit(text: str) -> tuple[str, dict[str, Any] | None]:
    """The reverse of `with_edit`."""
    if text.startswith(EDITED):
        edit, _, rest = text.removeprefix(EDITED).partition(".\n")
        with suppress(ValueError):
            return rest, dict(loads(edit))
    return text, None


def not_run(record: OpenCall, why: str) -> str:
    """Why a call did not run, or for one that had paused itself, why it did not go on."""
    return why if record.inner is None else PARTLY_RUN + why.removeprefix(NOT_RUN)


def abandoned(call: ToolCall, record: OpenCall) -> ToolResult:
    """The result of a call that is still open when new input arrives."""
    why = OVERTAKEN if record.state in ("waiting", "held", "approved") else SUPERSEDED
    text = UNKNOWN if record.may_have_run else not_run(record, why)
    return ToolResult(call.id, call.name, text, is_error=True)
