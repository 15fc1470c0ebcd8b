"""Slips that must fail loudly, and never let something through."""

import json

import pytest

from covo_fsm import Agent, Approve, Deny, ModelSettings, ToolContext, UsageError, public_view, tool
from covo_fsm.policies import AuditHook, BudgetHook, LoggingSink, RetryMiddleware, ToolPermissions
from covo_fsm.stores import MemoryStore
from covo_fsm.testing import ScriptedProvider, call


def pay(euros: int = 500, note: str | None = None) -> str:
    return f"paid {euros}"


def paying(*replies, **options):
    return Agent(ScriptedProvider([call("pay"), "done", *replies]), **options)


async def unchanged(context, call_next):
    return await call_next(context)


async def test_a_guard_sees_the_default_that_the_function_will_get():
    guarded = tool(pay, needs_approval=lambda context: context.arguments["euros"] > 50)
    agent = paying(tools=[guarded], middleware=[unchanged])
    paused = await agent.run("go", session_id="s")
    result = await agent.resume("s", {paused.pending[0].id: Approve()})
    assert result.messages[2].text == "paid 500"


@pytest.mark.parametrize(
    "option", [{"before": lambda c: "deny"}, {"needs_approval": lambda c: None}]
)
async def test_a_guard_with_the_wrong_answer_does_not_let_the_call_run(option):
    with pytest.raises(UsageError, match="return"):
        await Agent(tools=[tool(pay, **option)]).invoke_tool("pay")


@pytest.mark.parametrize("verdict", ["too short", Deny("too short")])
async def test_a_validator_that_returns_its_objection_does_not_accept(verdict):
    with pytest.raises(UsageError, match="raise Deny"):
        await Agent(ScriptedProvider(["x"]), validate_output=lambda _: verdict).run("go")


async def test_an_agent_without_the_tool_does_not_use_up_the_approval():
    agent = paying(tools=[tool(pay, needs_approval=True)])
    paused = await agent.run("go", session_id="s")
    with pytest.raises(UsageError, match="no tool 'pay'"):
        await paying(store=agent.store).resume("s", {paused.pending[0].id: Approve()})
    assert await agent.pending("s") == list(paused.pending)


async def test_the_approver_is_in_the_audit_trail_before_the_tool_starts():
    records, seen = [], []
    spy = tool(lambda: seen.extend(records), name="pay", needs_approval=True)
    agent = paying(tools=[spy], hooks=[AuditHook(records.append)])
    (waiting,) = (await agent.run("go", session_id="s")).pending
    await agent.resume("s", {waiting.id: Approve(by="desk")})
    assert seen[-1]["decisions"] == [{"id": waiting.id, "decision": "approve", "by": "desk"}]


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: Agent(hooks=[ToolPermissions()]), "extensions="),
        (lambda: Agent(extensions=[BudgetHook(max_tokens=1)]), "hooks="),
        (lambda: Agent(middleware=[RetryMiddleware]), "instance"),
        (lambda: Agent(store=MemoryStore), "must be a Store"),
        (lambda: Agent(system_prompt=lambda: "Be brief."), "1 argument"),
        (lambda: AuditHook(LoggingSink), "instance"),
        (lambda: ModelSettings(stop="END"), "list"),
        (lambda: ModelSettings(temperature="0"), "number"),
        (lambda: ToolPermissions({"*": "allow", "pa*": "ask"}), "never apply"),
        (lambda: tool(lambda context: None, name="t"), "ToolContext"),
    ],
)
def test_a_slip_is_named_at_once(make, says):
    with pytest.raises(UsageError, match=says):
        make()


async def test_progress_that_is_nested_too_deep_fails_its_tool_and_not_a_listener():
    async def deep(context: ToolContext):
        context.update(json.loads("[" * 400 + "]" * 400))

    agent = paying(tools=[tool(deep, name="pay")])
    agent.subscribe(lambda event: public_view(event, ["tool_data"]))
    result = await agent.run("go")
    assert (result.output, result.messages[2].is_error) == ("done", True)
