import asyncio
import json
import sqlite3
from contextlib import closing

import pytest

from covo_fsm import Agent, Approve, Lifecycle, Usage, tool
from covo_fsm.cli import main
from covo_fsm.stores import SQLiteStore
from covo_fsm.testing import ScriptedProvider, call
from covo_fsm.tracing import RecordedRun
from tests.support import add
from tests.tracing.support_desk import converse, desk

ESCAPES = "\x1b[2J\x9b31m\u202e"


@pytest.fixture
def traces(db, capsys):
    def run(*arguments):
        code = main(["traces", *map(str, arguments), "--db", str(db.path)])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def run_id(db):
    script = [[call("add", a=1, b=2), call(ESCAPES)], [f"It is 3 {ESCAPES}", Usage(10, 5)]]
    return db.agent(script, tools=[add]).run_sync(f"Add {ESCAPES}", session_id=ESCAPES).run_id


def begin(db, run_id):
    lifecycle = Lifecycle(run_id)
    lifecycle.subscribe(db.tracer)
    lifecycle.emit("agent_start")
    lifecycle.flush()


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (["list"], "completed"),
        (["list", "--json"], '"turns":2'),
        (["stats"], "scripted"),
        (["show", "RUN"], "tool_execution_end completed add -> 3"),
        (["export", "RUN"], '"type":"agent_end"'),
        (["html", "RUN"], "<html"),
    ],
)
def test_each_view_shows_the_run_and_no_escape_sequence(traces, run_id, arguments, shown):
    code, out, err = traces(*(run_id[:6] if word == "RUN" else word for word in arguments))
    assert (code, err) == (0, "") and shown in out
    assert not set(out) & set("\x1b\x9b\u202e")


@pytest.mark.parametrize("exists", [False, True])
def test_an_export_is_private_and_passes_check(traces, run_id, tmp_path, exists):
    file = tmp_path / "run.jsonl"
    if exists:
        file.touch()
        file.chmod(0o644)
    assert traces("export", run_id, file) == (0, "", "")
    assert file.stat().st_mode & 0o777 == 0o600
    assert main(["check", str(file)]) == 0


@pytest.mark.parametrize("side", ["-wal", "-shm"])
def test_an_export_does_not_overwrite_the_databases_side_files(db, traces, run_id, side):
    code, _, err = traces("export", run_id, f"{db.path}{side}")
    assert code == 2 and "belongs to a database" in err and db.runs()[0].finished


def test_an_unfinished_run_is_marked_in_every_view(db, traces, run_id):
    begin(db, "open")
    assert "unfinished" in traces("show", "open")[1] and "unfinished" in traces("export", "open")[2]
    for filter, found in (("--status=unfinished", "open"), (f"--session={ESCAPES}", run_id)):
        assert [row["run_id"] for row in json.loads(traces("list", filter, "--json")[1])] == [found]


def test_stats_count_calls_and_tokens(traces, run_id):
    stats = json.loads(traces("stats", "--json")[1])
    assert [(m["model"], m["calls"], m["input_tokens"]) for m in stats["models"]] == [
        ("scripted", 2, 10)
    ]
    assert {t["tool"]: t["not_completed"] for t in stats["tools"]} == {"add": 0, ESCAPES: 1}


def test_a_sub_agent_is_listed_within_its_caller_and_counted_once(db, traces):
    inner = Agent(ScriptedProvider([["Hi", Usage(7, 1)]]))
    agent = db.agent([call("ask", prompt="Hi"), "Done"], tools=[inner.as_tool("ask", "Asks.")])
    run_id = agent.run_sync("Go").run_id
    assert [line.split()[1] for line in traces("list")[1].splitlines()] == [
        "WITHIN",
        run_id[:12],
        "-",
    ]
    (stats,) = json.loads(traces("stats", "--json")[1])["runs"]
    assert (stats["runs"], stats["input_tokens"]) == (2, 7)


def test_prune_erases_old_runs_and_keeps_the_history_that_others_began_with(db, traces):
    agent = db.agent(lambda request: "Hi")
    for session in ("forgotten", "forgotten", "kept", "kept", "kept"):
        agent.run_sync(f"I am {session}", session_id=session)
    last = db.runs()[-1]
    assert traces("prune", "--older-than", "1d")[1] == "pruned 0 run(s)\n"
    assert traces("prune", "--older-than", "0s", "--keep", 1)[1] == "pruned 4 run(s)\n"
    assert db.runs() == [last] and len(last.history) == 4
    assert b"forgotten" not in db.bytes()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["show", "zz"], "has no run"),
        (["show", ""], "has no run"),
        (["show", "%"], "has no run"),
        (["export", "twin", "out"], "ambiguous"),
        (["html", "zz", "out"], "has no run"),
        (["export", "twin1", "traces.db"], "belongs to a database"),
        (["show"], "either a RUN or --session"),
        (["show", "twin1", "--session", "s"], "either a RUN or --session"),
        (["html", "--session", "nobody", "out"], "has no session 'nobody'"),
        (["export", "--session", "last", "out"], "has no session"),
        (["delete", "--session", "nobody"], "has no session"),
        (["replay", "no_such_module:agent", "twin1"], "cannot import"),
        (["prune"], "say what to prune"),
        (["prune", "--keep", "-1"], "say what to prune"),
        (["prune", "--older-than", "soon"], "an age is"),
        (["list", "--limit", "0"], "at least 1"),
    ],
)
def test_bad_arguments_get_one_line_and_change_nothing(db, traces, monkeypatch, arguments, said):
    monkeypatch.chdir(db.path.parent)
    for id in ("twin1", "twin2"):
        begin(db, id)
    db.tracer.close()
    before = db.bytes()
    code, out, err = traces(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1) and said in err
    assert list(db.path.parent.iterdir()) == [db.path] and db.bytes() == before


