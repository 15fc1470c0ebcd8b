"""How late a timer of 1 ms gets, while a run on the same event loop handles large data.

Each figure is the longest delay in a run, and the median of three runs.
"""

import asyncio
import json
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median

from covo_fsm import Agent
from covo_fsm.policies import AuditHook, JsonlSink
from covo_fsm.providers import Delta
from covo_fsm.stores import SQLiteStore
from covo_fsm.testing import ScriptedProvider
from covo_fsm.tracing import Tracer

LINE = "a line of a log, with a token and key in it, at http://x/y\n"
TEXT = LINE * (10 * 2**20 // len(LINE))
ROWS = [{"id": n, "name": f"row {n}", "price": 1.5} for n in range(10_000)]
WAYS = ("Plain", "SQLiteStore", "AuditHook", "Tracer")


@dataclass
class Row:
    id: int
    name: str
    price: float


async def load(rows: list[Row]) -> int:
    return len(rows)


async def read() -> str:
    return TEXT


async def query() -> list:
    return ROWS * 25


CASES = {
    "Arguments of 10,000 rows": (load, json.dumps({"rows": ROWS})),
    "A result of 10 MiB of text": (read, "{}"),
    "A result of 250,000 rows, 10 MiB": (query, "{}"),
}


async def longest_delay(function, arguments, way):
    model = ScriptedProvider([Delta("tool_call", arguments, 0, "", function.__name__), "done"])
    with ExitStack() as stack:
        path = stack.enter_context(tempfile.TemporaryDirectory()) + "/file"
        store = SQLiteStore(path) if way == "SQLiteStore" else None
        hooks = [AuditHook(JsonlSink(path))] if way == "AuditHook" else []
        async with Agent(model, tools=[function], store=store, hooks=hooks) as agent:
            if way == "Tracer":
                agent.subscribe(stack.enter_context(Tracer(path)))
            run, longest = asyncio.create_task(agent.run("Go.", session_id="s")), 0
            while not run.done():
                start = time.perf_counter()
                await asyncio.sleep(0.001)
                longest = max(longest, time.perf_counter() - start - 0.001)
            run.result()
    return longest * 1e3


async def main():
    print(f"| Longest delay, ms | {' | '.join(WAYS)} |\n| --- |{' ---: |' * len(WAYS)}")
    for name, case in CASES.items():
        delays = [median([await longest_delay(*case, way) for _ in range(3)]) for way in WAYS]
        print(f"| {name} | {' | '.join(f'{each:.0f}' for each in delays)} |")


if __name__ == "__main__":
    asyncio.run(main())
