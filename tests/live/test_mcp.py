"""The MCP reference server, on both transports."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import nullcontext

import pytest

from covo_fsm import Agent, ToolError
from covo_fsm.integrations.mcp import Http, MCPTools, Stdio
from covo_fsm.testing import ScriptedProvider, call, check_extension
from tests.integrations.test_mcp import Server, exists
from tests.live.processes import listening
from tests.providers.servers import closed_port
from tests.support import ROOT, record, shared

pytestmark = pytest.mark.live

SERVER = ROOT / "tests/live/node_modules/@modelcontextprotocol/server-everything/dist/index.js"
SLOW = "trigger-long-running-operation"


def serving(port):
    command = ["node", "-r", shared("loopback.cjs"), SERVER, "streamableHttp"]
    env = {"PATH": os.environ["PATH"], "PORT": str(port)}
    return listening(port, *command, env=env, stdout=subprocess.DEVNULL)


@pytest.fixture
def port():
    with closed_port() as port:
        return port


@pytest.fixture(params=["stdio", "http"])
def server(request, port, tmp_path):
    """A transport, and a function that kills the server behind it."""
    if request.param == "stdio":
        command = ["sh", "-c", 'echo $$ >> pid; exec node "$0" stdio', SERVER]
        pid = (tmp_path / "pid").read_text
        yield Stdio(command, cwd=tmp_path), lambda: os.kill(int(pid()), signal.SIGKILL)
        assert not any(exists(int(each)) for each in pid().split())
    else:
        with serving(port) as process:
            yield Http(f"http://127.0.0.1:{port}/mcp"), process.kill


async def test_a_run_gets_text_images_data_and_progress(server):
    calls = [
        call("ref_get-sum", a=17, b=25),
        call("ref_get-tiny-image"),
        call("ref_get-structured-content", location="Chicago"),
        call(f"ref_{SLOW}", duration=0.3, steps=3),
    ]
    model = ScriptedProvider([calls, "Done."])
    async with Agent(model, extensions=[MCPTools(server[0], prefix="ref_")]) as agent:
        events = record(agent)
        await agent.run("Go")
    total, image, weather, slow = model.requests[1].messages[2:]
    assert "42" in total.text and '"temperature":' in weather.text and not slow.is_error
    assert image.attachments[0].data.startswith(b"\x89PNG")
    assert [e.data["progress"] for e in events if e.type == "tool_execution_update"] == [1, 2, 3]


async def test_a_cancelled_call_leaves_the_connection_usable(server):
    model = ScriptedProvider([call(SLOW, duration=600, steps=6000)])
    async with Agent(model, extensions=[MCPTools(server[0])]) as agent:
        async with agent.stream("Go") as run:
            async for event in run:
                if event.type == "tool_execution_update":
                    break
        assert await agent.invoke_tool("echo", {"message": "hi"}) == "Echo: hi"


async def test_a_server_killed_inside_a_call_gives_a_tool_error(server):
    transport, kill = server
    model = ScriptedProvider([call(SLOW, duration=600, steps=6000), "Sorry."])
    async with Agent(model, extensions=[MCPTools(transport)]) as agent:
        progressed = asyncio.Event()
        agent.subscribe(lambda event: event.type == "tool_execution_update" and progressed.set())
        run = await agent.start("Go")
        await progressed.wait()
        kill()
        lost = (await run.result()).messages[2]
    assert lost.is_error and "outcome unknown" in lost.text


async def test_calls_work_again_after_the_http_server_restarts(port):
    agent = Agent(extensions=[MCPTools(Http(f"http://127.0.0.1:{port}/mcp"))])
    with serving(port):
        assert await agent.invoke_tool("echo", {"message": "1"}) == "Echo: 1"
    with serving(port):
        async with agent:
            with pytest.raises(ToolError, match="session"):
                await agent.invoke_tool("echo", {"message": "2"})
            assert await agent.invoke_tool("echo", {"message": "3"}) == "Echo: 3"


def test_the_extension_passes_the_conformance_check(tmp_path):
    """It starts a server for every scenario, so it uses the small one."""
    server = Server(tmp_path)
    check_extension(lambda: server(include=["echo"]))
    assert server.calls() and not any(server.alive())


GROWING = [sys.executable, str(ROOT / "tests/live/growing_server.py")]


async def until_offered(agent, name):
    """Over HTTP, a notice comes on a stream of its own."""
    while name not in (await agent.run("Go")).output.split():  # pytest's timeout ends this
        await asyncio.sleep(0.02)


def names_its_tools():
    return ScriptedProvider(lambda request: " ".join(tool.name for tool in request.tools))


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_server_of_the_sdk_gains_tools(transport, port):
    is_http = transport == "http"
    server = Http(f"http://127.0.0.1:{port}/mcp") if is_http else Stdio([*GROWING, "first"])
    with listening(port, *GROWING, "first", str(port)) if is_http else nullcontext():
        async with Agent(names_its_tools(), extensions=[MCPTools(server)]) as agent:
            for name in ("second", "third"):
                await agent.invoke_tool("learn", {"name": name})
                await until_offered(agent, name)
            result = await agent.run("Go", model=ScriptedProvider([call("third"), "Done."]))
    assert result.messages[-2].text == "This is third."


async def test_an_http_server_that_restarts_with_other_tools_is_followed(port):
    agent = Agent(names_its_tools(), extensions=[MCPTools(Http(f"http://127.0.0.1:{port}/mcp"))])
    with listening(port, *GROWING, "first", str(port)) as process:
        await until_offered(agent, "first")
        process.kill()
    with listening(port, *GROWING, "second", str(port)):
        async with agent:
            await until_offered(agent, "second")
            await agent.invoke_tool("learn", {"name": "third"})
            await until_offered(agent, "third")
            assert (await agent.run("Go")).output == "learn second third"
