"""What the cases of wide.py share."""

import asyncio
import contextlib
import io
import tempfile
from pathlib import Path

from script import PROMPT

from covo_fsm import Agent, cli, to_json, tool
from covo_fsm.providers import OpenAIChat
from covo_fsm.testing import ScriptedProvider, call
from covo_fsm.tracing import Tracer

CASES = {}


def case(unit, size, times=None):
    """Register a function that sets up for a size, and returns the work to be timed.

    The work has as many units as its size, unless `times` says how many.
    """
    return lambda setup: CASES.setdefault(setup.__name__, (setup, unit, size, times)) and setup


class Bench:
    def __init__(self, base_url, folder):
        self.base_url = base_url
        self._folder = folder

    def file(self):
        return Path(tempfile.mkdtemp(dir=self._folder), "file")

    def served(self, script, sync_tool=False, more_tools=(), **options):
        def add(a: int, b: int) -> str:
            """Add two integers."""
            return script.result(a, b)

        async def add_async(a: int, b: int) -> str:
            return add(a, b)

        tools = [tool(add if sync_tool else add_async, name="add"), *more_tools]
        model = OpenAIChat(script.model, base_url=self.base_url)
        return Agent(model, tools=tools, max_turns=script.turns + 1, **options)


async def echo(text: str) -> str:
    """Repeat a text."""
    return text


def scripted(turns, **options):
    def reply(request):
        model.requests.clear()
        return call("echo", text="x") if len(request.messages) < 2 * turns else "done"

    model = ScriptedProvider(reply)
    return Agent(model, tools=[echo], max_turns=turns + 1, **options)


def running(agent, **options):
    return lambda: asyncio.run(agent.run(PROMPT, **options))


def command(*arguments):
    def run():
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())):
            assert cli.main([str(argument) for argument in arguments]) == 0

    return run


def traced(bench, turns):
    """The paths of one run's JSON Lines and of its trace database, and its id."""
    agent, lines, paths = scripted(turns), [], (bench.file(), bench.file())
    agent.subscribe(lambda event: lines.append(to_json(event)))
    agent.subscribe(Tracer(paths[1]))
    run_id = agent.run_sync(PROMPT).run_id
    paths[0].write_text("\n".join(lines))
    return *paths, run_id
