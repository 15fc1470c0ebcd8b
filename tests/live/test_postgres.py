import asyncio
import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psycopg
import pytest

from covo_fsm import Agent, Approve, SessionBusy, StoreError, UsageError
from covo_fsm._support import forks
from covo_fsm.stores import PostgresStore, postgres, postgres_connection, postgres_pool
from covo_fsm.testing import ScriptedProvider, call, check_store
from tests.durable import test_loading
from tests.durable.crashes import RECOVERIES, Crashes, _wait_until_free
from tests.durable.processes import FORK, PATIENCE, Child, die, in_child, race
from tests.durable.support import Ledger, WatchedStore, results, shop
from tests.flows import support as flows
from tests.live.postgres import PASSWORD, pgbouncer, relay, running_postgres
from tests.providers.servers import closed_port
from tests.stores.test_version_1 import FIXTURES, HISTORY, RECORDS

pytestmark = pytest.mark.live


@pytest.fixture(scope="module")
def server():
    with running_postgres() as server:
        yield server


@pytest.fixture
def schema():
    return f"s{os.urandom(6).hex()}"


@pytest.fixture
def make_store(server, schema):
    made = []

    def make(url=server.url, kind=PostgresStore, **options):
        made.append(kind(url, **{"schema": schema, **options}))
        return made[-1]

    yield make
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda store: asyncio.run(store.aclose()), made))


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(postgres, "LEASE_SECONDS", 0.05)


async def write(store, session_id, *records):
    journal = await store.open(session_id)
    await journal.append(records)
    await journal.close()


def connections(server):
    query = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'covo-fsm'"
    return server.sql(query)[0][0]


def eventually(condition):
    while not condition():  # pytest's timeout ends this
        time.sleep(0.01)


def test_it_passes_the_conformance_check(make_store):
    check_store(make_store)


@pytest.mark.parametrize("recovery", [*RECOVERIES, "random"])
def test_a_killed_process_is_recovered(make_store, tmp_path, short_lease, recovery):
    crashes = Crashes(make_store, tmp_path)
    crashes.at_random(50, seed=8) if recovery == "random" else crashes.at_every_moment(recovery)
    assert crashes.seen["pending"] and crashes.seen["ran with no result"]


@pytest.mark.parametrize("mode", ["immediate", "fast"])
async def test_a_run_goes_on_when_the_server_restarts_before_each_write(
    server, make_store, ledger, mode
):
    starts = []

    def restart(_):
        if starts:
            starts[-1].join()
        server.stop(mode)
        starts.append(threading.Timer(0.1, server.start))
        starts[-1].start()

    store = make_store()
    await store.sessions()
    agent = shop(WatchedStore(store, restart), ledger, "send:a")
    result = await agent.run("Go.", session_id="s")
    starts[-1].join()
    assert len(starts) == 6
    assert (result.output, ledger.ran) == ("done", ["a"])
    assert await agent.history("s") == list(result.messages)
    await (await make_store().open("s")).close()


@pytest.mark.parametrize("lost", ["the answer", "the statement"])
async def test_a_connection_cut_at_any_statement_loses_and_doubles_nothing(
    server, make_store, ledger, monkeypatch, lost
):
    monkeypatch.setattr(postgres_pool, "RETRY_SECONDS", 0)
    tags = b"INSERT 0 1\0", b"SELECT 1\0", b"UPDATE 1\0"
    seen, ours, cuts = set(), [False], []

    def cut(data, is_answer):
        """Each statement about the session, the first time that it is sent."""
        if not is_answer:
            ours[0] = postgres._key("s") in data and data not in seen
            seen.add(data)
        strikes = any(tag in data for tag in tags) if lost == "the answer" else not is_answer
        if ours[0] and strikes:
            cuts.append(data)
        return ours[0] and strikes

    with relay(server, cut) as url:
        store = make_store(url, pool_size=1)
        agent = shop(store, ledger, "send:a refund:b")
        (waiting,) = (await agent.run("Go.", session_id="s")).pending
        result = await agent.resume("s", {waiting.id: Approve()})
        await agent.aclose()
    assert len(cuts) >= 10
    assert (result.output, ledger.ran) == ("done", ["a", "b"])
    assert await Agent(store=make_store()).history("s") == list(result.messages)


