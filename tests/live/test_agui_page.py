"""The support example's page, in Chromium."""

import pytest
from playwright.sync_api import expect

from covo_fsm import ProviderError
from covo_fsm.testing import ScriptedProvider, call
from tests.integrations.agui_support import Halting, serving, support_app
from tests.live.browser import browser, page  # noqa: F401

pytestmark = pytest.mark.live

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


def send(tab, text):
    expect(tab.locator("#send")).to_be_visible()
    tab.fill("#prompt", text)
    tab.click("#send")


def expect_stage(tab, stage):
    expect(tab.locator("#stages [aria-current=true]")).to_have_attribute("data-state", stage)


@pytest.fixture
def tab(page):  # noqa: F811
    expect.set_options(timeout=30_000)
    return page


def test_a_refund_is_approved_after_a_refresh(tab, tmp_path):
    with serving(support_app(None, tmp_path / "s.db")) as address:
        tab.goto(address)
        send(tab, "Refund order A1")
        expect(tab.locator("#calls")).to_contain_text("euros: 80")
        expect_stage(tab, "helping")

        tab.select_option("#user", "customer-2")
        expect(tab.locator("#send")).to_be_visible()
        expect(tab.locator("#messages")).to_be_empty()
        expect(tab.locator("#approval")).to_be_hidden()
        expect_stage(tab, "welcome")
        tab.select_option("#user", "customer-1")
        expect(tab.locator("#approval")).to_be_visible()

        tab.reload()
        tab.get_by_role("button", name="Approve").click()
        expect(tab.locator("#loop [aria-current=true]")).to_have_text("agent_end")
        lines = tab.locator("#messages > div").all_inner_texts()
        assert lines[-2:] == ["✓ refund", "I have refunded 80 euros for order A1."]
        expect_stage(tab, "refunded")
        tab.reload()
        expect_stage(tab, "refunded")
        expect(tab.locator("#messages > div")).to_have_text(lines)


def test_an_approval_that_another_tab_has_rejected_catches_up(browser, tmp_path):  # noqa: F811
    with serving(support_app(None, tmp_path / "s.db")) as address, browser.new_context() as window:
        first, second = window.new_page(), window.new_page()
        first.goto(address)
        send(first, "Refund order A1")
        first.wait_for_selector("#approval")
        second.goto(address)
        second.get_by_role("button", name="Reject").click()
        second.wait_for_selector("text=A person rejected")
        first.get_by_role("button", name="Approve").click()
        expect(first.locator("#notice")).to_contain_text("moved on")
        expect(first.locator("#messages")).to_contain_text("✗ refund")


def test_a_reply_streams_on_across_a_refresh(tab, tmp_path):
    model = Halting()
    with serving(support_app(model, tmp_path / "s.db")) as address:
        tab.goto(address)
        send(tab, "Hi")
        for then in (tab.reload, model.go.set):
            expect(tab.locator("#messages > div")).to_have_text(["Hi", "First half,"])
            expect(tab.locator("#loop [aria-current=true]")).to_have_attribute(
                "data-state", "message"
            )
            then()
        expect(tab.locator("#messages > div")).to_have_text(["Hi", "First half, second half."])
        assert model.requests == 1


def test_stop_takes_the_half_reply_back(tab, tmp_path):
    with serving(support_app(Halting(), tmp_path / "s.db")) as address:
        tab.goto(address)
        send(tab, "Hi")
        expect(tab.locator(".assistant")).to_be_visible()
        tab.click("#stop")
        expect(tab.locator("#notice")).to_contain_text("Stopped.")
        expect(tab.locator("#messages > div")).to_have_text(["Hi"])


def test_a_failure_is_tried_again_after_a_refresh_and_markup_stays_text(tab, tmp_path):
    model = ScriptedProvider([ProviderError("down"), [MARKUP, call(MARKUP)], "Done."])
    with serving(support_app(model, tmp_path / "s.db")) as address:
        tab.goto(address)
        send(tab, MARKUP)
        expect(tab.locator("#notice")).to_contain_text("The run failed.")
        tab.reload()
        tab.click("#retry")
        lines = [MARKUP, MARKUP, f"✗ {MARKUP}", "Done."]
        expect(tab.locator("#messages > div")).to_have_text(lines)
        assert tab.locator("main img, main b").count() == 0
