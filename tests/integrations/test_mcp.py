import asyncio
import gc
import gzip
import json
import logging
import os
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from contextvars import ContextVar
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from covo_fsm import (
    Agent,
    Approve,
    Image,
    InvalidArguments,
    RunCancelled,
    RunDenied,
    ToolError,
    ToolTimeout,
    UsageError,
)
from covo_fsm.integrations.mcp import Http, MCPConnectionError, MCPTools, Stdio
from covo_fsm.policies import ToolPermissions
from covo_fsm.rules import at_most
from covo_fsm.testing import ScriptedProvider, call
from tests.integrations import mcp_server
from tests.providers.servers import closed_port
from tests.support import record

SECRET = "opensesame42"


class Server:
    """Starts mcp_server.py, and reads what it was sent."""

    def __init__(self, folder):
        self.log = folder / "log"

    def command(self, mode=""):
        return [sys.executable, "-S", mcp_server.__file__, str(self.log), mode]

    def __call__(self, mode="", env=None, **options):
        return MCPTools(Stdio(self.command(mode), env=env), **options)

    def entries(self):
        return list(map(json.loads, self.log.read_text().splitlines()))

    def got(self, method):
        return [entry for entry in self.entries() if entry.get("method") == method]

    def calls(self):
        return [entry["params"]["name"] for entry in self.got("tools/call")]

    def alive(self):
        """For each process that was started, whether it still exists."""
        return [exists(entry["pid"]) for entry in self.entries() if "pid" in entry]


def exists(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def connections_end():
    for thread in threading.enumerate():
        if thread.name == "covo-fsm-mcp":
            thread.join(10)
            assert not thread.is_alive()


@pytest.fixture
def server(tmp_path):
    yield (server := Server(tmp_path))
    assert not server.log.exists() or not any(server.alive())
    connections_end()


@pytest.fixture
async def agent(server):
    async with Agent(extensions=[server(env={"TOKEN": SECRET})]) as agent:
        yield agent


def echo(agent):
    return agent.invoke_tool("echo", {"text": "hi"})


async def test_every_page_is_listed_and_odd_names_reach_their_own_tools(server):
    async with Agent(extensions=[tools := server(prefix="t_")]) as agent:
        names = [tool.name for tool in tools.tools()]
        assert len(names) == len(mcp_server.TOOLS) and {"t_echo", "t_a_b"} < set(names)
        for name, own in zip(names[-5:], mcp_server.ODD_NAMES, strict=True):
            assert await agent.invoke_tool(name) == f"{own} {{}}"
    async with Agent(extensions=[alone := server(prefix="t_", include=["a/b"])]):
        assert [tool.name for tool in alone.tools()] == [names[-4]]


async def test_arguments_of_any_name_reach_the_server(agent):
    arguments = {"context": 1, "self": 2, "func": 3, "a-b": None}
    assert await agent.invoke_tool("a_b", arguments) == f"a_b {json.dumps(arguments)}"


@pytest.mark.parametrize(
    ("mode", "options", "error", "cause"),
    [
        ("", {"include": ["echo", "ehco"]}, UsageError, "no tool 'ehco'"),
        ("", {"overrides": {"ehco": {"needs_approval": True}}}, UsageError, "no tool 'ehco'"),
        ("remote-ref", {"include": ["bad"]}, UsageError, "'bad'.*never fetched"),
        ("no-schema", {"overrides": {"bad": {"timeout": 1}}}, UsageError, "'bad'"),
        ("endless", {}, MCPConnectionError, "1,000 pages"),
        ("crowded", {}, MCPConnectionError, "10,000 tools"),
        ("dead", {}, MCPConnectionError, "Connection closed"),
        ("mute", {"connect_timeout": 0.2}, MCPConnectionError, "connect_timeout, 0.2 s"),
    ],
)
async def test_a_failed_start_names_its_cause_and_leaves_nothing(
    server, mode, options, error, cause
):
    with pytest.raises(error, match=cause):
        await Agent.create(extensions=[server(mode, **options)])
    assert server.alive() == [False]


@pytest.mark.parametrize("mode", mcp_server.BROKEN)
async def test_a_tool_with_a_broken_schema_is_left_out_with_a_warning(server, mode, caplog):
    async with Agent(extensions=[tools := server(mode)]) as agent:
        assert [tool.name for tool in tools.tools()] == ["echo"]
        assert await echo(agent) == "hi"
    (warning,) = caplog.records
    assert warning.levelname == "WARNING" and "leaves out tool 'bad'" in warning.message


async def test_a_missing_program_is_named(tmp_path):
    with pytest.raises(MCPConnectionError, match=r"No such file.*absent"):
        await Agent.create(extensions=[MCPTools(Stdio([tmp_path / "absent"]))])


async def test_a_cancelled_start_leaves_nothing(server):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(Agent.create(extensions=[server("mute")]), 0.1)
    assert server.alive() == [False]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Stdio("python server.py"), "list of words"),
        (lambda: Stdio(["x"], env={"PORT": 1}), "PORT"),
        (lambda: Http("localhost/mcp"), "url is like"),
        (lambda: Http(f"http://me:{SECRET}@localhost"), "password"),
        (lambda: Http("http://localhost", headers={"key": f"{SECRET}\nx: y"}), "line break"),
        (lambda: MCPTools("http://localhost"), "Http"),
        (lambda: MCPTools(Stdio(["x"]), include="echo"), "list"),
        (lambda: MCPTools(Stdio(["x"]), prefix="a."), "prefix"),
        (lambda: MCPTools(Stdio(["x"]), need_approval=True), "no option"),
        (lambda: MCPTools(Stdio(["x"]), overrides={"a": {"timeout": 0}}), "timeout"),
    ],
)
def test_a_mistake_in_the_set_up_is_refused_at_once(make, cause):
    with pytest.raises(UsageError, match=cause) as caught:
        make()
    assert SECRET not in str(caught.value)


