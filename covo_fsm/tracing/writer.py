"""Putting events into the trace database, one transaction for all that have gathered."""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from itertools import chain, groupby
from operator import attrgetter
from typing import Any, NamedTuple

from covo_fsm import AgentEvent, Message, StoreError
from covo_fsm._support.json import dumps, loads
from covo_fsm._support.sqlite import Database
from covo_fsm.tracing.capture import Capture, message_data
from covo_fsm.tracing.masking import Data, Masker
from covo_fsm.tracing.rows import Row, Rows

ROWS_A_STATEMENT = 500


class Noted(NamedTuple):
    """An event, with what could be known only as it was emitted."""

    event: AgentEvent
    fields: Data
    history: Sequence[Message] = ()

    @property
    def run_id(self) -> str:
        """The event's run."""
        return self.event.run_id


class _Run:
    def __init__(self, mask: Masker) -> None:
        self.mask = mask
        self.capture = Capture(mask)
        self.next_seq = 0
        self.start: AgentEvent | None = None
        self.rows: Rows | None = None
        self.in_file = False

    def take(self, run_id: str, items: list[Any]) -> dict[str, list[Row]]:
        """The rows for the run's next events, by table."""
        events, notes, seq = [], {}, self.next_seq
        history: Sequence[Message] = ()
        for event in items:
            if type(event) is Noted:
                history = history or event.history
                notes[event.event.seq] = event.fields
                event = event.event
            if event.seq == seq:  # not a snapshot, a second copy, or what follows a loss
                events.append(event)
                seq += 1
            elif event.seq == 0 and event is not (self.start or events[0]):
                raise StoreError(f"two runs have the id {run_id!r}")
        self.start = self.start or next(iter(events), None)
        self.next_seq = seq
        if not (data := self.capture.take(events, notes)):
            return {}
        rows = self.rows = self.rows or Rows(run_id, data[0])
        messages = self._chain(history)
        if messages:
            rows.history = messages[-1][0]
        rows.add(data)
        return {
            "runs": [rows.run],
            "model_calls": rows.model_calls,
            "tool_calls": rows.tool_calls,
            "batches": [[rows.run_id, data[0]["seq"], dumps(data).decode()]],
            "messages": messages,
        }

    def _chain(self, history: Sequence[Message]) -> list[Row]:
        rows: list[Row] = []
        previous = None
        messages = list(map(message_data, history))
        self.mask.in_place([(message, None) for message in messages])
        for text in map(dumps, messages):
            digest = blake2b((previous or b"") + text, digest_size=16).digest()
            rows.append([digest, previous, text.decode()])
            previous = digest
        return rows


class Writer:
    """For one thread at a time. A run that loses an event is cut off there, and told to `fail`."""

    def __init__(
        self, database: Database, mask: Masker, fail: Callable[[list[str], Exception], None]
    ) -> None:
        self._database = database
        self._mask = mask
        self._fail = fail
        self._runs: dict[str, _Run] = {}

    def forget(self, run_id: str) -> None:
        """Write no more of a run."""
        self._runs.pop(run_id, None)

    def write(self, items: Iterable[AgentEvent | Noted]) -> None:
        """Write events of any runs. Those of a run whose start was not seen are passed over."""
        by_run: dict[str, list[Any]] = defaultdict(list)
        for run_id, stretch in groupby(items, attrgetter("run_id")):
            by_run[run_id] += stretch
        changes: dict[str, dict[str, list[Row]]] = {}
        for run_id, own in by_run.items():
            run = self._runs.get(run_id) or _Run(self._mask)
            try:
                if tables := run.take(run_id, own):
                    changes[run_id], self._runs[run_id] = tables, run
            except Exception as error:  # such as a redactor's; the other runs are not at fault
                self._lose([run_id], error)
        try:
            if changes:
                with self._database.transaction() as connection:
                    self._store(connection, changes)
        except Exception as error:
            self._lose(list(changes), error)
        for run_id in changes.keys() & self._runs.keys():
            run = self._runs[run_id]
            run.in_file = True
            if run.rows and run.rows.ended:
                self.forget(run_id)

    def _store(
        self, connection: sqlite3.Connection, changes: dict[str, dict[str, list[Row]]]
    ) -> None:
        ids = {run_id: tables["runs"][0][0] for run_id, tables in changes.items()}
        (found,) = connection.execute(
            "SELECT json_group_array(run_id) FROM json_each(?) JOIN runs ON run_id = value",
            (dumps(list(ids.values())).decode(),),
        ).fetchone()
        present = set(loads(found))
        merged: dict[str, list[Row]] = defaultdict(list)
        for run_id, tables in changes.items():
            if (there := ids[run_id] in present) != self._runs[run_id].in_file:
                why = "it has a run with this id already" if there else "the run has been pruned"
                self._lose([run_id], StoreError(f"cannot add to {self._database.path}: {why}"))
                continue
            for table, rows in tables.items():
                merged[table] += rows
        for table, rows in merged.items():
            _insert(connection, table, rows)

    def _lose(self, run_ids: list[str], error: Exception) -> None:
        for run_id in run_ids:
            self.forget(run_id)
        self._fail(run_ids, error)


def _insert(connection: sqlite3.Connection, table: str, rows: list[Row]) -> None:
    # Not `executemany`: after each row it would wait to get the GIL back from a busy event loop.
    clash = "IGNORE" if table == "messages" else "REPLACE"
    for start in range(0, len(rows), ROWS_A_STATEMENT):
        some = rows[start : start + ROWS_A_STATEMENT]
        places = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
        connection.execute(
            f"INSERT OR {clash} INTO {table} VALUES {places}", list(chain.from_iterable(some))
        )
