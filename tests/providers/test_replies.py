"""What the recordings lack, written for each protocol."""

import json
from contextlib import suppress
from copy import deepcopy

import httpx
import pytest

from covo_fsm import (
    Agent,
    AuthenticationError,
    ContextOverflow,
    CutReply,
    EmptyReply,
    MaxTurnsExceeded,
    ProviderError,
    RateLimitError,
    Refusal,
    TransportError,
    Usage,
)
from covo_fsm.testing import check_provider
from tests.providers.dialects import DIALECTS, SIGNATURE, TWO_CALLS, Say
from tests.providers.mocks import KEY, refuse, respond, sse
from tests.support import add, outline, record

each_protocol = pytest.mark.parametrize("name", DIALECTS)
streamed_or_not = pytest.mark.parametrize("stream", [True, False])


def agent_on(name, *answers, stream=True, max_retries=0, **options):
    mock, model = DIALECTS[name].serving(*answers, stream=stream)
    return mock, Agent(model, tools=[add], max_retries=max_retries, **options)


@each_protocol
def test_a_provider_passes_the_conformance_check(name):
    dialect = DIALECTS[name]

    def server(request):
        say = "It is 3 and 7." if b'"a1"' in request.content else TWO_CALLS
        return httpx.Response(200, content=dialect.body(say))

    def factory(client):
        return dialect.provider("m", base_url="http://model.test", api_key=KEY, http_client=client)

    check_provider(factory, server=server)


@each_protocol
@streamed_or_not
@pytest.mark.parametrize("answer_is_streamed", [True, False])
async def test_thinking_calls_and_usage_are_read_in_either_form(name, stream, answer_is_streamed):
    bodies = [DIALECTS[name].body(say, answer_is_streamed) for say in (TWO_CALLS, "ok")]
    mock, agent = agent_on(name, *bodies, stream=stream)
    result = await agent.run("hi")
    _, reply, *results, _ = result.messages
    assert (reply.text, reply.thinking) == (TWO_CALLS.text, TWO_CALLS.thinking)
    assert {each.call_id: each.text for each in results} == {"a1": "3", "a2": "7"}
    assert result.usage == Usage(20, 10, cached_tokens=8, reasoning_tokens=4)
    assert mock.requests[1].content.count(SIGNATURE.encode()) == 1


@each_protocol
@pytest.mark.parametrize(
    ("answer", "kind", "requests"),
    [
        (refuse(401, type="authentication_error"), AuthenticationError, 1),
        (refuse(400, "API key not valid."), AuthenticationError, 1),
        (refuse(429, type="rate_limit_error"), RateLimitError, 2),
        (refuse(429, code="insufficient_quota"), RateLimitError, 1),
        (refuse(500), ProviderError, 2),
        (refuse(529, type="overloaded_error"), ProviderError, 2),
        (respond(b"<html><h1>Bad Gateway</h1></html>", status=502), ProviderError, 2),
        (respond(b"<html><h1>Sign in</h1></html>"), ProviderError, 1),
        (refuse(400, code="context_length_exceeded"), ContextOverflow, 1),
        (refuse(400, type="exceed_context_size_error"), ContextOverflow, 1),
        (refuse(400, "prompt is too long: 9 tokens > 8 maximum"), ContextOverflow, 1),
        (refuse(400, "The input exceeds the maximum number of tokens"), ContextOverflow, 1),
        (refuse(400, "Range of input length should be [1, 30720]"), ContextOverflow, 1),
    ],
)
async def test_a_failure_is_the_same_error_on_every_protocol(name, answer, kind, requests):
    mock, agent = agent_on(name, answer, max_retries=1)
    with pytest.raises(ProviderError) as raised:
        await agent.run("hi")
    assert (type(raised.value), len(mock.requests)) == (kind, requests)


