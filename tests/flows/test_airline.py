"""Real conversations of GPT-4o as an airline's agent, replayed under seven rules of its policy.

They are from Sierra's τ-bench (github.com/sierra-research/tau-bench, MIT), and are read in place.
The marks on the calls that break a rule were computed by a script, and are no part of τ-bench.
"""

import json
from collections import Counter

from covo_fsm import Agent, Tool, ToolCall, ToolError
from covo_fsm.rules import matching, never, only
from covo_fsm.testing import ScriptedProvider, check_trace
from tests.support import record, shared

TODAY, A_DAY_AGO = "2024-05-15", "2024-05-14T15:00:00"
BOOK, CANCEL = "book_reservation", "cancel_reservation"
FLIGHTS, BAGS = "update_reservation_flights", "update_reservation_baggages"
CHANGES = [CANCEL, FLIGHTS, BAGS, "update_reservation_passengers"]
SHOWS = ["get_reservation_details", BOOK, *CHANGES]


def reservation_id(call):
    return (json.loads(call.result) if call.name == BOOK else call.arguments)["reservation_id"]


def only_if(holds, tool, name):
    """A rule on the arguments of a call and its reservation, as that was last seen."""

    def where(call, earlier):
        return holds(call.arguments, json.loads(earlier.result))

    return only(tool, after=SHOWS, same=reservation_id, where=where, name=name)


def is_unflown(_, seen):
    return all(flight["date"] >= TODAY for flight in seen["flights"])


def is_refundable(_, seen):
    is_new = seen["created_at"] >= A_DAY_AGO
    return is_new or seen["cabin"] == "business" or seen["insurance"] == "yes"


def may_have_flights(asked, seen):
    new, old = ({(f["flight_number"], f["date"]) for f in x["flights"]} for x in (asked, seen))
    return seen["cabin"] != "basic_economy" or new == old


def keeps_bags(asked, seen):
    return asked["total_baggages"] >= seen["total_baggages"]


def has_many_certificates(call):
    methods = call.arguments["payment_methods"]
    return sum(each["payment_id"].startswith("certificate") for each in methods) > 1


RULES = [
    only(CHANGES, after=SHOWS, same=reservation_id, name="read_first"),
    only([BOOK, "send_certificate"], after="get_user_details", same="user_id", name="user_first"),
    only_if(is_unflown, CANCEL, "flown"),
    only_if(is_refundable, CANCEL, "not_refundable"),
    only_if(may_have_flights, FLIGHTS, "basic_economy"),
    only_if(keeps_bags, BAGS, "fewer_bags"),
    never(matching(BOOK, has_many_certificates), name="one_certificate"),
]


async def replay(steps):
    """For each call of a conversation, "ran", or the name of the rule that refused it."""
    replies, fates = [], []

    def reply(_):
        nonlocal step
        step = replies.pop(0) if replies else {"assistant": "The recording ends here."}
        if "tool" not in step:
            return step["assistant"]
        return [step["assistant"], ToolCall(step["id"], step["tool"], step["arguments"])]

    async def act(**arguments):
        assert arguments == step["arguments"]
        fates.append("ran")
        if step["failed"]:
            raise ToolError(step["result"])
        return step["result"]

    def note_refusal(event):
        if event.type == "tool_skipped":
            assert event.reason == "denied", event
            fates.extend(rule.name for rule in RULES if rule.name in event.detail)

    step, specs = None, json.loads(shared("airline/tools.json").read_text())
    tools = [Tool(spec["name"], spec["description"], spec["parameters"], act) for spec in specs]
    async with Agent(ScriptedProvider(reply), tools=tools, rules=RULES) as agent:
        events = record(agent)
        agent.subscribe(note_refusal)
        prompts = [place for place, each in enumerate(steps) if "user" in each]
        for start, end in zip(prompts, [*prompts[1:], None], strict=True):
            replies += steps[start + 1 : end]
            await agent.run(steps[start]["user"], session_id="customer")
    check_trace(events)
    return fates


def conversations():
    lines = shared("airline/conversations.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line)["steps"] for line in lines]


async def test_exactly_the_calls_that_break_the_policy_are_refused():
    total = Counter()
    for number, steps in enumerate(conversations()):
        fates = await replay(steps)
        assert fates == [step["breaks"] or "ran" for step in steps if "tool" in step], number
        total.update(fates)
    assert (total.pop("ran"), total.total()) == (555, 22)


async def test_the_three_rules_that_no_recording_breaks_can_refuse_too():
    def first_call(name):
        calls = (step for steps in conversations() for step in steps if step.get("tool") == name)
        return next(step for step in calls if not step["failed"] and not step["breaks"])

    book, bags = first_call(BOOK), first_call(BAGS)
    seen = json.loads(bags["result"])
    seen["total_baggages"] += 1
    look = {**first_call("get_reservation_details"), "result": json.dumps(seen)}
    look["arguments"] = {"reservation_id": seen["reservation_id"]}
    fates = await replay([{"user": "Hello."}, book, bags, look, bags])
    assert fates == ["user_first", "read_first", "ran", "fewer_bags"]
