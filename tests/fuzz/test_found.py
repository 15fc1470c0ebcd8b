"""Each kind of fault that the fuzzers' checks have shown, in its smallest form."""

import datetime
import json
from decimal import Decimal
from typing import Any

import pytest

from covo_fsm import (
    Agent,
    AssistantMessage,
    InvalidFormat,
    InvalidHistory,
    ProviderError,
    StoreError,
    ToolCall,
    UsageError,
    UserMessage,
    from_json,
    to_json,
)
from covo_fsm.messages import Native
from covo_fsm.rules import only
from covo_fsm.sessions import MemoryRecord, encode
from covo_fsm.testing import ScriptedProvider
from tests.fuzz import journals, partial, streams
from tests.fuzz.mutations import labelled
from tests.providers.dialects import DIALECTS, SIGNATURE, TWO_CALLS, Say
from tests.providers.mocks import delta, respond, sse, streamed

each_protocol = pytest.mark.parametrize("protocol", DIALECTS)


def nested(depth):
    return "[" * depth + "]" * depth


async def outcome(protocol, body):
    return await streams.check(labelled(f"{protocol} 200", body))


def signed_with(protocol, more):
    """A reply with a field of the server's own beside its signature."""
    body, signature = DIALECTS[protocol].body(TWO_CALLS, stream=False), f'"{SIGNATURE}"'
    return body.replace(signature.encode(), f'{signature}, "more": {more}'.encode())


@each_protocol
@pytest.mark.parametrize("depth", [101, 600])
async def test_native_data_that_is_nested_too_deep_is_refused(protocol, depth):
    assert await outcome(protocol, signed_with(protocol, nested(depth))) == "ProviderError"


@each_protocol
async def test_native_data_with_a_lone_surrogate_is_the_same_once_stored(protocol):
    assert await outcome(protocol, signed_with(protocol, r'["\ud83d", NaN]')) == "completed"


@each_protocol
async def test_a_count_of_tokens_too_great_to_add_up_is_refused(protocol):
    body = DIALECTS[protocol].body("ok").replace(b": 4", b": " + b"9" * 4300)
    assert await outcome(protocol, body) == "ProviderError"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (rb'{"error": {"message": "\ud83d", "metadata": {"raw": "\ud83d"}}}', "ProviderError"),
        (rb'{"choices": [{"message": {"refusal": "\ud83d"}}]}', "Refusal"),
    ],
)
async def test_an_error_with_a_lone_surrogate_can_be_printed(body, expected):
    assert await outcome("openai-chat", b"data: %b\n\ndata: [DONE]\n\n" % body) == expected


async def test_nonsense_that_shows_at_the_end_is_not_blamed_on_the_connection():
    block = {"type": "server_tool_use", "id": "s", "name": "search"}
    events, _ = DIALECTS["anthropic"].write(Say("Hi"))
    events[1:1] = [
        {"type": "content_block_start", "index": 9, "content_block": block},
        {"type": "content_block_delta", "index": 9, "delta": {"partial_json": "{"}},
    ]
    assert await outcome("anthropic", sse(*events)) == "ProviderError"


async def test_a_later_stop_reason_does_not_hide_that_a_reply_was_cut():
    events, _ = DIALECTS["anthropic"].write(TWO_CALLS)
    events.insert(-2, {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}})
    assert await outcome("anthropic", sse(*events)) == "CutReply"


@pytest.mark.parametrize("status", ["failed", "cancelled"])
async def test_a_failed_response_is_no_success_whatever_its_event_is_called(status):
    events, _ = DIALECTS["openai-responses"].write(TWO_CALLS)
    events[-1]["response"]["status"] = status
    assert await outcome("openai-responses", sse(*events)) == "ProviderError"


@pytest.mark.parametrize(("piece", "expected"), [("not ", "ProviderError"), (" ", "completed")])
async def test_streamed_text_must_be_that_of_the_whole_message_but_for_spaces(piece, expected):
    events, _ = DIALECTS["openai-responses"].write(Say("Do  it"))
    events.insert(2, events[1] | {"delta": piece})
    assert await outcome("openai-responses", sse(*events)) == expected


async def test_a_last_event_of_nonsense_is_refused_even_with_no_blank_line_after_it():
    body = streamed(delta(content="Hi")).replace(b"[DONE]\n\n", b'{"choices": 5}')
    assert await outcome("openai-chat", body) == "ProviderError"


@each_protocol
@pytest.mark.parametrize("end", [b"", b"\n\n"])
async def test_a_whole_reply_amid_a_stream_does_not_hide_that_it_was_cut(protocol, end):
    whole = DIALECTS[protocol].body(TWO_CALLS, stream=False)
    cut = DIALECTS[protocol].body(TWO_CALLS._replace(ending="length"))
    assert await outcome(protocol, whole + b"\n\n" + cut.rstrip() + end) != "completed"


