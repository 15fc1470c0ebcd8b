"""The support example's page, in Chromium."""

import itertools
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from covo_fsm import ProviderError
from covo_fsm.testing import ScriptedProvider, call
from tests.integrations.agui_support import Halting, serving, support_app
from tests.live.browser import browser  # noqa: F401

pytestmark = pytest.mark.live

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
RUN = "**/agent/"
WHOLE = ["Hi", "First half, second half."]


@pytest.fixture
def window(browser):  # noqa: F811
    """An uncaught exception in any of its tabs fails the test."""
    expect.set_options(timeout=15_000)
    errors = []
    with browser.new_context(viewport={"width": 1100, "height": 700}) as context:
        context.on("weberror", lambda each: errors.append(each.error))
        yield context
    assert errors == []


@pytest.fixture
def shop(window, tmp_path):
    """Serves the app with a model, and opens a tab on it. A second call restarts the server."""
    with ExitStack() as server:

        def start(model=None, chat=""):
            server.close()
            address = server.enter_context(serving(support_app(model, tmp_path / "s.db")))
            return visit(window, f"{address}/#{chat}")

        yield start


def visit(window, address):
    tab = window.new_page()
    tab.goto(address)
    return tab


def wait_until_idle(tab):
    expect(tab.locator("#send")).to_have_attribute("aria-disabled", "false")


def send(tab, text):
    wait_until_idle(tab)
    tab.fill("#prompt", text)
    tab.click("#send")


def ask_for_refund(tab):
    send(tab, "Refund order A1")
    expect(tab.locator("#calls")).to_contain_text("euros: 80")


def expect_lines(tab, lines):
    expect(tab.locator("#messages > div")).to_have_text(lines)


def expect_last_line(tab, text):
    expect(tab.locator("#messages > div").last).to_have_text(text)


def expect_stage(tab, stage):
    expect(tab.locator("#stages [aria-current=true]")).to_have_attribute("data-state", stage)


def test_a_refund_is_approved_after_a_refresh(shop):
    tab = shop()
    ask_for_refund(tab)
    expect_stage(tab, "helping")

    tab.select_option("#user", "customer-2")
    expect_stage(tab, "welcome")
    expect(tab.locator("#messages")).to_be_empty()
    expect(tab.locator("#approval")).to_be_hidden()
    tab.select_option("#user", "customer-1")
    expect(tab.locator("#approval")).to_be_visible()

    tab.reload()
    tab.click("#approve")
    expect(tab.locator("#loop [aria-current=true]")).to_have_text("agent_end")
    lines = tab.locator("#messages > div").all_inner_texts()
    assert lines[-2:] == ["✓ refund", "I have refunded 80 euros for order A1."]
    expect_stage(tab, "refunded")
    tab.reload()
    expect_stage(tab, "refunded")
    expect_lines(tab, lines)


@pytest.mark.parametrize("is_duplicate", [False, True])
def test_each_tab_keeps_its_own_chat_and_customer(shop, window, is_duplicate):
    first = shop()
    ask_for_refund(first)
    if is_duplicate:  # which has a copy of the first one's storage too
        with window.expect_page() as opened:
            first.evaluate("void window.open(location.href)")
        second = opened.value
        expect(second.locator("#approval")).to_be_visible()
        second.click("#new")
    else:
        second = visit(window, first.url.partition("#")[0])
    expect_stage(second, "welcome")
    second.select_option("#user", "customer-2")
    send(second, "Refund order B2")
    expect(second.locator("#calls")).to_contain_text("euros: 45")

    first.click("#approve")
    expect_last_line(first, "I have refunded 80 euros for order A1.")
    for tab in (first, second):
        tab.reload()
    expect_last_line(first, "I have refunded 80 euros for order A1.")
    expect(second.locator("#calls")).to_contain_text("euros: 45")


