"""Draws the output of `layers.py --json`: a row for each file and peer, and a dot for each case."""

import argparse
import json
import statistics
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    rows: dict[str, list[float]] = {}
    for path in options.results:
        result = json.loads(path.read_text())
        for times in result["seconds"].values():
            for peer in (peer for peer in times if peer not in ("normkit", "floor")):
                rows.setdefault(f"{path.stem}, over {peer}", []).append(times[peer] / times["normkit"])
    figure = Figure((9, 1.2 + 0.42 * len(rows)), dpi=110, layout="constrained")
    axes, jitter = figure.subplots(), np.random.default_rng(0)
    for place, ratios in enumerate(rows.values()):
        colours = ["tab:red" if ratio < 0.9 else "tab:blue" for ratio in ratios]
        axes.scatter(ratios, place + jitter.uniform(-0.25, 0.25, len(ratios)), 10, colours, alpha=0.6)
        axes.vlines(statistics.geometric_mean(ratios), place - 0.4, place + 0.4, "black")
    axes.axvline(1, color="0.6", zorder=0)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.set(
        xlabel="normkit's speed-up. Bars are geometric means; red is under 0.9×",
        title=result["environment"]["hardware"],
    )
    figure.savefig(options.out, metadata={"Software": None})


if __name__ == "__main__":
    main()
