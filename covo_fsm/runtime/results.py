"""What the model is told about a call."""

from covo_fsm.messages import ToolCall, ToolResult
from covo_fsm.sessions.session import OpenCall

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
