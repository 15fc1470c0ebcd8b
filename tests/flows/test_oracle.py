"""The engine agrees with the oracle, on random flows, rules, models and faults."""

import asyncio
import random
from collections import Counter

import pytest
from hypothesis import example, given

from covo_fsm.rules.footprint import Footprint
from covo_fsm.runtime import passage
from covo_fsm.runtime.governor import Governor
from covo_fsm.runtime.passage import Passage
from covo_fsm.stores import MemoryStore, SQLiteStore
from tests.flows.stories import FAULTS, cases, play, random_case

pytestmark = pytest.mark.usefixtures("quiet_log")


@given(cases)
@example(random_case(random.Random(13264)))  # a debt whose key a crash has lost
@example(random_case(random.Random(9308)))  # a sub-agent's start that a failed write undid
@example(random_case(random.Random(833903748696)))  # a lost key of a tool on both sides of a rule
def test_in_memory(case):
    asyncio.run(play(*case, MemoryStore()))


def test_on_sqlite(tmp_path):
    @given(cases)
    def agrees(case):
        asyncio.run(play(*case, store))

    store = SQLiteStore(tmp_path / "agent.db")
    try:
        agrees()
    finally:
        asyncio.run(store.aclose())


async def play_seeds(count):
    tally = Counter()
    for seed in range(count):
        tally += await play(*random_case(random.Random(seed)), MemoryStore())
    return tally


@pytest.mark.deep
async def test_the_stories_reach_every_kind_of_event():
    assert (await play_seeds(300)).keys() == {
        *FAULTS,
        *("ran", "ran again", "not run", "in doubt", "denied", "denied in a sub-agent"),
        *("pending", "moves", "debt dropped", "signal taken", "signal illegal", "signal denied"),
    }


async def nothing(*_):
    pass


def reading(outcome, wrongly):
    real = passage.outcome_of

    def outcome_of(*arguments):
        return wrongly if (found := real(*arguments)) == outcome else found

    return passage, "outcome_of", outcome_of


WRONG_ENGINES = {
    "all calls overlap": (Footprint, "clashes_with", lambda *_: False),
    "any tool runs in any stage": (Passage, "require_in_stage", lambda _: None),
    "a start is not counted": (Passage, "count", nothing),
    "a sub-agent's results are forgotten": (Passage, "tell_callers", nothing),
    "nothing is ever owed": (Governor, "owed", lambda *_: []),
    "a debt is never dropped": (Governor, "drop_debts", nothing),
    "doubt counts as success": reading("unknown", wrongly="returned"),
    "False counts as success": reading("false", wrongly="returned"),
}


@pytest.mark.parametrize("change", WRONG_ENGINES.values(), ids=WRONG_ENGINES)
async def test_the_oracle_catches_a_wrong_engine(change, monkeypatch):
    monkeypatch.setattr(*change)
    with pytest.raises(AssertionError, match="the oracle disagrees"):
        await play_seeds(300)
