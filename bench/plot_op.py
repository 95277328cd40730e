"""Plots a results file of bench/op.py: each kernel's speed-up over the best PyTorch rival."""

import argparse
import itertools
import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLOURS = {"cuda": "#0072b2", "triton": "#e69f00", "cpu": "#009e73"}


def draw_panel(axes: Axes, rows: list[dict[str, Any]]) -> None:
    kernels = [kernel for kernel in COLOURS if any(kernel in row["speedup"] for row in rows)]
    thickness = 0.8 / len(kernels)
    for number, kernel in enumerate(kernels):
        shift = (number - (len(kernels) - 1) / 2) * thickness
        speedups = {
            place + shift: row["speedup"][kernel]
            for place, row in enumerate(rows)
            if kernel in row["speedup"]
        }
        bars = axes.barh(
            list(speedups), list(speedups.values()), thickness, color=COLOURS[kernel], label=kernel
        )
        axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize=9)
    labels = ["{}\nB={} m={} k={} t={}".format(row["shape"], *row["sizes"]) for row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    part = rows[0]["part"]
    rival = (
        "plain PyTorch in a CUDA graph" if part == "step" else "the best of eager and torch.compile"
    )
    axes.set_title(f"{part}, {rows[0]['precision']}", fontsize=11)
    axes.set_xlabel(f"times as fast as {rival}", fontsize=9)
    if len(kernels) > 1:
        axes.legend(frameon=False)


def plot(results: dict[str, Any]) -> Figure:
    rows = [row for row in results["rows"] if row.get("speedup")]
    if not rows:
        raise ValueError("it holds no timing of a kernel beside a rival")
    parts, precisions, shapes = (
        list(dict.fromkeys(row[key] for row in rows)) for key in ("part", "precision", "shape")
    )
    size = (5.5 * len(parts), (1.4 + 0.45 * len(shapes)) * len(precisions))
    figure = Figure(figsize=size, layout="constrained")
    for number, (precision, part) in enumerate(itertools.product(precisions, parts), 1):
        if panel := [row for row in rows if (row["precision"], row["part"]) == (precision, part)]:
            draw_panel(figure.add_subplot(len(precisions), len(parts), number), panel)
    machine = results["machine"]
    facts = [machine["hardware"], f"torch {machine['versions']['torch']}"]
    if machine["device"] == "cpu":
        facts.insert(1, f"threads: {machine['threads']}")
    figure.suptitle(", ".join(facts) + ("" if results["complete"] else " (cut short)"))
    return figure


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--out", type=Path, help="default: the results file's name, as .png")
    options = parser.parse_args(arguments)
    try:
        figure = plot(json.loads(options.results.read_text()))
    except (OSError, ValueError) as error:
        parser.error(f"cannot plot {options.results}: {error}")
    picture = options.out or options.results.with_suffix(".png")
    figure.savefig(picture, dpi=130)
    print(f"wrote {picture}")


if __name__ == "__main__":
    main()
