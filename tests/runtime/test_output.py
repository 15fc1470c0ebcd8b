"""Typed output: the types, how each provider is asked, and the corrections."""

import json
import subprocess
import sys
from dataclasses import dataclass
from datetime import date
from enum import Enum
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import attrs
import jsonschema
import msgspec
import pydantic
import pytest

from covo_fsm import Agent, Approve, Deny, InvalidOutput, RunPaused, UsageError, tool
from covo_fsm.stores import SQLiteStore
from covo_fsm.testing.scripted import call
from covo_fsm.tools.validation import subschemas
from tests.providers.dialects import DIALECTS, TWO_CALLS
from tests.runtime.support import Boom, of_type, raising, scripted, texts
from tests.support import ROOT, add


@dataclass
class City:
    name: str
    population: Annotated[int, msgspec.Meta(gt=0)] = 7


@attrs.frozen
class Lake:
    depth: float


class Place(TypedDict):
    where: City
    note: NotRequired[str]


class Colour(Enum):
    RED = "red"


class Flag(pydantic.BaseModel):
    colour: Colour = pydantic.Field(description="The main one")
    since: date
    code: str = pydantic.Field("NO", pattern="^[A-Z]+$", max_length=2)


class Tree(pydantic.BaseModel):
    first: "Tree | None" = None
    colour: Colour = pydantic.Field(description="Of its leaves")


@dataclass
class Box:
    value: int


OSLO, GOOD = {"name": "Oslo", "population": 5}, '{"name": "Oslo", "population": 5}'
# A type, an answer that fits every provider's schema for it, and its value.
KINDS = {
    "dataclass": (City, OSLO, City("Oslo", 5)),
    "attrs": (Lake, {"depth": 2.5}, Lake(2.5)),
    "TypedDict": (Place, {"where": OSLO, "note": ""}, {"where": City("Oslo", 5), "note": ""}),
    "Pydantic": (
        Flag,
        {"colour": "red", "since": "1821-07-13", "code": "NO"},
        Flag(colour=Colour.RED, since=date(1821, 7, 13)),
    ),
    "list": (list[City], {"value": [OSLO]}, [City("Oslo", 5)]),
    "empty list": (list[City], {"value": []}, []),
    "union": (City | Lake, {"value": {"depth": 1}}, Lake(1)),
    "list of union": (list[Lake | City], {"value": [OSLO]}, [City("Oslo", 5)]),
    "optional": (City | None, {"value": None}, None),
    "bool": (bool, {"value": False}, False),
    "Literal": (Literal["a", "b"], {"value": "b"}, "b"),
    "field named value": (Box, {"value": 1}, Box(1)),
    "tuple": (tuple[int, str], {"value": [1, "a"]}, (1, "a")),
    "dict": (dict[str, int], {"value": {"value": 1}}, {"value": 1}),
    "Any": (Any, {"value": [1]}, [1]),
    "recursive": (Tree, {"value": {"first": None, "colour": "red"}}, Tree(colour=Colour.RED)),
}
OPEN = {"tuple", "dict", "Any"}
IN_WORDS = {"openai-responses": OPEN, "anthropic": OPEN | {"recursive"}}
REFUSED = {
    "openai-chat": {"maxLength", "prefixItems"},
    "openai-responses": {"maxLength", "prefixItems"},
    "anthropic": {"maxLength", "prefixItems", "pattern", "exclusiveMinimum", "minimum"},
    "gemini": {"maxLength", "pattern", "exclusiveMinimum"},
}


def schema_in(body):
    """The schema that a request has the provider enforce, if any."""
    mode = (
        body.get("response_format", {}).get("json_schema")
        or (body.get("text") or body.get("output_config") or {}).get("format")
        or {"schema": body.get("generationConfig", {}).get("responseJsonSchema")}
    )
    return mode["schema"], mode.get("strict")


def serving(protocol, *answers, **options):
    options = {"vendor": "openai"} | options if protocol == "openai-chat" else options
    return DIALECTS[protocol].serving(*answers, **options)


