"""What each protocol sends: the SDKs' types, the settings, and histories begun elsewhere."""

import json
from copy import deepcopy
from dataclasses import dataclass
from itertools import permutations

import pytest

from covo_fsm import Agent, File, Image, ModelSettings
from tests.providers.dialects import DIALECTS, SIGNATURE, TWO_CALLS, Say
from tests.providers.sdk_types import CHECKS, Misfit
from tests.support import add

each_protocol = pytest.mark.parametrize("name", DIALECTS)
PICTURE, PDF = Image(b"picture", "image/png"), File(b"%PDF-1.7", "application/pdf")
LINK = Image(url="https://example.com/a.png")


@dataclass
class Sum:
    total: int


def draw() -> list:
    """Draw"""
    return ["a chart", PICTURE]


async def sent(name, *answers, prompt="hi", stream=True, **options):
    # With no vendor, Chat Completions would be sent what any unknown server takes.
    vendor = "openai" if name == "openai-chat" else None
    mock, model = DIALECTS[name].serving(*answers or ["ok"], stream=stream, vendor=vendor)
    await Agent(model, **options).run(prompt)
    return mock.bodies


def without_openrouters_field(body):
    for message in body.get("messages", ()):
        message.pop("reasoning_details", None)
    return body


@each_protocol
@pytest.mark.parametrize("stream", [True, False])
async def test_a_conversation_with_everything_in_it_has_the_sdks_types(name, stream):
    bodies = await sent(
        name,
        TWO_CALLS,
        Say("", (("d1", "draw", {}), ("d2", "no such.tool", {}), ("d3", "draw", {}))),
        "not JSON",
        '{"total": 10}',
        prompt=["Look.", PICTURE, LINK, PDF],
        stream=stream,
        system_prompt="Be brief.",
        tools=[add, draw],
        output_type=Sum,
    )
    assert len(bodies) == 4
    for body in bodies:
        CHECKS[name](without_openrouters_field(body))
    last = json.dumps(bodies[-1])
    assert (last.count(PICTURE.base64), last.count(PDF.base64), last.count(LINK.url)) == (3, 1, 1)
    assert "Be brief." in last and "no such.tool" not in last.replace("'no such.tool'", "")


def dicts_in(value):
    if isinstance(value, dict):
        yield value
        free = ("input_schema", "parameters", "parametersJsonSchema", "args", "response")
        for key, item in value.items():
            if key not in free and not (key == "input" and isinstance(item, dict)):
                yield from dicts_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from dicts_in(item)


@each_protocol
async def test_the_check_of_types_fails_at_an_unknown_key_or_a_wrong_value_at_any_depth(name):
    *_, body = await sent(name, TWO_CALLS, "ok", prompt=["Look.", PICTURE], tools=[add])
    CHECKS[name](without_openrouters_field(body))
    for at, fields in enumerate(dicts_in(body)):
        for key in ["unknown", *(key for key, value in fields.items() if isinstance(value, str))]:
            broken = deepcopy(body)
            list(dicts_in(broken))[at][key] = [[1]]
            with pytest.raises(Misfit):
                CHECKS[name](broken)


CALLING, GENERATION = "toolConfig.functionCallingConfig", "generationConfig"
THINKING = f"{GENERATION}.thinkingConfig"
# A setting, and what each protocol is then sent, in the order of `DIALECTS`.
SETTINGS = [
    ({"temperature": 0}, *[{"temperature": 0}] * 3, {f"{GENERATION}.temperature": 0}),
    ({"top_p": 0.5}, *[{"top_p": 0.5}] * 3, {f"{GENERATION}.topP": 0.5}),
    (
        {"max_tokens": 99},
        {"max_completion_tokens": 99},
        {"max_output_tokens": 99},
        {"max_tokens": 99},
        {f"{GENERATION}.maxOutputTokens": 99},
    ),
    (
        {"stop": ("END",)},
        {"stop": ["END"]},
        {},
        {"stop_sequences": ["END"]},
        {f"{GENERATION}.stopSequences": ["END"]},
    ),
    ({"seed": 0}, {"seed": 0}, {}, {}, {f"{GENERATION}.seed": 0}),
    (
        {"reasoning_effort": "low"},
        {"reasoning_effort": "low"},
        {"reasoning.effort": "low", "include": ["reasoning.encrypted_content"]},
        {"thinking.type": "adaptive", "output_config.effort": "low"},
        {THINKING: {"includeThoughts": True, "thinkingLevel": "LOW"}},
    ),
    (
        {"thinking_budget": 9000, "reasoning_effort": "low"},
        {},
        {},
        {"thinking": {"type": "enabled", "budget_tokens": 9000}, "max_tokens": 17192},
        {THINKING: {"includeThoughts": True, "thinkingBudget": 9000}},
    ),
    (
        {"thinking_budget": 0},
        {},
        {},
        {"thinking": {"type": "disabled"}},
        {THINKING: {"includeThoughts": False, "thinkingBudget": 0}},
    ),
    (
        {"tool_choice": "none"},
        *[{"tool_choice": "none"}] * 2,
        {"tool_choice.type": "none"},
        {f"{CALLING}.mode": "NONE"},
    ),
    (
        {"tool_choice": "required"},
        *[{"tool_choice": "required"}] * 2,
        {"tool_choice.type": "any"},
        {f"{CALLING}.mode": "ANY"},
    ),
    (
        {"tool_choice": "add"},
        {"tool_choice.function.name": "add"},
        *[{"tool_choice.name": "add"}] * 2,
        {f"{CALLING}.allowedFunctionNames": ["add"]},
    ),
    (
        {"parallel_tool_calls": False},
        *[{"parallel_tool_calls": False}] * 2,
        {"tool_choice.disable_parallel_tool_use": True},
        {},
    ),
    ({"cache": True}, {}, {}, {"cache_control": {"type": "ephemeral"}}, {}),
]


