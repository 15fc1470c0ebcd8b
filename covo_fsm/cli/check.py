"""`covo-fsm check FILE`."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from covo_fsm._support.terminal import printable
from covo_fsm.cli.loading import load_rules
from covo_fsm.cli.recordings import Recording
from covo_fsm.errors import InvalidFormat, UsageError, describe
from covo_fsm.machine.call_ledger import CallLedger
from covo_fsm.machine.follow import TraceViolation, follow
from covo_fsm.messages import Message
from covo_fsm.rules.auditing import EventAudit
from covo_fsm.testing.event_schema import event_schema


def configure(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    about = "JSON Lines or a trace database; - is standard input"
    what.add_argument("file", metavar="FILE", nargs="?", help=about)
    what.add_argument("--schema", action="store_true", help="print the JSON Schema of an event")
    about = "also find the calls that break these rules: a list, or an agent that has them"
    parser.add_argument("--rules", metavar="MODULE:NAME", help=about)


def main(options: argparse.Namespace) -> int:
    if options.schema:
        print(json.dumps(event_schema(), indent=1))
        return 0
    audit = EventAudit(*load_rules(options.rules)) if options.rules else None
    counts: Counter[str] = Counter()
    try:
        for fault in _faults(options.file, audit, counts):
            counts["faults"] += 1
            print(printable(f"{options.file}: {fault}"), file=sys.stderr)
    except InvalidFormat as error:
        raise UsageError(f"{options.file}: {error}") from None
    if counts["faults"]:
        return 1
    if not counts:
        raise UsageError(f"{options.file} holds no events")
    audited = f"; {audit.calls} call(s) that the rules name broke none" if audit else ""
    print(f"ok: {counts.total()} events in {counts['agent_start']} run(s){audited}")
    return 0


def _faults(file: str, audit: EventAudit | None, counts: Counter[str]) -> Iterator[str]:
    ledger = CallLedger()

    def begin(session_id: str, history: Sequence[Message]) -> None:
        ledger.close(session_id)
        if audit:
            with _errors_of_rules():
                audit.open(session_id, history)

    recording = Recording(file, on_new_session=begin)
    try:
        for event, _, _ in follow(recording, must_end=not recording.is_database):
            counts[event.type] += 1
            if fault := ledger.fault_in(event):
                yield f"line {recording.line}, run {event.run_id!r:.80}: {fault}."
            if audit:
                with _errors_of_rules():
                    audit.see(event)
    except TraceViolation as violation:
        yield str(violation)
        return
    for session, broken in audit.violations() if audit else ():
        yield f"in {session!r:.80}, {broken}"


@contextmanager
def _errors_of_rules() -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # in a function of the user's rules
        raise UsageError(
            ": ".join([*getattr(error, "__notes__", ()), str(describe(error))])
        ) from None
