"""Sessions as data: made, forked and taken back."""

import asyncio
from itertools import count

import pytest

from covo_fsm import (
    Agent,
    AssistantMessage,
    CovoError,
    Deferred,
    Deny,
    File,
    Image,
    InvalidHistory,
    ProviderError,
    Result,
    RunDenied,
    SessionNotFound,
    ToolContext,
    UsageError,
    UserMessage,
)
from covo_fsm.rules import at_most
from covo_fsm.stores import MemoryStore, SQLiteStore
from covo_fsm.testing import ScriptedProvider, call, check_trace
from tests.durable.test_deferred import Dying, paying, stop_at, studio
from tests.flows import test_airline as airline
from tests.flows.support import calls, checkout, moves, replying, shop


def note(context: ToolContext, text: str):
    context.state.setdefault("notes", []).append(text)


async def noted(*texts, **options):
    """Four messages for each text."""
    agent = shop(more=[note], **options)
    for text in texts:
        agent.model.queue.append(call("note", text=text))
        await agent.run(f"Note {text}.", session_id="s", prompt_id=text)
    return agent


async def notes_of(agent, id="s"):
    session = await agent.session(id)
    return len(session.messages), "".join(session.state.get("notes", ()))


@pytest.mark.parametrize("kind", ["memory", "sqlite"])
@pytest.mark.parametrize(
    ("before", "expected"),
    [
        (0, (0, "")),
        (1, (1, "")),
        (3, (3, "a")),
        (4, (4, "a")),
        (-4, (8, "ab")),
        ("b", (4, "a")),
        (12, (12, "abc")),
    ],
)
async def test_messages_and_state_go_back_together(before, expected, kind, tmp_path):
    store = SQLiteStore(tmp_path / "s.db") if kind == "sqlite" else MemoryStore()
    async with await noted(*"abc", store=store) as agent:
        await agent.fork("s", "f", before=before)
        assert (await notes_of(agent, "f"), await notes_of(agent)) == (expected, (12, "abc"))
        await agent.rewind("s", before=before)
        assert await notes_of(agent) == expected
        assert (await agent.play()).output == "done"
    check_trace(agent.events)


async def test_a_fork_and_a_rewound_session_can_be_taken_back_again():
    agent = await noted(*"abc")
    await agent.rewind("s", before=8)
    await agent.play(call("note", text="x"))
    await agent.fork("s", "f")
    for id in ("s", "f"):
        assert await notes_of(agent, id) == (12, "abx")
        await agent.rewind(id, before=8)
        assert await notes_of(agent, id) == (8, "ab")
        await agent.rewind(id, before="b")
        assert await notes_of(agent, id) == (4, "a")


async def test_what_compaction_has_kept_keeps_its_past():
    agent = await noted(*"abcd")
    await agent.replace_history("s", lambda c: [UserMessage("A summary."), *c.messages[8:]])
    for before, expected in ((5, "abc"), (1, "ab"), (0, "")):
        await agent.rewind("s", before=before)
        assert await notes_of(agent) == (before, expected)


async def test_a_prompt_that_is_taken_back_can_be_sent_again():
    agent = await noted(*"ab")
    await agent.rewind("s", before="b")
    assert (await agent.session("s")).prompt_ids == ("a",)
    agent.model.queue.append("Anew.")
    assert (await agent.run("Note b.", session_id="s", prompt_id="b")).output == "Anew."


@pytest.mark.parametrize(
    ("before", "error"),
    [
        (2, "between the call of note and its result"),
        (9, "from -4 to 4"),
        (True, "an index"),
        ("z", "no prompt"),
    ],
)
async def test_a_bad_place_changes_nothing(before, error):
    agent = await noted("a")
    agent.events.clear()
    for work in (agent.rewind("s", before=before), agent.fork("s", "f", before=before)):
        with pytest.raises(UsageError, match=error):
            await work
    assert (await agent.sessions(), await notes_of(agent), agent.events) == (["s"], (4, "a"), [])


async def test_no_session_is_overwritten_or_made_of_nothing():
    agent = await noted("a")
    for work in (agent.fork("s", "s", before=0), agent.create_session("s")):
        with pytest.raises(UsageError, match="exists already"):
            await work
    for work in (agent.fork("none", "f"), agent.rewind("none", before=0)):
        with pytest.raises(SessionNotFound):
            await work
    assert (await agent.sessions(), await notes_of(agent)) == (["s"], (4, "a"))


async def test_a_guard_may_refuse_a_rewind():
    class ReadOnly:
        def before_any_run(self, context):
            if context.entry == "rewind":
                raise Deny

    agent = await noted("a", hooks=[ReadOnly()])
    with pytest.raises(RunDenied):
        await agent.rewind("s", before=0)
    assert await notes_of(agent) == (4, "a")


