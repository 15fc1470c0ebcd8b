"""Events as an indented tree."""

from typing import TextIO

from covo_fsm._support.json import dumps
from covo_fsm._support.terminal import printable
from covo_fsm.machine import events as e
from covo_fsm.result import PendingCall

# What lies between these is indented. Calls are not among them, since they may overlap.
OPENS = (e.AgentStart, e.TurnStart, e.MessageStart)
CLOSES = (e.AgentEnd, e.TurnEnd, e.MessageEnd)
LONGEST_VALUE = 200


def _short(value: object) -> str:
    text = value if isinstance(value, str) else dumps(value).decode()
    return text if len(text) <= LONGEST_VALUE else f"{text[:LONGEST_VALUE]}... ({len(text)} chars)"


def summary(event: e.AgentEvent) -> str:
    """What an event's line says after its type."""
    words: list[object] = []
    match event:
        case e.AgentStart():
            words = [event.entry, event.session_id and f"session={event.session_id}"]
        case e.TurnStart():
            words = [f"#{event.turn.number}", event.turn.purpose, *event.turn.open_calls]
        case e.MessageStart():
            words = [event.model, event.attempt > 1 and f"attempt={event.attempt}"]
        case e.ToolExecutionStart():
            words = [event.name, _short(event.arguments)]
        case e.ToolExecutionUpdate() | e.Custom():
            words = [event.name, _short(event.data)]
        case e.ToolExecutionEnd():
            words = [event.name, event.result and f"-> {_short(event.result.text)}"]
        case e.ToolSkipped():
            words = [event.name, event.reason, _short(event.detail)]
        case e.MessageEnd() | e.AgentEnd() if event.usage.total_tokens:
            words = [f"tokens={event.usage.input_tokens}+{event.usage.output_tokens}"]
        case e.HistoryAppend():
            words = [
                event.message.role,
                event.message.role == "user" and _short(event.message.text),
            ]
        case e.HistoryReplace():
            words = [f"{len(event.messages)} messages"]
        case e.StageChange():
            words = [event.source, "->", event.dest, f"on={event.trigger}", f"cause={event.cause}"]
    if isinstance(event, e.AgentStart | e.AgentEnd) and event.stage:
        words.append(f"stage={event.stage}")
    if isinstance(event, e.Closing):
        words = [event.status, *words, event.error and f"({_short(event.error)})"]
    return " ".join(str(word) for word in words if word)


def waiting(call: PendingCall) -> str:
    """What a call waits for, with the id that `resume` takes."""
    data = "" if call.data is None else f" data={_short(call.data)}"
    return f"pending {call.kind}: {call.id} {call.name} {_short(call.arguments)}{data}"


class TreePrinter:
    """A subscriber that prints one run. The pieces of one text, or one call, share a line."""

    def __init__(self, out: TextIO) -> None:
        self._out = out
        self._depth = 0
        self._open_line: object = None

    def __call__(self, event: e.AgentEvent) -> None:
        line = (event.kind, event.call_id) if isinstance(event, e.MessageUpdate) else None
        if self._open_line not in (None, line):
            self._out.write("\n")
        if isinstance(event, e.MessageUpdate):
            if line != self._open_line:
                label = " ".join(filter(None, (event.kind, event.name)))
                self._out.write(f"      message_update {printable(label)}: ")
            self._out.write(printable(event.delta))
        else:
            self._depth -= isinstance(event, CLOSES)
            indent = "  " * (self._depth + isinstance(event, e.ToolExecutionUpdate))
            self._out.write(f"{indent}{event.type} {printable(summary(event))}".rstrip() + "\n")
            self._depth += isinstance(event, OPENS)
        self._open_line = line
