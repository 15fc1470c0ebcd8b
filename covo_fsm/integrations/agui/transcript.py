"""A history as the messages that a browser is shown."""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from ag_ui import core as ui
from attrs import asdict, frozen

from covo_fsm import (
    AssistantMessage,
    HistoryAppend,
    Message,
    PendingCall,
    SessionView,
    ToolCall,
    ToolResult,
    UserMessage,
    call_notes,
    public_view,
)
from covo_fsm.integrations.agui.browser_tools import BrowserTools
from covo_fsm.integrations.agui.content import Parts, gist_of, parts_of, written
from covo_fsm.integrations.agui.ledger import KEY, Ledger, digest

STORED = "stored:"  # how the ids of our messages begin
NOT_SHOWN = "[not shown]"


@frozen
class Disclosure:
    """What the application has made public."""

    include: tuple[Any, ...]
    public_state: Callable[[dict[str, Any]], Any] | None
    browser_tools: BrowserTools


class Transcript:
    """A history, with ids for its messages.

    An id is made from all that came before. So it is known before a reply streams, is the same in
    every process, and changes with a compaction: a client that merges by id keeps the order.

    A client runs any call of its tools that it finds in a new message. So such a call is shown only
    once it has passed its guards and is `awaited`, and in a message of its own.
    """

    def __init__(
        self,
        messages: Iterable[Message],
        pending: Iterable[PendingCall],
        ledger: Ledger,
        shown: Disclosure,
    ) -> None:
        self.next_id = f"{STORED}0"
        self.places: dict[str, int] = {}  # in the history, by id
        self.prompts: dict[str, int] = {}
        self.last_prompt = ""
        self.awaited = shown.browser_tools.awaited(pending)
        self._messages: list[Message] = []
        self._browser_calls: dict[str, ToolCall] = {}
        self._ledger = ledger
        self._shown = shown
        self._include: tuple[Any, ...] = ("history", *shown.include)
        for message in messages:
            self.add(message)

    @classmethod
    def of(cls, thread: SessionView, shown: Disclosure) -> Self:
        """That of a stored thread."""
        return cls(thread.messages, thread.pending, Ledger(thread.state, thread.messages), shown)

    def add(self, message: Message) -> str:
        """Append a message, and return its id."""
        id = self.next_id
        self.places[id] = len(self._messages)
        self._messages.append(message)
        checksum = zlib.crc32(f"{id}{message.role}".encode())
        if message.role == "assistant":  # other texts may be private, so no id depends on them
            checksum = zlib.crc32(message.text.encode(), checksum)
            calls = (call for call in message.tool_calls if call.name in self._shown.browser_tools)
            self._browser_calls |= {call.id: call for call in calls}
        elif message.role == "user" and not call_notes.is_from_engine(message):
            self.prompts[id], self.last_prompt = self.places[id], id
        elif (result := _result_in(message)) is not None:
            self.awaited.pop(result.call_id, None)
        self.next_id = f"{STORED}{len(self._messages)}-{checksum:x}"
        return id

    @property
    def revision(self) -> str:
        """What comes before its slash changes with each request, and the rest with each message."""
        return f"{self._ledger.last_run}.{self.last_prompt}/{self.next_id}"

    def state(self, machine: str, stage: str | None, state: Mapping[str, Any]) -> ui.BaseEvent:
        """The event that tells where the machine is, the flow, and the conversation."""
        snapshot: dict[str, Any] = {"machine": machine, "revision": self.revision}
        if stage is not None:
            snapshot["stage"] = stage
        if (public_state := self._shown.public_state) is not None:
            snapshot["session"] = public_state({k: v for k, v in state.items() if k != KEY})
        return ui.StateSnapshotEvent(snapshot=snapshot)

    def snapshot(self) -> ui.MessagesSnapshotEvent:
        """The event that replaces the client's messages."""
        return ui.MessagesSnapshotEvent(messages=list(self._public_messages()))

    def shows_more_than(self, id: str) -> bool:
        """Whether a message that is shown comes after this one."""
        return id in [message.id for message in self._public_messages()][:-1]

    def gist(self, prompt_id: str) -> str | list[str]:
        """The `gist` of a prompt, as it is shown."""
        return gist_of(self._public_parts(self._messages[self.prompts[prompt_id]]))

    def _public_messages(self) -> Iterator[Any]:
        is_whole = "history" in self._shown.include
        calls_from = 0 if is_whole else self.prompts.get(self.last_prompt, 0)
        shown_calls: set[str] = set()
        for id, place in self.places.items():
            message = self._messages[place]
            if id in self.prompts:
                yield ui.UserMessage(id=id, content=written(self._public_parts(message)))
            elif message.role == "assistant":
                reply = self.reply(id, message, with_calls=place >= calls_from)
                shown_calls.update(call.id for call in reply.tool_calls or ())
                if reply.content or reply.tool_calls:
                    yield reply
            elif (result := _result_in(message)) is None:
                continue
            elif call := self._browser_calls.get(result.call_id):
                # A call that a guard refused never reached the browser, nor may its arguments.
                arguments = call.arguments if result.decided_by else {}
                yield call_message(call.id, call.name, arguments)
                yield _tool_message(id, result, parts_of(result))
            elif result.call_id in shown_calls:
                yield self.result(id, result)
        for each in self.awaited.values():
            yield call_message(each.id, each.name, each.arguments)

    def _public_parts(self, prompt: Message) -> Parts:
        """A summary, or what a hook made of a prompt, may hold anything that the model knows."""
        assert isinstance(prompt, UserMessage)
        is_whole = "history" in self._shown.include
        is_public = is_whole or digest(gist_of(prompt.parts)) in self._ledger.typed
        return prompt.parts if is_public else [NOT_SHOWN]

    def reply(self, id: str, message: AssistantMessage, with_calls: bool) -> ui.AssistantMessage:
        """A reply, without the calls that the browser answers."""
        view = public_view(HistoryAppend(message), self._include)["message"] if with_calls else {}
        calls = [
            _call(call["id"], call["name"], call.get("arguments", {}))
            for call in view.get("tool_calls", ())
            if call["id"] not in self._browser_calls
        ]
        sources = {"citations": list(map(asdict, message.citations))} if message.citations else None
        return ui.AssistantMessage(
            id=id, content=message.text or None, tool_calls=calls or None, metadata=sources
        )

    def result(self, id: str, result: ToolResult) -> ui.ToolMessage:
        """The result of a call that the server answers."""
        view = public_view(HistoryAppend(result), self._include)["message"]
        return _tool_message(id, result, [view.get("text", "")])


def _result_in(message: Message) -> ToolResult | None:
    """The real result of a call that a prompt has overtaken is in a note."""
    if message.role != "tool":
        return call_notes.late_result_in(message)
    return None if message.text == call_notes.STILL_RUNNING and message.in_doubt else message


def call_message(id: str, name: str, arguments: Mapping[str, Any]) -> ui.AssistantMessage:
    """The message of a call that the browser answers."""
    return ui.AssistantMessage(id=f"{STORED}call-{id}", tool_calls=[_call(id, name, arguments)])


def _call(id: str, name: str, arguments: Mapping[str, Any]) -> ui.ToolCall:
    return ui.ToolCall(id=id, function=ui.FunctionCall(name=name, arguments=json.dumps(arguments)))


def _tool_message(id: str, result: ToolResult, parts: Parts) -> ui.ToolMessage:
    metadata = {"isError": result.is_error}
    return ui.ToolMessage(
        id=id, tool_call_id=result.call_id, content=written(parts), metadata=metadata
    )