@each_protocol
@pytest.mark.parametrize("row", SETTINGS, ids=lambda row: str(row[0]))
async def test_a_setting_is_sent_in_the_protocols_own_words(name, row):
    settings, expected = ModelSettings(**row[0]), row[1 + list(DIALECTS).index(name)]
    [body] = await sent(name, tools=[add], settings=settings)
    for path, value in expected.items():
        found = body
        for key in path.split("."):
            found = found[key]
        assert found == value
    if name == "anthropic":  # the SDK has dropped these two, which only older models take
        body = {key: value for key, value in body.items() if key not in ("temperature", "top_p")}
    CHECKS[name](body)


@each_protocol
async def test_a_forced_call_lapses_with_its_result(name):
    settings = ModelSettings(tool_choice="required")
    bodies = await sent(name, TWO_CALLS, "ok", tools=[add], settings=settings)
    assert [bool(body.keys() & {"tool_choice", "toolConfig"}) for body in bodies] == [True, False]


@each_protocol
async def test_extra_passes_through_and_adds_to_the_tools(name):
    extra = {"tools": [{"type": "search"}], "other": {"a": 1}}
    [body] = await sent(name, tools=[add], settings=ModelSettings(extra=extra))
    assert (len(body["tools"]), body["tools"][1], body["other"]) == (2, *extra["tools"], {"a": 1})


@pytest.mark.parametrize(
    ("tools", "cache", "cached"), [([], None, False), ([add], None, True), ([add], False, False)]
)
async def test_anthropic_caches_what_is_likely_to_be_sent_again(tools, cache, cached):
    [body] = await sent("anthropic", tools=tools, settings=ModelSettings(cache=cache))
    assert ("cache_control" in body) is cached


async def test_gemini_gets_results_in_a_turn_of_their_own():
    calls = Say("", (("d1", "draw", {}), ("d2", "draw", {})))
    mock, model = DIALECTS["gemini"].serving(calls, "ok")
    agent = Agent(model, tools=[draw])
    *history, _ = (await agent.run("hi")).messages
    await agent.run("and then?", history=history)
    turns = [(t["role"], *(k for p in t["parts"] for k in p)) for t in mock.bodies[-1]["contents"]]
    assert turns[2:] == [
        ("user", "functionResponse", "functionResponse"),
        ("user", "inlineData", "inlineData"),
        ("user", "text"),
    ]


@pytest.mark.parametrize(("first", "second"), list(permutations(DIALECTS, 2)))
async def test_a_session_goes_on_with_another_provider_which_gets_no_signature(first, second):
    odd = Say("", (("functions.add:0/" + "x" * 70, "add", {"a": 5, "b": 6}),))
    mock, model = DIALECTS[first].serving(TWO_CALLS, odd, Say("Sums.", thinking="Hmm."))
    other_mock, other = DIALECTS[second].serving("ok")
    agent = Agent(model, tools=[add])
    for each in (model, other, model):
        await agent.run("hi", session_id="s", model=each)
    [request] = other_mock.requests
    CHECKS[second](other_mock.bodies[0])
    assert SIGNATURE.encode() not in request.content and b"Hmm" not in request.content
    assert b"item_" not in request.content
    counts = [request.content.count(word) for word in (b'"a1"', b'"a2"', b"Let me see.", b"Sums.")]
    assert counts == [2, 2, 1, 1]
    assert (b"functions.add" in request.content) is (second in ("openai-chat", "gemini"))
    assert mock.requests[-1].content.count(SIGNATURE.encode()) == 2


@each_protocol
async def test_a_signature_does_not_go_to_another_address_of_the_same_protocol(name):
    _, model = DIALECTS[name].serving(TWO_CALLS, "ok")
    mock, other = DIALECTS[name].serving("ok", base_url="http://other.test/v1")
    history = (await Agent(model, tools=[add]).run("hi")).messages
    await Agent(other).run("hi", history=history)
    assert SIGNATURE.encode() not in mock.requests[0].content
