"""The session that a recorded run began in, and what a person had decided for it."""

from collections.abc import Mapping
from typing import Any

from attrs import evolve

from covo_fsm import (
    Approve,
    AssistantMessage,
    HistoryAppend,
    Reject,
    Store,
    ToolCall,
    ToolExecutionStart,
    ToolResult,
    ToolSkipped,
)
from covo_fsm._support.json import dumps, loads
from covo_fsm.machine.event_json import to_data
from covo_fsm.result import Decision
from covo_fsm.runtime.results import EDITED, REJECTED, UNKNOWN
from covo_fsm.sessions.history import History
from covo_fsm.tracing.recorded import RecordedRun
from covo_fsm.tracing.script import unmasked


def _valid(arguments: Any, name: str, schemas: Mapping[str, Any]) -> Any:
    return unmasked(arguments, schemas.get(name), schemas.get(name, {}))


def _first_of_each_call(run: RecordedRun) -> tuple[dict[str, Any], dict[str, ToolResult]]:
    """Each call's start or skip, and its stored result."""
    beginnings: dict[str, Any] = {}
    results: dict[str, ToolResult] = {}
    for event in run.events:
        if isinstance(event, ToolExecutionStart | ToolSkipped):
            beginnings.setdefault(event.call_id, event)
        elif isinstance(event, HistoryAppend) and isinstance(event.message, ToolResult):
            results.setdefault(event.message.call_id, event.message)
    return beginnings, results


def _pending(run: RecordedRun) -> list[str]:
    """The calls that were open, except those that a crash had left in doubt."""
    beginnings, results = _first_of_each_call(run)
    return [
        id
        for id in History(run.history).open_calls
        if isinstance(beginnings.get(id), ToolExecutionStart)
        or id not in results
        or results[id].text != UNKNOWN
    ]


async def restore_session(
    store: Store, session_id: str, run: RecordedRun, schemas: Mapping[str, Any]
) -> None:
    """Write the journal records of the session as the run found it."""

    def runnable(call: ToolCall) -> ToolCall:
        return evolve(call, arguments=_valid(call.arguments, call.name, schemas))

    history = (
        evolve(m, tool_calls=map(runnable, m.tool_calls)) if isinstance(m, AssistantMessage) else m
        for m in run.history
    )
    records: list[tuple[str, Any]] = [("history", list(map(to_data, history)))]
    records += [("call", {"id": id, "run_id": "", "pending": "recorded"}) for id in _pending(run)]
    journal = await store.open(session_id)
    await journal.append([dumps({"v": 1, "kind": kind, "data": data}) for kind, data in records])
    await journal.close()


def decisions_of(run: RecordedRun, schemas: Mapping[str, Any]) -> dict[str, Decision]:
    """The decisions that a `resume` was given, as its events show them."""
    beginnings, results = _first_of_each_call(run)
    decisions: dict[str, Decision] = {}
    for id in _pending(run):
        if id not in results and not isinstance(beginnings.get(id), ToolExecutionStart):
            continue  # it stayed pending
        beginning, result = beginnings.get(id), results.get(id, ToolResult(id))
        if isinstance(beginning, ToolSkipped) and beginning.detail.startswith(REJECTED):
            reason = beginning.detail.removeprefix(REJECTED).removeprefix(" ")
            decisions[id] = Reject(reason, result.decided_by)
        else:
            edited = _valid(_edited_arguments(result, beginning), result.name, schemas)
            decisions[id] = Approve(edited, result.decided_by)
    return decisions


def _edited_arguments(result: ToolResult, beginning: object) -> dict[str, Any] | None:
    if not result.text.startswith(EDITED):
        return None
    try:
        return dict(loads(result.text.partition("\n")[0].removeprefix(EDITED).removesuffix(".")))
    except ValueError:  # a mask has broken the JSON
        return getattr(beginning, "arguments", None)