def words(text):
    return {"type": "text", "text": text}


PNG = {"type": "image", "data": "AQID", "mimeType": "image/png"}
HIDDEN = "[The result has {} content that cannot be shown.]"


@pytest.mark.parametrize(
    ("content", "data", "value"),
    [
        ([], None, ""),
        ([words("a"), words("b")], None, "a\nb"),
        ([words("null")], None, "null"),
        ([], {"n": 1}, {"n": 1}),
        ([words('{"n":1}')], {"n": 1}, {"n": 1}),
        ([words("5")], {"result": 5}, 5),
        ([words("5")], {"result": "5"}, "5"),
        ([words("a"), words("b")], {"result": ["a", "b"]}, ["a", "b"]),
        ([words("a")], {"content": "a"}, "a"),
        ([words("a"), words("b")], {"output": "a\nb"}, "a\nb"),
        ([words('"a"')], {"value": "a"}, "a"),
        ([words("7")], {"count": 7}, {"count": 7}),
        ([words('[{"n": 1}]')], {"rows": [{"n": 1}]}, {"rows": [{"n": 1}]}),
        (
            [words('{"n": 1}'), words('{"n": 2}')],
            {"result": [{"n": 1}, {"n": 2}]},
            [{"n": 1}, {"n": 2}],
        ),
        ([words("a")], {"content": [words("a")]}, "a"),
        ([PNG], {"content": [PNG]}, Image(b"\1\2\3", "image/png")),
        ([words("a"), PNG], {"result": "a"}, ["a", Image(b"\1\2\3", "image/png")]),
        ([words("a")], {"text": "a", "lines": 1}, {"text": "a", "lines": 1}),
        ([words("a"), words("Cut.")], {"result": "a"}, 'Cut.\n{"result": "a"}'),
        ([], {"error": ""}, {"error": ""}),
        ([], {"result": None}, None),
        ([], {"result": False}, False),
        ([words("false")], None, False),
        ([words("true")], None, True),
        ([words("false")], {"result": "false"}, "false"),
        (
            [words("See:"), {"type": "resource", "resource": {"uri": "a:b", "text": "in"}}],
            None,
            "See:\n[a:b]\nin",
        ),
        ([words("Done.")], {"n": 1}, 'Done.\n{"n": 1}'),
        ([words("See:"), PNG], {"n": 1}, ["See:", Image(b"\1\2\3", "image/png"), {"n": 1}]),
        ([PNG | {"data": "A"}], None, HIDDEN.format("image/png")),
        ([PNG | {"type": "audio", "mimeType": "audio/wav"}], None, HIDDEN.format("audio/wav")),
        ([{"type": "resource", "resource": {"uri": "a:b", "text": "in"}}], None, "in"),
        ([{"type": "resource_link", "uri": "a:b", "name": "n"}], None, "[n](a:b)"),
    ],
)
async def test_a_result_becomes_a_value(agent, content, data, value):
    result = {"content": content} | ({"structuredContent": data} if data else {})
    assert await agent.invoke_tool("reply", result) == value


