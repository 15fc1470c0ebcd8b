"""What a request waits for: content, within `timeout`, and its turn for a socket."""

import asyncio
import selectors
import subprocess
import sys
from itertools import chain, repeat

import httpx
import pytest

from covo_fsm import Agent, AuthenticationError, TransportError, UserMessage
from covo_fsm._support.slots import Slots
from covo_fsm.providers import ModelRequest, OpenAIChat
from tests.providers.dialects import DIALECTS, Say
from tests.providers.mocks import OK, delta, piece, sse
from tests.providers.servers import PATIENCE, endless

sleep = asyncio.sleep  # the real one
REQUEST = ModelRequest((UserMessage("hi"),))


class Clock(selectors.DefaultSelector):
    """Lets time pass at once whenever its loop would wait."""

    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return super().select(0)

    def run(self, coroutine):
        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(self)) as runner:
            runner.get_loop().time = lambda: self.now
            return runner.run(coroutine)


def slow_model(name, chunks, gap=3):
    """A model with a timeout of 10 s, whose server sends a chunk every `gap`, and then hangs."""

    async def body():
        for chunk in chunks:
            await sleep(gap)
            yield chunk
        await sleep(1000)

    return DIALECTS[name].serving(lambda: httpx.Response(200, content=body()), timeout=10)[1]


async def read(model, pause=0):
    items = []
    async for item in model.stream(REQUEST):
        items.append(item)
        await sleep(pause)
    return items


PING = b'event: ping\ndata: {"type": "ping"}\n\n'
EMPTY_TEXT = {"type": "text_delta", "text": ""}


@pytest.mark.parametrize(
    ("name", "keep_alives"),
    [
        *[(name, [each]) for name in DIALECTS for each in (b": hi\n\n", b"data:\n\n", b" ", PING)],
        ("anthropic", [PING[:20], PING[20:]]),
        ("anthropic", [sse({"type": "content_block_delta", "index": 0, "delta": EMPTY_TEXT})]),
        ("openai-chat", [sse(delta(content=""))]),
        ("openai-chat", [sse(piece(None, "", index=0))]),
        ("openai-chat", [sse({"usage": {"prompt_tokens": 1}})]),
        ("openai-responses", [sse({"type": "response.output_text.delta", "delta": ""})]),
        ("openai-responses", [sse({"type": "response.in_progress", "response": {}})]),
        ("gemini", [sse({"candidates": [{"content": {"parts": [{"text": ""}]}}]})]),
    ],
)
def test_keep_alives_do_not_put_off_the_timeout(name, keep_alives):
    events, _ = DIALECTS[name].write(Say("Half an answer"))
    chunks = chain([sse(*events[:3]) + b"".join(keep_alives)], *repeat(keep_alives, 99))
    clock = Clock()
    with pytest.raises(TransportError, match="no content came for 10 s") as caught:
        clock.run(read(slow_model(name, chunks)))
    assert caught.value.retryable
    assert 3 + 10 <= clock.now <= 3 + 10 + 3 * (len(keep_alives) - 1)


@pytest.mark.parametrize("chunks", [[], [b"\n"] * 3, [b" ", b" \r\n"] * 99])
def test_blank_text_before_a_whole_body_does_not_put_it_off(chunks):
    clock = Clock()
    with pytest.raises(TransportError, match="no content"):
        clock.run(read(slow_model("openai-chat", chunks)))
    assert clock.now == 10


@pytest.mark.parametrize("name", ["openai-chat", "openai-responses", "anthropic"])
def test_a_reply_that_keeps_coming_may_take_longer_than_the_timeout(name):
    body, clock = DIALECTS[name].body("A long answer"), Clock()
    chunks = [body[at : at + 9] for at in range(0, len(body), 9)]
    *_, finish = clock.run(read(slow_model(name, chunks, gap=0.4)))
    assert finish.reason == "stop" and clock.now > 10


def test_the_work_of_a_servers_tool_is_content():
    working = sse({"type": "response.code_interpreter_call_code.delta", "output_index": 9})
    chunks = [*[working] * 9, DIALECTS["openai-responses"].body("ok")]
    assert Clock().run(read(slow_model("openai-responses", chunks)))[-1].reason == "stop"


def test_the_consumers_time_does_not_count():
    chunks = [sse(delta(content="a")), b": hi\n\n", sse(delta(content="b")), OK]
    assert Clock().run(read(slow_model("openai-chat", chunks), pause=25))[-1].reason == "stop"