@each_protocol
@streamed_or_not
@pytest.mark.parametrize(
    ("say", "kind"),
    [
        (TWO_CALLS._replace(ending="length"), CutReply),
        (TWO_CALLS._replace(ending="filter"), CutReply),
        (TWO_CALLS._replace(ending="refusal"), Refusal),
        (Say(thinking="Hmm."), EmptyReply),
        (Say(), EmptyReply),
    ],
    ids=["length", "filter", "refusal", "thinking", "empty"],
)
async def test_a_reply_that_is_no_success_is_not_stored_and_runs_nothing(name, stream, say, kind):
    _, agent = agent_on(name, say, stream=stream)
    events = record(agent)
    with pytest.raises(kind):
        await agent.run("hi", session_id="s")
    assert len(await agent.history("s")) == 1
    assert outline(events)[3:] == ["message_end:failed", "turn_end:failed", "agent_end:failed"]


def failed(code):
    return {"type": "response.failed", "response": {"error": {"code": code, "message": "no"}}}


@pytest.mark.parametrize(
    ("name", "event", "kind", "status"),
    [
        ("openai-chat", sse({"error": {"message": "no", "code": 429}}), RateLimitError, 429),
        ("openai-responses", sse(failed("server_error")), ProviderError, 500),
        ("openai-responses", sse(failed("context_length_exceeded")), ContextOverflow, None),
        (
            "openai-responses",
            sse({"type": "error", "code": "rate_limit_exceeded", "message": "no"}),
            RateLimitError,
            429,
        ),
        (
            "anthropic",
            sse({"type": "error", "error": {"type": "overloaded_error", "message": "no"}}),
            ProviderError,
            529,
        ),
        ("gemini", sse({"error": {"code": 503, "message": "no"}}), ProviderError, 503),
        ("gemini", b'{\n"error": {"code": 429, "message": "no"}\n}\n', RateLimitError, 429),
    ],
)
async def test_an_error_in_mid_stream_has_its_kind(name, event, kind, status):
    events, _ = DIALECTS[name].write(Say("Half an answer"))
    _, agent = agent_on(name, sse(*events[:-1]) + event)
    with pytest.raises(kind, match="no") as raised:
        await agent.run("hi")
    assert (type(raised.value), raised.value.status_code) == (kind, status)
    assert raised.value.retryable is (kind is not ContextOverflow)


@each_protocol
async def test_a_stream_cut_at_any_byte_before_its_ending_may_be_retried_and_runs_nothing(
    name, sample
):
    events, _ = DIALECTS[name].write(Say("é", TWO_CALLS.calls[:1], "Hm", piece_size=9))
    body = sse(*events).rstrip()
    cuts = sample(range(len(body)), 50)
    _, agent = agent_on(name, *(body[:at] for at in cuts))
    for _ in cuts:
        with pytest.raises(TransportError) as raised:
            await agent.run("hi")
        assert raised.value.retryable and len(raised.value.result.messages) == 1


@each_protocol
async def test_text_is_intact_however_the_bytes_are_split(name):
    text = "a\u2028b\x85c \N{GRINNING FACE}\r\n"
    body = DIALECTS[name].body(text).replace(b"\n", b"\r\n")
    _, agent = agent_on(name, respond(*(body[at : at + 1] for at in range(len(body)))))
    assert (await agent.run("hi")).output == text


def variants(value):
    """Copies of some JSON, each with one value missing or of another type."""
    for key in value if isinstance(value, dict) else range(len(value)):
        inner = variants(value[key]) if isinstance(value[key], dict | list) else ()
        for other in [None, -1, "x", [[]], {"x": 1}, *inner]:
            changed = deepcopy(value)
            changed[key] = other
            yield changed
        changed = deepcopy(value)
        del changed[key]
        yield changed


@each_protocol
@streamed_or_not
async def test_a_reply_of_any_shape_is_a_provider_error_or_can_be_sent_back(name, stream, sample):
    events, whole = DIALECTS[name].write(Say("Hi", TWO_CALLS.calls[:1], "Hm", piece_size=99))
    dialect = DIALECTS[name]
    for variant in sample(variants(events if stream else whole), 30):
        body = sse(*variant) if stream else json.dumps(variant).encode()
        _, agent = agent_on(name, body, dialect.body("ok"), max_turns=2)
        with suppress(ProviderError, MaxTurnsExceeded):
            assert (await agent.run("hi")).output


