"""Sessions in a SQLite file that the processes of one machine may share."""

import os
import platform
import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from os import PathLike
from weakref import WeakValueDictionary

from covo_fsm._support.log import log
from covo_fsm._support.sqlite import Database, Format
from covo_fsm.errors import SessionBusy, StoreError
from covo_fsm.stores.worker import Worker

LEASE_SECONDS = 20.0
RENEW_SECONDS = 4.0

# A row's key is its session's number times SPAN, plus its place in the session. So a session
# is one range of keys, and a commit touches no index.
SPAN = 2**32
# Records are cut into rows this long, because rows of half a page would leave half the file empty.
PIECE = 1024
FORMAT = Format(
    "session store",
    application_id=int.from_bytes(b"CoSe"),
    version=1,
    schema=(
        """CREATE TABLE sessions (
            id BLOB PRIMARY KEY,
            start INTEGER,  -- the key of its last checkpoint; NULL until it has records
            holder TEXT, host TEXT, pid INTEGER, expires REAL  -- the lease, while a run has one
        ) WITHOUT ROWID""",
        """CREATE TABLE records (
            key INTEGER PRIMARY KEY,
            piece BLOB NOT NULL,
            more INTEGER NOT NULL  -- whether the record goes on in the next row
        )""",
    ),
)

Row = tuple[bytes, bool]

_held: "WeakValueDictionary[str, _SQLiteJournal]" = WeakValueDictionary()  # in this process


def _host() -> str:
    """The space in which this process's id means something."""
    with suppress(OSError):
        return f"{platform.node()}:{os.stat('/proc/self/ns/pid').st_ino}"
    return platform.node()


def _is_held(holder: str | None, host: str, pid: int, expires: float) -> bool:
    if holder is None:
        return False
    if host == _host() and pid == os.getpid():
        return holder in _held
    if host == _host() and os.name == "posix":  # then a death need not be waited out
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
    return expires > time.time()


def _key(session_id: str) -> bytes:
    return session_id.encode(errors="surrogatepass")


class SQLiteStore:
    """A durable store. The file is made at first use, and all its I/O is on a thread of its own."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self._database = Database(path, FORMAT)
        self._worker = Worker(self._renew_leases, RENEW_SECONDS)
        self.path = self._database.path

    async def open(self, session_id: str) -> "_SQLiteJournal":
        """Hold a session."""
        journal = _SQLiteJournal(self, session_id)
        try:
            await self._worker.call(journal.take)
        except BaseException as error:
            if not isinstance(error, Exception):  # cancelled, and the lease may be taken even so
                await journal.close()
            raise
        return journal

    async def read(self, session_id: str, *, superseded: bool = False) -> Sequence[bytes]:
        """A session's records."""

        def read() -> list[bytes]:
            with self._database.transaction(write=False) as db:
                query = "SELECT start FROM sessions WHERE id = ?"
                (start,) = db.execute(query, [_key(session_id)]).fetchone() or [None]
                return _joined(_rows(db, start - start % SPAN if start and superseded else start))

        return await self._worker.call(read)

    async def delete(self, session_id: str) -> None:
        """Erase a session."""

        def delete() -> None:
            with self._database.transaction() as db:
                if start := _start_if_free(db, session_id):
                    first = start - start % SPAN
                    db.execute(
                        "DELETE FROM records WHERE key >= ? AND key < ?", [first, first + SPAN]
                    )
                db.execute("DELETE FROM sessions WHERE id = ?", [_key(session_id)])
            self._database.empty_log()

        await self._worker.call(delete)

    async def sessions(self) -> list[str]:
        """The ids of all sessions."""

        def sessions() -> list[str]:
            with self._database.transaction(write=False) as db:
                rows = db.execute("SELECT id FROM sessions WHERE start IS NOT NULL")
                return sorted(id.decode(errors="surrogatepass") for (id,) in rows)

        return await self._worker.call(sessions)

    async def aclose(self) -> None:
        """Close the file. It is opened again if the store is used again."""

        def close() -> None:
            self._database.close()
            self._worker.tick_now()

        await self._worker.finish(close)

    def _renew_leases(self) -> bool:
        """Returns whether there are any."""
        journals = [ref() for ref in _held.valuerefs()]
        mine = [j for j in journals if j and j.store is self and not j._is_inherited]
        if mine:
            try:
                with self._database.transaction() as db:
                    db.executemany(
                        "UPDATE sessions SET expires = ? WHERE id = ? AND holder = ?",
                        [(time.time() + LEASE_SECONDS, j.key, j.holder) for j in mine],
                    )
            except StoreError as error:  # a run that loses its lease learns so as it writes
                log.warning("could not renew session leases: %s", error)
        return bool(mine)


