"""Replies as gateways and open models really give them."""

import json
from dataclasses import dataclass
from decimal import Decimal

import pytest

from covo_fsm import Agent, CutReply, EmptyReply, ReplyRejected, UserMessage
from covo_fsm.providers import ModelRequest
from tests.providers.dialects import DIALECTS, SIGNATURE, Say
from tests.providers.mocks import KEY, delta, piece, respond, sse, streamed
from tests.support import add, record

each_protocol = pytest.mark.parametrize("name", DIALECTS)
streamed_or_not = pytest.mark.parametrize("stream", [True, False])
ONE, TWO = {"a": 1, "b": 2}, {"a": 3, "b": 4}
TEXT = json.dumps(ONE)


async def run(name, *answers, stream=True, tools=(add,)):
    """The result and the mock. The updates must tell just what is stored."""
    mock, model = DIALECTS[name].serving(*answers, "ok", stream=stream)
    agent = Agent(model, tools=tools, max_retries=0)
    events = record(agent)
    result = await agent.run("hi")
    end = next(event for event in events if event.type == "message_end")
    if end.status == "completed":
        told = {}
        for update in (e for e in events[: events.index(end)] if e.type == "message_update"):
            key = update.call_id or update.kind
            told[key] = told.get(key, "") + update.delta
        assert told.pop("text", "") == end.message.text
        assert told.pop("thinking", "") == end.message.thinking
        calls = end.message.tool_calls
        assert list(told) == [call.id for call in calls]
        assert all(call.malformed or json.loads(told[call.id]) == call.arguments for call in calls)
    return result, mock


def arguments_of(result):
    return [call.arguments for call in result.messages[1].tool_calls]


def written(name, events, whole, stream):
    return sse(*events) + DIALECTS[name].terminator if stream else json.dumps(whole).encode()


@each_protocol
@streamed_or_not
@pytest.mark.parametrize(
    ("calls", "kept"),
    [
        ([("x", ONE), ("x", ONE)], [ONE]),
        ([("x", ONE), ("x", {"b": 2, "a": 1})], [ONE]),
        ([("x", {}), ("x", {})], [{}]),
        ([("x", ONE), ("y", TWO), ("x", ONE), ("y", TWO)], [ONE, TWO]),
        ([("x", ONE), ("x", TWO), ("x", ONE), ("y", ONE)], [ONE, TWO, ONE]),
        ([("x", ONE), ("y", ONE)], [ONE, ONE]),
        ([("", ONE), ("", ONE)], [ONE, ONE]),
        ([("", {}), ("", {})], [{}, {}]),
    ],
)
async def test_a_repeated_call_runs_once_and_others_stay_apart(name, stream, calls, kept):
    say = Say("", tuple((id, "add", arguments) for id, arguments in calls))
    result, mock = await run(name, say, stream=stream)
    assert arguments_of(result) == kept
    for call in result.messages[1].tool_calls:  # once in the call, and once in its result
        assert mock.requests[1].content.count(f'"{call.id}"'.encode()) == 2


FIRST = [piece("add", "", index=0, id="x"), *(piece(None, each, index=0) for each in TEXT)]
CLOSING = {
    "all of it": piece("add", TEXT, index=0, id="x"),
    "no id": piece("add", TEXT, index=0),
    "no index": piece("add", TEXT, id="x"),
    "only arguments": piece(None, TEXT.replace(" ", ""), index=0),
    "a placeholder": piece(None, "{}", index=0),
}


@pytest.mark.parametrize("closing", CLOSING)
async def test_a_closing_chunk_that_repeats_a_call_adds_nothing(closing):
    result, _ = await run("openai-chat", streamed(*FIRST, CLOSING[closing]))
    assert arguments_of(result) == [ONE]


async def test_other_arguments_after_whole_ones_are_not_guessed_at():
    result, _ = await run("openai-chat", streamed(*FIRST, piece(None, json.dumps(TWO), index=0)))
    assert result.messages[2].is_error


async def test_braces_in_a_string_end_no_arguments():
    arguments = {"a": 'a "}{}" and \\"}{}', "b": 2}
    result, _ = await run("openai-chat", Say("", (("x", "add", arguments),), piece_size=1))
    assert arguments_of(result) == [arguments]


