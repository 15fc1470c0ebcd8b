"""Connecting to PostgreSQL, and running one statement there."""

import asyncio
import re
from collections.abc import Generator
from contextlib import suppress
from operator import itemgetter
from typing import Any

from covo_fsm._support.callbacks import Source, fresh
from covo_fsm._support.extras import needs
from covo_fsm._support.forks import no_fork
from covo_fsm.errors import UsageError, describe

with needs("postgres"):
    import psycopg
    from psycopg.adapt import PyFormat, Transformer
    from psycopg.conninfo import conninfo_to_dict
    from psycopg.pq import ExecStatus, Format
    from psycopg.pq.abc import PGresult
    from psycopg.waiting import Wait

SILENCE_SECONDS = 10.0
# Without these, a server that vanishes from the network is waited for as long as TCP likes.
DEFAULTS = {
    "fallback_application_name": "covo-fsm",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": "10000",
}
# These last for one transaction, since a pooler may give the next to another server connection.
# The server gives up on a lock before we give up on the server, so no statement is left queued.
SETTINGS = b"""
    SELECT set_config('lock_timeout', '5s', true),
    CASE current_setting('synchronous_commit')
        WHEN 'off' THEN set_config('synchronous_commit', 'on', true)
    END
"""
# With an "@" or "/" in its password, a URL is misread: part of the password becomes the host.
SOUND_URL = re.compile(r"postgres(ql)?://([^@/]*@)?[^@]*")


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """A connection that leaves nothing on the server between two statements."""

    schema: str

    @no_fork()
    def run(self, statement: str, **values: Any) -> list[Any]:
        """Run a statement in a transaction of its own, and give the first column of its rows.

        In it, `$schema` is the store's schema and `$name` one of `values`. After an error, close
        the connection.
        """
        places = {name: f"${number}" for number, name in enumerate(values, 1)}
        places["schema"] = f'"{self.schema}"'
        text = re.sub(r"\$(\w+)", lambda found: places[found[1]], statement).encode()
        codec = Transformer(self)
        data = codec.dump_sequence(list(values.values()), [PyFormat.BINARY] * len(values))

        # libpq sends all of this at once. psycopg's own pipeline would send COMMIT apart, and a
        # process that froze just before would keep its locks.
        self.pgconn.enter_pipeline_mode()
        send = self.pgconn.send_query_params
        send(b"BEGIN ISOLATION LEVEL READ COMMITTED", None)
        send(SETTINGS, None)
        send(text, data, codec.types, codec.formats, Format.BINARY)
        send(b"COMMIT", None)
        self.pgconn.pipeline_sync()

        _, _, rows, _ = self.wait(self._results(), interval=SILENCE_SECONDS)
        codec.set_pgresult(rows)
        return codec.load_rows(0, rows.ntuples, itemgetter(0))

    def _results(self) -> Generator[Wait, int, list[PGresult]]:
        """Yields what to wait for on the socket, and is sent 0 if that did not come in time."""
        results: list[PGresult] = []
        while True:
            while (unsent := self.pgconn.flush()) or self.pgconn.is_busy():
                # A frozen server enforces no timeout, and passes keepalives.
                if not (yield Wait.RW if unsent else Wait.R):
                    raise psycopg.OperationalError(f"no answer for {SILENCE_SECONDS:g} s")
                self.pgconn.consume_input()
            if (result := self.pgconn.get_result()) is None:  # between two statements
                continue
            if result.status == ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
            if result.status == ExecStatus.PIPELINE_SYNC:
                return results
            results.append(result)

    @no_fork()
    def close(self) -> None:
        """Close the connection."""
        super().close()

    def __del__(self, *_: Any) -> None:
        pass  # psycopg would warn at exit; libpq closes the socket, in the process that opened it


class Server:
    """Where a store's tables are."""

    def __init__(self, conninfo: Source[str], schema: str) -> None:
        self._conninfo = conninfo
        self._parameters = None if callable(conninfo) else _parsed(conninfo)
        self._schema = schema
        self.was_reached = False

    @property
    def name(self) -> str:
        """Its address, with nothing secret."""
        known = self._parameters or {}
        return " ".join(f"{key}={known[key]}" for key in ("host", "port", "dbname") if key in known)

    def connect(self, loop: asyncio.AbstractEventLoop) -> Connection:
        """Blocks. A connection string that is a function is asked on `loop`, the caller's."""
        if callable(self._conninfo):
            self._ask(loop)
        if self._parameters is None:
            raise psycopg.OperationalError(f"no connection string for {SILENCE_SECONDS:g} s")
        with no_fork():
            db = Connection.connect(**self._parameters, autocommit=True)
        db.schema = self._schema
        self.was_reached = True
        return db

    def _ask(self, loop: asyncio.AbstractEventLoop) -> None:
        """With no answer the last one stands: a lease must be renewed though a loop is blocked."""
        if not loop.is_running():
            return
        answer = asyncio.run_coroutine_threadsafe(fresh(self._conninfo), loop)
        try:
            self._parameters = _parsed(answer.result(SILENCE_SECONDS))
        except Exception as error:
            if not (isinstance(error, TimeoutError) and answer.cancel()):
                raise psycopg.OperationalError(f"no connection string: {describe(error)}") from None


def _parsed(conninfo: str) -> dict[str, Any]:
    # psycopg's own errors may quote the password.
    with suppress(psycopg.Error, AttributeError, TypeError, UnicodeError):
        if not conninfo.startswith("postgres") or SOUND_URL.fullmatch(conninfo):
            given = conninfo_to_dict(conninfo)
            if "," in str(given.get("host")):  # or a failover would leave us on the demoted one
                given.setdefault("target_session_attrs", "read-write")
            return DEFAULTS | given
    raise UsageError(
        'the connection string must be "postgresql://user:password@host/database", with any '
        '"@", "/" or "%" in its parts percent-encoded, or "host=... dbname=..."'
    )
