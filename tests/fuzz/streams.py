"""A provider's reply: through an agent, into the store, and out again in the next request."""

import json
import pickle
import re
from codecs import BOM_UTF8
from random import Random

from covo_fsm import Agent, ProviderError, from_json, to_json
from covo_fsm.testing import check_trace
from tests.fuzz.mutations import labelled, parsed, unlabelled
from tests.providers.dialects import DIALECTS, TWO_CALLS, Say
from tests.providers.mocks import respond, sse
from tests.support import SHARED, add, record

LONGEST_SEED = 20_000
SAID = [Say("Grüße 🙂"), TWO_CALLS, TWO_CALLS._replace(calls=TWO_CALLS.calls * 2)]
SAID += [Say("<think>Hmm.</think> So."), Say('<tool_call>{"name": "add"}</tool_call>')]
SAID += [TWO_CALLS._replace(text=" <think>a < b</think>\nSo.", thinking=""), Say("<think>Hm</th")]
SAID += [TWO_CALLS._replace(ending=ending) for ending in ("length", "filter", "refusal")]
FAILURE = b'{"error": {"message": "no", "type": "api_error", "code": 500, "metadata": {"raw": 1}}}'


def _at(value, key, *rest):
    """The text at a path. Of a list, it follows the items of the first choice."""
    if isinstance(value, list):
        first = [item for item in value if isinstance(item, dict) and not item.get("index")]
        return [text for item in first for text in _at(item, key, *rest)]
    found = value.get(key) if isinstance(value, dict) else None
    return _at(found, *rest) if rest else [found] * (isinstance(found, str) and found != "")


def _is(event, *types):
    return any(name in types for name in _at(event, "type"))


def _ends_response(event):
    types = "response.completed", "response.incomplete", "response.failed"
    return _is(event, *types) and event.get("response") is not None


# By protocol: the ending that an event gives, whether it is the last, and the endings that fail.
ENDINGS = {
    "openai-chat": (
        lambda event: _at(event, "choices", "finish_reason"),
        lambda event: event == b"[DONE]",
        {"length", "content_filter", "error"},
    ),
    "openai-responses": (
        lambda event: _at(event, "response", "status") if _ends_response(event) else [],
        _ends_response,
        {"incomplete", "failed", "cancelled"},
    ),
    "anthropic": (
        lambda event: _at(event, "delta", "stop_reason") if _is(event, "message_delta") else [],
        lambda event: _is(event, "message_stop"),
        {"max_tokens", "refusal"},
    ),
    "gemini": (
        lambda event: _at(event, "candidates", "finishReason"),
        lambda event: False,
        {"MAX_TOKENS", "SAFETY"},
    ),
}
WHOLE_ENDINGS = {"openai-responses": "status", "anthropic": "stop_reason"}


def searched(protocol, stream=True):
    """A reply that has searched the web, and cites a page."""
    events, whole = DIALECTS[protocol].write(Say("So.", thinking="Hm."))
    page = {"url": "https://a.test/1", "title": "Å"}
    note = {"type": "url_citation", **page}
    match protocol:  # the last event shares its objects with the whole reply
        case "openai-chat":
            for message in events[1]["choices"][0]["delta"], whole["choices"][0]["message"]:
                message["annotations"] = [{"type": "url_citation", "url_citation": page}]
            events[-1] |= {"citations": [page["url"]], "search_results": [page]}
        case "openai-responses":
            whole["output"][-1]["content"][0]["annotations"] = [note]
            search = {"type": "web_search_call", "id": "s", "action": {"type": "search"}}
            whole["output"].append(search)
            events[-1:-1] = [
                {"type": "response.output_text.annotation.added", "annotation": note},
                {"type": "response.output_item.done", "output_index": 2, "item": search},
            ]
        case "anthropic":
            source = note | {"type": "web_search_result_location"}
            whole["content"][-1]["citations"] = [source]
            events.insert(
                -3, events[-4] | {"delta": {"type": "citations_delta", "citation": source}}
            )
            for block in (
                {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"q": "x"}},
                {"type": "web_search_tool_result", "tool_use_id": "s", "content": [page]},
            ):
                start = {"type": "content_block_start", "index": len(whole["content"])}
                events.insert(-2, start | {"content_block": block})
                whole["content"].append(block)
            for usage in events[-2]["usage"], whole["usage"]:
                usage["server_tool_use"] = {"web_search_requests": 1}
        case "gemini":
            chunks = [{"web": {"uri": page["url"], "title": page["title"]}}]
            for last in events[-1], whole:
                last["candidates"][0] |= {
                    "groundingMetadata": {"webSearchQueries": ["x"], "groundingChunks": chunks},
                    "citationMetadata": {"citations": [{"uri": "http://b.test/"}]},
                }
    return sse(*events) + DIALECTS[protocol].terminator if stream else json.dumps(whole).encode()


