"""Run scenarios against drivers, one process per measurement, interleaved; report medians."""

import argparse
import json
import os
import platform
import resource
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import NamedTuple

from script import Script

HERE = Path(__file__).resolve().parent
TELEMETRY_OFF = {
    "AGNO_TELEMETRY": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
}
UNITS = {"ms/turn": 1e3, "us/turn": 1e6, "us/chunk": 1e6, "ms": 1e3, "s": 1}


class Scenario(NamedTuple):
    script: Script
    unit: str
    mode: str = "http"
    concurrency: int = 1
    repeat: int = 1  # most samples per process; --budget may stop it sooner
    cold: bool = False

    @property
    def scale(self):
        per = {"turn": self.script.turns + 1, "chunk": self.script.chunks}
        return UNITS[self.unit] / per.get(self.unit.partition("/")[2], 1)


SCENARIOS = {
    "loop": Scenario(Script(turns=10), "ms/turn", repeat=60),
    "long": Scenario(Script(turns=200, pad=1024), "ms/turn", repeat=4),
    "stream": Scenario(Script(chunks=5000), "us/chunk", repeat=12),
    "paced": Scenario(Script(chunks=500, gap_ms=1), "us/chunk", repeat=3),
    "parallel": Scenario(Script(turns=1, tools=20), "ms", repeat=60),
    "concurrent": Scenario(Script(turns=3, delay_ms=50), "s", concurrency=500),
    "cold": Scenario(Script(turns=1), "ms", cold=True),
    "inproc": Scenario(Script(turns=10, chunks=1), "us/turn", "fake", repeat=200),
    "durable20": Scenario(Script(turns=20, pad=1024), "ms/turn", "durable"),
    "chat": Scenario(Script(stored=1000), "ms", "durable", repeat=20),
    "durable200": Scenario(Script(turns=200, pad=1024), "ms/turn", "durable"),
}


def peers(name):
    """Each peer in its fastest documented set-up for this scenario."""
    if SCENARIOS[name].mode == "fake":
        return ["agno", "strands", "openai_agents:lean", "pydantic_ai", "langgraph", "smolagents"]
    if SCENARIOS[name].mode == "durable":
        return ["openai_agents:aiohttp", "langgraph:aiohttp+delta"]
    names = ["agno", "strands", "openai_agents", "pydantic_ai", "langgraph"]
    return [f"{n}:aiohttp" for n in names] + (["agno"] if name == "cold" else []) + ["smolagents"]


def child_env():
    """No inherited keys or proxies; bytecode cached, as it is for a normal install."""
    env = {k: os.environ[k] for k in ("PATH", "HOME", "PYTHONPATH") if k in os.environ}
    cache = Path(tempfile.gettempdir(), "agent-bench-pycache")
    return env | TELEMETRY_OFF | {"PYTHONPYCACHEPREFIX": str(cache)}


def children_cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(name, driver, base_url, args):
    scenario = SCENARIOS[name]
    with tempfile.TemporaryDirectory() as folder:
        spec = {
            "driver": driver,
            "model": scenario.script.model,
            "mode": scenario.mode,
            "base_url": base_url,
            "folder": folder,
            "concurrency": args.concurrency or scenario.concurrency,
            "repeat": 1 if args.check else scenario.repeat,
            "budget_s": args.budget,
            "warm": not scenario.cold,
            "check": args.check,
            "profile": args.profile and str(args.profile / f"{name}-{driver}.prof"),
        }
        command = [sys.executable, HERE / "worker.py", json.dumps(spec)]
        wall, cpu = time.perf_counter(), children_cpu()
        try:
            done = subprocess.run(
                command, env=child_env(), capture_output=True, text=True, timeout=args.timeout
            )
        except subprocess.TimeoutExpired:
            return {"error": f"not finished in {args.timeout:g} s"}
        whole = {"cpu": children_cpu() - cpu, "wall": time.perf_counter() - wall}
    if done.returncode:
        print(done.stderr[-1500:], file=sys.stderr)
        return {"error": (done.stderr.strip().splitlines() or ["no output"])[-1][:160]}
    result = json.loads(done.stdout.splitlines()[-1])
    return result | {"samples": [whole]} if scenario.cold else result


