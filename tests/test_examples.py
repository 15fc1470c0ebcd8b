import runpy
import subprocess
import sys

import pytest

from covo_fsm import Approve, ProviderError
from covo_fsm.testing import ScriptedProvider, call, check_trace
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


def test_triage_takes_each_question_to_its_specialist(example):
    lines = example("triage.py").splitlines()
    speakers = [line.partition(":")[0] for line in lines if not line.startswith(" ")]
    assert speakers[1::2] == ["shipping", "billing", "repairs"]
    assert [line for line in lines if "refused" in line] == ["  (refused 'list_charges')"]


def test_the_coder_plans_reads_tests_and_undoes_with_a_running_cost(example):
    *steps, tests, answer, undone, nothing, _ = example(
        "coder.py", typed="y\n/undo\n/undo\n"
    ).splitlines()
    expected = ["refused:", "submit_plan", "refused:", "read", "edit", "edit"]
    assert [step.split()[0] for step in steps] == expected
    assert tests == "[$0.0080] Run the tests? [y/N] run_tests {}"
    assert "a new test shows it" in answer
    assert undone == "[$0.0090] > Undone."
    assert nothing == "[$0.0090] > There is nothing to undo."


def test_the_coder_runs_no_code_without_a_yes(example):
    assert "[y/N] Stopped. The edits are not tested.\n" in example("coder.py", typed="\n")


PLAN, TESTS = call("submit_plan", steps=[]), call("run_tests")


def edit(text, path="a.py"):
    return call("edit", path=path, text=text)


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    """Runs the coder on a.py. It is given lines to read, and the user's own doings in between."""
    (tmp_path / "a.py").write_bytes(b"one\r\n")
    main = runpy.run_path(ROOT / "examples/coder.py")["main"]

    def run(replies, *steps):
        left = list(steps)

        def read_line(question):
            while left and callable(left[0]):
                left.pop(0)()
            if not left:
                raise EOFError
            return left.pop(0)

        monkeypatch.setattr("builtins.input", read_line)
        main(tmp_path, "Go.", ScriptedProvider(replies))
        return {file.name: file.read_bytes() for file in tmp_path.iterdir()}

    return run


READ = call("read", path="a.py")
TWO_TASKS = [PLAN, READ, edit("two"), TESTS, edit("3"), edit("4"), edit("", "b.py"), TESTS]


@pytest.mark.parametrize(("undos", "text"), [(1, b"two"), (2, b"one\r\n")])
def test_undo_takes_back_the_files_of_one_task_at_a_time(terminal, undos, text):
    assert terminal(TWO_TASKS, "n", "More.", "n", *["/undo"] * undos) == {"a.py": text}


@pytest.mark.parametrize("name", ["a.py", "b.py"])
def test_undo_keeps_what_the_user_has_written_since(terminal, tmp_path, name, capsys):
    def write():
        (tmp_path / name).write_bytes(b"mine \xff")

    files = terminal(TWO_TASKS, "n", "More.", "n", write, "/undo", "/undo")
    assert files == {"a.py": b"one\r\n"} | {name: b"mine \xff"}
    assert f"{name}, which has changed since." in capsys.readouterr().out


def test_the_coder_does_not_overwrite_what_the_user_has_written_since_it_read(terminal, tmp_path):
    def write():
        (tmp_path / "a.py").write_text("mine")

    assert terminal([PLAN, READ, "Seen.", edit("two"), "No."], write, "Edit.") == {"a.py": b"mine"}


def test_the_coder_does_not_overwrite_a_file_that_it_cannot_read_exactly(terminal, tmp_path):
    (tmp_path / "a.py").write_bytes(b"\xff")
    assert terminal([PLAN, READ, edit("two"), "No."]) == {"a.py": b"\xff"}


def test_after_an_undo_the_coder_plans_and_reads_again(terminal, capsys):
    replies = [PLAN, READ, "Seen.", READ, edit("unplanned"), PLAN, "Planned."]
    replies += [PLAN, edit("unread"), "No."]
    assert terminal(replies, "/undo", "Again.", "/undo", "Again.") == {"a.py": b"one\r\n"}
    assert capsys.readouterr().out.count("refused:") == 2


def test_a_reply_streams_and_the_edits_of_a_failed_task_are_undone(terminal, capsys):
    replies = [PLAN, READ, edit("two"), ProviderError("down")]
    replies.append(["Half \x1b[2J", ProviderError("cut")])
    assert terminal(replies, "/undo", "Again.") == {"a.py": b"one\r\n"}
    assert "Undone.\nHalf \\u001b[2J\nStopped." in capsys.readouterr().out


@pytest.fixture
def coder(tmp_path):
    """Makes the coder for the folder `project`, with a model that plans and then goes on so."""
    (tmp_path / "project").mkdir()
    make_agent = runpy.run_path(ROOT / "examples/coder.py")["make_agent"]
    return lambda *replies: make_agent(tmp_path / "project", ScriptedProvider([PLAN, *replies]))


@pytest.mark.parametrize(
    "path", ["../notes", "{}/notes", "link/notes", "../project-2/new", ".env", ".git/config"]
)
async def test_the_coder_stays_in_its_folder(path, coder, tmp_path):
    (tmp_path / "project/link").symlink_to(tmp_path)
    for private in ("notes", "project/.env"):
        (tmp_path / private).write_text("private")
    path = path.format(tmp_path)
    calls = [call("read", path=path), call("edit", path=path, text=""), call("list_files")]
    result = await coder(calls, "Done.").run("Go.")
    refusal = f"{path} is hidden, or outside the folder."
    assert [m.text for m in result.messages if m.role == "tool"][1:] == [refusal, refusal, "[]"]
    assert (tmp_path / "notes").read_text() == "private"


@pytest.mark.parametrize("path", ["a.py", "./a.py", "missing/../a.py"])
async def test_the_coder_edits_no_unread_file_by_any_name(path, coder, tmp_path):
    (tmp_path / "project/a.py").write_text("kept")
    result = await coder(call("edit", path=path, text=""), "Done.").run("Go.")
    assert "Refused by the rule" in result.messages[-2].text
    assert (tmp_path / "project/a.py").read_text() == "kept"


async def test_the_coder_gives_no_answer_while_its_tests_fail(coder):
    broken = call("edit", path="test_a.py", text="1 / 0")
    agent = coder([broken, call("run_tests")], "Done.", call("run_tests"))
    (waiting,) = (await agent.run("Go.", session_id="s")).pending
    result = await agent.resume("s", {waiting.id: Approve()})
    assert result.status == "paused"
    assert any("ZeroDivisionError" in message.text for message in result.messages)


@pytest.mark.deep
@pytest.mark.parametrize(("file", "count"), [("test_todo.py", 1), ("test_guard.py", 2)])
def test_the_pytest_examples_pass(file, count):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", file]
    done = subprocess.run(command, cwd=ROOT / "examples", capture_output=True, text=True)
    assert f"{count} passed" in done.stdout, done.stdout
