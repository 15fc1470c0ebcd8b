"""What a browser is shown of a conversation, as AG-UI messages and events."""

import json
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import msgspec
from ag_ui import core as ui
from ag_ui.encoder import EventEncoder
from attrs import frozen

from covo_fsm import HistoryAppend, Message, PendingCall, SessionView, call_notes, public_view
from covo_fsm._support.json import dumps
from covo_fsm.integrations.agui.inbound import Answer
from covo_fsm.integrations.agui.ledger import KEY, Ledger, digest

STORED = "stored:"  # how the ids of our messages begin
NOT_SHOWN = "[not shown]"
ANSWER_SCHEMA = msgspec.json.schema(Answer)["$defs"]["Answer"]

_encoder = EventEncoder()


def encode(event: ui.BaseEvent) -> str:
    """An event as a frame."""
    try:
        return _encoder.encode(event)
    except ValueError:  # the encoder refuses lone surrogates, which must not end a run
        return f"data: {dumps(event.model_dump(by_alias=True)).decode()}\n\n"


@frozen
class Disclosure:
    """What the application has made public."""

    include: tuple[Any, ...]
    public_state: Callable[[dict[str, Any]], Any] | None

    def conversation(self, thread: SessionView) -> str:
        """The frame that gives a client a stored thread's messages."""
        typed = Ledger(thread.state, thread.messages).typed
        return Transcript(thread.messages, typed, self).snapshot()

    def state(self, machine: str, stage: str | None, state: Mapping[str, Any]) -> str:
        """The frame that tells where the machine is, and the flow."""
        snapshot: dict[str, Any] = {"machine": machine}
        if stage is not None:
            snapshot["stage"] = stage
        if self.public_state is not None:
            snapshot["session"] = self.public_state({k: v for k, v in state.items() if k != KEY})
        return encode(ui.StateSnapshotEvent(snapshot=snapshot))


class Transcript:
    """A history, with ids for its messages.

    An id is made from all that came before. So it is known before a reply streams, is the same in
    every process, and changes with a compaction: a client that merges by id keeps the order.
    """

    def __init__(self, messages: Iterable[Message], typed: Set[str], shown: Disclosure) -> None:
        self._entries: list[tuple[str, Message]] = []
        self.next_id = f"{STORED}0"
        self._typed = typed
        self._include: tuple[Any, ...] = ("history", *shown.include)
        self._whole = "history" in shown.include
        for message in messages:
            self.add(message)

    def add(self, message: Message) -> str:
        """Append a message, and return its id."""
        id = self.next_id
        self._entries.append((id, message))
        checksum = zlib.crc32(f"{id}{message.role}".encode())
        if message.role == "assistant":  # other texts may be private, so no id depends on them
            checksum = zlib.crc32(message.text.encode(), checksum)
        self.next_id = f"{STORED}{len(self._entries)}-{checksum:x}"
        return id

    def snapshot(self) -> str:
        """The frame that replaces the client's messages."""
        prompts = (place for place, (_, m) in enumerate(self._entries) if m.role == "user")
        tools_from = 0 if self._whole else max(prompts, default=0)
        messages = []
        for place, (id, message) in enumerate(self._entries):
            if call_notes.is_of_signal(message):
                continue
            if place >= tools_from or message.role == "user":
                messages.append(self.public(id, message))
            elif message.role == "assistant" and message.text:
                messages.append(ui.AssistantMessage(id=id, content=message.text))
        return encode(ui.MessagesSnapshotEvent(messages=messages))

    def public(self, id: str, message: Message) -> Any:
        """One message, from its `public_view`."""
        if message.role == "user":
            # A summary, or what a hook made of a prompt, may hold anything that the model knows.
            is_public = self._whole or digest(message.text) in self._typed
            return ui.UserMessage(id=id, content=message.text if is_public else NOT_SHOWN)
        view = public_view(HistoryAppend(message), self._include)["message"]
        if message.role == "tool":
            return ui.ToolMessage(
                id=id,
                tool_call_id=view["call_id"],
                content=view.get("text", ""),
                metadata={"isError": view["is_error"]},
            )
        calls = [
            ui.ToolCall(
                id=call["id"],
                function=ui.FunctionCall(
                    name=call["name"], arguments=json.dumps(call.get("arguments", {}))
                ),
            )
            for call in view["tool_calls"]
        ]
        return ui.AssistantMessage(id=id, content=view["text"] or None, tool_calls=calls or None)


def interrupt_id(call: PendingCall) -> str:
    """It covers the arguments, so that an answer fits only the call that its user was shown."""
    return f"{call.id}:{digest([call.name, call.arguments])}"


Ending = ui.RunErrorEvent | ui.RunFinishedOutcome


def ending_of(messages: Sequence[Message], pending: Sequence[PendingCall]) -> Ending:
    """How a conversation stands when no run is under way here."""
    if pending:
        return ui.RunFinishedInterruptOutcome(interrupts=list(map(_interrupt, pending)))
    last = messages[-1] if messages else None
    if last is None or (last.role == "assistant" and not last.tool_calls and not last.unfinished):
        return ui.RunFinishedSuccessOutcome()
    return ui.RunErrorEvent(code="unfinished", message="The last message has no answer yet.")


def _interrupt(call: PendingCall) -> ui.Interrupt:
    return ui.Interrupt(
        id=interrupt_id(call),
        reason="tool_call",
        message=call.reason,
        tool_call_id=call.id,
        response_schema=ANSWER_SCHEMA,
        metadata={"name": call.name, "arguments": call.arguments},
    )
