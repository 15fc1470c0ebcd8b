import asyncio

import attrs
import pytest

from covo_fsm import (
    Agent,
    ApprovalRequired,
    Approve,
    BaseLifecycleHook,
    Deny,
    LifecycleChain,
    RunContext,
    RunDenied,
    ToolContext,
    Usage,
    UsageError,
    UserMessage,
    current_run,
    tool,
)
from covo_fsm.hooks.host import Host
from covo_fsm.hooks.lifecycle import PHASE_METHODS
from covo_fsm.sessions.session import Session
from covo_fsm.testing import ScriptedProvider, call
from tests.support import add, outline, record
from tests.tools.helpers import calling, told

ADD = call("add", a=1, b=2)


def hook(**phases):
    """A hook whose methods are these functions of the context."""
    return type("Custom", (), {name: staticmethod(func) for name, func in phases.items()})()


def on_every_phase(func):
    return hook(**{name: lambda context, name=name: func(name, context) for name in PHASE_METHODS})


def deny(context):
    raise Deny("no")


async def test_every_hook_takes_one_context_that_shows_the_run():
    seen, statuses = [], set()

    def note(phase, context):
        assert isinstance(context, RunContext) and context.error is None
        seen.append((phase, context.deps, context.session_id, context.run_id, current_run().run_id))
        statuses.add((phase.startswith("after"), context.status))

    agent = calling(ADD, tools=[add], hooks=[on_every_phase(note)])
    result = await agent.run("go", session_id="s", deps="db")
    assert set(seen) == {
        (phase, "db", "s", result.run_id, result.run_id) for phase in PHASE_METHODS
    }
    assert statuses == {(False, None), (True, "completed")}
    assert current_run() is None


async def test_a_context_follows_the_turn_the_usage_and_the_messages():
    seen = []
    watch = hook(after_turn=lambda c: seen.append((c.turn, c.usage.input_tokens, len(c.messages))))
    model = ScriptedProvider([[ADD, Usage(3)], ["done", Usage(4)]])
    await Agent(model, tools=[add], hooks=[watch]).run("go")
    assert seen == [(1, 3, 3), (2, 7, 4)]


async def test_after_hooks_see_the_error():
    seen, error = [], RuntimeError("down")

    def note(phase, context):
        if context.status == "failed" and context.error is error:
            seen.append(phase)

    with pytest.raises(RuntimeError):
        await Agent(ScriptedProvider([error]), hooks=[on_every_phase(note)]).run("go")
    assert seen == ["after_model_call", "after_turn", "after_agent_run", "after_any_run"]


async def test_state_belongs_to_its_session_and_is_stored_with_the_history():
    seen = []

    def count(context):
        context.state["runs"] = context.state.get("runs", 0) + 1
        seen.append(context.state["runs"])

    first = calling(hooks=[hook(after_any_run=count)])
    second = calling(hooks=[hook(after_any_run=count)], store=first.store)
    for agent, session_id in [(first, "a"), (first, "b"), (second, "a"), (first, None)]:
        await agent.run("go", session_id=session_id)
    assert seen == [1, 1, 2, 1]


async def test_each_kind_of_hook_sees_its_own_additions():
    seen = {}
    watch = hook(
        before_agent_run=lambda c: seen.update(prompt=c.prompt, entry=c.entry),
        after_agent_run=lambda c: seen.update(output=c.result.output),
        before_model_call=lambda c: seen.update(tools=[t.name for t in c.request.tools]),
        check_response=lambda c: seen.update(text=c.response.text),
        before_tool_batch=lambda c: seen.setdefault("calls", []).append(len(c.calls)),
        after_tool_batch=lambda c: seen.update(results=[r.text for r in c.results]),
        after_message_persist=lambda c: seen.setdefault("roles", []).append(c.message.role),
    )
    await calling(ADD, ADD, tools=[add], hooks=[watch]).run("go")
    assert seen == {
        "prompt": "go",
        "entry": "prompt",
        "output": "done",
        "tools": ["add"],
        "text": "done",
        "calls": [2],
        "results": ["3", "3"],
        "roles": ["user", "assistant", "tool", "tool", "assistant"],
    }


