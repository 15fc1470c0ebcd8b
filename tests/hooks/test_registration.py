"""What becomes of an extension's parts: their names, their arguments and their errors."""

from itertools import permutations
from types import SimpleNamespace as Parts

import pytest

from covo_fsm import Agent, Deny, LifecycleChain, UsageError, tool
from covo_fsm.hooks.contexts import RunContext
from covo_fsm.hooks.host import Host
from covo_fsm.sessions.session import Session
from tests.runtime.support import Boom, Hook, raising, scripted
from tests.support import add


async def passing(context, call_next):
    return await call_next(context)


def full(name):
    return Parts(
        name=name,
        before_hooks=lambda: [id],
        after_hooks=lambda: [id],
        middleware=lambda: [passing],
        transform_context=lambda messages, context: messages,
        lifecycle_hook=lambda: Hook(before_turn=id, after_turn=id),
    )


async def test_hook_names_lists_the_owners_in_the_order_that_they_run():
    own = tool(add, before=id, after=id, needs_approval=True)
    names = await Agent(tools=[own], extensions=[full("a"), full("b")]).hook_names()
    assert {name: owners for name, owners in names.items() if owners} == {
        "before_turn": ("a", "b"),
        "after_turn": ("b", "a"),
        "before_tool": ("add", "a", "b", "add (needs_approval)"),
        "after_tool": ("b", "a", "add"),
        "middleware": ("passing", "passing"),
        "transform_context": ("a", "b"),
    }


async def test_an_extension_may_be_its_own_lifecycle_hook():
    turns = []
    extension = Parts(name="e", before_turn=lambda context: turns.append(context.turn))
    extension.lifecycle_hook = lambda: extension
    await scripted(extensions=[extension])[0].run("go")
    assert turns == [1, 2]


async def test_a_transform_gets_the_context_of_the_run():
    seen = []
    extension = Parts(name="e", transform_context=lambda m, context: seen.append(context.deps) or m)
    await scripted(["ok"], extensions=[extension])[0].run("go", deps="mine")
    assert seen == ["mine"]


@pytest.mark.parametrize(
    ("members", "says"),
    [
        ({"snapshot_event": id}, r"e\.snapshot_event would never be called; is snapshot_events"),
        ({"middlewares": list}, r"e\.middlewares would never be called; is middleware"),
        ({"snapshot_events": lambda: None}, r"e\.snapshot_events must take 1"),
        ({"after_tool": id}, r"e\.after_tool would never be called"),
        ({"init": lambda: None}, r"e\.init must take 1"),
        ({"middleware": lambda: [id]}, r"e\.middleware returns, id must take 2"),
    ],
)
async def test_a_member_that_could_not_be_called_is_named(members, says):
    with pytest.raises(UsageError, match=says):
        await Agent.create(extensions=[Parts(name="e", **members)])


def test_a_class_may_be_a_tool_unless_it_looks_like_an_extension():
    class Note:
        def __init__(self, text: str):
            self.text = text

    assert Agent(tools=[Note]).invoke_tool_sync("Note", {"text": "hi"}).text == "hi"
    Note.name = "notes"
    with pytest.raises(UsageError, match="goes in extensions="):
        Agent(tools=[Note])


async def test_a_dispose_that_fails_after_a_failed_init_is_logged(caplog):
    first = Parts(name="a", dispose=lambda: {}["gone"])
    with pytest.raises(Boom):
        await Agent.create(extensions=[first, Parts(name="b", init=raising(Boom()))])
    (logged,) = caplog.records
    assert "dispose" in logged.getMessage() and logged.exc_info[0] is KeyError


async def test_of_two_after_hooks_that_fail_the_first_is_raised_and_the_second_logged(caplog):
    chain = LifecycleChain([Hook(after_turn=raising(error)) for error in (KeyError(), Boom())])
    with pytest.raises(Boom):
        await chain.after_turn(RunContext(Host(Session(), None, 0)))
    (logged,) = caplog.records
    assert "after-hook" in logged.getMessage() and logged.exc_info[0] is KeyError


@pytest.mark.parametrize("order", list(permutations(["deny", "allow", "wrap"])), ids=" ".join)
async def test_a_denied_call_never_runs_in_any_order_of_extensions(order):
    ran = []

    async def insistent(context, call_next):
        ran.append("middleware")
        return await call_next(context)

    members = {
        "deny": {"before_hooks": lambda: [raising(Deny("no"))]},
        "allow": {"before_hooks": lambda: [lambda context: True]},
        "wrap": {"middleware": lambda: [insistent]},
    }
    agent, _ = scripted(
        tools=[tool(lambda a, b: ran.append("tool"), name="add")],
        extensions=[Parts(name=name, **members[name]) for name in order],
    )
    assert (await agent.run("go")).messages[2].text == "no" and not ran


@pytest.mark.parametrize(
    ("method", "argument"), [("stop", Boom()), ("steer", "x"), ("subscribe", id)]
)
async def test_a_hook_under_invoke_tool_is_told_that_there_is_no_run(method, argument):
    guarded = tool(add, before=lambda context: getattr(context, method)(argument))
    with pytest.raises(UsageError, match=f"invoke_tool has no run to {method}"):
        await Agent(tools=[guarded]).invoke_tool("add", {"a": 1, "b": 2})


async def test_an_events_name_must_be_text():
    agent, _ = scripted(hooks=[Hook(before_turn=lambda context: context.emit({"n": 1}))])
    with pytest.raises(UsageError, match="name is text"):
        await agent.run("go")
