"""Events as frames, and how a stream ends."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import msgspec
from ag_ui import core as ui
from ag_ui.encoder import EventEncoder

from covo_fsm import Message, PendingCall, RunResult, SessionView, Tools
from covo_fsm._support.json import dumps
from covo_fsm.integrations.agui.inbound import Answer
from covo_fsm.integrations.agui.ledger import digest

ANSWER_SCHEMA = msgspec.json.schema(Answer)["$defs"]["Answer"]
UNFINISHED = ui.RunErrorEvent(code="unfinished", message="The last message has no answer yet.")

Ending = ui.RunErrorEvent | ui.RunFinishedOutcome

_encoder = EventEncoder()


def encode(event: ui.BaseEvent) -> str:
    """An event as a frame."""
    try:
        return _encoder.encode(event)
    except ValueError:  # the encoder refuses lone surrogates, which must not end a run
        return f"data: {dumps(event.model_dump(by_alias=True)).decode()}\n\n"


def call_events(message: ui.AssistantMessage) -> Iterator[ui.BaseEvent]:
    """The events that add a message's calls."""
    for call in message.tool_calls or ():
        yield ui.ToolCallStartEvent(
            tool_call_id=call.id, tool_call_name=call.function.name, parent_message_id=message.id
        )
        yield ui.ToolCallArgsEvent(tool_call_id=call.id, delta=call.function.arguments)
        yield ui.ToolCallEndEvent(tool_call_id=call.id)


def interrupt_id(call: PendingCall) -> str:
    """It covers the arguments, so that an answer fits only the call that its user was shown."""
    return f"{call.id}:{digest([call.name, call.arguments])}"


def ending_of(pending: Sequence[PendingCall], awaited: Collection[str]) -> Ending:
    """How a run has ended that completed or paused. The browser is to answer the `awaited`."""
    if interrupts := [_interrupt(call) for call in pending if call.kind == "approval"]:
        return ui.RunFinishedInterruptOutcome(interrupts=interrupts)
    return ui.RunFinishedSuccessOutcome(pending_tool_call_ids=list(awaited) or None)


def is_unfinished(thread: SessionView | RunResult[Any], tools: Tools) -> bool:
    """Whether a thread has neither its answer nor a call to wait for."""
    results: list[Message] = []
    for message in reversed(thread.messages):
        if message.role != "tool":
            break
        results.append(message)
    else:
        return False
    if message.role == "user":
        return True
    if len(results) < len(message.tool_calls):
        # The id of a sub-agent's pending call begins with its caller's.
        calls = tuple(f"{call.id}/" for call in message.tool_calls)
        return not any(f"{call.id}/".startswith(calls) for call in thread.pending)
    ran = (tools.get(each.name) for each in results if each.role == "tool" and not each.is_error)
    is_answered = any(tool and tool.options.ends_run for tool in ran)
    return message.unfinished or (bool(results) and not is_answered)


def _interrupt(call: PendingCall) -> ui.Interrupt:
    return ui.Interrupt(
        id=interrupt_id(call),
        reason="tool_call",
        message=call.reason,
        tool_call_id=call.id,
        response_schema=ANSWER_SCHEMA,
        metadata={"name": call.name, "arguments": call.arguments},
    )
