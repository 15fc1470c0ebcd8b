"""A call that can mean only one thing is run, and everyone sees the same arguments."""

import datetime as dt
import enum
import itertools
import json
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pytest
from msgspec import Meta
from pydantic import BaseModel, BeforeValidator, Field, SecretStr, field_validator

from covo_fsm import Agent, Approve, InvalidArguments, InvalidOutput, Tool, UsageError, tool
from covo_fsm.stores import SQLiteStore
from covo_fsm.testing import ScriptedProvider, call
from tests.tools.helpers import calling, told, written

REFUSED = "refused"


def echo_of(hint, *default, **options):
    def echo(x):
        return repr(x)

    echo.__annotations__, echo.__defaults__ = {"x": hint}, default
    return tool(echo, **options)


@dataclass
class Line:
    price: Decimal
    count: int = 1


class Bill(BaseModel):
    total: Decimal = Field(ge=0)
    parts: list["Bill"] = []


class Stay(BaseModel):
    room: Literal["single", "double"]
    nights: int = 2

    @field_validator("room", mode="before")
    @classmethod
    def lower(cls, room):
        return room.lower()


LONG = "12345678901234567890.123456789"
Lower = Annotated[Literal["prod", "test"], BeforeValidator(str.lower)]
Split = Annotated[list[str], BeforeValidator(lambda text: text.split(","))]
READINGS = [
    (list[str], json.dumps('["glass"]'), ["glass"]),
    (list[int] | None, json.dumps(json.dumps('["1"]')), [1]),
    (Line, json.dumps('{"price": 1.10, "count": null}'), Line(Decimal("1.10"))),
    (Literal["a"], json.dumps('"a"'), "a"),
    (int | None, '"null"', None),
    (str | list[str], json.dumps('["a"]'), '["a"]'),
    (list[str], json.dumps('["gla'), REFUSED),
    (list[str], '"glass"', REFUSED),
    (list[int], json.dumps('["a"]'), REFUSED),
    (list[Any], json.dumps("[" * 100 + "]" * 100), REFUSED),
    (int, '"007"', REFUSED),
    (str, "48213", "48213"),
    (str | None, "3.10", "3.10"),
    (list[str], "[12e3, 1]", ["12e3", "1"]),
    (Literal["1", "2"], "1", "1"),
    (str, "true", REFUSED),
    (float | str, "1.10", 1.1),
    (Any, "[1.10]", [1.1]),
    (str, '"a\nb\t\\"c"', 'a\nb\t"c'),
    (str, '"a\\\nb"', REFUSED),
    (str, '"a\nb', REFUSED),
    (dict[str, int], '{"a": null}', REFUSED),
    (dict[Literal[1], int], '{"\\"1\\"": 1}', REFUSED),
    (int, "null", REFUSED),
    (Decimal, LONG, Decimal(LONG)),
    (Decimal, "19.99", Decimal("19.99")),
    (Decimal, "1.50e-7", Decimal("1.50e-7")),
    (Decimal, "0e999999999999", REFUSED),
    (Decimal, str(10**30 + 1), Decimal(10**30 + 1)),
    (dict[str, tuple[float, Decimal | None]], '{"a": [1.10, 1.10]}', {"a": (1.1, Decimal("1.10"))}),
    (
        Bill,
        f'{{"total": 5.0, "parts": [{{"total": {LONG}}}]}}',
        Bill(total="5.0", parts=[Bill(total=LONG)]),
    ),
    (Bill, '{"total": -5.50}', REFUSED),
    (Annotated[Decimal | None, Meta(le=100)], "100.00", Decimal("100.00")),
    (Annotated[Decimal | None, Meta(le=100)], "100.00000000000000000001", REFUSED),
    (Lower, '"PROD"', "prod"),
    (Lower | None, '"other"', REFUSED),
    (Split, '"a,b"', ["a", "b"]),
    (Stay | Line, '{"room": "Single"}', Stay(room="single")),
    (Stay, '{"room": "Single", "admin": true}', REFUSED),
    (Stay, '{"room": []}', REFUSED),
]
readings = pytest.mark.parametrize(("hint", "text", "value"), READINGS, ids=lambda x: str(x)[:24])


@readings
async def test_an_argument_is_read_if_that_loses_nothing(hint, text, value):
    [result] = await told(calling(written("echo", f'{{"x": {text}}}'), tools=[echo_of(hint)]))
    assert result.is_error == (value is REFUSED)
    assert "Invalid arguments" in result.text if value is REFUSED else result.text == repr(value)


