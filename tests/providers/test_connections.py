"""Connections across runs, loops, threads and processes, and what is left after them."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import httpx2
import pytest

from covo_fsm import Agent, ProviderError
from covo_fsm.providers import OpenAIChat
from tests.providers.mocks import OK, delta, sse
from tests.providers.servers import PATIENCE, raw, reply, stall

STARTED = sse(delta(content="Hel"))


def agent_of(server, **options):
    return Agent(OpenAIChat("m", base_url=server.url, **options), max_retries=0)


def prompts(server):
    return sorted(json.loads(r.body)["messages"][0]["content"] for r in server.requests)


async def test_runs_share_one_connection_until_the_agent_closes(serve):
    server = serve(OK)
    async with agent_of(server) as agent:
        for prompt in "abc":
            await agent.run(prompt)
    await asyncio.to_thread(server.wait_for_hang_up)
    assert (prompts(server), server.connections) == (list("abc"), 1)


def test_each_asyncio_run_closes_its_connection_and_sends_once(serve):
    server = serve(OK)
    agent = agent_of(server)
    for prompt in "abc":
        assert asyncio.run(agent.run(prompt)).output == "ok"
        server.wait_for_hang_up()
    assert prompts(server) == list("abc")


@pytest.mark.parametrize("sync", [True, False])
def test_threads_share_an_agent_and_send_once(sync, serve):
    server, asked = serve(OK), [f"{number:02}" for number in range(24)]
    with agent_of(server) as agent, ThreadPoolExecutor(6) as threads:
        run = agent.run_sync if sync else lambda prompt: asyncio.run(agent.run(prompt))
        assert {result.output for result in threads.map(run, asked)} == {"ok"}
    assert prompts(server) == asked


async def test_over_a_hundred_requests_can_be_open_at_once(serve):
    everyone = threading.Barrier(110, timeout=PATIENCE)

    def together(connection):
        everyone.wait()
        reply(OK)(connection)

    async with agent_of(serve(together)) as agent:
        results = await asyncio.gather(*(agent.run("hi") for _ in range(everyone.parties)))
    assert {result.output for result in results} == {"ok"}


async def test_a_connection_that_the_server_dropped_is_replaced(serve):
    server = serve(raw(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(OK), OK)))
    async with Agent(OpenAIChat("m", base_url=server.url)) as agent:
        for prompt in "abc":
            await agent.run(prompt)
    assert prompts(server) == list("abc")


async def test_an_agent_that_closes_does_not_break_another_on_its_provider(serve):
    arrived, closed = threading.Event(), threading.Event()

    def late(connection):
        arrived.set()
        closed.wait(PATIENCE)
        reply(OK)(connection)

    first = agent_of(serve(OK, late))
    async with Agent(first.model, max_retries=0) as second:
        await first.run("a")
        under_way = asyncio.create_task(second.run("b"))
        await asyncio.to_thread(arrived.wait, PATIENCE)
        await first.aclose()
        closed.set()
        assert (await under_way).output == (await second.run("c")).output == "ok"


async def test_our_connections_send_tcp_keepalives(serve, monkeypatch):
    opened, connect = [], socket.socket.connect
    monkeypatch.setattr(socket.socket, "connect", lambda s, to: opened.append(s) or connect(s, to))
    async with agent_of(serve(OK)) as agent:
        await agent.run("hi")
        [connection] = opened
        assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 60


@pytest.mark.parametrize("library", [httpx, httpx2])
async def test_a_client_of_the_user_is_used_and_stays_open(library, serve):
    server = serve(OK)
    async with library.AsyncClient(headers={"x-mine": "yes"}) as client:
        async with agent_of(server, http_client=client) as agent:
            await agent.run("hi")
        assert (await client.get(server.url)).status_code == 200
    assert (server.requests[0].headers["x-mine"], server.connections) == ("yes", 1)


async def leave(agent):
    async with agent.stream("hi") as run:
        async for event in run:
            if event.type == "message_update":
                break


async def cancel(agent):
    task = asyncio.create_task(agent.run("hi"))
    agent.subscribe(lambda event: event.type == "message_update" and task.cancel())
    with pytest.raises(asyncio.CancelledError):
        await task


async def break_a_subscriber(agent):
    agent.subscribe(lambda event: event.type == "message_update" and 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await agent.run("hi")


async def run_to_the_end(agent):
    with suppress(ProviderError):
        await agent.run("hi")


@pytest.mark.parametrize("library", [None, httpx, httpx2], ids=["ours", "httpx", "httpx2"])
@pytest.mark.parametrize(
    ("ending", "body"),
    [
        (leave, STARTED),
        (cancel, STARTED),
        (break_a_subscriber, STARTED),
        (run_to_the_end, STARTED + b"data: nonsense\n\n"),
        (run_to_the_end, STARTED + sse({"error": "no"})),
        (run_to_the_end, OK),
    ],
    ids=["leave", "cancel", "subscriber", "nonsense", "error", "done"],
)
async def test_any_ending_closes_the_socket_and_leaves_no_task(ending, body, library, serve):
    server, before = serve(stall(body)), asyncio.all_tasks()
    async with (
        (library or httpx).AsyncClient(verify=False) as client,
        agent_of(server, http_client=client if library else None) as agent,
    ):
        await ending(agent)
        assert asyncio.all_tasks() == before
        await asyncio.to_thread(server.wait_for_hang_up)
        assert asyncio.all_tasks() == before
    assert len(server.requests) == 1


START = """
import asyncio, gc, os, sys, warnings
from covo_fsm import Agent
from covo_fsm.providers import OpenAIChat
agent = Agent(OpenAIChat("m", base_url=sys.argv[1], timeout=10), max_retries=0)
"""
FORK = """
warnings.filterwarnings("ignore", ".*multi-threaded.*fork")
agent.run_sync("a")
if os.fork() == 0:
    agent.run_sync("b")
    sys.exit()
assert os.wait()[1] == 0
agent.run_sync("c")
"""
SCRIPTS = {
    "sync": "for p in 'abc': agent.run_sync(p)",
    "asyncio.run": "for p in 'abc': asyncio.run(agent.run(p))\ndel agent\ngc.collect()",
    "open loop": "loop = asyncio.new_event_loop()\nimport atexit; atexit.register(loop.close)\n"
    "for p in 'abc': loop.run_until_complete(agent.run(p))",
    # Only the collector can close a socket whose loop is gone, and asyncio tells of it if asked.
    "closed loops": "warnings.filterwarnings('ignore', 'unclosed (transport|<socket)')\n"
    "for p in 'abc':\n loop = asyncio.new_event_loop()\n"
    " loop.run_until_complete(agent.run(p))\n loop.close()\n gc.collect()",
    **({"fork": FORK} if hasattr(os, "fork") else {}),
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_that_never_closes_its_agent_exits_in_silence(script, serve):
    server = serve(OK)
    command = [sys.executable, "-W", "always", "-c", START + SCRIPTS[script], server.url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")
    assert prompts(server) == list("abc")


@pytest.mark.filterwarnings("error")
async def test_a_large_body_goes_with_its_length_and_no_warning_and_is_retried(serve):
    server, prompt = serve(reply(b"", 500), OK), "x" * 2**21
    async with Agent(OpenAIChat("m", base_url=server.url), max_retries=1) as agent:
        await agent.run(prompt)
    assert prompts(server) == [prompt, prompt]
    assert not any("transfer-encoding" in request.headers for request in server.requests)
