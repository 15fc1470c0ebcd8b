import socket
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import pytest

from covo_fsm import InvalidArguments, Tool, UsageError, tool
from covo_fsm.testing import call
from tests.support import outline, record
from tests.tools.helpers import calling, received, taking, told, written


@pytest.fixture
def ran():
    return []


@pytest.fixture
def save(ran):
    @tool
    def save(path: str, size: int = 0, force: bool = True, tags: list[str] | None = None):
        ran.append((size, force))

    return save


async def test_quoted_numbers_and_booleans_are_read(save, ran):
    await told(calling(call("save", path="7", size="5", force="false"), tools=[save]))
    assert repr(ran) == "[(5, False)]"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"path": "a", "size": 3.7}', "size: 3.7 is not of type 'integer'"),
        ('{"path": "a", "size": true}', "size: True is not of type 'integer'"),
        ('{"path": "a", "size": "3.7"}', "size: '3.7' is not of type 'integer'"),
        ('{"path": null}', "path: None is not of type 'string'"),
        ('{"path": "a", "tags": "abc"}', "tags: 'abc' is not of type 'array'"),
        ('{"path": "a", "tags": ["a", true]}', "tags[1]: True is not of type 'string'"),
        ('{"path": "a", "mode": 1}', "'mode' was unexpected"),
        ("{}", "'path' is a required property"),
        ("", "'path' is a required property"),
        ('{"path": "/data/pro', "JSON"),
        ('{"path": "a", "size": NaN}', "JSON"),
        ('["a"]', "object"),
        pytest.param('{"path":' + "[" * 100_000, "100 levels", id="deep"),
        pytest.param('{"path": ["' + "a" * 1_000_000 + '"]}', "not of type 'string'", id="long"),
        pytest.param('{"path": "a", "tags": [' + "[]," * 2000 + "[]]}", "tags[4]", id="many"),
    ],
)
async def test_invalid_arguments_never_run_and_the_model_is_told_why(save, ran, text, cause):
    agent = calling(written("save", text), tools=[save])
    events = record(agent)
    [result] = await told(agent)
    assert result.is_error and cause in result.text and len(result.text) < 2000
    assert not ran and "tool_skipped:invalid" in outline(events)


async def test_empty_text_is_the_arguments_of_a_tool_with_no_parameters():
    [result] = await told(calling(written("ping", ""), tools=[tool(lambda: "pong", name="ping")]))
    assert (result.text, result.is_error) == ("pong", False)


async def test_an_unknown_name_is_answered_with_the_enabled_ones(save):
    hidden = tool(lambda: 1, name="hidden", enabled=False)
    [result] = await told(calling(call("safe"), tools=[save, hidden]))
    assert result.text == "There is no tool named 'safe'. The tools are: save."


@dataclass
class Sum:
    of: "Sum | Product | int"
    op: Literal["+"]


@dataclass
class Product:
    of: "Sum | Product | int"
    op: Literal["*"]


def products(depth, core=1):
    return {"of": products(depth - 1, core), "op": "*"} if depth else core


def test_a_recursive_union_works_down_to_the_limit_on_depth():
    value = received(Sum | Product, products(99, "5"))
    for _ in range(99):
        assert type(value) is Product
        value = value.of
    assert value == 5


def test_an_error_in_a_union_is_that_of_the_nearest_member():
    with pytest.raises(InvalidArguments, match=r"x\.of\.of\.of: 1.5 is not of type"):
        received(Sum | Product, products(3, 1.5))
    with pytest.raises(InvalidArguments, match=r"echo: x\[1\]: 'a' is not of type 'integer'$"):
        received(list[int] | None, ["1", "a"])


def test_data_too_deep_for_python_is_invalid():
    data = []
    for _ in range(100_000):
        data = [data]
    with pytest.raises(InvalidArguments, match="nested too deeply"):
        received(Any, data)


def raw(schema, func=lambda **arguments: arguments):
    return Tool("raw", "", schema, func)


def steps(made, data):
    """How many functions are called to parse some data."""
    count = 0

    def counter(*_):
        nonlocal count
        count += 1

    sys.setprofile(counter)
    try:
        made.parse({"x": data})
    except InvalidArguments:
        pass
    finally:
        sys.setprofile(None)
    return count


@dataclass
class Picky:
    of: "Picky | Easy | int"
    op: str

    def __post_init__(self):
        raise ValueError("never")


@dataclass
class Easy:
    of: "Picky | Easy | int"
    op: str


def test_a_union_goes_on_to_the_next_member_when_a_class_refuses():
    assert received(Picky | Easy, products(2)) == Easy(Easy(1, "*"), "*")
    with pytest.raises(InvalidArguments, match=r"x\[0\]: never"):
        received(list[Picky | int], [products(1)])


