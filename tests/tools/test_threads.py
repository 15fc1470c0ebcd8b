"""Tools do not trip over each other, and a shutdown lets their threads finish."""

import asyncio
import signal
import subprocess
import sys
import threading
import time

import pytest

from covo_fsm import Agent, RunCancelled, ToolContext, tool
from covo_fsm.stores import SQLiteStore
from covo_fsm.testing import ScriptedProvider, call
from tests.runtime.support import scripted, texts
from tests.support import ROOT

PATIENCE = 60


async def test_sync_edits_of_one_file_are_made_in_order(tmp_path):
    (file := tmp_path / "file").write_text("")

    def edit(line: str) -> None:
        text = file.read_text()
        time.sleep(0.01)
        file.write_text(text + line)

    await scripted([[call("edit", line=line) for line in "abc"], "ok"], tools=[edit])[0].run("Go.")
    assert file.read_text() == "abc"


async def test_sub_agents_that_run_side_by_side_lose_no_edit(tmp_path):
    (file := tmp_path / "file").write_text("")

    def edit() -> None:
        text = file.read_text()
        time.sleep(0.01)
        file.write_text(text + "x")

    child, _ = scripted(lambda r: "ok" if r.messages[1:] else call("edit"), tools=[edit])
    calls = [call("ask", prompt="Go.")] * 3
    await scripted([calls, "ok"], tools=[child.as_tool("ask", "Ask.")])[0].run("Go.")
    assert file.read_text() == "xxx"


@pytest.mark.parametrize("is_async", [True, False])
async def test_a_call_that_runs_alone_parts_those_that_overlap(is_async):
    log = []

    async def read(name: str) -> None:
        log.append(f"{name} in")
        await asyncio.sleep(0.001)
        log.append(f"{name} out")

    write = tool(
        read if is_async else lambda name: log.extend([f"{name} in", f"{name} out"]),
        name="write",
        parallel=False if is_async else None,
    )
    calls = [call("write" if name == "w" else "read", name=name) for name in "abwcd"]
    await scripted([calls, "ok"], tools=[read, write])[0].run("Go.")
    assert ", ".join(log) == "a in, b in, a out, b out, w in, w out, c in, d in, c out, d out"


@pytest.mark.deep
async def test_threads_may_write_to_the_state_while_it_is_stored():
    done = threading.Event()

    def count(context: ToolContext) -> None:
        while not done.is_set():
            context.state["count"] = context.state.get("count", 0) + 1
            context.state.setdefault("seen", {})[str(context.state["count"] % 5000)] = [1]

    async def note(number: int) -> None:
        await asyncio.sleep(number / 1000)
        if number == 30:
            done.set()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        calls = [call("count"), *(call("note", number=number) for number in range(31))]
        agent, _ = scripted([calls, "ok"], tools=[tool(count, parallel=True), note])
        assert (await agent.run("Go.", session_id="s")).output == "ok"
    finally:
        done.set()
        sys.setswitchinterval(interval)
    assert (await agent.session("s")).state["count"] > 0


@pytest.mark.parametrize("middleware", [[], [lambda context, call_next: call_next(context)]])
async def test_sync_calls_queue_for_a_thread_and_that_wait_is_no_timeout(middleware):
    release, counts = threading.Event(), []

    def work() -> str:
        counts.append(threading.active_count())
        release.wait(PATIENCE)
        return "done"

    agent, before = Agent(tools=[work], middleware=middleware), threading.active_count()
    calls = asyncio.gather(*(agent.invoke_tool("work") for _ in range(600)))
    while len(counts) < 256:
        await asyncio.sleep(0.01)
    late = Agent(tools=[tool(lambda: "late", name="late", timeout=5)]).invoke_tool("late")
    await asyncio.sleep(0.05)
    running = len(counts)
    release.set()
    assert (await calls, await late) == (["done"] * 600, "late")
    assert running == 256 and max(counts) - before < 300 * (1 + len(middleware))


def slow_writer():
    inside, release, done = threading.Event(), threading.Event(), []

    def write() -> str:
        inside.set()
        release.wait(PATIENCE)
        done.append(True)
        return "written"

    return write, inside, release, done


