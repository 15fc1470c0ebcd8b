"""A coding agent. It plans first, reads a file before it edits it, and tests before it answers.

pip install "covo-fsm[prices]"
python coder.py                      # a scripted model mends a sample in a temporary folder
python coder.py FOLDER TASK MODEL    # such as: shop "Add a discount" openai:gpt-6-luna
covo-fsm diagram --agent coder.py:make_agent

Then give it another task, or type /undo to take the last one back, with its edits. Ctrl-C stops a
task, and Ctrl-D ends the program.

Its file tools cannot leave the folder. But tests run the model's code with your rights, so each run
waits for your approval. To do without that, run them in a container.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from covo_fsm import Agent, Approve, CovoError, Flow, ToolContext, ToolError, Usage, printable, tool
from covo_fsm.rules import always, matching, only
from covo_fsm.testing import ScriptedProvider, call

SESSION = "coder"
READ_FIRST, TEST_EDITS = "read first", "test your edits"


def contents(file):
    """A file's text, or None. Its line endings stay as they are, so that undo is exact."""
    return file.read_bytes().decode(errors="surrogateescape") if file.is_file() else None


class Workspace:
    def __init__(self, folder):
        self.folder = Path(folder).resolve()

    def locate(self, path):
        """Where a path leads, links and all. Hidden files, like .env and .git, are off limits."""
        file = Path(os.path.realpath(self.folder / path))
        if not file.is_relative_to(self.folder):
            return None
        is_hidden = any(part.startswith(".") for part in file.relative_to(self.folder).parts)
        return None if is_hidden else file

    def require(self, path):
        if file := self.locate(path):
            return file
        raise ToolError(f"{path} is hidden, or outside the folder.")

    def file_exists(self, call):
        file = self.locate(call.arguments["path"])
        return file is not None and file.exists()

    def is_as_last_seen(self, call, earlier):
        """An edit replaces all of a file, so it would lose whatever the model has not seen."""
        seen = earlier.result if earlier.name == "read" else earlier.arguments["text"]
        return seen == contents(self.require(call.arguments["path"]))

    def list_files(self, path: str = ".") -> list[str]:
        """List what a folder of the project holds."""
        return sorted(file.name for file in self.require(path).iterdir() if self.locate(file))

    def read(self, path: str) -> str:
        """Read a file."""
        if (text := contents(self.require(path))) is None:
            raise ToolError(f"There is no file {path}.")
        return text

    def edit(self, context: ToolContext, path: str, text: str) -> str:
        """Replace the whole text of a file, or create it."""
        file = self.require(path)
        context.state.setdefault("edits", []).append([str(file), contents(file), text])
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text.encode())
        return "Written."

    @tool(needs_approval=True)
    def run_tests(self) -> str:
        """Run the project's tests."""
        command = [sys.executable, "-B", "-m", "unittest"]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=60)
        if done.returncode:
            raise ToolError(done.stderr)  # so passing tests are still owed
        return "The tests pass."


def submit_plan(steps: list[str]) -> str:
    """Say what you will change. Only then can you edit."""
    return "Go ahead."


def make_agent(folder="project", model=None):
    work = Workspace(folder)

    flow = Flow()
    flow.stage("plan", prompt="Study the code, and submit a plan.")
    flow.stage("act", prompt="Carry out your plan.", tools=[work.edit, work.run_tests])
    flow.edge("plan", "act", on=submit_plan, unknown="stay")

    rules = [
        only(
            matching(work.edit, work.file_exists),
            after=[work.read, work.edit],
            same="path",
            where=work.is_as_last_seen,
            name=READ_FIRST,
            reason="Read the file as it is now. The user may have changed it.",
        ),
        always(work.run_tests, after=work.edit, name=TEST_EDITS),
    ]
    return Agent(model or scripted(), tools=[work.list_files, work.read], flow=flow, rules=rules)