async def test_a_write_in_doubt_is_followed_by_no_other(server, make_store, monkeypatch):
    monkeypatch.setattr(postgres_pool, "OUTAGE_SECONDS", 0)
    cutting = threading.Event()
    with relay(server, lambda data, is_answer: is_answer and cutting.is_set()) as url:
        store = make_store(url)
        journal = await store.open("s")
        cutting.set()
        with pytest.raises(StoreError, match="PostgreSQL"):
            await journal.append([b"1"])
        cutting.clear()
        assert await store.read("s") == [b"1"]
        with pytest.raises(StoreError, match="an earlier write"):
            await journal.append([b"2"])
        await journal.close()
        await write(store, "s", b"3")
        assert await store.read("s") == [b"1", b"3"]


async def test_a_silent_server_is_asked_again_and_then_given_up_on(server, make_store, monkeypatch):
    monkeypatch.setattr(postgres_connection, "SILENCE_SECONDS", 0.5)
    to_withhold, ended = [], threading.Event()

    def withhold(data, is_answer):
        return is_answer and to_withhold and to_withhold.pop() and ended.wait()

    with relay(server, withhold) as url:
        journal = await (store := make_store(url)).open("s")
        try:
            to_withhold.append(True)
            await journal.append([b"1"])
            assert not to_withhold
            monkeypatch.setattr(postgres_pool, "OUTAGE_SECONDS", 0)
            to_withhold.append(True)
            with pytest.raises(StoreError, match=r"no answer for 0\.5 s") as caught:
                await journal.append([b"2"])
        finally:
            ended.set()
        require_no_password(caught.value)
        await journal.close()
        assert await store.read("s") == [b"1", b"2"]


async def test_an_answer_that_keeps_coming_is_waited_for(server, make_store, monkeypatch):
    await write(make_store(), "s", record := os.urandom(2**21))
    monkeypatch.setattr(postgres_connection, "SILENCE_SECONDS", 0.5)
    monkeypatch.setattr(postgres_pool, "OUTAGE_SECONDS", 0)
    with relay(server, lambda data, is_answer: time.sleep(len(data) / len(record))) as url:
        assert await make_store(url).read("s") == [record]


async def test_a_lock_is_waited_for_as_an_outage_is(server, make_store, schema, monkeypatch):
    settings = postgres_connection.SETTINGS.replace(b"5s", b"50ms")
    monkeypatch.setattr(postgres_connection, "SETTINGS", settings)
    await write(store := make_store(), "s", b"1")
    waiters, query = set(), "SELECT pid FROM pg_locks WHERE NOT granted"
    with psycopg.connect(server.url) as other:
        other.execute(f"LOCK {schema}.records")
        with monkeypatch.context() as impatient, pytest.raises(StoreError, match="lock timeout"):
            impatient.setattr(postgres_pool, "OUTAGE_SECONDS", 0)
            await store.read("s")
        reading = asyncio.create_task(store.read("s"))
        while len(waiters) < 2 and not reading.done():
            waiters.update(await asyncio.to_thread(server.sql, query))
    assert await reading == [b"1"]


async def test_a_long_outage_fails_the_run_and_a_resume_repeats_no_call(
    server, make_store, ledger, monkeypatch, short_lease
):
    monkeypatch.setattr(postgres_pool, "OUTAGE_SECONDS", 0.3)
    agent = shop(make_store(), ledger, "send:a", moment=lambda: ledger.ran and server.stop())
    try:
        with pytest.raises(StoreError, match="refused"):
            await agent.run("Go.", session_id="s")
    finally:
        server.start()
    await _wait_until_free(agent.store, "s")
    result = await agent.resume("s")
    assert "outcome unknown" in results(result.messages)["a"].text
    assert (result.output, ledger.ran) == ("done", ["a"])


