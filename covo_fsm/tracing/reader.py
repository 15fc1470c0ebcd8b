"""Reading, pruning and erasing from a trace database."""

import heapq
import math
import sqlite3
import time
from collections.abc import Iterator
from functools import lru_cache
from os import PathLike
from typing import Any, Self

from covo_fsm import AgentEvent, StoreError, UsageError
from covo_fsm._support.json import loads, well_formed
from covo_fsm._support.sqlite import Database
from covo_fsm.tracing import erasing
from covo_fsm.tracing.masking import alias
from covo_fsm.tracing.notes import message_in
from covo_fsm.tracing.pieces import Trees
from covo_fsm.tracing.recorded_run import DAMAGE, RecordedRun, RunReader, nested
from covo_fsm.tracing.tables import DEFAULT_PATH, TRACES, UNFINISHED

PRUNED_AT_ONCE = 500  # so that tracers never wait long for the file
ABANDONED_AFTER = 24 * 3600  # seconds with no event; until then, an unfinished run may be under way
LAST = "last"
REMEMBERED_MESSAGES = 50_000

_LAST_STAGE = """SELECT iif(json_valid(events), json_extract(events, '$[#-1].stage'), NULL)
    FROM batches WHERE run_id = runs.run_id ORDER BY seq DESC LIMIT 1"""
_RUNS = f"""SELECT run_id, session_id, parent_run_id, entry, prompt, status, error, started,
    duration, turns, input_tokens, output_tokens, ({_LAST_STAGE}) AS stage FROM runs"""
_TOKENS = "sum(input_tokens) AS input_tokens, sum(output_tokens) AS output_tokens"
_TIMES = "avg(duration) AS mean_seconds, max(duration) AS max_seconds"
_CALLS = f"count(*) AS calls, sum(status != 'completed') AS not_completed, {_TIMES}"
# A sub-agent's tokens are in its caller's total.
_RUN_TOKENS = _TOKENS.replace("sum(", "sum(is_top * ")
_IS_TOP = "NOT EXISTS (SELECT 1 FROM runs p WHERE p.run_id = runs.parent_run_id AND p.turns)"
_IS_OUTERMOST = "NOT EXISTS (SELECT 1 FROM runs p WHERE p.run_id = runs.parent_run_id)"
_STATS = {
    "runs": f"""SELECT status, count(*) AS runs, {_TIMES}, {_RUN_TOKENS}
        FROM (SELECT *, {_IS_TOP} AS is_top FROM runs)""",
    "models": f"SELECT model, {_CALLS}, {_TOKENS} FROM model_calls",
    # A call that waits has another row once it goes on.
    "tools": f"""SELECT name AS tool, {_CALLS} FROM tool_calls
        WHERE status NOT IN ('pending', 'held')""",
}
_VERSION_1_HISTORY = """WITH RECURSIVE chain(previous, data, depth) AS (
    SELECT previous, data, 0 FROM messages JOIN runs ON hash = history WHERE run_id = ?
    UNION ALL SELECT m.previous, m.data, depth + 1 FROM messages m JOIN chain c ON hash = c.previous
) SELECT data FROM chain ORDER BY depth DESC"""


