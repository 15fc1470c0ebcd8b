"""Which failures are retried, after what wait, and as which error they reach the caller."""

import time
from email.utils import formatdate

import httpx
import pytest

from covo_fsm import (
    Agent,
    AuthenticationError,
    ContextOverflow,
    ProviderError,
    RateLimitError,
    Refusal,
)
from tests.providers.mocks import OK, Mock, delta, piece, refuse, respond, sse, streamed
from tests.support import add, outline, record


@pytest.mark.parametrize(
    ("answer", "kind", "status", "requests"),
    [
        *[(refuse(n), ProviderError, n, 3) for n in (408, 409, 500, 502, 503, 529)],
        *[(refuse(n), ProviderError, n, 1) for n in (400, 404, 422)],
        *[(refuse(n), AuthenticationError, n, 1) for n in (401, 403)],
        (refuse(429), RateLimitError, 429, 3),
        (refuse(429, code="insufficient_quota"), RateLimitError, 429, 1),
        (refuse(400, code="content_filter"), Refusal, 400, 1),
        (refuse(400, code="tool_use_failed"), ProviderError, 400, 3),
        (refuse(400, headers={"x-should-retry": "true"}), ProviderError, 400, 3),
        (refuse(500, headers={"x-should-retry": "false"}), ProviderError, 500, 1),
        (refuse(400, code="context_length_exceeded"), ContextOverflow, 400, 1),
        (refuse(400, type="exceed_context_size_error"), ContextOverflow, 400, 1),
        (refuse(400, "The Maximum Context Length is 8"), ContextOverflow, 400, 1),
        (refuse(400, "Please reduce the length of the messages"), ContextOverflow, 400, 1),
        (sse({"error": {"message": "a", "code": 503}}), ProviderError, 503, 3),
        (sse({"error": {"message": "a", "type": "invalid_request_error"}}), ProviderError, 400, 1),
        (sse({"error": {"message": "a", "code": 1301}}), ProviderError, None, 3),
    ],
)
async def test_a_failure_has_its_kind_and_is_retried_if_that_may_help(
    answer, kind, status, requests
):
    mock = Mock(answer)
    with pytest.raises(kind) as caught:
        await Agent(mock.model()).run("hi")
    error = caught.value
    assert (type(error), error.status_code, len(mock.requests)) == (kind, status, requests)
    assert (error.retryable, error.result.status) == (requests > 1, "failed")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"<html>\n<h1>Bad Gateway</h1><hr>nginx</html>", "Bad Gateway nginx"),
        (b'{"error": "no model"}', "no model"),
        (b'{"detail": "no model"}', "no model"),
        (b'[{"error": {"message": "no model"}}]', "no model"),
        (b"", "the response has no body"),
        (b"x" * 5000, "x" * 2000),
    ],
    ids=["html", "text", "detail", "list", "empty", "long"],
)
async def test_an_error_body_of_any_form_gives_its_message(body, message):
    with pytest.raises(ProviderError) as caught:
        await Agent(Mock(respond(body, status=502)).model()).run("hi")
    assert caught.value.message == message


async def test_waits_double_up_to_eight_seconds_with_jitter(waits):
    with pytest.raises(ProviderError):
        await Agent(Mock(refuse(500)).model(), max_retries=6).run("hi")
    shares = [wait / most for wait, most in zip(waits, [0.5, 1, 2, 4, 8, 8], strict=True)]
    assert all(0.75 <= share <= 1 for share in shares) and len(set(shares)) > 1


@pytest.mark.parametrize(
    ("headers", "least", "most"),
    [
        ({"retry-after": "7"}, 7, 7),
        ({"retry-after": "1.5"}, 1.5, 1.5),
        ({"retry-after": "0"}, 0, 0),
        ({"retry-after-ms": "250", "retry-after": "9"}, 0.25, 0.25),
        ({"retry-after-ms": "soon", "retry-after": "9"}, 9, 9),
        ({"retry-after": formatdate(2_000_000_030, usegmt=True)}, 30, 30),
        ({"retry-after": formatdate(1_000_000_000, usegmt=True)}, 0, 0),
        *[({"retry-after": odd}, 0.375, 0.5) for odd in ("soon", "-3", "nan", "inf", "")],
        ({"retry-after": "Mon, 01 Jan 99999999999 00:00:00 GMT"}, 0.375, 0.5),
    ],
)
async def test_retry_after_sets_the_wait(headers, least, most, waits, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 2_000_000_000.0)
    result = await Agent(Mock(refuse(429, headers=headers), OK).model()).run("hi")
    assert result.output == "ok"
    assert least <= sum(waits) <= most


async def test_a_wait_of_over_two_minutes_is_left_to_the_caller(waits):
    with pytest.raises(RateLimitError) as caught:
        await Agent(Mock(refuse(429, headers={"retry-after": "121"}), OK).model()).run("hi")
    assert (caught.value.retry_after, waits) == (121, [])


async def test_after_a_tool_only_the_request_is_retried():
    mock = Mock(streamed(piece("add", '{"a":1,"b":2}', id="x")), refuse(500), OK)
    agent = Agent(mock.model(), tools=[add])
    events = record(agent)
    await agent.run("hi")
    assert outline(events).count("tool_execution_start") == 1
    assert mock.bodies[1] == mock.bodies[2]


async def test_a_broken_stream_closes_as_failed_and_both_attempts_count():
    used = {"usage": {"prompt_tokens": 5}}
    broken = respond(sse(delta(content="Hel") | used), httpx.ReadError("reset"))
    agent = Agent(Mock(broken, streamed(delta(content="ok") | used)).model())
    events = record(agent)
    result = await agent.run("hi")
    ends = [(e.status, e.message.text) for e in events if e.type == "message_end"]
    assert ends == [("failed", "Hel"), ("completed", "ok")]
    assert (result.output, result.usage.input_tokens) == ("ok", 10)
