"""A hook's own request is shown by its purpose, and never as the answer."""

import io
import json
import re

import pytest

from covo_fsm import Agent, UserMessage
from covo_fsm.cli.tree import TreePrinter
from covo_fsm.diagrams import sequence_diagram
from covo_fsm.testing import ScriptedProvider
from covo_fsm.tracing.page import render_page
from tests.support import record


class Titles:
    async def after_turn(self, context):
        await context.ask_model([UserMessage("Name this chat")], purpose="title")


@pytest.fixture
async def events():
    agent = Agent(ScriptedProvider(["The answer", "A greeting"]), hooks=[Titles()])
    events = record(agent)
    await agent.run("Hi")
    return events


def test_the_tree_and_the_sequence_diagram_name_it(events):
    printer = TreePrinter(out := io.StringIO())
    for event in events:
        printer(event)
    assert re.findall("turn_start.*", out.getvalue()) == ["turn_start #1", "turn_start #1 title"]
    assert "turn_start 1 title" in sequence_diagram(events).mermaid


def test_the_page_names_it_and_keeps_the_answer(events):
    data = json.loads(re.search(r'>(\{"began".*?)</script>', render_page(events))[1])

    def texts(span):
        return [data["notes"][index][1] for index in span["notes"]]

    assert [span["name"] for span in data["spans"] if span["kind"] == "turn"] == ["turn 1", "title"]
    assert texts(data["spans"][0]) == ["Hi", "The answer"]
    assert texts(data["spans"][-1]) == ["A greeting"]