BROKEN = "def total(prices):\n    return max(prices)\n"
MENDED = "def total(prices):\n    return sum(prices)\n"
TEST = """\
import unittest, shop

class Total(unittest.TestCase):
    def test_adds(self):
        self.assertEqual(shop.total([2, 3]), 5)
"""
SCRIPT = [
    call("edit", path="shop.py", text=MENDED),  # refused: there is no plan yet
    call("submit_plan", steps=["Use sum in total.", "Add a test."]),
    call("edit", path="shop.py", text=MENDED),  # refused: it has not read the file
    call("read", path="shop.py"),
    call("edit", path="shop.py", text=MENDED),
    call("edit", path="test_shop.py", text=TEST),  # a new file needs no reading
    "Done.",  # rejected: tests are owed
    call("run_tests"),
    "total now adds the prices, and a new test shows it.",
]


def scripted():
    replies = iter(SCRIPT)
    last = "That was all of my script. Try /undo."
    model = ScriptedProvider(lambda request: [Usage(900, 100), next(replies, last)])
    model.price = lambda usage: usage.total_tokens / 1_000_000
    return model


def say(text, end="\n"):
    print(printable(text, keep="\n\t"), end=end, flush=True)


def show(event):
    if event.type == "message_update" and event.kind == "text":
        say(event.delta, end="")
    elif event.type == "message_start" and event.attempt > 1:
        say(" [trying again]")
    elif event.type == "history_append" and event.message.role == "assistant":
        say("", end="\n" if event.message.text else "")
    elif event.type == "tool_execution_start":
        say(f"{event.name} {event.arguments}")
    elif event.type == "tool_skipped" and event.reason == "denied":
        say(f"  refused: {event.detail!r}")


def ask(agent, question):
    """Each question comes with what has been spent so far, on tasks that were undone too."""
    session = agent.session_sync(SESSION)
    spent = f"{session.usage.total_tokens} tokens"
    return input(f"[{spent if session.cost is None else f'${session.cost:.4f}'}] {question}")


def work_on(agent, task):
    result = agent.run_sync(task, session_id=SESSION)
    while result.pending:
        if ask(agent, "Run the tests? [y/N] ") != "y":
            say("Stopped. The edits are not tested.")
            return
        result = agent.resume_sync(SESSION, {each.id: Approve() for each in result.pending})


def undo(agent):
    """Take back the last task. `rewind` does not touch the world, so the files are up to us."""
    session = agent.session_sync(SESSION)
    if session.last_prompt is None:
        say("There is nothing to undo.")
        return
    rewound = agent.rewind_sync(SESSION, before=session.last_prompt)
    agent.forget_sync(SESSION, READ_FIRST)  # the rule remembers what the model no longer does
    agent.set_stage_sync(SESSION, "plan")
    still_made = len(rewound.state.get("edits", []))
    if not still_made:
        agent.forget_sync(SESSION, TEST_EDITS)
    for name, before, after in reversed(session.state.get("edits", [])[still_made:]):
        file = Path(name)
        if contents(file) != after:
            say(f"Kept {file}, which has changed since.")
        elif before is None:
            file.unlink()
        else:
            file.write_bytes(before.encode())
    say("Undone.")


def main(folder, line, model=None):
    with make_agent(folder, model) as agent, suppress(EOFError, KeyboardInterrupt):
        agent.subscribe(show)
        while True:
            try:
                if line == "/undo":
                    undo(agent)
                elif line:
                    work_on(agent, line)
            except (CovoError, KeyboardInterrupt) as error:  # its edits can still be undone
                say(f"\nStopped. {error}")
            line = ask(agent, "> ").strip()


if __name__ == "__main__":
    if sys.argv[1:]:
        folder, task, model = sys.argv[1:]
        main(folder, task, model)
    else:
        with tempfile.TemporaryDirectory() as sample:
            Path(sample, "shop.py").write_text(BROKEN)
            main(sample, "total gives the wrong sum. Mend it.")