@pytest.mark.parametrize(
    ("name", "arguments", "told"),
    [
        ("reply", {"isError": True, "content": [words(f"Bad {SECRET}")]}, r"^Bad \[REDACTED\]$"),
        ("reply", {"isError": True}, "The tool failed"),
        ("reply", {"isError": True, "content": [words("See:"), PNG]}, "See:\n.*image/png"),
        ("reply", {"content": 5}, "result is not valid"),
        ("refuse", {"text": f"Bad {SECRET}"}, r"with an error: Bad \[REDACTED\]$"),
    ],
)
async def test_a_servers_error_is_a_tool_error(agent, server, name, arguments, told):
    with pytest.raises(ToolError, match=told):
        await agent.invoke_tool(name, arguments)
    assert await echo(agent) == "hi" and server.alive() == [True]


async def test_the_child_gets_its_own_variables_and_none_of_our_keys(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    async with Agent(extensions=[server(env={"OWN": "1"})]) as agent:
        variables = await agent.invoke_tool("env")
    assert variables["OWN"] == "1" and SECRET not in str(variables)


async def test_calls_pass_validation_guards_and_approval(server):
    tools = server(overrides={"echo": {"needs_approval": True}})
    model = ScriptedProvider([call("echo", text="hi"), "Done."])
    async with Agent(model, extensions=[tools, ToolPermissions({"echo": "allow"})]) as agent:
        with pytest.raises(InvalidArguments):
            await agent.invoke_tool("echo", {})
        with pytest.raises(RunDenied):
            await agent.invoke_tool("die")
        (waiting,) = (await agent.run("Go", session_id="s")).pending
        assert server.calls() == []
        result = await agent.resume("s", {waiting.id: Approve()})
    assert result.messages[2].text == "hi" and server.calls() == ["echo"]


@pytest.mark.parametrize(
    ("options", "idempotent"),
    [
        ({}, []),
        ({"trust_hints": True}, ["echo"]),
        ({"trust_hints": True, "idempotent": False}, []),
    ],
)
async def test_hints_count_only_if_trusted(server, options, idempotent):
    async with Agent(extensions=[tools := server(**options)]):
        assert [tool.name for tool in tools.tools() if tool.options.idempotent] == idempotent


@pytest.mark.parametrize(
    ("options", "parallel"),
    [
        ({}, ["echo"]),
        ({"parallel": True}, ["echo", "env"]),
        ({"overrides": {"echo": {"parallel": False}, "env": {"parallel": True}}}, ["env"]),
    ],
)
async def test_only_read_only_tools_overlap_unless_the_user_says(server, options, parallel):
    async with Agent(extensions=[tools := server(include=["echo", "env"], **options)]):
        assert [tool.name for tool in tools.tools() if tool.parallel] == parallel


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("covo_fsm.integrations.mcp.connection.MAX_SILENCE", 0.5)


async def test_a_silent_server_times_out_and_is_restarted(agent, server, impatient):
    with pytest.raises(ToolTimeout, match=r"silent for 0\.5 s: outcome unknown"):
        await agent.invoke_tool("wait")
    assert await echo(agent) == "hi"
    assert len(server.alive()) == 2 and server.calls() == ["wait", "echo"]


async def test_progress_counts_as_life(agent, impatient):
    assert "slow" in await agent.invoke_tool("slow", {"steps": 16, "seconds": 0.05})


@pytest.mark.parametrize(("own", "agents"), [(30, None), (None, 30)])
async def test_a_longer_timeout_wins_over_the_default(server, impatient, own, agents):
    async with Agent(extensions=[server(timeout=own)], tool_timeout=agents) as agent:
        assert "slow" in await agent.invoke_tool("slow", {"steps": 1, "seconds": 0.7})


@pytest.mark.deep
async def test_a_server_that_is_deaf_after_a_timeout_is_restarted(server):
    async with Agent(extensions=[server(overrides={"slow": {"timeout": 0.2}})]) as agent:
        with pytest.raises(ToolTimeout, match="outcome unknown"):
            await agent.invoke_tool("slow", {"steps": 1, "seconds": 60})
        assert await asyncio.wait_for(echo(agent), 20) == "hi"
    assert server.alive() == [False, False]


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_an_agent_that_is_dropped_takes_its_server_with_it(server, site, transport, sync):
    tools = server() if transport == "stdio" else over_http(site.url)
    agent = Agent(ScriptedProvider([call("echo", text="hi"), "Done."]), extensions=[tools])
    assert (agent.run_sync("Go") if sync else asyncio.run(agent.run("Go"))).messages[2].text == "hi"
    with pytest.warns(ResourceWarning, match="MCP server .* was never closed"):
        del agent
        gc.collect()
    connections_end()


async def test_progress_is_an_update_and_cancellation_reaches_the_server(server):
    agent = Agent(ScriptedProvider([call("wait")]), extensions=[server()])
    async with agent, agent.stream("Go") as run:
        async for event in run:
            if event.type == "tool_execution_update":
                break
    assert event.data == {"progress": 1, "total": 2, "message": None}
    (cancelled,) = server.got("notifications/cancelled")
    assert cancelled["params"]["requestId"] == server.got("tools/call")[0]["id"]


async def test_a_timeout_cancels_the_call_and_keeps_the_connection(server):
    async with Agent(extensions=[server(overrides={"wait": {"timeout": 0.2}})]) as agent:
        with pytest.raises(ToolTimeout):
            await agent.invoke_tool("wait")
        assert await echo(agent) == "hi" and server.alive() == [True]
    assert len(server.got("notifications/cancelled")) == 1


async def test_a_death_fails_each_call_under_way_and_none_is_repeated(server):
    model = ScriptedProvider([[call("wait"), call("die")], call("echo", text="hi"), "Done."])
    async with Agent(model, extensions=[server(idempotent=True, parallel=True)]) as agent:
        events = record(agent)
        await agent.run("Go")
    *lost, last = [event.result for event in events if event.type == "tool_execution_end"]
    assert [result.is_error and "outcome unknown" in result.text for result in lost] == [True] * 2
    assert last.text == "hi" and server.calls() == ["wait", "die", "echo"]


@pytest.mark.parametrize(
    ("name", "arguments", "told"),
    [
        ("die", {"start_new_session": False}, "outcome unknown"),
        ("reply", {"size": 2**25 + 2**20}, "outcome unknown.*limit of 33554432 bytes"),
        ("reply", {"raw": '"result":' + "[" * 100_000}, "outcome unknown.*nested too deep"),
        ("reply", {"raw": '"result":5'}, "reply is not valid"),
    ],
    ids=["orphan", "huge", "deep", "invalid"],
)
async def test_a_reply_that_cannot_come_is_an_error_and_no_wait(server, name, arguments, told):
    async with Agent(extensions=[server(timeout=15)]) as agent:
        with pytest.raises(ToolError, match=told) as caught:
            await agent.invoke_tool(name, arguments)
        assert not isinstance(caught.value, ToolTimeout)
        assert await echo(agent) == "hi"


async def test_a_lost_call_counts_against_a_limit_and_a_refused_one_does_not(server):
    refused = call("refuse", text="no")
    model = ScriptedProvider([refused, call("die"), call("die"), "Done."])
    async with Agent(model, extensions=[server()], rules=[at_most(1, ["refuse", "die"])]) as agent:
        result = await agent.run("Go")
    assert server.calls() == ["refuse", "die"] and "Refused by the rule" in result.messages[-2].text


async def test_a_call_that_the_server_reports_as_failed_may_have_taken_effect(server):
    failing = call("reply", isError=True, content=[words("Paid, and then the mail failed.")])
    model = ScriptedProvider([failing, failing, "Done."])
    async with Agent(model, extensions=[server()], rules=[at_most(1, "reply")]) as agent:
        result = await agent.run("Go")
    assert server.calls() == ["reply"]
    assert (result.messages[2].text, result.messages[2].in_doubt) == (
        "Paid, and then the mail failed.",
        True,
    )


async def test_after_a_death_between_calls_the_next_ones_share_one_new_server(agent, server):
    assert await agent.invoke_tool("last_words") == "last_words {}"
    connections_end()
    assert await asyncio.gather(*(echo(agent) for _ in range(20))) == ["hi"] * 20
    assert server.alive() == [False, True]


async def test_a_failed_reconnection_says_not_run_and_is_tried_again(agent, server):
    (broken := Path(f"{server.log}.broken")).touch()
    with pytest.raises(ToolError, match="outcome unknown"):
        await agent.invoke_tool("die")
    with pytest.raises(ToolError, match="not run: cannot connect"):
        await echo(agent)
    broken.unlink()
    assert await echo(agent) == "hi"


async def test_it_is_opened_used_and_closed_in_three_tasks(server):
    agent = await asyncio.create_task(Agent.create(extensions=[server()]))
    assert await asyncio.create_task(echo(agent)) == "hi"
    assert await asyncio.to_thread(asyncio.run, echo(agent)) == "hi"
    await asyncio.create_task(agent.aclose())
    assert server.alive() == [False]


def test_one_connection_serves_repeated_loops_and_the_sync_twins(server):
    agent = Agent(extensions=[server()])
    assert [asyncio.run(echo(agent)) for _ in range(3)] == ["hi"] * 3
    assert agent.invoke_tool_sync("echo", {"text": "hi"}) == "hi"
    agent.close()
    assert server.alive() == [False]


@pytest.mark.deep
async def test_closing_ends_a_call_under_way_and_a_server_that_will_not_exit(server):
    agent = Agent(ScriptedProvider([call("wait")]), extensions=[server("stubborn")])
    run = await agent.start("Go")
    async for event in run.events():
        if event.type == "tool_execution_update":
            await agent.aclose()
    assert server.alive() == [False]
    with pytest.raises(RunCancelled):
        await run.result()


NEVER_CLOSES = """
import asyncio, os, sys, warnings
from covo_fsm import Agent
from covo_fsm.integrations.mcp import MCPTools, Stdio

agent = Agent(extensions=[MCPTools(Stdio(sys.argv[1:]))])
print(asyncio.run(agent.invoke_tool("echo", {"text": "first"})), flush=True)
with warnings.catch_warnings(action="ignore"):  # about forking with threads
    if worker := os.fork():
        os.waitpid(worker, 0)
print(agent.invoke_tool_sync("echo", {"text": "parent" if worker else "worker"}))
"""


@pytest.mark.deep
def test_a_script_that_forks_and_never_closes_leaves_no_process(server):
    command = [sys.executable, "-W", "error", "-c", NEVER_CLOSES, *server.command("stubborn")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=50)
    assert (done.stdout.split(), done.stderr) == (["first", "worker", "parent"], "")
    assert server.alive() == [False, False]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["content-length"])))
        site, status, answer = self.server, 202, None
        site.calls += [message["params"]["name"]] if message["method"] == "tools/call" else []
        site.users += [(message.get("params", {}).get("arguments"), self.headers["x-user"])]
        if self.headers["authorization"] != f"Bearer {SECRET}":
            status = 401
        elif self.headers.get("mcp-session-id", site.session) != site.session:
            status = 404
        elif message.get("params", {}).get("name") == "die":
            return
        elif message.get("params", {}).get("name") == "wait":
            status = 504
        elif "id" in message:
            status, answer = 200, mcp_server.respond(message, "", None)
        body = json.dumps(answer and answer | {"jsonrpc": "2.0", "id": message["id"]}).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("mcp-session-id", site.session)
        if site.compresses:
            self.send_header("content-encoding", "gzip")
            body = gzip.compress(body, 1)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body)

    def do_DELETE(self):
        self.server.users += [("goodbye", self.headers["x-user"])]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.session, site.calls, site.url = "1", [], f"http://127.0.0.1:{site.server_port}/mcp"
        site.compresses, site.users = False, []
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        yield site
        site.shutdown()


