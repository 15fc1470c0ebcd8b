"""`WebSearch`: what each vendor is sent, who refuses it, and how results go back."""

from dataclasses import dataclass

import pytest

from covo_fsm import (
    Agent,
    Flow,
    InvalidArguments,
    ModelSettings,
    Tools,
    UsageError,
    WebSearch,
)
from tests.providers.dialects import DIALECTS, Say
from tests.providers.mocks import refuse, respond
from tests.providers.sdk_types import CHECKS
from tests.providers.test_citations import objects
from tests.providers.test_recordings import CASES, objects_in
from tests.support import add, record

SITES = {"allowed_domains": ["python.org"]}
BOTH = SITES | {"max_uses": 2}
CLAUDES = {"type": "web_search_20250305", "name": "web_search"}
GOOGLES = {"tools": [{"googleSearch": {}}]}
SHOWN = {"toolConfig": {"includeServerSideToolInvocations": True}}
ROUTERS = {"type": "openrouter:web_search"}

# Each is a protocol, a vendor and a model.
CLAUDE = "anthropic", "anthropic", "claude-sonnet-4-6"
GPT = "openai-responses", "openai", "gpt-5"
GPT_SEARCH = "openai-chat", "openai", "gpt-5-search-api"
GEMINI = "gemini", "gemini", "gemini-3-flash-preview"
GEMINI_2 = "gemini", "gemini", "gemini-2.5-flash"
VERTEX = "gemini", "vertex", "gemini-3-flash-preview"
OPENROUTER = "openai-chat", "openrouter", "deepseek/deepseek-chat"
GROQ = "openai-chat", "groq", "groq/compound"


def serving(who, *answers, stream=True):
    protocol, vendor, name = who
    return DIALECTS[protocol].serving(*answers or ["ok"], stream=stream, vendor=vendor, name=name)


async def sent(who, *answers, **options):
    mock, model = serving(who, *answers)
    await Agent(model, **options).run("hi")
    if who[1] not in (
        "openrouter",
        "groq",
    ):  # their fields are in the recordings, and in no SDK here
        CHECKS[who[0]](mock.bodies[-1])
    return mock.bodies[-1]


@pytest.mark.parametrize(
    ("who", "options", "added"),
    [
        (CLAUDE, {}, {"tools": [CLAUDES]}),
        (CLAUDE, BOTH, {"tools": [CLAUDES | BOTH]}),
        (GPT, {}, {"tools": [{"type": "web_search"}]}),
        (GPT, BOTH, {"tools": [{"type": "web_search", "filters": SITES}], "max_tool_calls": 2}),
        (GPT_SEARCH, {}, {"web_search_options": {}}),
        (GEMINI, {}, GOOGLES | SHOWN),
        (GEMINI_2, {}, GOOGLES),
        (VERTEX, {}, GOOGLES),
        (OPENROUTER, {}, {"tools": [ROUTERS]}),
        (OPENROUTER, BOTH, {"tools": [ROUTERS | {"parameters": {"engine": "exa", **BOTH}}]}),
        (GROQ, {}, {}),
        (GROQ, SITES, {"search_settings": {"include_domains": ["python.org"]}}),
    ],
)
async def test_it_adds_the_vendors_switch_and_nothing_else(who, options, added):
    assert await sent(who, tools=[WebSearch(**options)]) == await sent(who) | added


@pytest.mark.parametrize("who", [CLAUDE, GPT, GEMINI, VERTEX, OPENROUTER])
async def test_it_stands_beside_functions(who):
    function, search = (await sent(who, tools=[WebSearch(), add]))["tools"]
    assert [function] == (await sent(who, tools=[add]))["tools"]
    assert [search] == (await sent(who, tools=[WebSearch()]))["tools"]


async def test_the_users_extra_is_merged_with_it():
    place = {"retrievalConfig": {"languageCode": "nb"}}
    extra = {"tools": [{"urlContext": {}}], "toolConfig": place, "systemInstruction": None}
    settings = ModelSettings(extra=extra, tool_choice="auto")
    body = await sent(GEMINI, tools=[add, WebSearch()], settings=settings, system_prompt="Gone.")
    assert body["tools"][1:] == [{"googleSearch": {}}, {"urlContext": {}}]
    assert body["toolConfig"] == SHOWN["toolConfig"] | place
    assert "systemInstruction" not in body


@pytest.mark.parametrize(("who", "enforced"), [(GEMINI, True), (GEMINI_2, False)])
async def test_gemini_2_is_asked_for_typed_output_in_words_beside_a_search(who, enforced):
    @dataclass
    class City:
        name: str

    body = await sent(who, '{"name": "Oslo"}', tools=[WebSearch()], output_type=City)
    assert body["tools"] == GOOGLES["tools"]
    assert ("generationConfig" in body, "systemInstruction" in body) == (enforced, not enforced)


@pytest.mark.parametrize(
    ("who", "tools", "why"),
    [
        (GEMINI_2, [WebSearch(), add], "not beside other tools"),
        (GEMINI, [WebSearch(**SITES)], "has no allowed_domains"),
        (GROQ, [WebSearch(**BOTH)], "has no max_uses"),
        (GPT_SEARCH, [WebSearch(**SITES)], "has no allowed_domains"),
        (("openai-chat", "openai", "gpt-4o"), [WebSearch()], "only the search models"),
        (("openai-chat", "groq", "llama-3.3"), [WebSearch()], "only the compound models"),
        (("openai-chat", "gemini", "gemini-3-pro"), [WebSearch()], "no search there"),
        (("openai-chat", "mistral", "mistral-large"), [WebSearch()], "no search there"),
        (("anthropic", "bedrock", "anthropic.claude-opus-5"), [WebSearch()], "no search there"),
        (("openai-responses", "bedrock", "openai.gpt-5.5"), [WebSearch()], "no search there"),
        *(((protocol, None, "m"), [WebSearch()], "name the vendor=") for protocol in DIALECTS),
    ],
)
async def test_what_cannot_be_done_is_refused_and_never_sent(who, tools, why):
    mock, model = serving(who)
    with pytest.raises(UsageError, match=why):
        Tools(tools).require_search([model])
    with pytest.raises(UsageError, match=f"{who[2]} .* cannot run WebSearch: .*{why}"):
        await Agent(model, tools=tools).run("hi")
    assert mock.requests == []


