"""Turn run.py's JSON into a Markdown table and a chart. Usage: report.py RESULTS.json CHART.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def comparisons(report):
    """For each scenario: its name and unit, our figures, and the fastest peer with its own."""
    for name, scenario in report["scenarios"].items():
        rows = {driver: row for driver, row in scenario["rows"].items() if "cpu" in row}
        peers = [driver for driver in rows if not driver.startswith(("covo", "floor"))]
        if peers and "covo" in rows:
            peer = min(peers, key=lambda driver: rows[driver]["cpu"])
            yield name, scenario["unit"], rows["covo"], peer, rows[peer]


def draw(ratios, path):
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    names = list(ratios)
    bars = axes.barh(names, list(ratios.values()), color="#2b6cb0", height=0.6)
    axes.bar_label(bars, fmt="%.1f", label_type="center", color="white")
    axes.set_xlabel("The fastest peer's CPU divided by covo-fsm's (more is better)")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main(results, chart):
    print("| Scenario | Unit | covo-fsm | Fastest peer | Ratio | Peak MB, ours and its |")
    print("| --- | --- | ---: | --- | ---: | --- |")
    ratios = {}
    for name, unit, ours, peer, theirs in comparisons(json.loads(Path(results).read_text())):
        ratios[name] = theirs["cpu"] / ours["cpu"]
        print(
            f"| {name} | {unit} | {ours['cpu']:.3g} | {theirs['cpu']:.3g} (`{peer}`) "
            f"| {ratios[name]:.1f} | {ours['rss_mb']:.0f}, {theirs['rss_mb']:.0f} |"
        )
    draw(ratios, chart)


if __name__ == "__main__":
    main(*sys.argv[1:])
