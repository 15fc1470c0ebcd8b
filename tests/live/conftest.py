import os
import signal
import subprocess
import time
from contextlib import suppress

import httpx
import pytest

from tests.providers.servers import closed_port
from tests.support import shared

LONGEST_START = 1800  # seconds; the first start installs the server and converts the model


def pytest_collection_modifyitems(items):
    for item in items:
        if "local_model" in item.fixturenames:  # the fixture keeps its own, longer, time
            item.add_marker(pytest.mark.timeout(300, func_only=True))
    items.sort(key=lambda item: item.name != "test_the_demo_calls_a_tool_and_answers")


def is_healthy(address):
    with suppress(httpx.TransportError):
        return httpx.get(f"{address}/health", trust_env=False).status_code == 200
    return False


@pytest.fixture(scope="session")
def local_model(tmp_path_factory):
    """The base URL of a real model, which llama.cpp serves on loopback until the tests end."""
    script, log = shared("local-model/serve"), tmp_path_factory.mktemp("model") / "log"
    with closed_port() as port:
        address = f"http://127.0.0.1:{port}"
    with log.open("w") as out:
        server = subprocess.Popen([script, str(port)], stdout=out, stderr=out, process_group=0)
    try:
        deadline = time.monotonic() + LONGEST_START
        while not is_healthy(address):
            if server.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"the local model did not start:\n{log.read_text()[-4000:]}")
            time.sleep(0.2)
        yield f"{address}/v1"
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)  # with any installer that it is waiting for
        server.wait()
