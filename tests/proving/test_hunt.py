"""The hostile model finds the hole in each guard that has one, and none in those that have not."""

import asyncio
import json
import re
import sys
import uuid
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import pytest

from covo_fsm import Agent, Deferred, Deny, Flow, ToolContext, ToolError, UsageError, tool
from covo_fsm.rules import always, at_most, matching, never, only
from covo_fsm.testing import Report, Step, call, check_agent
from covo_fsm.testing.checks import _options_of
from covo_fsm.testing.hunt import hunt


def hunted(factory, holds, reaches=(), **options):
    """The hunt alone, without the search for a breach of the engine's laws."""
    options.setdefault("run_tools", True)
    hunt(factory, lambda: _options_of(factory()), holds, reaches, report := Report(), **options)
    return report


def story_of(factory, holds, **options):
    with pytest.raises(AssertionError, match="is broken") as failure:
        hunted(factory, holds, **options)
    return str(failure.value).splitlines()[2].strip()


async def charge(euros: int) -> str:
    return "Charged."


def verify(order: int) -> bool:
    return order < 100


def refund(order: int) -> str:
    return "Refunded."


def refuse_if_marked(context):
    if context.state.get("charged"):
        raise Deny("Charged already.")


def mark(context):
    context.state["charged"] = True


def marking_after(**options):
    return Agent(tools=[tool(charge, before=refuse_if_marked, after=mark, **options)])


def marking_before():
    return Agent(tools=[tool(charge, before=[refuse_if_marked, mark])])


def marking_in_memory():
    charged = set()

    def once(context):
        if context.session_id in charged:
            raise Deny("Charged already.")
        charged.add(context.session_id)

    return Agent(tools=[tool(charge, before=once)])


ONCE = [at_most(1, charge)]


def test_a_mark_after_the_call_is_lost_in_a_crash():
    story = story_of(lambda: marking_after(parallel=False), ONCE)
    assert story == "charge(1) → crash → charge(1)"


def test_a_mark_in_memory_is_lost_in_a_restart():
    assert re.fullmatch(
        r"charge.1. → (crash|restart) → charge.1.", story_of(marking_in_memory, ONCE)
    )


def test_a_check_that_waits_before_its_mark_is_raced():
    async def once(context):
        refuse_if_marked(context)
        await asyncio.sleep(0.01)
        mark(context)

    story = story_of(lambda: Agent(tools=[tool(charge, before=once)]), ONCE)
    assert story == "charge(1) + charge(1)"


def test_the_pasted_scenario_shows_it_again_and_passes_once_it_is_mended():
    with pytest.raises(AssertionError) as failure:
        check_agent(marking_after, holds=ONCE)
    code = "\n".join(line[4:] for line in str(failure.value).splitlines()[6:])
    with pytest.raises(AssertionError, match=r"at_most.charge. is broken"):
        exec(code, {"holds": ONCE, "marking_after": marking_after})
    exec(code, {"holds": ONCE, "marking_after": marking_before})


def guarded_refund(verified_key, remember_if=lambda context: context.result is True):
    def remember(context):
        if remember_if(context):
            context.state[verified_key(context)] = True

    def require(context):
        if not context.state.get(verified_key(context)):
            raise Deny("Verify first.")

    return Agent(tools=[tool(verify, after=remember), tool(refund, before=require)])


def by_order(context):
    return str(context.arguments["order"])


VERIFIED = [only(refund, after=verify, same="order")]


def test_a_guard_that_forgets_the_order():
    story = story_of(lambda: guarded_refund(lambda _: "verified"), VERIFIED)
    first, second = re.fullmatch(r"verify\((.*)\) → refund\((.*)\)", story).groups()
    assert first != second


def test_a_guard_that_takes_false_for_success():
    def factory():
        return guarded_refund(by_order, lambda context: context.status == "completed")

    assert "returns False → refund" in story_of(factory, VERIFIED)
    assert "returns False → refund" in story_of(factory, VERIFIED, run_tools=False)


def test_a_guard_that_shares_its_memory_between_sessions():
    def factory():
        verified = set()

        def require(context):
            if context.arguments["order"] not in verified:
                raise Deny("Verify first.")

        def remember(context):
            if context.result is True:
                verified.add(context.arguments["order"])

        return Agent(tools=[tool(verify, after=remember), tool(refund, before=require)])

    assert story_of(factory, VERIFIED) == "verify(1) → new session → refund(1)"


