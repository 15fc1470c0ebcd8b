"""Whole sessions, through a real agent, against stand-ins that refuse what the services do."""

import re
from dataclasses import dataclass
from itertools import count, permutations

import pytest
from attrs import evolve

from covo_fsm import (
    Agent,
    Approve,
    AssistantMessage,
    BaseLifecycleHook,
    File,
    Image,
    ModelSettings,
    ProviderError,
    Reject,
    tool,
)
from covo_fsm.messages import Native
from covo_fsm.policies import CompactionHook
from covo_fsm.providers import Anthropic
from covo_fsm.stores import MemoryStore
from tests.providers.dialects import Say
from tests.providers.standins.anthropic_api import BETA, BINDING, thinking_blocks
from tests.support import ROOT, add

MODELS = [
    "openai:gpt-4.1",
    "openai:gpt-6.3-astra",
    "openai-chat:gpt-4.1",
    "openai-chat:gpt-5.5",
    "anthropic:claude-haiku-4-5",
    "anthropic:claude-opus-5-6",
    "gemini:gemini-2.5-flash-lite",
    "gemini:gemini-4-neon",
    "azure:gpt-5.6-terra",
    "vertex:gemini-2.5-pro",
    "vertex:claude-sonnet-5-6",
    "bedrock:anthropic.claude-sonnet-5-5",
    "bedrock:openai.gpt-6-luna",
]
NEWEST_CLAUDE = "anthropic:claude-opus-5-6"
each_model = pytest.mark.parametrize("model", MODELS)
PICTURE, PDF = Image(b"picture", "image/png"), File(b"%PDF-1.7", "application/pdf")
IDS = (f"call_{number}" for number in count())


def calling(*names):
    return Say(
        "", tuple((next(IDS), name, {"a": 1, "b": 2} if name == "add" else {}) for name in names)
    )


def draw() -> list:
    """Draw"""
    return ["a chart", PICTURE]


@tool(needs_approval=True)
def pay() -> str:
    """Pay"""
    return "paid"


@dataclass
class Sum:
    total: int


@each_model
async def test_a_session_goes_on_after_compaction(model, hosted):
    hook = CompactionHook(max_tokens=400, keep_tokens=60)
    agent = Agent(model, tools=[add], hooks=[hook])
    for _ in range(4):
        hosted.script = [calling("add"), calling("add", "add")]
        await agent.run("Add them. " * 50, session_id="s")
    assert "summary" in (await agent.history("s"))[0].text
    assert (await agent.run("And now?", session_id="s")).output == "ok"


@each_model
async def test_a_wrong_call_and_a_wrong_answer_are_corrected(model, hosted):
    hosted.script = [calling("no such.tool"), calling("add"), "three", '{"total": 3}']
    agent = Agent(model, tools=[add], output_type=Sum)
    assert (await agent.run("Add them", session_id="s")).output == Sum(3)
    hosted.script = ['{"total": 4}']
    assert (await agent.run("And one more", session_id="s")).output == Sum(4)


@each_model
@pytest.mark.parametrize("decision", [Approve(), Reject()], ids=["approve", "reject"])
async def test_a_run_is_resumed_after_a_pause(model, decision, hosted):
    hosted.script, store = [calling("pay", "add")], MemoryStore()
    paused = await Agent(model, tools=[add, pay], store=store).run("Pay", session_id="s")
    deployed = Agent(model, tools=[pay, add], store=store, system_prompt="A newer prompt")
    result = await deployed.resume("s", decisions={paused.pending[0].id: decision})
    assert result.output == "ok"


@pytest.mark.parametrize(("first", "second"), list(permutations(MODELS[1:8], 2)))
async def test_another_model_takes_over_in_a_tool_loop_and_hands_back(first, second, hosted):
    hosted.script = [calling("add", "draw"), 503, calling("add")]
    agent = Agent([first, second], tools=[add, draw], max_retries=0)
    for _ in range(2):
        assert (await agent.run("Add them", session_id="s")).output == "ok"
    names = [model.partition(":")[2] for model in (first, first, second, second, first)]
    assert [asked.model for asked in hosted.asked] == names