def over_http(url, key=SECRET):
    return MCPTools(Http(url, headers={"Authorization": f"Bearer {key}\n"}))


async def test_http_reconnects_after_a_lost_call_or_session_and_repeats_nothing(site):
    async with Agent(extensions=[over_http(site.url)]) as agent:
        for name in ("die", "wait"):
            with pytest.raises(ToolError, match="outcome unknown"):
                await agent.invoke_tool(name)
        with pytest.raises(ToolError, match=r"Bad \[REDACTED\]$"):
            await agent.invoke_tool("refuse", {"text": f"Bad {SECRET}"})
        site.session = "2"
        with pytest.raises(ToolError, match=r"not run.*session has ended"):
            await echo(agent)
        big = "x" * 2**21
        assert await agent.invoke_tool("echo", {"text": big}) == big
    assert site.calls == ["die", "wait", "refuse", "echo", "echo"]


@pytest.mark.parametrize("is_async", [False, True])
async def test_each_call_has_the_headers_that_were_asked_for_it(site, is_async):
    user, loop = ContextVar("user", default="at first"), asyncio.get_running_loop()

    def headers():
        return {"Authorization": f"Bearer {SECRET}", "X-User": user.get()}

    async def on_our_loop():
        assert asyncio.get_running_loop() is loop
        return headers()

    async def echo_as(name):
        user.set(name)
        await agent.invoke_tool("echo", {"text": name})

    names = [f"key-of-{n}" for n in range(4)]
    tools = MCPTools(Http(site.url, headers=on_our_loop if is_async else headers))
    async with Agent(extensions=[tools]) as agent:
        await asyncio.gather(*map(echo_as, names))
        with pytest.raises(ToolError, match=r"Bad \[REDACTED\] \[REDACTED\]$"):
            await agent.invoke_tool("refuse", {"text": f"Bad {SECRET} {names[0]}"})
        user.set("at last")
    assert all(({"text": name}, name) in site.users for name in names)
    assert (site.users[0][1], site.users[-1]) == ("at first", ("goodbye", "at last"))


