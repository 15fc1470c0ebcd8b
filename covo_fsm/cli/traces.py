"""`covo-fsm traces list | show | stats | export | html | prune`."""

import argparse
import os
import re
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any, get_args

from covo_fsm._support.json import dumps
from covo_fsm._support.terminal import printable
from covo_fsm.cli.tree import TreePrinter
from covo_fsm.errors import StoreError, UsageError
from covo_fsm.result import Status
from covo_fsm.tracing.reader import Traces
from covo_fsm.tracing.tables import DEFAULT_PATH, UNFINISHED

SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
SHORT_ID, LONGEST_CELL = 12, 48


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    made = {}
    for action in (_list, _show, _stats, _export, _html, _prune):
        name, summary = action.__name__.lstrip("_"), action.__doc__
        made[name] = each = actions.add_parser(name, help=summary, description=summary)
        each.set_defaults(action=action)
        each.add_argument("--db", metavar="FILE", default=DEFAULT_PATH, help="default: %(default)s")
        if name in ("show", "export", "html"):
            each.add_argument("run", metavar="RUN", help="a run's id, or the start of it")
        if name in ("export", "html"):
            each.add_argument("file", metavar="FILE", nargs="?", help="default: standard output")
        if name in ("list", "stats"):
            each.add_argument("--json", action="store_true", help="print JSON, not a table")
    made["list"].add_argument("--limit", type=int, default=20, help="default: %(default)s")
    made["list"].add_argument("--session", metavar="ID")
    made["list"].add_argument("--status", choices=[*get_args(Status), UNFINISHED])
    made["prune"].add_argument("--older-than", metavar="AGE", help="such as 90s, 15m, 12h or 30d")
    made["prune"].add_argument("--keep", metavar="N", type=int, default=0, help="the newest N stay")


def main(options: argparse.Namespace) -> int:
    try:
        with Traces(options.db) as traces:
            options.action(traces, options)
    except StoreError as error:  # the file is what the user gave
        raise UsageError(str(error)) from None
    return 0


def _list(traces: Traces, options: argparse.Namespace) -> None:
    """list the newest runs"""
    runs = traces.runs(options.limit, session_id=options.session, status=options.status)
    if options.json:
        _print([dumps(runs).decode()])
        return
    has_stages = any(run["stage"] for run in runs)
    rows = [
        {
            "run": re.sub(rf"^([0-9a-f]{{{SHORT_ID}}})[0-9a-f]{{20}}$", r"\1", run["run_id"]),
            "started": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(run["started"])),
            "status": run["status"],
            **({"stage": run["stage"]} if has_stages else {}),
            "seconds": run["duration"],
            "turns": run["turns"],
            "tokens": run["input_tokens"] + run["output_tokens"],
            "session": run["session_id"],
            "prompt": run["prompt"],
        }
        for run in runs
    ]
    _print(_table(rows) or ["no runs"])


def _show(traces: Traces, options: argparse.Namespace) -> None:
    """print a run's events as a tree"""
    run = traces.load(options.run)
    _print([f"run {run.run_id}"])
    printer = TreePrinter(sys.stdout)
    for event in run.events:
        printer(event)
    if not run.finished:
        _print([f"{UNFINISHED}: the run is under way, or its trace stops here"])


def _stats(traces: Traces, options: argparse.Namespace) -> None:
    """print counts, times and tokens, by status, model and tool"""
    stats = traces.stats()
    if options.json:
        _print([dumps(stats).decode()])
        return
    lines = [line for rows in stats.values() if rows for line in ("", *_table(rows))]
    _print(lines[1:] or ["no runs"])


def _export(traces: Traces, options: argparse.Namespace) -> None:
    """write a run's events as JSON Lines"""
    run = traces.load(options.run)
    _write(options, (printable(line) + "\n" for line in run.lines()))
    if not run.finished:
        print(f"covo-fsm: the run is {UNFINISHED}, so its export has no end", file=sys.stderr)


def _html(traces: Traces, options: argparse.Namespace) -> None:
    """write a run as one self-contained page"""
    from covo_fsm.tracing.page import render_page

    _write(options, [render_page(traces.load(options.run).events)])


def _prune(traces: Traces, options: argparse.Namespace) -> None:
    """erase old runs"""
    before = None
    if options.older_than is not None:
        if not (age := re.fullmatch(r"(\d{1,12})([smhd])", options.older_than)):
            raise UsageError(f"an age is such as 90s, 15m, 12h or 30d: {options.older_than!r:.40}")
        before = time.time() - int(age[1]) * SECONDS[age[2]]
    print(f"pruned {traces.prune(before=before, keep=options.keep)} run(s)")


def _write(options: argparse.Namespace, pieces: Iterable[str]) -> None:
    if options.file in (None, "-"):
        sys.stdout.writelines(pieces)
        return
    db = os.path.realpath(os.path.expanduser(options.db))
    own = [path for path in (db, f"{db}-wal", f"{db}-shm") if os.path.exists(path)]
    if os.path.exists(options.file) and any(os.path.samefile(options.file, path) for path in own):
        raise UsageError(f"{options.file} is the trace database; name another file")
    with open(
        options.file, "w", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)
    ) as file:
        file.writelines(pieces)


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    text = "-" if value is None else printable(str(value))
    return text if len(text) <= LONGEST_CELL else text[: LONGEST_CELL - 3] + "..."


def _table(rows: Sequence[dict[str, Any]]) -> list[str]:
    columns = []
    for name in rows[0] if rows else ():
        cells = [name.upper(), *(_cell(row[name]) for row in rows)]
        is_text = any(isinstance(row[name], str) for row in rows)
        width = max(map(len, cells))
        columns.append([cell.ljust(width) if is_text else cell.rjust(width) for cell in cells])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]