@each_protocol
@pytest.mark.parametrize("id", ["", "same"])
async def test_empty_or_repeated_ids_are_made_unique(name, id):
    say = Say("", tuple((id, "add", {"a": n, "b": n}) for n in (1, 2)))
    mock, agent = agent_on(name, say, say, "ok")
    messages = (await agent.run("hi")).messages
    results = {m.call_id: m.text for m in messages if m.role == "tool"}
    assert sorted(results.values()) == ["2", "2", "4", "4"]
    assert all(mock.requests[2].content.count(f'"{id}"'.encode()) == 2 for id in results)


@pytest.mark.parametrize("name", ["openai-chat", "openai-responses"])
async def test_arguments_may_come_as_an_object(name):
    text = DIALECTS[name].body(Say("", TWO_CALLS.calls[:1]), stream=False).decode()
    arguments = json.dumps(TWO_CALLS.calls[0][2])
    assert json.dumps(arguments) in text
    _, agent = agent_on(name, text.replace(json.dumps(arguments), arguments).encode(), "ok")
    assert (await agent.run("hi")).messages[2].text == "3"


async def test_a_responses_stream_with_no_output_index_is_read():
    events, _ = DIALECTS["openai-responses"].write(TWO_CALLS)
    for event in events:
        event.pop("output_index", None)
    _, agent = agent_on("openai-responses", sse(*events), "ok")
    _, reply, *results, _ = (await agent.run("hi")).messages
    assert (reply.text, sorted(each.text for each in results)) == ("Let me see.", ["3", "7"])


async def test_unsigned_thinking_is_not_sent_back_to_anthropic():
    body = DIALECTS["anthropic"].body(TWO_CALLS).replace(SIGNATURE.encode(), b"")
    mock, agent = agent_on("anthropic", body, "ok")
    await agent.run("hi")
    kinds = [block["type"] for block in mock.bodies[1]["messages"][1]["content"]]
    assert kinds == ["text", "tool_use", "tool_use"]


UNKNOWN = {"type": "hologram", "id": "h1", "frames": [1, {"deep": None}]}


@pytest.mark.parametrize(
    ("name", "blocks_of", "sent_of"),
    [
        ("openai-responses", lambda r: r["output"], lambda b: b["input"][1:]),
        ("anthropic", lambda r: r["content"], lambda b: b["messages"][1]["content"]),
        (
            "gemini",
            lambda r: r["candidates"][0]["content"]["parts"],
            lambda b: b["contents"][1]["parts"],
        ),
    ],
)
async def test_an_unknown_block_goes_back_unchanged_and_in_place(name, blocks_of, sent_of):
    _, whole = DIALECTS[name].write(TWO_CALLS._replace(piece_size=99))
    blocks_of(whole).insert(2, UNKNOWN)
    mock, agent = agent_on(name, json.dumps(whole).encode(), "ok")
    await agent.run("hi")
    assert sent_of(mock.bodies[1])[2] == UNKNOWN


PAUSED = Say("Searching. ", thinking="Hmm.", ending="pause_turn")


@streamed_or_not
async def test_a_paused_turn_is_sent_back_to_go_on(stream):
    mock, agent = agent_on("anthropic", PAUSED, "Found it.", stream=stream)
    assert (await agent.run("hi")).output.endswith("Found it.")
    _, paused = mock.bodies[1]["messages"]
    assert paused["role"] == "assistant"
    assert paused["content"][0] == {"type": "thinking", "thinking": "Hmm.", "signature": SIGNATURE}


async def test_a_turn_that_is_paused_for_ever_is_given_up():
    mock, agent = agent_on("anthropic", PAUSED)
    with pytest.raises(CutReply, match="paused its reply more than 10 times"):
        await agent.run("hi")
    assert len(mock.requests) == 11