@readings
async def test_typed_output_is_read_in_the_same_way(hint, text, value):
    if hint is str:  # which alone is not asked for as JSON
        hint, text, value = list[str], f"[{text}]", value if value is REFUSED else [value]
    answer = text if hint in (Line, Bill, Stay) else f'{{"value": {text}}}'
    agent = Agent(ScriptedProvider([answer]), output_type=hint, max_corrections=0)
    if value is REFUSED:
        with pytest.raises(InvalidOutput):
            await agent.run("go")
    else:
        assert repr((await agent.run("go")).output) == repr(value)


@pytest.mark.parametrize(
    ("answer", "value"),
    [
        ('Here it is:\n```json\n["a ``` b"]\n```\nAnything else?', ["a ``` b"]),
        ('Sure.\n````JSON\n["a"]\n````', ["a"]),
        ('Either ```["a"]``` or ```["b"]```', REFUSED),
        ('Here:\n```json\n["a"]', REFUSED),
    ],
)
async def test_typed_output_may_stand_in_one_fence_among_prose(answer, value):
    agent = Agent(ScriptedProvider([answer, '["corrected"]']), output_type=list[str])
    assert (await agent.run("go")).output == (["corrected"] if value is REFUSED else value)


async def test_digits_survive_a_pause_in_a_store(tmp_path):
    def agent():
        pay = echo_of(list[Line], needs_approval=True)
        reply = written("echo", f'{{"x": [{{"price": {LONG}0}}]}}')
        return calling(reply, tools=[pay], store=SQLiteStore(tmp_path / "db"))

    async with agent() as first:
        [pending] = (await first.run("go", session_id="s")).pending
    async with agent() as second:
        await second.resume("s", {pending.id: Approve()})
        assert (await second.history("s"))[2].text == repr([Line(Decimal(LONG + "0"))])


@pytest.mark.parametrize("text", ['{"x": null}', json.dumps('{"x": 10}'), "null"])
async def test_null_is_the_default_and_all_arguments_may_be_encoded_twice(text):
    [result] = await told(calling(written("echo", text), tools=[echo_of(int, 10)]))
    assert result.text == "10"


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("functions.tide", "tide"),
        ("functions.tide:0", "tide"),
        ("default_api.tide", "tide"),
        (" tide\n", "tide"),
        ("tide<|channel|>commentary", "tide"),
        ("assistant<|channel|>commentary to=functions.tide <|constrain|>json", "tide"),
        ("function<\uff5ctool\u2581sep\uff5c>tide", "tide"),
        ("[TOOL_CALLS]tide[ARGS]", "tide"),
        ("<tool_call>\n<function=tide>", "tide"),
        ("harbour.tide", None),
        ("tide<|end|>tide", None),
        ("ti<|end|>de", None),
        ("functions.hidden", None),
    ],
)
async def test_a_name_is_stored_and_run_without_a_templates_tokens(name, stored):
    tools = [tool(lambda: "high", name="tide"), tool(lambda: 1, name="hidden", enabled=False)]
    messages = (await calling(call(name), tools=tools).run("go")).messages
    assert messages[1].tool_calls[0].name == (stored or name)
    assert messages[2].is_error == (stored is None)


class Colour(enum.Enum):
    RED = "red"


class Span(NamedTuple):
    start: int


HIDDEN = object()


@pytest.mark.parametrize(
    ("hint", "default", "shown"),
    [
        (int, None, None),
        (Annotated[int, Meta(ge=1)], 0, 0),
        (tuple[int, ...], (1, 2), [1, 2]),
        (list[str], (), []),
        (set[int], {1}, [1]),
        (Colour, Colour.RED, "red"),
        (Path, Path("a"), "a"),
        (Span, Span(1), {"start": 1}),
        (Line, Line(Decimal("1.10")), {"price": "1.10", "count": 1}),
        (dt.date, dt.date(2024, 1, 2), "2024-01-02"),
        (int, Field(2, ge=1), 2),
        (list[int], Field(default_factory=list), []),
        (float, float("inf"), HIDDEN),
        (Any, object(), HIDDEN),
        (SecretStr, SecretStr("hunter2"), HIDDEN),
    ],
    ids=lambda x: str(x)[:20].partition(" at ")[0],
)
def test_a_call_with_its_defaults_parses_to_the_same_call(hint, default, shown):
    echo = echo_of(hint, default)
    data, values = echo.parse({})
    whole = echo.defaults | data
    assert whole == ({} if shown is HIDDEN else {"x": shown})
    again, same_values = echo.parse(json.loads(json.dumps(whole)))
    assert echo.defaults | again == whole and echo(**same_values) == echo(**values)


