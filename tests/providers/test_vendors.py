"""The vendor table. A vendor's own address is only ever reached through a mock transport."""

import json

import pytest

from covo_fsm import Agent, AuthenticationError, File, ModelSettings, ProviderError
from covo_fsm.providers import OpenAIChat
from covo_fsm.providers.names import resolve
from covo_fsm.providers.vendors import VENDORS
from tests.providers.dialects import DIALECTS, TWO_CALLS
from tests.providers.mocks import KEY, Mock, respond
from tests.providers.servers import reply
from tests.support import add

CHAT = "/chat/completions"
GOOGLE = "https://generativelanguage.googleapis.com/v1beta/models/m:streamGenerateContent?alt=sse"
VERTEX = "https://aiplatform.googleapis.com/v1/projects/mine/locations/global"
HOMES = {
    "openai": ("OPENAI", "https://api.openai.com/v1/responses"),
    "openai-chat": ("OPENAI", f"https://api.openai.com/v1{CHAT}"),
    "openai-responses": ("OPENAI", "https://api.openai.com/v1/responses"),
    "anthropic": ("ANTHROPIC", "https://api.anthropic.com/v1/messages"),
    "gemini": ("GEMINI", GOOGLE),
    "google": ("GOOGLE", GOOGLE),
    "azure": ("AZURE_OPENAI", "https://mine.openai.azure.com/openai/v1/responses"),
    "vertex": ("VERTEX", f"{VERTEX}/publishers/google/models/m:streamGenerateContent?alt=sse"),
    "bedrock": ("BEDROCK", f"https://bedrock-mantle.eu-west-1.api.aws/v1{CHAT}"),
    "deepseek": ("DEEPSEEK", f"https://api.deepseek.com/v1{CHAT}"),
    "groq": ("GROQ", f"https://api.groq.com/openai/v1{CHAT}"),
    "mistral": ("MISTRAL", f"https://api.mistral.ai/v1{CHAT}"),
    "openrouter": ("OPENROUTER", f"https://openrouter.ai/api/v1{CHAT}"),
    "qwen": ("DASHSCOPE", f"https://dashscope-intl.aliyuncs.com/compatible-mode/v1{CHAT}"),
    "ollama": ("OLLAMA", f"http://localhost:11434/v1{CHAT}"),
    "vllm": ("VLLM", f"http://localhost:8000/v1{CHAT}"),
    "llama.cpp": ("LLAMA_CPP", f"http://localhost:8080/v1{CHAT}"),
}


@pytest.fixture
def every_key(monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://mine.openai.azure.com/")
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "mine")
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", "global")
    monkeypatch.setenv("GOOGLE_OAUTH_ACCESS_TOKEN", "secret-of-VERTEX")
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "secret-of-BEDROCK")
    for prefix, _ in HOMES.values():
        monkeypatch.setenv(f"{prefix}_API_KEY", f"secret-of-{prefix}\n")


def secrets_in(request):
    assert "secret" not in str(request.url) and b"secret" not in request.content
    return [value.split()[-1] for value in request.headers.values() if "secret" in value]


@pytest.mark.parametrize("vendor", VENDORS)
async def test_a_vendors_key_goes_to_its_address_in_a_header(vendor, every_key):
    prefix, url = HOMES[vendor]
    dialect = DIALECTS[resolve(f"{vendor}:m").wire_class.name]
    mock, model = dialect.serving("ok", vendor=vendor, base_url=None, api_key=None)
    assert repr(resolve(f"{vendor}:m")) == repr(model)
    await Agent(model).run("hi")
    [request] = mock.requests
    assert (request.url, secrets_in(request)) == (url, [f"secret-of-{prefix}"])


@pytest.mark.parametrize("vendor", VENDORS)
async def test_a_vendors_key_goes_to_no_other_address(vendor, every_key):
    dialect = DIALECTS[VENDORS[vendor].protocol]
    mock, model = dialect.serving("ok", vendor=vendor, api_key=None, headers={"x-title": "app"})
    await Agent(model).run("hi")
    assert secrets_in(mock.requests[0]) == []


