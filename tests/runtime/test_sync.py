"""The sync twins, wherever an application may call them."""

import asyncio
import contextvars
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from covo_fsm import MaxTurnsExceeded
from covo_fsm.testing.scripted import call
from tests.properties.grammar import judge
from tests.runtime.support import Hook, forever, scripted, texts
from tests.support import ROOT


def test_the_twins_run_continue_and_read_a_session():
    agent, _ = scripted(max_turns=1)
    with agent:
        with pytest.raises(MaxTurnsExceeded):
            agent.run_sync("go", session_id="s")
        assert agent.continue_run_sync("s").output == "done"
        assert texts(agent.history_sync("s")) == ["go", "", "3", "done"]


def test_stream_sync_gives_every_event_and_the_result():
    agent, events = scripted()
    with agent.stream_sync("go") as run:
        assert list(run) == events
    assert (judge(events), run.result().output) == ("complete", "done")


def test_leaving_stream_sync_cancels_the_run():
    agent, events = scripted([forever])
    with agent.stream_sync("go") as run:
        next(run)
    assert (judge(events), events[-1].status) == ("complete", "cancelled")


async def test_run_sync_works_in_a_running_loop():
    assert scripted()[0].run_sync("go").output == "done"


@pytest.mark.parametrize("on_caller", [False, True])
@pytest.mark.parametrize("place", ["sync tool", "async tool", "hook"])
def test_run_sync_works_inside_a_run_two_levels_deep(place, on_caller):
    answers = []

    def nest(inner):
        def ask():
            answers.append(inner.run_sync("go").output)

        async def ask_async():
            ask()

        name = "ask_async" if place == "async tool" else "ask"
        hooks = [Hook(before_any_run=lambda _: ask())] if place == "hook" else []
        script = ["done"] if hooks else [call(name), "done"]
        options = {"hooks": hooks, "tools_on_calling_thread": on_caller}
        return scripted(script, tools=[ask, ask_async], **options)[0]

    nest(nest(scripted(tools_on_calling_thread=on_caller)[0])).run_sync("go")
    assert answers == ["done", "done"]


@pytest.mark.parametrize("on_caller", [False, True])
@pytest.mark.parametrize("streamed", [False, True])
def test_sync_tools_see_the_callers_variables_and_can_use_its_thread(streamed, on_caller):
    user, seen = contextvars.ContextVar("user"), []

    def where():
        seen.append((user.get(), threading.current_thread() is threading.main_thread()))

    script = [[call("where"), call("where")], "done"]
    agent, _ = scripted(script, tools=[where], tools_on_calling_thread=on_caller)
    user.set("caller")
    if streamed:
        with agent.stream_sync("go") as run:
            list(run)
    else:
        agent.run_sync("go")
    assert seen == [("caller", on_caller)] * 2


@pytest.mark.parametrize("on_caller", [False, True])
def test_ctrl_c_closes_every_scope_and_the_session_goes_on(on_caller, monkeypatch):
    monkeypatch.setattr("covo_fsm.tools.threads.SHUTDOWN_WAIT", 0.05)
    release = threading.Event()

    def slow():
        while not release.wait(0.05):  # by now the caller is waiting
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            release.wait()

    agent, events = scripted(
        [call("slow"), "done"], tools=[slow], tools_on_calling_thread=on_caller
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            agent.run_sync("go", session_id="s")
    finally:
        release.set()
        signal.signal(signal.SIGINT, previous)
    assert (judge(events), events[-1].status) == ("complete", "cancelled")
    assert "outcome unknown" in agent.run_sync("again", session_id="s").messages[2].text


def test_one_agent_serves_many_threads_and_event_loops():
    agent, _ = scripted(lambda request: request.messages[-1].text)

    def ask(number):
        options = {"prompt": str(number), "session_id": str(number)}
        return asyncio.run(agent.run(**options)) if number % 2 else agent.run_sync(**options)

    with ThreadPoolExecutor(4) as pool:
        assert [int(result.output) for result in pool.map(ask, range(40))] == list(range(40))


FORKING = """
import os, warnings
from tests.runtime.support import scripted

warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
agent, _ = scripted(lambda request: request.messages[-1].text)
print(agent.run_sync("before").output, flush=True)
if child := os.fork():
    os.waitpid(child, 0)
print(agent.run_sync("parent" if child else "child").output)
"""


def test_a_script_that_forks_and_never_closes_its_agent_exits_cleanly():
    command = [sys.executable, "-W", "error", "-c", FORKING]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert (done.stdout.split(), done.stderr) == (["before", "child", "parent"], "")
    assert done.returncode == 0
