"""A trace of version 1 has no record of the calls that were open, nor of the decisions on them."""

from collections.abc import Iterator, Sequence
from typing import Any

from covo_fsm import Approve, Message, Reject, ToolResult, call_notes
from covo_fsm.sessions import OpenCall, open_calls


def calls_in_words(events: Sequence[Any], history: Sequence[Message]) -> Iterator[OpenCall]:
    """Those calls, as far as a run's events and what the model was told show them."""
    told = [getattr(event, "message", event) for event in events]
    for id in (call.id for call in open_calls(history)):
        own = [each for each in told if getattr(each, "call_id", None) == id]
        result = next((each for each in own if isinstance(each, ToolResult)), ToolResult(id))
        has_started = bool(own) and hasattr(own[0], "arguments")
        if result.text == call_notes.UNKNOWN and not has_started:
            yield OpenCall(id, "started")
        elif events[0].entry != "resume" or not (has_started or result.text):
            yield OpenCall(id, "pending", reason=getattr(own and own[0], "detail", ""))
        elif result.text.startswith(call_notes.REJECTED):
            reason = result.text.removeprefix(call_notes.REJECTED).strip()
            yield OpenCall(id, "rejected", decision=Reject(reason, result.decided_by))
        else:
            edit = call_notes.without_edit(result.text)[1]
            yield OpenCall(
                id, "approved", arguments=edit, decision=Approve(edit, result.decided_by)
            )
