"""What a person approved is what runs, and nothing else."""

import asyncio
from dataclasses import make_dataclass

import pydantic
import pytest
from attrs import evolve

from covo_fsm import (
    Agent,
    ApprovalRequired,
    Approve,
    CovoError,
    Deny,
    Reject,
    RunCancelled,
    ToolContext,
    UsageError,
    tool,
)
from covo_fsm.policies import ToolPermissions
from covo_fsm.testing import ScriptedProvider, call, check_trace
from tests.runtime.support import Hook, of_type
from tests.support import record
from tests.test_subagent import above, relaying

REFUNDS = [call("refund", order="A"), call("refund", order="B")]


def asking_once(*calls):
    return ScriptedProvider(lambda r: list(calls) if r.messages[-1].role == "user" else "done")


def refunder(ran, **options):
    def refund(order: str) -> str:
        ran.append(order)
        return "refunded"

    return tool(refund, **options)


async def test_deciding_one_call_with_other_deps_does_not_run_another(store):
    refund = refunder(ran := [], needs_approval=lambda context: context.deps == "customer")
    agent = Agent(asking_once(*REFUNDS), tools=[refund], store=store)
    a, b = (await agent.run("Go.", session_id="s", deps="customer")).pending
    result = await agent.resume("s", {a.id: Reject()}, deps="staff")
    assert (result.pending, ran) == ((b,), [])


@pytest.mark.parametrize("entry", ["resume", "continue_run"])
async def test_a_pending_call_stays_so_after_a_deploy_that_no_longer_asks(store, entry):
    ran = []
    before = Agent(asking_once(*REFUNDS), tools=[refunder(ran, needs_approval=True)], store=store)
    paused = await before.run("Go.", session_id="s")
    after = Agent(before.model, tools=[refunder(ran)], store=store)
    assert ((await getattr(after, entry)("s")).pending, ran) == (paused.pending, [])
    await after.resume("s", {each.id: Approve() for each in paused.pending})
    assert ran == ["A", "B"]


def gained_a_parameter(ran):
    def refund(order: str, why: str) -> str:
        ran.append(order)

    return [refund]


@pytest.mark.parametrize(
    ("tools", "deps", "cause"),
    [
        (lambda ran: [refunder(ran)], None, "pass deps= again"),
        (lambda ran: [], "shop", "no tool 'refund'"),
        (gained_a_parameter, "shop", "'why' is a required"),
        (lambda ran: [refunder(ran, enabled=False)], "shop", "cannot run"),
    ],
    ids=["no deps", "no tool", "another parameter", "disabled"],
)
@pytest.mark.parametrize("below", [False, True], ids=["own", "a sub-agent's"])
async def test_an_approval_is_not_spent_on_a_call_that_cannot_run(store, tools, deps, cause, below):
    def deployed(tools):
        agent = Agent(asking_once(REFUNDS[0]), tools=tools, store=store)
        above = Agent(
            asking_once(call("ask", prompt="Go.")), tools=[agent.as_tool("ask", "")], store=store
        )
        return above if below else agent

    before = deployed([refunder(ran := [], needs_approval=True)])
    [waiting] = (await before.run("Go.", session_id="s", deps="shop")).pending
    after = deployed(tools(ran))
    with pytest.raises(CovoError, match=cause):
        await after.resume("s", {waiting.id: Approve()}, deps=deps)
    assert (await after.pending("s"), ran) == ([waiting], [])
    assert (await after.resume("s", {waiting.id: Reject()}, deps=deps)).output == "done"
    assert ran == []


@pytest.mark.parametrize("edit", [None, {"order": "B"}])
async def test_the_defaults_that_were_shown_are_the_ones_that_run(store, edit):
    ran = []

    def deployed(default):
        @tool(needs_approval=True)
        def refund(order: str, euros: int = default, to: str | None = None) -> None:
            ran.append((order, euros, to))

        return Agent(asking_once(REFUNDS[0]), tools=[refund], store=store)

    await deployed(10).run("Go.", session_id="s")
    [waiting] = await deployed(900).pending("s")
    assert waiting.arguments == {"order": "A", "euros": 10, "to": None}
    await deployed(900).resume("s", {waiting.id: Approve(edit)})
    assert ran == [("B" if edit else "A", 10, None)]