@each_protocol
async def test_a_whole_reply_is_not_added_to_half_a_streamed_one(protocol):
    events, whole = DIALECTS[protocol].write(Say("Pay 100 euros to the first account."))
    body = sse(*events[: len(events) // 2]) + json.dumps(whole).encode()
    assert await outcome(protocol, body) == "TransportError"


async def test_a_cut_reply_is_not_forgotten_because_events_follow_it():
    gemini = DIALECTS["gemini"]
    cut = gemini.body(Say("Pay", ending="length"), stream=False)
    assert await outcome("gemini", cut + b"\n\n" + gemini.body("Hi")) == "TransportError"


@each_protocol
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("goes_on", [False, True])
async def test_a_bare_error_between_events_fails_the_reply(protocol, indent, goes_on):
    dialect = DIALECTS[protocol]
    events, _ = dialect.write(Say("Pay 100 euros to the first account."))
    half = len(events) // 2
    error = json.dumps({"error": {"message": "overloaded"}}, indent=indent).encode()
    rest = sse(*events[half:]) if goes_on else b""
    body = sse(*events[:half]) + error + b"\n\n" + rest + dialect.terminator
    assert await outcome(protocol, body) == "ProviderError"
    _, model = dialect.serving(respond(body))
    with pytest.raises(ProviderError, match="overloaded"):
        await Agent(model, max_retries=0).run("hi")


@each_protocol
async def test_stray_text_in_a_finished_stream_is_no_worse_without_the_last_blank_line(protocol):
    body = b"stray\n\n" + DIALECTS[protocol].body("Hi")
    assert await outcome(protocol, body.rstrip()) == await outcome(protocol, body)


@pytest.mark.parametrize(
    "line",
    [
        '{"type": "custom", "data": %s}',
        '{"type": "tool_execution_start", "arguments": {"a": %s}}',
        '{"role": "assistant", "native": {"provider": "p", "data": %s}}',
    ],
)
def test_what_is_read_from_json_is_not_too_deep_to_write_again(line):
    assert nested(99) in to_json(from_json(line % nested(99)))
    with pytest.raises(InvalidFormat, match="100 levels"):
        from_json(line % nested(101))


async def test_a_record_that_is_nested_too_deep_is_refused():
    record = b'{"v": 1, "kind": "state", "data": {"a": %b}}' % nested(600).encode()
    assert await journals.check(labelled("gemini", record)) == "StoreError"


async def test_state_too_deep_to_be_read_back_is_not_written():
    def deepen(context):
        context.state["a"] = json.loads(nested(100))

    agent = Agent(ScriptedProvider(["ok"]), system_prompt=deepen)
    with pytest.raises(UsageError, match="100 levels"):
        await agent.run("hi", session_id="s")
    assert (await agent.session("s")).state == {}


@each_protocol
async def test_damaged_native_data_fails_by_name_before_any_request(protocol):
    mock, model = DIALECTS[protocol].serving("ok")
    native = Native(f"{protocol} http://model.test/v1", ["field"])
    history = [UserMessage("hi"), AssistantMessage("Hello.", native=native)]
    with pytest.raises(InvalidHistory, match="native data"):
        await Agent(model).run("and?", history=history)
    assert not mock.requests


def line(kind, data):
    version = 1 if kind in ("message", "history", "state") else 2
    return json.dumps({"v": version, "kind": kind, "data": data}, separators=(",", ":")).encode()


HI = {"role": "user", "content": "hi"}


async def journal_outcome(*lines):
    return await journals.check(labelled("gemini", b"\n".join([line("message", HI), *lines])))


@pytest.mark.parametrize(
    "change",
    [
        {"action": "set", "path": [1], "value": 2},
        {"action": "set", "path": ["a", 0], "value": json.loads(nested(99))},
        {"action": "splice", "path": ["a"], "value": "text"},
    ],
)
async def test_a_change_must_leave_state_that_can_be_stored_again(change):
    state = line("state", {"a": [1]})
    assert await journal_outcome(state, line("state_change", [change])) == "StoreError"


@pytest.mark.parametrize(
    "record",
    [
        line("usage", [{"model": "m", "usage": {"input_tokens": int("9" * 4300)}}] * 2),
        line("usage", [{"model": "m", "dollars": 10**400}]),
        line("limits", [{"model": "m", "found_at": 10**400}]),
    ],
    ids=["tokens", "dollars", "place"],
)
async def test_a_stored_number_too_great_to_reckon_with_is_refused(record):
    assert await journal_outcome(record) == "StoreError"


@pytest.mark.parametrize(
    "damaged",
    [b'{"v":', nested(3000).encode(), line("state_change", [{"action": "delete", "path": ["a"]}])],
    ids=["cut", "deep", "misfit"],
)
async def test_damage_before_a_checkpoint_stops_only_a_fork_or_a_rewind(damaged):
    journal = await (agent := Agent(ScriptedProvider(["ok"]))).store.open("s")
    await journal.append([damaged])
    await journal.append([line("history", [HI])], checkpoint=True)
    await journal.close()
    with pytest.raises(StoreError, match="earlier records"):
        await agent.fork("s", "other")
    with pytest.raises(StoreError, match="earlier records"):
        await agent.rewind("s", before=0)
    assert await agent.sessions() == ["s"]
    assert (await agent.continue_run("s")).output == "ok"


async def test_a_handoff_before_any_message_does_not_stop_a_fork():
    journal = await (agent := Agent(ScriptedProvider([]))).store.open("s")
    await journal.append(
        [b'{"v":2,"kind":"stage","data":"a","move":"handoff"}', line("message", HI)]
    )
    await journal.close()
    await agent.fork("s", "other")
    assert await agent.history("other") == [UserMessage("hi")]


@pytest.mark.parametrize("depth", [101, 600])
async def test_arguments_in_chat_form_that_are_nested_too_deep_are_malformed(depth):
    call = {"name": "add", "arguments": {"a": json.loads(nested(depth))}}
    agent = Agent(ScriptedProvider([]))
    await agent.create_session("s", messages=[{"role": "assistant", "function_call": call}])
    assert (await agent.history("s"))[0].tool_calls[0].malformed


@pytest.mark.parametrize(
    ("output_type", "text", "expected"),
    [
        (partial.Dog, '{"kind": "dog", "age": 1}', "completed"),
        (dict[int, int], '{"a": 1}', "InvalidOutput"),
        (set[Any], "[[1]]", "InvalidOutput"),
    ],
)
async def test_a_partial_value_that_cannot_be_built_is_passed_over(output_type, text, expected):
    assert await partial.read(output_type, text) == expected


@pytest.mark.parametrize(
    ("item", "text"),
    [
        (int, "717710"),
        (Decimal, "12.75"),
        (datetime.datetime, "2030-01-07T10:00:00.25Z"),
        (partial.Size, "xl"),
    ],
)
async def test_half_of_a_string_is_no_number_date_or_choice(item, text):
    assert await partial.read(list[item], f'["{text}"]') == "completed"


@pytest.mark.parametrize("text", ["```json\n12.5\n```\nSee [1].", '```\n"See [1]."\n```'])
async def test_a_bracket_in_prose_or_in_a_string_is_no_partial_value(text):
    assert await partial.read(Any, text) == "completed"


async def test_partial_values_differ_and_have_the_fields_that_init_would_set():
    assert await partial.read(partial.Trip, partial.TRIP) == "completed"


async def test_unions_within_unions_do_not_take_exponential_time():
    text = '{"name": "a", "children": [' * 30 + "]}" * 30
    assert await partial.read(partial.Tree, [text]) == "completed"


@pytest.mark.parametrize(
    "record",
    [
        line("limits", [{"model": "m", "found_at": 1, "stripped": [9]}]),
        line("memory", {"only(charge, after=send, where)": {"": {"name": "send", "result": ""}}}),
        line("stage", ""),
        line("usage", [{"model": "m", "usage": {"output_tokens": -1}}]),
        line("usage", [{"model": "m", "usage": {"output_tokens": 1}, "at": 2**63}]),
    ],
    ids=["place", "memory", "stage", "tokens", "time"],
)
async def test_a_session_goes_on_past_a_note_that_makes_no_sense(record):
    assert await journal_outcome(record) == "completed"


@pytest.mark.parametrize(
    ("change", "is_allowed"),
    [
        ({}, True),
        ({"decimals": [["gone", 0]]}, True),
        ({"decimals": 1}, False),
        ({"decimals": None}, False),
        ({"decimals": [1]}, False),
        ({"decimals": [[]]}, False),
        ({"arguments": ["x"]}, False),
        ({"result": {}}, False),
    ],
    ids=str,
)
async def test_a_remembered_call_that_is_damaged_allows_nothing(change, is_allowed):
    ran = []

    def send() -> str:
        return "sent"

    def charge() -> None:
        ran.append("charge")

    rule = only(charge, after=send, where=lambda *_: True)
    remembered = {"name": "send", "arguments": {}, "result": "sent"} | change
    model = ScriptedProvider([AssistantMessage(tool_calls=[ToolCall("c", "charge")]), "Done."])
    agent = Agent(model, tools=[send, charge], rules=[rule])
    journal = await agent.store.open("s")
    await journal.append([encode(MemoryRecord({rule.name: {"": remembered}}))])
    await journal.close()

    assert (await agent.run("Charge.", session_id="s")).output == "Done."
    assert ran == (["charge"] if is_allowed else [])
