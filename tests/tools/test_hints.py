import collections
import datetime as dt
import enum
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Final, Generic, Literal, NamedTuple, NewType, TypeVar
from uuid import UUID

import attrs
import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from msgspec import Meta
from typing_extensions import TypeAliasType, TypedDict

from covo_fsm import InvalidArguments, UsageError
from tests.tools.helpers import received, taking

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclass
class Point:
    """A place."""

    x: int
    tags: list[str] = field(default_factory=list)


@attrs.define
class Account:
    _owner: str
    since: dt.date | None = None


@attrs.define
class Untyped:
    size = attrs.field(type=int)


@dataclass
class Scaled:
    factor: InitVar[int]
    size: Final[int] = 1


class Movie(TypedDict):
    title: str
    colour: Colour


class Span(NamedTuple):
    start: int
    end: int = 0


class Row(msgspec.Struct):
    key: int


class User(pydantic.BaseModel):
    title: str = pydantic.Field(pattern=r"^\p{L}+$")
    friends: list["User"] = []


@dataclass
class Box(Generic[T]):
    item: T


@dataclass
class Crate(Box[list[T]]):
    label: T


@dataclass
class DateCrate(Crate[dt.date]):
    pass


class Page(TypedDict, Generic[T]):
    items: list[T]


class ColourPage(Page[Colour]):
    pass


@dataclass
class Tree:
    children: list["Tree"]


DAY, DATE = "2024-02-29", dt.date(2024, 2, 29)

# A hint, data that fits with the value it becomes, and data that does not fit.
CASES = [
    (str, "5", "5", True),
    (int, 5.0, 5, 5.5),
    (float, 5, 5.0, True),
    (bool, False, False, 0),
    (None, None, None, "None"),
    (bytes, "aGk=", b"hi", 1234),
    (Decimal, 0.1, Decimal("0.1"), "NaN"),
    (Path, "a/b", Path("a/b"), []),
    (os.PathLike[str], "a", Path("a"), None),
    (UUID, str(UUID(int=1)), UUID(int=1), "x"),
    (dt.date, DAY, DATE, "2023-02-29"),
    (dt.datetime, f"{DAY}T10:00:00", dt.datetime(2024, 2, 29, 10), DAY),
    (dt.time, "10:30:00", dt.time(10, 30), "25:00:00"),
    (dt.timedelta, "PT90S", dt.timedelta(seconds=90), "90 s"),
    (NewType("Id", int), 1, 1, "a"),
    (TypeAliasType("Days", list[dt.date]), [DAY], [DATE], [1]),
    (TypeVar("Number", bound=int), 1, 1, "a"),
    (Literal["a", "b"], "a", "a", "c"),
    (Literal[1, True], True, True, False),
    (Literal[Colour.RED], "red", Colour.RED, "blue"),
    (Colour, "blue", Colour.BLUE, "BLUE"),
    (Sequence[Colour], ["red"], [Colour.RED], "red"),
    (set[int], [1], {1}, [None]),
    (frozenset[str], ["a"], frozenset("a"), "a"),
    (tuple[int, str], [1, "a"], (1, "a"), [1]),
    (tuple[int, ...], [1, 2], (1, 2), [1, "a"]),
    (tuple[()], [], (), [1]),
    (Mapping[str, dt.date], {"a": DAY}, {"a": DATE}, {"a": 1}),
    (dict[int, str], {"-1": "a"}, {-1: "a"}, {"1\n": "a"}),
    (dict[Colour, int], {"red": 1}, {Colour.RED: 1}, {"green": 1}),
    (dict[Literal[1, "a"], int], {"1": 1}, {1: 1}, {"2": 1}),
    (int | str, "5", "5", None),
    (float | int, 2**53 + 1, 2**53 + 1, "a"),
    (dt.date | Colour | None, "red", Colour.RED, "green"),
    (Point | Account, {"owner": "a"}, Account("a"), {"x": 1, "owner": "a"}),
    (list[int] | list[Colour], ["red"], [Colour.RED], [1, "red"]),
    (Point, {"x": 1}, Point(1), {"x": 1, "y": 2}),
    (Account, {"owner": "a", "since": DAY}, Account("a", DATE), {"_owner": "a"}),
    (Untyped, {"size": 1}, Untyped(1), {"size": "a"}),
    (Scaled, {"factor": 2}, Scaled(2), {"factor": "a"}),
    (Movie, {"title": "a", "colour": "red"}, {"title": "a", "colour": Colour.RED}, {"title": "a"}),
    (Span, {"start": 1}, Span(1), {}),
    (Row, {"key": 1}, Row(1), {"key": None}),
    (User, {"title": "é", "friends": []}, User(title="é"), {"title": "1"}),
    (User, {"title": "a"}, User(title="a"), {"title": "a", "admin": True}),
    (Box[dt.date], {"item": DAY}, Box(DATE), {"item": 1}),
    (
        DateCrate,
        {"item": [DAY], "label": DAY},
        DateCrate([DATE], DATE),
        {"item": [1], "label": DAY},
    ),
    (ColourPage, {"items": ["red"]}, {"items": [Colour.RED]}, {"items": [1]}),
    (Tree, {"children": [{"children": []}]}, Tree([Tree([])]), {"children": [{}]}),
    (Annotated[int, Meta(ge=1)], 1, 1, 0),
    (Annotated[int, pydantic.Field(le=1)], 1, 1, 2),
    (Annotated[float, Meta(multiple_of=0.1)], 0.3, 0.3, 0.35),
    (Annotated[str, Meta(pattern=r"^[a$]+\$$")], "a$$", "a$$", "a$\n"),
    (Annotated[list[int] | None, Meta(max_length=1)], [1], [1], [1, 2]),
    (Annotated[dt.time, Meta(tz=True)], "10:00:00Z", dt.time(10, tzinfo=dt.UTC), "10:00:00"),
    (Annotated[dt.time, Meta(tz=False)], "10:00:00", dt.time(10), "10:00:00-01:00"),
]


