"""`covo-fsm run MODULE:AGENT PROMPT`."""

import argparse
import asyncio
import os
import sys
import traceback
from contextlib import redirect_stdout
from typing import Any

from covo_fsm._support.terminal import log_safely, printable
from covo_fsm.agent import Agent
from covo_fsm.cli.loading import load_agent
from covo_fsm.cli.tree import TreePrinter, waiting
from covo_fsm.errors import CovoError
from covo_fsm.machine.event_json import to_json
from covo_fsm.machine.events import AgentEvent, MessageEnd
from covo_fsm.result import Decision


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("agent", metavar="MODULE:AGENT", help="such as app:agent or app.py:agent")
    parser.add_argument("prompt")
    parser.add_argument("--session", metavar="ID", help="go on with this session")
    add_format(parser)


def add_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=("tree", "jsonl"), default="tree")
    parser.add_argument(
        "--json",
        "--jsonl",
        dest="format",
        action="store_const",
        const="jsonl",
        help="the same as jsonl",
    )


def main(options: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr):
        agent = load_agent(options.agent)
    return print_run(agent, options.prompt, options.format, options.session)


def print_run(
    agent: Agent[Any, Any],
    prompt: str | None,
    format: str,
    session_id: str | None,
    decisions: dict[str, Decision] | None = None,
) -> int:
    """Run or resume an agent, print its events as they come, and return the exit code."""
    out = sys.stdout
    tree = TreePrinter(out)
    log_safely()

    def show(event: AgentEvent) -> None:
        try:
            if format == "jsonl":
                out.write(printable(to_json(event)) + "\n")
            else:
                tree(event)
                for source in event.message.citations if isinstance(event, MessageEnd) else ():
                    out.write(
                        printable(f"      source {source.url} {source.title}").rstrip() + "\n"
                    )
            out.flush()
        except OSError:  # it stops the run; the closing events would each fail the same way
            os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())
            raise

    async def run() -> int:
        async with agent:
            agent.subscribe(show)  # unlike a stream's reader, it sees the end after Ctrl-C
            if prompt is None:
                result = await agent.resume(session_id or "", decisions)
            else:
                result = await agent.run(prompt, session_id=session_id)
        for call in result.pending:
            print(printable(waiting(call)), file=sys.stderr)
        return 3 if result.status == "paused" else 0

    try:
        with redirect_stdout(sys.stderr):  # what tools and hooks print is no event
            return asyncio.run(run())
    except (CovoError, BrokenPipeError):
        raise
    except Exception:  # Python's own report would print the model's escapes as they are
        print(printable(traceback.format_exc(), keep="\n"), end="", file=sys.stderr)
        return 1
