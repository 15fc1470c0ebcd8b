from __future__ import annotations

import functools
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING, Annotated, NotRequired, Optional, TypedDict

import pytest

from covo_fsm import Agent, RunContext, ToolContext, UsageError, tool

if TYPE_CHECKING:
    from sqlite3 import Connection

GOOGLE = "Args:\n    city: Where to look.\n\n", "Returns:\n    A lot.\n\nNote:\n    It is slow."
NUMPY = "Parameters\n----------\ncity : str\n    Where to look.\n\n", "Notes\n-----\nIt is slow."
REST = ":param city: Where to look.\n:type city: str\n", ":returns: A lot.\n\n.. note:: It is slow."


@pytest.mark.parametrize(("params", "rest"), [GOOGLE, NUMPY, REST], ids=["Google", "NumPy", "reST"])
def test_a_docstring_describes_the_tool_and_its_parameters(params, rest):
    def find(city: str): ...

    find.__doc__ = f"Find it.\n\nSlowly.\n\n{params}{rest}"
    made = tool(find)
    assert made.description == f"Find it.\n\nSlowly.\n\n{rest}"
    assert made.parameters["properties"]["city"]["description"] == "Where to look."


def test_defaults_are_optional_and_shown_where_json_can():
    @tool
    def find(a: Annotated[int, "How many"] = 1, b: float = float("inf")): ...

    assert find.parameters["required"] == []
    assert find.parameters["properties"] == {
        "a": {"type": "integer", "description": "How many", "default": 1},
        "b": {"type": "number"},
    }


def plain(day: date | None, context: ToolContext):
    """Look."""
    return day, context.deps


async def optional(context: Optional[ToolContext[str]], day: Optional[date], /):  # noqa: UP045
    """Look."""
    return day, context.deps


def unimported(day: date | None, *, context: RunContext[Connection]):
    """Look."""
    return day, context.deps


def annotated(day: date | None, context: Annotated[ToolContext | None, "ours"] = None):
    """Look."""
    return day, context.deps


def wider(user: object, day: date | None, context: ToolContext, key: object):
    """Look."""
    return day, context.deps


def logged(func):
    @functools.wraps(func)
    def wrapper(*args, **kwargs):
        return func(*args, **kwargs)

    return wrapper


class Looker:
    """Look."""

    async def __call__(self, day: date | None, context: ToolContext):
        return day, context.deps

    def method(self, day: date | None, context: ToolContext):
        """Look."""
        return day, context.deps

    @classmethod
    def of_class(cls, day: date | None, context: ToolContext):
        """Look."""
        return day, context.deps

    decorated = tool(method)


FORMS = {
    "plain": plain,
    "Optional, positional only": optional,
    "deps for type checkers alone": unimported,
    "annotated context": annotated,
    "partial": functools.partial(wider, "ann", key="k"),
    "decorated": logged(plain),
    "async behind a sync decorator": logged(optional),
    "cached": functools.cache(plain),
    "callable object": Looker(),
    "method": Looker().method,
    "class method": Looker.of_class,
}


@pytest.mark.parametrize("form", [*FORMS, "@tool on a method"])
async def test_every_form_of_function_has_the_same_schema_and_gets_its_context(form):
    made = tool(FORMS[form]) if form in FORMS else Looker().decorated
    assert (made.description, made.parameters) == ("Look.", tool(plain).parameters)
    assert list(made.parameters["properties"]) == ["day"]
    value = await Agent(tools=[made]).invoke_tool(made.name, {"day": "2024-01-02"}, deps="db")
    assert value == (date(2024, 1, 2), "db")


def test_postponed_annotations_find_local_and_nested_classes():
    class Stop(TypedDict):
        name: str
        note: NotRequired[str]

    @dataclass
    class Trip:
        @dataclass
        class Leg:
            to: Stop

        legs: list[Leg]

    @tool
    def plan(trip: Trip): ...

    values = plan.parse({"trip": {"legs": [{"to": {"name": "Oslo"}}]}})[1]
    assert values == {"trip": Trip([Trip.Leg({"name": "Oslo"})])}


@dataclass
class Visit:
    day: date


def book(visit: Visit, day: date): ...


def test_a_callers_local_names_do_not_hide_those_of_the_functions_module():
    date = int  # noqa: F841
    values = tool(book).parse({"visit": {"day": "2024-01-02"}, "day": "2024-01-02"})[1]
    assert values["day"].year == values["visit"].day.year == 2024


def spread(*items: int): ...
def unknown(db: Connection): ...
def misspelt(day: functools.nothing): ...
def counting():
    yield 1


@pytest.mark.parametrize(
    ("func", "options", "message"),
    [
        (spread, {}, r"'spread': \*items.* has no schema"),
        (unknown, {}, "'unknown': the type of db: .*Connection"),
        (misspelt, {}, "'misspelt': the type of day: .*nothing"),
        (counting, {}, "counting is a generator"),
        ("name", {}, "made from a function"),
        (max, {}, "no signature"),
        (lambda: 1, {}, "give one with name="),
        (tool(plain, needs_approval=True), {"name": "other"}, "would lose its options"),
        (functools.partial(tool(plain), day=None), {}, "would lose its options"),
        (logged(tool(plain)), {}, "would lose its options"),
        (plain, {"description": 5}, "description is text"),
        (plain, {"need_approval": True}, "'plain': need_approval is no option"),
        (plain, {"enabled": "false"}, "enabled is a bool or a function"),
        (plain, {"needs_approval": None}, "needs_approval is a bool or a function"),
        (plain, {"idempotent": lambda context: False}, "idempotent is True or False"),
        (plain, {"timeout": "5"}, "seconds above 0"),
        (plain, {"timeout": 0}, "seconds above 0"),
        (plain, {"before": ["guard"]}, "before= and after= take a function"),
    ],
)
def test_a_tool_that_cannot_work_is_refused_with_the_cause(func, options, message):
    with pytest.raises(UsageError, match=message):
        tool(func, **options)


def test_a_method_must_be_taken_from_an_instance():
    with pytest.raises(UsageError, match="'method' is a method"):
        Agent(tools=[Looker.decorated])
