import re
import sys

import pytest

from covo_fsm import Agent, UsageError
from covo_fsm.diagrams import flow_diagram, sequence_diagram, state_diagram
from covo_fsm.diagrams.graph import build_graph
from covo_fsm.diagrams.sequence import MOST_ROWS
from covo_fsm.machine.follow import TraceViolation, follow
from covo_fsm.testing import ScriptedProvider
from tests.diagrams.support import (
    AWKWARD_NAMES,
    EDGES,
    MAIN_EDGES,
    Named,
    customs,
    delegation,
    hooks_of,
    shop,
    shop_trace,
    two_turns,
)

TIMES = "\N{MULTIPLICATION SIGN}"


def arrows(full=True, hooks=None, events=None):
    graph = build_graph(full, hooks or {}, events and follow(enumerate(events, 1)))
    every = [*graph.arrows, *(arrow for box in graph.boxes for arrow in box.internal)]
    return {(a.source, a.trigger, a.dest): a for a in every}


def texts(arrow):
    return [line.text for line in arrow.label]


def interleaved():
    return [event for pair in zip(two_turns(), two_turns(), strict=True) for event in pair]


@pytest.mark.parametrize(("view", "edges"), [("full", EDGES), ("compact", MAIN_EDGES)])
def test_the_edges_are_those_of_the_table(view, edges):
    ids = re.findall(r'id="edge__(\w+)"', state_diagram(view=view).dot)
    assert sorted(tuple(id.split("__")) for id in ids) == sorted(edges)


def test_each_edge_shows_its_rule_guards_and_callbacks():
    for key, arrow in arrows().items():
        row = EDGES[key]
        assert texts(arrow)[1:] == [
            *([f"when {row.when}"] if row.when else []),
            *(f"[{name}]" for name in row.guards),
            *(f"/ {name}" for name in row.callbacks),
        ]


def test_an_agents_hooks_are_on_the_edges_in_the_order_they_run():
    drawn = arrows(False, hooks_of("first", "second"))
    forth, back = ["(1) first", "(2) second"], ["(1) second", "(2) first"]
    assert texts(drawn["agent", "turn_start", "turn"])[1:] == ["[before_turn]", *forth]
    assert texts(drawn["tool", "turn_end", "turn_end"])[1:] == ["/ after_turn", *back]
    assert texts(drawn["tool", "tool_execution_start", "tool"])[1:] == ["[before_tool]", *forth]
    assert texts(drawn["turn", "message_start", "message"])[1:4] == ["transform_context", *forth]
    assert texts(drawn["agent", "history_append", "agent"])[2:4] == forth


def test_no_kind_of_hook_that_an_agent_reports_is_left_out():
    hooks = {name: (f"owner of {name}.",) for name in hooks_of()}
    dot = state_diagram(hooks).dot
    assert [name for name in hooks if f"owner of {name}." not in dot] == []


async def test_an_agent_can_be_drawn_inside_a_running_loop():
    async with Agent(ScriptedProvider([]), extensions=[Named("mine")]) as agent:
        assert "(1) mine" in state_diagram(agent).mermaid
        assert state_diagram(agent) == state_diagram(await agent.hook_names())


def test_interleaved_runs_are_counted_on_the_edges_they_took():
    events = interleaved()
    counts = {key: arrow.count for key, arrow in arrows(False, events=events).items()}
    assert counts["tool", "tool_execution_start", "tool"] == 4
    assert counts["message", "message_end", "tool"] == counts["message", "message_end", "turn"] == 2
    assert counts["agent", "agent_end", "agent_end"] == 0
    assert counts["tool", "batch_opens", "tool"] is None
    assert sum(filter(None, counts.values())) == len(events)


def test_mermaid_marks_just_the_edges_taken():
    text = state_diagram(trace=two_turns()).mermaid
    links = [line for line in text.splitlines() if '|"' in line]
    marked = [int(number) for number in re.findall(r"linkStyle (\d+)", text)]
    assert marked == [n for n, link in enumerate(links) if "-.->" not in link]
    assert len(marked) == len(links) - 3