def test_an_approval_that_another_tab_has_rejected_catches_up(shop, window):
    first = shop()
    ask_for_refund(first)
    second = visit(window, first.url)
    second.click("#reject")
    expect_last_line(second, "All right, I have not refunded it.")
    first.click("#approve")
    expect(first.locator("#notice")).to_contain_text("moved on")
    expect(first.locator("#messages")).to_contain_text("✗ refund")
    expect(first.locator("#approval")).to_be_hidden()


def test_an_order_stays_refunded_after_a_restart(shop, window):
    first = shop()
    second = visit(window, first.url.partition("#")[0])
    for tab in (first, second):
        ask_for_refund(tab)
    first.click("#approve")
    expect_last_line(first, "I have refunded 80 euros for order A1.")

    second = shop(chat=second.url.partition("#")[2])
    second.click("#approve")
    expect_last_line(second, "Order A1 has been refunded already.")
    send(second, "Refund order A1")
    expect_last_line(second, "Order A1 is a kettle for 80 euros. It is refunded.")


def lose_the_answer(route):
    route.fetch()
    route.abort()


FAULTS = {
    "no network": lambda route: route.abort(),
    "a proxy's error": lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"),
    "signed out": lambda route: route.fulfill(status=401),
    "an empty stream": lambda route: route.fulfill(status=200, body=""),
    "a lost answer": lose_the_answer,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_send_keeps_its_text_and_is_sent_once(shop, fault):
    tab = shop(ScriptedProvider(["Hello."]))
    tab.route(RUN, FAULTS[fault], times=1)
    send(tab, "Hi")
    expect(tab.locator("#retry")).to_be_visible()
    expect(tab.locator("#prompt")).to_have_value("Hi")
    expect_lines(tab, [])
    assert not any(raw in tab.inner_text("#notice") for raw in ("fetch", "502", "401", "Gateway"))

    tab.click("#retry")
    expect_lines(tab, ["Hi", "Hello."])
    expect(tab.locator("#prompt")).to_have_value("")
    expect(tab.locator("#prompt")).to_be_focused()
    expect(tab.locator("#status")).to_be_empty()


def test_a_text_that_was_not_sent_outlasts_a_refresh(shop):
    tab = shop()
    tab.route(RUN, FAULTS["no network"])
    send(tab, "Hi")
    expect(tab.locator("#retry")).to_be_visible()
    tab.reload()
    expect(tab.locator("#prompt")).to_have_value("Hi")


def test_a_failed_approval_is_tried_again(shop):
    tab = shop()
    ask_for_refund(tab)
    tab.route(RUN, FAULTS["no network"], times=1)
    tab.click("#approve")
    expect(tab.locator("#retry")).to_be_visible()
    expect(tab.locator("#approval")).to_be_visible()
    tab.click("#retry")
    expect_last_line(tab, "I have refunded 80 euros for order A1.")


@pytest.mark.parametrize("path", ["**/stages", "**/connect"])
def test_a_page_that_could_not_load_is_tried_again(shop, path):
    tab = shop()
    expect_stage(tab, "welcome")
    tab.route(path, FAULTS["no network"], times=1)
    tab.reload()
    tab.click("#retry")
    expect_stage(tab, "welcome")


def test_a_send_to_a_busy_chat_keeps_its_text(shop, window):
    first = shop(model := Halting())
    second = visit(window, first.url)
    wait_until_idle(second)
    send(first, "Hi")
    expect_lines(first, ["Hi", "First half,"])
    send(second, "And me")
    expect_lines(second, ["Hi", "First half,"])
    model.go.set()
    wait_until_idle(second)
    expect(second.locator("#notice")).to_contain_text("not sent")
    expect(second.locator("#prompt")).to_have_value("And me")
    second.click("#retry")
    expect_lines(second, [*WHOLE, "And me", WHOLE[1]])


def double_click_slowly(tab, button, in_between):
    tab.hover(button)
    for count in (1, 2):
        tab.mouse.down(click_count=count)
        tab.mouse.up(click_count=count)
        in_between()


def test_a_double_click_on_send_sends_once_and_stops_nothing(shop):
    tab = shop(model := Halting())
    wait_until_idle(tab)
    tab.fill("#prompt", "Hi")
    double_click_slowly(tab, "#send", lambda: expect_lines(tab, ["Hi", "First half,"]))
    model.go.set()
    expect_lines(tab, WHOLE)
    expect(tab.locator("#prompt")).to_be_focused()


def test_a_double_click_does_not_decide_on_the_next_call(shop):
    refunds = (call("refund", order="A1", euros=euros) for euros in (80, 40))
    tab = shop(ScriptedProvider([call("look_up", order="A1"), *refunds, "Both were decided."]))
    ask_for_refund(tab)
    posts = []
    tab.on("request", posts.append)
    second_call = tab.locator("#calls", has_text="euros: 40")
    double_click_slowly(tab, "#reject", expect(second_call).to_be_visible)
    expect(tab.locator("#prompt")).to_be_focused()
    assert len(posts) == 1


def test_a_reply_streams_on_across_a_refresh(shop):
    tab = shop(model := Halting())
    send(tab, "Hi")
    for then in (tab.reload, model.go.set):
        expect_lines(tab, ["Hi", "First half,"])
        expect(tab.locator("#loop [aria-current=true]")).to_have_attribute("data-state", "message")
        then()
    expect_lines(tab, WHOLE)
    assert model.requests == 1


def test_stop_takes_the_half_reply_back(shop):
    tab = shop(Halting())
    send(tab, "Hi")
    expect(tab.locator(".assistant")).to_be_visible()
    tab.click("#stop")
    expect(tab.locator("#notice")).to_contain_text("Stopped.")
    expect_lines(tab, ["Hi"])


def test_stop_during_a_slow_send_stops_the_run(shop):
    tab = shop(Halting())
    held = []
    tab.route(RUN, lambda route: held.append(route))
    send(tab, "Hi")
    with tab.expect_response("**/cancel"):
        tab.click("#stop")
    expect(tab.locator("#notice")).to_contain_text("Stopping")
    held[0].continue_()
    expect(tab.locator("#notice")).to_contain_text("Stopped.")
    expect(tab.locator(".assistant")).to_have_count(0)


def test_a_selection_and_the_scroll_position_stay_while_a_reply_streams(shop):
    tab = shop(model := Halting("line\n" * 80, "more\n" * 80))
    send(tab, "Hi")
    expect(tab.locator(".assistant")).to_be_visible()
    assert tab.evaluate("scroller.scrollTop") > 0  # it follows the reply until the user scrolls
    tab.evaluate("scroller.scrollTop = 0")
    tab.dblclick(".assistant", position={"x": 25, "y": 20})
    model.go.set()
    wait_until_idle(tab)
    expect(tab.locator(".assistant")).to_contain_text("more")
    assert tab.evaluate("[scroller.scrollTop, getSelection().toString()]") == [0, "line"]


def test_the_keyboard_alone_gets_a_refund_and_a_new_chat(shop):
    tab = shop()

    def press(button):
        for presses in itertools.count():
            if tab.evaluate("document.activeElement.id") == button:
                break
            assert presses < 5
            tab.keyboard.press("Shift+Tab")
        tab.keyboard.press("Enter")
        expect(tab.locator("#prompt")).to_be_focused()

    wait_until_idle(tab)
    tab.keyboard.type("Refund order A1\n\n")
    expect(tab.locator("#approval")).to_be_visible()
    press("approve")
    expect_last_line(tab, "I have refunded 80 euros for order A1.")
    press("new")
    expect_lines(tab, [])


def test_a_failure_is_tried_again_after_a_refresh_and_markup_stays_text(shop):
    tab = shop(ScriptedProvider([ProviderError("down"), [MARKUP, call(MARKUP)], "Done."]))
    send(tab, MARKUP)
    expect(tab.locator("#notice")).to_contain_text("Sorry, something went wrong")
    tab.reload()
    tab.click("#retry")
    expect_lines(tab, [MARKUP, MARKUP, f"✗ {MARKUP}", "Done."])
    assert tab.locator("main img, main b").count() == 0
