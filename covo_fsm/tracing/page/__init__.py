"""A run or a session as a web page: a single file that loads nothing."""

import heapq
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterator, Sequence
from hashlib import sha256
from importlib.resources import files
from string import Template
from typing import Any

from attrs import evolve

from covo_fsm import AgentEvent, StageChange, UsageError
from covo_fsm._support.json import dumps
from covo_fsm.diagrams import Move, build_graph
from covo_fsm.machine import follow_trace
from covo_fsm.tracing.notes import Data
from covo_fsm.tracing.page.flows import FlowPictures
from covo_fsm.tracing.page.graph import draw
from covo_fsm.tracing.page.notes import Note, cost_of, event_notes
from covo_fsm.tracing.page.spans import Sheet
from covo_fsm.tracing.page.timeline import Timeline
from covo_fsm.tracing.recorded_run import RecordedRun, nested

__all__ = ["render_page"]

SCRIPTS = ("common.js", "waterfall.js", "details.js", "search.js", "stepping.js")


def render_page(trace: RecordedRun | Sequence[RecordedRun] | Sequence[AgentEvent]) -> str:
    """The HTML page of a `trace`: recorded runs, or the events of any. They may be unfinished.

    Raises `UsageError` if there are none, and `TraceViolation` if the events are illegal.
    """
    runs = _as_runs([trace] if isinstance(trace, RecordedRun) else trace)
    sheet, flows, moves = Sheet(), FlowPictures(), list[Move]()
    for run in runs:
        moves += _add_run(run, sheet, flows)
    # A sub-agent's requests are among those of its caller.
    own = (
        each for run in runs for each in run.family() if each is run or not each.start.parent_run_id
    )
    spent = [spend for run in own for spend in run.noted(run.events[-1]).spent]
    data = {"began": runs[0].start.timestamp, "cost": cost_of(spent), **sheet.data()}
    style, script = _asset("page.css"), "\n".join(map(_asset, SCRIPTS))
    return Template(_asset("page.html")).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        graph=draw(build_graph(full=True, hooks={}, moves=moves)),
        flows=flows.draw(),
        # With no "<" in it, nothing can end the element or open a comment.
        data=dumps(data).decode().replace("<", "\\u003c"),
    )


def _as_runs(trace: Sequence[Any]) -> list[RecordedRun]:
    by_run = defaultdict(list)
    for event in (each for each in trace if not isinstance(each, RecordedRun)):
        if event.type != "custom" or event.seq is not None:  # no snapshots
            by_run[event.run_id].append(event)
    for events in by_run.values():
        list(_moves(events))  # which checks them
    runs = nested([RecordedRun(tuple(events)) for events in by_run.values()]) or list(trace)
    if not (runs and isinstance(runs[0], RecordedRun)):
        raise UsageError("a trace page needs a run, or its events")
    return runs


def _add_run(top: RecordedRun, sheet: Sheet, flows: FlowPictures) -> Iterator[Move]:
    """Add the steps of a run and of those within it, in the order of time."""
    runs = {run.run_id: run for run in top.family()}
    parents = {child.run_id: run.run_id for run in runs.values() for child in run.children}
    timelines: dict[str | None, Timeline] = {}
    clock = sheet.now - top.start.timestamp
    paths = (_moves(run.events) for run in runs.values())
    for event, source, dest in heapq.merge(*paths, key=lambda move: move[0].timestamp):
        sheet.now = max(sheet.now, round(event.timestamp + clock, 6))  # clocks jump
        run = runs[event.run_id]
        if event is run.start:
            timelines[run.run_id] = Timeline(run, sheet, timelines.get(parents.get(run.run_id)))
        timeline, notes = timelines[run.run_id], list(event_notes(event))
        if traceback := run.noted(event).traceback:
            notes.insert(1, Note("Traceback", traceback, "error"))
        kept = sheet.keep(notes)
        step: Data = {"type": event.type, "seq": event.seq, "source": source, "dest": dest}
        step |= {"at": event.timestamp, "time": sheet.now, "notes": kept}
        step["span"] = timeline.place(event, kept)
        while timeline.stage is None and timeline.parent:
            timeline = timeline.parent
        move = event if isinstance(event, StageChange) else None
        step["lit"] = flows.visit(timeline.run, timeline.stage, move)
        sheet.steps.append(step)
        yield event, source, dest
    for timeline in timelines.values():
        timeline.finish()


def _moves(events: Sequence[AgentEvent]) -> Iterator[Move]:
    # Merged updates leave gaps in `seq`, which `follow_trace` would refuse.
    gapless = (e if e.seq == seq else evolve(e, seq=seq) for seq, e in enumerate(events))
    path = follow_trace(enumerate(gapless, 1), must_end=False)
    return ((event, source, dest) for event, (_, source, dest) in zip(events, path, strict=True))


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return b64encode(sha256(source.encode()).digest()).decode()
