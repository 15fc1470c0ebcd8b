"""What runs and sessions have spent."""

import sys

import genai_prices
import pytest

from covo_fsm import Agent, ProviderError, Spend, ToolContext, Usage, UserMessage
from covo_fsm.policies import BudgetExceeded, BudgetHook, UnknownPrice
from covo_fsm.providers import OpenAIChat
from covo_fsm.providers.names import resolve
from covo_fsm.testing import ScriptedProvider, call
from tests.support import add

USED = Usage(1000, 100, cached_tokens=200)


def model(name, *replies, usage=USED, dollars=None):
    queue = list(replies)
    made = ScriptedProvider(lambda _: [usage, queue.pop(0) if queue else "Done."])
    made.name = name
    if dollars is not None:
        made.price = lambda usage: dollars
    return made


def listed(name, provider_id=None, **counts):
    counts = counts or {"input_tokens": 1000, "output_tokens": 100, "cache_read_tokens": 200}
    priced = genai_prices.calc_price(genai_prices.Usage(**counts), name, provider_id=provider_id)
    return float(priced.total_price)


async def test_sub_agents_asides_and_failover_are_counted_by_model():
    class Asking:
        async def before_turn(self, context):
            if context.turn == 1:
                await context.ask_model([UserMessage("Hm?")], models=[model("gpt-5-nano")])

    child = Agent(model("claude-haiku-4-5")).as_tool("helper", "Helps.")
    first = model("gpt-5", ProviderError("down", status_code=503))
    agent = Agent(
        [first, model("gpt-5-mini", call("helper", prompt="Help."))],
        tools=[child],
        hooks=[Asking()],
    )
    result = await agent.run("Go.", session_id="s")
    counts = {"gpt-5-nano": 1, "gpt-5": 1, "gpt-5-mini": 2, "claude-haiku-4-5": 1}
    assert result.usage_by_model == {name: sum([USED] * n, Usage()) for name, n in counts.items()}
    assert result.usage == sum([USED] * 5, Usage())
    assert result.cost == pytest.approx(sum(listed(name) * n for name, n in counts.items()))
    assert (await agent.session("s")).cost == result.cost


async def test_each_request_has_its_own_rate():
    usage = Usage(150_000, 10)
    result = await Agent(
        model("claude-sonnet-4-5", call("add", a=1, b=2), usage=usage), tools=[add]
    ).run("Go.")
    assert result.cost == pytest.approx(
        2 * listed("claude-sonnet-4-5", input_tokens=150_000, output_tokens=10)
    )
    assert result.cost < listed("claude-sonnet-4-5", input_tokens=300_000, output_tokens=20)


@pytest.mark.parametrize(
    ("given", "name", "seller"),
    [
        ("openai:gpt-5", "gpt-5", "openai"),
        ("gemini:gemini-2.5-pro", "gemini-2.5-pro", "google"),
        ("anthropic:claude-haiku-4-5", "claude-haiku-4-5", "anthropic"),
        ("groq:llama-3.3-70b-versatile", "llama-3.3-70b-versatile", "groq"),
        (OpenAIChat("gpt-5", base_url="http://gateway.example/v1"), "gpt-5", "openai"),
        (OpenAIChat("grok-4", base_url="https://api.x.ai/v1"), "grok-4", "x-ai"),
        ("ollama:gpt-oss-120b", None, None),
        ("openai:no-such-model", None, None),
    ],
)
def test_the_price_is_that_of_whoever_serves_the_model(given, name, seller):
    assert Spend.of(resolve(given), USED).cost == (name and pytest.approx(listed(name, seller)))


def test_a_search_is_paid_for():
    assert (
        Spend.of("openai:gpt-5", Usage(web_searches=2)).cost == listed("gpt-5", web_searches=2) > 0
    )


@pytest.mark.parametrize(("named", "is_known"), [("", False), ("openai:gpt-5", True)])
async def test_one_unknown_price_makes_the_total_unknown(named, is_known):
    def think(context: ToolContext):
        context.add_usage(USED, named)

    result = await Agent(model("gpt-5", call("think")), tools=[think]).run("Go.")
    assert result.cost == (pytest.approx(3 * listed("gpt-5")) if is_known else None)
    assert (await Agent(ScriptedProvider(["Hi."])).run("Go.")).cost is None


async def test_a_session_keeps_its_totals_whatever_happens_to_its_history():
    agent = Agent(model("own", "One.", ProviderError("down"), dollars=1), max_retries=0)
    await agent.run("Go.", session_id="s")
    with pytest.raises(ProviderError) as failure:
        await agent.run("Go.", session_id="s")
    assert failure.value.result.cost == 1
    await agent.replace_history("s", lambda context: context.messages[:2])
    await agent.fork("s", "fork")
    await agent.rewind("s", before=1)
    await agent.continue_run("s")
    await agent.import_session("copy", await agent.export_session("s"))
    assert [(await agent.session(id)).cost for id in ("s", "copy", "fork")] == [3, 3, 0]
    assert (await agent.session("s")).usage == USED + USED + USED


async def test_a_budget_in_dollars_binds_sub_agents_and_counts_them_once():
    async def requests_under(max_cost):
        inner = model("inner", *[call("add", a=1, b=2)] * 3, dollars=1)
        outer = model("outer", call("helper", prompt="Help."), dollars=1)
        child = Agent(inner, tools=[add]).as_tool("helper", "Helps.")
        await Agent(outer, tools=[child], hooks=[BudgetHook(max_cost=max_cost)]).run("Go.")
        return len(outer.requests) + len(inner.requests)

    assert await requests_under(5.5) == 6
    with pytest.raises(BudgetExceeded, match=r"budget of \$3") as failure:
        await requests_under(3)
    assert failure.value.result.cost == 3


async def test_a_budget_never_asks_a_model_whose_price_is_unknown():
    unknown = model("home-made")
    agent = Agent([model("gpt-5", ProviderError("down")), unknown], hooks=[BudgetHook(max_cost=9)])
    with pytest.raises(UnknownPrice, match="'home-made'"):
        await agent.run("Go.")
    assert not unknown.requests


async def test_prices_need_their_extra_only_when_they_are_asked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    result = await Agent(model("gpt-5")).run("Go.")
    assert "gpt-5" in result.usage_by_model and repr(result)
    with pytest.raises(ImportError, match="prices"):
        result.cost  # noqa: B018


async def test_a_reply_that_is_cut_before_its_count_is_not_free():
    model = ScriptedProvider([["word " * 800, ProviderError("cut")]])
    model.price = lambda usage: usage.output_tokens / 1000
    with pytest.raises(ProviderError) as failure:
        await Agent(model).run("go")
    assert (failure.value.result.cost, failure.value.result.usage) == (1.0, Usage())


def test_a_request_that_its_server_did_not_count_has_no_known_cost():
    assert Spend.of("openai:gpt-5", Usage()).cost is None
