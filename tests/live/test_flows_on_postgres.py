"""The oracle of flows and rules, on a real PostgreSQL server."""

import asyncio

import pytest
from hypothesis import given

from covo_fsm.stores import PostgresStore
from tests.flows.stories import cases, play
from tests.live.postgres import running_postgres

pytestmark = pytest.mark.live


def test_the_engine_agrees_with_the_oracle():
    @given(cases)
    def agrees(case):
        runner.run(play(*case, store))

    with running_postgres() as server, asyncio.Runner() as runner:
        store = PostgresStore(server.url)
        try:
            agrees()
        finally:
            runner.run(store.aclose())
