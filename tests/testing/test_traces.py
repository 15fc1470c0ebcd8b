"""`covo-fsm check`, the strategies, and the published schema."""

import json
from itertools import chain

import pytest
from hypothesis import given
from jsonschema import Draft202012Validator

from covo_fsm import Agent, ProviderError, from_json, to_json
from covo_fsm.cli import main
from covo_fsm.machine.events import EVENT_CLASSES
from covo_fsm.sessions.history import sendable
from covo_fsm.testing import ScriptedProvider, TraceViolation, check_trace, event_schema
from covo_fsm.testing import strategies as st
from tests.properties.grammar import judge
from tests.support import ROOT, record


@given(st.legal_traces())
def test_legal_traces_are_whole_runs_of_the_grammar(trace):
    assert judge(trace) == "complete"
    check_trace(map(to_json, trace))


@given(st.illegal_traces())
def test_illegal_traces_are_refused_by_the_grammar_and_the_checker(trace):
    assert judge(trace) != "complete"
    with pytest.raises(TraceViolation):
        check_trace(trace)


@given(st.histories())
def test_histories_can_be_sent(history):
    assert len(sendable(history)) == len(history)


@given(st.model_scripts())
def test_model_scripts_drive_an_agent_through_a_legal_run(script):
    agent = Agent(ScriptedProvider(script), max_retries=9)
    events = record(agent)
    try:
        assert agent.run_sync("Hello").status == "completed"
    except ProviderError:
        assert events[-1].status == "failed"
    assert judge(events) == "complete"


def run(id, *types):
    types = types or ("agent_start", "turn_start", "turn_end", "agent_end")
    return [json.dumps({"type": type, "run_id": id, "seq": n}) for n, type in enumerate(types)]


@pytest.fixture
def check(tmp_path, capsys):
    def check(content):
        text = "\n".join(content) if isinstance(content, list) else content
        (tmp_path / "t.jsonl").write_bytes(text.encode() if isinstance(text, str) else text)
        return main(["check", str(tmp_path / "t.jsonl")]), "".join(capsys.readouterr())

    return check


BOTH = list(chain(*zip(run("a"), run("b"), strict=True)))


@pytest.mark.parametrize(
    "text",
    ["\n".join(BOTH), "\ufeff" + "\n".join(BOTH), "\r\n".join(BOTH), "\n \n\r\n".join(["", *BOTH])],
    ids=["plain", "BOM", "CRLF", "blank lines"],
)
def test_interleaved_runs_read_the_same_however_they_were_saved(check, text):
    assert check(text) == (0, "ok: 8 events in 2 run(s)\n")


@pytest.mark.parametrize(
    ("lines", "code", "says"),
    [
        (
            ["", *run("a", "agent_start", "turn_start", "agent_end")],
            1,
            ["line 4", "state turn", "Legal here: ", "message_start", "Open scopes: agent, turn."],
        ),
        (BOTH[:-1], 1, ["line 6, run 'b'", "no agent_end", "Open scopes: agent."]),
        (run("a") * 2, 1, ["line 5", "state agent_end"]),
        ([run("a")[0], run("a")[3]], 1, ["line 2", "seq 3, not 1"]),
        ([*BOTH[:-1], BOTH[-1][:-9]], 2, ["line 8", "not valid JSON"]),
        (run("a", "agent_start", "turn_begin"), 2, ["line 2", "unknown event type 'turn_begin'"]),
        (['{"role": "user", "content": "Hi"}'], 2, ["line 1", '"type"']),
        (['{"type": "agent_start", "seq": []}'], 2, ["line 1", "seq"]),
        (b'\n{"type": "agent_start", "run_id": "\xff"}', 2, ["line 2"]),
        (["", " "], 2, ["no events"]),
    ],
)
def test_a_bad_trace_is_named_by_line(check, lines, code, says):
    got, message = check(lines)
    assert (got, [part for part in says if part not in message]) == (code, [])


@pytest.mark.parametrize("name", ["missing.jsonl", "."])
def test_an_unreadable_file_exits_with_2(tmp_path, capsys, name):
    assert main(["check", str(tmp_path / name)]) == 2
    assert str(tmp_path) in capsys.readouterr().err


ESCAPES = "\x1b]0;title\x07\x9b2J\u202e\n"


@pytest.mark.parametrize("lines", [run(ESCAPES, "turn_end"), run("a", ESCAPES), [ESCAPES]])
def test_a_traces_text_cannot_drive_the_terminal(check, lines):
    code, message = check(lines)
    assert code and message.removesuffix("\n").isprintable()


def test_the_published_schema_is_current(capsys):
    assert main(["check", "--schema"]) == 0
    assert capsys.readouterr().out == (ROOT / "docs/event.schema.json").read_text()


def test_the_schema_accepts_real_events_of_every_type():
    Draft202012Validator.check_schema(event_schema())
    files = (ROOT / "tests/fixtures").glob("events-*.jsonl")
    lines = [line for file in files for line in file.read_bytes().splitlines()]
    agent = Agent(ScriptedProvider(["Hello there."]))
    events = record(agent)
    agent.run_sync("Hello")
    data = [json.loads(to_json(event)) for event in [*map(from_json, lines), *events]]
    assert {event["type"] for event in data} == set(EVENT_CLASSES)
    validator = Draft202012Validator(event_schema())
    for event in data:
        validator.validate(event)


@pytest.mark.parametrize(
    "event",
    [
        {},
        {"type": "x"},
        {"type": "tool_skipped", "call_id": 7},
        {"type": "turn_end", "status": "ok"},
    ],
)
def test_the_schema_refuses_what_the_checker_cannot_read(check, event):
    assert not Draft202012Validator(event_schema()).is_valid(event)
    assert check(json.dumps(event))[0] == 2
