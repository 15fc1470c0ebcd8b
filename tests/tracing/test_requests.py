"""What is recorded beside the events, what that takes, and erasing it."""

import asyncio
import random
import sqlite3
import threading
from contextlib import closing, suppress

import pytest
from attrs import evolve

from covo_fsm import (
    Agent,
    Approve,
    Deferred,
    ModelSettings,
    Result,
    StoreError,
    ToolContext,
    UserMessage,
    tool,
)
from covo_fsm.policies import RetryMiddleware
from covo_fsm.rules import at_most
from covo_fsm.testing import ScriptedProvider, call, check_trace
from covo_fsm.tracing import Request, Tracer, Traces, replay, tables
from covo_fsm.tracing.page import render_page
from tests.support import ROOT, add
from tests.tracing.support_desk import desk

KEY = "sk-abcdefghijklmnopqrstuvwx"


class Transform:
    name = "transform"

    def __init__(self, change):
        self.transform_context = lambda messages, context: change(messages)


TRANSFORMS = {
    "none": [],
    "preface": [Transform(lambda all: [UserMessage(f"There are {len(all)} messages."), *all])],
    "postscript": [Transform(lambda all: [*all, UserMessage(f"That was {len(all)}.")])],
}


@pytest.mark.parametrize("transform", TRANSFORMS)
async def test_each_request_is_recorded_as_the_model_got_it(db, transform):
    class Terse:
        def before_model_call(self, context):
            settings = ModelSettings(seed=context.turn, extra={"a": [1]})
            context.request = evolve(context.request, system_prompt="Be terse.", settings=settings)

    async def slow(waits: int):
        """Ends late."""
        for _ in range(waits):
            await asyncio.sleep(0)

    script = [[call("slow", waits=5), call("slow", waits=0)], call("add", a=1, b=2), "Done"] * 9
    agent = db.agent(script, tools=[slow, add], hooks=[Terse()], extensions=TRANSFORMS[transform])
    for _ in range(9):
        await agent.run("Go", session_id="s")
    recorded = [request for run in db.session() for request in run.requests.values()]
    assert recorded == list(map(Request.of, agent.model.requests))
    assert recorded[0].tools[0]["description"] == "Ends late."


@pytest.mark.parametrize("transform", ["none", "preface"])
async def test_a_trace_grows_linearly(db, transform):
    async def note(context: ToolContext, number: int):
        text = random.Random(number).randbytes(100).hex(" ", 4)
        context.state.setdefault("notes", []).append(text)
        context.state["log"] = context.state.get("log", "") + text[::-1]

    def reply(request):
        is_new = request.messages[-1].role == "user"
        return call("note", number=len(request.messages)) if is_new else "word " * 50

    options = {"tools": [note], "rules": [at_most(1, note, same="number")]}
    agent = db.agent(
        reply, system_prompt="Rules. " * 5000, extensions=TRANSFORMS[transform], **options
    )
    sizes = []
    for _ in range(4):
        for _ in range(30):
            await agent.run("Go", session_id="s")
        ((size,),) = db.sql(
            "SELECT (SELECT sum(length(coalesce(data, parts))) FROM pieces) + sum(length(events))"
            " FROM batches"
        )
        sizes.append(size)
    assert sizes[3] - sizes[2] < 1.3 * (sizes[1] - sizes[0])
    assert db.session()[-1].state["notes"] == (await agent.session("s")).state["notes"][:-1]


async def test_one_more_prompt_masks_only_what_is_new(db):
    seen = []
    with Tracer(db.path, redact=lambda value: seen.append(value) or value) as tracer:
        agent = db.agent(lambda request: "Hi", tracer)
        history = (await agent.run("Go", history=[UserMessage("Old")] * 200)).messages
        seen.clear()
        await agent.run("More", history=history)
    assert "More" in seen and "Old" not in seen
    assert db.runs()[1].history == history


@pytest.mark.parametrize(
    "place",
    [
        *("system", "extra", "stop", "description", "attempt", "state"),
        *("middleware", "deferred", "result", "steering", "failure"),
    ],
)
@pytest.mark.parametrize("redact", [True, False])
async def test_a_secret_in_anything_new_is_masked(db, place, redact):
    def at(name):
        return KEY if place == name else "plain"

    @tool(idempotent=True, description=at("description"))
    async def work(context: ToolContext, note: str):
        if len(context.attempts) == 1:
            raise OSError("first") from KeyError(at("attempt"))
        context.state["note"] = at("state")
        context.steer(at("steering"))
        raise Deferred(at("deferred"))

    async def rewrite(context, call_next):
        context.arguments["note"] = at("middleware")
        return await call_next(context)

    failure = ValueError("outer")
    failure.__cause__ = KeyError(at("failure"))
    settings = ModelSettings(stop=[at("stop")], extra={"user": at("extra")})
    options = {"tools": [work], "middleware": [RetryMiddleware(wait=0), rewrite]}
    with Tracer(db.path, redact=redact) as tracer, suppress(ValueError):
        script = [call("work", note=""), failure]
        agent = db.agent(script, tracer, system_prompt=at("system"), settings=settings, **options)
        (job,) = (await agent.run("Go", session_id="s")).pending
        await agent.resume("s", {job.id: Result(at("result"))})
    assert (KEY.encode() in db.bytes()) is not redact
    assert (KEY in render_page(db.session())) is not redact


