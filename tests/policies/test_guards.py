import pytest

from covo_fsm import Agent, ApprovalRequired, Approve, Deny, ReplyRejected, UsageError
from covo_fsm.policies import GuardrailHook, ToolPermissions
from tests.policies.support import ADD, scripted
from tests.support import add, record


def kind(message):
    if "rude" in message.text:
        raise Deny("Be kind.")


async def kind_async(message):
    kind(message)


@pytest.mark.parametrize("hold", [True, False])
@pytest.mark.parametrize("validate", [kind, kind_async])
async def test_a_rejected_reply_is_corrected_and_its_calls_never_run(validate, hold):
    agent = scripted([["rude", ADD], "nice"], GuardrailHook(validate, hold_updates=hold))
    events = record(agent)
    assert [m.text for m in (await agent.run("hi")).messages] == ["hi", "nice"]
    assert "Be kind." in agent.models[0].requests[1].messages[-1].text
    assert ("rude" in repr(events)) == (not hold)
    assert "tool_execution_start" not in [e.type for e in events]


async def test_corrections_are_bounded():
    agent = scripted(lambda _: "rude", GuardrailHook(kind), max_corrections=1)
    with pytest.raises(ReplyRejected, match="Be kind"):
        await agent.run("hi")
    assert len(agent.models[0].requests) == 2


async def test_a_validator_that_returns_false_does_not_let_the_reply_through():
    with pytest.raises(UsageError, match="raise Deny"):
        await scripted(["rude"], GuardrailHook(lambda message: False)).run("hi")


async def small_sums(context):
    return "allow" if context.arguments["a"] < 10 else "deny"


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({}, Deny),
        ({"default": "allow"}, None),
        ({"rules": {"*": "deny", "add": "allow"}}, None),
        ({"rules": {"a*": "ask", "*": "allow"}}, ApprovalRequired),
        ({"rules": {"add": small_sums}}, None),
        ({"default": lambda context: "deny"}, Deny),
        ({"default": lambda context: True}, UsageError),
        ({"default": lambda context: None}, UsageError),
    ],
)
def test_permissions_go_by_name_then_pattern_then_default_also_for_invoke_tool(options, refusal):
    with Agent(tools=[add], extensions=[ToolPermissions(**options)]) as agent:
        if refusal is None:
            assert agent.invoke_tool_sync("add", {"a": 1, "b": 2}) == 3
        else:
            with pytest.raises(refusal):
                agent.invoke_tool_sync("add", {"a": 1, "b": 2})


@pytest.mark.parametrize(("a", "told"), [(5, "7"), (50, "not permitted")])
async def test_ask_pauses_and_an_approval_does_not_override_a_denial(a, told):
    rules = ToolPermissions({"add": lambda c: "ask" if c.arguments["a"] < 10 else "deny"})
    agent = scripted([ADD, "ok"], extensions=[rules])
    paused = await agent.run("hi", session_id="s")
    approval = Approve(arguments={"a": a, "b": 2})
    result = await agent.resume("s", {paused.pending[0].id: approval})
    assert told in result.messages[2].text.splitlines()[-1]


@pytest.mark.parametrize("rules", [{"add": "Allow"}, {"add": True}, {add: "deny"}, ["add"]])
def test_bad_rules_are_refused(rules):
    with pytest.raises(UsageError, match="rule"):
        ToolPermissions(rules)


def test_a_validator_must_be_a_function():
    with pytest.raises(UsageError, match="validate"):
        GuardrailHook("rude")
