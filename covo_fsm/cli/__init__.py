"""The `covo-fsm` command. Each subcommand is a module with `configure` and `main`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from covo_fsm._support.terminal import printable
from covo_fsm.errors import CovoError, UsageError

COMMANDS = {
    "run": "run an agent on a prompt, and print its events",
    "resume": "list what a paused session waits for, or decide on it and go on",
    "check": "check a trace of events against the table, and against rules",
    "demo": "run a small flow that refuses an illegal call",
    "diagram": "draw an agent's flow and rules, the engine's loop, or a trace",
    "traces": "list, show, export, replay and erase recorded runs",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit with 0 on success, 1 on failure, 2 on bad input, 3 on a pause and 130 on Ctrl-C."""
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = _Parser(prog="covo-fsm")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in arguments[:1]:  # the others' imports would only slow it down
            module = import_module(f"covo_fsm.cli.{name}")
            module.configure(command)
            command.set_defaults(main=module.main)
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        code: int = options.main(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `covo-fsm ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (CovoError, OSError) as error:
        print(f"covo-fsm: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError | OSError) else 1
    return code
