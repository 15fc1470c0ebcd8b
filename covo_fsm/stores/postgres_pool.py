"""Connections to PostgreSQL that any thread, event loop or forked process may share.

Each connection has a thread of its own, so the pool belongs to no event loop.

`psycopg_pool` does not fit: it connects in the background and only logs why it could not, so a
wrong password would reach the caller as a timeout, and it takes no notice of a fork.
"""

import os
import re
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from math import inf
from time import monotonic
from typing import Any, TypeVar

from covo_fsm._support.extras import needs
from covo_fsm.errors import StoreError, UsageError
from covo_fsm.stores.worker import Worker

with needs("postgres"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

T = TypeVar("T")

OUTAGE_SECONDS = 30.0
SILENCE_SECONDS = 10.0
RETRY_SECONDS = 0.2
IDLE_SECONDS = 60.0
# Without these, a server that vanishes from the network is waited for as long as TCP likes.
DEFAULTS = {
    "fallback_application_name": "covo-fsm",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": "10000",
}
# The server gives up on a lock before we give up on the server, so no statement is left queued.
SETTINGS = """
    SET default_transaction_isolation = 'read committed';
    SET lock_timeout = '5s';
    SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off'
"""
# With an "@" or "/" in its password, a URL is misread: part of the password becomes the host.
SOUND_URL = re.compile(r"postgres(ql)?://([^@/]*@)?[^@]*")


def _until_silent(steps: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
    """Watch one exchange. psycopg sends in what the socket is ready for, or 0 after each 0.1 s."""
    ready, last_heard = None, monotonic()
    while True:
        try:
            wanted = steps.send(ready)
        except StopIteration as end:
            result: T = end.value
            return result
        if ready:
            last_heard = monotonic()
        elif monotonic() - last_heard > SILENCE_SECONDS:
            raise TimeoutError
        ready = yield wanted


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """One that may be dropped while open, as the child of a fork must do with its parent's."""

    def wait(self, gen: Generator[Any, Any, T], *args: Any, **options: Any) -> T:
        """Hang up on a silent server. A frozen one enforces no timeout, and passes keepalives."""
        try:
            return super().wait(_until_silent(gen), *args, **options)
        except TimeoutError:
            self.pgconn.finish()  # unlike `close`, this leaves it `broken`
            raise psycopg.OperationalError(f"no answer for {SILENCE_SECONDS:g} s") from None

    def __del__(self, *_: Any) -> None:
        pass  # libpq's own object closes the socket, in the process that opened it


class Server:
    """Where to connect, and what to do first with each new connection."""

    def __init__(self, conninfo: str, prepare: Callable[[Connection], None]) -> None:
        self._parameters: dict[str, Any] = DEFAULTS | _parsed(conninfo)
        self._prepare = prepare
        self.was_reached = False
        shown = (key for key in ("host", "port", "dbname") if key in self._parameters)
        self.name = " ".join(f"{key}={self._parameters[key]}" for key in shown)

    def connect(self) -> Connection:
        """A connection on which each statement is a transaction."""
        return Connection.connect(**self._parameters, autocommit=True)

    def prepare(self, db: Connection) -> None:
        """Make a new connection fit for use."""
        self.was_reached = True
        db.execute(SETTINGS)
        self._prepare(db)


def _parsed(conninfo: str) -> dict[str, Any]:
    try:
        if not conninfo.startswith("postgres") or SOUND_URL.fullmatch(conninfo):
            return conninfo_to_dict(conninfo)
    except (psycopg.Error, AttributeError, TypeError, UnicodeError):
        pass  # its text may quote the password
    raise UsageError(
        'the connection string must be "postgresql://user:password@host/database", with any '
        '"@", "/" or "%" in its parts percent-encoded, or "host=... dbname=..."'
    )


class Link:
    """One connection for one thread. It is made at first use, and again after any failure."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._db: Connection | None = None
        self._cause = ""
        self._last_away = -inf

    def run(self, work: Callable[[Connection], T], deadline: float, stop: threading.Event) -> T:
        """Do work that is safe to repeat, and repeat it while the server is away or locked."""
        while self._last_away < deadline:  # which may have passed in the queue
            db, self._db = self._db, None
            try:
                if db is None:
                    self._server.prepare(db := self._server.connect())
                self._db = db
                return work(db)
            except psycopg.Error as error:
                # Only its text is kept: the error refers to the connection and its password.
                self._cause = " ".join((error.diag.message_primary or str(error)).split())
                self._db = None
                is_away = self._server.was_reached if db is None else db.broken
                if not (is_away or isinstance(error, psycopg.errors.LockNotAvailable)):
                    break
            finally:
                if db is not None and self._db is None:
                    db.close()
            self._last_away = monotonic()
            if self._last_away < deadline and stop.wait(RETRY_SECONDS):
                break
        raise StoreError(f"PostgreSQL ({self._server.name}): {self._cause}")

    def close(self) -> None:
        """Close the connection, if there is one."""
        if self._db is not None:
            self._db.close()
            self._db = None


class _Lane:
    """A link and its thread. Both end after a while with no work."""

    def __init__(self, server: Server) -> None:
        self.link = Link(server)
        self.worker = Worker(self._close_if_idle, IDLE_SECONDS)
        self.waiting: set[threading.Event] = set()
        self.was_used = False

    def _close_if_idle(self) -> bool:
        was_used, self.was_used = self.was_used, False
        if not was_used:
            self.link.close()
        return was_used

    def close(self) -> None:
        self.was_used = False
        self.link.close()
        self.worker.tick_now()


class Pool:
    """Up to `size` connections, of one process. Work goes to the first that has the least."""

    def __init__(self, server: Server, size: int) -> None:
        self.pid = os.getpid()
        self._lanes = [_Lane(server) for _ in range(size)]
        self._started: set[_Lane] = set()

    async def call(self, work: Callable[[Connection], T]) -> T:
        """Wait for work. If the caller is cancelled, it may still be done."""
        with self._booked(work, OUTAGE_SECONDS) as (worker, job):
            return await worker.call(job)

    async def finish(self, work: Callable[[Connection], T], *, patient: bool = True) -> T:
        """Wait for work to its end. A cancellation is put off until the next wait."""
        with self._booked(work, OUTAGE_SECONDS if patient else 0) as (worker, job):
            return await worker.finish(job)

    @contextmanager
    def _booked(
        self, work: Callable[[Connection], T], seconds: float
    ) -> Iterator[tuple[Worker, Callable[[], T]]]:
        lane, left = min(self._lanes, key=lambda lane: len(lane.waiting)), threading.Event()
        self._started.add(lane)
        lane.was_used = True
        lane.waiting.add(left)
        try:
            yield lane.worker, partial(lane.link.run, work, monotonic() + seconds, left)
        finally:
            lane.waiting.discard(left)
            left.set()

    async def aclose(self) -> None:
        """Close the connections, once their work is done. More work opens them again."""
        lanes = list(self._started)
        self._started.difference_update(lanes)
        for lane in lanes:
            await lane.worker.finish(lane.close)
