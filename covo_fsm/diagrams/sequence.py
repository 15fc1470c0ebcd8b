"""What a sequence diagram shows, whatever its format.

It holds names and outcomes, but no prompt, argument, result or error text: diagrams get committed.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from covo_fsm.diagrams.graph import ASIDES, Move, counted, shown
from covo_fsm.diagrams.tally import TOP, UNNAMED, Callers
from covo_fsm.errors import UsageError
from covo_fsm.machine import events as e
from covo_fsm.messages import ToolResult
from covo_fsm.result import Result
from covo_fsm.sessions.session import AWAITED
from covo_fsm.tools.notes import late_result_in

Kind = Literal["call", "answer", "denial", "note", "stage"]
LANES = ("user", "approver", "model", "agent", "tools")
RULE = re.compile(r"Refused by the rule (.+?)\. ", re.DOTALL)
# Mermaid refuses more than 50,000 characters by default.
MOST_ROWS = 300


class Row(NamedTuple):
    """An arrow between two lanes or, where they are the same, a note on one."""

    source: str
    dest: str
    kind: Kind
    text: str


def lanes_of(rows: Sequence[Row]) -> list[str]:
    """The lanes that are used, from left to right."""
    used = dict.fromkeys(lane for row in rows for lane in (row.source, row.dest))
    return [lane for lane in LANES if lane in used] + [lane for lane in used if lane not in LANES]


def build_rows(full: bool, moves: Iterable[Move], subagents: Collection[str]) -> tuple[Row, ...]:
    """A row for each event. The updates of one message, or one call, share a row.

    `subagents` are tools that get a lane, as do those that start a run in the trace.
    """
    callers = Callers()
    firsts: list[e.AgentEvent] = []
    counts: list[int] = []
    updating: dict[tuple[str, str | None], int] = {}
    resuming: set[str] = set()  # the resumed runs that have yet to take a turn
    arrivals: dict[int, ToolResult] = {}  # results from outside, by their place in `firsts`
    for event, _, _ in moves:
        callers.see(event)
        if isinstance(event, e.AgentStart) and event.entry == "resume":
            resuming.add(event.run_id)
        elif isinstance(event, e.TurnStart):
            resuming.discard(event.run_id)
        if result := _from_outside(event, resuming):
            arrivals[len(firsts)] = result
        elif event.type in ASIDES and not full:
            continue
        of_call = isinstance(event, e.ToolExecutionUpdate | e.ToolExecutionEnd)
        scope = (event.run_id, getattr(event, "call_id", None) if of_call else None)
        if isinstance(event, e.MessageUpdate | e.ToolExecutionUpdate):
            if (index := updating.setdefault(scope, len(firsts))) < len(firsts):
                counts[index] += 1
                continue
        elif isinstance(event, e.Closing):
            updating.pop(scope, None)
        if len(firsts) == MOST_ROWS:
            raise UsageError(
                f"a sequence diagram holds at most {MOST_ROWS} rows; "
                "draw fewer runs, or mark the trace on the flow or the loop"
            )
        firsts.append(event)
        counts.append(1)
    runs = list(dict.fromkeys(event.run_id for event in firsts))
    subagents = {*subagents, *callers.names.values()} - {TOP}
    starts = {event.run_id: event for event in firsts if isinstance(event, e.AgentStart)}
    rows: list[Row] = []
    for place, (event, count) in enumerate(zip(firsts, counts, strict=True)):
        run = f"run {runs.index(event.run_id) + 1}: " if len(runs) > 1 else ""
        own = _lane(callers.names[event.run_id])
        if result := arrivals.get(place):
            text = shown(f"result of {result.name} ({result.call_id})")
            rows.append(Row("tools", own, "answer", run + text))
            continue
        has_user = own == "agent" and starts[event.run_id].entry in ("prompt", "continue", "resume")
        tool = getattr(event, "name", None)
        route = _route(event, own, has_user, _lane(tool) if tool in subagents else "tools")
        text = run + shown(_summary(event))
        if isinstance(event, e.ToolSkipped) and (rule := RULE.match(event.detail)):
            text += f" by {shown(rule[1])}"
        if isinstance(event, e.AgentStart) and has_user:
            rows += _decisions(event, run)
        rows.append(Row(*route, counted(text, count) if count > 1 else text))
    return tuple(rows)


def _from_outside(event: e.AgentEvent, resuming: Collection[str]) -> ToolResult | None:
    if not isinstance(event, e.HistoryAppend):
        return None
    if isinstance(event.message, ToolResult) and event.run_id in resuming:
        return event.message
    return late_result_in(event.message)


def _lane(name: Any) -> str:
    return {TOP: "agent", UNNAMED: UNNAMED}.get(name) or f"sub-agent {shown(name)}"


def _route(event: e.AgentEvent, own: str, has_user: bool, tool: str) -> tuple[str, str, Kind]:
    match event:
        case e.AgentStart() if has_user and event.entry != "resume":
            return "user", own, "call"
        case e.AgentEnd() if has_user:
            return own, "user", "answer"
        case e.MessageStart():
            return own, "model", "call"
        case e.MessageUpdate() | e.MessageEnd():
            return "model", own, "answer"
        case e.ToolExecutionStart():
            return own, tool, "call"
        case e.ToolExecutionUpdate() | e.ToolExecutionEnd():
            return tool, own, "answer"
        case e.ToolSkipped(reason="pending") if event.detail != AWAITED:
            return own, "approver", "call"
        case e.ToolSkipped(reason="denied"):
            return own, tool, "denial"
    return own, own, "stage" if isinstance(event, e.StageChange) else "note"


def _decisions(event: e.AgentStart, run: str) -> Iterator[Row]:
    for id, decision in (event.decisions or {}).items():
        source = "tools" if isinstance(decision, Result) else "approver"
        yield Row(
            source, "agent", "answer", f"{run}{type(decision).__name__.lower()} ({shown(id)})"
        )


def _summary(event: e.AgentEvent) -> str:
    words: list[str] = [event.type]
    if isinstance(event, e.Closing):
        words.append(event.status)
    match event:
        case e.AgentStart():
            words += [event.entry, f"in {event.stage}" if event.stage else ""]
        case e.StageChange():
            cause = (
                event.trigger
                if event.cause in ("tool", "rewind")
                else f"{event.cause} {event.trigger}"
            )
            words += [event.source, "to", event.dest, "on", cause.strip()]
        case e.TurnStart():
            words += [str(event.turn.number), event.turn.purpose]
        case e.MessageStart():
            words.append(event.model)
        case e.ToolExecutionStart() | e.ToolExecutionUpdate() | e.ToolExecutionEnd():
            words += [event.name, f"({event.call_id})"]
        case e.ToolSkipped():
            words += [event.reason, event.name, f"({event.call_id})"]
        case e.HistoryAppend():
            words.append(event.message.role)
        case e.Custom():
            words.append(event.name)
    return " ".join(filter(None, words))
