"""Addresses, and the clouds' requests beside those of the official SDKs. No socket is opened."""

import json
from contextlib import suppress

import anthropic
import httpx
import httpx2
import openai
import pytest
from google import genai
from google.oauth2.credentials import Credentials
from openai.providers import bedrock

from covo_fsm import (
    Agent,
    AuthenticationError,
    File,
    Image,
    ModelSettings,
    UnsupportedContent,
    UsageError,
)
from covo_fsm.providers import Anthropic, Gemini, OpenAIChat, OpenAIResponses
from covo_fsm.providers.names import resolve
from tests.providers.mocks import Mock

HELLO = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
PLAIN = [{"role": "user", "content": "Hello"}]


class Caught(Exception):
    """An SDK's request has been seen."""


def built_by(send, library=httpx2):
    """The request that an SDK makes when `send` gives it an HTTP client."""
    seen = []

    def catch(request):
        seen.append(request)
        raise Caught

    with library.Client(transport=library.MockTransport(catch)) as client:  # noqa: SIM117
        with suppress(Caught, anthropic.APIConnectionError, openai.APIConnectionError):
            send(client)
    return seen[0]


async def assert_same(model, hosted, theirs, ignored=()):
    await Agent(model, settings=ModelSettings(max_tokens=99)).run("Hello")
    [ours] = hosted.requests
    assert str(ours.url) == str(theirs.url)
    for name in ("authorization", "x-api-key", "x-goog-api-key"):
        assert ours.headers.get(name) == theirs.headers.get(name)
    blanks = dict.fromkeys(ignored)
    assert hosted.last | blanks == json.loads(theirs.content) | blanks


@pytest.mark.parametrize("region", ["global", "eu", "us-east5"])
async def test_claude_on_vertex(region, hosted, monkeypatch):
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", region)
    theirs = built_by(
        lambda client: anthropic.AnthropicVertex(
            project_id="mine",
            region=region,
            access_token="a-key",
            http_client=client,
            max_retries=0,
        ).messages.create(model="claude-sonnet-5", max_tokens=99, messages=HELLO, stream=True)
    )
    # The SDK's newer version takes no temperature, and no recording shows its replies.
    await assert_same("vertex:claude-sonnet-5", hosted, theirs, ignored=["anthropic_version"])
    assert hosted.last["anthropic_version"] == "vertex-2023-10-16"


@pytest.mark.parametrize("region", ["global", "eu", "us-east5"])
async def test_gemini_on_vertex(region, hosted, monkeypatch):
    def send(client):
        options = {"httpx_client": client, "api_version": "v1"}
        place = {"project": "mine", "location": region, "credentials": Credentials("a-key")}
        with genai.Client(vertexai=True, http_options=options, **place) as sdk:
            config = {"max_output_tokens": 99, "automatic_function_calling": {"disable": True}}
            ask = sdk.models.generate_content_stream
            next(ask(model="gemini-4-neon", contents="Hello", config=config))

    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", region)
    await assert_same("vertex:gemini-4-neon", hosted, built_by(send, httpx))


async def test_claude_on_bedrock(hosted):
    name = "anthropic.claude-sonnet-5"
    theirs = built_by(
        lambda client: anthropic.AnthropicBedrockMantle(
            api_key="a-key", aws_region="us-east-1", http_client=client, max_retries=0
        ).messages.create(model=name, max_tokens=99, messages=HELLO, stream=True)
    )
    await assert_same(f"bedrock:{name}", hosted, theirs)


async def test_openais_models_on_bedrock(hosted):
    name = "openai.gpt-6-luna"
    theirs = built_by(
        lambda client: openai.OpenAI(
            provider=bedrock(api_key="a-key", region="us-east-1"), http_client=client, max_retries=0
        ).responses.create(model=name, max_output_tokens=99, input=PLAIN, stream=True)
    )
    await assert_same(f"bedrock:{name}", hosted, theirs, ignored=["store", "include"])


def test_other_models_on_bedrock_use_chat_completions(hosted):
    address = "https://bedrock-mantle.us-east-1.api.aws/v1"
    for name in ("openai.gpt-oss-120b", "qwen.qwen3-32b"):
        assert repr(resolve(f"bedrock:{name}")) == f"OpenAIChat({name!r}, base_url={address!r})"


