"""The subscriber that records runs."""

import os
import threading
import weakref
from collections import deque
from contextlib import suppress
from contextvars import ContextVar
from os import PathLike
from pathlib import Path
from typing import Any, Self

from covo_fsm import (
    AgentEvent,
    AgentStart,
    Custom,
    RunContext,
    StoreError,
    ToolExecutionEnd,
    ToolExecutionStart,
    UsageError,
    current_run,
)
from covo_fsm._support.json import json_copy
from covo_fsm._support.log import logger
from covo_fsm._support.process import ExitStage, PerProcess, at_exit
from covo_fsm._support.sqlite import Database
from covo_fsm._support.worker import Worker
from covo_fsm.machine import describe
from covo_fsm.sessions import CallRecord, InboxRecord, MemoryRecord
from covo_fsm.tracing.external_calls import Recorder, TracingSession, open_session
from covo_fsm.tracing.masking import Masker, Redact
from covo_fsm.tracing.tables import DEFAULT_PATH, TRACES
from covo_fsm.tracing.writer import Noted, Writer

WRITE_EVERY = 0.25
REMEMBERED_FAILURES = 10_000

log = logger("covo_fsm.tracing")

# Subscribers are called in the task of the call, whose context its tool's threads and tasks copy.
_CALL: ContextVar[ToolExecutionStart | None] = ContextVar("covo_fsm_traced_call", default=None)
_NOTED = {AgentStart, Custom, ToolExecutionStart, ToolExecutionEnd}


class Tracer(Recorder):
    """Writes each run that it is subscribed to into a SQLite file, from a thread of its own.

    `redact` is `True` for a default `Redactor`, `False`, or a function of JSON data. A run of which
    some event could not be written, or found `max_queued` others waiting, ends with `StoreError`.
    """

    def __init__(
        self, path: str | PathLike[str], *, redact: Redact | bool = True, max_queued: int = 200_000
    ) -> None:
        if not isinstance(max_queued, int) or max_queued < 1:
            raise UsageError(f"max_queued is an integer of at least 1, not {max_queued!r}")
        self._database = Database(path, TRACES)
        self._mask = Masker(redact)
        self._max_queued = max_queued
        self.path = self._database.path
        self._per_process = PerProcess(self._reset)  # a child leaves the queue to its parent
        _tracers.add(self)

    def _reset(self) -> None:
        self._queue: deque[AgentEvent | Noted] = deque()
        self._wake_at = 0  # the length of the queue at which the thread needs telling
        self._writing = threading.Lock()
        self._writer = Writer(self._database, self._mask, self._fail)
        self._worker = Worker(self._tick, WRITE_EVERY)
        self._failing = threading.Lock()
        self._failures: dict[str, str] = {}  # by run, until its flush has raised
        self._overflowed: set[str] = set()

    def __call__(self, event: AgentEvent) -> None:
        queue = self._queue
        if len(queue) >= self._max_queued:
            self._overflow(event.run_id)
            return
        queue.append(_noted(event) if type(event) in _NOTED else event)
        if len(queue) > self._wake_at:
            self._wake()

    def flush(self, run_id: str | None = None) -> None:
        """Wait until all events so far are in the file.

        Raises `StoreError` if some were lost: of this run, by default the current one, or outside
        a run of any that has not been told.
        """
        self._write()
        self._raise_failure(run_id)

    async def aflush(self, run_id: str | None = None) -> None:
        """The same, without blocking the event loop. A run awaits this after `agent_end`."""
        await self._worker.call(self._write)
        self._raise_failure(run_id)

    def close(self) -> None:
        """Flush, and close the file. A later event opens it again."""
        try:
            self.flush()
        finally:
            self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Work outside the loop

    def start_session(self, session_id: str | None = None) -> TracingSession:
        """Open a tracing session for this task or thread, and for the tasks that it starts."""
        return TracingSession(self, session_id)

    def end_session(self, error: BaseException | None = None) -> None:
        """End the innermost open tracing session, as failed if `error` is given, and flush."""
        if (session := open_session()) is None:
            raise UsageError("this task or thread has no open tracing session")
        session.end(error)

    def _target(self) -> RunContext[Any] | TracingSession:
        run, session = current_run(), open_session()
        target = session if session and session.within is run else run
        if target is None:
            raise UsageError("there is no run to record this in: call start_session() first")
        return target

    # The writing

    def _wake(self) -> None:
        crowded = self._wake_at > 0
        self._wake_at = self._max_queued if crowded else self._max_queued // 4 + 1
        self._worker.submit(self._worker.tick_now if crowded else lambda: None)

    def _tick(self) -> bool:
        """Returns whether the thread is still needed."""
        self._write()
        self._wake_at = 0  # before the look at the queue, or an event could go unnoticed
        return bool(self._queue)

    def _write(self) -> None:
        with self._writing:
            with self._failing:
                overflowed, self._overflowed = self._overflowed, set()
            if queue := self._queue:
                self._writer.write([queue.popleft() for _ in range(len(queue))])
            for run_id in overflowed:
                self._writer.forget(run_id)

    def _overflow(self, run_id: str) -> None:
        with self._failing:
            self._overflowed.add(run_id)
        if run_id not in self._failures:
            limit = f"{self._max_queued} events (max_queued) were waiting for {self.path}"
            self._fail([run_id], StoreError(limit))

    def _fail(self, run_ids: list[str], error: Exception) -> None:
        why = str(error) if isinstance(error, StoreError) else describe(error)
        log.error("the trace of %d run(s) is cut short: %s", len(run_ids), why)
        with self._failing:
            for run_id in run_ids:
                self._failures.setdefault(run_id, f"the trace of run {run_id} is cut short: {why}")
            while len(self._failures) > REMEMBERED_FAILURES:
                del self._failures[next(iter(self._failures))]

    def _raise_failure(self, run_id: str | None) -> None:
        if run_id is None and (run := current_run()):
            run_id = run.run_id
        with self._failing:
            told = list(self._failures) if run_id is None else {run_id} & self._failures.keys()
            failures = [self._failures.pop(each) for each in told]
        if failures:
            more = f" (and {len(failures) - 1} more runs)" if failures[1:] else ""
            raise StoreError(failures[0] + more)