@pytest.mark.parametrize(
    "middleware", [[], [lambda context, call_next: call_next(context)]], ids=["bare", "wrapped"]
)
async def test_closing_waits_for_a_running_tool_and_stores_its_result(middleware):
    write, inside, release, _ = slow_writer()
    agent, _ = scripted([[call("write"), call("write")]], tools=[write], middleware=middleware)
    run = await agent.start("Go.", session_id="s")
    await asyncio.to_thread(inside.wait)
    asyncio.get_running_loop().call_later(0.05, release.set)
    await agent.aclose()
    with pytest.raises(RunCancelled):
        await run.result()
    first, second = texts(await agent.history("s"))[2:]
    assert first == "written" and "not run" in second


async def test_closing_waits_for_a_thread_that_a_cancellation_left_running():
    write, inside, release, done = slow_writer()
    agent, _ = scripted([call("write")], tools=[write])
    task = asyncio.create_task(agent.run("Go.", session_id="s"))
    await asyncio.to_thread(inside.wait)
    task.cancel()
    await asyncio.wait([task])
    assert not done and "outcome unknown" in (await agent.history("s"))[-1].text
    asyncio.get_running_loop().call_later(0.05, release.set)
    await agent.aclose()
    assert done


SCRIPT = """
import asyncio, signal, sys, time
from covo_fsm import Agent
from covo_fsm.stores import SQLiteStore
from covo_fsm.testing import ScriptedProvider, call

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
inside = []

def write() -> str:
    with open(sys.argv[1] + "/file", "w") as file:
        inside.append(print("inside", flush=True))
        time.sleep(float(sys.argv[2]))
        file.write("whole")
    return "written"

store = SQLiteStore(sys.argv[1] + "/db")
agent = Agent(ScriptedProvider([call("write"), "ok"]), tools=[write], store=store)

async def detached(seconds):
    await agent.start("Go.", session_id="s")
    while not inside:
        await asyncio.sleep(0.01)
    await asyncio.sleep(seconds)

async def closing():
    async with agent:
        await agent.run("Go.", session_id="s")
"""
INTERRUPTED = {
    "run_sync": "agent.run_sync('Go.', session_id='s')",
    "stream_sync": "with agent.stream_sync('Go.', session_id='s') as run:\n list(run)",
    "asyncio.run": "asyncio.run(agent.run('Go.', session_id='s'))",
    "async with": "asyncio.run(closing())",
    "detached": "asyncio.run(detached(600))",
    "start_sync": "agent.start_sync('Go.', session_id='s')\ntime.sleep(600)",
}
EXITING = {
    "sys.exit": "signal.signal(signal.SIGALRM, lambda *_: inside and sys.exit(signal.alarm(0)))\n"
    "signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)\nasyncio.run(agent.run('Go.', session_id='s'))",
    "detached": "asyncio.run(detached(0))",
    "start_sync": "agent.start_sync('Go.', session_id='s')\nwhile not inside: time.sleep(0.01)",
}


def started(main, folder, seconds):
    command = [sys.executable, "-c", SCRIPT + main, str(folder), str(seconds)]
    process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert process.stdout.readline() == b"inside\n"
    return process


@pytest.mark.parametrize(
    ("main", "interrupts"),
    [
        *(
            pytest.param(main, 1, id=f"ctrl-c in {name}", marks=[pytest.mark.deep] * (n > 0))
            for n, (name, main) in enumerate(INTERRUPTED.items())
        ),
        *(pytest.param(main, 0, id=f"exit from {name}") for name, main in EXITING.items()),
    ],
)
def test_a_program_that_ends_lets_its_tool_finish_and_stores_the_result(main, interrupts, tmp_path):
    with started(main, tmp_path, 0.4) as process:
        if interrupts:
            process.send_signal(signal.SIGINT)
        process.communicate(timeout=PATIENCE)
    assert (tmp_path / "file").read_text() == "whole"
    with Agent(ScriptedProvider([]), store=SQLiteStore(tmp_path / "db")) as agent:
        assert agent.history_sync("s")[2].text == "written"


@pytest.mark.deep
@pytest.mark.parametrize("main", INTERRUPTED.values(), ids=INTERRUPTED)
def test_a_second_ctrl_c_waits_for_no_tool(main, tmp_path):
    no_limit = "import covo_fsm.tools.threads as threads\nthreads.SHUTDOWN_WAIT = 600\n"
    with started(no_limit + main, tmp_path, 600) as process:
        try:
            for _ in range(2):
                time.sleep(0.3)
                process.send_signal(signal.SIGINT)
            process.communicate(timeout=PATIENCE / 3)
        finally:
            process.kill()
    assert (tmp_path / "file").read_text() == ""