@pytest.mark.parametrize("protocol", DIALECTS)
@pytest.mark.parametrize("kind", KINDS)
async def test_each_type_is_asked_for_within_the_providers_subset_and_built(kind, protocol):
    output_type, answer, value = KINDS[kind]
    mock, model = serving(protocol, TWO_CALLS, json.dumps(answer))
    result = await Agent(model, tools=[add], output_type=output_type).run("hi")
    assert result.output == value and type(result.output) is type(value)
    schema, strict = schema_in(mock.bodies[0])
    in_words = kind in IN_WORDS.get(protocol, ())
    assert (schema is None, b"JSON Schema" in mock.requests[0].content) == (in_words, in_words)
    assert "tools" in mock.bodies[0]
    if in_words:
        return
    assert schema["type"] == "object"
    jsonschema.validate(answer, schema)
    if protocol == "openai-chat" and kind in OPEN:
        assert strict is False
        return
    for part in subschemas(schema):
        assert not part.keys() & (REFUSED[protocol] | {"const", "oneOf", "allOf", "default"})
        assert "$ref" not in part or len(part) == 1
        if "properties" in part:
            assert part["additionalProperties"] is False
            assert not strict or part["required"] == list(part["properties"])


@pytest.mark.parametrize(
    ("protocol", "output_type", "words"),
    [
        ("anthropic", City, '{"exclusiveMinimum":0}'),
        ("openai-chat", City, '{"default":7}'),  # it has to be written out
        ("openai-responses", Tree, "Of its leaves"),  # it stood beside a $ref
        ("gemini", Flag, '"maxLength":2'),
    ],
)
async def test_what_a_subset_leaves_out_is_told_in_a_description(protocol, output_type, words):
    [answer] = [answer for kind, answer, _ in KINDS.values() if kind is output_type]
    mock, model = serving(protocol, json.dumps(answer))
    await Agent(model, output_type=output_type).run("hi")
    schema, _ = schema_in(mock.bodies[0])
    assert any(words in part.get("description", "") for part in subschemas(schema))


@pytest.mark.parametrize(
    ("protocol", "options"),
    [
        ("openai-chat", {"vendor": None}),
        ("openai-chat", {"vendor": "groq"}),
        ("gemini", {"name": "gemini-2.5-flash"}),
    ],
)
async def test_where_a_schema_shuts_out_tools_only_the_correction_has_it(protocol, options):
    mock, model = serving(protocol, TWO_CALLS, "It is Oslo.", GOOD, **options)
    assert (await Agent(model, tools=[add], output_type=City).run("hi")).output == City("Oslo", 5)
    asked = [("tools" in body, bool(schema_in(body)[0])) for body in mock.bodies]
    assert asked == [(True, False), (True, False), (False, True)]


@pytest.mark.parametrize("protocol", DIALECTS)
async def test_a_server_that_ignored_the_schema_is_also_told_it_in_words(protocol):
    mock, model = serving(protocol, "It is Oslo.", GOOD)
    await Agent(model, output_type=City).run("hi")
    assert [b"JSON Schema" in request.content for request in mock.requests] == [False, True]
    assert schema_in(mock.bodies[1])[0]


async def test_a_local_server_gets_the_schema_to_enforce_and_the_model_gets_it_to_read():
    mock, model = serving("openai-chat", GOOD, vendor="llama.cpp")
    await Agent(model, output_type=City).run("hi")
    [body] = mock.bodies
    assert schema_in(body)[0] and "population" in body["messages"][0]["content"]


@pytest.mark.parametrize("vendor", ["deepseek", "qwen"])
async def test_a_vendor_with_no_schema_mode_is_asked_in_words_for_json(vendor):
    mock, model = serving("openai-chat", GOOD, vendor=vendor)
    await Agent(model, output_type=City).run("hi")
    [body] = mock.bodies
    assert body["response_format"] == {"type": "json_object"}
    assert "population" in body["messages"][0]["content"]


@pytest.mark.parametrize(
    ("output_type", "text", "value"),
    [
        (City, f"```json\n{GOOD}\n```", City("Oslo", 5)),
        (list[int], "[1, 2]", [1, 2]),
        (City | Lake, GOOD, City("Oslo", 5)),
        (Box | Lake, '{"value": 1}', Box(1)),
        (dict[str, int], '{"value": 1}', {"value": 1}),
    ],
)
async def test_an_answer_may_have_a_fence_or_lack_the_wrapper(output_type, text, value):
    agent, _ = scripted([text], output_type=output_type)
    assert (await agent.run("hi")).output == value


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("It is Oslo.", "not valid JSON"),
        ('{"name": "Os', "not valid JSON"),
        (f'The form is ```{{"name": "x", "population": 1}}```, so: {GOOD}', "outside it"),
        (f'{GOOD} It has the form ```{{"name": "x", "population": 1}}```', "outside it"),
        ("[" * 5000, "JSON"),
        ('{"population": 5}', "name"),
        ('{"name": null}', "name"),
        ('{"name": "Oslo", "population": 0}', "population"),
        ('{"name": "Oslo", "population": 3.7}', "population"),
        ('{"name": "Oslo", "mayor": "x"}', "mayor"),
    ],
    ids=lambda value: value[:30],
)
async def test_an_answer_that_does_not_fit_goes_back_with_the_cause_and_is_not_stored(text, says):
    agent, events = scripted([text, GOOD], output_type=City)
    result = await agent.run("hi")
    assert (result.output, texts(result.messages)) == (City("Oslo", 5), ["hi", GOOD])
    _, own, reason = texts(agent.model.requests[1].messages)
    assert own == text and says in reason
    assert [end.status for end in of_type(events, "message_end")] == ["rejected", "completed"]


