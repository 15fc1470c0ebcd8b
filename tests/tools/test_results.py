"""The model gets what the tool returned, or is told what is missing."""

import asyncio
import collections
import dataclasses
import datetime as dt
import itertools
import json
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from decimal import Decimal
from typing import Any

import attrs
import msgspec
import numpy as np
import pandas as pd
import pydantic
import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from covo_fsm import Agent, Image, ToolError, ToolTimeout, tool
from covo_fsm.testing import call
from covo_fsm.tools import results
from covo_fsm.tools.result_forms import WITHHELD
from covo_fsm.tools.results import CUT, UnfaithfulResult, render
from tests.tools.helpers import calling, received, told


async def result_of(func, **options):
    [result] = await told(calling(call("f"), tools=[tool(func, name="f")], **options))
    return result


async def seen(func):
    result = await result_of(func)
    assert not result.is_error
    return json.loads(result.text)


@dataclasses.dataclass
class Report:
    rows: Any


@attrs.define
class Connection:
    host: str
    _password: str


class Tagged(msgspec.Struct, tag="cat", rename="camel"):
    first_name: str
    age: int | msgspec.UnsetType = msgspec.UNSET


Span = collections.namedtuple("Span", "start end")
PAIRS = pd.MultiIndex.from_tuples([("a", 1), ("a", 2)], names=["shop", None])
VALUES = {
    "frame": (pd.DataFrame({"a": [1], "b": [0.5]}), [{"a": 1, "b": 0.5}]),
    "filtered": (pd.DataFrame({"a": [1, 2]})[1:], [{"index": 1, "a": 2}]),
    "no rows": (pd.DataFrame(columns=["a"]), {"columns": ["a"], "rows": []}),
    "same names": (pd.DataFrame([[1, 2]], columns=["a", "a"]), [{"a": 1, "a (2)": 2}]),
    "levels": (
        pd.DataFrame({"n": [5, 6]}, PAIRS),
        [{"shop": "a", "index": 1, "n": 5}, {"shop": "a", "index": 2, "n": 6}],
    ),
    "column levels": (pd.DataFrame([[5, 6]], columns=PAIRS), [{'("a", 1)': 5, '("a", 2)': 6}]),
    "missing": (
        pd.DataFrame({"f": [np.nan], "t": [pd.NaT], "i": pd.array([None], "Int64"), "x": [np.inf]}),
        [{"f": None, "t": None, "i": None, "x": "Infinity"}],
    ),
    "series": (pd.Series({"oslo": 3}), [{"index": "oslo", "value": 3}]),
    "times": (
        pd.Series([pd.Timedelta(days=1)], pd.to_datetime(["2024-01-02"]), name="n"),
        [{"index": "2024-01-02 00:00:00", "n": "1 days 00:00:00"}],
    ),
    "column types": (pd.DataFrame({"a": [0.5]}).dtypes, [{"index": "a", "value": "float64"}]),
    "index": (pd.RangeIndex(500), list(range(500))),
    "categories": (pd.Categorical(["a"] * 50), ["a"] * 50),
    "numbers": ([np.int64(3), np.float64(0.5), np.bool_(True), np.str_("a")], [3, 0.5, True, "a"]),
    "long array": (np.arange(5000), list(range(5000))),
    "grid": (np.eye(2), [[1, 0], [0, 1]]),
    "masked": (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
    "structured": (np.array([(1, 2.5)], "i4,f8"), [{"f0": 1, "f1": 2.5}]),
    "fine times": (np.array([1], "M8[ns]"), ["1970-01-01T00:00:00.000000001"]),
    "long double": (np.array([1.5], np.longdouble), ["1.5"]),
    "not finite": ([float("nan"), -float("inf")], ["NaN", "-Infinity"]),
    "keys": (
        {1: 0, "1": 1, None: 2, False: 3, dt.date(2024, 1, 2): 4, np.int64(7): 5},
        {"1": 0, "1 (2)": 1, "null": 2, "false": 3, "2024-01-02": 4, "7": 5},
    ),
    "leaves": ([Decimal("1.10"), b"hi", 1j, frozenset([1])], ["1.10", "aGk=", "1j", [1]]),
    "views": ([range(2), {"a": 1}.items(), collections.deque([1])], [[0, 1], [["a", 1]], [1]]),
    "named tuple": (Span(1, 2), {"start": 1, "end": 2}),
    "private": (Connection("db", "hunter2"), {"host": "db"}),
    "struct": (Tagged("Tom"), {"type": "cat", "first_name": "Tom"}),
    "nested": ({"r": [Report(pd.DataFrame({"a": [1]}))]}, {"r": [{"rows": [{"a": 1}]}]}),
}


@pytest.mark.parametrize("name", VALUES)
async def test_a_value_arrives_whole(name):
    value, data = VALUES[name]
    assert await seen(lambda: value) == data


class Guest(pydantic.BaseModel):
    first_name: str = pydantic.Field(alias="firstName")
    room: int = pydantic.Field(validation_alias="roomIn", serialization_alias="roomOut")
    friends: dict[str, list["Guest"]] = {}


async def test_a_pydantic_result_is_taken_by_the_next_tool():
    guest = Guest(firstName="A", roomIn=1, friends={"x": [Guest(firstName="B", roomIn=2)]})
    assert received(Guest, await seen(lambda: guest)) == guest


async def counting(n):
    for number in range(n):
        yield number


class Feed(pydantic.BaseModel):
    rows: collections.abc.Iterable[int]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("wrap", [Report, lambda rows: {"rows": rows}])
@pytest.mark.parametrize(
    "lazy", [lambda: (n for n in range(2)), lambda: map(int, "01"), lambda: counting(2)]
)
async def test_a_lazy_value_gives_its_items(lazy, wrap, is_async):
    async def later():
        return wrap(lazy())

    assert await seen(later if is_async else lambda: wrap(lazy())) == {"rows": [0, 1]}


async def test_a_lazy_field_of_a_pydantic_model_is_read_once():
    assert await seen(lambda: [Feed(rows=iter([1, 2]))]) == [{"rows": [1, 2]}]


async def test_items_are_read_on_the_tools_thread_and_middleware_gets_them_as_they_are():
    frame, threads = pd.DataFrame({"a": [1]}), set()

    def rows():
        threads.add(threading.current_thread())
        yield Report(1)

    def source():
        threads.add(threading.current_thread())
        return {"rows": rows(), 5: frame}

    async def check(context, call_next):
        value = await call_next(context)
        return value["rows"] == [Report(1)] and value[5] is frame

    assert (await result_of(source, middleware=[check])).text == "true" and len(threads) == 1


@pytest.mark.parametrize("is_async", [False, True])
async def test_an_endless_generator_is_cut_and_closed(monkeypatch, is_async):
    monkeypatch.setattr(results, "MAX_VALUES", 100)
    closed = []

    def endless():
        try:
            yield from itertools.count()
        finally:
            closed.append(True)

    async def streaming():
        for number in endless():
            yield number

    *items, note = await seen(lambda: streaming() if is_async else endless())
    assert (items, note, closed) == (list(range(99)), CUT, [True])


@pytest.mark.parametrize(
    "make", [lambda: "ab" * 100, lambda: itertools.repeat(Report("ab" * 9)), lambda: ["ab" * 100]]
)
async def test_a_result_over_the_limit_keeps_its_beginning(monkeypatch, make):
    monkeypatch.setattr(results, "MAX_RESULT_CHARACTERS", 50)
    result = await result_of(make)
    assert "abab" in result.text[:20] and result.text[50:] == f"\n{CUT}" and not result.is_error


def test_a_value_that_is_too_deep_or_too_branched_says_so(monkeypatch):
    monkeypatch.setattr(results, "MAX_VALUES", 1000)
    value = []
    for _ in range(5000):
        value = [value, value]
    assert "levels deep" in render(value)[0] and CUT in render(value)[0]


async def test_a_generator_that_raises_midway_fails_its_call():
    def rows():
        yield 1
        raise ToolError("The second page is gone.")

    result = await result_of(lambda: rows())
    assert (result.text, result.is_error) == ("The second page is gone.", True)


async def test_an_image_is_attached_from_any_depth():
    image = Image(b"x", "image/png")
    result = await result_of(lambda: {"chart": [image]})
    assert (result.text, result.attachments) == ('{"chart":["[attachment 1: image]"]}', (image,))


class Client:
    def __repr__(self):
        return "Client(password='hunter2')"


class Sparse:
    shape = (9, 9)

    def __str__(self):
        return "[1, ..., 9]"


@pytest.mark.parametrize(
    ("value", "says"),
    [
        (Client(), "result: Client has no faithful form"),
        ({"a": [1, Report(Client())]}, r"result\['a'\]\[1\]\['rows'\]: Client .* Return text"),
        ({("a", Client()): 1}, "Client has no"),
        (Sparse(), "Sparse has no"),
        (Report, "type has no"),
        (10**5000, "cannot be written"),
    ],
    ids=range(6),
)
async def test_a_value_with_no_faithful_form_is_an_error_that_shows_no_repr(value, says):
    with pytest.raises(UnfaithfulResult, match=says) as caught:
        render(value)
    assert "hunter2" not in str(caught.value)
    assert await Agent(tools=[tool(lambda: value, name="f")]).invoke_tool("f") is value


@pytest.mark.parametrize("factory", [None, sqlite3.Row])
@pytest.mark.parametrize(
    ("sql", "data"),
    [("select 1 a, 2 a", [{"a": 1, "a (2)": 2}]), ("insert into t values (1)", {"rowcount": 1})],
)
async def test_a_cursor_gives_rows_with_their_columns(factory, sql, data):
    def query():
        database = sqlite3.connect(":memory:")  # usable on this thread alone
        database.row_factory = factory
        database.execute("create table t (n)")
        return {"rows": database.execute(sql), "end": closed(database)}

    def closed(database):
        with closing(database):
            yield from ()

    assert (await seen(query))["rows"] == data


class Base(orm.DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    password_hash: orm.Mapped[str]


ANN = {"id": 1, "password_hash": "[left out: it may be a secret]"}
TWICE = sa.text("select 1 a, 2 a")


@pytest.fixture
def session():
    arguments = {"check_same_thread": False}
    engine = sa.create_engine("sqlite://", poolclass=sa.StaticPool, connect_args=arguments)
    Base.metadata.create_all(engine)
    with orm.Session(engine) as session:
        session.add(user := User(id=1, password_hash="hunter2"))
        session.commit()
        session.info["expired"] = user
        yield session
    engine.dispose()


@pytest.mark.parametrize(
    ("query", "data"),
    [
        (lambda s: s.execute(TWICE), [{"a": 1, "a (2)": 2}]),
        (lambda s: s.execute(TWICE).one(), {"a": 1, "a (2)": 2}),
        (lambda s: s.execute(TWICE).mappings(), [{"a": 1, "a (2)": 2}]),
        (lambda s: s.scalars(sa.select(User.id)), [1]),
        (lambda s: s.execute(sa.select(User)), [{"User": ANN}]),
        (lambda s: s.query(User), [ANN]),
        (lambda s: s.info["expired"], ANN),
        (lambda s: s.execute(sa.delete(User)), {"rowcount": 1}),
    ],
)
async def test_sqlalchemy_gives_rows(session, query, data):
    assert await seen(lambda: query(session)) == data


def test_an_instance_that_can_no_longer_be_read_is_an_error(session):
    session.close()
    with pytest.raises(UnfaithfulResult, match=r"User has no faithful form.*commit"):
        render(session.info["expired"])


async def test_a_row_that_is_also_a_dataclass_or_a_model_keeps_its_secrets():
    class Base(orm.MappedAsDataclass, orm.DeclarativeBase): ...

    class Login(Base):
        __tablename__ = "logins"
        name: orm.Mapped[str] = orm.mapped_column(primary_key=True)
        password: orm.Mapped[str]

    class Dumped(Login):
        def model_dump(self, **_):
            return {"password": self.password}

    assert await seen(lambda: Login("Ann", "hunter2")) == {"name": "Ann", "password": WITHHELD}
    assert await seen(lambda: Dumped("Ann", "hunter2")) == {"password": WITHHELD}


DJANGO = """
import sys
from covo_fsm import Agent, tool
from covo_fsm.testing import ScriptedProvider, call

def show(func):
    agent = Agent(ScriptedProvider([call("f"), "done"]), tools=[tool(func, name="f")])
    print(agent.run_sync("go").messages[2].text)

show(lambda: iter([{1}]))
assert not {"django", "numpy", "pandas", "pydantic", "sqlalchemy"} & sys.modules.keys()

import django
from django.conf import settings
from django.db import connection, models

settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": sys.argv[1]}}
)
django.setup()

class Book(models.Model):
    author = models.TextField()
    api_key = models.TextField()

    class Meta:
        app_label = "shop"

with connection.schema_editor() as editor:
    editor.create_model(Book)
Book.objects.create(author="Ann", api_key="hunter2")

async def later():
    return {"books": Book.objects.values("author")}

show(lambda: Book.objects.annotate(n=models.Count("id")))
show(lambda: Book.objects.values_list("author", flat=True))
show(later)
"""


async def test_django_gives_rows_and_no_library_is_imported_for_the_user(tmp_path):
    command = [sys.executable, "-c", DJANGO, tmp_path / "db"]  # its settings are global
    printed = await asyncio.to_thread(subprocess.check_output, command)
    assert list(map(json.loads, printed.splitlines())) == [
        [[1]],
        [{"id": 1, "author": "Ann", "api_key": ANN["password_hash"], "n": 1}],
        ["Ann"],
        {"books": [{"author": "Ann"}]},
    ]


async def test_a_lazy_result_is_read_no_further_once_its_call_is_given_up():
    given_up, read = threading.Event(), []

    def rows():
        for number in range(100):
            given_up.wait()
            read.append(number)
            yield number

    async with Agent(tools=[tool(lambda: rows(), name="rows", timeout=0.05)]) as agent:
        with pytest.raises(ToolTimeout):
            await agent.invoke_tool("rows", {})
        given_up.set()
    assert read == [0]


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_generator_that_reuses_one_dict_gives_each_of_its_values(is_async):
    def rows():
        row = {}
        for row["n"] in range(3):
            yield row

    async def streamed():
        for row in rows():
            yield row

    agent = Agent(tools=[tool(lambda: streamed() if is_async else rows(), name="read")])
    assert await agent.invoke_tool("read") == [{"n": 0}, {"n": 1}, {"n": 2}]
