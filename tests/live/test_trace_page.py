"""The trace page, opened from a file in real Chromium."""

import asyncio
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from covo_fsm import Agent, ToolCall
from covo_fsm.machine import events as e
from covo_fsm.machine.follow import follow
from covo_fsm.providers import OpenAIChat
from covo_fsm.testing import ScriptedProvider, call
from covo_fsm.tracing import Notes, RecordedRun, Tracer, Traces
from covo_fsm.tracing.notes import Attempt
from covo_fsm.tracing.page import render_page
from tests.live.browser import browser, page  # noqa: F401
from tests.providers.test_recordings import CASES, replaying
from tests.support import ADD_PROMPT, add, shared
from tests.tracing.page_runs import (
    HOSTILE,
    HOSTILE_SHOWN,
    ended,
    many_turns,
    one_call,
    played,
    refund,
    reply,
    started,
)
from tests.tracing.support_desk import converse, desk

pytestmark = pytest.mark.live

SELECTED = '.row[aria-selected="true"]'


@pytest.fixture
def show(page, tmp_path):  # noqa: F811
    """Opens a run's page, which must ask for nothing but itself."""
    file, requests = tmp_path / "trace.html", []
    page.on("request", lambda request: requests.append(request.url))

    def show(events):
        file.write_text(render_page(events), encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield show
    assert set(requests) == {file.as_uri()}


@pytest.fixture
def traced(tmp_path):
    """Gives the latest session, after `work(agent)`. Playwright has this thread's event loop."""

    def traced(agent, work):
        async def run():
            async with agent:
                await work(agent)

        with Tracer(tmp_path / "traces.db") as tracer, ThreadPoolExecutor() as pool:
            agent.subscribe(tracer)
            pool.submit(asyncio.run, run()).result()
        with Traces(tracer.path) as traces:
            return traces.load_session("last")

    return traced


def lit(tab):
    return set(tab.eval_on_selector_all(".current", "all => all.map(node => node.id)"))


def press(tab, *keys):
    """The number of the event, and the name of the row, that these keys lead to."""
    for key in keys:
        tab.keyboard.press(key)
    return int(tab.input_value("#scrubber")), tab.text_content(f"{SELECTED} .title")


def box(tab, selector):
    return tab.eval_on_selector(selector, "node => node.getBoundingClientRect().toJSON()")


def test_each_step_lights_the_state_and_edge_that_the_machine_took(show):
    events = refund()
    tab = show(events)
    for event, source, dest in follow(enumerate(events, 1)):
        assert lit(tab) == {f"state__{dest}", f"edge__{source}__{event.type}__{dest}"}
        assert tab.text_content(".event h3") == event.type
        tab.keyboard.press("ArrowRight")


@pytest.mark.parametrize(
    ("keys", "place"),
    [
        (["ArrowLeft", "ArrowUp", "PageUp"], (0, "run")),
        (["End", "ArrowRight", "PageDown"], (39, "run")),
        (["End", "ArrowLeft"], (38, "turn 4")),
        (["End", "Home"], (0, "run")),
        (["PageDown", "PageDown"], (17, "turn 2")),
        (["End", "PageUp", "PageUp"], (27, "turn 3")),
        (["PageDown", "ArrowDown", "ArrowDown", "ArrowDown"], (9, "get_order")),
        (["n", "n"], (10, "track_parcel")),
        (["Alt+ArrowRight"], (0, "run")),
    ],
)
def test_the_keys_move_by_event_row_turn_and_problem(show, keys, place):
    assert press(show(refund()), *keys) == place


def test_the_mouse_selects_a_row_and_moves_the_cursor(show):
    tab = show(refund())
    tab.click(".row.tool.failed")
    assert tab.locator(".span h4").all_text_contents() == ["Error", "Result", "Arguments"]
    assert "ToolTimeout" in tab.text_content("#details")
    tab.get_by_label("Next turn").click()
    assert press(tab) == (17, "turn 2")
    tab.fill("#scrubber", "9")
    assert press(tab, "ArrowRight") == (10, "track_parcel")


def test_the_header_and_the_bars_show_the_runs_figures(show):
    tab = show(refund())
    assert tab.locator("#totals dd").all_text_contents() == ["8.7 s", "4", "5", "7", "6,000", "400"]
    run, call = box(tab, ".row.run .bar"), box(tab, ".row.tool.failed .bar")
    seconds = 8.7 / run["width"]
    assert (call["left"] - run["left"]) * seconds == pytest.approx(2.12, abs=0.05)
    assert call["width"] * seconds == pytest.approx(2, abs=0.05)


def test_outcomes_are_written_out(show):
    badges = set(show(refund()).locator(".row .badge").all_text_contents())
    assert badges == {"✕ failed", "↺ rejected", "⊘ denied", "‖ paused"}
    assert show(refund()[:1]).text_content("h1 .badge") == "… unfinished"


def test_markup_and_control_characters_stay_text(show):
    events = one_call(HOSTILE, HOSTILE, HOSTILE, run_id=HOSTILE, session_id=HOSTILE)
    tab, shown = show(events), set()
    assert tab.text_content("#run-id") == HOSTILE_SHOWN
    assert tab.text_content(".row.tool .title") == HOSTILE_SHOWN
    assert tab.text_content(".row.message .title") == HOSTILE_SHOWN
    for _ in events:
        assert tab.locator("img, b").count() == 0
        assert not set(tab.text_content("main") + tab.title()) & set("\u202e\x1b\x00")
        shown.update(tab.locator(".block").all_text_contents())
        tab.keyboard.press("ArrowRight")
    titles = ["Prompt", "Thinking", "Text", "Progress", "Data", "Error", "Result"]
    assert {title + HOSTILE_SHOWN for title in titles} <= shown


def test_a_traced_run_goes_through_the_command_to_the_browser(page, tmp_path):  # noqa: F811
    def look(what: str) -> str:
        return f"<b>{what}</b> password=hunter2"

    script = [[call("look", what="up"), call("nope")], "Found it"]
    with Tracer(tmp_path / "traces.db") as tracer:
        agent = Agent(ScriptedProvider(script), tools=[look])
        agent.subscribe(tracer)
        run_id = agent.run_sync("<img src=x>").run_id
    command = [sys.executable, "-m", "covo_fsm", "traces", "html", run_id[:8], "run.html"]
    subprocess.run(command, cwd=tmp_path, check=True)
    page.goto((tmp_path / "run.html").as_uri())
    assert page.text_content("#run-id") == run_id
    assert press(page, "ArrowRight") == (1, "prompt")
    assert page.text_content(".span pre") == "<img src=x>"
    assert press(page, "n")[1] == "nope"
    page.click(".row.tool.completed")
    assert "<b>up</b> password=[REDACTED]" in page.locator(".span pre").all_text_contents()
    assert page.locator("img, b").count() == 0
    assert press(page, "End")[1] == "run" and "state__agent_end" in lit(page)
    assert "Found it" in page.text_content("#details")


def test_the_policy_refuses_markup_and_loading(browser, tmp_path):  # noqa: F811
    (tmp_path / "trace.html").write_text(render_page(refund()), encoding="utf-8")
    (tmp_path / "dot.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg"/>')
    with browser.new_page() as tab:  # its console will have errors
        tab.goto((tmp_path / "trace.html").as_uri())
        write = "() => { try { document.body.innerHTML = '<b>' } catch (e) { return e.name } }"
        assert tab.evaluate(write) == "TypeError"
        load = """() => new Promise(done => Object.assign(new Image(),
            {onload: () => done("loaded"), onerror: () => done("refused"), src: "dot.svg"}))"""
        assert tab.evaluate(load) == "refused"


def test_two_thousand_turns_draw_only_the_rows_in_view(show):
    tab = show(many_turns(2000))
    assert press(tab, "End", "PageUp", "PageUp") == (1 + 1998 * 7, "turn 1999")
    viewport, row = box(tab, "#viewport"), box(tab, SELECTED)
    assert viewport["top"] <= row["top"] < row["bottom"] <= viewport["bottom"]
    assert box(tab, f"{SELECTED} .bar")["width"] > 20  # the axis has followed
    tab.eval_on_selector("#viewport", "node => node.scrollTop = node.scrollHeight / 2")
    tab.get_by_text("turn 1002", exact=True).wait_for()
    assert tab.locator("*").count() < 1000


def test_ten_megabytes_come_a_page_at_a_time(show):
    tab = show(one_call("a" + "😀" * 5000 + "x" * 10_000_000 + "the end"))
    assert tab.text_content(".span pre") == "a" + "😀" * 5000  # the last one straddles the cut
    tab.get_by_role("button", name="More").first.click()
    assert set(tab.text_content(".span pre")) == {"x"}
    tab.get_by_role("button", name="Last", exact=True).first.click()
    assert tab.text_content(".span pre").endswith("the end")


@pytest.mark.parametrize("width", [340, 800, 1179, 1180, 2200])
def test_nothing_overflows_the_window(show, width):
    long = "w" * 500
    tab = show(one_call(long, long, long, run_id=long))
    tab.set_viewport_size({"width": width, "height": 800})
    tab.keyboard.press("n")
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    assert tab.eval_on_selector("#details", "node => node.scrollWidth <= node.clientWidth")
    assert box(tab, ".row.tool .badge")["right"] <= box(tab, ".row.tool .track")["left"]


@pytest.mark.parametrize(("scheme", "bright"), [("light", True), ("dark", False)])
def test_the_colours_follow_the_system(show, scheme, bright):
    tab = show(refund())
    tab.emulate_media(color_scheme=scheme)
    red = tab.evaluate(r"getComputedStyle(document.body).backgroundColor.match(/\d+/)[0]")
    assert (int(red) > 128) == bright


def facts(tab, within=".span"):
    names, values = (tab.locator(f"{within} {tag}").all_text_contents() for tag in ("dt", "dd"))
    return dict(zip(names, values, strict=True))


def find(tab, text):
    tab.keyboard.press("/")
    tab.keyboard.insert_text(text)
    tab.keyboard.press("Escape")


def test_a_session_shows_each_request_and_lights_its_stage(show, traced):
    tab = show(traced(desk([]), converse))
    assert facts(tab, "#totals")["Cost"] == "$0.0512"
    assert tab.text_content("#flows .state.current text") == "identify"
    tab.locator(".row.message").nth(1).click()
    assert tab.text_content("#flows .state.current text") == "serve"
    assert "+Look at the order." in tab.locator(".request ins").all_text_contents()
    assert "never arrived" not in tab.text_content(".request")
    tab.get_by_text("The whole request").click()
    whole = tab.locator(".request details")
    whole.get_by_text("Order A-1042 never arrived.").wait_for()
    assert "Never refund over 100 euros." in whole.text_content()
    find(tab, "lost → refunded")
    assert tab.text_content("#flows .edge.current text") == "refund"
    tab.get_by_text("Engine's loop").click()
    assert tab.is_visible("#state__tool") and not tab.is_visible("#flows")


def test_search_and_links_lead_to_a_step(show):
    tab = show(many_turns(2000))
    find(tab, "step 1777")
    place = press(tab)
    assert place == (2 + 1776 * 7, "gpt-5") and tab.text_content("#found") == "1 of 1"
    tab.wait_for_url(re.compile(f"#step={place[0] + 1}&"))
    tab.reload()
    assert press(tab) == place and tab.is_visible(SELECTED)
    tab.evaluate("location.hash = 'step=-4&row=nonsense'")
    tab.get_by_text("turn 1", exact=True).wait_for()
    find(tab, "nowhere")
    assert tab.text_content("#found") == "none"
    tab.keyboard.press("End")
    assert tab.get_by_text("turn 2000", exact=True).is_visible()


def batch(ends, arguments=None):
    calls = [ToolCall(f"c{n}", f"tool{n}", arguments or {}) for n in range(len(ends))]
    script = [(0, e.AgentStart()), (0, e.TurnStart()), *reply(0, 0, "", *calls)]
    script += [(0, started(each)) for each in calls]
    script += [(at, ended(each, "No.", "Broken")) for at, each in zip(ends, calls, strict=True)]
    return played([*script, (ends[-1], e.TurnEnd()), (ends[-1], e.AgentEnd())])


def test_waiting_is_not_running_and_long_times_differ(show):
    events = batch([700, 704, 705])
    waited = Notes(attempts=(Attempt(events[0].timestamp + 700),))
    tab = show(RecordedRun(tuple(events), notes={events[-3].seq: waited}))
    assert tab.locator(".row.tool .length").all_text_contents() == [
        "11 min 40 s",
        "11 min 44 s",
        "5 s",
    ]
    tab.get_by_text("tool2", exact=True).click()
    assert facts(tab)["Waited first"] == "11 min 40 s"


def test_the_axis_stands_still_within_a_batch(show):
    tab, axes = show(batch(range(1, 301))), set()
    for name in ("tool60", "tool150", "tool299"):
        tab.fill("#search", name)
        axes.add(tab.text_content("#axis"))
    assert len(axes) == 1


def test_an_error_is_in_view_whatever_was_read_before(show):
    tab = show(batch([1, 2], {"rows": list(range(500))}))
    tab.click(".row.tool")
    tab.eval_on_selector("#details", "node => node.scrollTop = 2000")
    tab.get_by_text("tool1", exact=True).click()
    details, error = box(tab, "#details"), box(tab, "pre.error")
    assert details["top"] < error["top"] < error["bottom"] < details["bottom"]


# For each badge: its text, its colour, and its contrast with what is under it (WCAG 2).
BADGES = """badges => badges.map(badge => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d");
  const light = (...colours) => {
    for (const colour of colours) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1) }
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(c => c / 255)
      .map(c => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const style = getComputedStyle(badge);
  const row = getComputedStyle(document.querySelector('[aria-selected="true"]')).backgroundColor;
  const pair = [light(style.color), light(row, style.backgroundColor)];
  return [badge.textContent, style.color, Math.max(...pair) / Math.min(...pair)];
})"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_each_refusal_has_its_own_badge_and_all_can_be_read(show, traced, scheme):
    tab = show(traced(desk([]), converse))
    tab.emulate_media(color_scheme=scheme)
    tab.set_viewport_size({"width": 1440, "height": 3000})
    tab.get_by_text("set_stage", exact=True).first.wait_for()
    badges = tab.eval_on_selector_all(".badge", BADGES)
    colours = {text.split()[1]: colour for text, colour, _ in badges}
    assert len({colours[name] for name in ("invalid", "denied", "rejected", "failed")}) == 4
    assert min(contrast for _, _, contrast in badges) >= 4.5


def test_recorded_replies_show_thinking_cached_tokens_and_a_failover(show, traced):
    shared("wire")
    thinks = CASES["anthropic/anthropic-thinking-roundtrip-ff9b-0"]
    cached = CASES[
        "anthropic/anthropic-code-execution-files-cache-prefix-stable-messages-sonnet-6454-2"
    ]
    busy = CASES["openai-chat/openrouter-errors-raised-59d9-0"]

    def model(case):
        return replaying(case, name=case["request"]["model"])[1].model

    async def talk(agent):
        await agent.run("Think.", session_id="s", model=[model(busy), model(thinks)])
        await agent.run("Again.", session_id="s", model=model(cached))

    tab = show(traced(Agent(max_retries=0), talk))
    tab.click(".row.message.failed")
    assert "RateLimitError" in tab.text_content("pre.error")
    tab.keyboard.press("ArrowDown")
    assert tab.text_content("pre.thinking") == thinks["expect"]["thinking"]
    assert tab.text_content(".request .eyebrow") == "Messages: 1 as before"
    tab.locator(".row.message").last.click()
    assert facts(tab)["Cached tokens"] and facts(tab)["Cost"].startswith("$0.0")


def test_the_page_of_a_run_on_the_local_model(show, traced, local_model):
    agent = Agent(OpenAIChat("local", base_url=local_model), tools=[add], max_retries=0)
    tab = show(traced(agent, lambda agent: agent.run(ADD_PROMPT, session_id="s")))
    tab.click(".row.message")
    assert "Add two integers" in tab.text_content(".request") and facts(tab)["Input tokens"]
    tab.click(".row.tool.completed")
    assert "42" in tab.locator(".span pre").all_text_contents()
