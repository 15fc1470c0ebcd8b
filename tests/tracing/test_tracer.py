import asyncio
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from covo_fsm import (
    AssistantMessage,
    Image,
    Lifecycle,
    ProviderError,
    StoreError,
    ToolCall,
    ToolContext,
    Usage,
    UsageError,
    UserMessage,
    to_json,
)
from covo_fsm.messages import Native
from covo_fsm.policies import Redactor
from covo_fsm.providers import Delta, Finish
from covo_fsm.testing import call, check_trace
from covo_fsm.tracing import Tracer, Traces, get_tracer, replay
from covo_fsm.tracing import tracer as tracer_module
from tests.support import add, record

KEY = "sk-abcdefghijklmnopqrstuvwx"


def python(code, path):
    return [sys.executable, "-W", "error", "-c", code, str(path)]


def without_updates(events):
    return [
        {**vars(event), "seq": None, "type": event.type}
        for event in events
        if event.type != "message_update"
    ]


async def test_a_run_is_in_the_file_when_it_returns(db):
    busy = ProviderError("busy", retryable=True, retry_after=0)
    script = [busy, [call("add", a=1, b=2), call("nope"), Usage(7, 3)], ["It is 3", Usage(9, 2)]]
    agent = db.agent(script, tools=[add])
    seen = record(agent)
    result = await agent.run("Add", session_id="s")
    (run,) = db.runs()
    assert without_updates(run.events) == without_updates(seen)
    assert [e.delta for e in run.events if e.type == "message_update"][-1] == "It is 3"
    assert db.sql(
        "SELECT run_id, session_id, prompt, status, turns, input_tokens, output_tokens FROM runs"
    ) == [(result.run_id, "s", "Add", "completed", 2, 16, 5)]
    assert db.sql("SELECT turn, attempt, status, error, input_tokens FROM model_calls") == [
        (1, 1, "failed", "ProviderError: busy", 0),
        (1, 2, "completed", None, 7),
        (2, 1, "completed", None, 9),
    ]
    assert db.sql("SELECT name, status, duration > 0 FROM tool_calls ORDER BY name") == [
        ("add", "completed", 1),
        ("nope", "invalid", None),
    ]
    assert db.sql("SELECT seq, type FROM events") == [(e.seq, e.type) for e in run.events]
    assert db.path.stat().st_mode & 0o777 == 0o600


async def test_500_concurrent_runs_each_keep_their_own_events_in_order(db):
    def reply(request):
        number = int(request.messages[0].text)
        return [0.0, call("add", a=number, b=0)] if len(request.messages) == 1 else f"it {number}"

    async def add(a: int, b: int) -> int:
        await asyncio.sleep(0)
        return a + b

    agent = db.agent(reply, tools=[add])
    seen = {}
    agent.subscribe(lambda event: seen.setdefault(event.run_id, []).append(event))
    await asyncio.gather(*(agent.run(str(number)) for number in range(500)))
    runs = db.runs()
    assert len(runs) == 500
    for run in runs:
        assert without_updates(run.events) == without_updates(seen[run.run_id])


WRITER = """
import sys
from covo_fsm import Agent
from covo_fsm.testing import ScriptedProvider
from covo_fsm.tracing import Tracer
agent = Agent(ScriptedProvider(lambda request: "Hi"))
agent.subscribe(Tracer(sys.argv[1]))
for _ in range(30):
    agent.run_sync("Hello")
"""


