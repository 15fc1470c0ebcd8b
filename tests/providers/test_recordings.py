"""Real traffic, read through a real agent. A protocol joins by one line of `PROTOCOLS`."""

import json
import random
import re
from base64 import b64encode
from itertools import combinations, pairwise
from typing import NamedTuple

import pytest

from covo_fsm import Agent, CutReply, EmptyReply, MaxTurnsExceeded, ProviderError, UserMessage
from covo_fsm.providers import Anthropic, Gemini, ModelRequest, OpenAIChat, OpenAIResponses
from tests.providers.mocks import Mock, respond
from tests.support import SHARED, record, shared


class Protocol(NamedTuple):
    provider: type
    recordings: int
    cut_by: set  # the finish reasons that are no success
    signed: set  # the fields that must go back unchanged


PROTOCOLS = {
    "openai-chat": Protocol(
        OpenAIChat, 128, {"length"}, {"signature", "data", "thought_signature"}
    ),
    "openai-responses": Protocol(OpenAIResponses, 78, {"incomplete"}, {"encrypted_content"}),
    "anthropic": Protocol(
        Anthropic, 69, {"max_tokens"}, {"signature", "data", "encrypted_content"}
    ),
    "gemini": Protocol(Gemini, 58, {"MAX_TOKENS", "SAFETY"}, {"thoughtSignature"}),
}
PATHS = [path for name in PROTOCOLS for path in sorted(SHARED.glob(f"wire/{name}/*.json"))]
CASES = {f"{path.parent.name}/{path.stem}": json.loads(path.read_bytes()) for path in PATHS}


def at_random(body):
    choose = random.Random(body)
    cuts = sorted(choose.choices(range(len(body)), k=len(body) // choose.choice([5, 40, 300])))
    return [body[start:end] for start, end in pairwise([0, *cuts, len(body)])]


SPLITS = {
    "whole": lambda body: [body],
    "bytes": lambda body: [body[at : at + 1] for at in range(len(body))],
    "random": at_random,
}


def replaying(case, split=SPLITS["whole"], store=None, **options):
    headers = {"content-type": case["content_type"]}
    mock = Mock(respond(*split(case["body"].encode()), status=case["status"], headers=headers))
    provider = PROTOCOLS[case["protocol"]].provider
    model = mock.model(provider, stream="stream" in case["tags"], **options)
    return mock, Agent(model, max_turns=1, max_retries=0, store=store)


# Where a search, or another tool of the server's, stands between texts, and how many times.
BREAKS = {"c09a-0": 1, "e8d3-0": 1, "2836-0": 1, "a6d7-0": 1, "df2f-0": 1, "0b54-0": 1}
BREAKS |= {"2016-0": 2, "ca8b-0": 1}


def our_reading(name, text):
    """`expect` is the raw text, joined, and we differ from it in two ways.

    Think tags hold thinking, and a blank line parts the texts around a server's tool.
    """
    expect = CASES[name]["expect"]
    if "think-tags" in CASES[name]["tags"]:
        thinking, answer = expect["text"].removeprefix("<think>").split("</think>")
        return expect | {"thinking": thinking, "text": answer.lstrip()}
    blank_lines = [found.start() for found in re.finditer("\n\n", text)]
    for breaks in combinations(blank_lines, BREAKS.get(name[-6:], 0)):
        edges = pairwise([-2, *breaks, len(text)])
        if "".join(text[start + 2 : end] for start, end in edges) == expect["text"]:
            return expect | {"text": text}
    raise AssertionError(f"{text!r} is not {expect['text']!r} with its breaks")


async def outcome(run):
    try:
        return await run
    except (ProviderError, MaxTurnsExceeded) as error:
        return error


@pytest.mark.parametrize("name", PROTOCOLS)
def test_every_recording_is_there(name):
    assert len(list(shared(f"wire/{name}").glob("*.json"))) == PROTOCOLS[name].recordings


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", CASES)
async def test_a_recording_is_read_right(name, split):
    case = CASES[name]
    expect, (_, agent) = case["expect"], replaying(case, SPLITS[split])
    events = record(agent)
    ended = await outcome(agent.run("hi"))
    [end] = [event for event in events if event.type == "message_end"]
    if "error" in expect:
        assert {"status": ended.status_code, "message": ended.message} == expect["error"]
        assert end.status == "failed"
        return
    expect = our_reading(name, end.message.text)
    for kind in ("text", "thinking"):
        updates = [e.delta for e in events if e.type == "message_update" and e.kind == kind]
        assert getattr(end.message, kind) == "".join(updates) == expect[kind]
    for call, expected in zip(end.message.tool_calls, expect["tool_calls"], strict=True):
        assert (call.name, call.arguments) == (expected["name"], expected["arguments"])
        assert call.id == expected["id"] or (call.id and not expected["id"])
        assert call.malformed is None
    assert end.usage.input_tokens == (expect["input_tokens"] or 0)
    assert end.usage.output_tokens == (expect["output_tokens"] or 0)
    if expect["finish"] in PROTOCOLS[case["protocol"]].cut_by:
        assert (type(ended), end.status) == (CutReply, "failed")
    elif expect["tool_calls"]:
        assert (type(ended), end.status) == (MaxTurnsExceeded, "completed")
    elif expect["text"].strip():
        assert ended.output == expect["text"]
    else:
        assert (type(ended), end.status) == (EmptyReply, "failed")


@pytest.mark.parametrize("name", [name for name in CASES if "error" not in CASES[name]["expect"]])
async def test_a_reply_has_the_id_and_model_that_were_recorded(name):
    _, agent = replaying(CASES[name])
    *_, finish = [item async for item in agent.model.stream(ModelRequest((UserMessage("hi"),)))]
    objects = objects_in(CASES[name] | {"protocol": ""})
    first = objects[0] if isinstance(objects, list) else objects
    first = first.get("message") or first.get("response") or first
    assert finish.response_id == (first.get("id") or first.get("responseId") or "")
    assert finish.model == (first.get("model") or first.get("modelVersion") or "")


def values_of(keys, data):
    if isinstance(data, dict):
        found = {v for key, v in data.items() if key in keys and v and isinstance(v, str)}
        return found | values_of(keys, list(data.values()))
    return set().union(*(values_of(keys, i) for i in data)) if isinstance(data, list) else set()


def objects_in(case):
    if "stream" not in case["tags"]:
        return json.loads(case["body"])
    events = [json.loads(line[5:]) for line in case["body"].split("\n") if line[:7] == "data: {"]
    if case["protocol"] == "openai-responses":  # it is encrypted anew in each other event
        return [event for event in events if event["type"] == "response.output_item.done"]
    return events


@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if {"signature", "tool-call"} & {*case["tags"]}]
)
async def test_the_next_request_carries_back_signatures_and_ids(name):
    case = CASES[name]
    mock, agent = replaying(case)
    await outcome(agent.run("hi", session_id="s"))
    await outcome(agent.run("and then?", session_id="s"))
    keys = PROTOCOLS[case["protocol"]].signed
    signatures = values_of(keys, objects_in(case))
    assert bool(signatures) == ("signature" in case["tags"])
    if case["protocol"] == "gemini" and not signatures:  # its calls get the stand-in
        signatures = {b64encode(b"context_engineering_is_the_way_to_go").decode()}
    assert values_of(keys, mock.bodies[1]) == signatures
    for call in (await agent.history("s"))[1].tool_calls:  # once in the call, once in its result
        assert mock.requests[1].content.count(f'"{call.id}"'.encode()) == 2
