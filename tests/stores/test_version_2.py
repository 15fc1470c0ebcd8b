"""A journal with each kind of record of version 2, and its runs' events, stay readable."""

import json
from pathlib import Path

from covo_fsm import Agent, Approve, Result, from_json, to_json
from covo_fsm.rules import at_most, only
from covo_fsm.sessions import decode, encode
from covo_fsm.testing import ScriptedProvider, check_trace
from tests.flows.support import calls, checkout, shop

FIXTURES = Path(__file__).parent.parent / "fixtures"
RECORDS = (FIXTURES / "journal-v2.jsonl").read_bytes().splitlines()


def test_each_record_is_read_and_written_back_unchanged():
    kinds = {json.loads(line)["kind"] for line in RECORDS if json.loads(line)["v"] == 2}
    assert kinds == {"call", "state_change", "limits", "stage", "memory"}
    for line in RECORDS:
        assert json.loads(encode(decode(line))) == json.loads(line)


async def test_the_session_goes_on_in_its_stage_and_with_what_its_rules_remembered():
    rules = [at_most(1, "verify", same="order"), only("pay", after="verify", where=lambda *_: True)]
    agent = shop(flow=checkout, rules=rules, asking="pay")
    await agent.import_session("s", RECORDS)
    [pending] = (session := await agent.session("s")).pending
    assert (session.stage, session.state["turns"]) == ("quoted", 2)
    assert (await agent.resume("s", {pending.id: Approve()})).stage == "paying"
    await agent.set_stage("s", "identify")
    await agent.play(calls("verify verify2"))
    assert agent.ran == ["pay", "verify2"]


def test_the_events_of_a_flow_are_read_and_written_back_unchanged():
    lines = (FIXTURES / "events-flow.jsonl").read_bytes().splitlines()
    check_trace(lines)
    assert [json.loads(to_json(from_json(line))) for line in lines] == list(map(json.loads, lines))


async def test_a_session_with_a_handoff_a_job_and_usage_goes_on():
    lines = (FIXTURES / "journal-v2-jobs.jsonl").read_bytes().splitlines()
    written = [json.loads(line) for line in lines]
    assert {"jobs", "usage", "stage"} <= {each["kind"] for each in written}
    assert [each.pop("mark", None) for each in written][-1]
    assert [json.loads(encode(decode(line))) for line in lines] == written
    agent = Agent(ScriptedProvider(["It is done."]))
    await agent.import_session("s", lines)
    [job] = (session := await agent.session("s")).pending
    assert (job.data, session.stage, session.usage.input_tokens) == ({"job": 7}, "exports", 36)
    result = await agent.resume("s", {job.id: Result("the file")})
    assert "the file" in result.messages[-2].text