@streamed_or_not
@pytest.mark.parametrize("name", ["openai-chat", "gemini"])
async def test_signatures_stay_with_their_calls_when_one_is_repeated(name, stream):
    calls = [("x", ONE, None), ("x", ONE, "of x"), ("y", TWO, "of y"), ("y", TWO, "again")]
    if name == "gemini":
        parts = [
            {"functionCall": {"id": id, "name": "add", "args": args}, "thoughtSignature": signature}
            for id, args, signature in calls
        ]
        whole = {"candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}]}
    else:
        parts = [
            {"index": n, "id": id, "function": {"name": "add", "arguments": args}}
            | {"extra_content": signature and {"signature": signature}}
            for n, (id, args, signature) in enumerate(calls)
        ]
        whole = {"choices": [{"message": {"tool_calls": parts}, "finish_reason": "tool_calls"}]}
    _, mock = await run(name, written(name, [whole], whole, stream))
    reply = mock.bodies[1][DIALECTS[name].history][1]
    if name == "gemini":
        sent = [(part["functionCall"]["id"], part["thoughtSignature"]) for part in reply["parts"]]
    else:
        sent = [(call["id"], call["extra_content"]["signature"]) for call in reply["tool_calls"]]
    assert sent == [("x", "of x"), ("y", "of y")]


@pytest.mark.parametrize("name", ["openai-chat", "openai-responses", "anthropic"])
@pytest.mark.parametrize("placeholder", ["{}", "null"])
async def test_a_placeholder_gives_way_to_the_real_arguments(name, placeholder):
    events, _ = DIALECTS[name].write(Say("", (("x", "add", ONE),), piece_size=99))
    real = json.dumps(TEXT)
    at = next(n for n, event in enumerate(events) if real in json.dumps(event))
    events.insert(at, json.loads(json.dumps(events[at]).replace(real, f'"{placeholder}"')))
    result, _ = await run(name, written(name, events, None, True))
    assert arguments_of(result) == [ONE]


@pytest.mark.parametrize(("id", "kept"), [("x", [ONE]), (None, [{}, ONE])])
async def test_a_placeholder_with_a_name_is_a_call_unless_its_id_goes_on(id, kept):
    pieces = [piece("add", text, index=0, id=id) for text in ("{}", TEXT)]
    assert arguments_of((await run("openai-chat", streamed(*pieces)))[0]) == kept


@each_protocol
@pytest.mark.parametrize(
    "keep_alive",
    [
        *(b"data: %b\n\n" % w for w in (b": keepalive", b"ping", b"[KEEP-ALIVE]", b"null", b"")),
        b'data: {"type": "ping"}\n\n',
        b"data: : PROCESSING\n",
        b" ",
    ],
)
async def test_keep_alives_between_events_are_skipped(name, keep_alive):
    body = DIALECTS[name].body("Hello there").replace(b"data: ", keep_alive + b"data: ")
    for answer in (body, respond(*(body[at : at + 1] for at in range(len(body))))):
        assert (await run(name, answer))[0].output == "Hello there"


@streamed_or_not
@pytest.mark.parametrize(
    ("name", "usual", "odd"),
    [
        ("openai-chat", "stop", "tool_calls"),
        ("openai-chat", "stop", "function_call_filter: MALFORMED_FUNCTION_CALL"),
        ("anthropic", "end_turn", "tool_use"),
        ("anthropic", "end_turn", "schema_enforcement_failed"),
        ("gemini", "STOP", "MALFORMED_FUNCTION_CALL"),
        ("gemini", "STOP", "UNEXPECTED_TOOL_CALL"),
    ],
)
@pytest.mark.parametrize("text", ["I will add them.", ""])
async def test_an_ending_that_tells_of_a_failed_call_is_corrected(name, usual, odd, text, stream):
    body = DIALECTS[name].body(text, stream).replace(f'"{usual}"'.encode(), f'"{odd}"'.encode())
    result, mock = await run(name, body)
    assert [message.text for message in result.messages] == ["hi", "ok"]
    assert b"Your reply was rejected" in mock.requests[1].content


@streamed_or_not
async def test_calls_that_failed_their_schema_do_not_run_and_keep_their_thinking(stream):
    say = Say("", (("x", "add", ONE),), "Hmm.", ending="schema_enforcement_failed")
    result, mock = await run("anthropic", say, stream=stream)
    assert [message.text for message in result.messages] == ["hi", "ok"]
    assert SIGNATURE.encode() in mock.requests[1].content


CALL = json.dumps({"name": "add", "arguments": ONE})


@each_protocol
@pytest.mark.parametrize(
    "text",
    [
        f"<tool_call>\n{CALL}\n</tool_call>\n",
        f"Let me add.\n<tool_call>{CALL}</tool_call>",
        f"<think>Hmm.</think><tool_call>{CALL}",
        f"[TOOL_CALLS][{CALL}]",
        f"<function=add>{TEXT}</function>",
        f"<|python_tag|>{CALL}",
        '<minimax:tool_call><invoke name="add"></invoke></minimax:tool_call>',
        f"Adding now. <tool_call>{CALL}</tool_call>",
        f"With `add`: <function=add>{TEXT}</function>",
        f"Adding.[TOOL_CALLS]add[ARGS]{TEXT}",
        "Adding.\n```tool_code\nprint(default_api.add(a=1, b=2))\n```",
        CALL,
        f"```json\n{CALL}\n```",
    ],
)
async def test_a_call_written_as_text_is_corrected_if_there_are_tools(name, text):
    result, mock = await run(name, text)
    assert result.output == "ok"
    assert b"writes a tool call as text" in mock.requests[1].content
    assert text.endswith((await run(name, text, tools=()))[0].output)


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call> is the tag that Qwen uses.",
        f"Like this:\n```\n<tool_call>{CALL}</tool_call>\n```",
        f"Qwen writes `<tool_call>{CALL}</tool_call>` [1]",
        f"Qwen writes <tool_call>{CALL.replace('add', 'other')}</tool_call>",
        'A <tool_call> tag may name "add" [1]',
        "```python\nprint(default_api.add(a=1, b=2))\n```",
        "```tool_code\nprint(default_api.other())\n```",
        "```tool_code\nprint(default_api.add(a=1, b=2))\n```\nis how Gemini writes it.",
        json.dumps({"tag": "<tool_call>"}),
        CALL.replace("add", "Ada"),
    ],
)
async def test_text_that_only_speaks_of_a_call_is_an_answer(text):
    assert (await run("openai-chat", text))[0].output == text


