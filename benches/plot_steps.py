#!/usr/bin/env python3
"""Plot the share of the hardware's limit that each bucket reaches.

Each input is the output of `ingot bench steps --csv`, named after its model. Needs matplotlib.
Example: plot_steps.py docs/steps.png qwen3-0.6b.csv llama-3.1-8b.csv
"""

import argparse
import csv
from pathlib import Path

from matplotlib import pyplot, ticker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("tables", type=Path, nargs="+")
    args = parser.parse_args()

    figure, plots = pyplot.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
    for plot, method in zip(plots, ["decode", "prefill"], strict=True):
        for table in args.tables:
            rows = [row for row in csv.DictReader(table.read_text().splitlines()) if row["method"] == method]
            sizes, shares = [int(row["size"]) for row in rows], [float(row["percent"]) for row in rows]
            plot.plot(sizes, shares, marker=".", label=table.stem)
        plot.set_xscale("log", base=2)
        plot.xaxis.set_major_formatter(ticker.ScalarFormatter())
        plot.set(title=method, xlabel="tokens in the step", ylim=(0, 100))
        plot.grid(alpha=0.3)
    plots[0].set_ylabel("% of the hardware's limit")
    plots[0].legend(loc="lower left")
    figure.savefig(args.picture, dpi=100)


if __name__ == "__main__":
    main()
