"""A reply's sources: read from each protocol, and then kept with the message."""

import json
import re

import pytest

from covo_fsm import (
    Agent,
    AssistantMessage,
    Citation,
    Deny,
    UsageError,
    from_json,
    public_view,
    to_json,
)
from covo_fsm.cli.run import print_run
from covo_fsm.policies import GuardrailHook
from covo_fsm.testing import ScriptedProvider
from tests.providers.dialects import DIALECTS, Say
from tests.providers.mocks import DONE, delta, sse
from tests.providers.test_recordings import CASES, outcome, replaying
from tests.support import record

A, B = Citation("https://a.test/1", "Å"), Citation("http://b.test/", "")
CITING = AssistantMessage("So.", citations=[A, B])


def objects(data):
    """Every object in JSON data, in the order that they were written."""
    if isinstance(data, dict):
        yield data
    if isinstance(data, dict | list):
        for inner in data.values() if isinstance(data, dict) else data:
            yield from objects(inner)


def recorded_sources(case):
    """Found by what each object says that it is, wherever in the body it stands."""
    lines = re.findall(r"^data: ?(\{.*)", case["body"], re.MULTILINE) or [case["body"]]
    pages = {}
    for each in objects([json.loads(line) for line in lines]):
        if each.get("type") in ("url_citation", "web_search_result_location"):
            page = each.get("url_citation", each)
            pages.setdefault(page["url"], page["title"])
        elif "web" in each:
            pages.setdefault(each["web"]["uri"], each["web"].get("title", ""))
        elif {"score", "url"} <= each.keys():
            pages.setdefault(each["url"], each["title"])
    return tuple(Citation(*page) for page in pages.items())


SOURCES = {name: recorded_sources(c) for name, c in CASES.items() if "error" not in c["expect"]}


@pytest.mark.skipif(not CASES, reason="the recordings are not here")
def test_each_protocol_has_recordings_with_sources_both_streamed_and_whole():
    cited = [CASES[name] for name, sources in SOURCES.items() if sources]
    assert len(cited) == 11
    assert len({(case["protocol"], "stream" in case["tags"]) for case in cited}) == 8


@pytest.mark.parametrize("name", SOURCES)
async def test_a_recording_gives_its_sources_and_no_others(name):
    _, agent = replaying(CASES[name])
    events = record(agent)
    await outcome(agent.run("hi"))
    [end] = [event for event in events if event.type == "message_end"]
    assert end.message.citations == SOURCES[name]


@pytest.mark.skipif(not CASES, reason="the recordings are not here")
@pytest.mark.parametrize(
    ("name", "searches"),
    [
        ("anthropic/anthropic-web-search-tool-stream-ca8b-0", 2),
        ("openai-responses/openai-responses-web-search-tool-stream-7179-0", 1),
        ("gemini/google-native-output-with-builtin-tools-0903-0", 1),  # and an empty one
    ],
)
async def test_searches_are_counted_since_they_are_paid_for(name, searches):
    _, agent = replaying(CASES[name])
    assert (await agent.run("hi")).usage.web_searches == searches


async def cited(name, *events, stream=True):
    body = sse(*events) + DONE * (name == "openai-chat") if stream else json.dumps(*events).encode()
    _, model = DIALECTS[name].serving(body, stream=stream)
    return (await Agent(model).run("hi")).messages[-1].citations


async def test_bare_urls_on_every_chunk_keep_their_order_and_get_titles_that_come_later():
    urls = {"citations": [A.url, B.url]}
    titles = {"search_results": [{"url": B.url, "title": None}, {"url": A.url, "title": A.title}]}
    chunks = delta(content="So") | urls, delta("stop", content=".") | urls | titles
    assert await cited("openai-chat", *chunks) == (A, B)


async def test_annotations_of_a_whole_chat_completion():
    note = {"type": "url_citation", "url_citation": {"url": A.url, "title": A.title}}
    choice = {"message": {"content": "So.", "annotations": [note, note]}, "finish_reason": "stop"}
    assert await cited("openai-chat", {"choices": [choice]}, stream=False) == (A,)