async def test_a_call_that_is_always_text_is_never_a_success():
    with pytest.raises(ReplyRejected, match="as text"):
        await run("openai-chat", *[f"<tool_call>{CALL}</tool_call>"] * 9)


@each_protocol
@pytest.mark.parametrize(("stream", "size"), [(False, 99), *((True, n) for n in (1, 2, 3, 5, 99))])
@pytest.mark.parametrize(
    ("text", "thinking", "answer"),
    [
        ("<think>1 < 2 </thin></think>\n\nYes. <think>", "1 < 2 </thin>", "Yes. <think>"),
        ("\n<think></think>Yes.", "", "Yes."),
        *[(text, "", text) for text in ("<thin", " <thinker>", "A <think>b</think>", "\n Yes.")],
    ],
)
async def test_think_tags_at_the_start_hold_thinking(name, stream, size, text, thinking, answer):
    result, _ = await run(name, Say(text, piece_size=size), stream=stream)
    assert (result.messages[1].thinking, result.output) == (thinking, answer)


@each_protocol
async def test_think_tags_that_never_close_are_no_answer(name):
    _, model = DIALECTS[name].serving("<think>Hmm. </thi")
    with pytest.raises(EmptyReply, match="only thinking"):
        await Agent(model).run("hi")


def response_of(*outputs):
    """Each output is an item, or a message's phase and text. Gives the events, and the whole."""
    events, items = [], []
    for index, output in enumerate(outputs):
        item, text = output, ""
        if isinstance(output, tuple):
            phase, text = output
            content = [{"type": "output_text", "text": text, "annotations": []}]
            item = {"type": "message", "role": "assistant", "status": "completed", "phase": phase}
            item |= {"id": f"m{index}", "content": content}
        items.append(item)
        at = {"output_index": index}
        events.append({"type": "response.output_item.added", "item": item | {"content": []}, **at})
        events += [{"type": "response.output_text.delta", "delta": each, **at} for each in text]
        events.append({"type": "response.output_item.done", "item": item, **at})
    whole = {"status": "completed", "output": items}
    return [*events, {"type": "response.completed", "response": whole}], whole