EITHER = [{"properties": {"of": {"$ref": "#"}, "op": {"const": op}}} for op in "+*"]
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize(
    ("made", "data"),
    [
        (taking(Sum | Product), products),
        (taking(Sum | Product), lambda n: products(n, None)),
        (taking(Picky | Easy), products),
        (taking(list[int | None]), lambda n: ["1"] * n * 10),
        (
            raw(DRAFT_7 | {"properties": {"x": {"$ref": "#"}}, "oneOf": EITHER}),
            lambda n: products(n, {"op": "+"}),
        ),
        (
            raw({"properties": {"x": {"uniqueItems": True}}}),
            lambda n: [{"n": i} for i in range(n * 10)],
        ),
    ],
    ids=["recursive union", "invalid", "refusing class", "quoted", "oneOf", "uniqueItems"],
)
def test_twice_the_data_is_about_twice_the_work(made, data):
    steps(made, data(1))  # imports and caches
    assert steps(made, data(12)) < 2.5 * steps(made, data(6))


@pytest.mark.parametrize(
    ("rule", "good", "bad"),
    [
        ({"type": "integer", "maximum": 3}, 3, "4"),
        ({"type": "string", "format": "date"}, "2024-01-02", "today"),
        ({"$ref": "#/$defs/small"}, 1, 2),
        ({"anyOf": [False, {"const": 1}]}, 1, True),
        ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, 1, 2),
        ({"uniqueItems": True}, [1, True, "1", [1], {"a": 1}], [{"a": 1}, {"a": 1.0}]),
    ],
)
def test_a_raw_schema_is_shown_as_given_and_enforced(rule, good, bad):
    schema = {"type": "object", "properties": {"x": rule}, "$defs": {"small": {"maximum": 1}}}
    made = raw(schema)
    assert made.parameters == schema and made.parse({"x": good})[1] == {"x": good}
    with pytest.raises(InvalidArguments, match="raw: x: "):
        made.parse({"x": bad})


@pytest.mark.parametrize(
    "func", [lambda query: query, partial(lambda query, **more: query, user="ann")]
)
def test_an_open_schema_passes_no_key_that_the_function_lacks_or_has_bound(func):
    made = raw({"properties": {"query": {"type": "string"}}}, func)
    assert made.parse({"query": "a"})[1] == {"query": "a"}
    with pytest.raises(InvalidArguments, match="user: there is no such parameter"):
        made.parse({"query": "a", "user": "root"})


@pytest.mark.parametrize(
    "schema",
    [
        lambda url: {"properties": {"x": {"$ref": url}}},
        lambda url: {"properties": {"x": {"$dynamicRef": url}}},
        lambda url: {"dependentSchemas": {"default": {"$ref": url}}},
        lambda url: {"$id": url, "properties": {"x": {"$ref": "other.json"}}},
    ],
)
def test_a_remote_ref_is_refused_and_never_fetched(schema):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with pytest.raises(UsageError, match="never fetched"):
            raw(schema(f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("{}", '"type": "object"'),
        ({"type": "array"}, '"type": "object"'),
        ({"properties": {"x": {"type": "text"}}}, r"\$.properties.x.type"),
        ({"properties": {"x": {"pattern": "("}}}, "regex"),
        ({"properties": {"x": {"$ref": "#/$defs/gone"}}}, "not in the schema"),
        ({"properties": {"x": {"$ref": "#/required"}}, "required": []}, "not point to a schema"),
        ({"$schema": 5}, "must be text"),
    ],
)
def test_a_broken_raw_schema_is_refused_at_once(schema, message):
    with pytest.raises(UsageError, match=f"tool 'raw': .*{message}"):
        raw(schema)


def referring_to(ref):
    pair = {"type": "array", "items": [{"type": "integer"}, {"type": "string"}]}
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object"}
    return Tool("t", "", schema | {"properties": {"a": pair, "b": {"$ref": ref}}}, lambda **_: 0)


def test_a_reference_into_a_tuple_of_draft_7_is_followed():
    made = referring_to("#/properties/a/items/0")
    assert made.parse({"b": 1})[0] == {"b": 1}
    with pytest.raises(InvalidArguments, match="integer"):
        made.parse({"b": "one"})


@pytest.mark.parametrize("end", ["items", "items/2", "items/x", "type/0", "type/x", "items/0/type"])
def test_a_reference_that_misses_a_schema_is_refused(end):
    with pytest.raises(UsageError, match=r"\$ref"):
        referring_to(f"#/properties/a/{end}")