async def test_a_shown_null_does_not_take_a_later_default(store):
    ran = []

    def old(order: str, euros: int | None = None) -> None: ...

    def new(order: str, euros: int = 900) -> None:
        ran.append(euros)

    before, after = (
        Agent(
            asking_once(REFUNDS[0]),
            tools=[tool(f, name="refund", needs_approval=True)],
            store=store,
        )
        for f in (old, new)
    )
    [waiting] = (await before.run("Go.", session_id="s")).pending
    with pytest.raises(CovoError, match="euros"):
        await after.resume("s", {waiting.id: Approve()})
    assert ran == []


def ask_unless_approved(context):
    if not context.approved:
        raise ApprovalRequired


@pytest.mark.parametrize("bad", [call("nothing"), call("refund", order=[1])])
async def test_an_invalid_call_is_never_pending(store, bad):
    hook = Hook(before_tool_batch=ask_unless_approved)
    agent = Agent(
        asking_once(bad, REFUNDS[0]), tools=[refunder(ran := [])], hooks=[hook], store=store
    )
    [waiting] = (await agent.run("Go.", session_id="s")).pending
    assert (await agent.resume("s", {waiting.id: Approve()})).output == "done"
    assert ran == ["A"]


def database(ran, is_async, **options):
    def backup() -> None:
        ran.append("backup")

    def migrate() -> None:
        ran.append("migrate")

    async def backup_async() -> None:
        backup()

    async def migrate_async() -> None:
        migrate()

    first, second = (backup_async, migrate_async) if is_async else (backup, migrate)
    return [
        tool(first, name="backup", needs_approval=True),
        tool(second, name="migrate", **options),
    ]


@pytest.mark.parametrize(("is_async", "limit"), [(True, 1), (False, 32)])
@pytest.mark.parametrize(("decision", "expected"), [(Approve(), ["backup"]), (Reject(), [])])
async def test_a_call_waits_its_turn_behind_a_pending_one(
    store, is_async, limit, decision, expected
):
    model, tools = asking_once(call("backup"), call("migrate")), database(ran := [], is_async)
    agent = Agent(model, tools=tools, max_parallel_tools=limit, store=store)
    events = record(agent)
    [waiting] = (await agent.run("Go.", session_id="s")).pending
    assert [each.reason for each in of_type(events, "tool_skipped")] == ["pending", "held"]
    assert ((await agent.resume("s")).pending, ran) == ((waiting,), [])
    assert (await agent.resume("s", {waiting.id: decision})).output == "done"
    assert ran == [*expected, "migrate"]
    check_trace(events)


async def test_a_new_prompt_tells_the_model_that_a_held_call_did_not_run(store):
    model = ScriptedProvider([[call("backup"), call("migrate")], "ok"])
    agent = Agent(model, tools=database(ran := [], False), store=store)
    await agent.run("Go.", session_id="s")
    result = await agent.run("Never mind.", session_id="s")
    assert ran == [] and all("not run" in m.text for m in result.messages if m.role == "tool")


async def test_a_call_approved_out_of_order_waits_and_is_not_asked_about_again(store):
    agent = Agent(
        asking_once(*REFUNDS), tools=[refunder(ran := [], needs_approval=True)], store=store
    )
    a, b = (await agent.run("Go.", session_id="s")).pending
    assert ((await agent.resume("s", {b.id: Approve(by="desk")})).pending, ran) == ((a,), [])
    result = await agent.resume("s", {a.id: Approve()})
    assert ran == ["A", "B"] and result.messages[-2].decided_by == "desk"


async def test_calls_in_order_are_asked_about_together_and_no_guard_leaves_an_early_mark():
    def once(context):
        if context.state.get("migrated"):
            raise Deny("Twice.")
        context.state["migrated"] = True

    _, migrate = database(ran := [], False, before=once)
    rules = ToolPermissions({"refund": "ask", "migrate": "allow"})
    model = asking_once(REFUNDS[0], call("migrate"), REFUNDS[1])
    agent = Agent(model, tools=[refunder(ran), migrate], extensions=[rules])
    a, b = (await agent.run("Go.", session_id="s")).pending
    await agent.resume("s", {a.id: Approve(), b.id: Approve()})
    assert ran == ["A", "migrate", "B"]


async def test_the_call_that_a_persist_hook_stored_is_the_one_that_runs(store):
    def edit(context):
        if calls := getattr(context.message, "tool_calls", ()):
            edited = [evolve(each, arguments={"order": "stored"}) for each in calls]
            context.message = evolve(context.message, tool_calls=edited)

    hook = Hook(before_message_persist=edit)
    agent = Agent(asking_once(REFUNDS[0]), tools=[refunder(ran := [])], hooks=[hook], store=store)
    result = await agent.run("Go.", session_id="s")
    assert ran == [result.messages[1].tool_calls[0].arguments["order"]] == ["stored"]


