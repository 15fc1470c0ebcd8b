"""What the trace page holds. How it behaves in a browser is in tests/live/test_trace_page.py."""

import re
import sys
from html.parser import HTMLParser

import pytest
from attrs import evolve

from covo_fsm import Agent, Flow
from covo_fsm.errors import UsageError
from covo_fsm.machine import events as e
from covo_fsm.machine.table import SILENT, TABLE
from covo_fsm.messages import Image, UserMessage
from covo_fsm.testing import ScriptedProvider, TraceViolation, call
from covo_fsm.tracing import get_tracer
from covo_fsm.tracing.external_calls import LLM_CALL
from covo_fsm.tracing.page import render_page
from tests.support import add, record
from tests.tracing.page_runs import (
    HOSTILE,
    HOSTILE_SHOWN,
    MARKUP,
    data_of,
    one_call,
    played,
    refund,
)
from tests.tracing.support_desk import converse, desk


def rows(events, *keys):
    return [tuple(span[key] for key in keys) for span in data_of(render_page(events))["spans"]]


def notes_of(events, name):
    data = data_of(render_page(events))
    span = next(span for span in data["spans"] if span["name"] == name)
    return [tuple(data["notes"][n][:2]) for n in span["notes"]]


def tags(html):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda *tag: found.append(tag)
    parser.feed(html)
    return found


async def test_a_real_run_becomes_nested_rows():
    agent = Agent(ScriptedProvider([[call("add", a=2**60, b=1)], "Done"]), tools=[add])
    events = record(agent)
    await agent.run("Add")
    assert rows(events, "depth", "name") == [
        (0, "run"),
        (1, "prompt"),
        (1, "turn 1"),
        (2, "scripted"),
        (2, "add"),
        (1, "turn 2"),
        (2, "scripted"),
    ]
    assert notes_of(events, "run") == [("Prompt", "Add"), ("Text", "Done")]
    assert notes_of(events, "add") == [
        ("Arguments", f'{{\n  "a": {2**60},\n  "b": 1\n}}'),
        ("Result", str(2**60 + 1)),
    ]
    steps = data_of(render_page(events))["steps"]
    assert [step["span"] for step in steps if step["type"] == "history_append"] == [1, 3, 4, 6]


async def test_calls_recorded_outside_the_loop_are_model_and_tool_rows():
    async def research() -> None:
        """Ask another model."""
        get_tracer().record_llm("mini", input="Why?", usage=e.Usage(9, 4), duration=1.5)
        get_tracer().record_tool("grep", error=KeyError("x"))

    agent = Agent(ScriptedProvider([call("research"), "Done"]), tools=[research])
    events = record(agent)
    await agent.run("Go")
    data = data_of(render_page(events[:-1]))
    model, tool = data["spans"][5:7]
    assert (model["kind"], model["end"] - model["start"]) == ("message", pytest.approx(1.5))
    assert (tool["kind"], tool["status"], tool["end"]) == ("tool", "failed", tool["start"])
    assert notes_of(events, "mini") == [("Input", "Why?")]
    assert notes_of(events, "grep") == [("Error", "KeyError: 'x'")]
    assert data["tokens"] == data_of(render_page(events))["tokens"] == {"input": 9, "output": 4}


@pytest.mark.parametrize("data", [None, {}, {"duration": "[masked]"}, {"duration": float("inf")}])
def test_a_recorded_call_with_no_usable_duration_is_a_moment(data):
    events = played(enumerate([e.AgentStart(), e.Custom(LLM_CALL, data)]))
    assert rows(events, "start", "end")[1] == (1, 1)


def test_parallel_calls_keep_their_own_times():
    assert rows(refund(), "name", "start", "end")[5:8] == [
        ("get_order", 2.12, 2.6),
        ("track_parcel", 2.12, 4.12),
        ("search_policy", 2.12, 3.3),
    ]


def test_each_outcome_is_on_its_row():
    assert [row for row in rows(refund(), "name", "status") if row[1] != "completed"] == [
        ("run", "paused"),
        ("gpt-5", "failed"),
        ("track_parcel", "failed"),
        ("gpt-5", "rejected"),
        ("turn 4", "paused"),
        ("issue_coupon", "denied"),
        ("refund", "paused"),
    ]


