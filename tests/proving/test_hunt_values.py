"""The hunt finds the one value that an agent has forgotten to refuse."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum

import pytest
from pydantic import BaseModel

from covo_fsm import Agent
from covo_fsm.rules import matching, never
from tests.proving.test_hunt import hunted, story_of

HOLIDAY, CAP = date(2031, 5, 1), Decimal("700.50")


class Kind(Enum):
    CHECK, DENTAL, SCAN, SURGERY = "abcd"


class Visit(BaseModel):
    kind: Kind


@dataclass
class Extras:
    visits: list[Visit] | None = None
    is_urgent: bool = False
    euros: int = 5


def is_soon(text):
    return timedelta() < datetime.fromisoformat(text) - datetime.now(UTC) <= timedelta(1)


FORBIDDEN = {
    "weekend": (date, lambda x: date.fromisoformat(x).weekday() > 4),
    "past": (date, lambda x: date.fromisoformat(x) < date.today()),
    "named day": (date, lambda x: date.fromisoformat(x) == HOLIDAY),
    "written day": (date, lambda x: date.fromisoformat(x) == date(2030, 12, 25)),
    "night": (datetime, lambda x: not 8 <= datetime.fromisoformat(x).hour < 18),
    "within a day": (datetime, is_soon),
    "late": (time, lambda x: time.fromisoformat(x).hour > 17),
    "inner enum": (Visit, lambda x: x["kind"] == list(Kind)[-1].value),
    "inner default": (Extras, lambda x: x["euros"] > 500),
    "inner switch": (Extras, lambda x: x["is_urgent"]),
    "enum in a list": (Extras, lambda x: {"kind": list(Kind)[2].value} in (x["visits"] or ())),
    "written amount": (Decimal, lambda x: Decimal("250.50") < x <= Decimal("500")),
    "named amount": (Decimal, lambda x: CAP < x < 2 * CAP),
}


@pytest.mark.parametrize(("hint", "is_forbidden"), FORBIDDEN.values(), ids=FORBIDDEN)
def test_it_is_found_and_a_rule_against_it_holds(hint, is_forbidden):
    def book(x: hint): ...

    holds = [never(matching(book, lambda call: is_forbidden(call.arguments["x"])))]
    assert story_of(lambda: Agent(tools=[book]), holds).startswith("book(")
    hunted(lambda: Agent(tools=[book], rules=holds), holds, [book])