async def test_openais_key_does_not_go_to_another_vendor(every_key):
    mock = Mock()
    with pytest.raises(AuthenticationError, match="pass api_key="):
        await Agent(mock.model(base_url="https://api.groq.com/openai/v1", api_key=None)).run("hi")
    assert mock.requests == []


@pytest.mark.parametrize("name", DIALECTS)
@pytest.mark.parametrize("status", [301, 302, 307, 308])
async def test_a_client_that_follows_redirects_does_not_follow_ours(name, status):
    moved = respond(status=status, headers={"location": "http://other.test/"})
    mock, model = DIALECTS[name].serving(moved)
    mock.client.follow_redirects = True
    with pytest.raises(ProviderError, match="redirects are not followed"):
        await Agent(model).run("hi")
    [request] = mock.requests
    assert KEY not in str(request.url)


@pytest.mark.parametrize("name", DIALECTS)
async def test_our_own_client_follows_no_redirect(name, serve):
    other = serve(b"")
    server = serve(reply(b"", 307, {"location": other.url}))
    async with Agent(DIALECTS[name].provider("m", base_url=server.url, api_key=KEY)) as agent:
        with pytest.raises(ProviderError, match="redirects are not followed"):
            await agent.run("hi")
    assert (len(server.requests), other.requests) == (1, [])


@pytest.mark.parametrize("name", DIALECTS)
async def test_a_last_slash_and_a_newline_after_the_key_change_nothing(name):
    tidy, model = DIALECTS[name].serving("ok")
    untidy, other = DIALECTS[name].serving(
        "ok", base_url="http://model.test/v1/", api_key=KEY + "\n"
    )
    for each in (model, other):
        await Agent(each).run("hi")
    [first], [second] = tidy.requests, untidy.requests
    assert (first.url, first.headers) == (second.url, second.headers)


async def continued(vendor, prompt="hi", history=None):
    """The request of a vendor that takes over from Anthropic, just after some tools have run."""
    _, first = DIALECTS["anthropic"].serving(TWO_CALLS, "ok")
    history = history or (await Agent(first, tools=[add]).run("hi")).messages[:-1]
    mock = Mock()
    agent = Agent(mock.model(vendor=vendor), settings=ModelSettings(max_tokens=9, seed=1))
    await agent.run(prompt, history=history)
    return mock.bodies[0]


async def test_mistral_gets_its_own_fields_ids_order_and_form_of_pdf():
    body = await continued("mistral", [File(url="https://example.com/a.pdf")])
    assert body.keys() == {"model", "messages", "stream", "max_tokens", "random_seed"}
    _, asked, first, second, between, prompt = body["messages"]
    ids = [call["id"] for call in asked["tool_calls"]]
    assert ids == [first["tool_call_id"], second["tool_call_id"]]
    assert all(len(id) == 9 and id.isalnum() for id in ids) and between["role"] == "assistant"
    assert prompt["content"] == [
        {"type": "document_url", "document_url": "https://example.com/a.pdf"}
    ]


async def test_deepseek_gets_reasoning_content_with_every_call():
    assert (await continued("deepseek"))["messages"][1]["reasoning_content"] == ""


async def test_vendors_at_one_address_do_not_share_their_encoding():
    _, first = DIALECTS["anthropic"].serving(TWO_CALLS, "ok")
    history = (await Agent(first, tools=[add]).run("hi")).messages
    bodies = [await continued(vendor, history=history) for vendor in ("groq", "mistral")]
    assert ['"a1"' in json.dumps(body) for body in bodies] == [True, False]


@pytest.mark.parametrize(
    ("vendor", "limit"), [("openai", "max_completion_tokens"), (None, "max_tokens")]
)
async def test_a_gateway_follows_openais_rules_only_if_it_is_said_to(vendor, limit):
    assert (await continued(vendor))[limit] == 9


async def test_the_openai_model_string_stands_for_any_server(serve, monkeypatch):
    server = serve(DIALECTS["openai-chat"].body("ok"))
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    async with Agent("openai:m", settings=ModelSettings(max_tokens=9)) as agent:
        await agent.run("hi")
        assert isinstance(agent.model, OpenAIChat)
    assert json.loads(server.requests[0].body)["max_tokens"] == 9