@pytest.mark.parametrize(("hint", "data", "value", "wrong"), CASES, ids=lambda x: str(x)[:30])
def test_a_function_gets_values_of_its_hinted_types_and_no_others(hint, data, value, wrong):
    assert repr(received(hint, data)) == repr(value)
    with pytest.raises(InvalidArguments, match="for echo: x"):
        received(hint, wrong)


def test_a_class_is_shown_with_its_docstring_and_closed_to_other_keys():
    assert taking(Point).parameters["properties"]["x"] == {
        "type": "object",
        "description": "A place.",
        "properties": {
            "x": {"type": "integer"},
            "tags": {"type": "array", "items": {"type": "string"}},
        },
        "required": ["x"],
        "additionalProperties": False,
    }


def test_two_recursive_classes_of_one_name_stay_apart():
    other = pydantic.create_model("Tree", next=("Tree | None", None))
    first, second = received(tuple[Tree, other], [{"children": []}, {"next": {}}])
    assert (first, second) == (Tree([]), other(next=other()))


class Opaque:
    pass


@pytest.mark.parametrize(
    "hint",
    [
        *(Opaque, list[Opaque], Opaque | None, Box[Opaque], Callable[[], int], type[int]),
        *(complex, collections.deque[int], dict[Span, int], set[Point], set[list[int]], 5),
    ],
    ids=str,
)
def test_a_type_with_no_schema_names_the_tool_the_parameter_and_the_fix(hint):
    with pytest.raises(UsageError, match=r"'echo': no JSON Schema for parameter x: .*Tool\("):
        taking(hint)


@pytest.mark.parametrize(
    ("error", "text"), [(ValueError("too low"), "too low"), (KeyError("secret"), "not accepted")]
)
def test_a_class_that_refuses_a_value_makes_the_call_invalid(error, text):
    @dataclass
    class Picky:
        def __post_init__(self):
            raise error

    with pytest.raises(InvalidArguments, match=rf"x\[0\]: .*{text}$"):
        received(list[Picky], [{}])


class Kind(NamedTuple):
    """A hint, a strategy for data that fits it, and a test of what the function gets."""

    hint: Any
    data: Any
    holds: Any


def exactly(hint, data):
    return Kind(hint, data, lambda value: type(value) is hint)


def list_of(kind):
    data = st.lists(kind.data, max_size=2)
    return Kind(list[kind.hint], data, lambda v: type(v) is list and all(map(kind.holds, v)))


def dict_of(kind):
    data = st.dictionaries(st.sampled_from("ab"), kind.data)
    return Kind(
        dict[str, kind.hint], data, lambda v: type(v) is dict and all(map(kind.holds, v.values()))
    )


def box_of(kind):
    data = st.fixed_dictionaries({"item": kind.data})
    return Kind(Box[kind.hint], data, lambda v: type(v) is Box and kind.holds(v.item))


def either(a, b):
    return Kind(a.hint | b.hint, a.data | b.data, lambda value: a.holds(value) or b.holds(value))


LEAVES = [
    exactly(str, st.text(max_size=3)),
    exactly(int, st.integers()),
    exactly(float, st.floats(allow_nan=False, allow_infinity=False) | st.integers(0, 9)),
    exactly(bool, st.booleans()),
    exactly(type(None), st.none()),
    exactly(dt.date, st.dates().map(str)),
    exactly(Colour, st.sampled_from(["red", "blue"])),
    exactly(Point, st.fixed_dictionaries({"x": st.integers()})),
    exactly(Tree, st.just({"children": [{"children": []}]})),
]
KINDS = st.recursive(
    st.sampled_from(LEAVES),
    lambda kinds: st.one_of(
        kinds.map(list_of), kinds.map(dict_of), kinds.map(box_of), st.builds(either, kinds, kinds)
    ),
    max_leaves=5,
)
JSON = st.recursive(
    st.sampled_from([None, True, 1, 2.0, 2.5, "", "5", "2.5", "true", "red", DAY]),
    lambda items: (
        st.lists(items, max_size=2)
        | st.dictionaries(st.sampled_from(["x", "item", "children"]), items, max_size=2)
    ),
    max_leaves=4,
)


def only_requoted(before, after):
    if isinstance(before, dict):
        return all(only_requoted(item, after[key]) for key, item in before.items())
    if isinstance(before, list):
        return all(only_requoted(*pair) for pair in zip(before, after, strict=True))
    return before == after or str(before) == after or msgspec.json.decode(before) == after


@given(KINDS, st.data())
def test_what_the_schema_shows_is_what_is_enforced(kind, draws):
    echo = taking(kind.hint)
    shown = Draft202012Validator(
        echo.parameters, format_checker=Draft202012Validator.FORMAT_CHECKER
    )
    fitting, *others = [{"x": draws.draw(data)} for data in (kind.data, JSON, JSON, JSON)]
    assert shown.is_valid(fitting)
    for arguments in (fitting, *others):
        try:
            data, values = echo.parse(arguments)
        except InvalidArguments:
            assert not shown.is_valid(arguments)
        else:
            assert shown.is_valid(data) and kind.holds(values["x"])
            assert (
                data == arguments if shown.is_valid(arguments) else only_requoted(arguments, data)
            )