def test_a_skipped_call_shows_what_the_model_asked_for():
    assert notes_of(refund(), "issue_coupon") == [
        ("Reason", "Coupons stop at 20 percent."),
        ("Arguments", '{\n  "percent": 50\n}'),
    ]


def test_a_run_cut_at_any_event_is_unfinished():
    events = refund()
    for length in range(1, len(events)):
        data = data_of(render_page(events[:length]))
        assert (data["spans"][0]["status"], len(data["steps"])) == ("unfinished", length)
        assert all(span["first"] < length for span in data["spans"])


def test_a_cut_run_shows_the_text_so_far_and_the_calls_that_never_started():
    assert notes_of(refund()[:5], "gpt-5") == [("So far: text", "Let me")]
    assert rows(refund()[:10], "name", "status", "end")[-3:] == [
        ("get_order", "unfinished", None),
        ("track_parcel", "unfinished", 2.12),
        ("search_policy", "unfinished", 2.12),
    ]


def test_a_resumed_run_shows_the_calls_that_it_takes_up():
    script = [
        e.AgentStart("resume"),
        e.TurnStart(e.TurnContext(1, ("a", "b"))),
        e.ToolSkipped("a", "refund", "denied"),
    ]
    assert rows(played(enumerate(script)), "name", "status")[2:] == [
        ("refund", "denied"),
        ("b", "unfinished"),
    ]


def test_the_tokens_are_the_runs_total_or_else_the_sum_so_far():
    assert data_of(render_page(refund()[:10]))["tokens"] == {"input": 2400, "output": 160}
    *events, end = refund()
    total = evolve(end, usage=e.Usage(7, 3))
    assert data_of(render_page([*events, total]))["tokens"] == {"input": 7, "output": 3}


def test_gaps_in_seq_and_snapshots_are_accepted():
    merged = [event for event in refund() if event.type != "message_update"]
    steps = data_of(render_page([e.Custom("snapshot"), *merged]))["steps"]
    assert [step["seq"] for step in steps] == [event.seq for event in merged]


def test_time_never_runs_backwards():
    script = [(5, e.AgentStart()), (7, e.TurnStart()), (1, e.TurnEnd()), (8, e.AgentEnd())]
    assert rows(played(script), "start", "end") == [(0, 3), (2, 2)]


def test_the_graph_has_every_state_and_every_edge_that_emits():
    edges = {
        f"edge__{source}__{row.trigger}__{row.dest or source}"
        for row in TABLE
        for source in row.sources
        if row.trigger not in SILENT
    }
    states = {f"state__{state}" for row in TABLE for state in (*row.sources, row.dest) if state}
    assert set(re.findall(r'id="(\w+__\w+)"', render_page(refund()))) == edges | states


def test_the_runs_text_adds_no_markup():
    html = render_page(one_call(HOSTILE, HOSTILE, HOSTILE, run_id=HOSTILE, session_id=HOSTILE))
    assert tags(html) == tags(render_page(one_call("plain")))
    assert "<!--" not in html and "\u202e" not in html
    assert data_of(html)["spans"][0]["facts"]["Run"] == HOSTILE_SHOWN


def test_a_lone_surrogate_is_spelled_out():
    events = played(enumerate([e.AgentStart(), e.Custom("half \ud800", "half \udc00")]))
    assert notes_of(events, r"half \ud800") == [("Data", r"half \udc00")]


def test_a_result_is_in_the_file_once_and_an_attachment_is_only_described():
    assert render_page(one_call("x" * 5000)).count('"Result","xxx') == 1
    prompt = UserMessage([Image(b"12345", "image/png", name="a.png")])
    events = played(enumerate([e.AgentStart(), e.HistoryAppend(prompt)]))
    assert notes_of(events, "prompt") == [("Image", "a.png, image/png, 5 bytes")]


