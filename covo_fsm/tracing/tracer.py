"""The subscriber that records runs."""

import asyncio
import math
import os
import threading
import weakref
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from os import PathLike
from pathlib import Path
from time import monotonic
from typing import Any, Self

from covo_fsm import AgentEvent, AgentStart, RunContext, StoreError, UsageError, current_run
from covo_fsm._support.log import logger
from covo_fsm._support.process import ExitStage, PerProcess, at_exit
from covo_fsm._support.sqlite import Database
from covo_fsm._support.threads import ThreadCall, on_new_thread
from covo_fsm._support.worker import Worker
from covo_fsm.machine import describe
from covo_fsm.tracing import erasing
from covo_fsm.tracing.external_calls import Recorder, TracingSession, open_session
from covo_fsm.tracing.masking import Masker, Redact
from covo_fsm.tracing.tables import DEFAULT_PATH, TRACES
from covo_fsm.tracing.watching import NOTES, Watch
from covo_fsm.tracing.writer import Noted, Writer

WRITE_EVERY = 0.25
PATIENCE = 0.05  # seconds that a run waits behind the events of one other
LARGE_FILE = 32 * 2**20  # bytes
REWRITE_EVERY = 60.0  # seconds; for a large file, one rewrite serves all erasures in that time
REMEMBERED_FAILURES = 10_000

log = logger("covo_fsm.tracing")


class Tracer(Recorder):
    """Writes each run that it is subscribed to into a SQLite file, from a thread of its own.

    `redact` is `True` for a default `Redactor`, `False`, or a function of JSON data. A run of which
    some event could not be written, or found `max_queued` others waiting, ends with `StoreError`.
    """

    hears_subagents = True

    def __init__(
        self, path: str | PathLike[str], *, redact: Redact | bool = True, max_queued: int = 200_000
    ) -> None:
        if not isinstance(max_queued, int) or max_queued < 1:
            raise UsageError(f"max_queued is an integer of at least 1, not {max_queued!r}")
        self._database = Database(path, TRACES)
        self._mask = Masker(redact)
        self._max_queued = max_queued
        self.path = self._database.path
        # The run's task keeps its watch alive, so one that we hear no more of is not left behind.
        self._watch: ContextVar[Watch | None] = ContextVar("covo_fsm_watch", default=None)
        self._per_process = PerProcess(self._reset)  # a child leaves the queue to its parent
        _tracers.add(self)

    def _reset(self) -> None:
        self._wake_at = 0  # the length of the queue at which the thread needs telling
        self._writer = Writer(self._database, self._mask, self._fail)
        self._queue = self._writer.queue
        self._watches: weakref.WeakValueDictionary[str, Watch] = weakref.WeakValueDictionary()
        self._log_is_clean = True
        self._rewrite_at = math.inf
        self._worker = Worker(self._tick, WRITE_EVERY)
        self._failing = threading.Lock()
        self._failures: dict[str, str] = {}  # by run, until its flush has raised
        self._overflowed: set[str] = set()

    def __call__(self, event: AgentEvent) -> None:
        queue, item = self._queue, self._noted(event) if type(event) in NOTES else event
        if len(queue) >= self._max_queued:
            self._overflow(event.run_id)
            return
        queue.append(item)
        if len(queue) > self._wake_at:
            self._wake()

    def _noted(self, event: AgentEvent) -> AgentEvent | Noted:
        run_id, within = event.run_id, None
        if type(event) is AgentStart and (run := current_run()) and run.run_id == run_id:
            if run_id not in self._watches:
                self._watch.set(self._watches.setdefault(run_id, Watch(run, event.parent_run_id)))
            session = open_session()
            if session and session.tracer is self and event.parent_run_id is None:
                within = {"within": session.run_id}
        watch = self._watches.get(run_id)
        if watch is None or (notes := NOTES[type(event)](watch, event)) is None:
            return event
        return Noted(run_id, event, notes | within if within else notes)

    def flush(self, run_id: str | None = None) -> None:
        """Wait until all events so far are in the file.

        Raises `StoreError` if some were lost: of this run, by default the current one, or outside
        a run of any that has not been told.
        """
        self._write()
        self._raise_failure(run_id or _current_run_id())

    async def aflush(self, run_id: str | None = None) -> None:
        """The same, without blocking the event loop. A run awaits this after `agent_end`."""
        run_id = run_id or _current_run_id()
        writing = asyncio.ensure_future(self._worker.call(self._write))
        try:
            while not (await asyncio.wait([writing], timeout=PATIENCE))[0]:
                if run_id and self._writer.is_held_up(PATIENCE):
                    write = partial(self._writer.write_ahead, run_id)
                    await ThreadCall(write, on_new_thread).result()
                    break
        finally:
            writing.cancel()
        self._raise_failure(run_id)

    async def erase_session(self, session_id: str) -> None:
        """Erase a session's runs, and its sub-agents'. `agent.delete_session` calls this."""

        def erase() -> None:
            self._write()
            if self.path.exists() and erasing.erase_session(self._database, session_id):
                wait = REWRITE_EVERY if self.path.stat().st_size > LARGE_FILE else 0
                self._rewrite_at = min(self._rewrite_at, monotonic() + wait)
                self._rewrite_if_due(monotonic())
                self._log_is_clean = self._database.empty_log()

        await self._worker.call(erase)

    def _rewrite_if_due(self, now: float) -> None:
        if self._rewrite_at <= now and self._rewrite_at != math.inf:
            self._rewrite_at, self._log_is_clean = math.inf, False
            self._database.rewrite()

    def close(self) -> None:
        """Flush, and close the file. A later event opens it again."""
        try:
            self.flush()
            self._rewrite_if_due(math.inf)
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
        try:
            self._rewrite_if_due(monotonic())
        except StoreError as error:
            log.error("parts of an erased session may remain: %s", error)
        self._log_is_clean = self._log_is_clean or self._database.empty_log(wait=False)
        return bool(self._queue) or not self._log_is_clean or self._rewrite_at != math.inf

    def _write(self) -> None:
        with self._failing:
            overflowed, self._overflowed = self._overflowed, set()
        self._writer.write()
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
        watch = self._watches.get(run_id or "")
        caller = self._watches.get(watch.parent_id or "") if watch else None
        with self._failing:
            # To a sub-agent's caller, an error here would mean that the work itself had failed.
            if run_id and caller and not caller.has_ended and run_id in self._failures:
                self._failures.setdefault(caller.run_id, self._failures.pop(run_id))
            told = list(self._failures) if run_id is None else {run_id} & self._failures.keys()
            failures = [self._failures.pop(each) for each in told]
        if failures:
            more = f" (and {len(failures) - 1} more runs)" if failures[1:] else ""
            raise StoreError(failures[0] + more)


def _current_run_id() -> str | None:
    return run.run_id if (run := current_run()) else None


_tracers: "weakref.WeakSet[Tracer]" = weakref.WeakSet()
_shared: dict[None, Tracer] = {}


def get_tracer(path: str | PathLike[str] | None = None, **options: Any) -> Tracer:
    """The process-wide tracer. The first call makes it, by default on `traces.db`.

    The `options` are those of `Tracer`.
    """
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