def test_processes_share_a_new_file(db):
    processes = [subprocess.Popen(python(WRITER, db.path)) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert [run.finished for run in db.runs()] == [True] * 90


KILLED = """
import os, sys, time
from covo_fsm import Agent, StoreError
from covo_fsm.testing import ScriptedProvider, call
from covo_fsm.tracing import Tracer, Traces
def hang() -> str:
    while True:
        try:
            traces = Traces(sys.argv[1])
            if traces.stats()["tools"]:
                os.kill(os.getpid(), 9)
        except StoreError:
            pass
        time.sleep(0.02)
agent = Agent(ScriptedProvider([call("hang")]), tools=[hang])
agent.subscribe(Tracer(sys.argv[1]))
agent.run_sync("Hello")
"""


def test_a_killed_process_leaves_a_readable_trace_marked_unfinished(db):
    assert subprocess.run(python(KILLED, db.path), timeout=60).returncode == -9
    (run,) = db.runs()
    assert not run.finished and run.events[-1].type == "tool_execution_start"
    assert db.sql("SELECT status FROM runs UNION ALL SELECT status FROM tool_calls") == [
        ("unfinished",),
        ("unfinished",),
    ]


AT_EXIT = """
import os, sys, warnings
from covo_fsm.tracing import get_tracer
warnings.simplefilter("ignore", DeprecationWarning)
get_tracer(sys.argv[1]).start_session("parent")
if os.fork() == 0:
    get_tracer().start_session("child")
else:
    assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_what_is_queued_at_exit_is_written_once_even_after_a_fork(db):
    done = subprocess.run(python(AT_EXIT, db.path), capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    assert db.sql("SELECT session_id FROM runs ORDER BY 1") == [("child",), ("parent",)]


@pytest.mark.parametrize("cut", range(1, len(KEY), 4))
async def test_a_secret_split_between_updates_and_batches_is_masked(db, cut):
    def pieces():
        for text, start, end in ((KEY[:cut], '{"note": "', ""), (KEY[cut:], "", '"}')):
            yield Delta("text", text)
            yield Delta("thinking", text)
            for index in (0, 1):
                yield Delta("tool_call", start + text + end, index, f"c{index}", "nope")
            db.tracer.flush()

    await db.agent([pieces(), "Done"]).run("Go")
    (run,) = db.runs()
    check_trace(run.lines())
    assert [e.delta for e in run.events if e.type == "message_update"][:4] == [
        *["[REDACTED]"] * 2,
        *['{"note":"[REDACTED]"}'] * 2,
    ]
    assert KEY[-8:].encode() not in db.bytes() and KEY[:9].encode() not in db.bytes()


def leak_in(place):
    """Agent options, a script and run options that put the key in just this place."""

    async def work(context: ToolContext, note: str = "") -> str:
        if place == "error":
            raise RuntimeError(KEY)
        if place in ("update", "custom"):
            context.update(KEY) if place == "update" else context.emit("note", {"deep": [KEY]})
        return KEY if place == "result" else "ok"

    class Hook:
        async def before_any_run(self, context):
            if place == "state":
                context.state["note"] = KEY

        async def after_turn(self, context):
            if place == "replace":
                await context.replace_history([UserMessage(KEY)])

    first = call(KEY) if place == "name" else call("work", note=KEY * (place == "arguments"))
    prompt = {"prompt": KEY, "part": ["See", KEY], "url": [Image(url=f"https://a.test/{KEY}")]}
    history = [UserMessage(KEY)] if place == "history" else None
    return {"tools": [work], "hooks": [Hook()]}, [first, "Done"], prompt.get(place, "Go"), history


@pytest.mark.parametrize("redact", [True, False])
@pytest.mark.parametrize(
    "place",
    [
        *("prompt", "part", "url", "history", "state", "arguments"),
        *("name", "update", "custom", "result", "error", "replace"),
    ],
)
async def test_a_secret_anywhere_is_masked_unless_redaction_is_off(db, place, redact):
    options, script, prompt, history = leak_in(place)
    with Tracer(db.path, redact=redact) as tracer:
        await db.agent(script, tracer, **options).run(prompt, history=history)
    assert (KEY.encode() in db.bytes()) is not redact


async def test_ids_and_counts_survive_a_redactor_that_matches_everything(db):
    with Tracer(db.path, redact=Redactor([r"\w+"])) as tracer:
        script = [[ToolCall(KEY, "add", {"a": 1, "b": 2}), Usage(5, 6)], "Done"]
        result = await db.agent(script, tracer, tools=[add]).run("Go")
    (run,) = db.runs()
    check_trace(run.lines())
    assert run.run_id == result.run_id
    assert db.sql("SELECT call_id, prompt, input_tokens FROM tool_calls, runs") == [
        (KEY, "[REDACTED]", 5)
    ]


async def test_a_session_id_that_is_a_secret_is_hidden_and_still_finds_its_runs(db):
    agent = db.agent(lambda request: "Hi")
    ids = [(await agent.run("Go", session_id=id)).run_id for id in (KEY, KEY + "z", KEY)]
    assert KEY.encode() not in db.bytes()
    with Traces(db.path) as traces:
        assert [row["run_id"] for row in traces.runs(session_id=KEY)] == [ids[2], ids[0]]
    (await replay(db.runs()[2], agent)).assert_same()


PEM = ["-----BEGIN PRIVATE KEY-----\n", *["hunter2" * 9 + "\n"] * 20, "-----END PRIVATE KEY-----\n"]


@pytest.mark.parametrize("flushed", [False, True])
@pytest.mark.parametrize(
    "pieces",
    [
        ["password=", "hunter2\n"],
        ["sk", "-", "hunter2xx\n"],
        ["sk-abcdefgh", "hunter2\n"],
        ["sk-hunter2", "abcdefgh\n"],
        ["ghp_", "hunter2", "abcdefghijkl\n"],
        ["eyJhbGciOi", "hunter2", ".abcdefgh.abc\n"],
        ["at postgres://ada:hunter2", "@db\n"],
        PEM,
    ],
)
async def test_a_secret_split_between_a_tools_updates_is_masked(db, pieces, flushed):
    async def shell(context: ToolContext) -> str:
        for piece in ["before\n", *pieces, "after\n"]:
            context.update(piece)
            if flushed:
                db.tracer.flush()
        return "ok"

    agent = db.agent([call("shell"), "Done"], tools=[shell])
    await agent.run("Go")
    (run,) = db.runs()
    first, *middle, last = (e.data for e in run.events if e.type == "tool_execution_update")
    assert (first, len(middle), last) == ("before\n", len(pieces), "after\n")
    assert b"hunter2" not in db.bytes()
    (await replay(run, agent, run_tools=True)).assert_same()


@pytest.mark.parametrize("text", ["at http://localhost:8080", "50% of the task", "a bearer "])
async def test_an_update_that_begins_no_secret_is_kept(db, text):
    async def shell(context: ToolContext) -> None:
        context.update(text)

    await db.agent([call("shell"), "Done"], tools=[shell]).run("Go")
    assert [e.data for e in db.runs()[0].events if e.type == "tool_execution_update"] == [text]


def test_data_that_is_not_json_is_masked_as_it_is_written(db):
    lifecycle = begun(db.tracer)
    lifecycle.emit("custom", {"name": "note", "data": [{KEY}, ValueError(KEY)]})
    lifecycle.flush()
    assert db.runs()[0].events[1].data == [["[REDACTED]"], "[REDACTED]"]


async def test_a_redactor_that_works_in_place_does_not_change_the_run(db):
    def redact(value):
        if isinstance(value, dict):
            value.clear()
        return value

    with Tracer(db.path, redact=redact) as tracer:
        agent = db.agent([call("add", a=1, b=2), "3"], tracer, tools=[add])
        seen = record(agent)
        await agent.run("Go")
    assert [e.arguments for e in seen if e.type == "tool_execution_start"] == [{"a": 1, "b": 2}]


async def test_native_data_and_the_bytes_of_files_are_left_out(db):
    prompt = [Image(b"PIXELS", "image/png", name="a.png"), Image(url="data:image/png;base64,QUJD")]
    await db.agent([["Nice", Finish(native=Native("p", "SIGNED"))]]).run(prompt)
    asked, said = (e.message for e in db.runs()[0].events if e.type == "history_append")
    assert asked.content == (
        Image(bytes(6), "image/png", name="a.png"),
        Image(url="data:image/png;base64,[3 bytes]"),
    )
    assert said == AssistantMessage("Nice")
    assert not any(each in db.bytes() for each in (b"SIGNED", b"PIXELS", b"UElYRUxT", b"QUJD"))


async def test_nul_and_lone_surrogates_are_written(db):
    with pytest.raises(ProviderError):
        await db.agent([["a\0\ud800", ProviderError("\ud800")]]).run("\0", session_id="\ud800")
    assert db.runs()[0].finished


async def test_a_failed_write_is_logged_and_reaches_each_runs_own_caller(db, tmp_path, caplog):
    agent = db.agent(lambda request: "Hi", Tracer(tmp_path / "later" / "traces.db"))
    errors = await asyncio.gather(agent.run("a"), agent.run("b"), return_exceptions=True)
    for error in errors:
        assert isinstance(error, StoreError) and error.result.run_id in str(error)
        assert "No such file" in str(error) and error.result.output == "Hi"
    assert "cut short" in caplog.text
    (tmp_path / "later").mkdir()
    assert (await agent.run("c")).output == "Hi"


async def test_a_redactor_that_breaks_costs_only_its_own_run(db):
    def redact(value):
        return 1 / 0 if value == "bad" else value

    with Tracer(db.path, redact=redact) as tracer:
        agent = db.agent(lambda request: "Hi", tracer)
        bad, good = await asyncio.gather(agent.run("bad"), agent.run("ok"), return_exceptions=True)
    assert "ZeroDivisionError" in str(bad)
    assert [run.run_id for run in db.runs() if run.finished] == [good.run_id]


async def test_the_loop_goes_on_while_the_file_is_locked(db):
    agent = db.agent(lambda request: "Hi")
    await agent.run("First")
    ended = asyncio.Event()
    agent.subscribe(lambda event: event.type == "agent_end" and ended.set())
    with closing(sqlite3.connect(db.path)) as other:
        other.execute("BEGIN IMMEDIATE")
        run = asyncio.create_task(agent.run("Second"))
        await ended.wait()
        assert not (await asyncio.wait([run], timeout=0.05))[0]
    await run
    assert [run.finished for run in db.runs()] == [True, True]


def begun(tracer, run_id=None):
    lifecycle = Lifecycle(run_id)
    lifecycle.subscribe(tracer)
    lifecycle.emit("agent_start")
    return lifecycle


def test_a_full_queue_cuts_the_trace_short_and_says_so(db):
    entered, go_on = threading.Event(), threading.Event()

    def slow(value):
        entered.set()
        go_on.wait()
        return value

    with Tracer(db.path, redact=slow, max_queued=10) as tracer:
        lifecycle = begun(tracer)
        lifecycle.emit("custom", {"name": "first"})
        entered.wait()
        for _ in range(100):
            lifecycle.emit("custom", {"name": "more"})
        go_on.set()
        with pytest.raises(StoreError, match=r"10 events \(max_queued\)"):
            lifecycle.flush()
        lifecycle.emit("agent_end")
    (run,) = db.runs()
    assert not run.finished and len(run.events) == 12


def test_a_run_id_that_is_taken_is_refused(db):
    begun(db.tracer, "same").emit("agent_end")
    db.tracer.flush()
    with pytest.raises(StoreError, match="with this id already"):
        begun(db.tracer, "same").flush()
    assert db.runs()[0].finished


def test_pruning_spares_a_run_under_way_and_one_it_gave_up_on_does_not_come_back(db):
    lifecycle = begun(db.tracer)
    lifecycle.flush()
    with Traces(db.path) as traces:
        assert traces.prune(before=float("inf")) == 0
        db.sql("UPDATE runs SET started = started - 25 * 3600")
        assert traces.prune(before=float("inf")) == 1
    lifecycle.emit("agent_end")
    with pytest.raises(StoreError, match="pruned"):
        lifecycle.flush()
    assert db.runs() == []


async def test_subscribing_twice_records_once(db):
    agent = db.agent(["Hi"])
    agent.subscribe(db.tracer)
    await agent.run("Hello")
    check_trace(map(to_json, db.runs()[0].events))


async def test_a_tools_own_calls_are_in_its_run_and_in_the_tables(db):
    def research(topic: str) -> str:
        db.tracer.record_llm("small", input=topic, usage=Usage(100, 10), duration=0.5)
        db.tracer.record_tool(topic, error=ValueError(KEY))
        return "ok"

    def reply(request):
        return "Done" if request.messages[1:] else call("research", topic=request.messages[0].text)

    agent = db.agent(reply, tools=[research])
    results = await asyncio.gather(*(agent.run(f"t{number}") for number in range(20)))
    assert {result.usage for result in results} == {Usage(100, 10)}
    assert db.sql(
        "SELECT count(*), t.error, runs.input_tokens, m.duration FROM runs"
        " JOIN tool_calls t USING (run_id) JOIN model_calls m USING (run_id)"
        " WHERE name = prompt AND model = 'small' AND t.status = 'failed'"
    ) == [(20, "ValueError: [REDACTED]", 100, 0.5)]


async def test_concurrent_tracing_sessions_keep_apart_and_take_threads(db):
    async def job(name):
        async with db.tracer.start_session(name):
            calls = (asyncio.to_thread(db.tracer.record_tool, name) for _ in range(20))
            await asyncio.gather(*calls)

    await asyncio.gather(*(job(f"job{number}") for number in range(10)))
    for run in db.runs():
        check_trace(run.events)
        assert [e.data["name"] for e in run.events[1:-1]] == [run.events[0].session_id] * 20


def test_sessions_nest_and_end_with_their_error(db):
    tracer = db.tracer
    outer = tracer.start_session("outer")
    with pytest.raises(KeyError), tracer.start_session("inner"):
        raise KeyError("x")
    tracer.record_llm("m", usage=Usage(1, 2))
    tracer.end_session()
    assert db.sql("SELECT parent_run_id, status, output_tokens FROM runs ORDER BY started") == [
        (None, "completed", 2),
        (outer.run_id, "failed", 0),
    ]
    for late in (tracer.end_session, lambda: tracer.record_llm("m"), lambda: outer.record_llm("m")):
        with pytest.raises(UsageError, match="session"):
            late()


def test_there_is_one_process_wide_tracer(tmp_path, monkeypatch):
    monkeypatch.setattr(tracer_module, "_shared", {})
    assert get_tracer(tmp_path / "a.db") is get_tracer() is get_tracer(tmp_path / "a.db")
    with pytest.raises(UsageError, match="set up already"):
        get_tracer(tmp_path / "b.db")
    assert list(tmp_path.iterdir()) == []


async def test_a_file_that_has_been_deleted_is_begun_anew(db):
    agent = db.agent(["One.", "Two."], system_prompt="Be brief.")
    await agent.run("Go.", session_id="s")
    for file in list(db.path.parent.iterdir()):
        file.unlink()
    result = await agent.run("Again.", session_id="s")
    (run,) = db.runs()
    assert run.run_id == result.run_id
    (await replay(run, agent)).assert_same()
