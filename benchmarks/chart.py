"""Draws the results of `hybridops bench` or of suite.py.

python benchmarks/chart.py RESULTS.json CHART.svg
"""

import json
import math
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

CONTENDERS = {"auto": ("hybridops", "#0b6bcb"), "compile": ("torch.compile", "#e8a33d")}

OF_MODELS = {
    "eager": ("eager PyTorch", "#9aa0a6"),
    "compiled": CONTENDERS["compile"],
    "patched": ("hybridops.patch", CONTENDERS["auto"][1]),
}
PANELS = {"wall_ms": "a step, in milliseconds", "first_s": "the first step, in seconds"}


def draw_models(report: dict) -> Figure:
    rows = report["models"]
    figure = Figure(figsize=(10, 1.4 + 0.5 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for panel, (field, title) in zip(panels, PANELS.items(), strict=True):
        for number, (contender, (label, colour)) in enumerate(OF_MODELS.items()):
            places = [place + 0.28 * (number - 1) for place in range(len(rows))]
            values = [
                row[contender][field] if contender in row else math.nan for row in rows.values()
            ]
            bars = panel.barh(places, values, 0.28, label=label, color=colour)
            panel.bar_label(bars, fmt="%.1f", padding=2, fontsize=7)
        panel.set(title=title, xmargin=0.08)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), list(rows))
    panels[0].set_ylim(len(rows) - 0.4, -0.6)
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.suptitle(f"Wall time on {report['gpu']}, torch {report['torch']}; shorter is better")
    return figure


def draw_workloads(report: dict) -> Figure:
    names = list(dict.fromkeys(row["workload"] for row in report["rows"]))
    passes = list(dict.fromkeys(row["pass"] for row in report["rows"]))
    figure = Figure(figsize=(10, 1.2 + 0.3 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(passes), sharex=True, sharey=True, squeeze=False)[0]
    for panel, title in zip(panels, passes, strict=True):
        rows = [row for row in report["rows"] if row["pass"] == title]
        for number, (contender, (label, colour)) in enumerate(CONTENDERS.items()):
            places = [names.index(row["workload"]) + 0.4 * number - 0.2 for row in rows]
            gains = [row["device_us"]["eager"] / row["device_us"][contender] for row in rows]
            bars = panel.barh(places, gains, 0.4, label=label, color=colour)
            panel.bar_label(bars, fmt="%.1f", padding=2, fontsize=7)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=title, xlabel="times faster than eager PyTorch", xmargin=0.08)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.4, -0.6)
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
