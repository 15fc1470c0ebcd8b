"""Rules about amounts of money, at the very limit."""

import json
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Annotated

import attrs
import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from covo_fsm import Agent, UsageError
from covo_fsm.rules import audit, matching, never, only
from covo_fsm.rules.decimals import Amount
from covo_fsm.stores import SQLiteStore
from covo_fsm.testing import ScriptedProvider, call, check_agent

CENT = Decimal("0.01")


def refund(amount: Decimal):
    return "Paid."


def errors_in(result):
    return [message.is_error for message in result.messages if message.role == "tool"]


@pytest.mark.parametrize("total", ["9.99", "19.90", "49.99", "240.00"])
@pytest.mark.parametrize("written", [float, str], ids=["number", "text"])
@pytest.mark.parametrize(
    "is_within",
    [
        lambda amount, total: amount <= total,
        lambda amount, total: total >= amount,
        lambda amount, total: amount <= Decimal(str(total)),
        lambda amount, total: Decimal(amount) <= Decimal(str(total)),
        lambda amount, total: float(amount) <= float(total),
        lambda amount, total: amount * 3 - amount - amount <= total,
        lambda amount, total: round(abs(-amount), 2).quantize(CENT) <= total,
    ],
)
async def test_a_full_refund_passes_and_a_cent_more_does_not(is_within, written, total):
    def look_up():
        return {"total": written(total)}

    def where(call, earlier):
        return is_within(call.arguments["amount"], json.loads(earlier.result)["total"])

    amounts = total, str(Decimal(total) + CENT)
    script = [call("look_up"), *(call("refund", amount=written(each)) for each in amounts), "Done."]
    rules, tools = [only(refund, after=look_up, where=where)], [look_up, refund]
    result = await Agent(ScriptedProvider(script), tools=tools, rules=rules).run("Go.")
    assert errors_in(result) == [False, False, True]
    unguarded = await Agent(ScriptedProvider(script), tools=tools).run("Go.")
    (violation,) = audit(rules, unguarded.messages)
    assert violation.call_id == unguarded.messages[-2].call_id


@pytest.mark.parametrize("limit", [Decimal("99.99"), 99.99, "99.99"], ids=repr)
async def test_a_limit_holds_at_the_limit(limit):
    amounts = "99.98", "99.989999999999999999999", "99.99", 99.99, "100"
    model = ScriptedProvider([[call("refund", amount=each) for each in amounts], "Done."])
    rule = never(matching(refund, lambda call: call.arguments["amount"] >= limit))
    result = await Agent(model, tools=[refund], rules=[rule]).run("Go.")
    by_call = {m.call_id: m.is_error for m in result.messages if m.role == "tool"}
    assert [by_call[each.id] for each in result.messages[1].tool_calls] == [False] * 2 + [True] * 3


@example(1990, 1990)
@given(st.integers(0, 10**9), st.integers(0, 10**9))
def test_an_amount_takes_a_float_or_a_text_for_its_digits(one, other):
    amount = Amount(one * CENT)
    for value in other / 100, str(other * CENT), other * CENT:
        found = amount < value, amount == value, amount != value, value < amount
        assert found == (one < other, one == other, one != other, other < one)
        assert amount + value == (one + other) / 100
    assert amount != "many" and hash(amount) == hash(one * CENT)


@dataclass
class Plain:
    note: str
    price: Decimal


@attrs.define
class Defined:
    note: str
    price: Decimal


class Structured(msgspec.Struct):
    note: str
    price: Decimal


class Aliased(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True)
    note: str
    cost: Decimal = Field(alias="price")


@pytest.mark.parametrize("line", [Plain, Defined, Structured, Aliased])
async def test_decimals_at_any_depth_reach_a_rule_and_come_back_from_the_store(tmp_path, line):
    def quote(lines: list[line], fees: dict[str, Decimal | None], tip: Decimal = Decimal("0.10")):
        return "Quoted."

    def agent(*script):
        store = SQLiteStore(tmp_path / "agent.db")
        return Agent(ScriptedProvider(script), tools=[quote, refund], rules=[rule], store=store)

    seen = []
    asked = matching(quote, lambda call: not seen.append(call.arguments))
    rule = only(refund, after=asked, where=lambda _, earlier: not seen.append(earlier.arguments))
    lines, fees = [{"note": "1.10", "price": "1.10"}], {"post": 4.95, "tax": None}
    async with agent(call("quote", lines=lines, fees=fees), "Done.") as first:
        await first.run("Go.", session_id="s")
    async with agent(call("refund", amount="1"), "Done.") as second:
        await second.run("Go.", session_id="s")
    expected = {
        "fees": {"post": Decimal("4.95"), "tax": None},
        "lines": [{"note": "1.10", "price": Decimal("1.10")}],
        "tip": Decimal("0.10"),
    }
    assert [repr(dict(sorted(each.items()))) for each in seen] == [repr(expected)] * 2


@pytest.mark.parametrize(
    ("one", "other", "can_agree"),
    [
        (Decimal, str, False),
        (Annotated[Decimal, "euros"] | None, str, False),
        (datetime, str, False),
        (bytes, str, False),
        (Decimal, int, True),
        (Decimal | None, float, True),
        (Decimal | str, str, True),
        (datetime, datetime | None, True),
    ],
)
async def test_same_refuses_types_whose_values_never_agree(one, other, can_agree):
    def quote(amount: one): ...

    def pay(amount: other): ...

    async def run():
        rules = [never(pay, after=quote, same="amount")]
        return await Agent(ScriptedProvider(["Hi."]), tools=[quote, pay], rules=rules).run("Go.")

    if can_agree:
        assert (await run()).output == "Hi."
    else:
        with pytest.raises(UsageError, match="never the same"):
            await run()


async def test_a_rule_sees_what_a_validator_has_made_of_an_amount():
    def pay(cents: Annotated[Decimal, AfterValidator(lambda euros: euros * 100)]):
        return "Paid."

    model = ScriptedProvider([call("pay", cents="1"), call("pay", cents="1.01"), "Done."])
    rule = never(matching(pay, lambda call: call.arguments["cents"] > 100))
    assert errors_in(await Agent(model, tools=[pay], rules=[rule]).run("Go.")) == [False, True]


@pytest.mark.parametrize("limit", [500, Decimal("99.99")])
def test_the_hunt_finds_an_amount_above_a_limit(limit):
    holds = [never(matching(refund, lambda call: call.arguments["amount"] > limit))]
    with pytest.raises(AssertionError, match="is broken"):
        check_agent(lambda: Agent(tools=[refund]), holds=holds)
