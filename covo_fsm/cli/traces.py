"""`covo-fsm traces ACTION`."""

import argparse
import asyncio
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import redirect_stdout
from io import StringIO
from typing import Any, get_args

from covo_fsm._support.json import dumps
from covo_fsm._support.terminal import log_safely, printable
from covo_fsm.agent import Agent
from covo_fsm.cli.loading import load_agent
from covo_fsm.cli.recordings import is_database
from covo_fsm.cli.tree import TreePrinter
from covo_fsm.errors import CovoError, StoreError, UsageError
from covo_fsm.result import Status
from covo_fsm.tracing import RecordedRun, Replay, Traces, replay
from covo_fsm.tracing.recorded_run import export
from covo_fsm.tracing.tables import DEFAULT_PATH, UNFINISHED

SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
SHORT_ID, LONGEST_CELL = 12, 48


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    made = {}
    for action in (_list, _show, _stats, _export, _html, _replay, _prune, _delete):
        name, summary = action.__name__.lstrip("_"), action.__doc__
        made[name] = each = actions.add_parser(name, help=summary, description=summary)
        each.set_defaults(action=action)
        each.add_argument("--db", metavar="FILE", default=DEFAULT_PATH, help="default: %(default)s")
        if name == "replay":
            each.add_argument("agent", metavar="MODULE:AGENT", help="such as app:agent")
        if name in ("show", "export", "html", "replay"):
            about = 'a run\'s id, the start of it, or "last"'
            each.add_argument("run", metavar="RUN", nargs="?", help=about)
            each.add_argument("--session", metavar="ID", help='in place of RUN; an id, or "last"')
        if name in ("export", "html"):
            each.add_argument("file", metavar="FILE", nargs="?", help="default: standard output")
        if name in ("list", "stats"):
            each.add_argument("--json", action="store_true", help="print JSON, not a table")
    made["list"].add_argument("--limit", type=int, default=20, help="default: %(default)s")
    made["list"].add_argument("--session", metavar="ID")
    made["list"].add_argument("--status", choices=[*get_args(Status), UNFINISHED])
    add = made["replay"].add_argument
    add("--run-tool", metavar="NAME", action="append", default=[], help="really run this tool")
    add("--ignore-requests", action="store_true", help="do not compare what the model is sent")
    made["delete"].add_argument("--session", metavar="ID", required=True)
    made["prune"].add_argument("--older-than", metavar="AGE", help="such as 90s, 15m, 12h or 30d")
    made["prune"].add_argument("--keep", metavar="N", type=int, default=0, help="the newest N stay")


def main(options: argparse.Namespace) -> int:
    try:
        with Traces(options.db) as traces:
            options.action(traces, options)
    except StoreError as error:  # the file is what the user gave
        raise UsageError(str(error)) from None
    return 0


def _chosen(traces: Traces, options: argparse.Namespace) -> list[RecordedRun]:
    if options.session is not None and getattr(options, "file", "") is None:
        options.run, options.file = None, options.run  # with no RUN, FILE comes first
    if (options.run is None) == (options.session is None):
        raise UsageError('give either a RUN or --session ID; both take "last"')
    if options.session is None:
        return [traces.load(options.run)]
    return traces.load_session(options.session)


def _list(traces: Traces, options: argparse.Namespace) -> None:
    """list the newest runs"""
    runs = traces.runs(options.limit, session_id=options.session, status=options.status)
    if options.json:
        _print([dumps(runs).decode()])
        return
    has_stages = any(run["stage"] for run in runs)
    has_children = any(run["parent_run_id"] for run in runs)
    rows = [
        {
            "run": _short(run["run_id"]),
            **({"within": _short(run["parent_run_id"] or "-")} if has_children else {}),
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


def _short(run_id: str) -> str:
    return re.sub(rf"^([0-9a-f]{{{SHORT_ID}}})[0-9a-f]{{20}}$", r"\1", run_id)


def _show(traces: Traces, options: argparse.Namespace) -> None:
    """print the events of a run or a session as a tree"""
    for run in _chosen(traces, options):
        sys.stdout.writelines(_tree(run))


def _tree(run: RecordedRun) -> Iterator[str]:
    """A sub-agent's run is indented under the start of its call, and any other child at the end."""
    below = defaultdict(list)
    for child in run.children:
        below[child.noted(child.start).call_id].append(child)

    def children(call_id: str | None) -> Iterator[str]:
        return (f"      {line}" for child in below.pop(call_id, ()) for line in _tree(child))

    yield f"run {printable(run.run_id)}\n"
    printer = TreePrinter(out := StringIO())
    for event in run.events:
        printer(event)
        if event.type == "tool_execution_start" or event is run.events[-1]:
            yield from out.getvalue().splitlines(keepends=True)
            out.truncate(out.seek(0))
            yield from children(getattr(event, "call_id", None))
    if not run.finished:
        yield f"{UNFINISHED}: the run is under way, or its trace stops here\n"


def _stats(traces: Traces, options: argparse.Namespace) -> None:
    """print counts, times and tokens, by status, model and tool"""
    stats = traces.stats()
    if options.json:
        _print([dumps(stats).decode()])
        return
    lines = [line for rows in stats.values() if rows for line in ("", *_table(rows))]
    _print(lines[1:] or ["no runs"])


def _export(traces: Traces, options: argparse.Namespace) -> None:
    """write the events of a run or a session as JSON Lines"""
    runs = _chosen(traces, options)
    _write(options, (printable(line) + "\n" for line in export(runs)))
    if not all(run.finished for run in runs):
        print(f"covo-fsm: a run is {UNFINISHED}, so its export has no end", file=sys.stderr)


def _html(traces: Traces, options: argparse.Namespace) -> None:
    """write a run or a session as one self-contained page"""
    from covo_fsm.tracing.page import render_page

    _write(options, [render_page(_chosen(traces, options))])


def _replay(traces: Traces, options: argparse.Namespace) -> None:
    """run today's agent on a recorded run or session, and print the first difference"""
    runs, compares = _chosen(traces, options), not options.ignore_requests

    async def again(agent: Agent[Any, Any]) -> Replay:
        log_safely()
        async with agent:
            return await replay(runs, agent, run_tools=options.run_tool, compare_requests=compares)

    with redirect_stdout(sys.stderr):
        difference = asyncio.run(again(load_agent(options.agent))).difference
    if difference:
        where = f"in run {difference.recorded.run_id}, " if difference.recorded else ""
        raise CovoError(f"{where}{difference}")
    print(f"ok: {len(runs)} run(s) replay the same")


def _delete(traces: Traces, options: argparse.Namespace) -> None:
    """erase a session, with its sub-agents' runs"""
    print(f"erased {traces.delete_session(options.session)} run(s)")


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
    if is_database(re.sub(r"-(wal|shm|journal)$", "", os.path.realpath(options.file))):
        raise UsageError(f"{options.file} belongs to a database; name another file to write to")
    with open(
        options.file, "w", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)
    ) as file:
        if os.path.isfile(options.file):  # an older file has its own mode; a device must keep it
            os.chmod(options.file, 0o600)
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