def test_a_timeout_from_outside_stays_one():
    async def impatient():
        async with asyncio.timeout(10):
            await read(slow_model("openai-chat", []))

    with pytest.raises(TimeoutError):
        Clock().run(impatient())


def test_a_key_function_that_hangs_meets_the_timeout():
    async def key():
        await sleep(1000)

    _, model = DIALECTS["gemini"].serving("ok", api_key=key, timeout=10)
    with pytest.raises(AuthenticationError, match="api_key function took over 10 s") as caught:
        Clock().run(read(model))
    assert caught.value.retryable


async def test_a_real_stream_of_comments_is_given_up_and_retried(serve):
    url = serve(endless(b"", b": hi\n\n"), OK).url
    async with Agent(OpenAIChat("m", base_url=url, timeout=0.2)) as agent:
        assert (await agent.run("hi")).output == "ok"


# Answers once `together` requests are open. Prints its ports.
SERVER = """
import asyncio, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
body, together, full, count = sys.argv[1].encode(), int(sys.argv[2]), asyncio.Event(), 0
async def answer(reader, writer):
    global count
    while head := await reader.read(2**16):
        if head.startswith(b"POST"):
            count += 1
            if count >= together:
                full.set()
            await full.wait()
            writer.write(b"HTTP/1.1 200 OK\\r\\ncontent-length: %d\\r\\n\\r\\n" % len(body) + body)
async def main():
    servers = [await asyncio.start_server(answer, "127.0.0.1", 0, backlog=4096) for _ in range(4)]
    print(*(server.sockets[0].getsockname()[1] for server in servers), flush=True)
    await asyncio.Event().wait()
asyncio.run(main())
"""
CLIENT = """
import asyncio, resource, sys
from concurrent.futures import ThreadPoolExecutor
from covo_fsm import Agent
from covo_fsm.providers import OpenAIChat
resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv[1]),) * 2)
urls = [f"http://127.0.0.1:{port}/v1" for port in sys.argv[2:]]
agents = [Agent(OpenAIChat("m", base_url=url), max_retries=0) for url in urls]
async def burst(agents, each):
    results = await asyncio.gather(*(agent.run("hi") for agent in agents for _ in range(each)))
    assert {result.output for result in results} == {"ok"}
"""
LOADS = {
    "over four servers": (1024, 480, "asyncio.run(burst(agents, 500))"),
    "server after server": (
        256,
        96,
        "async def main():\n for agent in agents: await burst([agent], 96)\nasyncio.run(main())",
    ),
    "over four loops": (
        256,
        96,
        "list(ThreadPoolExecutor(4).map(lambda a: asyncio.run(burst([a], 150)), agents))",
    ),
    "all at once if the limit allows": (4096, 1200, "asyncio.run(burst(agents[:1], 1200))"),
}


@pytest.mark.skipif(sys.platform == "win32", reason="it has no limit on open files")
@pytest.mark.parametrize(
    "load", [pytest.param(name, marks=[pytest.mark.deep] * (n > 0)) for n, name in enumerate(LOADS)]
)
def test_requests_stay_within_the_limit_on_open_files(load):
    files, together, script = LOADS[load]
    command = [sys.executable, "-c", SERVER, OK.decode(), str(together)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            ports = server.stdout.readline().split()
            command = [sys.executable, "-c", CLIENT + script, str(files), *ports]
            done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        finally:
            server.kill()
    assert (done.returncode, done.stderr[-500:]) == (0, "")


async def test_the_queue_is_no_timeout_and_may_be_left(serve, monkeypatch):
    monkeypatch.setattr("covo_fsm.providers.sockets.slots.value", Slots(lambda: 1))
    server = serve(OK)
    model, hasty = (OpenAIChat("m", base_url=server.url, timeout=t) for t in (PATIENCE, 0.3))
    first = model.stream(REQUEST)
    await anext(first)
    early, late, patient = (asyncio.create_task(read(hasty)) for _ in range(3))
    await sleep(0.4)
    early.cancel()
    await sleep(0)
    assert len(server.requests) == 1
    await first.aclose()
    late.cancel()  # just as its turn has come
    assert (await patient)[-1].reason == "stop"
    assert (early.cancelled(), late.cancelled(), len(server.requests)) == (True, True, 2)