def family(db, tracer=None):
    inner = Agent(ScriptedProvider(lambda request: f"Of {request.messages[0].text}"))

    def reply(request):
        last = request.messages[-1]
        return call("ask", prompt=last.text) if last.role == "user" else "Done"

    def prompt(context):
        context.state["whose"] = context.messages[0].text
        return f"For {context.messages[0].text}. " + "Shared rules. " * 2000

    return db.agent(reply, tracer, system_prompt=prompt, tools=[inner.as_tool("ask", "Asks.")])


async def test_erasing_a_session_leaves_nothing_of_it_and_all_of_the_others(db):
    agent, chance = family(db), random.Random(1)
    names = [f"person{number:02}" for number in range(30)]
    for name in chance.choices(names, k=120):
        await agent.run(f"{name} " * chance.choice([1, 30, 400]), session_id=name)
    before = {name: db.session(name) for name in await agent.sessions()}
    for name in chance.sample(list(before), len(before)):
        assert db.session(name) == before[name] and name.encode() in db.bytes()
        await agent.delete_session(name)
        assert name.encode() not in db.bytes()
    for table in ("runs", "batches", "pieces", "uses", "model_calls", "tool_calls"):
        assert db.sql(f"SELECT * FROM {table}") == []
    await agent.run(f"{name} again", session_id=name)
    (await replay(db.session(name), agent)).assert_same()


@pytest.mark.parametrize("pauses", [False, True])
async def test_a_tracer_of_a_sub_agent_alone_erases_what_that_did_for_a_session(db, pauses):
    def asking(name):
        def reply(request):
            asked = request.messages[0].text
            return "Done." if request.messages[1:] else call(name, prompt=asked)

        return reply

    @tool(needs_approval=pauses)
    def look(prompt: str): ...

    inner = db.agent(asking("look"), tools=[look])
    middle = Agent(ScriptedProvider(asking("inner")), tools=[inner.as_tool("inner", "Asks.")])
    outer = Agent(ScriptedProvider(asking("middle")), tools=[middle.as_tool("middle", "Asks.")])
    for name in ("private", "public"):
        for pending in (await outer.run(f"{name} words", session_id=name)).pending:
            await outer.resume(name, {pending.id: Approve()})
    assert len(db.session("private")) == 1 + pauses
    await outer.delete_session("private")
    assert b"private" not in db.bytes() and b"public words" in db.bytes()
    with Traces(db.path) as traces:
        assert len(db.runs()) == 1 + pauses and traces.load("last") == db.runs()[-1]


async def test_a_large_file_is_rewritten_once_for_many_erasures(db, monkeypatch):
    monkeypatch.setattr("covo_fsm.tracing.tracer.LARGE_FILE", 0)
    agent = family(db)
    for name in ("first", "second"):
        await agent.run(f"{name} " * 9000, session_id=name)
    for name in ("first", "second"):
        await agent.delete_session(name)
    assert db.runs() == [] and db.sql("PRAGMA freelist_count") > [(0,)]
    db.tracer.close()
    assert db.sql("PRAGMA freelist_count") == [(0,)]


async def test_a_run_that_gets_its_session_by_pausing_is_erased_too(db):
    agent = db.agent([call("add", a=1, b=2), "Hi"], tools=[tool(add, needs_approval=True)])
    paused = await agent.run("Go", history=[UserMessage("private")])
    await agent.run("Go", history=[UserMessage("public")])
    await agent.delete_session(paused.session_id)
    assert b"private" not in db.bytes() and db.runs()[0].history == (UserMessage("public"),)


async def test_deleting_a_session_makes_no_file_and_a_reader_is_no_silent_obstacle(db, monkeypatch):
    monkeypatch.setattr("covo_fsm._support.sqlite.EMPTY_LOG_SECONDS", 0)
    agent = db.agent(["Hi"])
    await agent.delete_session("s")
    assert not db.path.exists()
    await agent.run("private", session_id="s")
    with Traces(db.path) as traces, closing(sqlite3.connect(db.path)) as reader:
        reader.executescript("BEGIN; SELECT * FROM runs")
        with pytest.raises(StoreError, match="has copies"):
            traces.delete_session("s")