async def test_waiting_for_the_server_blocks_no_loop_and_can_be_cancelled(server, make_store):
    await (store := make_store()).sessions()
    with server.away():
        for waits in store.read, store.open:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(waits("s"), 0.1)
    await write(store, "s", b"1")
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_lease_is_renewed_also_after_a_restart_and_while_another_row_is_locked(
    server, make_store, schema, monkeypatch
):
    monkeypatch.setattr(postgres, "RENEW_SECONDS", 0.05)
    store = make_store()
    journals = [await store.open(id) for id in "ab"]
    with server.away("fast"):
        pass
    query = f"SELECT expires FROM {schema}.sessions WHERE id = 'b'"
    with psycopg.connect(server.url) as other:
        other.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        other.execute(f"SELECT 1 FROM {schema}.sessions WHERE id = 'a' FOR UPDATE")
        for _ in range(2):
            eventually(partial(lambda before: server.sql(query) > before, server.sql(query)))
    for journal in journals:
        await journal.close()


def test_a_dead_holders_lease_ends_within_30_seconds_on_the_servers_clock(
    server, make_store, schema, monkeypatch
):
    async def hold():
        monkeypatch.setattr(time, "time", lambda: 4e9)
        await make_store().open("s")
        die()

    with Child(hold) as child:
        child.wait_until_killed()
    with pytest.raises(SessionBusy):
        asyncio.run(make_store().open("s"))
    assert server.sql(f"SELECT expires < now() + '30 s' FROM {schema}.sessions") == [(True,)]


def test_a_frozen_holder_is_replaced_and_then_changes_nothing(make_store, short_lease):
    async def freeze():
        journal = await make_store().open("s")
        await journal.append([b"1"])
        os.kill(os.getpid(), signal.SIGSTOP)
        try:
            await journal.append([b"late"])
        finally:
            await journal.close()

    store = make_store()
    with Child(freeze) as child:
        child.wait_until_frozen()
        asyncio.run(_wait_until_free(store, "s"))
        successor = asyncio.run(store.open("s"))
        child.send_signal(signal.SIGCONT)
        with pytest.raises(StoreError, match="no longer held"):
            child.result()
    asyncio.run(successor.append([b"2"]))
    asyncio.run(successor.close())
    assert asyncio.run(store.read("s")) == [b"1", b"2"]


def test_replicas_that_race_make_the_tables_once_and_one_gets_the_session(
    server, make_store, schema
):
    async def take(_):
        try:
            return bool(await make_store().open("s"))
        except SessionBusy:
            return False

    assert sum(race(take)) == 1
    assert server.sql(f"SELECT version FROM {schema}.format") == [(1,)]


def test_one_store_serves_threads_loops_and_both_sides_of_a_fork(make_store):
    store = make_store(pool_size=2)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: asyncio.run(write(store, f"t{n}", b"%d" % n)), range(24)))
    journal = asyncio.run(store.open("parent"))

    async def child():
        with pytest.raises(StoreError, match="no longer held"):
            await journal.append([b"child"])
        await journal.close()
        with pytest.raises(SessionBusy):
            await store.open("parent")
        await write(store, "child", b"child")
        await store.aclose()
        return [await store.read(f"t{n}") for n in range(24)]

    assert in_child(child) == [[b"%d" % n] for n in range(24)]
    asyncio.run(journal.append([b"parent"]))
    asyncio.run(journal.close())
    assert [asyncio.run(store.read(id)) for id in ("parent", "child")] == [[b"parent"], [b"child"]]


@pytest.mark.parametrize("held_at", [b"SCRAM-SHA-256", b"COMMIT"], ids=["connecting", "statement"])
def test_a_fork_waits_until_the_stores_threads_are_out_of_libpq(
    server, make_store, monkeypatch, held_at
):
    monkeypatch.setattr(forks, "LONGEST_WAIT_SECONDS", PATIENCE)
    arrived, passed_on = threading.Event(), threading.Event()

    def hold_back(data, is_answer):
        if held_at in data and not arrived.is_set():
            arrived.set()
            time.sleep(0.2)
            passed_on.set()

    with relay(server, hold_back) as url, ThreadPoolExecutor() as threads:
        store = make_store(url)
        listing = threads.submit(asyncio.run, store.sessions())
        arrived.wait()
        assert in_child(passed_on.is_set)
        assert listing.result() == []
        asyncio.run(store.aclose())