@pytest.mark.parametrize("content", ["missing", "empty", "text", "another database"])
@pytest.mark.parametrize(
    "action",
    ["list", "show a", "stats", "export a", "html a", "prune --keep 1", "delete --session s"],
)
def test_what_is_no_trace_database_gets_one_line_and_is_left_alone(db, traces, content, action):
    if content == "another database":
        with closing(sqlite3.connect(db.path)) as connection:
            connection.execute("CREATE TABLE runs (a)")
    elif content != "missing":
        db.path.write_text("Some notes.\n" * 50 * (content == "text"))
    before = list(db.path.parent.iterdir()), db.bytes()
    code, out, err = traces(*action.split())
    assert (code, out, err.count("\n")) == (2, "", 1) and str(db.path) in err
    assert (list(db.path.parent.iterdir()), db.bytes()) == before


APP = """
from tests.tracing.support_desk import desk

def same():
    return desk([])

def changed():
    return desk([], policy="Always refund.")
"""


@pytest.fixture
def session(db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "desk.py").write_text(APP)
    db.agent(["Hi"]).run_sync("Someone else", session_id="other")
    agent = desk([])
    agent.subscribe(db.tracer)
    asyncio.run(converse(agent, "s"))


def test_a_session_is_shown_exported_checked_and_drawn(db, traces, session, capsys):
    code, out, _ = traces("show", "--session", "last")
    assert code == 0 and "Someone" not in out and out.count("\nrun ") == 9
    assert 'carrier {"prompt":"Claim parcel P-9."}\n      run ' in out
    assert "agent_start set_stage" in traces("show", "last")[1]
    assert traces("export", "--session", "s", "s.jsonl") == (0, "", "")
    assert RecordedRun.read_session("s.jsonl") == db.session()
    assert traces("html", "--session", "s", "s.html") == (0, "", "")
    pictures = []
    for file in ("s.jsonl", "traces.db"):
        assert main(["check", file]) == 0 and "ok" in capsys.readouterr().out
        only = ["--session", "s"] * (file == "traces.db")
        assert main(["diagram", "--agent", "desk.py:same", "--trace", file, *only]) == 0
        pictures.append(capsys.readouterr().out)
    assert pictures[0] == pictures[1]


def test_replay_reports_a_changed_prompt_unless_told_not_to(traces, session):
    assert traces("replay", "desk.py:same", "--session", "s") == (
        0,
        "ok: 10 run(s) replay the same\n",
        "",
    )
    code, _, err = traces("replay", "desk.py:changed", "--session", "s")
    assert (code, err.count("\n")) == (1, 1) and "system_prompt was 'Never refund" in err
    assert traces("replay", "desk.py:changed", "--session", "s", "--ignore-requests")[0] == 0


def test_delete_erases_a_session(db, traces, session):
    assert traces("delete", "--session", "s") == (0, "erased 12 run(s)\n", "")
    assert len(db.runs()) == 1 and b"P-9" not in db.bytes()


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM pieces",
        "UPDATE pieces SET data = CAST('{}' AS BLOB) WHERE data IS NOT NULL",
        "UPDATE pieces SET parts = json_array(hash) WHERE data IS NULL",
        "UPDATE batches SET events = substr(events, 9)",
        "UPDATE batches SET events = '[1]'",
        """UPDATE batches SET events = replace(events, '"added":[', '"added":[0,')""",
        """UPDATE batches SET events = replace(events, '"began":', '"began":"x","y":')""",
        "DELETE FROM batches",
    ],
)
def test_a_damaged_session_gets_one_line(db, traces, session, damage):
    db.sql(damage)
    code, out, err = traces("html", "--session", "s", "out")
    assert (code, out, err.count("\n")) == (2, "", 1) and "is damaged" in err
    assert main(["diagram", "--trace", "traces.db"]) == 2
    assert not (db.path.parent / "out").exists()


@pytest.mark.parametrize("action", ["export", "html"])
def test_a_session_store_is_not_overwritten(traces, run_id, tmp_path, action):
    with Agent(ScriptedProvider(["Hello"]), store=SQLiteStore(tmp_path / "shop.db")) as agent:
        agent.run_sync("Hi", session_id="s")
    before = (tmp_path / "shop.db").read_bytes()
    code, _, err = traces(action, run_id, tmp_path / "shop.db")
    assert code == 2 and "belongs to a database" in err
    assert (tmp_path / "shop.db").read_bytes() == before


def test_an_approved_call_counts_once(db, traces):
    agent = db.agent([call("add", a=1, b=2), "3"], tools=[tool(add, needs_approval=True)])
    (waiting,) = agent.run_sync("Add", session_id="s").pending
    agent.resume_sync("s", {waiting.id: Approve()})
    (row,) = json.loads(traces("stats", "--json")[1])["tools"]
    assert (row["calls"], row["not_completed"]) == (1, 0)