async def test_a_call_whose_headers_cannot_be_had_is_not_run(site, caplog):
    answers = [{"Authorization": f"Bearer {SECRET}"}, "no mapping"]
    async with Agent(
        extensions=[MCPTools(Http(site.url, headers=lambda: answers.pop(0)))]
    ) as agent:
        for why in ("headers maps names to text", "IndexError"):
            with pytest.raises(ToolError, match=f"not run: could not get the headers.*{why}$"):
                await echo(agent)
    assert site.calls == [] and "pop from empty list" in caplog.text


async def test_a_key_in_the_url_is_not_logged(site, caplog):
    caplog.set_level(logging.INFO)
    async with Agent(extensions=[over_http(f"{site.url}/{SECRET}?k={SECRET}")]):
        assert "HTTP Request: POST" in caplog.text and SECRET not in caplog.text


@pytest.mark.parametrize("compresses", [False, True])
async def test_a_json_reply_over_the_limit_is_refused(site, compresses):
    site.compresses = compresses
    async with Agent(extensions=[over_http(site.url)]) as agent:
        with pytest.raises(ToolError, match=r"outcome unknown.*limit of 33554432 bytes"):
            await agent.invoke_tool("reply", {"size": 2**25})
        assert await echo(agent) == "hi"


async def test_no_repr_or_error_holds_a_key(site):
    key = "wrong" + SECRET
    with closed_port() as port:
        for url, cause in [(site.url, "HTTP 401"), (f"http://127.0.0.1:{port}", "onnect")]:
            tools = over_http(f"{url}/{key}?key={key}", key)
            with pytest.raises(MCPConnectionError, match=cause) as caught:
                await Agent.create(extensions=[tools])
            assert key not in repr(tools) + "".join(traceback.format_exception(caught.value))
    assert key not in repr(MCPTools(Stdio(["server", key], env={"KEY": key})))