async def test_300_running_sessions_share_the_pool_and_closing_empties_it(server, make_store):
    everyone, counts = asyncio.Barrier(300), []

    async def respond(request):
        if await everyone.wait() == 0:
            counts.append(connections(server))
        return request.messages[0].text

    eventually(lambda: connections(server) == 0)
    async with Agent(ScriptedProvider(respond), store=make_store(pool_size=3)) as agent:
        await asyncio.gather(*(agent.run(f"{n}", session_id=f"{n}") for n in range(300)))
        assert asyncio.all_tasks() == {asyncio.current_task()}
        for n in range(300):
            assert [message.text for message in await agent.history(f"{n}")] == [f"{n}"] * 2
    assert counts in ([3], [4])
    eventually(lambda: connections(server) == 0)


async def test_idle_connections_are_closed(server, make_store, monkeypatch):
    monkeypatch.setattr(postgres_pool, "IDLE_SECONDS", 0.05)
    await write(store := make_store(), "s", b"1")
    eventually(lambda: connections(server) == 0)
    assert await store.read("s") == [b"1"]


def test_a_dropped_store_warns_and_takes_its_connections_and_threads_with_it(
    server, schema, monkeypatch
):
    async def use():
        store = PostgresStore(server.url, schema=schema)
        agent = Agent(ScriptedProvider(lambda request: "ok"), store=store)
        await asyncio.gather(*(agent.run("Go.", session_id=f"{n}") for n in range(8)))
        return agent, await store.open("never closed")

    monkeypatch.setattr(postgres, "RENEW_SECONDS", 0.05)
    before = set(threading.enumerate())
    kept = asyncio.run(use())
    eventually(lambda: connections(server) == 9)
    with pytest.warns(ResourceWarning, match="PostgresStore was dropped unclosed") as caught:
        del kept
        eventually(lambda: gc.collect() >= 0 and len(caught))
    eventually(lambda: connections(server) == 0 and set(threading.enumerate()) <= before)


async def test_200_runs_at_once_go_through_pgbouncer_in_transaction_mode(server, make_store):
    def respond(request):
        return call("echo", text=request.messages[0].text) if len(request.messages) < 7 else "done"

    async def echo(text: str) -> str:
        """Say it back."""
        return text

    with pgbouncer(server) as url:
        async with Agent(ScriptedProvider(respond), tools=[echo], store=make_store(url)) as agent:
            runs = await asyncio.gather(*(agent.run(f"{n}", session_id=f"{n}") for n in range(200)))
            for n, run in enumerate(runs):
                assert (run.output, run.messages[-2].text) == ("done", f"{n}")
                assert await agent.history(f"{n}") == list(run.messages)


async def test_each_write_through_pgbouncer_has_our_settings_and_leaves_none_behind(
    server, make_store, schema
):
    names = "synchronous_commit", "lock_timeout", "transaction_isolation"
    settings = "ARRAY[" + ", ".join(f"current_setting('{name}')" for name in names) + "]"
    with pgbouncer(server) as url:
        await (store := make_store(url)).sessions()
        server.sql(f"ALTER TABLE {schema}.records ADD settings text[] DEFAULT {settings}")
        await asyncio.gather(*(write(store, f"{n}", b"1") for n in range(30)))
        with psycopg.connect(url) as other:
            left = other.execute(f"SELECT {settings}").fetchall()
    assert left == [(["off", "0", "serializable"],)]
    used = server.sql(f"SELECT DISTINCT settings FROM {schema}.records")
    assert used == [(["on", "5s", "read committed"],)]


async def test_a_server_that_is_read_only_after_a_failover_is_waited_for(
    server, make_store, monkeypatch
):
    journal = await (store := make_store()).open("s")
    await journal.append([b"1"])
    server.demote()
    try:
        assert await store.read("s") == [b"1"]
        with monkeypatch.context() as impatient, pytest.raises(StoreError, match="read-only"):
            impatient.setattr(postgres_pool, "OUTAGE_SECONDS", 0)
            await store.open("other")
        writing = asyncio.create_task(journal.append([b"2"]))
        assert not (await asyncio.wait([writing], timeout=0.5))[0]
    finally:
        server.promote()
    await writing
    await journal.close()
    assert await store.read("s") == [b"1", b"2"]


async def test_a_connection_that_is_left_on_a_demoted_server_is_replaced(server, make_store):
    with running_postgres() as old:
        hosts = f"host=127.0.0.1,127.0.0.1 port={old.port},{server.port}"
        store = make_store(f"{hosts} user=covo password={PASSWORD} dbname=postgres")
        await write(store, "before", b"1")
        old.sql("ALTER SYSTEM SET default_transaction_read_only = on")
        old.sql("SELECT pg_reload_conf()")
        eventually(lambda: old.sql("SHOW transaction_read_only") == [("on",)])
        await write(store, "after", b"2")
    assert await make_store().sessions() == ["after"]


