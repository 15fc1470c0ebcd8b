import sqlite3
from contextlib import closing

import pytest

from covo_fsm import Agent
from covo_fsm.testing import ScriptedProvider
from covo_fsm.tracing import Tracer, Traces


class Bench:
    """A trace database, its tracer, and ways to fill and read it."""

    def __init__(self, path):
        self.path = path
        self.tracer = Tracer(path)

    def agent(self, script, tracer=None, **options):
        agent = Agent(ScriptedProvider(script), **options)
        agent.subscribe(tracer or self.tracer)
        return agent

    def sql(self, query, *values):
        with closing(sqlite3.connect(self.path, isolation_level=None)) as connection:
            return connection.execute(query, values).fetchall()

    def runs(self):
        """Every run, the oldest first. A sub-agent's is among its caller's children too."""
        with Traces(self.path) as traces:
            return [traces.load(row["run_id"]) for row in reversed(traces.runs(10_000))]

    def session(self, session_id="s"):
        with Traces(self.path) as traces:
            return traces.load_session(session_id)

    def bytes(self):
        return b"".join(file.read_bytes() for file in self.path.parent.glob(f"{self.path.name}*"))


@pytest.fixture
def db(tmp_path):
    bench = Bench(tmp_path / "traces.db")
    yield bench
    bench.tracer.close()