def _noted(event: AgentEvent) -> AgentEvent | Noted:
    """Add what a replay needs and no event has: where a run began, and which call emitted what."""
    if isinstance(event, ToolExecutionStart):
        _CALL.set(event)
    elif isinstance(event, ToolExecutionEnd):
        _CALL.set(None)
    elif isinstance(event, Custom):
        if (call := _CALL.get()) and call.run_id == event.run_id:
            return Noted(event, {"call_id": call.call_id})
    elif (run := current_run()) and run.run_id == event.run_id:
        began = _carried_into(run)
        with suppress(TypeError, ValueError, RecursionError):  # the run reports bad state itself
            began |= {"state": json_copy(run.state)} if run.state else {}
        return Noted(event, began, run.messages)
    return event


def _carried_into(run: RunContext[Any]) -> dict[str, Any]:
    """The fields of `RecordedRun` that come from the session's records."""
    carried: dict[str, Any] = {"counted": {}}
    for record in run.records():
        match record:
            case CallRecord(call) if call.counted:
                carried["counted"][call.id] = json_copy(call.counted)
            case InboxRecord(inbox):
                carried["undelivered"] = len(inbox)
            case MemoryRecord(memory):
                carried["memory"] = memory
    return {name: value for name, value in carried.items() if value}


_tracers: "weakref.WeakSet[Tracer]" = weakref.WeakSet()
_shared: dict[None, Tracer] = {}


def get_tracer(path: str | PathLike[str] | None = None, **options: Any) -> Tracer:
    """The process-wide tracer. The first call makes it, by default on `traces.db`."""
    tracer = _shared.get(None)
    if tracer is None:
        made = Tracer(DEFAULT_PATH if path is None else path, **options)
        if (tracer := _shared.setdefault(None, made)) is made:  # another thread may have won
            return made
    if options or (path is not None and Path(os.path.expanduser(path)).absolute() != tracer.path):
        raise UsageError(f"the process-wide tracer is set up already, on {tracer.path}")
    return tracer


@at_exit(ExitStage.TRACES)
def _flush_all() -> None:
    for tracer in list(_tracers):
        with suppress(StoreError):  # it has been logged
            tracer.close()
