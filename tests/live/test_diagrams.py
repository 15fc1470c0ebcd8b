"""Real Graphviz and real Mermaid draw each kind of diagram, and the pictures are read back."""

import json
import re
import shutil
import subprocess
from itertools import combinations
from pathlib import Path
from xml.etree import ElementTree

import pytest

from covo_fsm import Flow
from covo_fsm.cli.loading import load_agent
from covo_fsm.diagrams import flow_diagram, sequence_diagram, state_diagram
from covo_fsm.diagrams.sequence import MOST_ROWS
from covo_fsm.rules import never
from tests.diagrams.support import (
    AWKWARD_NAMES,
    EDGES,
    MAIN_EDGES,
    customs,
    delegation,
    hooks_of,
    named,
    shop,
    shop_trace,
    two_turns,
)
from tests.support import ROOT, record

pytestmark = pytest.mark.live

MMDC = Path(__file__).parent / "node_modules/.bin/mmdc"
VIEWS = {"compact": MAIN_EDGES, "full": set(EDGES)}
STATES = [*VIEWS, "agent and trace"]


SHORT_WORDS = {"end": "end", "<b>": "<b>", "1. a": "1. a", "- a": "- a", "# a": "# a", "---": "---"}
NAMES = AWKWARD_NAMES | SHORT_WORDS


def triage():
    """With a trace, each handoff has an arrow of its own, and six meet at one narrow box."""
    with load_agent(f"{ROOT}/examples/triage.py:make_agent") as agent:
        events = record(agent)
        for _ in range(3):
            agent.run_sync("Help", session_id="s")
        return flow_diagram(agent, trace=events)


def awkward_flow():
    """Each name is that of a stage, a signal and a rule."""
    flow = Flow()
    flow.stage("first", tools=[named("end"), named("_a_"), named("--")])
    for name in NAMES:
        flow.stage(name)
        flow.edge("first", name, signal=f"s{name}")
    return flow.diagram(rules=[never("end", name=name) for name in NAMES], current="end")


@pytest.fixture(scope="module")
def diagrams():
    return {
        "compact": state_diagram(),
        "full": state_diagram(view="full"),
        "agent and trace": state_diagram(hooks_of("audit", "rate_limit"), trace=two_turns()),
        "awkward states": state_diagram(hooks_of(*AWKWARD_NAMES)),
        "flow": flow_diagram(shop(), trace=shop_trace(), current="done"),
        "triage": triage(),
        "rules": flow_diagram(delegation()[0]),
        "awkward flow": awkward_flow(),
        "delegation": sequence_diagram(delegation()[1]),
        "sequence": sequence_diagram(two_turns()),
        "awkward sequence": sequence_diagram(customs(AWKWARD_NAMES), view="full"),
        "longest sequence": sequence_diagram(customs(["x" * 99] * (MOST_ROWS - 2)), view="full"),
    }


@pytest.fixture(scope="module")
def graphviz(diagrams):
    return {name: ElementTree.fromstring(d.render("svg")) for name, d in diagrams.items()}


