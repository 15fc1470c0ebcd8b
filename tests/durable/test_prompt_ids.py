import pytest

from covo_fsm import Agent, PromptOutdated, ProviderError, UsageError, UserMessage, tool
from covo_fsm.testing import ScriptedProvider, call


def texts(result):
    return [message.text for message in result.messages]


async def test_a_prompt_sent_again_goes_on_and_then_gives_the_same_answer():
    agent = Agent(ScriptedProvider([ProviderError("down"), "answer"]))
    with pytest.raises(ProviderError):
        await agent.run("question", session_id="s", prompt_id="1")
    for _ in range(2):
        assert texts(await agent.run("question", session_id="s", prompt_id="1")) == [
            "question",
            "answer",
        ]


@pytest.mark.parametrize("later", ["2", None])
async def test_an_old_prompt_does_not_get_a_later_answer_even_after_compaction(later):
    agent = Agent(ScriptedProvider(["one", "two"]))
    await agent.run("first", session_id="s", prompt_id="1")
    await agent.run("second", session_id="s", prompt_id=later)
    await agent.replace_history("s", lambda context: [UserMessage("summary")])
    with pytest.raises(UsageError, match="later ones followed"):
        await agent.run("first", session_id="s", prompt_id="1")
    assert (await agent.session("s")).prompt_ids == tuple(filter(None, ["1", later]))


async def test_the_id_belongs_to_the_prompt_and_not_to_steering_that_was_stored_instead():
    class RefuseOnce:
        armed = True

        def before_agent_run(self, context):
            if self.armed:
                context.steer("aside")

        def before_message_persist(self, context):
            if self.armed and context.message.text == "question":
                self.armed = False
                raise OSError("not now")

    agent = Agent(ScriptedProvider(["answer"]), hooks=[RefuseOnce()])
    with pytest.raises(OSError, match="not now"):
        await agent.run("question", session_id="s", prompt_id="1")
    result = await agent.run("question", session_id="s", prompt_id="1")
    assert texts(result) == ["aside", "question", "answer"]


@pytest.mark.parametrize("options", [{"prompt_id": "1"}, {"prompt_id": 1, "session_id": "s"}])
async def test_a_prompt_id_is_text_and_needs_a_session(options):
    with pytest.raises(UsageError, match="prompt_id"):
        await Agent(ScriptedProvider([])).run("question", **options)


async def answered(*prompt_ids):
    agent = Agent(ScriptedProvider(lambda request: f"answer to {request.messages[-1].text}"))
    for id in prompt_ids:
        await agent.run(id, session_id="s", prompt_id=id)
    return agent


async def test_a_fork_knows_the_ids_of_prompts_that_were_compacted_away():
    agent = await answered("1", "2", "3")
    await agent.replace_history("s", lambda context: context.messages[-2:])
    await agent.fork("s", "copy")
    assert (await agent.session("copy")).prompt_ids == ("1", "2", "3")
    with pytest.raises(PromptOutdated):
        await agent.run("1", session_id="copy", prompt_id="1")
    assert (await agent.run("3", session_id="copy", prompt_id="3")).output == "answer to 3"


async def test_a_prompt_that_was_removed_does_not_get_the_answer_before_its_own():
    agent = await answered("1", "2")
    await agent.replace_history("s", lambda context: context.messages[:2])
    with pytest.raises(PromptOutdated):
        await agent.run("2", session_id="s", prompt_id="2")


async def test_nor_does_one_that_was_imported_and_then_taken_back():
    agent = await answered("1", "2")
    await agent.import_session("copy", await agent.export_session("s"))
    await agent.rewind("copy", before=2)
    with pytest.raises(PromptOutdated):
        await agent.run("2", session_id="copy", prompt_id="2")


@pytest.mark.parametrize(
    "edit", [lambda old: [UserMessage("summary"), old[-1]], lambda old: old[2:3]]
)
async def test_a_prompt_keeps_its_id_while_it_or_its_answer_stays(edit):
    agent = await answered("1", "2")
    await agent.replace_history("s", lambda context: edit(context.messages))
    assert (await agent.run("2", session_id="s", prompt_id="2")).output == "answer to 2"


def ending_with(value, **options):
    def finish():
        """End the run."""
        return value

    return Agent(
        ScriptedProvider([call("finish"), "[]"]), tools=[tool(finish, ends_run=True)], **options
    )


@pytest.mark.parametrize("value", ["123", 123, "null", None, '{"a":1}', {"a": 1}])
async def test_the_value_of_a_tool_that_ends_the_run_is_the_same_the_second_time(value):
    agent = ending_with(value)
    for _ in range(2):
        assert (await agent.run("go", session_id="s", prompt_id="1")).output == value


async def test_a_value_that_was_cut_never_passes_for_the_output(monkeypatch):
    monkeypatch.setattr("covo_fsm.tools.results.MAX_VALUES", 3)
    agent = ending_with(list("abcde"))
    assert (await agent.run("go", session_id="s", prompt_id="1")).output == list("abcde")
    with pytest.raises(UsageError, match="over the size limit"):
        await agent.run("go", session_id="s", prompt_id="1")

    typed = ending_with(list("abcde"), output_type=list[str])
    assert (await typed.run("go")).output == []
    assert "over the size limit" in typed.model.requests[-1].messages[-1].text