async def test_hooks_may_change_the_prompt_the_request_and_the_message():
    def redact(context):
        if context.message.role == "tool":
            context.message = attrs.evolve(context.message, text="hidden")

    change = hook(
        before_agent_run=lambda c: setattr(c, "prompt", "changed"),
        before_model_call=lambda c: setattr(
            c, "request", attrs.evolve(c.request, system_prompt="S")
        ),
        before_message_persist=redact,
    )
    agent = calling(ADD, tools=[add], hooks=[change])
    await agent.run("go", session_id="s")
    request = agent.model.requests[-1]
    assert request.system_prompt == "S"
    for messages in (request.messages, await agent.history("s")):
        assert [message.text for message in messages[:3]] == ["changed", "", "hidden"]


@pytest.mark.parametrize(
    ("phase", "func"),
    [
        ("before_turn", lambda c: False),
        ("before_turn", lambda c: Deny("returned, not raised")),
        ("before_model_call", lambda c: setattr(c, "request", None)),
        (
            "before_model_call",
            lambda c: setattr(c, "request", attrs.evolve(c.request, messages=())),
        ),
        ("before_message_persist", lambda c: setattr(c, "message", "text")),
    ],
)
async def test_a_guard_that_breaks_its_contract_is_named(phase, func):
    def guard(context):
        return func(context)

    guard.__name__ = phase
    agent = calling(hooks=[hook(**{phase: guard})])
    with pytest.raises(UsageError, match=rf"Custom\.{phase}"):
        await agent.run("go")
    assert not agent.model.requests


async def test_parallel_calls_of_one_tool_each_have_their_own_context():
    seen, both = [], asyncio.Barrier(2)

    async def note(context):
        await both.wait()
        seen.append((context.call_id, context.idempotency_key, context.arguments["n"]))

    @tool(before=note, after=note)
    async def echo(n: int, context: ToolContext):
        await note(context)
        return n

    results = await told(calling(call("echo", n=1), call("echo", n=2), tools=[echo]))
    assert {(id, str(n)) for id, _, n in seen} == {(r.call_id, r.text) for r in results}
    assert len(seen) == 6 and len({key for _, key, _ in seen}) == 2


async def test_agent_run_hooks_fire_for_new_input_and_any_run_hooks_for_every_entry():
    seen, calls = [], []

    def note(phase, context):
        if phase.endswith("_run"):
            seen.append(f"{context.entry} {phase}")

    def guard(context):
        calls.append((context.approved, context.idempotency_key))

    guarded = tool(add, needs_approval=True, before=guard)
    agent = calling(ADD, tools=[guarded], hooks=[on_every_phase(note)])
    [pending] = (await agent.run("go", session_id="s")).pending
    await agent.continue_run("s")
    await agent.resume("s", {pending.id: Approve()})
    assert seen == [
        *("prompt before_any_run", "prompt before_agent_run"),
        *("prompt after_agent_run", "prompt after_any_run"),
        *("continue before_any_run", "continue after_any_run"),
        *("resume before_any_run", "resume after_any_run"),
    ]
    assert calls == [(approved, calls[0][1]) for approved in (False, True)]


async def test_replacing_history_fires_no_persist_hook():
    stored, summary = [], UserMessage("summary")

    async def compact(context):
        if context.turn == 1:
            await context.replace_history([summary])

    watch = hook(after_turn=compact, before_message_persist=lambda c: stored.append(c.message))
    agent = Agent(ScriptedProvider([ADD, "done"]), tools=[add], hooks=[watch])
    events = record(agent)
    await agent.run("go")
    assert [e.messages for e in events if e.type == "history_replace"] == [(summary,)]
    assert len(stored) == 4 and summary not in stored


@pytest.mark.parametrize("phase", [name for name in PHASE_METHODS if not name.endswith("_run")])
async def test_a_hook_may_emit_and_steer_from_inside_a_transition(phase):
    def act(context):
        if not context.state:
            context.state["acted"] = True
            context.emit("note", {"n": 1})
            context.steer("and more")

    model = ScriptedProvider([ADD, "done"])
    agent = Agent(model, tools=[add], hooks=[hook(**{phase: act})])
    events = record(agent)
    await agent.run("go")
    assert [(e.name, e.data) for e in events if e.type == "custom"] == [("note", {"n": 1})]
    assert [event.seq for event in events] == list(range(len(events)))
    assert model.requests[-1].messages.count(UserMessage("and more")) == 1


