"""Whatever was stored, a later ordinary prompt can succeed. Only requests leave things out."""

from contextlib import suppress
from types import SimpleNamespace

import pytest
from attrs import evolve
from hypothesis import given
from hypothesis import strategies as st

from covo_fsm import (
    Agent,
    AssistantMessage,
    ContextOverflow,
    CutReply,
    EmptyReply,
    File,
    Image,
    ProviderError,
    Refusal,
    ToolCall,
    ToolResult,
    UnsupportedContent,
    Usage,
    UserMessage,
)
from covo_fsm.messages import Native
from covo_fsm.providers import Finish
from covo_fsm.sessions import HistoryRecord
from covo_fsm.stores import MemoryStore
from covo_fsm.testing import ScriptedProvider, call
from covo_fsm.testing.strategies import histories
from tests.durable.support import require_valid
from tests.runtime.support import of_type, scripted, texts
from tests.support import record

WINDOW = 2048
BAD = Image(b"corrupt", "image/png", name="bad.png")
GOOD = Image(b"fine", "image/png", name="good.png")


def tokens(request):
    calls = [each for m in request.messages for each in getattr(m, "tool_calls", ())]
    arguments = sum(len(str(each.arguments)) // 3 for each in calls)
    return arguments + sum(len(message.text) // 3 + 5 for message in request.messages)


def attached(request):
    parts = (getattr(m, "parts", None) or getattr(m, "attachments", ()) for m in request.messages)
    return [part for each in parts for part in each if not isinstance(part, str)]


def small(answer=lambda request: "ok", says_how_much=False):
    """A model with a small window."""

    def reply(request):
        require_valid(request.messages)
        if (size := tokens(request)) <= WINDOW:
            return answer(request)
        sizes = f"{size} tokens > {WINDOW} maximum" if says_how_much else "too long"
        return ContextOverflow(sizes, status_code=400)

    return ScriptedProvider(reply)


def reading(request):
    return call("read") if request.messages[-1].text.startswith("Read") else "ok"


def left_out(events):
    return [event.data for event in of_type(events, "custom") if event.name == "covo_fsm.left_out"]


@pytest.mark.parametrize("says_how_much", [True, False])
@pytest.mark.parametrize("size", [20_000, 2**20, 30 * 2**20])
async def test_a_run_goes_on_with_the_head_and_tail_of_a_result_that_overflows(size, says_how_much):
    text = f"HEAD{'x' * size}TAIL"

    def read() -> str:
        return text

    agent = Agent(small(reading, says_how_much), tools=[read])
    events, requests = record(agent), agent.model.requests
    result = await agent.run("Read it.", session_id="s")
    sent = requests[-1].messages[-1].text
    assert sent.startswith("HEADxxxx") and sent.endswith("xxxxTAIL") and "left out" in sent
    assert result.output == "ok" and len(requests) <= (3 if says_how_much else 7)
    assert left_out(events)[-1]["for_lack_of_room"]

    requests.clear()
    assert (await agent.run("Thanks.", session_id="s")).output == "ok"
    assert len(requests) == 1 and requests[0].messages[0].text == "Read it."
    assert (await agent.history("s"))[2].text == text


async def test_the_oldest_results_go_first_and_then_the_oldest_turns():
    def read() -> str:
        return "r" * 900

    agent = Agent(small(reading), tools=[read])
    stages = []
    for number in range(60):
        await agent.run(f"Read {number}. {'p' * 100}", session_id="s")
        sent = texts(agent.model.requests[-1].messages)
        assert sent[-1] == "r" * 900
        has_all_prompts = sum(text.startswith("Read") for text in sent) == number + 1
        stages.append((sent.count("r" * 900) == number + 1, has_all_prompts))
    assert list(dict.fromkeys(stages)) == [(True, True), (False, True), (False, False)]
    assert "left out" in sent[0] and len(agent.model.requests) < 2 * 60 + 20
    assert len(await agent.history("s")) == 4 * 60


async def test_the_task_outlasts_the_steps_that_were_taken_for_it():
    def step(request):
        return "ok" if len(agent.model.requests) > 40 else ["t" * 600, call("add", a=1, b=2)]

    agent, _ = scripted()
    agent = Agent(small(step), tools=agent.config.tools)
    assert (await agent.run("The task.")).output == "ok"
    assert all(request.messages[0].text == "The task." for request in agent.model.requests)


async def test_a_prompt_that_cannot_fit_alone_fails_and_the_next_one_works():
    agent = Agent(small())
    await agent.run("My name is Ada.", session_id="s")
    with pytest.raises(ContextOverflow):
        await agent.run("x" * 100_000, session_id="s")
    assert (await agent.run("Who am I?", session_id="s")).output == "ok"
    first, _, cut, last = texts(agent.model.requests[-1].messages)
    assert (first, last) == ("My name is Ada.", "Who am I?") and "left out" in cut


async def test_a_reply_that_the_window_cuts_is_asked_for_again_with_more_room():
    def answer(request):
        if (size := tokens(request)) > WINDOW - 300:
            return ["half", Usage(size, WINDOW - size), Finish("length")]
        return "a" * 200

    agent = Agent(small(answer))
    for _ in range(40):
        assert (await agent.run("p" * 200, session_id="s")).output == "a" * 200


async def test_a_reply_that_its_own_limit_cuts_is_not_asked_for_again():
    agent, _ = scripted(["ok", ["half", Usage(1500, 100), Finish("length")]])
    await agent.run("x" * 5000, session_id="s")
    with pytest.raises(CutReply):
        await agent.run("Go on.", session_id="s")


async def test_a_larger_model_in_the_list_gets_the_whole_conversation():
    large = ScriptedProvider(["whole"])
    large.name = "large"
    history = [UserMessage("x" * 20_000), AssistantMessage("ok")]
    assert (await Agent([small(), large]).run("Go.", history=history)).output == "whole"
    assert list(large.requests[0].messages[:2]) == history


@given(histories(), st.integers(1, 400), st.data())
async def test_any_history_is_made_to_fit(history, scale, data):
    history = [
        evolve(m, text=m.text * scale * data.draw(st.integers(1, 9))) if m.role != "user" else m
        for m in history
    ]
    agent = Agent(small())
    result = await agent.run("The prompt.", history=history)
    assert list(result.messages[:-2]) == history
    assert agent.model.requests[-1].messages[-1].text == "The prompt."


def picky(is_bad, refusal):
    return ScriptedProvider(lambda request: refusal() if is_bad(request) else "ok")


REFUSALS = {
    "400": lambda: ProviderError("invalid input", status_code=400),
    "refusal": lambda: Refusal("blocked"),
    "filter": lambda: ["half", Finish("filter")],
}


@pytest.mark.parametrize("refusal", REFUSALS.values(), ids=REFUSALS)
@pytest.mark.parametrize("bad", ["forbidden words", ["Look.", BAD]], ids=["text", "image"])
async def test_a_refused_prompt_fails_its_own_run_alone(bad, refusal):
    def is_bad(request):
        return BAD in attached(request) or "forbidden words" in texts(request.messages)

    store = MemoryStore()
    agent = Agent(picky(is_bad, refusal), store=store)
    await agent.run(["Keep this.", GOOD], session_id="s")
    with pytest.raises(ProviderError):
        await agent.run(bad, session_id="s")
    events = record(agent)
    assert (await agent.run("Hello.", session_id="s")).output == "ok"
    assert left_out(events)[-1]["refused"] == [2]

    later = Agent(picky(is_bad, refusal), store=store)
    await later.run("Again.", session_id="s")
    later.model.requests.clear()
    await later.run("Again.", session_id="s")
    [request] = later.model.requests
    assert attached(request) == [GOOD] and "left out" in request.messages[2].text
    assert (await agent.history("s"))[2] == UserMessage(bad)


@pytest.mark.parametrize("status", [400, 403, 500])
async def test_a_url_that_has_expired_is_left_out_and_other_attachments_stay(status):
    link, expired = Image(url="https://example.com/a.png"), []
    error = ProviderError("cannot download the image", status_code=status, retryable=status == 500)
    model = picky(lambda request: expired and link in attached(request), lambda: error)
    agent = Agent(model, max_retries=0)
    for prompt in (["One.", link], ["Two.", GOOD]):
        await agent.run(prompt, session_id="s")
    expired.append(True)
    assert (await agent.run("Three.", session_id="s")).output == "ok"
    assert attached(model.requests[-1]) == [GOOD]


async def test_a_run_goes_on_without_a_tools_corrupt_image():
    def read():
        return ["A chart.", BAD]

    def reply(request):
        return REFUSALS["400"]() if BAD in attached(request) else reading(request)

    agent, _ = scripted(reply, tools=[read])
    result = await agent.run("Read it.")
    assert agent.model.requests[-1].messages[-1].text.startswith("A chart.\n[An attachment is left")
    assert result.messages[2].attachments == (BAD,)


async def test_what_one_model_cannot_take_still_goes_to_another():
    class Deaf(ScriptedProvider):
        name = "deaf"

        def accept(self, message):
            if audio in getattr(message, "parts", ()):
                raise UnsupportedContent("no audio")

        def stream(self, request):
            list(map(self.accept, request.messages))
            return super().stream(request)

    audio, deaf = File(b"RIFF", "audio/wav"), Deaf(["ok"])
    agent, _ = scripted(lambda _: "ok")
    await agent.run(["Listen.", audio, GOOD], session_id="s")
    await agent.run("And now?", session_id="s", model=deaf)
    await agent.run("And now?", session_id="s")
    assert audio not in attached(deaf.requests[0]) and audio in attached(agent.model.requests[-1])


async def test_a_refusal_of_the_new_prompt_is_not_worked_round():
    agent, _ = scripted(["ok", Refusal("no")])
    await agent.run("Hello.", session_id="s")
    with pytest.raises(Refusal):
        await agent.run("Something forbidden.", session_id="s")
    assert len(agent.model.requests) == 2


@pytest.mark.parametrize("place", range(6))
async def test_whichever_message_comes_to_be_refused_a_later_prompt_succeeds(place):
    history = [
        UserMessage("0"),
        AssistantMessage("1", tool_calls=[ToolCall("c", "add")]),
        ToolResult("c", "add", "2"),
        *(AssistantMessage("3"), UserMessage("4"), AssistantMessage("5")),
    ]

    def reply(request):
        require_valid(request.messages)
        return Refusal("blocked") if str(place) in texts(request.messages) else "ok"

    agent = Agent(ScriptedProvider(reply))
    await agent.run("seed", session_id="s")
    await agent.replace_history("s", lambda _: history)
    outcomes = []
    for _ in range(3):
        try:
            outcomes.append((await agent.run("Hello.", session_id="s")).output)
        except Refusal:
            outcomes.append("refused")
    assert outcomes[-1] == "ok" and (await agent.history("s"))[:6] == history


async def test_an_empty_reply_after_a_result_is_nudged_and_the_nudge_is_not_stored():
    agent, _ = scripted([call("add", a=1, b=2), "", "3"])
    result = await agent.run("Go.")
    assert "empty" in agent.model.requests[-1].messages[-1].text
    assert texts(result.messages) == ["Go.", "", "3", "3"]


async def test_nudges_are_bounded():
    agent, _ = scripted(lambda request: "" if request.messages[1:] else call("add", a=1, b=2))
    with pytest.raises(EmptyReply):
        await agent.run("Go.")
    assert len(agent.model.requests) == 4


async def test_a_result_with_no_faithful_form_is_the_developers_error(caplog):
    class Ticket:
        pass

    def read():
        return {"ticket": Ticket()}

    agent, events = scripted(reading, tools=[read])
    told = (await agent.run("Read it.")).messages[2]
    assert told.is_error and told.text.startswith("The call ran")
    assert "Ticket" in of_type(events, "tool_execution_end")[0].error and "Ticket" in caplog.text


async def test_a_call_with_a_huge_argument_stays_in_view_and_is_not_made_again():
    def send(body: str) -> str:
        sent.append(body)
        return "sent"

    def mailing(request):
        return "ok" if request.messages[-1].role == "tool" else call("send", body="b" * 50_000)

    agent = Agent(small(mailing), tools=[send])
    history, sent = [UserMessage("I am Ada."), AssistantMessage("Hello.")], []
    assert (await agent.run("Mail it.", history=history)).output == "ok" and len(sent) == 1
    first, _, _, reply, result = agent.model.requests[-1].messages
    assert (first.text, result.text) == ("I am Ada.", "sent")
    assert "left out" in reply.tool_calls[0].arguments["body"]


async def test_what_a_transform_adds_does_not_push_the_prompt_out():
    def retrieve(messages, context):
        return [*messages, UserMessage("d" * 3 * WINDOW)]

    agent = Agent(small(), extensions=[SimpleNamespace(name="rag", transform_context=retrieve)])
    await agent.run("The question.")
    question, documents = texts(agent.model.requests[-1].messages)
    assert question == "The question." and "left out" in documents


async def test_a_rejected_reply_that_is_too_large_is_cut_for_its_correction():
    replies = iter(["x" * 10 * WINDOW, "7"])
    assert (await Agent(small(lambda _: next(replies)), output_type=int).run("Count.")).output == 7


async def test_a_result_that_fits_alone_is_not_cut_to_keep_older_turns():
    def read() -> str:
        return "r" * int(2.4 * WINDOW)

    history = [UserMessage("u" * 100), AssistantMessage("a" * 100)] * 12
    agent = Agent(small(reading), tools=[read])
    await agent.run("Read it.", history=history)
    assert agent.model.requests[-1].messages[-1].text == read()


async def test_the_room_that_a_large_system_prompt_took_is_given_back():
    def reply(request):
        size = tokens(request) + len(request.system_prompt) // 3
        return "ok" if size <= WINDOW else ContextOverflow("too long")

    agent, _ = scripted(reply, tools=[])
    for _ in range(5):
        await agent.run("p" * 300, session_id="s")
    await agent.evolve(system_prompt="s" * (3 * WINDOW - 600)).run("Hi.", session_id="s")
    await agent.run("Hi.", session_id="s")
    assert len(agent.model.requests[-1].messages) == 13


async def test_a_limit_that_no_longer_holds_is_dropped_in_time():
    agent = Agent(small())
    for _ in range(12):
        await agent.run("p" * 900, session_id="s")
    grown = agent.evolve(model=ScriptedProvider(lambda _: "ok"))
    for _ in range(12):
        result = await grown.run("p" * 900, session_id="s")
    assert grown.model.requests[-1].messages == result.messages[:-1]


async def test_after_an_outage_the_model_that_takes_it_all_is_asked_again():
    large = ScriptedProvider([ProviderError("down", status_code=503), "whole"])
    large.name = "large"
    agent = Agent([small(), large])
    await agent.import_session("s", [HistoryRecord((UserMessage("x" * 20_000),))])
    outputs = [(await agent.run("Go.", session_id="s")).output for _ in range(2)]
    assert outputs == ["ok", "whole"]


async def test_one_vague_error_costs_no_attachment():
    agent, _ = scripted(["ok", ProviderError("Provider returned error", status_code=400), "ok"])
    for prompt in (["Look.", GOOD], "And now?"):
        await agent.run(prompt, session_id="s")
    assert attached(agent.model.requests[-1]) == [GOOD]


async def test_a_history_that_the_caller_keeps_outlives_a_refused_prompt():
    agent = Agent(picky(lambda request: "bad" in texts(request.messages), REFUSALS["refusal"]))
    history = [UserMessage("I am Ada."), AssistantMessage("Hello."), UserMessage("bad")]
    for _ in range(4):
        history = (await agent.run("Hello.", history=history)).messages
        assert agent.model.requests[-1].messages[0].text == "I am Ada."


@pytest.mark.parametrize("outage", range(1, 13))
async def test_an_outage_that_looks_like_a_refusal_costs_nothing_for_good(outage):
    def reply(request):
        return REFUSALS["400"]() if 2 < len(agent.model.requests) <= 2 + outage else "ok"

    agent, _ = scripted(reply)
    for prompt in (["Look.", GOOD], "Two.", *["More."] * 13):
        with suppress(ProviderError):
            result = await agent.run(prompt, session_id="s")
    assert agent.model.requests[-1].messages == result.messages[:-1]


@pytest.mark.parametrize("why", ["Invalid `signature` in `thinking` block", "bad request"])
async def test_reasoning_that_is_no_longer_taken_goes_and_the_text_stays(why):
    def reply(request):
        if any(getattr(message, "native", None) for message in request.messages):
            return ProviderError(why, status_code=400)
        return "ok"

    signed = AssistantMessage("Hello.", native=Native("anthropic", [{"signature": "x"}]))
    agent, _ = scripted(reply)
    result = await agent.run("Hi.", history=[UserMessage("I am Ada."), signed])
    assert texts(agent.model.requests[-1].messages) == ["I am Ada.", "Hello.", "Hi."]
    assert result.messages[1] == signed
