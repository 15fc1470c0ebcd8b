"""`covo-fsm check FILE`."""

import argparse
import json
import sys
from collections import Counter

from covo_fsm._support.terminal import printable
from covo_fsm.errors import InvalidFormat, UsageError
from covo_fsm.machine.follow import TraceViolation, follow, read_trace
from covo_fsm.testing.event_schema import event_schema


def configure(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("file", metavar="FILE", nargs="?", help="JSON Lines; - is standard input")
    what.add_argument("--schema", action="store_true", help="print the JSON Schema of an event")


def main(options: argparse.Namespace) -> int:
    if options.schema:
        print(json.dumps(event_schema(), indent=1))
        return 0
    try:
        counts = Counter(event.type.value for event, _, _ in follow(read_trace(options.file)))
    except TraceViolation as violation:
        print(printable(f"{options.file}: {violation}"), file=sys.stderr)
        return 1
    except InvalidFormat as error:
        raise UsageError(f"{options.file}: {error}") from None
    if not counts:
        raise UsageError(f"{options.file} holds no events")
    print(f"ok: {counts.total()} events in {counts['agent_end']} run(s)")
    return 0
