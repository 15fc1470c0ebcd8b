"""A conversation that is put together from stretches is sent as if it were put together whole."""

from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covo_fsm import (
    AssistantMessage,
    Image,
    ModelRequest,
    ModelSettings,
    ToolCall,
    ToolResult,
    UserMessage,
)
from covo_fsm.messages import Native
from covo_fsm.providers import Anthropic, Gemini, OpenAIChat, OpenAIResponses, stretches

PICTURE = Image(b"picture", "image/png")
MODELS = {
    "chat": lambda: OpenAIChat("m", api_key="k"),
    "strict turns": lambda: OpenAIChat("m", api_key="k", vendor="mistral"),
    "responses": lambda: OpenAIResponses("m", api_key="k"),
    "anthropic": lambda: Anthropic("m", api_key="k"),
    "gemini": lambda: Gemini("m", api_key="k"),
}
KINDS = ["prompt", "picture", "answer", "blank", "paused", "call", "shows", "search", "found"]


def conversation(kinds, origin):
    replies = 0
    yield UserMessage("start")
    for n, kind in enumerate(kinds):
        replies += kind not in ("prompt", "picture")
        if kind in ("prompt", "picture"):
            yield UserMessage(f"p{n}" if kind == "prompt" else [PICTURE])
        elif kind in ("answer", "blank", "paused"):
            yield AssistantMessage(" " if kind == "blank" else f"a{n}", unfinished=kind == "paused")
        else:
            block = {
                "search": {"type": "server_tool_use", "id": f"s{replies}"},
                "found": {"type": "web_search_tool_result", "tool_use_id": f"s{replies - 1}"},
            }.get(kind if origin.startswith("anthropic") else "")
            native = block and Native(origin, [{"block": block}, {"call": True, "block": {}}])
            yield AssistantMessage(tool_calls=[ToolCall(f"c{n}", "t")], native=native)
            yield ToolResult(f"c{n}", "t", "done", attachments=(PICTURE,) * (kind == "shows"))


def body(wire, messages, length):
    searching = ModelSettings(extra={"mcp_servers": []})
    with patch.object(stretches, "LENGTH", length):
        return wire.body(ModelRequest(tuple(messages), "system", (), searching))


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=100)
@given(st.lists(st.sampled_from(KINDS), min_size=6, max_size=24), st.data())
def test_the_bytes_are_the_same_as_it_grows_slides_and_is_edited(name, kinds, data):
    wire = MODELS[name]()._wire
    messages = list(conversation(kinds, wire.origin))
    turns = [n for n, each in enumerate(messages) if each.role != "tool"]
    start, end, place = (data.draw(st.sampled_from(turns)) for _ in range(3))
    edited = [*messages[:place], UserMessage("more"), *messages[place:]]
    for each in (messages[: end or None], messages, messages, messages[start:], edited):
        assert body(wire, each, 2) == body(wire, each, 1000)


def test_a_later_request_joins_only_the_first_stretch_and_the_last():
    joined = []
    way = stretches.Stretches("k", lambda part: joined.extend(part) or [b"x"], lambda reply: True)
    messages = list(conversation(["call", "answer", "prompt"] * 250, ""))
    for start in range(0, 200, 4):
        joined.clear()
        list(way.items(messages[start:]))
    assert len(joined) <= 2 * stretches.LENGTH + 8
    assert sum("k" in each.encoded for each in messages) <= len(messages) / stretches.LENGTH
