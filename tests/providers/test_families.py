"""One `ModelSettings` serves every model: a setting is translated, or left out with one warning."""

import pytest

from covo_fsm import Agent, ModelSettings, UsageError
from tests.providers.dialects import DIALECTS
from tests.providers.standins import anthropic_api, gemini_api, openai_api
from tests.support import add

EVERY_MODEL = [
    *(f"{vendor}:{model}" for vendor in ("openai", "openai-chat") for model in openai_api.MODELS),
    *(f"anthropic:{model}" for model in anthropic_api.MODELS),
    *(f"gemini:{model}" for model in gemini_api.MODELS),
]
THINKING = [
    {},
    *({"reasoning_effort": e} for e in ("none", "minimal", "low", "medium", "xhigh", "max")),
    *({"thinking_budget": tokens} for tokens in (0, 100, 8000, 500_000)),
    {"thinking_budget": 8000, "reasoning_effort": "low"},
]
ALL_ELSE = {"temperature": 0.2, "top_p": 0.5, "stop": ["END"], "seed": 1, "tool_choice": "required"}


@pytest.mark.parametrize("model", EVERY_MODEL)
async def test_no_settings_get_a_request_refused(model, hosted):
    agent = Agent(model, tools=[] if model.startswith("openai-chat") else [add])
    for thinking in THINKING:
        for others in ({}, ALL_ELSE | {"max_tokens": 2000}, {"max_tokens": 500}):
            assert (await agent.run("hi", settings=ModelSettings(**thinking, **others))).output


def at(body, path):
    for key in path.split("."):
        body = body.get(key) if body else None
    return body


CONFIG = "generationConfig.thinkingConfig"


@pytest.mark.parametrize(
    ("model", "settings", "path", "sent"),
    [
        ("openai:gpt-4.1", {"temperature": 0}, "temperature", 0),
        ("openai:gpt-5.4-mini", {"temperature": 0}, "temperature", 0),
        ("openai:gpt-5.5", {"temperature": 0, "thinking_budget": 0}, "temperature", 0),
        ("openai:gpt-5.5", {"thinking_budget": 8000}, "reasoning.effort", "medium"),
        ("openai:gpt-5.5", {"reasoning_effort": "max"}, "reasoning.effort", "xhigh"),
        ("openai:gpt-6-luna", {"reasoning_effort": "minimal"}, "reasoning.effort", "low"),
        ("openai:gpt-6-luna", {}, "store", False),
        ("openai:gpt-6-luna", {"extra": {"store": True}}, "store", True),
        ("anthropic:claude-sonnet-4-6", {"temperature": 0}, "temperature", 0),
        ("anthropic:claude-sonnet-4-6", {"thinking_budget": 8000}, "thinking.budget_tokens", 8000),
        ("anthropic:claude-haiku-4-5", {"reasoning_effort": "low"}, "thinking.budget_tokens", 4096),
        (
            "anthropic:claude-haiku-4-5",
            {"reasoning_effort": "high", "max_tokens": 4000},
            "thinking.budget_tokens",
            2000,
        ),
        ("anthropic:claude-opus-4-8", {"thinking_budget": 20_000}, "output_config.effort", "high"),
        ("anthropic:claude-sonnet-5", {"thinking_budget": 0}, "thinking.type", "disabled"),
        ("anthropic:claude-sonnet-5", {"tool_choice": "required"}, "tool_choice.type", "any"),
        ("anthropic:claude-sonnet-5", {}, "max_tokens", 64_000),
        ("gemini:gemini-2.5-flash", {"reasoning_effort": "low"}, f"{CONFIG}.thinkingBudget", 4096),
        ("gemini:gemini-2.5-flash", {"reasoning_effort": "none"}, f"{CONFIG}.thinkingBudget", 0),
        ("gemini:gemini-2.5-flash", {"thinking_budget": -1}, f"{CONFIG}.thinkingBudget", -1),
        ("gemini:gemini-4-neon", {"thinking_budget": 2000}, f"{CONFIG}.thinkingLevel", "LOW"),
    ],
)
async def test_a_setting_is_put_in_the_models_terms(model, settings, path, sent, hosted, caplog):
    await Agent(model, tools=[add], settings=ModelSettings(**settings)).run("hi")
    assert (at(hosted.last, path), caplog.messages) == (sent, [])


