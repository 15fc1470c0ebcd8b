import re
import runpy
import signal
import subprocess
import sys

import httpx
import pytest

from covo_fsm import Approve, Deny
from covo_fsm.testing import ScriptedProvider, call
from tests.integrations.agui_support import answer, parse, say, text_of
from tests.support import ROOT


def test_the_worker_does_a_redelivered_job_once(tmp_path):
    command = [sys.executable, "-W", "error", ROOT / "examples/worker.py"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).splitlines() == [
        "(paging billing)",
        "ticket 1: 'Sent to billing.'",
        "(paging shipping)",
        "ticket 2: 'Sent to shipping.'",
        "ticket 1: 'Sent to billing.'",
    ]


async def test_the_support_flow_refunds_only_an_order_that_it_has_looked_up(tmp_path):
    app = runpy.run_path(ROOT / "examples/support/app.py")
    orders = "A1", "A2"
    app["open_shop"](tmp_path / "shop.db", [(name, "ada", "a cup", 5, "sent") for name in orders])
    account = app["Account"](tmp_path / "shop.db", "ada")
    first, second = (call("refund", order=name, euros=5) for name in orders)
    model = ScriptedProvider([first, [call("look_up", order="A1"), second, first], "Done."])
    async with app["make_agent"](model, tmp_path / "s.db") as agent:
        (waiting,) = (await agent.run("Refund both.", session_id="s", deps=account)).pending
        result = await agent.resume("s", {waiting.id: Approve()}, deps=account)
    assert result.stage == "refunded"
    assert [account.find(order)["status"] for order in orders] == ["refunded", "sent"]
    with pytest.raises(Deny, match="refunded already"):  # as for a chat that has passed the guard
        account.mark_refunded("A1")


@pytest.mark.deep
def test_the_support_app_refunds_an_own_order_once(tmp_path):
    command = [sys.executable, ROOT / "examples/support/app.py", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
            address = next(filter(None, found))[0]

            def run(body, user="customer-1"):
                headers = {"x-demo-user": user}
                return parse(httpx.post(f"{address}/agent/", json=body, headers=headers).text)

            assert "Stand-in sign-in" in httpx.get(address).text
            assert httpx.post(f"{address}/agent/", json=say("Hi")).status_code == 401
            assert "no order A1" in text_of(run(say("Refund A1"), "customer-2"))
            (interrupt,) = run(say("Refund A1"))[-1]["outcome"]["interrupts"]
            assert "refunded 80 euros" in text_of(run(answer(interrupt, approved=True)))
            assert "It is refunded" in text_of(run(say("Refund A1")))
        finally:
            server.send_signal(signal.SIGINT)
