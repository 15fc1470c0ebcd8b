import os
import signal

import pytest

from covo_fsm.machine.event_json import from_json
from tests.support import outline

NASTY = "\x1b]0;title\x07\x9b2J\r\u202e\nagent_end completed"


def events_in(out):
    return [from_json(line) for line in out.splitlines()]


@pytest.mark.parametrize("flag", ["--json", "--format=jsonl"])
def test_json_lines_hold_every_event_and_nothing_that_the_app_prints(flag, app, command):
    app("""
print("loading")
def shout():
    print("working")
agent = scripted(call("shout"), "done", tools=[shout])
""")
    code, out, errors = command("run", "app:agent", "hi", flag, "--session", "s1")
    events = events_in(out)
    assert (code, errors) == (0, "loading\nworking\n")
    assert [(e.seq, e.session_id) for e in events] == [(n, "s1") for n in range(len(events))]
    assert outline(events)[-1] == "agent_end:completed"


def test_the_tree_shows_updates_skips_and_retries(app, command):
    app("""
from covo_fsm import ToolContext
async def work(context: ToolContext):
    context.update("half")
    return "x" * 300
busy = ProviderError("busy", retryable=True, retry_after=0)
agent = scripted(busy, [call("work"), call("nothing")], "done", tools=[work])
""")
    lines = command("run", "app:agent", "hi")[1].splitlines()
    assert "    message_end failed (ProviderError: busy)" in lines
    assert "    message_start scripted attempt=2" in lines
    assert "      tool_execution_update work half" in lines
    assert f"    tool_execution_end completed work -> {'x' * 200}... (300 chars)" in lines
    assert any(line.startswith("    tool_skipped nothing invalid") for line in lines)


@pytest.mark.parametrize(
    ("agent", "code", "status"),
    [
        ('scripted("ok")', 0, "completed"),
        ('scripted(ProviderError("down"))', 1, "failed"),
        ('scripted(FileNotFoundError("a bug"))', 1, "failed"),
        ('scripted(call("time"), tools=[tool(needs_approval=True)(time)])', 3, "paused"),
    ],
)
def test_the_exit_code_tells_how_the_run_ended(agent, code, status, app, command):
    app(f"def time(): pass\nagent = {agent}")
    ended, out, errors = command("run", "app:agent", "hi")
    assert (ended, out.splitlines()[-1].split()[:2]) == (code, ["agent_end", status])
    assert bool(errors) == (code != 0)


def test_a_pause_tells_what_each_call_waits_for(app, command):
    app("""
from covo_fsm import Deferred
async def render(scene: str): raise Deferred({"ticket": 7})
@tool(needs_approval=True)
async def pay(): pass
agent = scripted([call("render", scene="\\x9b"), call("pay")], tools=[render, pay])
""")
    code, _, errors = command("run", "app:agent", "hi")
    job, approval = errors.splitlines()
    assert code == 3 and job.isprintable()
    assert job.startswith("pending result: call00001 render") and job.endswith('data={"ticket":7}')
    assert approval == "pending approval: call00002 pay {}"


@pytest.mark.parametrize("format", ["tree", "jsonl"])
@pytest.mark.parametrize("error", ["ProviderError", "RuntimeError"])
def test_no_text_reaches_the_terminal_as_an_escape(format, error, app, spawn):
    app(f"""
NASTY = {NASTY!r}
def echo(text: str):
    return text
def fail():
    raise ValueError(NASTY)
calls = [NASTY, call("echo", text=NASTY), call("fail"), call(NASTY)]
agent = scripted(calls, {error}(NASTY), tools=[echo, fail])
""")
    out, errors = spawn("run", "app:agent", NASTY, "--format", format).communicate()
    assert (out + errors).replace("\n", "").isprintable()
    assert "\\u001b]0;title" in out and "\\u001b]0;title" in errors
    assert "agent_end completed" not in out.splitlines()
    if format == "jsonl":
        assert events_in(out)[1].message.text == NASTY


@pytest.mark.parametrize("first", ["600.0", 'call("wait")'], ids=["model", "sync tool"])
def test_ctrl_c_closes_every_scope_and_exits_with_130(first, app, spawn):
    app(f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
import covo_fsm.tools.threads
covo_fsm.tools.threads.SHUTDOWN_WAIT = 0.05
def wait():
    time.sleep(600)
agent = scripted({first}, tools=[wait])
""")
    process = spawn("run", "app:agent", "hi")
    waiting_at = "tool_execution_start" if "wait" in first else "message_start"
    assert any(waiting_at in line for line in process.stdout)
    process.send_signal(signal.SIGINT)
    ends = [line.split()[:2] for line in process.stdout if "_end" in line]
    inner = waiting_at.replace("start", "end")
    assert ends == [[name, "cancelled"] for name in (inner, "turn_end", "agent_end")]
    assert process.wait() == 130
    assert "Traceback" not in process.stderr.read()


def test_a_closed_pipe_stops_the_run_in_silence(app, spawn):
    app('agent = scripted([600.0, "late"])')
    reader, writer = os.pipe()
    os.close(reader)
    process = spawn("run", "app:agent", "hi", stdout=writer)
    os.close(writer)
    assert (process.communicate()[1], process.returncode) == ("", 1)


@pytest.mark.parametrize(
    ("file", "target"),
    [
        ("app.py", "app:make"),
        ("app.py", "app:Holder.agent"),
        ("pack/app.py", "pack.app:agent"),
        ("pack/app.py", "./pack/app.py:agent"),
        ("my.app.py", "my.app.py:agent"),
        ("json.py", "json.py:agent"),
    ],
)
def test_a_target_is_a_module_or_a_file(file, target, app, command):
    app('make = lambda: scripted("found")\nagent = make()\nclass Holder: agent = agent', file)
    code, out, _ = command("run", target, "hi")
    assert (code, "text: found" in out) == (0, True)


@pytest.mark.parametrize(
    ("target", "says"),
    [
        *[(target, "MODULE:NAME") for target in ("app", "app:", ":agent", ".app:agent")],
        ("absent:agent", "cannot import absent"),
        ("absent.py:agent", "no file absent.py"),
        ("app:absent", "app has no 'absent'"),
        *[(f"app:{name}", "must be an Agent") for name in ("number", "needy", "later", "nothing")],
        ("app:unknown", "unknown model"),
        ("app:Agent", "has no model"),
    ],
)
def test_a_bad_target_exits_with_2_and_one_line(target, says, app, command):
    app("""
number, needy, nothing, unknown = 5, lambda a: a, lambda: None, lambda: Agent("gpt")
async def later(): pass
""")
    code, out, errors = command("run", target, "hi")
    assert (code, out, errors.count("\n")) == (2, "", 1)
    assert says in errors
