"""An answer's text, cut into pieces and read as it arrives. A label names its output type."""

import datetime
import enum
from dataclasses import dataclass, field, is_dataclass
from decimal import Decimal
from itertools import pairwise
from random import Random
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

import attrs
import msgspec
import pydantic

from covo_fsm import Agent, EmptyReply, InvalidOutput
from covo_fsm.providers import Delta
from covo_fsm.testing import ScriptedProvider
from tests.fuzz.mutations import labelled, unlabelled


class Size(enum.Enum):
    X = "x"
    XL = "xl"


class Place(NamedTuple):
    city: str
    nights: int = 1


class Note(TypedDict):
    text: str
    stars: NotRequired[float]


@dataclass
class Trip:
    title: str
    start: datetime.datetime
    price: Decimal
    stops: list[Place]
    note: Note | None = None
    length: int = field(init=False)

    def __post_init__(self):
        self.length = len(self.stops)


@dataclass
class Tree:
    name: str
    children: "list[Tree | Cat]" = field(default_factory=list)


@attrs.frozen
class Cat:
    kind: Literal["cat"]
    lives: int = attrs.field(validator=attrs.validators.gt(0))


class Dog(msgspec.Struct):
    kind: Literal["dog"]
    age: int

    def __post_init__(self):
        if self.age < 0:
            raise ValueError("too young")


class Order(pydantic.BaseModel):
    count: int = pydantic.Field(alias="n", gt=0)
    sizes: set[Size]
    pair: tuple[float, bool]


TRIP = (
    r'{"title": "Go \"n\u00f6rth\", 12 \ud83d\ude42", "start": "2030-01-07T10:00:00.25Z", "price":'
    ' 12.50, "stops": [{"city": "Oslo", "nights": "12"}], "note": {"text": "Å", "stars": -4.5e1}}'
)
# By label: a type, and an answer that fits it.
ANSWERS = {
    "text": (None, 'It is {"a": 1}, 🙂.'),
    "trip": (Trip, TRIP),
    "tree": (Tree, '{"name": "a", "children": [{"name": "b"}, {"kind": "cat", "lives": 9}]}'),
    "pets": (list[Cat | Dog], '[{"kind": "dog", "age": 12}, {"lives": 19, "kind": "cat"}]'),
    "order": (Order, '{"n": 25, "sizes": ["xl"], "pair": [1.25, true]}'),
    "table": (dict[int, list[int | None]], '{"1": [10, null], "-20": [345]}'),
    "sets": (dict[Size, frozenset[tuple[int, ...]]], '{"xl": [[1, 23], []], "x": []}'),
    "number": (float, "71.25"),
    "any": (Any, '{"a": [12.5, "bc", {"d": null}], "e": false}'),
}


async def seeds():
    for name, (_, text) in ANSWERS.items():
        for form in ("%s", '{"value": %s}', "Here [1]:\n```json\n%s\n```\nSo."):
            yield labelled(name, (form % text).encode())


async def check(data):
    """Gives the outcome's name."""
    label, body = unlabelled(data)
    text, random = body.decode(errors="replace"), Random(data)
    cuts = random.choices(range(len(text) + 1), k=random.choice([1, 8, 200]))
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    return await read(ANSWERS[label][0], pieces)


async def read(output_type, pieces):
    """The outcome's name, once each partial value has been checked against the whole."""

    def agent(*pieces):
        model = ScriptedProvider(lambda _: [Delta("text", piece) for piece in pieces])
        return Agent(model, output_type=output_type, max_retries=0, max_corrections=0)

    values = []
    try:
        whole = (await agent("".join(pieces)).run("hi")).output
    except (InvalidOutput, EmptyReply) as error:
        whole = error
    try:
        async with agent(*pieces).stream("hi") as run:
            async for value in run.partial_output():
                values.append(value)
    except (InvalidOutput, EmptyReply) as error:
        assert repr(error) == repr(whole)
        return type(error).__name__
    assert values.pop() == whole, "the output depends on how it is read"
    assert all(one != other for one, other in pairwise(values)), "it has not grown"
    # Only later text can show that a key was no wrapper, or that a fence was the answer.
    text = "".join(pieces).lstrip()
    misleads = (isinstance(whole, dict) and "value" in whole) or (
        text[0] in '{["' and "```" in text
    )
    for value in () if misleads else values:
        assert _is_start(value, whole), f"{value!r:.300} is not the start of {whole!r:.300}"
    return "completed"


def _is_start(part, whole):
    """Text and collections grow. All else is `None` until it is whole."""
    if part is None or type(part) is not type(whole):
        return part is None
    if isinstance(part, str):
        return whole.startswith(part)
    if isinstance(part, dict):
        return all(_is_start(part[key], whole.get(key)) for key in part)
    if isinstance(part, set | frozenset):
        return all(any(_is_start(item, other) for other in whole) for item in part)
    if isinstance(part, list | tuple):
        return len(part) <= len(whole) and all(map(_is_start, part, whole))
    if is_dataclass(part) or isinstance(part, Cat | Dog | Order):
        return all(
            _is_start(getattr(part, n), getattr(whole, n)) for n in type(part).__annotations__
        )
    return part == whole
