"""Draws the JSON of `bench.race` as a bar chart of each engine's speed beside eager PyTorch's."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

BARS = {
    "jit": ("Pullback, jit", "#1f5fa8"),
    "eager": ("Pullback, eager", "#7fb0e0"),
    "torch": ("PyTorch", "#d9662b"),
    "torch.compile": ("torch.compile", "#f0b48c"),
    "jax": ("JAX", "#7a7a7a"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    rows = json.loads(options.results.read_text())["rows"]
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(BARS)
    for number, (engine, (label, color)) in enumerate(BARS.items()):
        times = [(i, row, row.get(f"{engine} ms")) for i, row in enumerate(rows)]
        speeds = {i: row["torch ms"] / ms for i, row, ms in times if isinstance(ms, float)}
        places = [i + (number - (len(BARS) - 1) / 2) * width for i in speeds]
        axes.bar(places, list(speeds.values()), width, label=label, color=color)
    axes.set_xticks(range(len(rows)), [row["workload"] for row in rows])
    axes.set_ylabel("steps a second, PyTorch = 1")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(BARS), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(options.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