@each_model
async def test_a_session_goes_on_with_other_tools_and_with_none(model, hosted):
    store = MemoryStore()
    for tools in ([add], [add, draw], [draw], []):
        hosted.script = [calling(tools[-1].__name__)] if tools else []
        result = await Agent(model, tools=tools, store=store).run("Go on", session_id="s")
        assert result.output == "ok"


@each_model
async def test_attachments_go_in_prompts_and_results(model, hosted):
    hosted.script = [calling("draw", "draw")]
    agent = Agent(model, tools=[draw])
    await agent.run(["Look.", PICTURE, PDF], session_id="s")
    await agent.run([PICTURE], session_id="s")
    assert hosted.requests[-1].content.count(PICTURE.base64.encode()) == 4


@each_model
async def test_a_failed_run_is_followed_by_a_new_prompt(model, hosted):
    hosted.script = [calling("add"), 503, 503]
    agent = Agent(model, tools=[add], max_retries=0)
    for _ in range(2):
        with pytest.raises(ProviderError):
            await agent.run("Add them", session_id="s")
    assert (await agent.run("Again", session_id="s")).output == "ok"


class Shortening(BaseLifecycleHook):
    """Leaves the oldest turn out of each request, and cuts the results."""

    def before_model_call(self, context):
        messages = context.request.messages
        kept = [evolve(m, text="cut") if m.role == "tool" else m for m in messages[4:-1]]
        if kept:
            context.request = evolve(context.request, messages=(*kept, messages[-1]))


class Editing(BaseLifecycleHook):
    """Rewrites each answer, and empties one."""

    def before_message_persist(self, context):
        if context.message.role == "assistant" and not context.message.tool_calls:
            context.message = evolve(context.message, text=context.message.text.replace("ok", ""))


@each_model
@pytest.mark.parametrize("hook", [Shortening, Editing])
async def test_a_session_goes_on_after_a_hooks_edit(model, hook, hosted):
    agent = Agent(model, tools=[add], hooks=[hook()])
    for answer in ("ok, three", "ok", "ok, four"):
        hosted.script = [calling("add"), answer]
        assert (await agent.run("Add them", session_id="s")).status == "completed"


@pytest.mark.parametrize("model", BINDING)
async def test_claude_gets_its_valid_thinking_back_in_a_loop_after_a_change(model, hosted):
    store = MemoryStore()
    for prompt in ("Be brief.", "Be kind."):
        hosted.script = [calling("add")]
        agent = Agent(f"anthropic:{model}", tools=[add], store=store, system_prompt=prompt)
        await agent.run("Add them", session_id="s")
    assert thinking_blocks(hosted.asked[1]) == [True]
    assert thinking_blocks(hosted.asked[3]) == [False, False, True]  # the API drops the first two


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("claude-haiku-5-5", ModelSettings(thinking_budget=0)),
        ("claude-sonnet-5-5", ModelSettings(reasoning_effort="none")),
        ("claude-haiku-5-5", ModelSettings(extra={"thinking": {"type": "disabled"}})),
        ("claude-opus-5-6", ModelSettings(extra={"thinking": None})),
    ],
)
async def test_where_claude_cannot_be_asked_to_drop_thinking_none_is_sent(model, settings, hosted):
    history = (await Agent(f"anthropic:{model}").run("Hello")).messages
    changed = Agent(f"anthropic:{model}", system_prompt="Be kind.")
    await changed.run("Hello", history=history, settings=settings)
    await changed.run("Hello", history=history)
    assert [len(thinking_blocks(asked)) for asked in hosted.asked] == [0, 0, 1]