@pytest.mark.parametrize(
    ("model", "name", "value"),
    [
        ("openai:gpt-6-luna", "temperature", 0),
        ("openai:gpt-4.1", "reasoning_effort", "low"),
        ("openai:gpt-4.1", "stop", ["END"]),
        ("openai:gpt-6.3-astra", "reasoning_effort", "none"),
        ("anthropic:claude-opus-4-8", "top_p", 0.5),
        ("anthropic:claude-opus-5-6", "tool_choice", "add"),
        ("gemini:gemini-2.5-pro", "thinking_budget", 0),
        ("gemini:gemini-4-neon", "parallel_tool_calls", False),
    ],
)
async def test_a_setting_that_is_left_out_is_warned_of_once(model, name, value, hosted, caplog):
    agent = Agent(model, tools=[add], settings=ModelSettings(**{name: value}))
    for _ in range(2):
        await agent.run("hi")
    [warning] = caplog.messages
    assert f"{name}={value!r}" in warning and model.partition(":")[2] in warning


async def sent_by(dialect, name, settings, **options):
    mock, model = DIALECTS[dialect].serving("ok", name=name, **options)
    await Agent(model, settings=ModelSettings(**settings)).run("hi")
    return mock.bodies[0]


@pytest.mark.parametrize(
    ("dialect", "name", "address", "takes_temperature"),
    [
        ("anthropic", "claude-nova-9", None, False),
        ("anthropic", "claude-opus-5-20260901", None, False),
        ("anthropic", "claude-sonnet-4-20250514", None, True),
        ("anthropic", "claude-haiku-4-5@20251001", None, True),
        ("anthropic", "nova", None, False),
        ("anthropic", "kimi-k3", "http://gateway.test/v1", True),
        ("openai-responses", "gpt-12", None, False),
        ("openai-responses", "ft:gpt-4.1:acme::1", None, True),
        ("openai-responses", "prod", "https://mine.openai.azure.com/openai/v1", False),
        ("openai-responses", "prod-gpt-4o", "https://mine.openai.azure.com/openai/v1", True),
        ("openai-chat", "anthropic/claude-opus-4.7", "http://gateway.test/v1", False),
        ("openai-chat", "gpt-oss:20b", "http://gateway.test/v1", True),
        ("openai-chat", "qwen3-claude-opus-distilled", "http://gateway.test/v1", True),
    ],
)
async def test_a_name_shows_its_family_or_is_the_newest(dialect, name, address, takes_temperature):
    body = await sent_by(dialect, name, {"temperature": 0}, base_url=address)
    assert ("temperature" in body) is takes_temperature


async def test_a_gateway_is_left_to_translate_thinking():
    body = await sent_by("openai-chat", "claude-haiku-4-5", {"reasoning_effort": "low"})
    assert body["reasoning_effort"] == "low"


async def test_a_reasoning_model_gets_the_new_token_limit_at_any_address():
    body = await sent_by("openai-chat", "gpt-6-luna", {"max_tokens": 99})
    assert body["max_completion_tokens"] == 99 and "max_tokens" not in body


async def test_none_in_extra_removes_a_field_and_a_list_of_ours_is_added_to(hosted):
    extra = {"store": None, "reasoning": {"summary": None}, "include": ["file_search_call.results"]}
    settings = ModelSettings(reasoning_effort="low", extra=extra)
    await Agent("openai:gpt-6-luna", settings=settings).run("hi")
    assert "store" not in hosted.last and hosted.last["reasoning"] == {"effort": "low"}
    assert hosted.last["include"] == ["reasoning.encrypted_content", "file_search_call.results"]


def test_an_effort_that_is_no_word_is_refused():
    with pytest.raises(UsageError, match="reasoning_effort is a word"):
        ModelSettings(reasoning_effort=3)