def summarise(scenario, results):
    if "error" in results[-1]:
        return results[-1]
    cpu, wall = (
        [median(s[key] for s in r["samples"]) * scenario.scale for r in results]
        for key in ("cpu", "wall")
    )
    return {
        "cpu": median(cpu),
        "cpu_by_round": cpu,
        "wall": median(wall),
        "rss_mb": median(r["rss_mb"] for r in results),
        "db_bytes": median(r["db_bytes"] for r in results),
    }


def run_scenario(name, base_url, args):
    results = {driver: [] for driver in args.drivers or ["covo", *peers(name)]}
    if SCENARIOS[name].cold:  # fill the bytecode and page caches
        for driver in results:
            measure(name, driver, base_url, args)
    for round_ in range(args.rounds):
        for driver in list(results)[:: -1 if round_ % 2 else 1]:
            if not any("error" in result for result in results[driver]):
                results[driver].append(measure(name, driver, base_url, args))
                if "skipped" in results[driver][-1]:
                    del results[driver]
    return {driver: summarise(SCENARIOS[name], rs) for driver, rs in results.items()}


def print_table(name, rows):
    print(f"\n{name} ({SCENARIOS[name].unit})  {SCENARIOS[name].script.model}")
    print(f"{'driver':46}{'cpu':>10}{'min-max':>20}{'wall':>10}{'rss MB':>8}{'db bytes':>12}")
    for driver, row in sorted(rows.items(), key=lambda item: item[1].get("cpu", float("inf"))):
        if "error" in row:
            print(f"{driver:46}{row['error']}", flush=True)
            continue
        spread = f"{min(row['cpu_by_round']):.2f}-{max(row['cpu_by_round']):.2f}"
        print(
            f"{driver:46}{row['cpu']:10.2f}{spread:>20}{row['wall']:10.2f}"
            f"{row['rss_mb']:8.0f}{row['db_bytes']:12.0f}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("-d", "--drivers", nargs="+", help="NAME or NAME:option+option=value")
    add("-s", "--scenarios", nargs="+", default=list(SCENARIOS), choices=SCENARIOS)
    add("-r", "--rounds", type=int, default=3, help="processes per driver and scenario")
    add("--budget", type=float, default=1.0, help="seconds of repeated samples per process")
    add("--timeout", type=float, default=90, help="seconds before a process is stopped")
    add("--concurrency", type=int, help="override the scenario's number of simultaneous runs")
    add("--check", action="store_true", help="fail on any non-loopback connection; not for timing")
    add("--profile", type=Path, help="write cProfile data to this folder; not for timing")
    add("--json", type=Path, help="write the results to this file")
    args = parser.parse_args()

    report = {
        "python": platform.python_version(),
        "cores": os.cpu_count(),
        "versions": dict(sorted((d.name, d.version) for d in metadata.distributions())),
        "scenarios": {},
    }
    with subprocess.Popen(
        [sys.executable, HERE / "server.py"], stdout=subprocess.PIPE, env=child_env()
    ) as server:
        try:
            base_url = f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
            for name in args.scenarios:
                rows = run_scenario(name, base_url, args)
                print_table(name, rows)
                report["scenarios"][name] = {
                    "unit": SCENARIOS[name].unit,
                    "script": SCENARIOS[name].script.model,
                    "concurrency": args.concurrency or SCENARIOS[name].concurrency,
                    "load_average": os.getloadavg()[0],
                    "rows": rows,
                }
                if args.json:
                    args.json.write_text(json.dumps(report, indent=1) + "\n")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
