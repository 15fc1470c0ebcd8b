"""What the model is told about a call."""

from typing import Any

from covo_fsm._support.json import dumps, outline
from covo_fsm.errors import ToolError
from covo_fsm.messages import File, Image, ToolCall, ToolResult
from covo_fsm.sessions.session import OpenCall

MAX_RESULT_CHARACTERS = 32 * 2**20

NOT_RUN = "The call was not run: "
CANCELLED = NOT_RUN + "the run was stopped first."
SUPERSEDED = NOT_RUN + "it had not been approved when new input arrived."
PARTLY_RUN = "The call ran in part, paused for approval, and did not go on: "
UNKNOWN = "The call was interrupted: outcome unknown. It may have taken effect."
FAILED = "The tool failed with an internal error."
WITHHELD = "The result of this call was withheld."
REJECTED = "A person rejected this call."
EDITED = "A person changed the arguments to "


def not_run(record: OpenCall, why: str) -> str:
    """Why a call did not run, or for one that had paused itself, why it did not go on."""
    return why if record.inner is None else PARTLY_RUN + why.removeprefix(NOT_RUN)


def abandoned(call: ToolCall, record: OpenCall) -> ToolResult:
    """The result of a call that is still open when new input arrives."""
    certain = record.pending is not None and not record.interrupted
    text = not_run(record, SUPERSEDED) if certain else UNKNOWN
    return ToolResult(call.id, call.name, text, is_error=True)


def render(value: Any) -> tuple[str, tuple[Image | File, ...]]:
    """A tool's value as the model gets it: text, and any images or files."""
    text, attachments = _rendered(value)
    if len(text) > MAX_RESULT_CHARACTERS:  # stored, it would fail every later request
        raise ToolError(
            f"The call ran, but its result is over the limit of {MAX_RESULT_CHARACTERS} characters."
        )
    return text, attachments


def _rendered(value: Any) -> tuple[str, tuple[Image | File, ...]]:
    if isinstance(value, str):
        return value, ()
    parts = value if isinstance(value, list | tuple) else (value,)
    if attachments := tuple(part for part in parts if isinstance(part, Image | File)):
        texts = (_rendered(part)[0] for part in parts if not isinstance(part, Image | File))
        return "\n".join(texts), attachments
    try:
        return dumps(value).decode(), ()
    except (TypeError, ValueError, OverflowError, RecursionError):  # the call has had its effect
        return outline(value), ()
