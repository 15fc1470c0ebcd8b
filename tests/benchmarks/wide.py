"""CPU for each unit of work, through each interface, at the usual size and at ten times that.

Usage: python wide.py [NAME ...]. Models are the loopback server of run.py, unless a name says
otherwise. Each figure is the least of three tries.
"""

import asyncio
import gc
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import wide_applications  # noqa: F401
import wide_engine  # noqa: F401
from script import PROMPT
from wide_support import CASES, Bench, command, scripted

from covo_fsm.tracing import Tracer


def microseconds(setup, bench, size, times):
    work = setup(bench, size)
    gc.collect()
    start = time.process_time()
    work()
    return (time.process_time() - start) * 1e6 / (times or size)


def many_runs():
    """One agent, 20,000 runs: the cost and the count of live objects, early and late."""
    agent = scripted(1)

    async def runs():
        for done in range(2000, 20_001, 2000):
            start = time.process_time()
            for _ in range(2000):
                await agent.run(PROMPT)
            cost = (time.process_time() - start) / 2000 * 1e6
            if done in (2000, 20_000):
                gc.collect()
                print(f"after {done} runs: {cost:.0f} us a run, {sys.getallocatedblocks()} blocks")

    asyncio.run(runs())


def large_trace_file():
    """The wall time of `traces list` and `show` on 100,000 runs, less the interpreter's start."""
    agent = scripted(1)

    async def fill():
        for _ in range(200):
            results = await asyncio.gather(*(agent.run(PROMPT) for _ in range(500)))
        return results[0].run_id

    with tempfile.TemporaryDirectory() as folder, Tracer(Path(folder, "traces.db")) as tracer:
        agent.subscribe(tracer)
        for arguments in (["list"], ["show", asyncio.run(fill())[:12]]):
            start = time.perf_counter()
            command("traces", *arguments, "--db", tracer.path)()
            print(f"traces {arguments[0]}: {(time.perf_counter() - start) * 1e3:.1f} ms")


def main(names):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    server = [sys.executable, Path(__file__).with_name("server.py")]
    with subprocess.Popen(server, stdout=subprocess.PIPE) as process:
        try:
            with tempfile.TemporaryDirectory() as folder:
                bench = Bench(f"http://127.0.0.1:{int(process.stdout.readline())}/v1", folder)
                print("| Case | µs of CPU for each | Size | At that size | At ten times |")
                print("| --- | --- | ---: | ---: | ---: |")
                for name in names or sorted(CASES):
                    setup, unit, size, times = CASES[name]
                    usual, large = (
                        min(microseconds(setup, bench, n, times) for _ in range(3))
                        for n in (size, 10 * size)
                    )
                    label = name.replace("_", " ")
                    print(
                        f"| {label} | {unit} | {size:,} | {usual:,.1f} | {large:,.1f} |", flush=True
                    )
        finally:
            process.terminate()
    if not names:
        many_runs()
        large_trace_file()


if __name__ == "__main__":
    main(sys.argv[1:])
