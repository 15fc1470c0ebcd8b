"""The rows of one run's tool calls, and of the decisions on them."""

from collections.abc import Sequence
from typing import Any

from attrs import evolve

import covo_fsm as covo
from covo_fsm.tracing.notes import Notes
from covo_fsm.tracing.page.notes import Note, call_note, data_note, message_notes, preview
from covo_fsm.tracing.page.spans import Sheet, Span
from covo_fsm.tracing.recorded_run import RecordedRun

VERBS = {covo.Approve: "approved", covo.Reject: "rejected", covo.Result: "result given"}


class CallRows:
    """A call has a row in each run that deals with it.

    Attributes:
        rows: By the id of the call.
        waiting: The ids of the calls of this turn that have neither started nor been skipped.
    """

    def __init__(self, run: RecordedRun, sheet: Sheet) -> None:
        self.rows: dict[str | None, Span] = {}
        self.waiting: dict[str, None] = {}
        self._run = run
        self._sheet = sheet
        self._results: dict[str, list[int]] = {}  # the notes of each, before any persist hook

    def begin(self, row: Span) -> None:
        """Learn of the calls that earlier runs have left, and show what has been decided."""
        run, known = self._run, self._sheet.calls
        notes = run.noted(run.start)
        reply: Any = next((m for m in reversed(run.history) if m.role == "assistant"), None)
        known |= {call.id: call for call in reply.tool_calls} if reply else {}
        known |= {job.call.id: job.call for job in notes.jobs}
        for record in notes.calls or ():
            if record.arguments is not None and record.id in known:
                known[record.id] = evolve(known[record.id], arguments=record.arguments)
            for inner in record.inner.calls if record.inner else ():
                id = f"{record.id}/{inner.id}"
                known[id] = covo.ToolCall(id, inner.name, inner.arguments)
        for id, decision in (run.start.decisions or {}).items():
            if "/" not in id or not run.children:  # or the sub-agent's own run shows it
                self._decision(row, id, decision)
        for result in notes.results:
            self._given(row, result).preview = preview(_verdict(covo.Result(by=result.decided_by)))

    def _decision(self, parent: Span, id: str, decision: covo.Decision) -> None:
        call = self._sheet.calls.get(id, covo.ToolCall(id))
        notes = [call_note("Arguments", call)] if call.name else []
        if isinstance(decision, covo.Approve) and decision.arguments is not None:
            call = evolve(call, arguments=decision.arguments)
            notes.insert(0, data_note("Changed to", decision.arguments))
        elif isinstance(decision, covo.Reject) and decision.reason:
            notes.insert(0, Note("Reason", decision.reason))
        text = f"{call.name} {_arguments(call.arguments)}"
        row = self._sheet.instant(parent, _verdict(decision), text, self._sheet.keep(notes))
        row.tell({"Tool": call.name, "Call id": id})

    def place(self, event: Any, notes: list[int], scope: Span) -> Span:
        """The row of a tool's event, or of a result that is stored."""
        sheet = self._sheet
        if isinstance(event, covo.HistoryAppend):
            result: Any = event.message
            row = self.rows.get(result.call_id) or self._given(scope, result)
            sheet.restate(row, self._results.pop(result.call_id, notes), notes)
            return row
        if isinstance(event, covo.ToolExecutionStart):
            row = self._open(scope, covo.ToolCall(event.call_id, event.name, event.arguments))
        elif isinstance(event, covo.ToolSkipped):
            row = self._not_started(scope, event.call_id, event.name)
            is_rejected = event.detail.startswith(covo.call_notes.REJECTED)
            row.status = "rejected" if is_rejected else event.reason.replace("pending", "paused")
            row.notes = notes + row.notes
        elif isinstance(event, covo.ToolExecutionEnd):
            row = self.rows[event.call_id]
            row.end, row.status = sheet.now, event.status
            row.notes += notes
            if event.result:
                self._results[event.call_id] = sheet.keep(message_notes(event.result))
            self._add_notes(row, self._run.noted(event), sheet.now - event.timestamp)
        return self.rows[event.call_id]

    def _add_notes(self, row: Span, noted: Notes, clock: float) -> None:
        """`clock` turns a Unix time into the page's."""
        sheet = self._sheet
        more = {"Arguments after middleware": noted.arguments, "Set in state": noted.changed}
        more["Deleted from state"] = noted.removed  # type: ignore[assignment]
        row.notes += sheet.keep(data_note(title, data) for title, data in more.items() if data)
        times = [min(max(each.began + clock, row.start), sheet.now) for each in noted.attempts]
        row.first_output = times[0] if times else None
        for number, attempt in enumerate(noted.attempts if times[1:] else (), 1):
            told = {"Error": attempt.error, "Traceback": attempt.traceback}
            notes = sheet.keep(Note(title, text, "error") for title, text in told.items() if text)
            each = sheet.instant(row, f"attempt {number}", attempt.error or "", notes)
            each.start = each.end = times[number - 1]
            is_last = number == len(times)
            each.status = "failed" if attempt.error or not is_last else row.status

    def left_pending(self, pending: Sequence[covo.PendingCall]) -> list[int]:
        """Say on each paused row what it waits for. Returns all those notes."""
        notes: list[int] = []
        for call in pending:
            what = "approval" if call.kind == "approval" else "the result"
            data = {"reason": call.reason, "arguments": call.arguments}
            data |= {} if call.data is None else {"data": call.data}
            own = self._sheet.keep([data_note(f"Waits for {what} of {call.name}", data)])
            row = self.rows.get(call.id) or self.rows.get(call.id.partition("/")[0])
            if row and "Started" not in row.facts:
                row.notes[:0] = own
            notes += own
        return notes

    def never_started(self, scope: Span) -> None:
        """The trace stops before these calls."""
        for id in list(self.waiting):
            self._not_started(scope, id).first = len(self._sheet.steps) - 1

    def _given(self, scope: Span, result: covo.ToolResult) -> Span:
        """A call of an earlier run, which ends without running in this one."""
        row = self._not_started(scope, result.call_id, result.name)
        row.status = "failed" if result.is_error else "completed"
        if result.text.startswith(covo.call_notes.NOT_RUN):
            row.status = "cancelled"
        elif result.text == covo.call_notes.STILL_RUNNING:
            row.status = "paused"
        self._results[result.call_id] = self._sheet.keep(message_notes(result))
        row.notes += self._results[result.call_id]
        del row.facts["Started"]
        return row

    def _not_started(self, scope: Span, id: str, name: str = "") -> Span:
        call = self._sheet.calls.get(id)
        row = self._open(scope, call or covo.ToolCall(id, name))
        row.end, row.notes, row.facts["Started"] = row.start, row.notes if call else [], "no"
        return row

    def _open(self, scope: Span, call: covo.ToolCall) -> Span:
        self.waiting.pop(call.id, None)
        row = self._sheet.open(scope, "tool", call.name or call.id, _arguments(call.arguments))
        decision = (self._run.start.decisions or {}).get(call.id)
        row.tell({"Call id": call.id, "Decision": decision and _verdict(decision)})
        row.notes = self._sheet.keep([call_note("Arguments", call)])
        self.rows[call.id] = row
        return row


def _verdict(decision: covo.Decision) -> str:
    return VERBS[type(decision)] + (f" by {decision.by}" if decision.by else "")


def _arguments(arguments: dict[str, Any]) -> str:
    plain = (str(value) for value in arguments.values() if isinstance(value, str | int | float))
    return preview(", ".join(plain))
