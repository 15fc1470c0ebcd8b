"""Deciding on a paused session from the command line."""

import json

import pytest

from covo_fsm.cli import main

APP = """
from covo_fsm import Agent, Deferred, ToolCall, tool
from covo_fsm.stores import SQLiteStore
from covo_fsm.testing import ScriptedProvider

@tool(needs_approval=True)
async def refund(euros: int):
    return f"Refunded {euros}."

async def render():
    raise Deferred({"ticket": 5})

def reply(request):
    calls = [ToolCall("a", "refund", {"euros": 80}), ToolCall("b", "render")]
    return "Done." if request.messages[1:] else calls

def agent():
    return Agent(ScriptedProvider(reply), tools=[refund, render], store=SQLiteStore("shop.db"))
"""


@pytest.fixture
def resume(tmp_path, monkeypatch, capsys):
    def resume(*arguments):
        capsys.readouterr()
        return main(["resume", "shop.py:agent", "--session", "s", *arguments]), *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    (tmp_path / "shop.py").write_text(APP)
    assert main(["run", "shop.py:agent", "Go", "--session", "s"]) == 3
    return resume


@pytest.mark.parametrize(
    ("decision", "told"),
    [
        (["--approve", "a"], "Refunded 80."),
        (["--edit", "a", '{"euros": 5}'], "Refunded 5."),
        (["--reject", "a", "--reason", "Too much."], "Too much."),
    ],
)
def test_calls_are_listed_decided_and_given_results(resume, decision, told):
    code, out, _ = resume()
    assert code == 3 and 'a refund {"euros":80}' in out and "ticket" in out
    code, out, _ = resume(*decision, "--by", "ann", "--json")
    (result,) = (e["message"] for e in map(json.loads, out.splitlines()) if "message" in e)
    assert code == 3 and result["text"].endswith(told) and result["decided_by"] == "ann"
    code, out, _ = resume("--result", "b", '{"url": "x"}')
    assert code == 0 and "Done." in out
    assert resume() == (0, "", "")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--session", "nobody"], "has no session"),
        (["--approve", "zz"], "is not pending"),
        (["--approve", "b"], "not Result or Reject"),
        (["--approve", "a", "--reject", "a"], "one decision"),
        (["--edit", "a", "null"], "a JSON object"),
        (["--edit", "a", '{"euros": "many"}'], "euros"),
        (["--approve", "a", "--result", "b", "plain"], "is not JSON"),
    ],
)
def test_a_bad_decision_gets_one_line_and_changes_nothing(resume, arguments, said):
    before = resume()
    code, out, err = resume(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1) and said in err
    assert resume() == before