async def test_what_is_pending_goes_with_its_message_and_is_never_forked():
    agent = studio(asking="pay")
    job, _ = (await agent.play([call("render"), call("pay")])).pending
    with pytest.raises(UsageError, match="render has no result yet"):
        await agent.fork("s", "f")
    await agent.play()
    await agent.fork("s", "f")
    await agent.rewind("s", before=-2)
    assert (await agent.pending("s"), await agent.pending("f")) == ([job], [])
    await agent.rewind("s", before=1)
    (again,) = (await agent.play(call("render"))).pending
    assert again.id != job.id
    with pytest.raises(UsageError, match="not pending"):
        await agent.resume("s", {job.id: Result("stale")})


# The world is not rewound


async def test_rules_keep_what_they_remember():
    agent = shop(rules=[at_most(1, "pay")])
    await agent.play(*calls("pay"))
    await agent.fork("s", "f", before=0)
    await agent.rewind("s", before=0)
    for id in ("s", "f"):
        await agent.play(*calls("pay"), session_id=id)
    assert agent.ran == ["pay"]


def with_a_way_back(tools):
    flow = checkout(tools)
    flow.handoff("complaints", "quoted", "The complaint is settled.")
    flow.edge("complaints", "done", signal="closed")
    return flow


@pytest.mark.parametrize(
    ("played", "before", "stage"),
    [
        ("verify", 0, "quoted"),
        ("verify transfer_to_complaints", 0, "quoted"),
        ("verify transfer_to_complaints", 5, "complaints"),
        ("verify transfer_to_complaints transfer_to_quoted", 5, "complaints"),
        ("verify transfer_to_complaints transfer_to_quoted", 3, "quoted"),
        ("verify transfer_to_complaints transfer_to_quoted pay", 5, "paying"),
        ("verify transfer_to_complaints closed", 0, "done"),
    ],
)
async def test_the_stage_goes_back_only_over_the_latest_handoffs(played, before, stage):
    agent = shop(flow=with_a_way_back)
    await agent.play(*(call(name) for name in played.split() if name != "closed"))
    if "closed" in played:
        await agent.signal("s", "closed")
    await agent.fork("s", "whole")
    await agent.fork("whole", "f", before=before)
    assert (await agent.rewind("s", before=before)).stage == stage == moves(agent)[-1][0]
    assert (await agent.session("f")).stage == stage == (await agent.session("s")).stage


@pytest.mark.parametrize("is_late", [False, True])
async def test_a_call_that_is_taken_back_with_no_result_is_unknown(is_late):
    agent = paying([])
    await agent.play(call("pay"))
    if is_late:
        await agent.play()
    await agent.fork("s", "f", before=0)
    await agent.rewind("s", before=0)
    assert [(await agent.session(id)).stage for id in "sf"] == ["review", "review"]


@pytest.mark.parametrize("fault", ["crash", "cancel"])
async def test_a_rewind_is_whole_or_not_at_all(fault):
    for moment in count():
        agent = await noted(*"ab", store=(store := Dying()))
        store.dies_at = moment if fault == "crash" else None
        stop_at(agent, moment if fault == "cancel" else -1)
        work = agent.rewind("s", before=4), agent.fork("s", "f", before=4)
        outcomes = [(await asyncio.gather(each, return_exceptions=True))[0] for each in work]
        assert await notes_of(agent) in ((4, "a"), (8, "ab"))
        assert await notes_of(agent, "f") in ((4, "a"), (0, ""))
        if not any(isinstance(each, CovoError) for each in outcomes):
            break
    assert moment > 0


# Making a session


async def test_a_session_can_begin_with_messages_and_state():
    agent, messages = shop(more=[note]), [UserMessage("Hi."), AssistantMessage("Hello.")]
    await agent.create_session("s", messages=messages, state={"notes": ["a"]})
    await agent.play(call("note", text="b"))
    assert await notes_of(agent) == (6, "ab")
    await agent.rewind("s", before=1)
    assert await notes_of(agent) == (1, "a")
    with pytest.raises(UsageError, match="not JSON"):
        await agent.create_session("t", state={"set": {1}})
    assert await agent.sessions() == ["s"]


def asks(id, arguments="{}"):
    function = {"name": "look", "arguments": arguments}
    return {"role": "assistant", "content": None, "tool_calls": [{"id": id, "function": function}]}


async def test_a_conversation_in_chat_form():
    parts = [
        {"type": "text", "text": "Look."},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,cG5n"}},
        {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}},
        {
            "type": "file",
            "file": {"file_data": "data:application/pdf;base64,cGRm", "filename": "a"},
        },
    ]
    chat = [
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": parts},
        asks("same", '{"x": 1}'),
        {"role": "tool", "tool_call_id": "same", "content": "One."},
        asks("same", "{"),
        {"role": "tool", "tool_call_id": "same", "content": [{"type": "text", "text": "Two."}]},
        {"role": "assistant", "function_call": {"name": "old", "arguments": ""}},
        {"role": "function", "name": "old", "content": "Three."},
        {"role": "developer", "content": "Be brief."},
        {"role": "assistant", "content": None, "refusal": "No."},
    ]
    await (agent := Agent(replying())).create_session("s", messages=chat)
    history = await agent.history("s")
    assert history[0].parts[1:] == (
        Image(b"png", "image/png"),
        Image(url="https://example.com/a.png"),
        File(b"pdf", "application/pdf", name="a"),
    )
    assert [m.text for m in history if m.text] == [
        "Look.",
        "One.",
        "Two.",
        "Three.",
        "[Be brief.]",
        "No.",
    ]
    assert history[1].tool_calls[0].arguments == {"x": 1} and history[3].tool_calls[0].malformed
    assert (await agent.run("Go on.", session_id="s")).output == "done"


