"""Replays MovieLens's ratings in order of time: training further, beside retraining from scratch.

    python bench/days.py --data FOLDER

After each step, both models predict which of the next step's ratings are 4 or more.
"""

import argparse
import statistics
import time
from pathlib import Path

import harness
import numpy as np
import pandas as pd

from iofm_ext import Classifier

WAYS = ("further", "from scratch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    ratings = pd.read_csv(options.data / "movielens/ratings.csv").sort_values("timestamp")
    log = ratings[["userId", "movieId"]].assign(liked=ratings["rating"] >= 4)
    edges = np.linspace(0, len(log), options.steps + 2).astype(int)
    results, kept = harness.Results("days"), Classifier()
    for step in range(options.steps):
        start, stop, end = edges[step : step + 3]
        for way, model, first in zip(WAYS, (kept, Classifier()), (start, 0), strict=True):
            began = time.process_time()
            model.partial_fit(log[first:stop], "liked")
            seconds = time.process_time() - began
            results.add(step=step, way=way, cpu_seconds=seconds, **model.evaluate(log[stop:end]))
    summary = {}
    for way in WAYS:
        rows = [row for row in results.rows if row["way"] == way]
        summary[way] = {key: statistics.mean(r[key] for r in rows) for key in ("auc", "logloss")}
        summary[way]["cpu_seconds"] = sum(row["cpu_seconds"] for row in rows)
        print(way, summary[way])
    results.finish(True, **summary)


if __name__ == "__main__":
    main()
