"""A schema is fitted to each provider, and the original is what is enforced."""

import json
from dataclasses import field, make_dataclass
from typing import Annotated

import pytest
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from pydantic import Field, create_model

from covo_fsm import Agent, Tool
from covo_fsm.providers import OutputSpec, schemas
from covo_fsm.providers.schema_drafts import current
from tests.providers.dialects import Say

MODELS = [
    "openai:gpt-6-luna",
    "openai-chat:gpt-4.1",
    "anthropic:claude-opus-5-6",
    "gemini:gemini-4-neon",
]
each_model = pytest.mark.parametrize("model", MODELS)
TEXT, NUMBER = {"type": "string"}, {"type": "number"}
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 7))


def having(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required or properties)}


# A schema, arguments that fit it, and arguments that do not.
SCHEMAS = {
    "a root anyOf": (
        {"type": "object", "anyOf": [having(id=NUMBER), having(name=TEXT)]},
        {"name": "a"},
        {},
    ),
    "a root oneOf of references": (
        {
            "oneOf": [{"$ref": "#/definitions/A"}, {"$ref": "#/definitions/B"}],
            "definitions": {
                "A": having(kind={"const": "a"}, size=NUMBER),
                "B": having(kind={"const": "b"}, inner={"$ref": "#/definitions/A"}),
            },
        },
        {"kind": "b", "inner": {"kind": "a", "size": 1}},
        {"kind": "b", "size": 1},
    ),
    "a root allOf, with a reference into it": (
        {"allOf": [having(a=NUMBER), having(b={"$ref": "#/allOf/0/properties/a"})]},
        {"a": 1, "b": 2},
        {"a": 1, "b": []},
    ),
    "a root reference": (
        {"$ref": "#/$defs/Node", "$defs": {"Node": having("a", a=NUMBER, b={"$ref": "#"})}},
        {"a": 1, "b": {"a": 2}},
        {"a": 1, "b": {}},
    ),
    "a root not": (having(a=NUMBER) | {"not": {"required": ["b"]}}, {"a": 1}, {"a": 1, "b": 1}),
    "no properties": ({"type": "object", "maxProperties": 0}, {}, {"a": 1}),
    "no items": (having(a={"type": ["array", "null"]}), {"a": [1, "b"]}, {"a": {}}),
    "a tuple": (
        having(a={"type": "array", "prefixItems": [NUMBER, TEXT], "items": False}),
        {"a": [1, "b"]},
        {"a": [1, "b", 2]},
    ),
    "an older tuple": (
        having(
            a={"type": "array", "items": [NUMBER, TEXT], "$id": "#a"},
            b={"$ref": "#/properties/c"},
            c=NUMBER,
        )
        | {"$schema": DRAFT_7},
        {"a": [1, "b", None], "b": 1, "c": 1},
        {"a": [[], "b"], "b": 1, "c": 1},
    ),
    "an older bound": (
        having(a=NUMBER | {"minimum": 0, "exclusiveMinimum": True}) | {"$schema": DRAFT_4},
        {"a": 1},
        {"a": 0},
    ),
    "odd names": (having(**{"$filter": TEXT, "città": TEXT}), {"$filter": "", "città": ""}, {}),
    "a lookahead": (having(a=TEXT | {"pattern": "^(?!x)"}), {"a": "y"}, {"a": "x"}),
}


def schema_in(body):
    [tool] = body["tools"]
    tool = tool.get("function") or tool.get("functionDeclarations", [tool])[0]
    return tool.get("parameters") or tool.get("input_schema") or tool["parametersJsonSchema"]


@each_model
@pytest.mark.parametrize("name", SCHEMAS)
async def test_a_tools_schema_is_taken_and_the_original_is_enforced(model, name, hosted):
    schema, right, wrong = SCHEMAS[name]
    ran = []
    tool = Tool("f", "F", schema, lambda **given: ran.append(given))
    hosted.script = [Say("", (("a", "f", wrong), ("b", "f", right)))]
    await Agent(model, tools=[tool]).run("hi")
    sent = schema_in(hosted.last)
    assert ran == [right] and Draft202012Validator(sent).is_valid(right)
    assert all(key in sent["properties"] or key in sent["description"] for key in right)


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_current_form_of_a_schema_means_the_same(name):
    schema, *samples = SCHEMAS[name]
    validators = validator_for(schema)(schema), Draft202012Validator(current(schema))
    assert [[each.is_valid(sample) for sample in samples] for each in validators] == [
        [True, False]
    ] * 2


async def test_a_choice_at_the_root_needs_what_all_its_forms_need_and_is_told_in_words(hosted):
    schema, *_ = SCHEMAS["a root oneOf of references"]
    tool = Tool("f", "F", schema, lambda **_: "")
    await Agent(MODELS[2], tools=[tool]).run("hi")
    sent = schema_in(hosted.last)
    assert sent["properties"]["kind"] == {"anyOf": [{"const": "a"}, {"const": "b"}]}
    assert sent["required"] == ["kind"] and "oneOf" in sent["description"]


@each_model
async def test_our_own_tuples_are_taken(model, hosted):
    def locate(at: tuple[float, float], nothing: tuple[()]) -> str:
        """Locate"""

    await Agent(model, tools=[locate]).run("hi")
    assert schema_in(hosted.last)["properties"]["at"]["items"] == NUMBER


def fields(count, kind, **default):
    return make_dataclass("Answer", [(f"f{n}", kind, field(**default)) for n in range(count)])


def nulls(count):
    return {f"f{n}": None for n in range(count)}


@pytest.mark.parametrize(
    ("output_type", "answer", "is_enforced"),
    [
        (fields(16, int | None), nulls(16), True),
        (fields(17, int | None), nulls(17), False),
        (fields(24, int, default=0), {}, True),
        (fields(25, int, default=0), {}, False),
    ],
)
async def test_an_output_past_anthropics_limits_is_asked_for_in_words(
    output_type, answer, is_enforced, hosted
):
    hosted.script = [json.dumps(answer)]
    result = await Agent(MODELS[2], output_type=output_type).run("hi")
    assert isinstance(result.output, output_type)
    assert ("output_config" in hosted.last, "system" in hosted.last) == (
        is_enforced,
        not is_enforced,
    )


@each_model
async def test_a_lookaround_in_an_output_is_told_in_words_and_enforced_here(model, hosted):
    name = Annotated[str, Field(pattern="^(?!admin)")]
    user = create_model("User", __config__={"regex_engine": "python-re"}, name=name)
    hosted.script = ['{"name": "admin"}', '{"name": "ada"}']
    assert (await Agent(model, output_type=user).run("hi")).output.name == "ada"
    assert b"(?!admin)" in hosted.requests[0].content


@pytest.mark.parametrize(("depth", "is_strict"), [(10, True), (11, False)])
def test_an_output_nested_past_openais_limit_is_not_strict(depth, is_strict):
    schema = NUMBER
    for _ in range(depth):
        schema = having(inner=schema)
    assert bool(schemas.fitted(OutputSpec("deep", schema), schemas.OPENAI)) is is_strict
