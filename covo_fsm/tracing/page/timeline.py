"""A run as the page reads it: a step for each event, and a span for each row of the waterfall."""

from collections.abc import Iterable, Sequence
from math import inf
from typing import Any, Literal

from attrs import Factory, define

import covo_fsm as covo
from covo_fsm.diagrams import Move
from covo_fsm.machine import Closing
from covo_fsm.tracing.external_calls import LLM_CALL, TOOL_CALL, usage_in
from covo_fsm.tracing.page.notes import (
    LONGEST_LABEL,
    Note,
    call_note,
    event_notes,
    label,
    usage_facts,
)

Kind = Literal["run", "turn", "message", "tool", "note"]


@define
class Span:
    """A row. Times are seconds into the run; `first` indexes the steps, and `notes` the notes."""

    index: int
    kind: Kind
    name: str
    depth: int
    start: float
    first: int
    end: float | None = None
    first_output: float | None = None
    status: str = "unfinished"
    preview: str = ""
    facts: dict[str, str] = Factory(dict)
    notes: list[int] = Factory(list)


class Timeline:
    """Folds a legal run, whole or not, into spans and steps."""

    def __init__(self, moves: Sequence[Move]) -> None:
        self._began = moves[0][0].timestamp
        self._now = 0.0
        self._usage = covo.Usage()
        self._spans: list[Span] = []
        self._steps: list[dict[str, Any]] = []
        self._notes: dict[Note, int] = {}  # a result is in two events, and in the file once
        self._scopes: list[Span] = []  # those open: the run, its turn, its message
        self._waiting: dict[str, covo.ToolCall] = {}
        self._calls: dict[str, Span] = {}
        self._reply: Span | None = None
        self._updates: list[covo.MessageUpdate] = []
        self._answer = ""
        self._is_aside = False
        for event, source, dest in moves:
            self._now = max(self._now, round(event.timestamp - self._began, 6))  # clocks jump
            notes = self._keep(event_notes(event))
            span = self._place(event, notes)
            step = {"type": event.type, "seq": event.seq, "source": source, "dest": dest}
            self._steps.append(step | {"time": self._now, "span": span.index, "notes": notes})
        self._show_loose_ends()

    def data(self) -> dict[str, Any]:
        """What the page's script reads."""
        return {
            "began": self._began,
            "tokens": {"input": self._usage.input_tokens, "output": self._usage.output_tokens},
            "spans": self._spans,
            "steps": self._steps,
            "notes": [note.shown() for note in self._notes],
        }

    def _place(self, event: covo.AgentEvent, notes: list[int]) -> Span:
        """Open, add to or close the span that the event belongs to."""
        match event:
            case covo.AgentStart():
                facts: dict[str, str | None] = {
                    "Run": event.run_id,
                    "Session": event.session_id,
                    "Entry": event.entry,
                    "Began in": event.stage,
                }
                return self._enter("run", "run", facts | {"Parent run": event.parent_run_id})
            case covo.TurnStart():
                self._is_aside = bool(event.turn.purpose)
                self._waiting = {id: covo.ToolCall(id) for id in event.turn.open_calls}
                facts = {"Takes up": ", ".join(event.turn.open_calls)}
                return self._enter("turn", event.turn.purpose or f"turn {event.turn.number}", facts)
            case covo.MessageStart():
                self._updates = []
                facts = {"Model": event.model, "Attempt": str(event.attempt)}
                return self._enter("message", event.model or "model", facts)
            case covo.MessageUpdate():
                if not self._updates:
                    self._scopes[-1].first_output = self._now
                self._updates.append(event)
            case covo.MessageEnd():
                return self._end_message(event, notes)
            case covo.ToolExecutionStart():
                del self._waiting[event.call_id]
                span = self._open_call(event.call_id, event.name)
                span.notes += notes
                span.preview = _arguments_preview(event.arguments)
                return span
            case covo.ToolExecutionUpdate():
                return self._calls[event.call_id]
            case covo.ToolExecutionEnd():
                return self._close(self._calls[event.call_id], event, notes)
            case covo.ToolSkipped():
                span = self._not_started(self._waiting.pop(event.call_id), event.name)
                span.status = "paused" if event.reason in ("pending", "held") else "skipped"
                span.facts["Skipped as"] = event.reason
                span.notes += notes
                return span
            case covo.TurnEnd():
                return self._close(self._scopes.pop(), event, notes)
            case covo.AgentEnd():
                if event.stage:
                    self._scopes[0].facts["Ended in"] = label(event.stage)
                if event.usage != covo.Usage():  # a loop of the user's own may give no total
                    self._usage = event.usage
                if event.status == "completed" and self._answer:
                    notes = notes + self._keep([Note("Text", self._answer)])
                return self._close(self._scopes.pop(), event, notes)
            case covo.HistoryAppend(message=covo.UserMessage() as prompt):
                self._scopes[0].notes += notes
                return self._instant("prompt", prompt.text, notes)
            case covo.HistoryAppend(message=covo.ToolResult(call_id=id)) if id in self._calls:
                return self._calls[id]
            case covo.HistoryAppend(message=covo.AssistantMessage()) if self._reply:
                return self._reply
            case covo.HistoryReplace():
                return self._instant("history replaced", f"{len(event.messages)} messages", notes)
            case covo.StageChange():
                span = self._instant(f"{event.source} → {event.dest}", event.trigger, notes)
                span.facts = {"Trigger": label(event.trigger), "Cause": event.cause}
                return span
            case covo.Custom(data=dict() as call) if event.name in (LLM_CALL, TOOL_CALL):
                return self._recorded("message" if event.name == LLM_CALL else "tool", call, notes)
            case covo.Custom():
                return self._instant(event.name or "custom", "", notes)
        return self._scopes[-1]

    def _end_message(self, event: covo.MessageEnd, notes: list[int]) -> Span:
        span = self._reply = self._close(self._scopes.pop(), event, notes)
        span.facts |= usage_facts(event.usage)
        span.preview = _preview(event.aside or event.message.text)
        self._usage += event.usage
        if event.status == "completed" and not self._is_aside:
            self._answer = event.message.text
            self._waiting = {call.id: call for call in event.message.tool_calls}
            self._scopes[-1].notes += notes
        return span

    def _recorded(self, kind: Kind, call: dict[str, Any], notes: list[int]) -> Span:
        """A call made outside the loop, which is told of when it has ended."""
        span = self._instant(str(call.get("name")), "outside the loop", notes)
        span.kind, span.facts = kind, usage_facts(usage_in(call))
        self._usage += usage_in(call)
        if call.get("error") is not None:
            span.status = "failed"
        if isinstance(duration := call.get("duration"), int | float) and 0 < duration < inf:
            span.start -= duration
        return span

    def _show_loose_ends(self) -> None:
        self._spans[0].facts |= usage_facts(self._usage)
        if self._scopes and self._scopes[-1].kind == "message":
            for kind in ("thinking", "text", "tool_call"):
                if text := "".join(u.delta for u in self._updates if u.kind == kind):
                    self._scopes[-1].notes += self._keep([Note(f"So far: {kind}", text)])
        for call in self._waiting.values():
            span = self._not_started(call, call.name)
            span.first = len(self._steps) - 1
            span.facts["Started"] = "no"

    def _open(self, kind: Kind, name: str, facts: dict[str, str | None]) -> Span:
        depth, first = len(self._scopes), len(self._steps)
        span = Span(len(self._spans), kind, label(name), depth, self._now, first)
        span.facts = {key: label(value) for key, value in facts.items() if value}
        self._spans.append(span)
        return span

    def _enter(self, kind: Kind, name: str, facts: dict[str, str | None]) -> Span:
        self._scopes.append(self._open(kind, name, facts))
        return self._scopes[-1]

    def _open_call(self, call_id: str, name: str) -> Span:
        self._calls[call_id] = self._open("tool", name or call_id, {"Call id": call_id})
        return self._calls[call_id]

    def _not_started(self, call: covo.ToolCall, name: str) -> Span:
        span = self._open_call(call.id, name)
        span.end = span.start
        if call.name:  # of a call from an earlier run, the events hold only the id
            span.notes = self._keep([call_note("Arguments", call)])
            span.preview = _arguments_preview(call.arguments)
        return span

    def _instant(self, name: str, preview: str, notes: list[int]) -> Span:
        span = self._open("note", name, {})
        span.end, span.status = span.start, "completed"
        span.preview, span.notes = _preview(preview), notes
        return span

    def _close(self, span: Span, event: Closing, notes: list[int]) -> Span:
        span.end, span.status = self._now, event.status
        span.notes += notes
        return span

    def _keep(self, notes: Iterable[Note]) -> list[int]:
        return [self._notes.setdefault(note, len(self._notes)) for note in notes]


def _preview(text: str) -> str:
    return label(" ".join(text[:LONGEST_LABEL].split()))


def _arguments_preview(arguments: dict[str, Any]) -> str:
    plain = (str(value) for value in arguments.values() if isinstance(value, str | int | float))
    return _preview(", ".join(plain))