async def test_a_users_own_beta_header_is_kept_beside_ours(hosted):
    await Agent(Anthropic("claude-opus-5-6", headers={"Anthropic-Beta": "mine"})).run("Hello")
    assert hosted.asked[0].headers["anthropic-beta"] == f"mine,{BETA}"


@pytest.mark.parametrize("model", [NEWEST_CLAUDE, "openai:gpt-6-luna", "gemini:gemini-4-neon"])
async def test_thinking_that_was_stored_with_no_models_name_goes_back(model, hosted):
    prompt, reply = (await Agent(model).run("Hello")).messages
    protocol, address, _ = reply.native.provider.split()
    stored = evolve(reply, native=Native(f"{protocol} {address}", reply.native.data))
    await Agent(model).run("Go on", history=[prompt, stored])
    assert b"Hmm." in hosted.requests[-1].content


async def replies_with(model, hosted, *layouts, **options):
    """The last request of a session in which the model gave these blocks, each before its text."""
    prompt, reply = (await Agent(model).run("Hello")).messages
    history = []
    for blocks in layouts:
        layout = [*({"block": block} for block in blocks), {"text": 2, "block": {}}]
        history += [prompt, AssistantMessage("ok", native=evolve(reply.native, data=layout))]
    await Agent(model, **options).run("Go on", history=history)
    return hosted.requests[-1].content


SEARCH = {"type": "server_tool_use", "id": "search_1", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "search_1", "content": []}


@pytest.mark.parametrize(
    ("layouts", "sent"),
    [([[SEARCH]], 0), ([[FOUND]], 0), ([[SEARCH, FOUND]], 2), ([[SEARCH], [FOUND]], 2)],
)
async def test_a_call_of_anthropics_own_tool_goes_back_only_with_its_result(layouts, sent, hosted):
    assert (await replies_with(NEWEST_CLAUDE, hosted, *layouts)).count(b"search_1") == sent


@pytest.mark.parametrize("has_the_tool", [True, False])
async def test_such_a_call_waits_beside_one_of_ours_if_the_tool_exists(has_the_tool, hosted):
    class Searching(BaseLifecycleHook):
        def before_message_persist(self, context):
            if getattr(message := context.message, "tool_calls", ()):
                native = evolve(message.native, data=[{"block": SEARCH}, *message.native.data])
                context.message = evolve(message, native=native)

    extra = (
        {"tools": [{"type": "web_search_20250305", "name": "web_search"}]} if has_the_tool else {}
    )
    hosted.script = [calling("add")]
    agent = Agent(NEWEST_CLAUDE, tools=[add], hooks=[Searching()])
    await agent.run("Add them", settings=ModelSettings(extra=extra))
    assert (b"search_1" in hosted.requests[-1].content) is has_the_tool


async def test_reasoning_that_is_only_an_id_is_not_sent_back(hosted):
    only_an_id = {"type": "reasoning", "id": "rs_1", "summary": []}
    assert b"rs_1" not in await replies_with("openai:gpt-6-luna", hosted, [only_an_id])


PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.py")]
VENDOR = "openai|openai-chat|openai-responses|azure|anthropic|gemini|google|vertex|bedrock"
README = PAGES[0].read_text(encoding="utf-8")
DOCUMENTED = {
    model
    for page in PAGES
    for model in re.findall(rf"\b(?:{VENDOR}):[a-z][\w.@-]*\w", page.read_text(encoding="utf-8"))
}


@pytest.mark.parametrize("model", sorted(DOCUMENTED))
async def test_a_model_in_the_docs_can_use_a_tool(model, hosted):
    hosted.script = [calling("add")]
    assert (await Agent(model, tools=[add]).run("Add them")).output == "ok"


def test_the_readmes_first_example_runs(hosted):
    [example, *_] = re.findall(r"^```python\n(.*?)^```", README, re.MULTILINE | re.DOTALL)
    exec(example, {"__name__": "__main__"})
    assert hosted.asked and hosted.last["tools"]
