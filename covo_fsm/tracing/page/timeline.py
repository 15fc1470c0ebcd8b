"""One run's events, folded into rows."""

from math import inf
from typing import Any

import covo_fsm as covo
from covo_fsm.machine import Closing
from covo_fsm.tracing.external_calls import LLM_CALL, TOOL_CALL, usage_in
from covo_fsm.tracing.page.calls import CallRows
from covo_fsm.tracing.page.notes import Note, cost_of, data_note, preview, usage_facts
from covo_fsm.tracing.page.spans import Sheet, Span
from covo_fsm.tracing.recorded_run import RecordedRun


class Timeline:
    """Takes the events of a legal run, whole or not.

    Args:
        parent: That of the run which this one began within.

    Attributes:
        stage: The stage as of the latest event.
    """

    def __init__(self, run: RecordedRun, sheet: Sheet, parent: "Timeline | None") -> None:
        self.stage = run.start.stage
        self.parent = parent
        self.calls = CallRows(run, sheet)
        self.run = run
        self._sheet = sheet
        self._usage = covo.Usage()
        self._spent = {(each.model, each.usage): each for each in run.noted(run.events[-1]).spent}
        self._scopes: list[Span] = []  # those open: the run, its turn, its message
        self._reply: tuple[Span, Span, list[int]] | None = None  # its row, its turn's, its notes
        self._updates: list[covo.MessageUpdate] = []
        self._answer = self._purpose = self._model = ""
        self._row: Span = self._begin()

    def _begin(self) -> Span:
        start, notes, sheet = self.run.start, self.run.noted(self.run.start), self._sheet
        above = self.parent.calls.rows.get(notes.call_id, self.parent._row) if self.parent else None
        name = "run" if start.entry == "prompt" else start.entry
        row = sheet.open(above, "run", "sub-agent" if notes.call_id else name)
        row.preview = preview(str(notes.errand.get("subject", "")))
        row.tell({"Run": start.run_id, "Session": start.session_id, "Entry": start.entry})
        row.tell({"Began in": start.stage, "Parent run": start.parent_run_id})
        given = {"Signal's data": notes.errand.get("data"), "State at the start": notes.state}
        self._given = sheet.keep(data_note(title, data) for title, data in given.items() if data)
        self._scopes.append(row)
        self.calls.begin(row)
        return row

    def place(self, event: covo.AgentEvent, notes: list[int]) -> Span:
        """Open, add to or close the row that the event belongs to."""
        sheet, scope = self._sheet, self._scopes[-1]
        match event:
            case covo.TurnStart():
                self._purpose = event.turn.purpose
                self.calls.waiting = dict.fromkeys(event.turn.open_calls)
                name = event.turn.purpose or f"turn {event.turn.number}"
                self._scopes.append(sheet.open(scope, "turn", name))
                self._scopes[-1].tell({"Takes up": ", ".join(event.turn.open_calls)})
            case covo.MessageStart():
                self._updates, self._model = [], event.model
                self._scopes.append(row := sheet.open(scope, "message", event.model or "model"))
                row.tell({"Model": event.model, "Attempt": event.attempt})
                if request := self.run.requests.get(event.seq):
                    caller = self.run.noted(self.run.start).call_id
                    sheet.add_request(row, (caller or event.session_id, self._purpose), request)
            case covo.MessageUpdate():
                scope.first_output = scope.first_output if self._updates else sheet.now
                self._updates.append(event)
            case covo.MessageEnd():
                return self._end_message(event, notes)
            case covo.TurnEnd():
                return self._close(event, notes)
            case covo.AgentEnd():
                return self._end_run(event, notes)
            case covo.HistoryAppend(message=note) if covo.call_notes.is_from_engine(note):
                return sheet.instant(scope, "news", note.text, notes)
            case covo.HistoryAppend(message=covo.UserMessage() as prompt):
                self._row.notes += notes
                self._row.preview = self._row.preview or preview(prompt.text)
                return sheet.instant(scope, "prompt", prompt.text, notes)
            case covo.HistoryAppend(message=covo.AssistantMessage() as reply):
                return self._stored(reply, notes) or scope
            case covo.HistoryReplace():
                return sheet.instant(
                    scope, "history replaced", f"{len(event.messages)} messages", notes
                )
            case covo.StageChange():
                self.stage = event.dest
                row = sheet.instant(scope, f"{event.source} → {event.dest}", event.trigger, notes)
                row.tell({"Trigger": event.trigger, "Cause": event.cause})
                return row
            case covo.Custom(data=dict() as call) if event.name in (LLM_CALL, TOOL_CALL):
                return self._recorded(event.name == LLM_CALL, call, notes)
            case covo.Custom():
                return sheet.instant(scope, event.name or "custom", "", notes)
            case _ if not isinstance(event, covo.AgentStart):
                return self.calls.place(event, notes, scope)
        return self._scopes[-1]

    def _end_message(self, event: covo.MessageEnd, notes: list[int]) -> Span:
        row, calls = self._close(event, notes), event.message.tool_calls
        spend = self._spent.get((self._model, event.usage))
        row.tell(usage_facts(event.usage) | {"Cost": spend and cost_of([spend])})
        row.preview = preview(event.aside or _gist(event.message))
        self._usage += event.usage
        if event.status == "completed" and not self._purpose:
            self._answer, self._reply = event.message.text, (row, self._scopes[-1], notes)
            self.calls.waiting = dict.fromkeys(call.id for call in calls)
            self._sheet.calls |= {call.id: call for call in calls}
            self._scopes[-1].notes += notes
        return row

    def _stored(self, reply: covo.AssistantMessage, notes: list[int]) -> Span | None:
        if self._reply is None:
            return None
        row, turn, said = self._reply
        self._answer, row.preview = reply.text, preview(_gist(reply))
        for each in (row, turn):
            self._sheet.restate(each, said, notes)
        return row

    def _end_run(self, event: covo.AgentEnd, notes: list[int]) -> Span:
        if event.usage != covo.Usage():  # a loop of the user's own may give no total
            self._usage = event.usage
        if event.status == "completed" and self._answer:
            notes = notes + self._sheet.keep([Note("Text", self._answer)])
        noted = self.run.noted(event)
        self._row.tell({"Ended in": event.stage, "Cost": noted.spent and cost_of(noted.spent)})
        self._row.notes += self.calls.left_pending(noted.pending)
        return self._close(event, notes)

    def _recorded(self, is_model: bool, call: dict[str, Any], notes: list[int]) -> Span:
        """A call made outside the loop, which is told of when it has ended."""
        name = str(call.get("name"))
        row = self._sheet.instant(self._scopes[-1], name, "outside the loop", notes)
        row.kind, row.facts = "message" if is_model else "tool", usage_facts(usage_in(call))
        self._usage += usage_in(call)
        if call.get("error") is not None:
            row.status = "failed"
        if isinstance(duration := call.get("duration"), int | float) and 0 < duration < inf:
            row.start -= duration
        return row

    def _close(self, event: Closing, notes: list[int]) -> Span:
        row = self._scopes.pop()
        row.end, row.status = self._sheet.now, event.status
        row.notes += notes
        return row

    def finish(self) -> None:
        """After the last event: add the totals, and whatever has no end."""
        self._row.tell(usage_facts(self._usage))
        self._row.notes += self._given
        if self.run.start.parent_run_id is None or self.parent is None:  # or its caller counts it
            self._sheet.usage += self._usage
        if self._scopes and self._scopes[-1].kind == "message":
            for kind in ("thinking", "text", "tool_call"):
                if text := "".join(u.delta for u in self._updates if u.kind == kind):
                    self._scopes[-1].notes += self._sheet.keep([Note(f"So far: {kind}", text)])
        if self._scopes:
            self.calls.never_started(self._scopes[-1])


def _gist(reply: covo.AssistantMessage) -> str:
    return reply.text or ", ".join(f"{call.name}()" for call in reply.tool_calls)
