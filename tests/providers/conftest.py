import asyncio

import pytest

from tests.providers.servers import Server
from tests.providers.standins.hosted import Hosted


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds that retries asked to wait. None of them is really waited."""
    asked, sleep = [], asyncio.sleep

    async def note(seconds):
        if seconds:
            asked.append(seconds)
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", note)
    return asked


@pytest.fixture
def serve():
    """Starts a `Server`, which stops when the test ends."""
    servers = []

    def start(*answers, **options):
        servers.append(Server(*answers, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def hosted(monkeypatch):
    """Stand-ins for the hosted services. A test fails if one refused a request unexpectedly."""
    services = Hosted(monkeypatch)
    yield services
    assert services.refused == []