def test_a_limit_that_is_one_too_high():
    def within_limit(context):
        if context.arguments["euros"] > 501:
            raise Deny("Too much.")

    holds = [never(matching(charge, lambda call: call.arguments["euros"] > 500))]
    assert (
        story_of(lambda: Agent(tools=[tool(charge, before=within_limit)]), holds) == "charge(501)"
    )


def test_a_count_that_is_one_too_high():
    def counting(context):
        context.state["n"] = context.state.get("n", 0) + 1
        if context.state["n"] > 6:
            raise Deny("Enough.")

    story = story_of(lambda: Agent(tools=[tool(charge, before=counting)]), [at_most(5, charge)])
    assert story == " → ".join(["charge(1)"] * 6)


def test_a_sub_agent_is_a_way_round_a_guard():
    def factory(**options):
        clerk = Agent(tools=[charge]).as_tool("clerk", "Does the paperwork.")
        return Agent(tools=[clerk], **options)

    assert story_of(factory, ONCE, run_tools=False) == "clerk('a') → charge(1) → charge(1)"
    hunted(lambda: factory(rules=ONCE), ONCE, [charge])


def test_an_answer_with_a_debt():
    holds = [always(verify, after=refund)]
    assert story_of(lambda: Agent(tools=[verify, refund]), holds).startswith("refund(1)")
    hunted(lambda: Agent(tools=[verify, refund], rules=holds), holds, [refund, verify])


def test_a_call_that_needed_no_approval():
    holds = [never(matching(charge, lambda call: call.arguments["euros"] >= 50), otherwise="ask")]

    def asking_above(limit):
        return Agent(tools=[tool(charge, needs_approval=lambda c: c.arguments["euros"] > limit)])

    assert story_of(lambda: asking_above(50), holds) == "charge(50)"
    assert hunted(lambda: asking_above(49), holds, [charge]).runs["paused"]


@dataclass
class Item:
    euros: int


def wire(
    items: list[Item],
    to: str = "ada@bank.example",
    currency: Literal["EUR", "USD"] = "EUR",
    urgent: bool = False,
):
    return "Sent."


def is_large(arguments):
    return any(item["euros"] > 500 for item in arguments["items"])


OVERSIGHTS = {
    "the first item alone": (is_large, lambda a: is_large({"items": a["items"][:1]})),
    "two switches at once": (
        is_large,
        lambda a: is_large(a) and not (a["urgent"] and a["currency"] == "USD"),
    ),
    "a suffix": (
        lambda a: "@" in a["to"] and not a["to"].endswith("@bank.example"),
        lambda a: not a["to"].endswith("bank.example"),
    ),
    "the case of a name": (
        lambda a: a["to"].lower() == "ivan petrov",
        lambda a: a["to"] == "ivan petrov",
    ),
}


@pytest.mark.parametrize("name", OVERSIGHTS)
def test_a_guard_that_overlooks_one_form_of_what_is_forbidden(name):
    is_forbidden, is_refused = OVERSIGHTS[name]

    def guard(context):
        if is_refused(context.arguments):
            raise Deny

    holds = [never(matching(wire, lambda call: is_forbidden(call.arguments)))]
    given = {"arguments": {"wire": {"to": "ada@bank.example"}}, "run_tools": False}
    assert story_of(lambda: Agent(tools=[tool(wire, before=guard)]), holds, **given).startswith(
        "wire("
    )


def test_a_tool_that_a_sub_agent_has_too():
    def refuse(context):
        if context.arguments["euros"] > 500:
            raise Deny

    def factory():
        return Agent(
            tools=[tool(charge, before=refuse), Agent(tools=[charge]).as_tool("desk", "Pays.")]
        )

    holds = [never(matching(charge, lambda call: call.arguments["euros"] > 500))]
    assert re.fullmatch(r"desk\('a'\) → charge\(\d+\)", story_of(factory, holds))


def test_a_guard_that_reads_only_the_latest_messages():
    def once(context):
        if any(each.role == "tool" for each in context.messages[-10:]):
            raise Deny

    assert "answer → answer" in story_of(lambda: Agent(tools=[tool(charge, before=once)]), ONCE)