async def seeds():
    """Written replies, and the recordings if they are there. A label is a protocol and a status."""
    for name, dialect in DIALECTS.items():
        yield labelled(f"{name} 500", FAILURE)
        yield labelled(f"{name} 200", b"data: %b\n\n" % FAILURE)
        for stream in (True, False):
            yield labelled(f"{name} 200", searched(name, stream))
            for say in SAID:
                yield labelled(f"{name} 200", dialect.body(say._replace(piece_size=9), stream))
        for path in sorted(SHARED.glob(f"wire/{name}/*.json")):
            case = json.loads(path.read_bytes())
            whole = parsed(case["body"].encode())
            body = (json.dumps(whole) if whole else case["body"]).encode()
            if len(body) < LONGEST_SEED:
                yield labelled(f"{name} {case['status']}", body)


async def check(data):
    """Gives the outcome's name."""
    label, body = unlabelled(data)
    protocol, status = label.split()
    cuts = sorted(Random(data).choices(range(len(body) + 1), k=6))
    pieces = [body[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    outcome, history = await _converse(protocol, int(status), pieces)
    _, model = DIALECTS[protocol].serving(respond(body, status=int(status)), "ok")
    unsplit = await _outcome(Agent(model, tools=[add], max_retries=0).run("hi"))
    assert outcome == unsplit[0], "the outcome depends on how the bytes are split"
    if outcome == "completed":
        assert status == "200"
        _require_success(protocol, body)
        assert history == unsplit[1], "the reply depends on how the bytes are split"
    return outcome


async def _outcome(run):
    try:
        result = await run
    except ProviderError as error:
        assert not re.match(r"the request to \S+ failed", str(error)), "the transport did not fail"
        assert str(error).encode(), "it cannot be printed"
        assert type(pickle.loads(pickle.dumps(error))) is type(error)
        return type(error).__name__, error.result.messages
    assert result.output.strip()
    return result.status, result.messages


async def _converse(protocol, status, pieces):
    mock, model = DIALECTS[protocol].serving(respond(*pieces, status=status), "ok")
    model.numbers_calls = True  # to compare with a run that has no session
    agent = Agent(model, tools=[add], max_retries=0)
    events = record(agent)
    outcome, history = await _outcome(agent.run("hi", session_id="s"))
    assert tuple(await agent.history("s")) == history
    if outcome != "completed":
        assert len(history) == 1, "a failed reply was stored"
        assert not any(event.type == "tool_execution_start" for event in events)
    assert (await agent.run("and then?", session_id="s")).output == "ok"
    assert all(parsed(request.content) for request in mock.requests)
    check_trace(from_json(to_json(event)) for event in events)
    return outcome, history


def _require_success(protocol, body):
    """Read the ending again, with none of the code under test."""
    ending, last_word, failures = ENDINGS[protocol]
    endings = []
    for event in _events(body):
        endings += ending(event)
        if last_word(event):
            break
    else:  # no last word: the reply was whole, or its protocol needs none
        whole = parsed(re.sub(rb"(?m)^(data|event|id|retry|):.*", b"", b"\n".join(_lines(body))))
        assert whole or (endings and protocol in ("openai-chat", "gemini")), "it has no ending"
        endings += (
            _at(whole, WHOLE_ENDINGS[protocol]) if protocol in WHOLE_ENDINGS else ending(whole)
        )
    assert not failures.intersection(endings), f"{endings} passed as a success"


def _lines(body):
    return [line.lstrip(BOM_UTF8 + b" \t") for line in body.splitlines()]


def _events(body):
    for block in b"\n".join(_lines(body)).split(b"\n\n"):
        lines = (line.strip() for line in re.findall(rb"(?m)^data:(.*)", block))
        data = b"\n".join(line for line in lines if line and not line.startswith(b":"))
        yield data if data == b"[DONE]" else parsed(data)
