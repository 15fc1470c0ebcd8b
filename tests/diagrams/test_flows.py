import re

import pytest

from covo_fsm import Agent, Flow, UsageError
from covo_fsm.diagrams import flow_diagram
from covo_fsm.rules import always, at_most, never, only
from covo_fsm.testing import ScriptedProvider, call
from tests.diagrams.support import in_stock, named, shop, shop_trace, within_limit
from tests.support import record


def read(diagram):
    """The text of each box by its title, and the arrows as (source, label, destination)."""

    def lines(label):
        label = re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label.replace("**", ""))
        return [line.strip().replace("\N{MULTIPLICATION SIGN}", "x") for line in label.split("\n")]

    found = re.findall(r'(n\d+)[(\[]+"`?([^`"]*)', diagram.mermaid)
    nodes = {id: lines(label) for id, label in found}
    links = re.findall(r'(n\d+) -\.?->(?:\|"`([^`]*)`"\|)? (n\d+)', diagram.mermaid)
    arrows = [(nodes[a][0], " ".join(lines(label)), nodes[b][0]) for a, label, b in links]
    return {title: " ".join(rest) for title, *rest in nodes.values()}, sorted(arrows)


def test_an_agent_is_drawn_with_its_flow_tools_rules_and_subagents():
    boxes, arrows = read(flow_diagram(shop()))
    assert arrows == [
        ("", "", "identify"),
        ("complaints", "", "sub-agent research"),
        ("identify", "verify", "serve"),
        ("paying", "signal payment_received", "done"),
        ("quoted", "cancel", "serve"),
        ("quoted", "pay [within_limit] / notify", "paying"),
        ("quoted", "pay: outcome unknown", "review"),
        ("review", "signal payment_received", "done"),
        ("serve", "handoff", "complaints"),
        ("serve", "quote when in_stock", "quoted"),
    ]
    assert {title: text for title, text in boxes.items() if text} == {
        "serve": "look_up",
        "complaints": "research",
        "sub-agent research": "search",
        "In every stage": "faq",
        "Rules": "• only quote after look_up for the same order • once: at most 1 pay",
    }


def test_a_trace_counts_the_moves_and_shows_where_calls_were_refused():
    diagram = flow_diagram(shop(), trace=shop_trace())
    boxes, arrows = read(diagram)
    assert ("serve", "quote x2 when in_stock", "quoted") in arrows
    assert ("paying", "signal payment_received x1", "done") in arrows
    assert ("review", "signal payment_received", "done") in arrows
    assert (boxes["identify"], boxes["serve"]) == ("pay refused x1", "look_up quote refused x1")
    assert boxes["Rules"].endswith("same order refused x1 • once: at most 1 pay")
    assert "private" not in diagram.mermaid + diagram.dot


def test_a_flow_draws_itself_with_rules_and_one_stage_lit():
    diagram = shop().config.flow.diagram(rules=[never("pay")], current="quoted")
    assert read(diagram)[0]["Rules"] == "• never pay"
    assert re.findall(r'class="stage current", id="(\w+)"', diagram.dot) == ["stage__quoted"]
    (lit,) = re.findall(r"class (n\d+) current", diagram.mermaid)
    assert f'{lit}("`**quoted**' in diagram.mermaid


def test_edges_that_stay_or_branch_and_moves_that_pass_no_edge():
    def crash() -> str:
        raise RuntimeError

    flow, poll = Flow(), named("poll", needs_approval=True)
    flow.stage("a", model=ScriptedProvider([call("crash"), "Sorry."]))
    flow.stage("b")
    flow.edge("a", "b", on=poll, when=in_stock, unknown="stay")
    flow.edge("a", "a", on=poll, unknown="stay")
    flow.edge("a", "b", on=crash, unknown="b")
    with Agent(ScriptedProvider(["Sorry."]), flow=flow) as agent:
        events = record(agent)
        agent.run_sync("Go", session_id="s")
        agent.set_stage_sync("s", "a")
    boxes, arrows = read(flow.diagram(trace=events))
    assert boxes["a"] == "model scripted poll (needs approval) otherwise"
    assert boxes["Moves that passed no edge here"] == "set_stage: b to a x1"
    assert [label for _, label, _ in arrows[1:]] == [
        "crash",
        "crash: outcome unknown x1",
        "poll (needs approval) when in_stock",
    ]


def test_handoffs_there_and_back_share_an_arrow_unless_they_differ():
    flow = Flow()
    for name in "abc":
        flow.stage(name)
    flow.handoff("a", "b", "Go.")
    flow.handoff("a", "c", "Go.", guard=within_limit)
    flow.handoff(["b", "c"], "a", "Back.")
    assert re.findall(r'n1 <-->\|"`(.*)`"\| (\w+)', flow.diagram().mermaid) == [
        ("**handoff**", "n2")
    ]
    assert read(flow.diagram())[1][1:] == [
        ("a", "handoff [within_limit]", "c"),
        ("c", "handoff", "a"),
    ]


def test_with_no_flow_the_rules_are_arrows_between_tools():
    tools = list(map(named, ["read", "edit", "test", "grep"]))
    rules = [only("edit", after="read"), always("test", after="edit"), at_most(3, "edit")]
    with Agent(ScriptedProvider([call("edit"), "No."]), tools=tools, rules=rules) as agent:
        events = record(agent)
        agent.run_sync("Go")
        boxes, arrows = read(flow_diagram(agent, trace=events))
    assert arrows == [
        ("edit", "always test after edit", "test"),
        ("read", "only edit after read refused x1", "edit"),
    ]
    assert (boxes["edit"], boxes["Other tools"]) == ("• at most 3 edit edit refused x1", "grep")


def test_a_subagents_moves_are_counted_on_its_own_flow():
    def flow_with(tool):
        flow = Flow()
        flow.stage("a")
        flow.stage("b")
        flow.edge("a", "b", on=tool, unknown="stay")
        return flow

    child = Agent(ScriptedProvider([call("dig"), "Dug."]), flow=flow_with(named("dig")))
    flow = flow_with(child.as_tool(name="ask", description="Asks."))
    with Agent(ScriptedProvider([call("ask", prompt="Dig"), "Done."]), flow=flow) as agent:
        events = record(agent)
        child.subscribe(events.append)
        agent.run_sync("Go")
        boxes, arrows = read(flow_diagram(agent, trace=events))
    assert {("a", "ask x1", "b"), ("a", "dig x1", "b"), ("sub-agent ask", "", "a")} < set(arrows)
    assert set(boxes) == {"", "a", "b", "sub-agent ask"}


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda: flow_diagram("app:agent"), "a Flow or an Agent"),
        (lambda: flow_diagram(Flow()), "needs a stage"),
        (lambda: flow_diagram(shop(), current="paid"), "no stage 'paid'. The stages: identify"),
        (lambda: flow_diagram(Agent(None), current="a"), "has no flow"),
        (lambda: flow_diagram(shop(), rules=["pay"]), "rules are made with"),
    ],
)
def test_bad_input_names_its_cause(draw, cause):
    with pytest.raises(UsageError, match=cause):
        draw()
