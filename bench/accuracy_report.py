"""Prints the tables of accuracy.py's results as Markdown, and plots its sweeps.

python bench/accuracy_report.py [--results FILE] [--plot PICTURE]
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from statistics import mean
from typing import Any

Json = dict[str, Any]

RESULTS = Path(__file__).parent / "results" / "accuracy.json"
_NAMES = {"auc": "AUC", "logloss": "logloss", "rmse": "RMSE"}


def _mean(runs: list[Json], part: str, metric: str) -> float:
    return mean(run[part][metric] for run in runs)


def _cells(row: Json, table: Json, all_runs: Json) -> dict[str, str]:
    runs = [all_runs[key] for key in row["runs"]]
    first = table["metrics"][0]
    cells = {"Model": row["label"]}
    if not runs:
        return cells | {"Parameters": "not run"}
    cells["Parameters"] = f"{runs[0]['parameters']:,}"
    if table["title"] == "Table III":
        cells["Of I and O"] = f"{runs[0]['aware_parameters']:,}"
    cells[f"Validation {_NAMES[first]}"] = f"{_mean(runs, 'validation', first):.4f}"
    for metric in table["metrics"]:
        cells[f"Test {_NAMES[metric]}"] = f"{_mean(runs, 'test', metric):.4f}"
        if len(runs) > 1:
            seeds = ", ".join(f"{run['test'][metric]:.4f}" for run in runs)
            cells[f"Test {_NAMES[metric]}"] += f" ({seeds})"
    if row["published"]:
        cells["Published"] = " / ".join(f"{x:.4f}" for x in row["published"] if x is not None)
    return cells


def markdown(table: Json, runs: Json) -> str:
    """Means over the seeds, with each seed's test figure in brackets."""
    rows = [_cells(row, table, runs) for row in table["rows"]]
    fullest = max(rows, key=len)
    header = list(fullest)
    lines = [header, ["---"] * len(header), *([row.get(key, "") for key in header] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _caption(table: Json) -> str:
    data = table["data"]
    size = "" if data["published_size"] else ", not the published set"
    return f"{data['name']}, {data['rows']:,} rows{size}"


def plot(results: Json, picture: Path) -> None:
    from matplotlib.figure import Figure

    tables = results["tables"].values()
    sweeps = [t for t in tables if t["axis"] and any(row["runs"] for row in t["rows"])]
    if not sweeps:
        raise SystemExit("the results hold no sweep to plot")
    figure = Figure(figsize=(9, 3.2 * -(-len(sweeps) // 2)), layout="constrained")
    for place, table in enumerate(sweeps, 1):
        axes = figure.add_subplot(-(-len(sweeps) // 2), 2, place)
        metric, ticks = table["metrics"][0], sorted({row["x"] for row in table["rows"]})
        lines: dict[str, dict[int, float]] = {}
        for row in (row for row in table["rows"] if row["runs"]):
            runs = [results["runs"][key] for key in row["runs"]]
            line = lines.setdefault(row["label"], {})
            line[ticks.index(row["x"])] = _mean(runs, "validation", metric)
        for label, line in lines.items():
            axes.plot(list(line), list(line.values()), marker="o", label=label)
        axes.set_xticks(range(len(ticks)), [f"{tick:g}" for tick in ticks])
        axes.set(xlabel=table["axis"], ylabel=f"validation {_NAMES[metric]}")
        axes.set_title(_caption(table), fontsize="medium")
        axes.legend()
    figure.savefig(picture, dpi=90)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--plot", type=Path, help="draw the sweeps into this picture")
    args = parser.parse_args(arguments)
    results = json.loads(args.results.read_bytes())
    for name, table in results["tables"].items():
        if not table["axis"]:
            print(f"{name}: {table['title']} ({_caption(table)})\n")
            print(markdown(table, results["runs"]))
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
