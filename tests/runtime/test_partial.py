"""Typed output while it arrives."""

import datetime
import json
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal, NamedTuple, TypedDict

import attrs
import jiter
import msgspec
import pydantic
import pytest

from covo_fsm import Agent, InvalidOutput, ProviderError
from covo_fsm.providers import Delta
from covo_fsm.testing import ScriptedProvider, call
from tests.support import add


@dataclass
class Stop:
    city: str
    nights: int


@dataclass
class Trip:
    title: str
    start: datetime.date
    stops: list[Stop]


TRIP = '{"title": "Go north", "start": "2030-01-07", "stops": [{"city": "Oslo", "nights": 12}]}'
WHOLE = Trip("Go north", datetime.date(2030, 1, 7), [Stop("Oslo", 12)])


def by_letter(text):
    return [Delta("text", letter) for letter in text]


async def partials(output_type, *replies, **options):
    agent = Agent(ScriptedProvider(replies), output_type=output_type, **options)
    async with agent.stream("Go.") as run:
        return [each async for each in run.partial_output()]


@pytest.mark.parametrize("form", ["{}", "Here [1]:\n```json\n{}\n```"])
async def test_the_value_grows_and_has_no_half_of_a_number_or_a_date(form):
    values = await partials(Trip, by_letter(form.format(TRIP)))
    assert values[-1] == WHOLE and all(type(each) is Trip for each in values)
    assert Trip("Go n", None, None) in values
    assert {each.start for each in values} == {None, WHOLE.start}
    assert {stop.nights for each in values for stop in each.stops or ()} == {None, 12}


@pytest.mark.parametrize(
    "first",
    [
        [*by_letter('{"title": "Wrong'), ProviderError("lost", retryable=True, retry_after=0)],
        by_letter('{"title": "Wrong"}'),
        [*by_letter('{"title": "Wrong'), call("add", a=1, b=2)],
    ],
)
async def test_it_starts_afresh_with_each_reply(first):
    titles = [each.title for each in await partials(Trip, first, by_letter(TRIP), tools=[add])]
    wrong = max(place for place, title in enumerate(titles) if title and title.startswith("W"))
    assert all("Go north".startswith(title or "") for title in titles[wrong + 1 :])


async def test_a_failure_is_raised_and_a_reply_that_is_held_back_is_not_shown():
    class Check:
        def check_response(self, context):
            if "Wrong" in context.response.text:
                raise InvalidOutput("No.")

    with pytest.raises(InvalidOutput):
        await partials(Trip, '{"title": "Wrong"}', max_corrections=0)
    values = await partials(Trip, TRIP.replace("Go", "Wrong"), TRIP, hooks=[Check()])
    assert "Wrong" not in repr(values)


class AsDict(TypedDict):
    city: str
    nights: int


class AsTuple(NamedTuple):
    city: str
    nights: int


@attrs.frozen
class AsAttrs:
    city: str = attrs.field(validator=attrs.validators.min_len(4))
    nights: int


class AsStruct(msgspec.Struct):
    city: str
    nights: int


class AsModel(pydantic.BaseModel):
    city: str = pydantic.Field(min_length=4)
    nights: int


@pytest.mark.parametrize("kind", [AsDict, AsTuple, AsAttrs, AsStruct, AsModel])
@pytest.mark.parametrize("form", ["[{}]", '{{"value": [{}]}}'])
async def test_each_kind_of_record(kind, form):
    values = await partials(list[kind], by_letter(form.format('{"city": "Oslo", "nights": 1}')))
    cities = [each[0].get("city") if kind is AsDict else each[0].city for each in values if each]
    assert "Os" in cities and values[-1] == [kind(city="Oslo", nights=1)]


@dataclass
class Cat:
    kind: Literal["cat"]
    name: str


@dataclass
class Dog:
    kind: Literal["dog"]
    name: str


async def test_a_union_goes_by_its_tag():
    values = await partials(Cat | Dog, by_letter('{"value": {"kind": "dog", "name": "Rex"}}'))
    assert Dog("dog", "Re") in values and {type(each) for each in values} == {Dog}


def test_text_and_the_other_handles():
    agent = Agent(ScriptedProvider(lambda _: "One two three."))
    with agent.stream_sync("Go.") as run:
        assert list(run.partial_output())[:2] == ["One", "One two"]
    assert list(agent.start_sync("Go.").partial_output())[-1] == "One two three."


async def test_the_work_is_linear(monkeypatch):
    read, parse = [], jiter.from_json
    monkeypatch.setattr(jiter, "from_json", lambda b, **o: read.append(len(b)) or parse(b, **o))
    text = json.dumps([{"city": "Oslo", "nights": 1}] * 3000)
    assert len((await partials(list[Stop], text))[-1]) == 3000
    assert sum(read) < 45 * len(text)


@pytest.mark.parametrize("written", ["19.90", "12345678901234567.89"])
@pytest.mark.parametrize("text", ['{"value": [%s, 1]}', "[%s, 1]"])
async def test_a_decimal_keeps_its_digits(text, written):
    values = await partials(list[Decimal], by_letter(text % written))
    assert {str(each[0]) for each in values if each} == {written}


async def test_a_float_is_a_float_under_any_key():
    text = '{"value": {"a": [1.5, {"b": 2e3}]}}'
    assert (await partials(dict[str, Any], by_letter(text)))[-1] == {"a": [1.5, {"b": 2000.0}]}