def test_a_page_needs_a_run_and_lays_several_end_to_end():
    with pytest.raises(UsageError, match="needs a run"):
        render_page([])
    events = one_call("a", run_id="a") + one_call("b", run_id="b")
    assert [row[1:] for row in rows(events, "depth", "start", "end") if not row[0]] == [
        (0, 2),
        (2, 4),
    ]


def test_an_illegal_run_is_refused():
    with pytest.raises(TraceViolation, match="line 1"):
        render_page(refund()[1:])


@pytest.fixture
async def session(db):
    """The rows of a whole session by name, each with its notes as a dict."""
    agent = desk([])
    agent.subscribe(db.tracer)
    await converse(agent, "s")
    data, named = data_of(render_page(db.session())), {}
    for span in data["spans"]:
        span["notes"] = dict(data["notes"][n][:2] for n in span["notes"])
        named.setdefault(span["name"], []).append(span)
    return data, named


async def test_without_the_prices_extra_a_page_has_tokens_and_no_cost(db, monkeypatch):
    model = ScriptedProvider([["Hello", e.Usage(900, 400)]])
    model.name, model.vendor = "gpt-5", "openai"
    agent = Agent(model)
    agent.subscribe(db.tracer)
    await agent.run("Hi", session_id="s")
    assert data_of(render_page(db.session()))["cost"] == "$0.0051"
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    data = data_of(render_page(db.session()))
    assert (data["cost"], data["tokens"]) == ("", {"input": 900, "output": 400})


def test_a_session_shows_who_decided_what_and_why_it_waited(session):
    _, named = session
    assert [(s["status"], "50" in s["notes"]["Arguments"]) for s in named["coupon"]] == [
        ("invalid", False),
        ("paused", True),
        ("rejected", True),
    ]
    assert [s["status"] for s in named["refund"]] == ["denied", "held", "paused", "completed"]
    assert all("A-1042" in span["notes"]["Arguments"] for span in named["refund"])
    assert named["rejected by ben"][0]["notes"]["Reason"] == "Coupons stop at 20 percent."
    edit = named["approved by ben"][0]["notes"]
    assert "80" in edit["Changed to"] and "89" in edit["Arguments"]
    assert [(s["preview"], s["depth"]) for s in named["approved by ann"]] == [("open_claim P-9", 4)]
    assert "needs approval" in named["carrier"][0]["notes"]["Waits for approval of open_claim"]
    waits, given = named["print_label"]
    assert "ticket" in waits["notes"]["Waits for the result of print_label"]
    assert (given["preview"], given["notes"]["Result"]) == (
        "result given by printer",
        '{"label":"L-3"}',
    )


def test_a_session_shows_what_was_stored_tried_and_spent(session):
    data, named = session
    notes = named["refund"][-1]["notes"]
    assert notes["Result"].endswith("****.") and notes["Result, before hooks"].endswith("4242.")
    assert "80 euros are on their way to the card ****." in [s["preview"] for s in named["gpt-5"]]
    assert named["resume"][-1]["notes"]["Text"].endswith("****.")
    assert "in get_order" in named["attempt 1"][0]["notes"]["Traceback"]
    assert named["prompt"][0]["notes"]["Image"] == "door.png, image/png, 48,213 bytes"
    assert (named["gpt-5"][0]["facts"]["Cost"], data["cost"]) == ("$0.0064", "$0.0512")
    assert data["tokens"] == {"input": 8 * 1200, "output": 8 * 80}
    second = data["requests"][named["gpt-5"][1]["request"]]
    assert second["summary"] == "1 as before, 3 new"
    assert data["notes"][second["changed"][0]][1].split("\n")[:2] == [
        "-The customer: unknown",
        "+The customer: ada@example.com",
    ]


async def test_a_stage_of_any_name_adds_no_markup(db):
    async def page_of(name):
        flow = Flow()
        for stage in ("a", name):
            flow.stage(stage)
        for source, dest in (("a", name), (name, "a"), (name, name)):
            flow.edge(source, dest, signal=name + dest)
        await db.agent([], flow=flow).set_stage(name, name)
        return render_page(db.session(name))

    assert tags(await page_of(MARKUP)) == tags(await page_of("plain"))