SEARCH = {"type": "web_search_call", "id": "ws", "status": "completed"}
FUNCTION_CALL = {"type": "function_call", "call_id": "x", "name": "add", "arguments": TEXT}
LOOKING, FOUND = ("commentary", "Looking."), ("final_answer", "Found.")


@streamed_or_not
@pytest.mark.parametrize(
    ("outputs", "thinking", "text"),
    [
        ([LOOKING, FOUND], "Looking.", "Found."),
        ([LOOKING, SEARCH, FOUND], "Looking.", "Found."),
        ([LOOKING, FUNCTION_CALL], "", "Looking."),
        ([FOUND, LOOKING], "Looking.", "Found."),
        ([(None, "Looking."), SEARCH, (None, "Found.")], "", "Looking.\n\nFound."),
    ],
)
async def test_commentary_is_no_part_of_the_final_answer(outputs, thinking, text, stream):
    events, whole = response_of(*outputs)
    result, _ = await run("openai-responses", written("openai-responses", events, whole, stream))
    assert (result.messages[1].thinking, result.messages[1].text) == (thinking, text)


async def sent_back(name, whole):
    mock, model = DIALECTS[name].serving(json.dumps(whole).encode())
    agent = Agent(model)
    output = (await agent.run("hi", session_id="s")).output
    await agent.run("more", session_id="s")
    return output, mock.bodies[1][DIALECTS[name].history][1:-1]


async def test_commentary_goes_back_as_it_came():
    _, whole = response_of(LOOKING, FOUND)
    assert await sent_back("openai-responses", whole) == ("Found.", whole["output"])


async def test_anthropics_texts_around_a_search_are_parted_and_go_back_as_they_came():
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    blocks = [{"type": "text", "text": text} for text in ("Looking.", "It is ", "blue.")]
    blocks[1:1] = search, {"type": "web_search_tool_result", "tool_use_id": "s", "content": []}
    output, [turn] = await sent_back("anthropic", {"content": blocks, "stop_reason": "end_turn"})
    assert (output, turn["content"]) == ("Looking.\n\nIt is blue.", blocks)


async def test_geminis_texts_around_its_code_are_parted():
    parts = [{"text": "Running."}, {"executableCode": {"code": "1"}}, {"text": "It "}]
    candidate = {"content": {"parts": [*parts, {"text": "is 1."}]}, "finishReason": "STOP"}
    output, _ = await sent_back("gemini", {"candidates": [candidate]})
    assert output == "Running.\n\nIt is 1."


@each_protocol
@streamed_or_not
@pytest.mark.parametrize("ending", ["length", "filter", "refusal"])
async def test_a_cut_reply_has_its_id_and_model(name, stream, ending):
    events, whole = DIALECTS[name].write(Say("Half", ending=ending))
    keys = ("responseId", "modelVersion") if name == "gemini" else ("id", "model")
    for each in (whole, events[0].get("message", events[0])):
        each.update(zip(keys, ("r1", "m-2026"), strict=True))
    _, model = DIALECTS[name].serving(written(name, events, whole, stream))
    *_, finish = [item async for item in model.stream(ModelRequest((UserMessage("hi"),)))]
    assert (finish.response_id, finish.model) == ("r1", "m-2026")


async def test_a_full_context_cuts_a_chat_reply():
    with pytest.raises(CutReply):
        await run("openai-chat", streamed(delta("model_context_window_exceeded", content="Half")))


async def test_think_tags_go_back_in_the_content():
    _, mock = await run("openai-chat", Say("<think>Hmm.</think>\n\nSo.", (("x", "add", ONE),)))
    assert mock.bodies[1]["messages"][1]["content"] == "<think>Hmm.</think>\n\nSo."


async def test_a_typed_output_may_look_like_a_call():
    @dataclass
    class Plan:
        name: str
        arguments: dict[str, int]

    _, model = DIALECTS["openai-chat"].serving(CALL)
    assert (await Agent(model, tools=[add], output_type=Plan).run("hi")).output == Plan("add", ONE)


