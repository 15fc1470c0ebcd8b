"""What a trace shows of each call across runs, which the table does not look at."""

from collections import OrderedDict
from typing import Any, Literal

from attrs import define

from covo_fsm._support.json import dumps
from covo_fsm.machine import events as e
from covo_fsm.messages import AssistantMessage, Message, ToolCall, ToolResult

REMEMBERED = 10_000  # the latest so many sessions, and so many calls of each


@define
class _Call:
    name: str
    arguments: int  # a hash
    state: Literal["asked", "started", "stored"] = "asked"


class CallLedger:
    """Finds a call that runs twice in a session, or under another name than the model asked for."""

    def __init__(self) -> None:
        self._sessions: OrderedDict[str, OrderedDict[str, _Call]] = OrderedDict()

    def fault_in(self, event: e.AgentEvent) -> str | None:
        """Take the next event of a legal trace, and say what is wrong with it."""
        if isinstance(event, e.ToolExecutionStart):
            return self._start(event)
        if isinstance(event, e.MessageEnd) and event.status == "completed":
            self._asked(event, event.message)
        elif isinstance(event, e.HistoryAppend):  # a persist hook may have changed the calls
            self._asked(event, event.message)
            if isinstance(event.message, ToolResult):
                self._set(event, event.message.call_id, "stored")
        elif isinstance(event, e.ToolExecutionEnd) and event.status == "paused":
            self._set(event, event.call_id, "asked")
        elif isinstance(event, e.HistoryReplace):  # the ids that it leaves out are free again
            kept = {call.id for message in event.messages for call in _calls_in(message)}
            for id in self._calls(event).keys() - kept:
                del self._calls(event)[id]
        elif isinstance(event, e.AgentEnd):
            calls = self._sessions.pop(event.run_id, None)
            if calls and event.session_id:  # it has paused, and was given a session for that
                self._sessions[event.session_id] = calls
        return None

    def close(self, session_id: str) -> None:
        """This session is over. A later one with its id is another."""
        self._sessions.pop(session_id, None)

    def _calls(self, event: e.AgentEvent) -> OrderedDict[str, _Call]:
        id = event.session_id or event.run_id
        if id not in self._sessions:
            self._sessions[id] = OrderedDict()
            _trim(self._sessions)
        self._sessions.move_to_end(id)
        return self._sessions[id]

    def _asked(self, event: e.AgentEvent, message: Message) -> None:
        for call in _calls_in(message):
            calls, new = self._calls(event), _Call(call.name, hash(dumps(call.arguments)))
            old = calls.get(call.id)
            if old is None or (old.name, old.arguments) != (new.name, new.arguments):
                calls[call.id] = new
                _trim(calls)

    def _set(self, event: e.AgentEvent, id: str, state: Literal["asked", "stored"]) -> None:
        if (call := self._calls(event).get(id)) and (call.state == "started" or state == "stored"):
            call.state = state

    def _start(self, start: e.ToolExecutionStart) -> str | None:
        call = self._calls(start).setdefault(start.call_id, _Call(start.name, 0))
        which = f"call {start.call_id!r:.80}"
        if call.name and start.name and call.name != start.name:
            return (
                f"{which} starts as {start.name!r:.80}, but the model asked for {call.name!r:.80}"
            )
        if call.state == "stored" or (call.state == "started" and not start.repeat):
            return f"{which} of {call.name!r:.80} runs twice in its session"
        call.state = "started"
        return None


def _calls_in(message: Message) -> tuple[ToolCall, ...]:
    return message.tool_calls if isinstance(message, AssistantMessage) else ()


def _trim(latest: OrderedDict[str, Any]) -> None:
    if len(latest) > REMEMBERED:
        latest.popitem(last=False)