@pytest.fixture(scope="module")
def mermaid(diagrams, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mermaid")
    chromium = shutil.which("chromium")
    assert chromium, "needs Chromium: apt install chromium"
    browser = {"executablePath": chromium, "args": ["--no-sandbox"]}  # a container has no sandbox
    (folder / "browser.json").write_text(json.dumps(browser))
    blocks = (f"```mermaid\n{diagram.mermaid}```\n\n" for diagram in diagrams.values())
    (folder / "in.md").write_text("".join(blocks))
    command = [MMDC, "-p", "browser.json", "-i", "in.md", "-o", "out.md"]
    subprocess.run(command, cwd=folder, check=True)
    pictures = (ElementTree.parse(folder / f"out-{n + 1}.svg") for n in range(len(diagrams)))
    return {name: picture.getroot() for name, picture in zip(diagrams, pictures, strict=True)}


@pytest.fixture(params=["graphviz", "mermaid"])
def pictures(request):
    return request.getfixturevalue(request.param)


def having(element, css_class):
    return [e for e in element.iter() if css_class in e.get("class", "").split()]


def texts(element):
    return [text.replace("\xa0", " ").strip() for text in element.itertext() if text.strip()]


def words(element):
    return set(re.findall(r"\w+", " ".join(texts(element))))


@pytest.mark.parametrize("view", VIEWS)
def test_graphviz_draws_the_edges_of_the_table(graphviz, view):
    drawn = {tuple(e.get("id").split("__")[1:]): e for e in having(graphviz[view], "edge")}
    assert set(drawn) == VIEWS[view]
    for key, element in drawn.items():
        assert {key[1], *EDGES[key].guards, *EDGES[key].callbacks} <= words(element)
    states = {e.get("id") for e in having(graphviz[view], "state")}
    assert states == {f"state__{dest}" for _, _, dest in EDGES} | {"state__idle"}


def mermaid_labels(picture):
    """Each link's label, with the link's id."""
    for label in having(picture, "edgeLabel"):
        if label.tag.endswith("}g"):
            yield label, label[0].get("data-id")


@pytest.mark.parametrize("view", VIEWS)
def test_mermaid_draws_the_edges_of_the_table(mermaid, view):
    links = [
        (re.fullmatch(r"L_(\w+)_\d+", id)[1], texts(label)[0])
        for label, id in mermaid_labels(mermaid[view])
    ]
    assert sorted(links) == sorted((f"{s}_{d}", t) for s, t, d in VIEWS[view] if s != d)
    inside = set()
    for node in having(mermaid[view], "node"):
        lines = (line for line in texts(node) if not line.startswith(("when ", "[", "/")))
        state, *triggers = (line.split()[0] for line in lines)
        inside |= {(state, trigger, state) for trigger in triggers}
    assert inside == {(s, t, d) for s, t, d in VIEWS[view] if s == d}


def place(element, parents):
    x, y = map(float, re.findall(r"[-\d.]+", element.get("transform", "0 0")))
    left, top = place(parents[element], parents) if element in parents else (0, 0)
    return left + x, top + y


@pytest.mark.parametrize("name", [*STATES, "flow", "rules", "triage"])
def test_no_labels_or_states_overlap_in_mermaid(mermaid, name):
    boxes = []
    parents = {child: parent for parent in mermaid[name].iter() for child in parent}
    labels = [label for label, _ in mermaid_labels(mermaid[name])]
    for element in labels + having(mermaid[name], "node"):
        if not texts(element):
            continue
        x, y = place(element, parents)
        size = element.find(".//{*}foreignObject")
        boxes.append((x, y, float(size.get("width")), float(size.get("height")), texts(element)))
    for a, b in combinations(boxes, 2):
        assert abs(a[0] - b[0]) >= (a[2] + b[2]) / 2 or abs(a[1] - b[1]) >= (a[3] + b[3]) / 2


@pytest.mark.parametrize(
    ("name", "prefix"), [("awkward states", "({}) "), ("awkward sequence", "custom ")]
)
def test_names_stay_text(pictures, name, prefix):
    drawn = texts(pictures[name])
    expected = [prefix.format(n) + text for n, text in enumerate(AWKWARD_NAMES.values(), 1)]
    assert [text for text in expected if text not in drawn] == []
    assert not [e.tag for e in pictures[name].iter() if e.tag.endswith(("}img", "}script", "}i"))]


def test_the_names_in_a_flow_stay_text(pictures):
    drawn = texts(pictures["awkward flow"])
    rules = " ".join(drawn)
    assert "end, _a_, --" in drawn
    for text in NAMES.values():
        assert text in drawn and f"signal s{text}" in drawn
        assert f"• {text}: never end" in rules
    assert len(having(pictures["awkward flow"], "current")) == 1


def test_a_flow_has_its_labels_counts_and_refusals(pictures):
    expected = {"quote \xd72", "when in_stock", "[within_limit]", "pay refused \xd71", "Rules"}
    assert expected <= set(texts(pictures["flow"]))


def test_mermaid_marks_the_edges_of_a_flow_that_were_taken(mermaid):
    paths = mermaid["flow"].findall(".//{*}path")
    green = {path.get("data-id") for path in paths if "#1f9d55" in path.get("style", "")}
    counted = {id for label, id in mermaid_labels(mermaid["flow"]) if "\xd7" in str(texts(label))}
    assert green == counted and len(green) == 5


def test_a_sequence_has_its_lanes(pictures):
    lanes = {"user", "approver", "agent", "sub-agent legal", "sub-agent user"}
    assert lanes <= set(texts(pictures["delegation"]))


def test_a_sequence_has_its_events_in_order(pictures):
    def events(name):
        return [t.split()[0] for t in texts(pictures[name]) if re.match(r"\w+_\w+ |custom ", t)]

    assert events("sequence").count("tool_execution_end") == 2
    assert [e for e in events("sequence") if e.startswith("message")] == [
        "message_start",
        "message_update",
        "message_end",
    ] * 2
    assert len(events("longest sequence")) == MOST_ROWS


def test_the_path_taken_has_a_class(graphviz):
    taken = {e.get("id") for e in having(graphviz["agent and trace"], "taken")}
    assert {"state__tool", "edge__turn_end__turn_start__turn"} <= taken
    assert "edge__agent__turn_start__tool" not in taken


def test_every_diagram_renders_as_png_and_in_a_notebook(diagrams):
    for diagram in diagrams.values():
        assert diagram.render("png").startswith(b"\x89PNG")
        assert diagram._repr_mimebundle_()["image/svg+xml"].startswith("<svg")
