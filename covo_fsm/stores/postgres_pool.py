"""Connections to PostgreSQL that the threads and event loops of one process share.

Each connection has a thread of its own, so the pool belongs to no event loop.

`psycopg_pool` does not fit: it connects in the background and only logs why it could not, so a
wrong password would reach the caller as a timeout. It would also leave us the threads and retries.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import inf
from time import monotonic
from typing import TypeVar

from covo_fsm._support.extras import needs
from covo_fsm._support.worker import Worker
from covo_fsm.errors import StoreError
from covo_fsm.stores.postgres_connection import Connection, Server
from covo_fsm.stores.postgres_tables import require_tables

with needs("postgres"):
    import psycopg

T = TypeVar("T")
Work = Callable[[Connection], T]

OUTAGE_SECONDS = 30.0
RETRY_SECONDS = 0.2
IDLE_SECONDS = 60.0
# The server is away, short of something or locked; or a failover has left it read-only.
MAY_PASS = psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction


class Link:
    """One connection for one thread. It is made at first use, and again after any failure."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._db: Connection | None = None
        self._cause = ""
        self._last_away = -inf

    def run(
        self, work: Work[T], loop: asyncio.AbstractEventLoop, deadline: float, stop: threading.Event
    ) -> T:
        """Do work that is safe to repeat, and repeat it while the fault is one that may pass."""
        while self._last_away < deadline:  # which may have passed in the queue
            try:
                return work(self._db or self._connect(loop))
            except psycopg.Error as error:
                self.close()
                # Only its text is kept: the error refers to the connection and its password.
                self._cause = " ".join((error.diag.message_primary or str(error)).split())
                if not (self._server.was_reached and isinstance(error, MAY_PASS)):
                    break
            self._last_away = monotonic()
            if self._last_away < deadline and stop.wait(RETRY_SECONDS):
                break
        where = f" ({self._server.name})" if self._server.name else ""
        raise StoreError(f"PostgreSQL{where}: {self._cause}")

    def _connect(self, loop: asyncio.AbstractEventLoop) -> Connection:
        db = self._server.connect(loop)
        try:
            require_tables(db)
        except BaseException:
            db.close()
            raise
        self._db = db
        return db

    @property
    def is_open(self) -> bool:
        """Whether it has a connection now."""
        return self._db is not None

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


class Pool:
    """Up to `size` connections. Work goes to the first that has the least."""

    def __init__(self, server: Server, size: int) -> None:
        self._lanes = [_Lane(server) for _ in range(size)]

    async def call(self, work: Work[T]) -> T:
        """Wait for work. If the caller is cancelled, it may still be done."""
        with self._booked(work, OUTAGE_SECONDS) as (worker, job):
            return await worker.call(job)

    async def finish(self, work: Work[T], *, patient: bool = True) -> T:
        """Wait for work to its end. A cancellation is put off until the next wait."""
        with self._booked(work, OUTAGE_SECONDS if patient else 0) as (worker, job):
            return await worker.finish(job)

    @contextmanager
    def _booked(self, work: Work[T], seconds: float) -> Iterator[tuple[Worker, Callable[[], T]]]:
        lane, left = min(self._lanes, key=lambda lane: len(lane.waiting)), threading.Event()
        lane.was_used = True
        lane.waiting.add(left)
        loop = asyncio.get_running_loop()
        try:
            yield lane.worker, partial(lane.link.run, work, loop, monotonic() + seconds, left)
        finally:
            lane.waiting.discard(left)
            left.set()

    @property
    def is_open(self) -> bool:
        """Whether it has any connection now."""
        return any(lane.link.is_open for lane in self._lanes)

    def close_soon(self) -> None:
        """Have the threads close their connections and end. A finalizer may call this."""
        for lane in self._lanes:
            lane.was_used = False
            lane.worker.tick_now()

    async def aclose(self) -> None:
        """Close the connections, once their work is done. More work opens them again."""
        for lane in self._lanes:
            if lane.worker.is_running:
                await lane.worker.finish(lane.link.close)
        self.close_soon()
