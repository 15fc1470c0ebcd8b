"""What the engine itself tells the model: of a call that has no result, and of a signal."""

from contextlib import suppress
from typing import Any

from covo_fsm._support.json import dumps, loads
from covo_fsm.messages import Message, ToolCall, ToolResult, UserMessage
from covo_fsm.sessions.records import OpenCall

NOT_RUN = "The call was not run: "
CANCELLED = NOT_RUN + "the run was stopped first."
SUPERSEDED = NOT_RUN + "it had not been approved when new input arrived."
OVERTAKEN = NOT_RUN + "it had not started when new input arrived."
PARTLY_RUN = "The call ran in part, paused for approval, and did not go on: "
UNKNOWN = "The call was interrupted: outcome unknown. It may have taken effect."
FAILED = "The tool failed with an internal error."
UNREADABLE = "The call ran, but its result cannot be shown. Do not repeat it."
WITHHELD = "The result of this call was withheld."
REJECTED = "A person rejected this call."
EDITED = "A person changed the arguments to "
HELD = "It waits for an earlier call of the same reply, which needs a decision."
SIGNAL = "[The application has sent the signal "


def of_signal(name: str) -> UserMessage:
    """The news of a signal."""
    return UserMessage(f"{SIGNAL}{name}.]")


def is_of_signal(message: Message) -> bool:
    """Whether a message is such news, and so no one's prompt."""
    return message.role == "user" and message.text.startswith(SIGNAL)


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
