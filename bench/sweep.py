"""Default models beside the best constant, from 50 to 30,000 generated rows.

    python bench/sweep.py [--seeds 3] [--rows 50 999 ...]

A line gives the worst seed's loss on fresh rows above that of their own mean, which no model can
know: in logloss, or as a share of RMSE. `mean` is the same for the training rows' mean.
"""

import argparse
import itertools
from typing import Any

import numpy as np

from iofm_ext import Classifier, Regressor

# On both sides of each threshold of the defaults, before and after rows are held out.
ROWS = [50, 99, 101, 124, 126, 200, 299, 301, 380, 640, 999, 1001, 1240, 1260, 2500, 4999, 5001]
ROWS += [10_000, 19_999, 22_000, 22_400, 30_000]
LIMITS = {"binary": 0.01, "regression": 0.02}
_FRESH_ROWS = 20_000


def table(task: str, signal: bool, rows: int, seed: int) -> tuple[dict[str, Any], np.ndarray]:
    """Two ids with effects alone and as a pair, and three columns of noise."""
    truth, random = np.random.default_rng(99), np.random.default_rng([seed, rows])
    users, items = truth.normal(size=(40, 3)), truth.normal(size=(30, 3))
    user, item = random.integers(40, size=rows), random.integers(30, size=rows)
    effect = users[user, 0] + items[item, 0] + (users[user, 1:] * items[item, 1:]).sum(1)
    columns = {
        "user": np.char.add("u", user.astype(str)),
        "item": np.char.add("i", item.astype(str)),
        "shop": np.char.add("s", random.integers(200, size=rows).astype(str)),
        "side": random.choice(["left", "right"], rows),
        "price": random.lognormal(size=rows),
    }
    if task == "regression":
        return columns, 10 + signal * effect + random.normal(size=rows)
    return columns, (signal * effect - 0.5 + random.logistic(size=rows) > 0).astype(int)


def excess(task: str, signal: bool, rows: int, seed: int) -> tuple[float, float]:
    """Of the default model, and of the training rows' mean."""
    X, y = table(task, signal, rows, seed)
    fresh, labels = table(task, signal, _FRESH_ROWS, seed + 1000)

    def loss(predicted: Any) -> float:
        if task == "regression":
            return float(np.sqrt(np.mean((predicted - labels) ** 2)))
        return float(-np.log(np.where(labels, predicted, 1 - predicted)).mean())

    if task == "regression":
        predicted = Regressor(random_state=seed).fit(X, y).predict(fresh)
    else:
        predicted = Classifier(random_state=seed).fit(X, y).predict_proba(fresh)[:, 1]
    best = loss(labels.mean())
    unit = best if task == "regression" else 1
    return (loss(predicted) - best) / unit, (loss(y.mean()) - best) / unit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    options = parser.parse_args()
    for rows, task, signal in itertools.product(options.rows, LIMITS, (False, True)):
        found = [excess(task, signal, rows, seed) for seed in range(options.seeds)]
        (model, mean), over = max(found), sum(model > LIMITS[task] for model, _ in found)
        print(
            f"{rows:>6} {task:<10} {'signal' if signal else 'noise':<6} model {model:+.4f}  "
            f"mean {mean:+.4f}  over the limit: {over} of {len(found)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
