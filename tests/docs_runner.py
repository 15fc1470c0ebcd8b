"""Runs one page's examples as one program, in the current folder: `python docs_runner.py PAGE`.

A Python block that begins with a comment like `# app.py` is also saved under that name. In a
console block, each line that begins with `$ covo-fsm` or `$ pytest` is run, and must succeed.
"""

import ast
import asyncio
import contextlib
import inspect
import re
import shlex
import subprocess
import sys
import types
from pathlib import Path

from covo_fsm import Usage, cli
from covo_fsm.providers import Delta, Finish
from covo_fsm.providers.http import HttpProvider

BLOCK = re.compile(r"^```(python|console)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


async def answer_ok(self, request):
    yield Delta("text", "ok")
    yield Usage(1, 1)
    yield Finish()


def run_command(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "pytest":
        subprocess.run([sys.executable, "-m", "pytest", *arguments], check=True)
        return
    assert program == "covo-fsm", f"cannot run {line}"
    with contextlib.ExitStack() as stack:
        if ">" in arguments:
            *arguments, _, target = arguments
            stack.enter_context(contextlib.redirect_stdout(stack.enter_context(open(target, "w"))))
        assert cli.main(arguments) == 0, line


async def run_page(page):
    text = page.read_text(encoding="utf-8")
    module = sys.modules["page"] = types.ModuleType("page")
    for block in BLOCK.finditer(text):
        language, source = block.groups()
        if language == "console":
            for line in re.findall(r"^\$ (.*)", source, re.MULTILINE):
                await asyncio.to_thread(run_command, line)
            continue
        if name := re.match(r"# (\w+\.py)\n", source):
            Path(name[1]).write_text(source, encoding="utf-8")
        padding = "\n" * text.count("\n", 0, block.start(2))  # so that tracebacks name the line
        code = compile(padding + source, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.isawaitable(result := eval(code, vars(module))):
            await result


if __name__ == "__main__":
    HttpProvider.stream = answer_ok
    sys.path.insert(0, str(Path.cwd()))  # so that a block can import an earlier one
    asyncio.run(run_page(Path(sys.argv[1])))