@pytest.mark.parametrize("kind", ["sync", "async", "lambda"])
async def test_a_function_is_asked_before_each_new_connection(server, make_store, schema, kind):
    tokens, loop = [], asyncio.get_running_loop()

    def rotate():
        tokens.append(f"horse{len(tokens)}")
        server.sql(f"ALTER USER {schema} PASSWORD '{tokens[-1]}'")
        return server.url.replace(f"covo:{PASSWORD}", f"{schema}:{tokens[-1]}")

    async def rotate_async():
        assert asyncio.get_running_loop() is loop
        return rotate()

    server.sql(f"CREATE USER {schema}; CREATE SCHEMA AUTHORIZATION {schema}")
    source = {"sync": rotate, "async": rotate_async, "lambda": lambda: rotate_async()}[kind]
    store = make_store(source)
    assert tokens == []
    await write(store, "s", b"1")
    assert len(tokens) == 1
    server.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s", schema)
    eventually(lambda: not server.sql("SELECT 1 FROM pg_stat_activity WHERE usename = %s", schema))
    assert await store.read("s") == [b"1"]
    assert len(tokens) == 2
    assert "horse" not in repr(store)


async def test_a_function_that_fails_is_named_and_its_string_is_not(
    server, make_store, monkeypatch
):
    def sealed():
        raise RuntimeError("the vault is sealed")

    async def silent():
        await asyncio.Event().wait()

    monkeypatch.setattr(postgres_connection, "SILENCE_SECONDS", 1)
    for source, cause in [
        (sealed, "RuntimeError: the vault is sealed"),
        (silent, "no connection string for 1 s"),
        (lambda: None, "connection string must be"),
        (lambda: "postgresql://me:a@horse@127.0.0.1/db", "connection string must be"),
        (lambda: server.url.replace("battery", "staple"), "password authentication failed"),
    ]:
        with pytest.raises(StoreError, match=cause) as caught:
            await make_store(source).sessions()
        require_no_password(caught.value)


