"""The table and plot of docs/performance.md, from saved runs: python benchmarks/summarise.py PLOT.png RUN.json..."""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main(plot: str, *files: str) -> None:
    runs = [json.loads(Path(file).read_text()) for file in files]
    (device,) = {run["device"] for run in runs}  # figures of different cards do not mix
    groups: dict[tuple[str, str], dict[str, float]] = {}
    for layer in (layer for run in runs for layer in run["layers"]):
        groups.setdefault((layer["suite"], layer["mode"]), {})[layer["name"]] = layer["speedup"]
    suites = list(dict.fromkeys(suite for suite, _ in groups))
    rows = sorted(groups.items(), key=lambda item: suites.index(item[0][0]))

    figure = Figure(figsize=(8, 1 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    print("| Suite | Mode | Speed-up | Losses | Worst | Worst layer |\n| --- | --- | --- | --- | --- | --- |")
    for row, ((suite, mode), speedups) in enumerate(rows):
        values = list(speedups.values())
        mean, worst = statistics.geometric_mean(values), min(speedups, key=speedups.__getitem__)
        losses = f"{sum(value < 1 for value in values)} of {len(values)}"
        print(f"| `{suite}` | `{mode}` | {mean:.2f} | {losses} | {speedups[worst]:.2f} | `{worst}` |")
        axes.plot(values, [row] * len(values), f"C{suites.index(suite)}.", alpha=0.5)
        axes.plot(mean, row, "k|", markersize=12, markeredgewidth=2)
    axes.set_yticks(range(len(rows)), [f"{suite}, {mode}" for (suite, mode), _ in rows], parse_math=False)
    axes.set_xscale("log", base=2)
    axes.set_xticks([0.5, 1, 2, 4, 8], ["0.5x", "1x", "2x", "4x", "8x"])
    axes.axvspan(0.45, 1, color="0.92", zorder=0)
    axes.set(xlim=(0.45, None), ylim=(len(rows) - 0.4, -0.6), title=f"haloconv on {device}")
    axes.set_xlabel("speed-up over the fastest peer: each layer, and the geometric mean")
    figure.savefig(plot, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