@pytest.mark.parametrize(
    ("chat", "error"),
    [
        ("Hello", "a list of messages"),
        (["Hello"], "message 0 .* expected a dict"),
        ([{"content": "Hi."}], "no 'role'"),
        ([{"role": "robot", "content": "Hi."}], "'robot' is unknown"),
        ([{"role": "assistant", "text": "Hi."}], "no 'content'"),
        (
            [{"role": "user", "content": [{"type": "file", "file": {"file_id": "f"}}]}],
            "cannot be imported",
        ),
        ([{"role": "tool", "tool_call_id": "a", "content": ""}], "follows no open call"),
        ([asks("a"), {"role": "user", "content": "Hi."}], "has no result"),
    ],
)
async def test_what_is_no_conversation_is_refused(chat, error):
    with pytest.raises(InvalidHistory, match=error):
        await (agent := Agent()).create_session("s", messages=chat)
    assert await agent.sessions() == []


async def test_real_conversations_whose_ids_repeat():
    agent = Agent()
    for number, steps in enumerate(airline.conversations()):
        chat = []
        for step in steps:
            role = "user" if "user" in step else "assistant"
            chat.append({"role": role, "content": step[role]})
            if "tool" in step:
                function = {"name": step["tool"], "arguments": step["arguments"]}
                chat[-1]["tool_calls"] = [{"id": step["id"], "function": function}]
                chat.append({"role": "tool", "tool_call_id": step["id"], "content": step["result"]})
        await agent.create_session(str(number), messages=chat)
        history = await agent.history(str(number))
        assert [m.text for m in history] == [each["content"] or "" for each in chat]


async def test_what_a_model_refuses_stays_left_out_but_the_latest_prompt_never_is():
    def reply(request):
        is_refused = any(message.text == "Bad" for message in request.messages)
        return ProviderError("refused", status_code=400) if is_refused else "Fine."

    agent = Agent(ScriptedProvider(reply))
    with pytest.raises(ProviderError):
        await agent.run("Bad", session_id="s")
    await agent.run("One", session_id="s")
    await agent.run("Two", session_id="s")
    await agent.fork("s", "fork")
    await agent.rewind("s", before=3)
    for id in ("s", "fork"):
        assert (await agent.run("Three", session_id=id)).output == "Fine."
    await agent.rewind("s", before=1)
    with pytest.raises(ProviderError):
        await agent.continue_run("s")


@pytest.mark.parametrize("phase", ["before_any_run", "before_agent_run", "before_message_persist"])
async def test_nothing_is_taken_back_for_a_prompt_that_a_guard_refuses(phase):
    def moderate(self, context):
        if "rude" in str(getattr(context, "message", None) or context.prompt):
            raise Deny("no")

    agent = Agent(ScriptedProvider(["Hello."]), hooks=[type("Moderator", (), {phase: moderate})()])
    before = (await agent.run("Hi.", session_id="s")).messages
    with pytest.raises(RunDenied):
        await agent.rewind("s", before=0, for_prompt="rude")
    assert (await agent.session("s")).messages == before
    assert (await agent.rewind("s", before=0, for_prompt="kind")).messages == ()


async def overtaken_job():
    def export() -> str:
        raise Deferred()

    def reply(request):
        return call("export") if len(request.messages) == 1 else "ok"

    agent = Agent(ScriptedProvider(reply), tools=[export])
    [job] = (await agent.run("Export it.", session_id="s")).pending
    await agent.run("Any news?", session_id="s")
    return agent, job


async def test_the_result_of_a_job_is_not_taken_back_without_its_call():
    agent, job = await overtaken_job()
    await agent.resume("s", {job.id: Result("the file")})
    for _ in range(2):
        await agent.rewind("s", before=4)
        result = await agent.continue_run("s")
        assert ["the file" in each.text for each in result.messages[3:]] == [False, True, False]
    await agent.rewind("s", before=0)
    assert "the file" not in str((await agent.run("Hi.", session_id="s")).messages)


async def test_a_fork_is_told_that_a_job_will_not_report_to_it():
    agent, _ = await overtaken_job()
    await agent.fork("s", "copy")
    assert "outcome unknown" in (await agent.run("Well?", session_id="copy")).messages[-3].text


async def test_a_hook_finds_at_the_end_of_a_rewind_what_it_noted_at_the_start():
    class Timer:
        def before_any_run(self, context):
            context.state["began"] = 1

        def after_any_run(self, context):
            del context.state["began"]

    agent = Agent(ScriptedProvider(["Hello."]), hooks=[Timer()])
    await agent.create_session("s", messages=[UserMessage("Hi.")])
    assert (await agent.rewind("s", before=0)).state == {}
