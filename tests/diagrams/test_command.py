import sys
from pathlib import Path

import pytest

from covo_fsm import to_json
from covo_fsm.cli import main
from covo_fsm.diagrams import flow_diagram, sequence_diagram, state_diagram
from covo_fsm.diagrams.files import END, START
from tests.diagrams.support import hooks_of, shop, shop_trace, two_turns
from tests.support import ROOT

APP = """
from covo_fsm import Agent
from tests.diagrams.support import Named
from tests.support import ROOT

class Noisy(Named):
    def init(self, agent): print("opened")
    def dispose(self): print("closed")

agent = Agent(None, extensions=[Noisy("noisy")])
"""


@pytest.fixture
def diagram(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda line="": (main(["diagram", *line.split()]), *capsys.readouterr())


@pytest.fixture(scope="module")
def events():
    return two_turns()


def test_it_prints_compact_mermaid_by_default(diagram):
    assert diagram() == (0, state_diagram().mermaid, "")
    assert diagram("--view full --format dot") == (0, state_diagram(view="full").dot, "")


def test_an_agent_is_opened_and_closed_and_its_prints_stay_out(diagram):
    Path("noisy_app.py").write_text(APP)
    expected = state_diagram(hooks_of("noisy")).mermaid
    assert diagram("--agent noisy_app:agent") == (0, expected, "opened\nclosed\n")


def test_an_agent_with_a_flow_is_drawn_as_that_unless_the_loop_is_asked_for(diagram):
    agent, events = "--agent tests.diagrams.support:shop", shop_trace()
    Path("t.jsonl").write_text("\n".join(map(to_json, events)))
    assert diagram(f"{agent} --trace t.jsonl")[1] == flow_diagram(shop(), trace=events).mermaid
    assert diagram(f"{agent} --view compact")[1] == state_diagram(shop()).mermaid
    Path("page.md").write_text(f"<!-- covo-fsm:diagram shop -->\n{END}\n")
    assert diagram(f"{agent} --inject page.md --block shop") == (0, "", "")
    assert flow_diagram(shop()).mermaid in Path("page.md").read_text()


@pytest.mark.parametrize(("head", "newline"), [("", "\n"), ("\ufeff", "\r\n\r\n")])
def test_a_trace_file_draws_as_its_events_do(diagram, events, head, newline):
    Path("t.jsonl").write_bytes((head + newline.join(map(to_json, events))).encode())
    assert diagram("--trace t.jsonl") == (0, state_diagram(trace=events).mermaid, "")
    assert diagram("--trace t.jsonl --sequence") == (0, sequence_diagram(events).mermaid, "")


@pytest.mark.parametrize(
    ("second", "code"), [('{"type": "turn_st', 2), ('{"type": "nap"}', 2), (None, 1)]
)
def test_a_bad_trace_is_named_by_line(diagram, events, second, code):
    Path("t.jsonl").write_text(f"{to_json(events[0])}\n{second or to_json(events[0])}")
    status, out, error = diagram("--trace t.jsonl")
    assert (status, out) == (code, "") and "line 2" in error


@pytest.mark.parametrize("target", ["--inject page.md", "--output new.dot"])
def test_check_fails_until_the_file_is_written(diagram, target):
    Path("page.md").write_text(f"{START}\n{END}\n")
    for _ in range(2):
        status, _, error = diagram(f"{target} --check")
        assert status == 1 and "stale" in error
    assert diagram(target) == diagram(f"{target} --check") == (0, "", "")
    assert diagram(f"{target} --check --view full")[0] == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--check", "needs --inject or --output"),
        ("--block a", "needs --inject"),
        ("--view flow", "needs --agent"),
        ("--sequence", "needs --trace"),
        ("--trace absent.jsonl", "absent.jsonl"),
        ("--inject absent.md", "absent.md"),
        ("--inject page.md --format png", "mermaid or dot"),
        ("--output page.md", "give a format"),
        ("--output absent/a.dot", "no folder absent"),
        ("--output a.png --check", "cannot be checked"),
        ("--agent app", "MODULE:NAME"),
    ],
)
def test_bad_input_exits_with_2(diagram, line, cause):
    status, out, error = diagram(line)
    assert (status, out) == (2, "") and cause in error


def test_the_picture_in_the_docs_is_current(diagram):
    agent = f"--agent {ROOT}/examples/support/app.py:make_agent"
    assert diagram(f"{agent} --output {ROOT}/docs/flow.svg --check") == (0, "", "")