def test_a_value_that_only_equals_the_default_in_python_is_not_taken_for_it():
    assert repr(echo_of(Any, [1]).parse({"x": [True]})[1]) == "{'x': [True]}"


def test_a_made_default_is_made_once_for_each_call():
    numbers = itertools.count()
    echo = echo_of(int, Field(default_factory=lambda: next(numbers)))
    first, second = echo.parse({}), echo.parse({"x": None})
    assert (first, second) == (({"x": 0}, {"x": 0}), ({"x": 1}, {"x": 1}))
    assert echo.parse(first[0]) == first


def test_a_pydantic_field_works_as_a_default_or_in_the_hint():
    @tool
    def book(
        guests: Annotated[int, Field(default=1)],
        start: str = Field(alias="from"),
        nights: int = Field(2, ge=1, description="How long."),
    ): ...

    nights = {"type": "integer", "minimum": 1, "description": "How long.", "default": 2}
    assert book.parameters["properties"]["nights"] == nights
    assert book.parameters["required"] == ["from"]
    assert book.parse({"from": "a"})[1] == {"guests": 1, "start": "a", "nights": 2}
    with pytest.raises(InvalidArguments, match="nights: 0 is less"):
        book.parse({"from": "a", "nights": 0})


@pytest.mark.parametrize(
    ("hint", "sent", "shown"),
    [(Lower, "PROD", "prod"), (Stay, {"room": "Single"}, {"room": "single", "nights": 2})],
)
async def test_a_guard_sees_what_a_before_validator_made(hint, sent, shown):
    seen = []
    echo = echo_of(hint, before=lambda context: seen.append(context.arguments))
    await told(calling(call("echo", x=sent), tools=[echo]))
    assert seen == [{"x": shown}] and "x-" not in json.dumps(echo.parameters)


def raw(**schema):
    return Tool("raw", "", schema, lambda **arguments: arguments)


def test_two_rules_do_not_take_turns_at_a_value():
    with pytest.raises(InvalidArguments, match="is not of type"):
        raw(properties={"x": {"allOf": [{"type": "string"}, {"type": "integer"}]}}).parse({"x": 1})


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\p{L}+$", "Åse", "p{L}"),
        (r"^(?<year>[0-9]{4})-\k<year>$", "2024-2024", "2024-2025"),
        (r"^[\w-.]+$", "a-b.c", "a b"),
        (r"(?i)^(?P<word>abc)\Z", "ABC", "abc\n"),
        (r"^\w+$", "é", "é\n"),
    ],
)
def test_a_pattern_may_be_ecmascripts_or_pythons(pattern, good, bad):
    made = raw(
        properties={"0 x": {"pattern": pattern}},
        patternProperties={pattern: {"type": "integer"}},
        additionalProperties=False,
    )
    assert made.parse({"0 x": good, good: "1"})[0] == {"0 x": good, good: 1}
    for wrong in ({"0 x": bad}, {bad: 1}, {good: "a"}):
        with pytest.raises(InvalidArguments):
            made.parse(wrong)


def test_a_pattern_that_could_not_be_enforced_is_refused_at_once():
    with pytest.raises(UsageError, match="unevaluatedProperties"):
        raw(patternProperties={r"\p{L}": {}}, unevaluatedProperties=False)


@pytest.mark.parametrize(
    ("written_as", "meant"),
    [("9007199254740993.0", 2**53 + 1), ("1e23", 10**23), ("5.0", 5), ("0e999999999", 0)],
)
async def test_a_whole_number_with_a_point_keeps_its_digits(written_as, meant):
    agent = Agent(ScriptedProvider([f'{{"value": {written_as}}}']), output_type=int)
    assert (await agent.run("Count.")).output == meant


@pytest.mark.parametrize("written_as", ["1.00000000000000001", "1e-999", "1e-99999999999999999999"])
async def test_a_fraction_that_a_float_would_round_is_no_whole_number(written_as):
    model = ScriptedProvider([f'{{"value": {written_as}}}'])
    with pytest.raises(InvalidOutput):
        await Agent(model, output_type=int, max_corrections=0).run("Count.")