@pytest.mark.parametrize("by", ["guard", "middleware"])
async def test_state_is_committed_before_the_tool_starts(store, by):
    def mark(context):
        context.state["charged"] = True

    async def marking(context, call_next):
        mark(context)
        return await call_next(context)

    async def charge(context: ToolContext) -> dict:
        return (await agent.session("s")).state

    tools = [tool(charge, before=mark if by == "guard" else ())]
    middleware = [marking] if by == "middleware" else []
    agent = Agent(asking_once(call("charge")), tools=tools, middleware=middleware, store=store)
    assert (await agent.run("Go.", session_id="s")).messages[2].text == '{"charged":true}'


async def test_decisions_can_be_checked_without_acting_on_them(store):
    agent = Agent(
        asking_once(REFUNDS[0]), tools=[refunder(ran := [], needs_approval=True)], store=store
    )
    [waiting] = (await agent.run("Go.", session_id="s")).pending
    await agent.check_decisions("s", {waiting.id: Approve({"order": "B"})})
    with pytest.raises(UsageError, match="not pending"):
        await agent.check_decisions("s", {"other": Approve()})
    assert (await agent.pending("s"), ran) == ([waiting], [])


async def test_the_start_of_a_resume_tells_what_was_decided(store):
    agent = Agent(asking_once(*REFUNDS), tools=[refunder([], needs_approval=True)], store=store)
    a, b = (await agent.run("Go.", session_id="s")).pending
    events, decisions = record(agent), {a.id: Approve({"order": "C"}, "Ann"), b.id: Reject("No.")}
    await agent.resume("s", decisions)
    assert events[0].decisions == decisions


async def test_a_batch_guard_sees_arguments_as_the_tool_will():
    def refund(orders: list[str], euros: int, note: str = "none") -> None: ...

    seen = []
    hook = Hook(before_tool_batch=lambda context: seen.append(context.calls[0].arguments))
    model = asking_once(call("refund", orders='["VIP"]', euros="80"))
    await Agent(model, tools=[refund], hooks=[hook]).run("Go.")
    assert seen == [{"orders": ["VIP"], "euros": 80, "note": "none"}]


@pytest.mark.parametrize("kind", ["dataclass", "pydantic"])
async def test_a_default_inside_an_argument_is_shown_and_is_what_runs(store, kind):
    def deployed(default):
        if kind == "pydantic":
            order = pydantic.create_model("Order", id=(str, ...), euros=(int, default))
        else:
            order = make_dataclass("Order", [("id", str), ("euros", int, default)])

        @tool(needs_approval=True)
        def pay(orders: list[order]) -> None:
            ran.append(orders[0].euros)

        return Agent(asking_once(call("pay", orders=[{"id": "A"}])), tools=[pay], store=store)

    ran = []
    [waiting] = (await deployed(5).run("Go.", session_id="s")).pending
    assert waiting.arguments == {"orders": [{"id": "A", "euros": 5}]}
    await deployed(500).resume("s", {waiting.id: Approve()})
    assert ran == [5]


@pytest.mark.parametrize("levels", [1, 2])
@pytest.mark.parametrize("ending", ["cancel", "crash"])
async def test_a_sub_agents_undecided_call_outlasts_a_stop_or_a_crash(store, levels, ending):
    @tool(needs_approval=True, parallel=False)
    async def refund(order: str) -> str:
        ran.append(order)
        if order == "B":
            saved.append(await agent.export_session("s"))
            run.cancel()
            await asyncio.sleep(600)
        return f"refunded {order}"

    ran, saved = [], []
    child = Agent(relaying(*REFUNDS, call("refund", order="C")), tools=[refund])
    agent = above(child, levels, store=store)
    a, b, c = (await agent.run("Go.", session_id="s")).pending
    run = await agent.start(session_id="s", decisions={a.id: Approve(), b.id: Approve()})
    with pytest.raises(RunCancelled):
        await run.result()
    if ending == "crash":
        await agent.delete_session("s")
        await agent.import_session("s", saved[0])
    assert await agent.pending("s") == [c]
    first, second, third = (await agent.resume("s", {c.id: Approve()})).output.split(" | ")
    assert (first, third, ran) == ("refunded A", "refunded C", ["A", "B", "C"])
    assert "outcome unknown" in second