def test_mermaid_has_no_html():
    for diagram in (state_diagram(hooks_of("<b>"), trace=two_turns()), flow_diagram(shop())):
        assert not re.search("<[a-z/]", diagram.mermaid)


def test_a_sequence_joins_the_updates_of_each_run_and_holds_no_content():
    diagram = sequence_diagram(interleaved(), view="full")
    for run in (1, 2):
        assert diagram.dot.count(f"run {run}: message_update {TIMES}3") == 1
        assert diagram.dot.count(f"run {run}: tool_execution_end completed add") == 2
    assert not re.search("private|seven", diagram.mermaid + diagram.dot)


def rows(diagram):
    """Each row of a sequence, with its lanes by name, and without its run or its call's id."""
    text = re.sub(r"#(\d+);", lambda code: chr(int(code[1])), diagram.mermaid)
    lanes = dict(re.findall(r"participant (\w+) as (.*)", text))
    text = re.sub(r"lane\d+", lambda id: lanes[id[0]], text)
    return [line.strip() for line in re.sub(r"run \d+: | \(call\w+\)", "", text).splitlines()]


def test_a_sequence_has_lanes_for_the_user_the_approver_and_each_subagent():
    agent, events = delegation()
    drawn = rows(sequence_diagram(events))
    expected = [
        "user->>agent: agent_start prompt",
        "agent->>sub-agent legal: tool_execution_start legal",
        "sub-agent legal->>model: message_start scripted",
        "agent->>approver: tool_skipped pending pay",
        "approver-->>agent: approve",
        "agent-xtools: tool_skipped denied pay by once",
        "agent-->>user: agent_end completed",
    ]
    assert [row for row in drawn if row in expected] == expected
    assert drawn.count("sub-agent user->>model: message_start scripted") == 1
    assert "private" not in "".join(drawn)
    own = [event for event in events if event.session_id == "s"]
    assert expected[1] in rows(sequence_diagram(own, agent=agent))


def test_a_sequence_shows_stage_changes():
    drawn = rows(sequence_diagram(shop_trace()))
    assert "Note over agent: stage_change identify to serve on verify" in drawn
    assert "Note over agent: stage_change paying to done on signal payment_received" in drawn


def test_a_sequence_stops_reading_at_its_limit():
    sequence_diagram(customs(["x"] * (MOST_ROWS - 2)), view="full")
    events = iter(customs(["x"] * MOST_ROWS * 2))
    with pytest.raises(UsageError, match=f"at most {MOST_ROWS} rows"):
        sequence_diagram(events, view="full")
    assert next(events).seq == MOST_ROWS + 1


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_a_name_adds_no_line_quote_or_tag(name):
    def syntax(diagram):
        return re.findall(r'["<>\n`|]', diagram.mermaid), re.findall(r'["<>\n]', diagram.dot)

    assert syntax(state_diagram(hooks_of(name))) == syntax(state_diagram(hooks_of("plain")))


@pytest.mark.parametrize(
    ("draw", "error", "cause"),
    [
        (lambda: state_diagram(view="big"), UsageError, "compact or full"),
        (lambda: state_diagram("app:agent"), UsageError, "expected an Agent"),
        (lambda: state_diagram(trace=[]), UsageError, "no events"),
        (lambda: state_diagram().render("pdf"), UsageError, "mermaid, dot, svg, png"),
        (lambda: sequence_diagram(customs([])[1:]), TraceViolation, "line 1"),
    ],
)
def test_bad_input_names_its_cause(draw, error, cause):
    with pytest.raises(error, match=cause):
        draw()


@pytest.mark.parametrize("missing", ["extra", "program"])
def test_without_graphviz_images_say_what_to_install_and_notebooks_get_mermaid(
    missing, monkeypatch, tmp_path
):
    if missing == "extra":
        monkeypatch.setitem(sys.modules, "graphviz", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    diagram = state_diagram()
    advice = r"covo-fsm\[diagrams\]" if missing == "extra" else "apt install graphviz"
    with pytest.raises(UsageError, match=advice):
        diagram.save(tmp_path / "a.svg")
    assert list(tmp_path.iterdir()) == []
    assert diagram._repr_mimebundle_() == {"text/markdown": f"```mermaid\n{diagram.mermaid}```"}