@each_protocol
@streamed_or_not
@pytest.mark.parametrize("digits", ["12345678901234567890.123456789", "19.90"])
@pytest.mark.parametrize("note", ["plain", "half of \ud83d"])
async def test_a_decimal_keeps_its_digits_in_text_and_in_an_object(name, stream, digits, note):
    got = []

    def pay(amount: Decimal, rate: float, note: str) -> None:
        got.append((str(amount), rate, type(rate)))

    calls = (("c", "pay", {"amount": 7.25, "rate": 0.5, "note": "NOTE"}),)
    events, whole = DIALECTS[name].write(Say(calls=calls, piece_size=99))
    body = written(name, events, whole, stream).replace(b"7.25", digits.encode())
    body = body.replace(b"NOTE", json.dumps(note)[1:-1].encode())
    _, model = DIALECTS[name].serving(body, "ok", stream=stream)
    await Agent(model, tools=[pay]).run("hi")
    assert got == [(digits, 0.5, float)]


@pytest.mark.parametrize("kind", ["tool_use", "server_tool_use"])
async def test_a_bare_newline_in_anthropics_partial_json_is_read(kind):
    def note(text: str) -> None: ...

    calls = (("c", "note", {"text": "a~b"}),)
    events, _ = DIALECTS["anthropic"].write(Say("Noted", calls))
    body = written("anthropic", events, None, True).replace(b"~", rb"\n")
    body = body.replace(b'"tool_use"', b'"%b"' % kind.encode())
    _, model = DIALECTS["anthropic"].serving(body, "ok")
    reply = (await Agent(model, tools=[note]).run("hi")).messages[1]
    read = (
        reply.tool_calls[0].arguments
        if reply.tool_calls
        else reply.native.data[1]["block"]["input"]
    )
    assert read == {"text": "a\nb"}


@streamed_or_not
async def test_commentary_alone_is_no_answer(stream):
    body = written("openai-responses", *response_of(LOOKING), stream)
    _, model = DIALECTS["openai-responses"].serving(body)
    with pytest.raises(EmptyReply, match="only thinking"):
        await Agent(model).run("hi")


@pytest.mark.parametrize(
    ("text", "is_refused"),
    [
        ('{"a": 9, "b": 2, "a": 900}', True),
        ('{"a": 1, "b": [{"c": 1, "\\u0063": true}]}', True),
        ('{"a": 1, "a": "\\u003a", "b": 2}', True),
        ('{"a": 1, "b": 2, "a": 1}', False),
    ],
)
async def test_a_key_with_two_values_is_not_guessed_at(text, is_refused):
    result, _ = await run("openai-chat", streamed(piece("add", text, index=0, id="x")))
    told = result.messages[2]
    assert (told.is_error, "comes twice" in told.text) == (is_refused, is_refused)


def gemini_chunk(text, id="r1", **fields):
    return {"candidates": [{"content": {"parts": [{"text": text}]}, **fields}], "responseId": id}


H, I_STOP = gemini_chunk("H"), gemini_chunk("i", finishReason="STOP")


@pytest.mark.parametrize(
    "chunks",
    [
        [H, I_STOP, H, I_STOP],
        [H, I_STOP, I_STOP],
        [H, I_STOP, gemini_chunk("Hello", "r2", finishReason="STOP")],
        [gemini_chunk("H", finishReason="STOP"), I_STOP],
    ],
)
async def test_gemini_says_its_reply_once_and_whole(chunks):
    assert (await run("gemini", sse(*chunks)))[0].output == "Hi"


@pytest.mark.parametrize("name", ["anthropic", "openai-responses"])
async def test_a_stream_that_begins_again_is_retried(name):
    events, _ = DIALECTS[name].write(Say("Hello there"))
    if name == "openai-responses":
        events.insert(0, {"type": "response.created", "response": {}})
    _, model = DIALECTS[name].serving(sse(*events[:4], *events), "ok")
    assert (await Agent(model).run("hi")).output == "ok"


@pytest.mark.parametrize(("name", "usual"), [("anthropic", b"end_turn"), ("gemini", b"STOP")])
async def test_an_unknown_finish_reason_is_masked(name, usual):
    with pytest.raises(CutReply, match=r"cut the reply: \[REDACTED]$"):
        await run(name, DIALECTS[name].body("Half").replace(usual, KEY.encode()))