@pytest.mark.parametrize("limit", [0, 2])
async def test_corrections_are_bounded(limit):
    agent, _ = scripted(lambda _: "no", output_type=City, max_corrections=limit)
    with pytest.raises(InvalidOutput, match="not valid JSON") as raised:
        await agent.run("hi")
    assert (len(agent.model.requests), texts(raised.value.result.messages)) == (limit + 1, ["hi"])


def refuse_oslo(city):
    if city.name == "Oslo":
        raise Deny("Not Oslo.")


async def refuse_oslo_later(city):
    refuse_oslo(city)


@pytest.mark.parametrize("validator", [refuse_oslo, refuse_oslo_later, lambda c: c.name != "Oslo"])
async def test_a_validator_gets_the_value_and_may_refuse_it(validator):
    script = [GOOD, '{"name": "Bergen"}', GOOD, GOOD, GOOD]
    agent, _ = scripted(script, output_type=City, validate_output=validator)
    assert (await agent.run("hi")).output == City("Bergen")
    with pytest.raises(InvalidOutput, match=r"Not Oslo|refused"):
        await agent.run("hi")


async def test_a_validator_that_breaks_fails_the_run_and_the_model_is_not_told():
    agent, _ = scripted([GOOD], output_type=City, validate_output=raising(Boom()))
    with pytest.raises(Boom):
        await agent.run("hi", session_id="s")
    assert (len(agent.model.requests), texts(await agent.history("s"))) == (1, ["hi"])


async def test_a_run_resumed_by_another_agent_has_typed_output(tmp_path):
    def agent_with(script):
        store, tools = SQLiteStore(tmp_path / "db"), [tool(needs_approval=True)(add)]
        return scripted(script, output_type=City, tools=tools, store=store)[0]

    async with agent_with([call("add", a=1, b=2)]) as agent:
        paused = await agent.run("hi", session_id="s")
    with pytest.raises(RunPaused):
        _ = paused.output
    async with agent_with(["no", GOOD]) as agent:
        decisions = dict.fromkeys([paused.messages[1].tool_calls[0].id], Approve())
        assert (await agent.resume("s", decisions=decisions)).output == City("Oslo", 5)


@pytest.mark.parametrize("output_type", [Boom, 5, "City", [City, Lake], City("Oslo")], ids=repr)
def test_an_output_type_with_no_schema_is_refused_at_once(output_type):
    with pytest.raises(UsageError, match="output_type"):
        Agent(output_type=output_type)


# Under --strict, an ignore that silences nothing is an error.
USER_CODE = """
from dataclasses import dataclass
from typing import TypedDict, assert_type

from covo_fsm import Agent

@dataclass
class City:
    name: str

class Lake(TypedDict):
    depth: float

def check(city: City) -> None: ...

async def main() -> None:
    assert_type((await Agent("a:b").run("")).output, str)
    assert_type((await Agent("a:b", output_type=City).run("")).output, City)
    assert_type(Agent("a:b", output_type=Lake).run_sync("").output, Lake)
    assert_type((await Agent("a:b", output_type=list[City]).run("")).output, list[City])
    async with Agent("a:b", output_type=City, validate_output=check).stream("") as run:
        assert_type((await run.result()).output, City)
    Agent("a:b", output_type=City).run_sync("").output.depth  # type: ignore[attr-defined]
"""


UNIONS = """
    assert_type((await Agent("a:b", output_type=City | Lake).resume("s")).output, City | Lake)
    assert_type(Agent("a:b", output_type=City | None).run_sync("").output, City | None)
"""


def test_a_type_checker_knows_the_type_of_the_output():
    options = ["--strict", "--config-file=", "--follow-imports=silent"]
    command = [sys.executable, "-m", "mypy", *options, "-c", USER_CODE + UNIONS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
