"""A real PostgreSQL server on loopback, PgBouncer, and a relay that loses its answers."""

import os
import select
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

from tests.providers.servers import closed_port

PASSWORD = "correct-horse-battery"


def _programs():
    """Debian keeps them off the path."""
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=""
    )
    assert found, "the live tests need PostgreSQL: apt-get install postgresql"
    return Path(found).resolve().parent


class Postgres:
    def __init__(self, folder):
        self.folder, self.data = folder, folder / "data"
        self.user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        with closed_port() as self.port:
            self.url = self.url_on(self.port)
        (folder / "password").write_text(PASSWORD)
        if self.user:
            for path in folder, folder / "password":
                shutil.chown(path, self.user)
        self._run(
            "initdb", "-N", "-U", "covo", "-A", "scram-sha-256", "--pwfile=password", "-EUTF8"
        )

    def url_on(self, port):
        return f"postgresql://covo:{PASSWORD}@127.0.0.1:{port}/postgres"

    def _run(self, program, *arguments):
        command = [_programs() / program, "-D", self.data, *arguments]
        done = subprocess.run(command, cwd=self.folder, user=self.user, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()

    def start(self):
        # With defaults that the store must not inherit.
        options = "-c synchronous_commit=off -c default_transaction_isolation=serializable"
        options += f" -h 127.0.0.1 -p {self.port} -k ''"
        self._run("pg_ctl", "-w", "-l", "log", "-o", options, "start")

    def stop(self, mode="immediate"):
        """By default as in a crash: with no checkpoint, and no word to the clients."""
        self._run("pg_ctl", "-w", "-m", mode, "stop")

    @contextmanager
    def away(self, mode="immediate"):
        self.stop(mode)
        try:
            yield
        finally:
            self.start()

    def demote(self):
        """Restart as a standby, which is read-only until `promote`."""
        with self.away("fast"):
            (self.data / "standby.signal").touch()

    def promote(self):
        self._run("pg_ctl", "-w", "promote")

    def sql(self, query, *values):
        with psycopg.connect(self.url, autocommit=True) as db:
            cursor = db.execute(query, values or None)
            return cursor.fetchall() if cursor.description else None

    def load(self, dump):
        command = [_programs() / "psql", "-X", "-v", "ON_ERROR_STOP=1", "-f", dump, self.url]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


@contextmanager
def running_postgres():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is closed to other users
        server = Postgres(Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def pgbouncer(server):
    """The URL of a PgBouncer in transaction mode, with three connections to the server."""
    program = shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")
    assert program, "the live tests need PgBouncer: apt-get install pgbouncer"
    with closed_port() as port:
        url = server.url_on(port)
    (server.folder / "users").write_text(f'"covo" "{PASSWORD}"\n')
    (server.folder / "pgbouncer.ini").write_text(f"""
[databases]
postgres = host=127.0.0.1 port={server.port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users
pool_mode = transaction
default_pool_size = 3
""")
    command = [program, "--quiet", "pgbouncer.ini"]
    with subprocess.Popen(command, cwd=server.folder, user=server.user) as process:
        try:
            while True:
                assert process.poll() is None, "PgBouncer did not start"
                with suppress(psycopg.OperationalError), psycopg.connect(url):
                    break
                time.sleep(0.01)
            yield url
        finally:
            process.kill()


@contextmanager
def relay(server, cut):
    """The URL of a relay, which hangs up in place of passing on data if `cut(data, is_answer)`."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", server.port)) as far, suppress(OSError):
                other = {self.request: far, far: self.request}
                while True:
                    source = select.select(list(other), [], [])[0][0]
                    if not (data := source.recv(2**16)) or cut(data, source is far):
                        return
                    other[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as near:
        near.daemon_threads = True
        threading.Thread(target=near.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.url_on(near.server_address[1])
        finally:
            near.shutdown()
