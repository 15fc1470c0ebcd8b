"""Putting events into the trace database, one transaction for all that have gathered."""

import sqlite3
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from itertools import groupby
from operator import attrgetter
from time import monotonic
from typing import Any, NamedTuple

from covo_fsm import AgentEvent, AgentStart, StoreError
from covo_fsm._support.json import dumps, loads
from covo_fsm._support.sqlite import Database
from covo_fsm.tracing import pieces
from covo_fsm.tracing.capture import Capture
from covo_fsm.tracing.masking import Masker, alias
from covo_fsm.tracing.notes import Data
from covo_fsm.tracing.rows import Rows
from covo_fsm.tracing.sharing import Sharing
from covo_fsm.tracing.tables import Row, insert


class Noted(NamedTuple):
    """An event, with what could be known only as it was emitted."""

    run_id: str
    event: AgentEvent
    notes: Data


class _Batch(NamedTuple):
    run: "_Run"
    tables: dict[str, list[Row]]
    pieces: list[pieces.Piece]
    is_last: bool


class _Run:
    """`owner` is that of its pieces. `session_id` is that of the tracing session that it is in."""

    def __init__(
        self, start: AgentStart, capture: Capture, session_id: str | None, owner: str | None
    ) -> None:
        self.start = start
        self.owner = owner
        self.lock = threading.Lock()
        self.waiting: deque[list[Any]] = deque()
        self.in_file = False
        self._capture = capture
        self._session_id = session_id
        self._next_seq = 0
        self._rows: Rows | None = None

    def take(self, mask: Masker) -> _Batch | None:
        """The rows for the events that wait."""
        events, notes, seq = [], dict[int | None, Data](), self._next_seq
        for _ in range(len(self.waiting)):
            for event in self.waiting.popleft():
                if type(event) is Noted:
                    notes.setdefault(event.event.seq, event.notes)
                    event = event.event
                if event.seq == seq:  # not a snapshot, a second copy, or what follows a loss
                    events.append(event)
                    seq += 1
                elif event.seq == 0 and event is not self.start:
                    raise StoreError(f"two runs have the id {event.run_id!r}")
        self._next_seq = seq
        data, used = self._capture.take(events, notes)
        if not data:
            return None
        rows = self._rows = self._rows or Rows(
            self.start.run_id, data[0], mask.session_id(self._session_id), self.owner
        )
        rows.add(data)
        tables = {
            "runs": [rows.run],
            "model_calls": list(map(list, rows.model_calls)),  # the next events may change them
            "tool_calls": list(map(list, rows.tool_calls)),
            "batches": [[rows.run_id, data[0]["seq"], dumps(data).decode(), pieces.names_of(used)]],
        }
        return _Batch(self, tables, used, rows.ended)


class Writer:
    """Any thread may write. A run that loses an event is cut off there, and told to `fail`.

    Masking is the slow part. It holds only its own run's lock, so another thread can pass it.

    Attributes:
        queue: Events of any runs. Those of a run whose start was not seen are passed over.
    """

    def __init__(
        self, database: Database, mask: Masker, fail: Callable[[list[str], Exception], None]
    ) -> None:
        self.queue: deque[AgentEvent | Noted] = deque()
        self._database = database
        self._mask = mask
        self._sharing = Sharing(mask)
        self._fail = fail
        self._runs: dict[str, _Run] = {}
        self._with_news: dict[str, _Run] = {}
        self._ready: deque[_Batch] = deque()
        self._busy_since: float | None = None
        self._sorting = threading.Lock()
        self._writing = threading.Lock()
        self._committing = threading.Lock()

    def is_held_up(self, seconds: float) -> bool:
        """Whether `write` has been at one run's events for this long."""
        since = self._busy_since
        return since is not None and monotonic() - since > seconds

    def forget(self, run_id: str) -> None:
        """Write no more of a run."""
        self._runs.pop(run_id, None)

    def write(self) -> None:
        """Write all events so far."""
        with self._writing:
            with self._sorting:
                self._sort()
                runs, self._with_news = self._with_news, {}
            for run in runs.values():
                self._busy_since = monotonic()
                self._prepare(run)
            self._busy_since = None
            self._commit()

    def write_ahead(self, run_id: str) -> None:
        """Write one run's events, without waiting for the others."""
        with self._sorting:
            self._sort()
        if run := self._runs.get(run_id):
            self._prepare(run)
        self._commit()

    def _sort(self) -> None:
        queue = self.queue
        items = [queue.popleft() for _ in range(len(queue))]
        for run_id, stretch in groupby(items, attrgetter("run_id")):
            events = list(stretch)
            if run := self._runs.get(run_id) or self._begin(events[0]):
                run.waiting.append(events)
                self._with_news[run_id] = run

    def _begin(self, first: AgentEvent | Noted) -> _Run | None:
        start, notes = (first.event, first.notes) if isinstance(first, Noted) else (first, {})
        if not isinstance(start, AgentStart):
            return None
        around = self._runs.get(notes.get("within", ""))
        session_id = around.start.session_id if around else None
        owner = notes.pop("owner", None) or start.session_id or session_id
        if parent := self._runs.get(start.parent_run_id or ""):
            owner = parent.owner
        elif owner is not None:
            owner = alias(owner)
        run = _Run(start, Capture(self._mask, self._sharing), session_id, owner)
        self._runs[start.run_id] = run
        return run

    def _prepare(self, run: _Run) -> None:
        with run.lock:
            try:
                if self._is_recorded(run) and (batch := run.take(self._mask)):
                    self._ready.append(batch)
            except Exception as error:  # such as a redactor's; the other runs are not at fault
                self._lose([run], error)

    def _is_recorded(self, run: _Run) -> bool:
        return self._runs.get(run.start.run_id) is run

    def _commit(self) -> None:
        with self._committing:
            ready = [self._ready.popleft() for _ in range(len(self._ready))]
            if not (batches := [batch for batch in ready if self._is_recorded(batch.run)]):
                return
            try:
                with self._database.transaction() as connection:
                    self._store(connection, batches)
            except Exception as error:
                self._lose([batch.run for batch in batches], error)
            for batch in batches:
                batch.run.in_file = True
                if batch.is_last:
                    self.forget(batch.run.start.run_id)

    def _store(self, connection: sqlite3.Connection, batches: list[_Batch]) -> None:
        ids = [batch.tables["runs"][0][0] for batch in batches]
        (found,) = connection.execute(
            "SELECT json_group_array(run_id) FROM json_each(?) JOIN runs ON run_id = value",
            (dumps(ids).decode(),),
        ).fetchone()
        present = set(loads(found))
        merged: dict[str, list[Row]] = defaultdict(list)
        used: list[tuple[str, pieces.Piece]] = []
        for run_id, batch in zip(ids, batches, strict=True):
            if (there := run_id in present) != batch.run.in_file:
                why = "it has a run with this id already" if there else "the run has been pruned"
                self._lose([batch.run], StoreError(f"cannot add to {self._database.path}: {why}"))
                continue
            used += ((batch.run.owner or "", piece) for piece in batch.pieces)
            for table, rows in batch.tables.items():
                merged[table] += rows
        for table, rows in merged.items():
            insert(connection, table, rows, "REPLACE")
        pieces.store(connection, used)

    def _lose(self, runs: list[_Run], error: Exception) -> None:
        run_ids = list(dict.fromkeys(run.start.run_id for run in runs))
        for run_id in run_ids:
            self.forget(run_id)
        self._fail(run_ids, error)