@pytest.mark.parametrize(
    "model",
    [
        "openai:gpt-6-luna",
        "azure:gpt-6-luna",
        "anthropic:claude-sonnet-4-6",
        "gemini:gemini-3-flash-preview",
        "vertex:gemini-3-flash-preview",
        "vertex:claude-sonnet-4-6",
    ],
)
async def test_a_session_with_calls_is_taken_at_the_vendors_own_address(hosted, model):
    hosted.script = [Say("", (("a1", "add", {"a": 1, "b": 2}),))]
    await Agent(model, tools=[add, WebSearch()]).run("hi")
    assert [len(asked.body["tools"]) for asked in hosted.asked] == [2, 2]


def test_a_provider_of_ones_own_must_say_that_it_searches():
    class Echo:
        async def stream(self, request):
            yield

    Tools([WebSearch(enabled=False)]).require_search([Echo()])
    with pytest.raises(UsageError, match="Echo cannot run WebSearch: it has no accept_search"):
        Tools([WebSearch()]).require_search([Echo()])


@pytest.mark.parametrize(
    "options",
    [
        *({"allowed_domains": each} for each in ("a.org", [], ["https://a.org"], [""], [1])),
        *({"max_uses": each} for each in (0, True, 1.5, "2")),
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        WebSearch(**options)


@pytest.mark.parametrize("who", [CLAUDE, GPT, GPT_SEARCH, GEMINI])
async def test_tool_choice_turns_it_off_and_cannot_force_it(who):
    off = await sent(who, tools=[WebSearch()], settings=ModelSettings(tool_choice="none"))
    assert off == await sent(who)
    for choice in ("required", "web_search"):
        with pytest.raises(UsageError, match="cannot force WebSearch"):
            await sent(who, tools=[WebSearch()], settings=ModelSettings(tool_choice=choice))


async def test_a_stage_an_extension_and_enabled_each_decide_when_it_is_on():
    flow = Flow()
    flow.stage("talk")
    flow.stage("research", tools=[WebSearch()])
    flow.handoff("talk", "research", "To look things up.")
    mock, model = serving(CLAUDE, Say("", (("t", "transfer_to_research", {}),)), "ok")
    await Agent(model, flow=flow).run("hi")
    assert [CLAUDES in body["tools"] for body in mock.bodies] == [False, True]

    class Research:
        name = "research"

        def tools(self):
            return [WebSearch(enabled=lambda context: context.deps)]

    mock, model = serving(CLAUDE)
    async with Agent(model, extensions=[Research()]) as agent:
        await agent.run("hi", deps=True)
        await agent.run("hi", deps=False)
    assert [body.get("tools") for body in mock.bodies] == [[CLAUDES], None]


async def test_it_is_never_called_as_a_function():
    _, model = serving(CLAUDE, Say("", (("c", "web_search", {}),)), "ok")
    agent = Agent(model, tools=[add, WebSearch()])
    events = record(agent)
    told = (await agent.run("hi")).messages[2].text
    assert told == "There is no tool named 'web_search'. The tools are: add."
    assert "tool_execution_start" not in [event.type for event in events]
    with pytest.raises(InvalidArguments):
        await agent.invoke_tool("web_search")


SEARCHED = {"ca8b-0": CLAUDE, "0ec9-0": CLAUDE, "bd85-0": GPT, "b9b6-0": GPT, "0903-0": GEMINI}
SERVERS_WORK = ("server_tool_use", "web_search_tool_result", "web_search_call")


def searches_in(data):
    return [
        each.get("id") or each.get("tool_use_id") or each["thoughtSignature"]
        for each in objects(data)
        if each.get("type") in SERVERS_WORK or each.keys() & {"toolCall", "toolResponse"}
    ]


@pytest.mark.parametrize("name", [name for name in CASES if name[-6:] in SEARCHED])
async def test_results_go_back_to_their_own_model_alone_before_and_after_a_failover(name):
    case, who = CASES[name], SEARCHED[name[-6:]]
    stream, other = "stream" in case["tags"], GPT if who is CLAUDE else CLAUDE
    mock, model = serving(who, respond(case["body"].encode()), refuse(503), "ok", stream=stream)
    spare, second = serving(other)
    agent = Agent([model, second], tools=[WebSearch()], max_retries=0)
    answer = await agent.run("hi", session_id="s")
    await agent.run("and?", session_id="s")
    await agent.import_session("copy", await agent.export_session("s"))
    await agent.run("so?", session_id="copy")

    assert searches_in(mock.bodies[1]) == searches_in(objects_in(case)) != []
    assert searches_in(mock.bodies[2]) == searches_in(mock.bodies[1])
    [failed_over] = spare.bodies
    assert searches_in(failed_over) == []
    assert len(failed_over["tools"]) == 1
    assert any(answer.output in each.values() for each in objects(failed_over))
    CHECKS[other[0]](failed_over)
    CHECKS[who[0]](mock.bodies[2])
