"""Work on large data is done off the event loop, and comes out the same."""

import asyncio
import json
import sqlite3
import threading
from contextlib import closing
from dataclasses import dataclass
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covo_fsm import Agent, Approve, Deferred, Result, RunCancelled, tool
from covo_fsm._support import long_text
from covo_fsm.policies import AuditHook, Redactor
from covo_fsm.rules import at_most
from covo_fsm.testing import ScriptedProvider, call

ROWS = [{"id": n} for n in range(3000)]
threads = set()


@pytest.fixture(autouse=True)
def no_threads_yet():
    threads.clear()


def where():
    threads.add("loop" if threading.current_thread() is threading.main_thread() else "other")


@dataclass
class Row:
    id: int

    def __post_init__(self):
        where()


@pytest.mark.parametrize(("count", "thread"), [(3, "loop"), (3000, "other")])
async def test_arguments_are_validated_there_for_guards_approvals_and_middleware(count, thread):
    @tool(needs_approval=True)
    async def load(rows: list[Row]) -> int:
        return sum(row.id for row in rows)

    async def through(context, call_next):
        return await call_next(context)

    model = ScriptedProvider([call("load", rows=ROWS[:count]), "done"])
    agent = Agent(model, tools=[load], hooks=[AuditHook(lambda _: None)], middleware=[through])
    paused = await agent.run("go", session_id="s")
    result = await agent.resume("s", {paused.pending[0].id: Approve()})
    assert result.messages[2].text == str(sum(range(count)))
    assert threads == {thread}


async def test_they_are_read_there_for_rules_too():
    @dataclass
    class Watched(Row):
        def __getattribute__(self, name):
            where()
            return super().__getattribute__(name)

    @tool
    async def load(table: str, rows: list[Watched]) -> None: ...

    model = ScriptedProvider([[call("load", table="t", rows=ROWS)] * 2, "done"])
    result = await Agent(model, tools=[load], rules=[at_most(1, load, same="table")]).run("go")
    assert [message.is_error for message in result.messages[2:4]] == [False, True]
    assert threads == {"other"}


async def waiting_for_a_result():
    async def job():
        raise Deferred

    agent = Agent(ScriptedProvider([call("job"), "done"]), tools=[job])
    return agent, (await agent.run("go", session_id="s")).pending[0].id


async def test_a_large_result_from_outside_is_read_there():
    class Last:
        def __str__(self):
            where()
            return "last"

    agent, id = await waiting_for_a_result()
    result = await agent.resume("s", {id: Result([*ROWS, Last()])})
    assert json.loads(result.messages[2].text) == [*ROWS, "last"]
    assert threads == {"other"}


async def test_a_caller_who_is_cancelled_meanwhile_has_delivered_nothing():
    class Last:
        def __str__(self):
            loop.call_soon_threadsafe(resuming.cancel)
            return "last"

    agent, id = await waiting_for_a_result()
    loop = asyncio.get_running_loop()
    resuming = asyncio.create_task(agent.resume("s", {id: Result([*ROWS, Last()])}))
    with pytest.raises(asyncio.CancelledError):
        await resuming
    assert [each.id for each in await agent.pending("s")] == [id]


async def result_of(function, *others):
    calls = [call(each.__name__) for each in (function, *others)]
    result = await Agent(ScriptedProvider([calls, "done"]), tools=[function, *others]).run("go")
    return next(json.loads(m.text) for m in result.messages[2:] if m.name == function.__name__)


async def test_a_large_result_is_as_it_was_returned_though_another_call_clears_it():
    cart = {"items": list(ROWS)}

    async def show():
        return cart

    async def clear():
        cart["items"].clear()

    assert await result_of(show, clear) == {"items": ROWS}


async def test_a_cursor_at_the_end_of_a_large_result_is_read_on_its_own_thread():
    with closing(sqlite3.connect(":memory:")) as db:

        async def report():
            return [*ROWS, (n for (n,) in db.execute("SELECT 7"))]

        assert await result_of(report) == [*ROWS, [7]]


async def test_a_stop_while_arguments_are_validated_starts_no_tool():
    entered, release, ran = threading.Event(), threading.Event(), []

    @dataclass
    class Slow:
        id: int

        def __post_init__(self):
            entered.set()
            release.wait(60)

    async def load(rows: list[Slow]) -> None:
        ran.append(True)

    agent = Agent(ScriptedProvider([call("load", rows=ROWS)]), tools=[load])
    run = await agent.start("go", session_id="s")
    await asyncio.to_thread(entered.wait, 60)
    run.cancel()
    with pytest.raises(RunCancelled):
        await run.result()
    release.set()
    assert not ran and (await agent.history("s"))[-1].is_error


async def test_a_large_audit_record_is_redacted_there_and_keeps_its_place():
    records = []

    def redact(details):
        if len(str(details)) > 50_000:
            where()
        return Redactor()(details)

    async def read() -> str:
        return "line\n" * 20_000 + "password: hunter2"

    hook = AuditHook(records.append, redact=redact)
    await Agent(ScriptedProvider([call("read"), "done"]), tools=[read], hooks=[hook]).run("go")
    assert threads == {"other"}
    assert [record["number"] for record in records] == list(range(len(records)))
    assert "password: [REDACTED]" in str(records) and "hunter2" not in str(records)


PIECES = [
    *("word ", "\n", "x" * 30, '"', "}", "İ", "password: ", "token={", "Bearer abc123def456"),
    *("sk-abcdefgh12", "https://u:pw@host ", "-----BEGIN PRIVATE KEY", "-----END KEY-----"),
    *("mysql -u me -psecret ", "<secret>", "STRIPE_KEY=abc", "Cookie: a=1"),
]


@given(st.lists(st.sampled_from(PIECES), min_size=10, max_size=60), st.integers(1, 50))
def test_text_that_is_redacted_in_steps_is_as_if_redacted_whole(pieces, step):
    text, redactor = "".join(pieces), Redactor()
    whole = redactor(text)
    with patch.object(long_text, "STEP", step):
        assert redactor(text) == whole


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_a_stop_while_a_large_result_is_read_does_not_lose_it(kind):
    stopped = threading.Event()

    class Last:
        def __str__(self):
            if not stopped.is_set():
                run.cancel()
                stopped.wait(0.1)  # for the run to take note
                stopped.set()
            return "last"

    def report():
        return [*ROWS, Last()]

    async def report_async():
        return report()

    tools = [tool(report if kind == "sync" else report_async, name="report")]
    agent = Agent(ScriptedProvider([call("report")]), tools=tools)
    run = await agent.start("go", session_id="s")
    with pytest.raises(RunCancelled):
        await run.result()
    assert json.loads((await agent.history("s"))[-1].text) == [*ROWS, "last"]
