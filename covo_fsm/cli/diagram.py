"""`covo-fsm diagram`."""

import argparse
import sys
from contextlib import nullcontext, redirect_stdout
from functools import partial
from typing import Any, get_args

from covo_fsm.agent import Agent
from covo_fsm.cli.loading import load_agent
from covo_fsm.cli.recordings import Recording
from covo_fsm.diagrams.diagram import (
    Diagram,
    Format,
    View,
    flow_diagram,
    sequence_diagram,
    state_diagram,
)
from covo_fsm.errors import CovoError, InvalidFormat, UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", choices=get_args(Format), help="by default mermaid, or as --output's suffix")
    add(
        "--view",
        choices=("flow", *get_args(View)),
        help="the agent's flow and rules, if it has any; or the engine's loop, with its hooks",
    )
    add("--agent", metavar="MODULE:NAME", help="open this agent, and draw it")
    add(
        "--trace",
        metavar="FILE",
        help="mark the path that these runs took: JSON Lines, or a database",
    )
    add("--session", metavar="ID", help='only this session of a trace database, or "last"')
    add("--sequence", action="store_true", help="draw the trace as a sequence diagram")
    target = parser.add_mutually_exclusive_group().add_argument
    target("-o", "--output", metavar="FILE", help="write this file, and print nothing")
    target("--inject", metavar="FILE.md", help="fill a marked block of this Markdown file")
    add("--block", metavar="NAME", default="", help="the name in that block's marker")
    add("--check", action="store_true", help="write nothing, and exit with 1 if the file is stale")


def main(options: argparse.Namespace) -> int:
    path = options.output if options.inject is None else options.inject
    if options.check and path is None:
        raise UsageError("--check needs --inject or --output")
    if options.block and options.inject is None:
        raise UsageError("--block needs --inject")
    if options.sequence and options.trace is None:
        raise UsageError("--sequence needs --trace")
    if options.session is not None and options.trace is None:
        raise UsageError("--session needs --trace")
    if options.view == "flow" and (options.agent is None or options.sequence):
        raise UsageError("--view flow needs --agent, and takes no --sequence")
    if options.format == "png" and path is None and sys.stdout.isatty():
        raise UsageError("a PNG is not for the terminal: add --output FILE")
    try:
        # What the application prints as it starts is no part of the diagram.
        with redirect_stdout(sys.stderr):
            opened = nullcontext() if options.agent is None else load_agent(options.agent)
            with opened as agent:
                diagram = _draw(options, agent)
    except InvalidFormat as error:
        raise UsageError(str(error)) from None
    if path is None:
        sys.stdout.buffer.write(diagram.render(options.format or "mermaid"))
        return 0
    write = diagram.save if options.inject is None else partial(diagram.inject, block=options.block)
    if write(path, options.format, check=options.check) and options.check:
        raise CovoError(f"the diagram in {path} is stale; run this again without --check")
    return 0


def _draw(options: argparse.Namespace, agent: Agent[Any, Any] | None) -> Diagram:
    trace = options.trace
    if trace is not None:
        recording = Recording(trace, session_id=options.session)
        trace = (event for _, event in recording) if recording.is_database else trace
    if options.sequence:
        return sequence_diagram(trace, view=options.view or "compact", agent=agent)
    if agent and (options.view == "flow" or (options.view is None and _has_flow_or_rules(agent))):
        return flow_diagram(agent, trace=trace)
    return state_diagram(agent, trace=trace, view=options.view or "compact")


def _has_flow_or_rules(agent: Agent[Any, Any]) -> bool:
    agents = [agent, *(tool.agent for tool in agent.reachable_tools_sync() if tool.agent)]
    return any(each.config.flow or each.config.rules for each in agents)
