"""Events and messages as JSON. The fixture is format 1 as released: add to it, never change it."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covo_fsm import (
    AssistantMessage,
    EventType,
    Image,
    InvalidFormat,
    ToolCall,
    ToolResult,
    UsageError,
    UserMessage,
    from_json,
    public_view,
    to_json,
)
from tests.properties.grammar import judge
from tests.support import ROOT

LINES = (ROOT / "tests/fixtures/events-v1.jsonl").read_bytes().splitlines()
PRIVATE = ["errors", "thinking", "history", "tool_data"]

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)
TEXT = st.text(st.characters() | st.sampled_from("\0\n\ud800"))
IMAGES = st.builds(Image, st.binary(), st.just("image/png"))
CALLS = st.builds(ToolCall, TEXT, TEXT, st.dictionaries(st.text(), JSON, max_size=2))
MESSAGES = (
    st.builds(UserMessage, TEXT | st.lists(TEXT | IMAGES, max_size=3))
    | st.builds(AssistantMessage, TEXT, TEXT, st.lists(CALLS, max_size=2))
    | st.builds(ToolResult, st.text(), st.text(), TEXT, st.booleans(), st.tuples(IMAGES))
)


def test_the_fixture_is_a_whole_run_with_every_type_of_event():
    events = [from_json(line) for line in LINES]
    assert {event.type for event in events} == set(EventType) - {"stage_change"}  # a later one
    assert judge(events) == "complete"
    assert events[1].message.content[1] == Image(b"\x89PNG", "image/png", name="map.png")


@pytest.mark.parametrize("line", LINES, ids=lambda line: json.loads(line)["type"])
def test_format_1_is_read_and_written_back_unchanged(line):
    assert json.loads(to_json(from_json(line))) == json.loads(line)
    assert from_json(json.loads(line)) == from_json(line.decode())


@given(MESSAGES)
def test_any_message_survives_as_one_line(message):
    line = to_json(message)
    assert from_json(line) == message and "\n" not in line


@given(st.sampled_from(LINES), st.data())
def test_any_value_in_any_field_is_read_or_refused_as_invalid_format(line, data):
    spoilt = json.loads(line)
    spoilt[data.draw(st.sampled_from(sorted(spoilt)))] = data.draw(JSON)
    try:
        event = from_json(json.dumps(spoilt))
    except InvalidFormat:
        return
    assert from_json(to_json(event)) == event


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("{", "not valid JSON"),
        (b'"\xff"', "not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ("[]", "expected an object"),
        ('{"type": "nap"}', "nap"),
        ('{"type": "custom", "v": 2}', "format 2"),
        ('{"type": "custom", "seq": "1"}', "seq"),
        ('{"type": "agent_end", "status": "great"}', "status"),
        ('{"role": "system"}', "role"),
        ('{"role": "user"}', "content"),
        ('{"role": "tool", "call_id": "a", "is_error": "false"}', "is_error"),
        ('{"role": "assistant", "tool_calls": "abc"}', "tool_calls"),
    ],
)
def test_bad_json_is_refused_with_the_cause(text, named):
    with pytest.raises(InvalidFormat, match=named):
        from_json(text)


@pytest.mark.parametrize("include", [[], *([name] for name in PRIVATE), PRIVATE], ids=str)
def test_the_public_view_shows_only_the_private_data_that_is_asked_for(include):
    shown = json.dumps([public_view(from_json(line), include) for line in LINES])
    assert set(re.findall(r"private-(\w+)", shown)) == set(include)


def test_the_public_view_keeps_what_a_page_needs():
    views = [public_view(from_json(line)) for line in LINES]
    assert [view["seq"] for view in views] == list(range(len(LINES)))
    assert views[7]["delta"] == views[9]["message"]["text"] == "Grüße\u2028"
    assert views[9]["message"]["tool_calls"][0] == {"id": "a", "name": "weather"}
    assert views[-2]["data"] == {"data": [1, None], "error": "shown"}
    assert views[-1]["status"] == "failed"


def test_misuse_is_named():
    with pytest.raises(UsageError, match="secrets"):
        public_view(from_json(LINES[0]), ["secrets"])
    with pytest.raises(UsageError, match="dict"):
        to_json({})
