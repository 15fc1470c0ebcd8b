"""A coding agent. It plans first, reads a file before it edits it, and tests before it answers.

python coder.py                      # a scripted model mends a sample in a temporary folder
python coder.py FOLDER TASK MODEL    # such as: shop "Add a discount" openai:gpt-6-luna
covo-fsm diagram --agent coder.py:make_agent

Its file tools cannot leave the folder. But tests run the model's code with your rights, so each run
waits for your approval. To do without that, run them in a container.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from covo_fsm import Agent, Approve, Flow, ToolError, tool
from covo_fsm.rules import always, matching, only
from covo_fsm.testing import ScriptedProvider, call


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

    def list_files(self, path: str = ".") -> list[str]:
        """List what a folder of the project holds."""
        return sorted(file.name for file in self.require(path).iterdir() if self.locate(file))

    def read(self, path: str) -> str:
        """Read a file."""
        file = self.require(path)
        if not file.is_file():
            raise ToolError(f"There is no file {path}.")
        return file.read_text(encoding="utf-8")

    def edit(self, path: str, text: str) -> str:
        """Replace the whole text of a file, or create it."""
        file = self.require(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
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
        only(matching(work.edit, work.file_exists), after=work.read, same="path"),
        always(work.run_tests, after=work.edit),
    ]
    model = model or ScriptedProvider(SCRIPT)
    return Agent(model, tools=[work.list_files, work.read], flow=flow, rules=rules)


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


def show(event):
    if event.type == "tool_execution_start":
        print(f"{event.name} {event.arguments}")
    elif event.type == "tool_skipped" and event.reason == "denied":
        print(f"  refused: {event.detail!r}")


def main(folder, task, model=None):
    with make_agent(folder, model) as agent:
        agent.subscribe(show)
        result = agent.run_sync(task, session_id="task")
        while result.pending:
            if input("Run the tests? [y/N] ") != "y":
                print("Stopped. The edits are not tested.")
                return
            result = agent.resume_sync("task", {each.id: Approve() for each in result.pending})
        print(repr(result.output))


if __name__ == "__main__":
    if sys.argv[1:]:
        folder, task, model = sys.argv[1:]
        main(folder, task, model)
    else:
        with tempfile.TemporaryDirectory() as sample:
            Path(sample, "shop.py").write_text(BROKEN)
            main(sample, "total gives the wrong sum. Mend it.")
