"""A SQLite file of ours: private, versioned, in WAL mode, and safe between processes and forks."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from covo_fsm._support.log import log
from covo_fsm._support.process import around_fork
from covo_fsm.errors import StoreError, UsageError

BUSY_SECONDS = 60.0
EMPTY_LOG_SECONDS = 1.0  # every writer waits while the log is emptied


class Format(NamedTuple):
    """A kind of file. SQLite's header holds its `application_id` and its `version`.

    `migrations` has a function for each earlier version, from 1 on, that brings it to the next.
    """

    name: str
    application_id: int
    version: int
    schema: tuple[str, ...]
    synchronous: str = "FULL"
    migrations: tuple[Callable[[sqlite3.Connection], None], ...] = ()


class Database:
    """One connection, opened at first use, for one thread at a time. Its calls block."""

    def __init__(self, path: str | PathLike[str], format: Format, create: bool = True) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise UsageError(f"a {format.name} needs the path of a file")
        self.path = Path(os.path.expanduser(path)).absolute()
        self._format = format
        self._create = create
        self._lock = threading.RLock()
        self._open: list[sqlite3.Connection] = []
        weakref.finalize(self, _close, self._lock, self._open)
        with _databases_lock:
            _databases.add(self)

    @contextmanager
    def transaction(self, write: bool = True) -> Iterator[sqlite3.Connection]:
        """All of the block or none. Raises `StoreError` for whatever goes wrong with the file."""
        with self._lock:
            try:
                if self._open and self._has_lost_its_file():
                    self.close()
                connection = self._open[0] if self._open else self._connect()
                with connection:
                    # A writer takes the lock first: one that upgrades later is refused, not queued.
                    connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                    yield connection
            except (sqlite3.Error, OSError) as error:
                problem = getattr(error, "strerror", None) or error
                raise StoreError(
                    f"cannot use the {self._format.name} {self.path}: {problem}"
                ) from None

    def empty_log(self, *, wait: bool = True) -> bool:
        """Remove the log's copies of deleted rows. False if another connection still uses it."""
        seconds = EMPTY_LOG_SECONDS if wait else 0
        with self._lock, suppress(sqlite3.Error), closing(self._link(seconds)) as link:
            is_busy, _, _ = link.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            return not is_busy
        return True

    def rewrite(self) -> None:
        """Build the file anew. SQLite leaves stray copies of rows that it moves between pages."""
        with self.transaction(write=False) as connection:
            connection.execute("COMMIT")
            connection.execute("VACUUM")

    def close(self) -> None:
        """Close the connection. The next transaction opens it again."""
        _close(self._lock, self._open)

    def _has_lost_its_file(self) -> bool:
        """SQLite would go on writing to a file that has been deleted, and that no one can read."""
        with suppress(FileNotFoundError):
            if os.path.samestat(self._file, os.stat(self.path)):
                return False
        log.warning("%s has been deleted or replaced, so it is opened anew", self.path)
        return True

    def _link(self, timeout: float, mode: str = "rw") -> sqlite3.Connection:
        return sqlite3.connect(
            f"{self.path.as_uri()}?mode={mode}",
            uri=True,
            timeout=timeout,
            isolation_level=None,
            check_same_thread=False,
        )

    def _connect(self) -> sqlite3.Connection:
        # Closing a descriptor drops the process's locks on the file, so no thread may have any yet.
        with _creating, suppress(FileExistsError):
            if self._create:  # SQLite gives its side files the same mode
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        self._file = self.path.stat()  # its error names the cause, and SQLite's does not
        if self._create and not os.access(self.path, os.W_OK):
            # SQLite would leave read-only side files, which fail every write after a chmod too.
            raise PermissionError("the file is read-only")
        if os.path.exists(f"{self.path.resolve()}-wal"):
            # A connection that can write folds the log into the file as it closes, ours or not.
            with closing(self._link(BUSY_SECONDS, "ro")) as reader:
                self._version(reader)
        connection = self._link(BUSY_SECONDS)
        try:
            if not (version := self._version(connection)):
                self._set_up(connection)
            for pragma in (
                f"synchronous = {self._format.synchronous}",
                "secure_delete = ON",
                "wal_autocheckpoint = 256",
                "journal_size_limit = 2097152",
            ):
                connection.execute(f"PRAGMA {pragma}")
            if version != self._format.version:
                self._bring_up_to_date(connection)
        except BaseException:
            connection.close()
            raise
        self._open.append(connection)
        return connection

    def _version(self, connection: sqlite3.Connection) -> int:
        """The file's version, or 0 if it has nothing in it yet. Raises unless we can read it."""
        ours = self._format
        application_id, version, tables = connection.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        # SQLite takes a file of one byte for an empty database.
        blank = not (application_id or version or tables) and self.path.stat().st_size != 1
        if application_id != ours.application_id and not (blank and self._create):
            raise StoreError(f"{self.path} is not a covo-fsm {ours.name}; it was left as it is")
        if not blank and not 1 <= version <= ours.version:
            raise StoreError(
                f"{self.path} has format {version}, and this covo-fsm reads {ours.version}: "
                "upgrade covo-fsm"
            )
        return int(version)

    def _set_up(self, connection: sqlite3.Connection) -> None:
        self.path.chmod(0o600)  # in case someone made the empty file for us
        connection.execute("PRAGMA page_size = 8192")  # wastes less around rows of a few kilobytes
        deadline = time.monotonic() + BUSY_SECONDS
        while True:  # of all statements, this one does not wait for the lock by itself
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:
                if "locked" not in str(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def _bring_up_to_date(self, connection: sqlite3.Connection) -> None:
        """In one transaction, so a crash leaves the file as it was."""
        ours = self._format
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            if version := self._version(connection):  # another process may have got there first
                for migrate in ours.migrations[version - 1 :]:
                    migrate(connection)
            else:
                for statement in ours.schema:
                    connection.execute(statement)
            connection.execute(f"PRAGMA application_id = {ours.application_id}")
            connection.execute(f"PRAGMA user_version = {ours.version}")


def _close(lock: threading.RLock, connections: list[sqlite3.Connection]) -> None:
    with lock:
        while connections:
            connections.pop().close()


_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
_databases_lock = threading.RLock()
_creating = threading.Lock()
_forking: list[Database] = []


def _before_fork() -> None:
    # A child that inherits a connection believes that it holds its parent's file locks.
    _databases_lock.acquire()
    for database in list(_databases):
        database._lock.acquire()
        _forking.append(database)
        database.close()


def _after_fork() -> None:
    while _forking:
        _forking.pop()._lock.release()
    _databases_lock.release()


around_fork(_before_fork, _after_fork)
