"""What Chat Completions requests hold, and how replies that no recording shows are read."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covo_fsm import (
    Agent,
    CutReply,
    EmptyReply,
    File,
    Image,
    ModelSettings,
    ProviderError,
    Refusal,
    TransportError,
    UnsupportedContent,
)
from covo_fsm.machine.event_json import from_json, to_json
from tests.providers.mocks import DONE, OK, Mock, delta, piece, respond, sse, streamed, whole
from tests.support import add, record

ONE, TWO = '{"a":1,"b":2}', '{"a":3,"b":4}'


async def second_request(first_reply):
    mock = Mock(first_reply, OK)
    agent = Agent(mock.model(), tools=[add])
    await agent.run("hi", session_id="s")
    await agent.run("more", session_id="s")
    return mock.bodies[1]["messages"]


async def test_a_request_has_the_prompts_tools_and_settings():
    mock = Mock()
    settings = ModelSettings(temperature=0, max_tokens=9, tool_choice="add", extra={"top_k": 3})
    await Agent(mock.model(), system_prompt="Be brief.", tools=[add], settings=settings).run("hi")
    [body] = mock.bodies
    [tool] = body.pop("tools")
    assert (tool["type"], tool["function"]["name"]) == ("function", "add")
    assert tool["function"]["parameters"]["required"] == ["a", "b"]
    assert body == {
        "model": "m",
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}],
        "stream": True,
        "stream_options": {"include_usage": True},
        "tool_choice": {"type": "function", "function": {"name": "add"}},
        "temperature": 0,
        "max_tokens": 9,
        "top_k": 3,
    }


async def test_openai_itself_gets_its_own_name_for_the_token_limit():
    mock = Mock(whole(content="ok"))
    model = mock.model(base_url=None, stream=False)
    await Agent(model, settings=ModelSettings(max_tokens=9)).run("hi")
    [body] = mock.bodies
    assert body.keys() == {"model", "messages", "stream", "max_completion_tokens"}
    assert (body["stream"], body["max_completion_tokens"]) == (False, 9)


async def test_images_from_tools_follow_all_the_results():
    def draw():
        return Image(b"png", "image/png")

    calls = streamed(piece("draw", "{}", index=0, id="x"), piece("add", ONE, index=1, id="y"))
    mock = Mock(calls, OK)
    await Agent(mock.model(), tools=[draw, add]).run("hi")
    messages = mock.bodies[1]["messages"]
    assert [m["role"] for m in messages] == ["user", "assistant", "tool", "tool", "user"]
    assert messages[-1]["content"][-1]["image_url"] == {"url": "data:image/png;base64,cG5n"}


async def test_a_file_that_cannot_be_sent_is_refused_by_its_type():
    mock = Mock()
    with pytest.raises(UnsupportedContent, match="application/zip"):
        await Agent(mock.model()).run(["see", File(b"PK", "application/zip")])
    assert mock.requests == []


CALLS = {
    "index 0": [piece("add", ONE, index=0, id="x"), piece("add", TWO, index=0, id="y")],
    "no index": [piece("add", ONE, id="x"), piece("add", "", id="y"), piece(None, TWO)],
    "no index, no id": [piece("add", ONE), piece("add", TWO)],
    "one id": [piece("add", ONE, index=0, id="x"), piece("add", TWO, index=1, id="x")],
    "one id and index": [piece("add", ONE, index=0, id="x"), piece("add", TWO, index=0, id="x")],
    "empty ids": [piece("add", ONE, index=0, id=""), piece("add", TWO, index=1, id="")],
    "objects": [piece("add", json.loads(a), index=i, id=f"c{i}") for i, a in enumerate([ONE, TWO])],
    "interleaved": [
        piece("add", ONE[:4], index=0, id="x"),
        piece("add", TWO[:4], index=1, id="y"),
        piece(None, ONE[4:], index=0),
        piece(None, TWO[4:], index=1),
    ],
    "all repeated": [
        piece("add", text, index=index, id=f"c{index}")
        for index, arguments in enumerate([ONE, TWO])
        for text in [*arguments, "", "\n"]
    ],
    "name in parts": [piece("a", index=0, id="x"), piece("dd", ONE, index=0), piece("add", TWO)],
}


@pytest.mark.parametrize("style", CALLS)
async def test_two_streamed_calls_stay_two(style):
    _, reply, *results = await second_request(streamed(*CALLS[style]))
    assert [call["function"] for call in reply["tool_calls"]] == [
        {"name": "add", "arguments": ONE},
        {"name": "add", "arguments": TWO},
    ]
    first, second = ids = [call["id"] for call in reply["tool_calls"]]
    assert first != second and all(ids)
    assert [(r["tool_call_id"], r["content"]) for r in results] == [(first, "3"), (second, "7")]


async def test_an_id_repeated_across_turns_is_made_unique():
    again = streamed(piece("add", ONE, index=0, id="call_0"))
    mock = Mock(again, again, OK)
    await Agent(mock.model(), tools=[add]).run("hi")
    _, call, result, later_call, later_result = mock.bodies[2]["messages"]
    assert call["tool_calls"][0]["id"] == result["tool_call_id"] == "call_0"
    assert later_call["tool_calls"][0]["id"] == later_result["tool_call_id"] != "call_0"


async def test_streamed_and_plain_replies_give_one_history():
    call = {"id": "x", "function": {"name": "add", "arguments": ONE}}
    in_pieces = streamed(delta(content="I "), delta(content="add."), delta(tool_calls=[call]))
    plain = whole(content="I add.", tool_calls=[call])
    assert await second_request(in_pieces) == await second_request(plain)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
async def test_reasoning_goes_back_in_the_field_that_it_came_in(field):
    reply = streamed(delta(**{field: "h"}), delta(**{field: "m"}), delta(content="ok"))
    assert (await second_request(reply))[1] == {"role": "assistant", "content": "ok", field: "hm"}


SIGNED = {"type": "reasoning.text", "index": 0, "text": "hm", "signature": "c2ln"}


@pytest.mark.parametrize(
    "details",
    [
        [SIGNED],
        [{"text": "hm", "signature": "c2ln"}],
        [SIGNED | {"sources": ["a", "b"]}],
        [SIGNED, SIGNED | {"text": "more", "signature": "bW9yZQ"}],
        [{"type": "reasoning.encrypted", "data": data} for data in "ab"],
    ],
)
@pytest.mark.parametrize("stream", [True, False])
async def test_signed_reasoning_goes_back_unchanged(details, stream):
    reply = whole(content="ok", reasoning_details=details)
    if stream:
        reply = streamed(*(delta(reasoning_details=[d]) for d in details), delta(content="ok"))
    assert (await second_request(reply))[1]["reasoning_details"] == details


async def test_unsigned_details_are_not_sent_back():
    reply = whole(content="ok", reasoning_details=[SIGNED | {"signature": None}])
    assert (await second_request(reply))[1] == {"role": "assistant", "content": "ok"}


@pytest.mark.parametrize(("host", "goes_back"), [("model.test", True), ("other.test", False)])
async def test_a_stored_signature_goes_to_its_own_provider_alone(host, goes_back):
    mock = Mock(whole(content="ok", reasoning_details=[SIGNED]))
    result = await Agent(mock.model()).run("hi")
    stored = [from_json(to_json(message)) for message in result.messages]
    await Agent(mock.model(base_url=f"http://{host}/v1")).run("more", history=stored)
    assert (b"c2ln" in mock.requests[1].content) == goes_back


async def test_the_last_usage_counts():
    chunks = [
        delta(content="a") | {"usage": {"prompt_tokens": 5, "completion_tokens": n}} for n in (1, 2)
    ]
    usage = (await Agent(Mock(streamed(*chunks)).model()).run("hi")).usage
    assert (usage.input_tokens, usage.output_tokens) == (5, 2)


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
async def test_text_is_intact_wherever_the_bytes_are_split(ending):
    text = "a\u2028b\x85é😀\r\n"
    body = b"\xef\xbb\xbf" + streamed(delta(content=text)).replace(b"\n", ending)
    for at in range(len(body)):
        result = await Agent(Mock(respond(body[:at], body[at:])).model()).run("hi")
        assert result.output == text


async def test_an_emoji_split_between_events_is_joined():
    halves = streamed(delta(content="<"), delta(content=">"))
    body = halves.replace(b"<", rb"\ud83d").replace(b">", rb"\ude00")
    assert (await Agent(Mock(body).model()).run("hi")).output == "😀"


@pytest.mark.parametrize(("stream", "body"), [(True, whole(content="ok")), (False, OK)])
async def test_a_server_that_ignores_the_stream_flag_is_read(stream, body):
    assert (await Agent(Mock(body).model(stream=stream)).run("hi")).output == "ok"


@pytest.mark.parametrize(
    ("body", "kind", "says"),
    [
        (streamed(delta(reasoning="hm")), EmptyReply, "only thinking"),
        (DONE, EmptyReply, "no text"),
        (streamed(delta(refusal="I will "), delta(refusal="not")), Refusal, "I will not"),
        (streamed(piece("add", ONE, id="x"), delta("length")), CutReply, "max_tokens"),
        (streamed(delta("content_filter", content="a")), CutReply, "content_filter"),
        (streamed(delta("error", content="a")), ProviderError, "ended with error"),
        (sse(delta("stop", content="a"), {"error": "late"}), ProviderError, "late"),
    ],
)
async def test_a_reply_that_is_no_success_is_not_stored(body, kind, says):
    agent = Agent(Mock(body).model(), tools=[add])
    with pytest.raises(kind, match=says):
        await agent.run("hi", session_id="s")
    assert [message.role for message in await agent.history("s")] == ["user"]


async def test_a_stream_cut_at_any_byte_before_its_ending_is_retried_and_runs_nothing():
    start = b": hello\n\nretry: 5\nid: 1\nevent: chunk\n"
    start += sse(delta(content="é"), piece("add", ONE, index=0, id="x"), delta("tool_calls"))
    body = start + sse({"choices": [], "usage": {"prompt_tokens": 1}}) + DONE
    for at in range(len(body) + 1):
        agent = Agent(Mock(body[:at], OK).model(), tools=[add])
        events = record(agent)
        result = await agent.run("hi")
        first = next(event for event in events if event.type == "message_end")
        told = [message.text for message in result.messages]
        if at < len(start.rstrip()):
            assert (first.status, told) == ("failed", ["hi", "ok"]), at
        else:
            assert (first.status, told) == ("completed", ["hi", "é", "3", "ok"]), at


@pytest.mark.parametrize(
    "body",
    [
        b"<html><h1>Sign in</h1></html>",
        b"\xff\xfe\x00",
        b"{}",
        b"[]",
        b"null",
        b'{"choices": []}',
        b"data: {nope\n\n",
        b'data: {"choices": [{"delta": {"content": "\xff"}}]}\n\n',
        pytest.param(b'data: {"error": ' + b"[" * 100_000 + b"\n\n", id="deep"),
        streamed(5),
        streamed({"choices": "a"}),
        streamed({"choices": [None]}),
        streamed({"usage": {"prompt_tokens": "many"}}),
        streamed(delta(content="ok"), {"usage": {"prompt_tokens": -5}}),
        streamed(delta(content=5)),
        streamed(delta(content=[{"type": "text"}])),
        streamed(delta(content=[{"type": "text", "text": 5}])),
        streamed(delta(content=[{"type": "thinking", "thinking": [5]}])),
        streamed(delta(tool_calls={})),
        streamed(piece(5)),
        streamed(delta(reasoning_details=[{"text": 5}])),
        streamed(delta(content="ok", reasoning_details=[{"type": "a", "signature": 5}])),
    ],
)
async def test_malformed_data_names_the_address_and_the_fix(body):
    mock = Mock(body)
    with pytest.raises(ProviderError, match=r"cannot read .*model\.test.*check that base_url"):
        await Agent(mock.model()).run("hi")
    assert len(mock.requests) == 1


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from places(value[key], (*path, key))


FULL = delta(
    content=[{"type": "text", "text": "a"}, {"type": "thinking", "thinking": [{"text": "b"}]}],
    reasoning="c",
    reasoning_details=[SIGNED],
    tool_calls=[{"index": 0, "id": "x", "function": {"name": "add", "arguments": ONE}}],
    extra_content={"google": {}},
) | {"usage": {"prompt_tokens": 1, "prompt_tokens_details": {"cached_tokens": 1}}, "error": None}
ODD = [None, True, -1, 1.5, 10**30, "", "x", [], [None], [[1]], {}, {"message": {}}]


@pytest.mark.parametrize("path", list(places(FULL))[1:], ids=str)
async def test_any_value_in_any_place_is_read_or_is_a_provider_error(path):
    for value in ODD:
        holder = chunk = json.loads(json.dumps(FULL))
        for key in path[:-1]:
            holder = holder[key]
        holder[path[-1]] = value
        agent = Agent(Mock(streamed(chunk), OK).model(), tools=[add], max_retries=0)
        events = record(agent)
        try:
            assert (await agent.run("hi")).output in ("a", "ok")
        except ProviderError as error:
            assert not isinstance(error, TransportError), value
        assert [from_json(to_json(event)) for event in events] == events


@given(st.binary(max_size=40), st.sampled_from([b"", b"data: "]))
def test_noise_is_a_provider_error(noise, start):
    with pytest.raises(ProviderError):
        Agent(Mock(start + noise).model(), max_retries=0).run_sync("hi")