async def test_pruning_keeps_a_run_and_its_sub_agents_together(db):
    agent = family(db)
    results = [await agent.run(name, session_id=name) for name in ("old", "newer", "newest")]
    with Traces(db.path) as traces:
        assert traces.prune(keep=2) == 2
        assert traces.load("last").run_id == results[-1].run_id
    assert [len(run.family()) for name in ("newer", "newest") for run in db.session(name)] == [2, 2]


async def test_pieces_that_were_pruned_are_written_again(db):
    agent = db.agent(lambda request: "Hi", system_prompt="Be kind.")
    for _ in range(20):
        await agent.run("Go", session_id="s")
    with Traces(db.path) as traces:
        traces.prune(before=float("inf"))
    assert db.sql("SELECT * FROM pieces") == []
    result = await agent.run("Go", session_id="s")
    assert db.runs()[0].history == result.messages[:-2]


async def test_a_run_in_a_tracing_session_belongs_to_it(db):
    agent = family(db)
    async with db.tracer.start_session("nightly"):
        await agent.run("first")
        await agent.run("second", session_id="own")
    await agent.run("third")
    (nightly,) = db.session("nightly")
    assert [len(run.family()) for run in (nightly, *nightly.children)] == [5, 2, 2]
    assert db.sql("SELECT session_id FROM runs WHERE prompt = 'first' ORDER BY started") == [
        ("nightly",),
        (None,),
    ]
    (await replay([nightly], agent)).assert_same()
    await agent.delete_session("nightly")
    assert b"Of first" not in db.bytes() and len(db.runs()) == 2


async def test_a_trace_that_fails_does_not_fail_a_sub_agents_call(db, tmp_path):
    with pytest.raises(StoreError, match="cut short") as raised:
        await family(db, Tracer(tmp_path / "later" / "traces.db")).run("Go")
    assert raised.value.result.messages[2].text == "Of Go"


async def test_a_run_does_not_wait_for_the_masking_of_another(db):
    entered, go_on = threading.Event(), threading.Event()

    def redact(value):
        if value == "large":
            entered.set()
            assert go_on.wait(20)
        return value

    with Tracer(db.path, redact=redact) as tracer:
        agent = db.agent(lambda request: "Hi", tracer)
        large = asyncio.create_task(agent.run("large"))
        await asyncio.to_thread(entered.wait)
        small = await agent.run("small")
        assert [run.run_id for run in db.runs() if run.finished] == [small.run_id]
        go_on.set()
        await large
    assert [run.finished for run in db.runs()] == [True, True]


async def test_a_long_result_is_in_the_file_once(db):
    text = "".join(f"line {number}\n" for number in range(20_000))
    agent = db.agent([call("read"), "Done", "More"], tools=[tool(lambda: text, name="read")])
    for _ in range(2):
        await agent.run("Go", session_id="s")
    db.tracer.close()
    assert len(db.bytes()) < 2 * len(text)
    (await replay(db.session(), agent, run_tools=True)).assert_same()


def fixture(db, version):
    db.path.write_bytes((ROOT / f"tests/fixtures/traces-v{version}.sqlite").read_bytes())


async def test_a_version_1_file_opens_whole_replays_and_takes_new_runs(db):
    fixture(db, 1)
    agent = db.agent(["Hi"], tools=[add])
    await agent.run("Hello")
    first, second, third = db.runs()
    check_trace([*first.events, *second.events])
    assert [message.text for message in second.history] == ["Add 1 and 2", "", "3", "It is 3."]
    assert db.sql("SELECT name, status FROM tool_calls") == [("add", "completed")]
    (await replay([first, second, third], agent)).assert_same()
    assert "It is 3." in render_page([first, second])
    await agent.delete_session(first.start.session_id)
    assert db.runs() == [third] and b"Add 1 and 2" not in db.bytes()


def test_a_migration_that_is_cut_short_changes_nothing(db, monkeypatch):
    fixture(db, 1)
    with monkeypatch.context() as patch, pytest.raises(StoreError):
        patch.setattr(tables, "VERSION_2", (*tables.VERSION_2, "no SQL"))
        db.runs()
    assert db.sql("PRAGMA user_version") == [(1,)]
    assert len(db.runs()) == 2


async def test_a_version_2_file_opens_whole_and_replays(db):
    fixture(db, 2)
    runs = db.session("support-4812")
    assert sum(len(each.requests) for run in runs for each in run.family()) == 10
    (await replay(runs, desk([]))).assert_same()