@pytest.mark.parametrize("odd", [5, "text", {"url": A.url}, [None, 5, [], {"url": 5}, {"a": {}}]])
async def test_sources_of_an_unknown_shape_do_not_cost_the_reply(odd):
    chunk = delta("stop", content="So.", annotations=odd) | {"citations": odd}
    assert await cited("openai-chat", chunk) == ()


@pytest.mark.parametrize("key", ["citationSources", "citations"])
async def test_what_gemini_quotes_at_length(key):
    _, whole = DIALECTS["gemini"].write(Say("So."))
    whole["candidates"][0]["citationMetadata"] = {key: [{"endIndex": 2}, {"uri": B.url}]}
    assert await cited("gemini", whole) == (B,)


@pytest.mark.parametrize("place", ["event", "item", "response"])
async def test_a_responses_annotation_counts_wherever_it_comes(place):
    note = {"type": "url_citation", "url": A.url, "title": A.title}
    *events, done, end = json.loads(json.dumps(DIALECTS["openai-responses"].write(Say("So."))[0]))
    if place == "event":
        events.append({"type": "response.output_text.annotation.added", "annotation": note})
    else:
        item = done["item"] if place == "item" else end["response"]["output"][0]
        item["content"][0]["annotations"] = [note]
    assert await cited("openai-responses", *events, done, end) == (A,)


@pytest.mark.parametrize(
    "url",
    [
        "javascript:alert(1)",
        "javascript://https://a.test/%0aalert(1)",
        " https://a.test",
        "data:text/html,x",
        "file:///etc/passwd",
        "//a.test",
        "http\u017f://a.test",
        "https://a.test/\n\x1b[2J",
        "",
    ],
)
async def test_only_a_web_address_is_kept_from_a_provider_a_program_or_stored_json(url):
    assert await cited("openai-chat", delta("stop", content="x") | {"citations": [url, B.url]}) == (
        B,
    )
    assert AssistantMessage(citations=[Citation(url)]).citations == ()
    assert from_json({"role": "assistant", "citations": [{"url": url}]}).citations == ()


def test_a_message_has_each_page_once_and_takes_only_citations():
    assert AssistantMessage(citations=[A, B, Citation(A.url, "again")]).citations == (A, B)
    with pytest.raises(UsageError, match="list of Citation"):
        AssistantMessage(citations=[A.url])


async def test_they_are_in_events_in_the_store_and_in_an_export():
    agent = Agent(ScriptedProvider([CITING, "No source."]))
    events = record(agent)
    await agent.run("hi", session_id="s")
    await agent.run("and?", session_id="s")
    first, second = (event for event in events if event.type == "message_end")
    assert from_json(to_json(first)).message == CITING
    assert public_view(first)["message"]["citations"][0] == {"url": A.url, "title": A.title}
    assert "citations" not in to_json(second)
    exported = await agent.export_session("s")
    assert exported.count('"citations"') == 1
    await agent.import_session("copy", exported)
    assert (await agent.history("copy"))[1] == CITING


@pytest.mark.parametrize("holds", [True, False])
async def test_a_guardrail_sees_them_and_they_go_with_the_reply_that_it_rejects(holds):
    def no_sources(message):
        if message.citations:
            raise Deny("cite nothing")

    guard = GuardrailHook(no_sources, hold_updates=holds)
    agent = Agent(ScriptedProvider([CITING, "Plain."]), hooks=[guard])
    events = record(agent)
    assert (await agent.run("hi", session_id="s")).output == "Plain."
    assert A.url not in "".join(map(to_json, events)) + await agent.export_session("s")


def test_the_command_line_shows_them_with_no_escapes(capsys):
    reply = AssistantMessage("So.", citations=[Citation(A.url, "Two\nlines\x1b[2J"), B])
    assert print_run(Agent(ScriptedProvider([reply])), "hi", "tree", None) == 0
    lines = [line.strip() for line in capsys.readouterr().out.splitlines() if "source" in line]
    assert lines == [f"source {A.url} Two\\nlines\\u001b[2J", f"source {B.url}"]