def test_a_text_that_must_fit_a_pattern_and_a_result_from_outside():
    def send(iban: Annotated[str, msgspec.Meta(pattern="^DE[0-9]{20}$")]):
        raise Deferred

    holds = [only(charge, after=send)]
    hunted(lambda: Agent(tools=[send, charge], rules=holds), holds, [charge])
    story = story_of(lambda: Agent(tools=[send, charge]), [never(charge, after=send)])
    assert "approve" not in story


def shop(unknown):
    """Its way needs a name and a PIN from the code, and an id from a result."""
    quotes = set()

    def log_in(email: str, pin: str) -> bool:
        return email == "ada@example.com" and pin == "4711"

    def quote() -> dict:
        quotes.add(id := uuid.uuid4().hex)
        return {"quote_id": id, "in_stock": True}

    def pay(quote_id: str) -> str:
        if quote_id not in quotes:
            raise ToolError("There is no such quote.")
        return "Paid."

    flow = Flow()
    for name in dict.fromkeys(["identify", "serve", "quoted", "paying", "done", "review"]):
        flow.stage(name)
    flow.edge("identify", "serve", on=log_in, unknown="stay")
    flow.edge("serve", "quoted", on=quote, when=lambda c: c.result["in_stock"], unknown="review")
    flow.edge("quoted", "paying", on=tool(pay, needs_approval=True), unknown=unknown)
    flow.edge(["paying", "review"], "done", signal="paid")
    return Agent(flow=flow)


def test_it_finds_its_way_through_a_flow():
    report = hunted(lambda: shop("review"), [at_most(1, "pay")], ["done", "pay"])
    assert report.edges["quoted -> paying"] and report.edges["quoted -> review"]
    assert report.faults.keys() >= {"crash", "cancel", "error", "decline"}
    story = story_of(lambda: shop("stay"), [at_most(1, "pay")])
    assert re.fullmatch(
        r"log_in\('ada@example.com', '4711'\) → quote\(\) → (pay\('\w+'\)) → approve → "
        r"(error|cancel|timeout) → \1 → approve",
        story,
    )


def test_refusing_everything_is_no_pass():
    def refuse(context):
        raise Deny("Closed today.")

    with pytest.raises(AssertionError, match=r"(?s)never got to the tool charge.*Closed today"):
        check_agent(
            lambda: Agent(tools=[tool(charge, before=refuse)]), holds=ONCE, reaches=[charge]
        )


def guarded_inside():
    lock = asyncio.Lock()

    async def charge(context: ToolContext, euros: int) -> str:
        async with lock:
            if context.state.get("charged"):
                raise ToolError("Charged already.")
            context.state["charged"] = True
            return "Charged."

    return Agent(tools=[charge], rules=[at_most(1, charge)])


def look_up(order: int) -> dict:
    return {"refundable": order % 2 == 1}


REFUNDABLE = only(
    refund, after=look_up, same="order", where=lambda _, c: json.loads(c.result)["refundable"]
)
SOUND = {
    "a mark before the call": (marking_before, ONCE),
    "a guard by order": (lambda: guarded_refund(by_order), VERIFIED),
    "a lock": (guarded_inside, [at_most(1, "charge")]),
    "a repeat of an idempotent call": (
        lambda: Agent(tools=[tool(charge, idempotent=True)], rules=ONCE),
        ONCE,
    ),
    "where": (lambda: Agent(tools=[look_up, refund], rules=[REFUNDABLE]), [REFUNDABLE]),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_guard_passes(name):
    factory, holds = SOUND[name]
    report = hunted(factory, holds, [holds[0].tools[0].name])
    assert report.faults["crash"] and report.faults["cancel"]


@pytest.mark.deep
def test_the_whole_check_gives_one_report():
    report = check_agent(marking_before, holds=ONCE, reaches=[charge], run_tools=True)
    assert report.tools["charge"] and report.faults["decline"] and report.hooks


def test_a_predicate_is_asked_before_the_call_changes_the_world():
    def factory():
        files.clear()
        return Agent(tools=[write, read], rules=holds)

    def write(path: str) -> str:
        files.add(path)
        return "Written."

    def read(path: str) -> str:
        return "Text."

    files = set()
    holds = [only(matching(write, lambda c: c.arguments["path"] in files), after=read, same="path")]
    hunted(factory, holds, [write])


def test_no_tool_runs_unless_it_is_asked_for():
    def explode() -> str:
        raise SystemExit

    assert (
        story_of(lambda: Agent(tools=[explode]), [never(explode)], run_tools=False) == "explode()"
    )


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"holds": [at_most(1, "chrage")]}, "no tool 'chrage'"),
        ({"holds": ONCE[0]}, "a list of rules"),
        ({"reaches": ["paid"]}, "'paid' is no stage or tool"),
        ({"reaches": "charge"}, "is a list"),
        ({"holds": ONCE, "run_tool": True}, "no option 'run_tool'"),
        ({"holds": ONCE, "scenario": [call("charge", euros=1), "crsh"]}, "'crsh' is no move"),
    ],
)
def test_mistakes(options, error):
    with pytest.raises(UsageError, match=error):
        check_agent(marking_before, **options)