def _start_if_free(db: sqlite3.Connection, session_id: str) -> int | None:
    query = "SELECT start, holder, host, pid, expires FROM sessions WHERE id = ?"
    row = db.execute(query, [_key(session_id)]).fetchone()
    if row and _is_held(*row[1:]):
        raise SessionBusy(f"session {session_id!r} has a run in progress")
    start: int | None = row and row[0]
    return start


def _rows(db: sqlite3.Connection, start: int | None) -> list[Row]:
    if start is None:
        return []
    query = "SELECT CAST(piece AS BLOB), more FROM records WHERE key >= ? AND key < ? ORDER BY key"
    return db.execute(query, [start, start - start % SPAN + SPAN]).fetchall()


def _cut(records: Sequence[bytes]) -> list[Row]:
    return [
        (record[at : at + PIECE], at + PIECE < len(record))
        for record in records
        for at in range(0, len(record) or 1, PIECE)
    ]


def _joined(rows: list[Row]) -> list[bytes]:
    records, pieces = [], []
    for piece, more in rows:
        pieces.append(piece)
        if not more:
            records.append(b"".join(pieces))
            pieces.clear()
    return records


class _SQLiteJournal:
    def __init__(self, store: SQLiteStore, session_id: str) -> None:
        self.store = store
        self.session_id = session_id
        self.key = _key(session_id)
        self.holder = os.urandom(16).hex()
        self.pid = os.getpid()
        self.records: Sequence[bytes] = ()
        self._next: int | None = None

    @property
    def _is_inherited(self) -> bool:
        """After a fork, the session stays with the parent."""
        return self.pid != os.getpid()

    def take(self) -> None:
        try:
            with self.store._database.transaction() as db:
                start = _start_if_free(db, self.session_id)
                lease = self.holder, _host(), self.pid, time.time() + LEASE_SECONDS
                db.execute(
                    "REPLACE INTO sessions VALUES (?, ?, ?, ?, ?, ?)", [self.key, start, *lease]
                )
                rows = _rows(db, start)
                self.records, self._next = _joined(rows), start and start + len(rows)
                _held[self.holder] = self
        except BaseException:
            _held.pop(self.holder, None)
            raise

    async def append(self, records: Sequence[bytes], *, checkpoint: bool = False) -> None:
        await self.store._worker.finish(partial(self._append, records, checkpoint))

    def _append(self, records: Sequence[bytes], checkpoint: bool) -> None:
        with self.store._database.transaction() as db:
            query = "SELECT 1 FROM sessions WHERE id = ? AND holder = ?"
            if self._is_inherited or not db.execute(query, [self.key, self.holder]).fetchone():
                raise StoreError(f"session {self.session_id!r} is no longer held by this run")
            if not records:
                return
            first = self._next
            if first is None:
                (last,) = db.execute("SELECT coalesce(max(key), 0) FROM records").fetchone()
                first = last - last % SPAN + SPAN
            if checkpoint or self._next is None:
                db.execute("UPDATE sessions SET start = ? WHERE id = ?", [first, self.key])
            rows = [(key, *row) for key, row in enumerate(_cut(records), first)]
            db.executemany("INSERT INTO records VALUES (?, ?, ?)", rows)
        self._next = first + len(rows)

    async def close(self) -> None:
        await self.store._worker.finish(self._release)

    def _release(self) -> None:
        if _held.pop(self.holder, None) is None or self._is_inherited:
            return
        # If this fails, the lease runs out by itself; the run's own outcome matters more.
        with suppress(StoreError), self.store._database.transaction() as db:
            mine = "WHERE id = ? AND holder = ?", [self.key, self.holder]
            db.execute(f"DELETE FROM sessions {mine[0]} AND start IS NULL", mine[1])
            db.execute(f"UPDATE sessions SET holder = NULL, host = NULL {mine[0]}", mine[1])