@pytest.mark.parametrize(
    ("kind", "name", "vendor"),
    [
        (Anthropic, "claude-sonnet-5", "vertex"),
        (Gemini, "gemini-4-neon", "vertex"),
        (Anthropic, "anthropic.claude-sonnet-5", "bedrock"),
        (OpenAIResponses, "gpt-6-luna", "azure"),
    ],
)
async def test_a_cloud_gets_a_functions_token_as_a_bearer(kind, name, vendor, hosted):
    await Agent(kind(name, vendor=vendor, api_key=lambda: "fresh")).run("Hello")
    assert hosted.asked[0].headers["authorization"] == "Bearer fresh"


@pytest.mark.parametrize(
    ("model", "variable", "value", "error"),
    [
        ("vertex:gemini-4-neon", "GOOGLE_CLOUD_PROJECT", "", UsageError),
        ("vertex:gemini-4-neon", "GOOGLE_CLOUD_LOCATION", "us central/1", UsageError),
        ("vertex:claude-sonnet-5", "GOOGLE_OAUTH_ACCESS_TOKEN", "", AuthenticationError),
        ("bedrock:anthropic.claude-sonnet-5", "AWS_REGION", "", UsageError),
        ("bedrock:openai.gpt-6-luna", "AWS_BEARER_TOKEN_BEDROCK", "", AuthenticationError),
    ],
)
async def test_a_missing_or_bad_variable_is_named(
    model, variable, value, error, hosted, monkeypatch
):
    for other in ("ANTHROPIC_VERTEX_PROJECT_ID", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(other, raising=False)
    monkeypatch.setenv(variable, value)
    with pytest.raises(error, match=variable):
        await Agent(model).run("Hello")
    assert hosted.asked == []


@pytest.mark.parametrize(
    ("vendor", "address", "kind"),
    [
        ("openai", "https://eu.api.openai.com/v1", OpenAIResponses),
        ("openai", "https://mine.openai.azure.com/openai/v1", OpenAIResponses),
        ("openai", "https://api.openai.com.example.test/v1", OpenAIChat),
        ("openai", "https://api.groq.com/openai/v1", OpenAIChat),
        ("openai-chat", "https://api.openai.com/v1", OpenAIChat),
        ("azure", "https://mine.cognitiveservices.azure.com", OpenAIResponses),
        ("azure", "https://mine.services.ai.azure.com", OpenAIResponses),
        ("azure", "https://mine.openai.azure.com/openai/deployments/m?api-version=1", OpenAIChat),
        ("azure", "https://gateway.test", OpenAIChat),
    ],
)
def test_openais_models_use_responses_at_the_vendors_own_hosts(vendor, address, kind, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT" if vendor == "azure" else "OPENAI_BASE_URL", address)
    assert type(resolve(f"{vendor}:m")) is kind


def test_a_model_that_has_only_chat_completions_uses_it():
    assert type(resolve("openai:gpt-audio-mini")) is OpenAIChat


@pytest.mark.parametrize(
    ("host", "vendor"),
    [
        ("eu.api.openai.com", "openai"),
        ("mine.cognitiveservices.azure.com", "azure"),
        ("mine.services.ai.azure.com", "azure"),
    ],
)
async def test_a_vendors_other_hosts_get_its_rules(host, vendor):
    mock = Mock()
    model = mock.model(name="gpt-4.1", base_url=f"https://{host}/v1")
    await Agent(model, settings=ModelSettings(max_tokens=9)).run("Hello")
    assert (model.vendor, mock.bodies[0]["max_completion_tokens"]) == (vendor, 9)


@pytest.mark.parametrize(
    ("model", "attachment"),
    [
        ("qwen:qwen-max", File(b"%PDF-1.7", "application/pdf")),
        ("vertex:claude-sonnet-5", Image(url="https://example.com/a.png")),
        ("bedrock:anthropic.claude-sonnet-5", Image(url="https://example.com/a.png")),
    ],
)
async def test_what_a_vendor_does_not_take_is_refused_before_it_is_stored(
    model, attachment, hosted
):
    agent = Agent(model)
    with pytest.raises(UnsupportedContent):
        await agent.run(["Look.", attachment], session_id="s")
    assert not await agent.history("s") and not hosted.asked


async def test_gemini_is_told_the_type_of_a_file_at_a_url(hosted):
    await Agent("vertex:gemini-4-neon").run([Image(url="gs://bucket/a.png?generation=1")])
    assert hosted.last["contents"][0]["parts"][0]["fileData"]["mimeType"] == "image/png"