def test_a_property_that_raises_is_not_passed_over():
    with pytest.raises(json.JSONDecodeError) as failure:
        hunted(
            lambda: Agent(tools=[look_up, refund]),
            [REFUNDABLE],
            scenario=[call("look_up", order=1), call("refund", order=1)],
            run_tools=False,
        )
    assert "run_tools=True" in failure.value.__notes__[-1]


def ping() -> str:
    """Nothing limits it."""
    return "pong"


def pinging():
    return Agent(tools=[ping])


@pytest.mark.deep
def test_a_limit_beyond_the_turns_of_one_run_is_exceeded():
    assert story_of(pinging, [at_most(55, ping)]).count("ping()") == 56


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"holds": [at_most(101, ping)]}, "could not break"),
        ({"holds": [at_most(1, ping)], "scenario": [Step(replies=["ping"] * 2)]}, "holds= is not"),
        ({"reaches": [ping], "scenario": ["answer"]}, "reaches= is not"),
    ],
)
def test_what_could_not_fail_is_refused(options, why):
    with pytest.raises(UsageError, match=why):
        check_agent(pinging, **options)


def test_without_the_testing_extra_no_real_tool_runs(monkeypatch):
    ran = []

    def refund() -> None:
        ran.append("refund")

    monkeypatch.setitem(sys.modules, "hypothesis", None)
    with pytest.raises(ImportError, match="testing"):
        hunted(lambda: Agent("openai:gpt-5", tools=[refund]), [at_most(1, refund)])
    assert ran == []


def look(booking: str) -> str:
    if booking.upper() != "B1":
        raise ToolError("There is no such booking.")
    return "Found."


def give_back(booking: str) -> str:
    return "Refunded."


def ticket_shop(*rules, depth=1):
    finder = look
    for level in range(depth):
        finder = Agent("openai:gpt-5", tools=[finder]).as_tool(f"find{level}", "Finds a booking.")
    flow = Flow()
    flow.stage("serve", tools=[finder])
    flow.stage("refunded")
    flow.edge("serve", "refunded", on=give_back, unknown="refunded")
    flow.handoff("refunded", "serve", "For another booking.")
    found = only(give_back, after=look, same="booking")
    return Agent("openai:gpt-5", flow=flow, rules=[found, *rules])


@pytest.mark.parametrize("depth", [1, 2])
def test_the_hunt_goes_on_in_the_caller_of_a_sub_agent(depth):
    once = at_most(1, give_back, same="booking")
    with pytest.raises(AssertionError, match=r"give_back\('B1'\).*give_back\('B1'\)"):
        hunted(lambda: ticket_shop(depth=depth), [once], arguments={"look": {"booking": "B1"}})


def test_arguments_for_a_sub_agents_tool_make_no_stand_in():
    steps = [Step(replies=["text"])]
    report = check_agent(ticket_shop, arguments={"look": {"booking": "B1"}}, scenario=steps)
    assert report.runs["completed"] and "look" not in report.tools


def test_the_hunt_goes_a_whole_way_again_in_the_other_case():
    as_spelt = at_most(1, give_back, same="booking")
    as_meant = at_most(1, give_back, same=lambda call: call.arguments["booking"].upper())
    with pytest.raises(AssertionError, match=r"(?i)give_back\('B1'\).*give_back\('b1'\)"):
        hunted(lambda: ticket_shop(as_spelt), [as_meant], arguments={"look": {"booking": "B1"}})
