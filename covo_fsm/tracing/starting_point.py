"""The session that a recorded run began in."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from attrs import evolve

from covo_fsm import (
    AgentStart,
    Approve,
    AssistantMessage,
    Decision,
    HistoryAppend,
    Reject,
    ToolCall,
    ToolExecutionStart,
    ToolResult,
    ToolSkipped,
    UserMessage,
    call_notes,
)
from covo_fsm._support.json import loads
from covo_fsm.sessions import (
    CallRecord,
    HistoryRecord,
    InboxRecord,
    MemoryRecord,
    OpenCall,
    Record,
    StageRecord,
    open_calls,
)
from covo_fsm.tracing.playback import unmasked
from covo_fsm.tracing.recorded_run import RecordedRun

Beginning = ToolExecutionStart | ToolSkipped | None


def records_at_start(run: RecordedRun, schemas: Mapping[str, Any]) -> Iterator[Record]:
    """The whole session but for its `state`. A masked argument of a call gets a stand-in."""

    def valid(arguments: Any, name: str) -> Any:
        return unmasked(arguments, schemas.get(name, {}))

    def runnable(call: ToolCall) -> ToolCall:
        return evolve(call, arguments=valid(call.arguments, call.name))

    history = (
        evolve(m, tool_calls=map(runnable, m.tool_calls)) if isinstance(m, AssistantMessage) else m
        for m in run.history
    )
    yield HistoryRecord(tuple(history))
    start, (beginnings, results) = run.events[0], _first_of_each_call(run)
    assert isinstance(start, AgentStart)
    if start.stage is not None:
        yield StageRecord(start.stage)
    yield MemoryRecord(dict(run.memory))
    stored = (event.message for event in run.events if isinstance(event, HistoryAppend))
    yield InboxRecord(tuple(m for m in stored if isinstance(m, UserMessage))[: run.undelivered])
    for call in open_calls(run.history):
        beginning, result = beginnings.get(call.id), results.get(call.id)
        if start.decisions is None and start.entry == "resume":
            decision = _decision_in_words(beginning, result)
        else:
            decision = (start.decisions or {}).get(call.id)
        if isinstance(decision, Approve):
            decision = evolve(decision, arguments=valid(decision.arguments, call.name))
        stood = _as_it_stood(call.id, decision, beginning, result)
        yield CallRecord(evolve(stood, counted=run.counted.get(call.id, ())))


def _first_of_each_call(run: RecordedRun) -> tuple[dict[str, Beginning], dict[str, ToolResult]]:
    """Each call's start or skip, and its stored result."""
    beginnings: dict[str, Beginning] = {}
    results: dict[str, ToolResult] = {}
    for event in run.events:
        if isinstance(event, ToolExecutionStart | ToolSkipped):
            beginnings.setdefault(event.call_id, event)
        elif isinstance(event, HistoryAppend) and isinstance(event.message, ToolResult):
            results.setdefault(event.message.call_id, event.message)
    return beginnings, results


def _was_in_doubt(beginning: Beginning, result: ToolResult | None) -> bool:
    has_started = isinstance(beginning, ToolExecutionStart)
    return not has_started and result is not None and result.text == call_notes.UNKNOWN


def _as_it_stood(
    id: str, decision: Decision | None, beginning: Beginning, result: ToolResult | None
) -> OpenCall:
    if _was_in_doubt(beginning, result):
        return OpenCall(id, "started")
    if isinstance(decision, Approve):
        return OpenCall(id, "approved", arguments=decision.arguments, decision=decision)
    if decision is not None:
        return OpenCall(id, "rejected", decision=decision)
    if isinstance(beginning, ToolSkipped) and beginning.reason == "pending":
        return OpenCall(id, "pending", reason=beginning.detail)
    if result is None:
        return OpenCall(id, "held")
    return OpenCall(id, "pending" if result.text == call_notes.SUPERSEDED else "waiting")


def _decision_in_words(beginning: Beginning, result: ToolResult | None) -> Decision | None:
    """Traces from 0.1.0 have a decision only in what the model was told."""
    told, by = (result.text, result.decided_by) if result else ("", None)
    if isinstance(beginning, ToolSkipped) and beginning.detail.startswith(call_notes.REJECTED):
        return Reject(beginning.detail.removeprefix(call_notes.REJECTED).removeprefix(" "), by)
    if result is None and not isinstance(beginning, ToolExecutionStart):
        return None
    if not told.startswith(call_notes.EDITED):
        return Approve(None, by)
    with suppress(ValueError):  # unless a mask has broken the JSON
        return Approve(loads(told.partition("\n")[0].removeprefix(call_notes.EDITED)[:-1]), by)
    return Approve(getattr(beginning, "arguments", None), by)