class Traces:
    """The runs in a trace database. It never creates the file, and its calls block."""

    def __init__(self, path: str | PathLike[str] = DEFAULT_PATH) -> None:
        self._database = Database(path, TRACES, create=False)

    def runs(
        self, limit: int = 20, *, session_id: str | None = None, status: str | None = None
    ) -> list[dict[str, Any]]:
        """Rows of the `runs` table, the newest first, each with the `stage` that it ended in.

        They are at most `limit`, and only those of this `session_id` and `status`, if given.
        """
        if not isinstance(limit, int) or not 0 < limit < 2**63:
            raise UsageError(f"the limit is a number of runs, at least 1, not {limit!r}")
        tests = ["1"]
        values: list[str] = []
        if session_id is not None:
            tests.append("session_id IN (?, ?)")
            values += well_formed(session_id), alias(session_id)
        if status is not None:
            # The second test lets SQLite use the partial index.
            tests += ["status = ?"] + ["status != 'completed'"] * (status != "completed")
            values.append(well_formed(status))
        query = f"{_RUNS} WHERE {' AND '.join(tests)} ORDER BY started DESC LIMIT ?"
        with self._database.transaction(write=False) as connection:
            return _dicts(connection.execute(query, (*values, limit)))

    def load(self, run: str) -> RecordedRun:
        """A run with its children: by its id or the start of that, or "last" for the newest."""
        with self._database.transaction(write=False) as connection:
            run_id = self._find(connection, well_formed(run))
            load = _Loader(connection, self._database.path)
            runs = nested(list(map(load, erasing.family(connection, "run_id = ?", [run_id]))))
        return next(each for each in runs if each.run_id == run_id)

    def load_session(self, session_id: str) -> list[RecordedRun]:
        """A session's runs, the oldest first. "last" is the latest session, unless it names one."""
        with self._database.transaction(write=False) as connection:
            load = _Loader(connection, self._database.path)
            return nested(list(map(load, self._runs_of(connection, session_id))))

    def _runs_of(self, connection: sqlite3.Connection, session_id: str) -> list[str]:
        run_ids = erasing.runs_of_session(connection, session_id)
        if not run_ids and session_id == LAST:
            for _, newest in _newest(connection, "session_id IS NOT NULL"):
                run_ids = erasing.runs_of_session(connection, newest)
        if not run_ids:
            raise self._no_session(session_id)
        return run_ids

    def _no_session(self, session_id: str) -> UsageError:
        return UsageError(f"{self._database.path} has no session {session_id!r:.80}")

    def events(self, session_id: str | None = None) -> Iterator[tuple[RecordedRun, AgentEvent]]:
        """The events of a session or of all, by time, each with its run. Few are in memory."""
        with self._database.transaction(write=False) as connection:
            runs = connection.execute("SELECT run_id, started FROM runs ORDER BY 2").fetchall()
            if session_id is not None:
                wanted = set(self._runs_of(connection, session_id))
                runs = [run for run in runs if run[0] in wanted]
            load = _Loader(connection, self._database.path)
        due: list[tuple[float, int, int, RecordedRun]] = []  # each run's next event
        for number, (run_id, started) in enumerate([*runs, (None, math.inf)]):
            while due and due[0][0] <= started:
                _, order, place, run = heapq.heappop(due)
                yield run, run.events[place]
                if (place := place + 1) < len(run.events):
                    heapq.heappush(due, (run.events[place].timestamp, order, place, run))
            if run_id is not None:
                with self._database.transaction(write=False):
                    heapq.heappush(due, (started, number, 0, load(run_id)))

    def _find(self, connection: sqlite3.Connection, start: str) -> str:
        query = "SELECT run_id FROM runs WHERE run_id >= ? ORDER BY run_id LIMIT 2"
        found: list[str] = [
            x for (x,) in connection.execute(query, (start,)) if x.startswith(start)
        ]
        if not found and start == LAST:
            found = [run_id for run_id, _ in _newest(connection, "1")]
        if not found or not start:
            raise UsageError(f"{self._database.path} has no run {start!r:.80}")
        if found[1:] and found[0] != start:
            raise UsageError(f"{start!r} is ambiguous: it starts {found[0]} and {found[1]}")
        return found[0]

    def stats(self) -> dict[str, list[dict[str, Any]]]:
        """Counts, times and tokens: of `runs` by status, and of `models` and `tools` by name."""
        with self._database.transaction(write=False) as connection:
            return {
                name: _dicts(connection.execute(f"{query} GROUP BY 1 ORDER BY 2 DESC, 1"))
                for name, query in _STATS.items()
            }

    def prune(self, *, before: float | None = None, keep: int = 0) -> int:
        """Erase the runs whose last event came `before` this Unix time, but for the `keep` newest.

        Returns how many. A run that is kept keeps its sub-agents' runs, which do not count. An
        unfinished run stays until it has had no event for a day.
        """
        if not 0 <= keep < 2**63 or (before is None and not keep):
            raise UsageError("say what to prune: an age, or a number of runs to keep, at least 1")
        with self._database.transaction(write=False) as connection:
            newest = f"SELECT run_id FROM runs WHERE {_IS_OUTERMOST} ORDER BY started DESC LIMIT ?"
            spared = set(erasing.family(connection, f"run_id IN ({newest})", [keep]))
            query = "SELECT run_id, started + duration, status FROM runs ORDER BY started DESC"
            older = (row for row in connection.execute(query) if row[0] not in spared)
            abandoned = time.time() - ABANDONED_AFTER
            doomed = [
                run_id
                for run_id, last, status in older
                if (before is None or last < before) and (status != UNFINISHED or last < abandoned)
            ]
        owners: set[str | None] = {None, erasing.VERSION_1}
        for start in range(0, len(doomed), PRUNED_AT_ONCE):
            with self._database.transaction() as connection:
                own = erasing.drop_runs(connection, doomed[start : start + PRUNED_AT_ONCE])
                erasing.drop_unused(connection, own - owners)
        with self._database.transaction() as connection:  # these two take a look at every run
            erasing.drop_unused(connection, owners)
        self._database.empty_log()
        return len(doomed)

    def delete_session(self, session_id: str) -> int:
        """Erase a session's runs, its sub-agents' too, and return how many there were.

        Raises:
            UsageError: The file has no such session.
            StoreError: A reader keeps copies in SQLite's log. Once that is done, call this again.
        """
        erased = erasing.erase_session(self._database, session_id)
        if erased:
            self._database.rewrite()
        if not self._database.empty_log():
            raise StoreError(
                f"{erased} run(s) are erased, but {self._database.path}-wal has copies of them "
                "while another process reads the file: do this again later"
            )
        if not erased:
            raise self._no_session(session_id)
        return erased

    def close(self) -> None:
        """Close the file."""
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Loader:
    """Gives the run of an id, without its children."""

    def __init__(self, connection: sqlite3.Connection, path: object) -> None:
        parse = lru_cache(REMEMBERED_MESSAGES)(message_in)
        self._connection = connection
        self._path = path
        self._parse = parse
        self._trees = Trees(connection, parse)

    def __call__(self, run_id: str) -> RecordedRun:
        execute, trees = self._connection.execute, self._trees
        batches = execute("SELECT events FROM batches WHERE run_id = ? ORDER BY seq", (run_id,))
        try:
            lines = [data | {"run_id": run_id} for (text,) in batches for data in loads(text)]
            chain = execute(_VERSION_1_HISTORY, (run_id,))
            lines[0]["history"] = tuple(self._parse(text.encode()) for (text,) in chain)
            for line in lines:
                for key, name in line.get("pieces", {}).items():
                    if key in ("history", "request", "messages"):
                        line[key] = trees.messages(name)
                    else:
                        line[key] = loads(trees.text(name))
            return RunReader(self._parse).read(lines)
        except DAMAGE as error:
            raise StoreError(f"run {run_id} in {self._path} is damaged: {error}") from None


def _newest(connection: sqlite3.Connection, test: str) -> list[tuple[str, str]]:
    """The id and session of the newest run that passes a test and began within no other."""
    return connection.execute(
        f"SELECT run_id, session_id FROM runs WHERE {_IS_OUTERMOST} AND {test}"
        " ORDER BY started DESC LIMIT 1"
    ).fetchall()


def _dicts(cursor: sqlite3.Cursor) -> list[dict[str, Any]]:
    names = [column[0] for column in cursor.description]
    return [dict(zip(names, row, strict=True)) for row in cursor]
