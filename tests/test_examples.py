import subprocess
import sys

import pytest

from covo_fsm.testing import check_trace
from tests.support import ROOT


@pytest.fixture
def example(tmp_path):
    def run(name, *arguments, typed=""):
        command = [sys.executable, "-W", "error", ROOT / "examples" / name, *arguments]
        done = subprocess.run(command, cwd=tmp_path, input=typed, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


def test_greetings(example):
    assert example("greetings.py") == "Hello from an extension!\n"


def test_todo_keeps_sessions_apart(example):
    assert example("todo.py") == "work ['Send the report']\nhome ['Buy milk', 'Water the plants']\n"


def test_policies(example, tmp_path):
    output = example("policies.py")
    assert "delete_order is not permitted" in output
    assert "guarantee" not in output
    assert output.endswith("assistant: Order 7 has been shipped.\n")
    audit = (tmp_path / "audit.jsonl").read_text()
    assert "shipped" in audit
    assert "not for the audit trail" not in audit


def test_a_refund_is_approved_once_by_another_process(example):
    assert example("refund.py", "ask").startswith("Waiting for approval: refund(")
    assert example("refund.py", "approve") == "Refunded 80 euros for order A1.\n"
    assert example("refund.py", "approve") == "Nothing is pending.\n"


def test_the_chat_goes_on_after_a_restart(example):
    assert example("chat.py", typed="Hello\n") == "That was line 1.\n"
    assert example("chat.py", typed="Again\n").splitlines() == [
        "user: Hello",
        "assistant: That was line 1.",
        "That was line 2.",
    ]


def test_the_hand_written_loop_gives_a_legal_trace(example):
    lines = example("own_loop.py").splitlines()
    check_trace(lines)
    assert "The sum is 42." in lines[-3]


@pytest.mark.deep
def test_the_pytest_example_passes():
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "test_todo.py"]
    done = subprocess.run(command, cwd=ROOT / "examples", capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout
