"""`covo-fsm resume MODULE:AGENT --session ID`."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from covo_fsm._support.json import parse_bounded
from covo_fsm._support.terminal import printable
from covo_fsm.cli.loading import load_agent
from covo_fsm.cli.run import add_format, print_run
from covo_fsm.cli.tree import waiting
from covo_fsm.errors import InvalidArguments, UsageError
from covo_fsm.result import Approve, Decision, Reject, Result
from covo_fsm.stores import MemoryStore


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("agent", metavar="MODULE:AGENT", help="such as app:agent or app.py:agent")
    add("--session", metavar="ID", required=True)
    each: Any = {"action": "append", "default": []}
    add("--approve", metavar="CALL", help="let the call of this id run", **each)
    add("--edit", nargs=2, metavar=("CALL", "JSON"), help="the same, with these arguments", **each)
    add("--reject", metavar="CALL", help="refuse it, or stop waiting for its result", **each)
    add("--result", nargs=2, metavar=("CALL", "JSON"), help="the result of a deferred call", **each)
    add("--reason", default="", help="what the model is told of a rejection")
    add("--by", metavar="NAME", help="who decides")
    add_format(parser)


def main(options: argparse.Namespace) -> int:
    """With no decision, it lists what the session waits for, and runs nothing."""
    decisions = _decisions(options)
    with redirect_stdout(sys.stderr):
        agent = load_agent(options.agent)
        session = agent.session_sync(options.session)
    if not session.messages:
        missing = f"the store of {options.agent} has no session {options.session!r:.80}"
        if isinstance(agent.store, MemoryStore):
            missing += ": a MemoryStore ends with its process, so give the agent a SQLiteStore"
        raise UsageError(missing)
    if not decisions:
        for call in session.pending:
            print(printable(f"{waiting(call)} ({call.reason})"))
        return 3 if session.pending else 0
    try:
        return print_run(agent, None, options.format, options.session, decisions)
    except InvalidArguments as error:
        raise UsageError(str(error)) from None


def _decisions(options: argparse.Namespace) -> dict[str, Decision]:
    by = options.by
    given: Sequence[tuple[str, Decision]] = [
        *((id, Approve(by=by)) for id in options.approve),
        *((id, Approve(_json(text, dict), by)) for id, text in options.edit),
        *((id, Reject(options.reason, by)) for id in options.reject),
        *((id, Result(_json(text, object), by=by)) for id, text in options.result),
    ]
    if len(dict(given)) < len(given):
        raise UsageError("give each call one decision")
    return dict(given)


def _json(text: str, kind: type) -> Any:
    try:
        value = parse_bounded(text)
    except ValueError as error:
        raise UsageError(f"{text!r:.80} is not JSON, where text needs quotes: {error}") from None
    if not isinstance(value, kind):
        raise UsageError(f"arguments are a JSON object, not {text!r:.80}")
    return value
