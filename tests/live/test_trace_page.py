"""The trace page, opened from a file in real Chromium."""

import subprocess
import sys

import pytest

from covo_fsm import Agent
from covo_fsm.machine.follow import follow
from covo_fsm.testing import ScriptedProvider, call
from covo_fsm.tracing import Tracer
from covo_fsm.tracing.page import render_page
from tests.live.browser import browser, page  # noqa: F401
from tests.tracing.page_runs import HOSTILE, HOSTILE_SHOWN, many_turns, one_call, refund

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
    assert tab.locator(".span h4").all_text_contents() == ["Arguments", "Error", "Result"]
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
    assert badges == {"✕ failed", "↺ rejected", "» skipped", "‖ paused"}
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
