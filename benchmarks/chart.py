"""Draws the results of `hybridops bench` or of suite.py.

python benchmarks/chart.py RESULTS.json CHART.svg
"""

import json
import math
import sys
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

CONTENDERS = {"auto": ("hybridops", "#0b6bcb"), "compile": ("torch.compile", "#e8a33d")}

OF_MODELS = {
    "patched": ("hybridops.patch", CONTENDERS["auto"][1]),
    "compiled": CONTENDERS["compile"],
}


def draw_gains(panel: Axes, times: dict[str, dict[str, float]], contenders: dict) -> None:
    """`times` has, by name, eager's and any of the contenders'."""
    for number, (contender, (label, colour)) in enumerate(contenders.items()):
        places = [place + 0.4 * number - 0.2 for place in range(len(times))]
        gains = [
            row.get("eager", math.nan) / row.get(contender, math.nan) for row in times.values()
        ]
        bars = panel.barh(places, gains, 0.4, label=label, color=colour)
        panel.bar_label(bars, fmt="%.1f", padding=2, fontsize=7)
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set(xlabel="times faster than eager PyTorch", xmargin=0.08)
    panel.spines[["top", "right"]].set_visible(False)
    panel.set_yticks(range(len(times)), list(times))
    panel.set_ylim(len(times) - 0.4, -0.6)


def draw_models(report: dict) -> Figure:
    rows = report["models"].items()
    times = {name: {way: each["wall_ms"] for way, each in row.items()} for name, row in rows}
    figure = Figure(figsize=(8, 1.2 + 0.25 * len(times)), layout="constrained")
    draw_gains(panel := figure.subplots(), times, OF_MODELS)
    panel.legend(loc="lower right", frameon=False)
    figure.suptitle(f"Wall time on {report['gpu']}, torch {report['torch']}")
    return figure


def draw_workloads(report: dict) -> Figure:
    names = list(dict.fromkeys(row["workload"] for row in report["rows"]))
    passes = list(dict.fromkeys(row["pass"] for row in report["rows"]))
    figure = Figure(figsize=(10, 1.2 + 0.3 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(passes), sharex=True, sharey=True, squeeze=False)[0]
    for panel, title in zip(panels, passes, strict=True):
        times = {e["workload"]: e["device_us"] for e in report["rows"] if e["pass"] == title}
        draw_gains(panel, {name: times.get(name, {}) for name in names}, CONTENDERS)
        panel.set(title=title)
    panels[0].legend(loc="upper right", frameon=False)
    figure.suptitle(f"Device time on {report['gpu']}, torch {report['torch']}")
    return figure


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    style = {"svg.fonttype": "none", "svg.hashsalt": "hybridops", "text.parse_math": False}
    with matplotlib.rc_context(style):
        report = json.loads(Path(sys.argv[1]).read_bytes())
        figure = (draw_models if "models" in report else draw_workloads)(report)
        figure.savefig(sys.argv[2], metadata={"Date": None})