async def test_a_lease_is_renewed_while_the_loop_of_the_function_is_blocked(
    server, make_store, schema, monkeypatch
):
    async def url():
        return server.url

    monkeypatch.setattr(postgres, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(postgres_connection, "SILENCE_SECONDS", 1)
    journal = await make_store(url).open("s")
    before = server.sql(query := f"SELECT expires FROM {schema}.sessions")
    eventually(lambda: server.sql(query) > before)
    await journal.close()


def test_a_script_that_never_closes_its_store_exits_quietly(server, schema):
    script = (
        "import sys, covo_fsm; assert 'psycopg' not in sys.modules\n"
        "from covo_fsm.stores import PostgresStore\n"
        "store = PostgresStore(sys.argv[1], schema=sys.argv[2])\n"
        "print(covo_fsm.Agent(store=store).sessions_sync())"
    )
    command = [sys.executable, "-W", "error", "-c", script, server.url, schema]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")


async def test_any_id_and_any_result_is_stored(make_store):
    def odd() -> str:
        """Give odd text."""
        return "a\0b\ud800"

    longest = "".join(chr(0x10000 + n * 7919 % 0xFFFFF) for n in range(1024))  # incompressible
    ids = sorted([longest, longest[:-1] + "\0", "\udc00"])
    script = ScriptedProvider(itertools.cycle([call("odd"), "ok"]))
    agent = Agent(script, tools=[odd], store=make_store())
    for id in ids:
        await agent.run("Go.", session_id=id)
        assert (await agent.history(id))[2].text == "a\0b\ufffd"
    assert await agent.sessions() == ids


async def test_version_1_opens_whole(server, make_store):
    server.load(FIXTURES / "sessions-v1.postgres.sql")
    store = make_store(schema="covo_fsm")
    assert await store.sessions() == ["s", "é\ud800"]
    assert await store.read("s", superseded=True) == RECORDS
    assert await Agent(store=store).history("s") == HISTORY
    await write(store, "s", b"{}")
    assert await store.read("s") == [*RECORDS[2:], b"{}"]


async def test_a_newer_format_is_refused(server, make_store, schema):
    await make_store().sessions()
    server.sql(f"UPDATE {schema}.format SET version = 2")
    store = make_store()
    for _ in range(2):
        with pytest.raises(StoreError, match=r"has format 2.*upgrade"):
            await store.open("s")
    assert server.sql(f"SELECT * FROM {schema}.sessions") == []


async def test_anothers_tables_are_left_alone(server, make_store, schema):
    server.sql(f"CREATE SCHEMA {schema} CREATE TABLE sessions (cookie text)")
    with pytest.raises(StoreError, match='"sessions" already exists'):
        await make_store().sessions()
    tables = server.sql("SELECT tablename FROM pg_tables WHERE schemaname = %s", schema)
    assert tables == [("sessions",)]


async def test_a_role_needs_no_more_than_a_schema_of_its_own(server, make_store, schema):
    server.sql(f"CREATE USER {schema} PASSWORD '{PASSWORD}'; CREATE SCHEMA AUTHORIZATION {schema}")
    await write(store := make_store(server.url.replace("//covo", f"//{schema}")), "s", b"1")
    assert await store.read("s") == [b"1"]


def require_no_password(error):
    assert error.__cause__ is error.__context__ is None
    assert "horse" not in repr(error)


async def test_errors_name_the_cause_and_not_the_password(server, make_store):
    with closed_port() as port:
        for url, cause in [
            (server.url.replace("battery", "staple"), "password authentication failed"),
            (f"{server.url}x", '"postgresx" does not exist'),
            (server.url_on(port), "refused"),
        ]:
            with pytest.raises(StoreError, match=cause) as caught:
                await (store := make_store(url)).open("s")
            require_no_password(caught.value)
            assert "horse" not in repr(store) and "127.0.0.1" in repr(store)


@pytest.mark.parametrize(
    ("conninfo", "options"),
    [
        ("postgresql://me:a@horse@127.0.0.1/db", {}),
        ("postgresql://me:horse/a@127.0.0.1/db", {}),
        ("postgresql://me:horse%zz@127.0.0.1/db", {}),
        ("postgresql+psycopg://me:horse@127.0.0.1/db", {}),
        ("host=127.0.0.1 password=a horse", {}),
        (None, {}),
        ("host=127.0.0.1", {"schema": 'a"; --'}),
        ("host=127.0.0.1", {"pool_size": 0}),
        ("host=127.0.0.1", {"pool_size": 1001}),
    ],
)
def test_bad_settings_are_refused_at_once(conninfo, options):
    with pytest.raises(UsageError, match=next(iter(options), "connection string")) as caught:
        PostgresStore(conninfo, **options)
    require_no_password(caught.value)


def test_a_signal_from_another_process_waits_for_the_run_and_counts_once(make_store):
    is_running, was_busy = FORK.Event(), FORK.Event()

    class Watched(PostgresStore):
        async def open(self, session_id):
            try:
                return await super().open(session_id)
            except SessionBusy:
                was_busy.set()
                raise

    class Holding:
        async def before_tool_batch(self, context):
            is_running.set()
            assert await asyncio.to_thread(was_busy.wait, PATIENCE)

    async def webhook():
        assert is_running.wait(PATIENCE)
        agent = flows.shop(flow=flows.checkout, store=make_store(kind=Watched))
        result = await agent.signal("s", "paid", signal_id="evt-7")
        return result.stage, flows.moves(agent)

    with Child(webhook) as child:
        agent = flows.shop(flow=flows.checkout, store=make_store(), hooks=[Holding()])
        agent.model.queue += [flows.calls("verify pay")]
        assert agent.run_sync("Go.", session_id="s").stage == "paying"
        assert child.result() == ("done", [("done", "signal")])
    agent.set_stage_sync("s", "paying")
    assert in_child(webhook) == ("paying", [])


async def test_it_leaves_out_the_records_that_it_is_told_to(make_store):
    await test_loading.test_a_store_leaves_out_what_it_is_told_to(make_store())


async def test_a_session_that_another_replica_has_made_anew_is_read_anew(make_store):
    await test_loading.test_a_session_that_is_made_anew_with_the_same_end_is_not_taken_for_the_old(
        make_store()
    )