async def test_after_a_failing_after_hook_the_result_is_kept_and_the_tool_ran_once():
    ran = []
    pay = tool(lambda: ran.append(1) or "paid", name="pay", after=lambda context: 1 / 0)
    agent = calling(call("pay"), tools=[pay])
    with pytest.raises(ZeroDivisionError):
        await agent.run("go", session_id="s")
    assert (await agent.continue_run("s")).output == "done"
    assert ran == [1] and agent.model.requests[-1].messages[-1].text == "paid"


@pytest.mark.parametrize("phase", ["before_any_run", "before_turn", "before_model_call"])
async def test_nothing_starts_while_a_slow_guard_decides(phase):
    async def slow(context):
        for _ in range(50):
            await asyncio.sleep(0)
        deny(context)

    agent = calling(ADD, tools=[add], hooks=[hook(**{phase: slow})])
    events = record(agent)
    with pytest.raises(RunDenied, match="no"):
        await agent.run("go")
    assert not agent.model.requests and "message_start" not in outline(events)


@pytest.mark.parametrize("phase", PHASE_METHODS)
async def test_the_base_hook_has_a_no_op_that_may_be_awaited(phase):
    assert await getattr(BaseLifecycleHook(), phase)(None) is None


@pytest.mark.parametrize(
    "name", ["before_turns", "after_tool", "before_tool_call", "check_responses"]
)
def test_a_method_named_like_a_phase_that_is_none_is_an_error(name):
    with pytest.raises(UsageError, match=rf"Custom\.{name} is no phase.*before_turn"):
        Agent(hooks=[hook(**{name: deny})])


@pytest.mark.parametrize("wrong", [BaseLifecycleHook, deny, object(), hook(before_turn=None)])
def test_what_is_no_hook_is_refused(wrong):
    with pytest.raises(UsageError, match=r"is a class|no method for any phase|must be a method"):
        Agent(hooks=[wrong])


def turn_hook(name, log, before=None, after=None):
    def half(mark, error):
        def method(context):
            log.append(f"{mark}{name}")
            if error:
                raise error

        return method

    return hook(before_turn=half("+", before), after_turn=half("-", after))


class Subclassed(LifecycleChain):
    pass


@pytest.mark.parametrize("chain", [LifecycleChain, Subclassed])
@pytest.mark.parametrize("standalone", [True, False])
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({}, "+a +b +c +d -d -c -b -a"),
        ({"before": Deny("no")}, "+a +b +c -b -a"),
        ({"before": KeyError("no")}, "+a +b +c -b -a"),
        ({"after": KeyError("no")}, "+a +b +c +d -d -c -b -a"),
    ],
)
async def test_a_nested_chain_keeps_order_and_pairs(chain, standalone, fault, expected):
    log, raised = [], None
    a, b, d = (turn_hook(name, log) for name in "abd")
    whole = chain([a, chain([b, turn_hook("c", log, **fault)]), d])
    try:
        if standalone:
            context = RunContext(Host(Session(), None, 0))
            await whole.before_turn(context)
            await whole.after_turn(context)
        else:
            await calling(hooks=[whole]).run("go")
    except (Deny, KeyError) as error:
        raised = error.args
    assert " ".join(log) == expected and raised == (("no",) if fault else None)


async def test_a_check_inside_a_subclassed_chain_holds_updates():
    chain = Subclassed([hook(check_response=deny)])
    agent = Agent(ScriptedProvider(["secret"]), hooks=[chain], max_corrections=0)
    events = record(agent)
    with pytest.raises(RunDenied):
        await agent.run("go")
    assert "secret" not in repr(events)


async def test_a_batch_hook_changes_nothing():
    def tamper(context):
        context.calls[0].arguments["a"] = 100

    agent = calling(ADD, tools=[add], hooks=[hook(before_tool_batch=tamper)])
    with pytest.raises(TypeError, match="read-only"):
        await told(agent)


async def test_a_guard_that_is_a_generator_does_not_pass_unrun():
    async def guard(context):
        deny(context)
        yield

    with pytest.raises(UsageError, match="guard"):
        await Agent(tools=[tool(add, before=guard)]).invoke_tool("add", {"a": 1, "b": 2})


@pytest.mark.parametrize("answer", [Deny, ApprovalRequired()])
async def test_a_refusal_that_is_returned_does_not_let_the_call_run(answer):
    agent = Agent(tools=[tool(add, before=lambda context: answer)])
    with pytest.raises(UsageError, match="a guard returns nothing"):
        await agent.invoke_tool("add", {"a": 1, "b": 2})
