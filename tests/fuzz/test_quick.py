"""A short run of each fuzzer, the same every time. `make fuzz` is the long one."""

from collections import Counter
from random import Random
from typing import get_args

import pytest

from covo_fsm import Agent
from covo_fsm.machine.events import EventType
from covo_fsm.sessions.records import CallRecord, CallState, Record, decode
from tests.fuzz import journals, partial, streams, traces
from tests.fuzz.mutations import mutate, parsed, unlabelled
from tests.providers.dialects import DIALECTS


@pytest.mark.parametrize(
    ("target", "count", "refusals"),
    [
        (streams, 400, {"ProviderError", "TransportError", "CutReply"}),
        (traces, 300, {"InvalidFormat", "TraceViolation"}),
        (journals, 300, {"StoreError", "InvalidHistory"}),
        (partial, 400, {"InvalidOutput"}),
    ],
    ids=["streams", "traces", "journals", "partial"],
)
async def test_damaged_input_is_read_right_or_refused_with_our_own_error(target, count, refusals):
    seeds, random = [seed async for seed in target.seeds()], Random(1)
    inputs = (mutate(random.choice(seeds), seeds, random) for _ in range(count))
    outcomes = Counter([await target.check(data) for data in inputs])
    assert outcomes.keys() >= {"completed", *refusals}


async def test_the_journals_have_every_kind_of_record_and_every_state_of_a_call():
    seeds = [unlabelled(seed) async for seed in journals.seeds()]
    lines = (line for label, body in seeds if label in DIALECTS for line in body.splitlines())
    records = list(map(decode, lines))
    assert set(map(type, records)) == set(get_args(Record))
    assert {r.data.state for r in records if type(r) is CallRecord} == set(get_args(CallState))


async def test_the_traces_have_every_type_of_event():
    bodies = [unlabelled(seed)[1] async for seed in traces.seeds()]
    types = {parsed(line)["type"] for body in bodies for line in body.splitlines()}
    assert types == set(EventType)
    assert any(b'"citations"' in body and b'"web_searches"' in body for body in bodies)


@pytest.mark.parametrize("protocol", DIALECTS)
@pytest.mark.parametrize("stream", [True, False])
async def test_the_streams_have_a_search_and_its_sources(protocol, stream):
    _, model = DIALECTS[protocol].serving(streams.searched(protocol, stream))
    result = await Agent(model).run("hi")
    assert result.messages[-1].citations
    assert result.usage.web_searches == (protocol != "openai-chat")  # which has no count
