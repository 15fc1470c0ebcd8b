"""Noting what no event has, in the moment that it can be known. It is on the run's hot path."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from attrs import evolve

import covo_fsm as covo
from covo_fsm._support.json import dumps, json_copy
from covo_fsm.sessions import CallRecord, InboxRecord, JobsRecord, MemoryRecord, OpenCall
from covo_fsm.tracing.notes import Data

# Subscribers are called in the task of the call, whose context its tool's threads and tasks copy.
_CALL: ContextVar[covo.ToolExecutionStart | None] = ContextVar("covo_fsm_call", default=None)
NOT_JSON = TypeError, ValueError, RecursionError


class Watch:
    """One run of an agent. Each method gives an event's notes, which `Capture` makes into JSON."""

    def __init__(self, run: covo.RunContext[Any], parent_id: str | None) -> None:
        self.run_id = run.run_id
        self.parent_id = parent_id
        self.has_ended = False
        self._run: Any = run
        self._prompt: covo.UserMessage | None = None  # as given, until it is stored
        self._before_prompt = 0  # messages from the inbox
        self._running: set[str] = set()
        self._states: tuple[bytes, ...] = ()  # before the running calls, and at the latest end

    def _agent_start(self, event: covo.AgentStart) -> Data:
        run, given = self._run, self._run.given
        notes: Data = {"history": run.messages, "flow": given["flow"], "results": given["results"]}
        calls = []
        for record in run.records():
            match record:
                case CallRecord(call):
                    calls.append(_without_memo(call))
                case JobsRecord(jobs):
                    notes["jobs"] = list(jobs.values())
                case InboxRecord(inbox):
                    notes["inbox"], self._before_prompt = inbox, len(inbox)
                case MemoryRecord(memory):
                    notes["memory"] = memory
        notes["state"] = run.state and self._snapshot()
        notes["call_id"] = _call_of(event.parent_run_id)
        notes["owner"] = event.parent_run_id and run.outer_session_id
        if subject := given.get("name") or given.get("stage"):
            notes["errand"] = {"subject": subject, "id": given.get("id")}
            with suppress(*NOT_JSON):
                notes["errand"]["data"] = json_copy(given.get("data"))
        self._prompt = given["prompt"]
        return {name: value for name, value in notes.items() if value} | {"calls": calls}

    def _history_append(self, event: covo.HistoryAppend) -> Data | None:
        """The prompt as it was given is not kept, since a hook may be there to remove something."""
        if self._prompt is None or event.message.role != "user":
            return None
        self._before_prompt -= 1
        if self._before_prompt >= 0:
            return None
        given, self._prompt = self._prompt, None
        return None if event.message == given else {"rewritten": True}

    def _message_start(self, event: covo.MessageStart) -> Data:
        return {"request": self._run.phase.request}

    def _tool_execution_start(self, event: covo.ToolExecutionStart) -> None:
        _CALL.set(event)
        if not self._running:
            self._states = (self._snapshot(),)
        self._running.add(event.call_id)

    def _tool_execution_end(self, event: covo.ToolExecutionEnd) -> Data:
        call, start = self._run.phase, _CALL.get()
        _CALL.set(None)
        self._running.discard(event.call_id)
        attempts = call.attempts
        notes = {"attempts": attempts, "is_text": isinstance(call.result, str)}
        if event.status == "failed":
            notes["error"] = call.error
        if start and call.arguments != start.arguments:
            with suppress(*NOT_JSON):
                notes["arguments"] = dict(json_copy(call.arguments))
        state = self._snapshot()
        if any(state != earlier for earlier in self._states):
            notes["states"] = *self._states, state
            self._states = self._states[0], state
        return notes

    def _custom(self, event: covo.Custom) -> Data | None:
        return {"call_id": call_id} if (call_id := _call_of(self.run_id)) else None

    def _agent_end(self, event: covo.AgentEnd) -> Data:
        phase, self.has_ended = self._run.phase, True
        notes = {"spent": phase.spent, "pending": phase.result.pending}
        notes["error"] = phase.error if event.status == "failed" else None
        return {name: value for name, value in notes.items() if value}

    def _snapshot(self) -> bytes:
        state = self._run.state
        try:
            return dumps(state) if state else b"{}"
        except NOT_JSON:  # the run reports that itself
            return b"{}"


NOTES: dict[type, Callable[[Watch, Any], Data | None]] = {
    covo.AgentStart: Watch._agent_start,
    covo.HistoryAppend: Watch._history_append,
    covo.MessageStart: Watch._message_start,
    covo.ToolExecutionStart: Watch._tool_execution_start,
    covo.ToolExecutionEnd: Watch._tool_execution_end,
    covo.Custom: Watch._custom,
    covo.AgentEnd: Watch._agent_end,
}


def _call_of(run_id: str | None) -> str | None:
    call = _CALL.get()
    return call.call_id if call and call.run_id == run_id else None


def _without_memo(call: OpenCall) -> OpenCall:
    """A paused sub-agent's memo is its whole session, which the notes of its next run will have."""
    if call.inner is None:
        return call
    memo, key = call.inner.memo, covo.call_notes.ENDED
    kept = {key: memo[key]} if isinstance(memo, dict) and key in memo else None
    return evolve(call, inner=covo.Resumption(call.inner.calls, kept))
