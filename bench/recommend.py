"""NDCG@10 of `Recommender` with its defaults, beside popularity, ALS and EASE.

    python bench/recommend.py DATA [--logs movielens lastfm frappe amazon tags]

The last fifth of each user's distinct items is the test set, or a random fifth without times.
The rivals' penalties are chosen on the last tenth of the rest; then they are fitted on all of it.
Every method ranks all unseen items, and scikit-learn scores every method's lists.
Our defaults were chosen on validation rows of all the logs but tags.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from harness import Results
from scipy import sparse
from sklearn.metrics import ndcg_score

from iofm_ext import Recommender

TOP = 10
_MODELS = ("fm", "iofm")
_FRAPPE_CONTEXT = ["daytime", "weekday", "isweekend", "homework", "weather", "country", "city"]


class Published(NamedTuple):
    file: str
    separator: str
    columns: dict[Any, str]  # those that are used, by name or number, with their new names


LOGS = {
    "movielens": Published(
        "movielens/ratings.csv", ",", {"userId": "user", "movieId": "item", "timestamp": "time"}
    ),
    "lastfm": Published("lastfm/plays.tsv", "\t", {"userID": "user", "artistID": "item"}),
    "frappe": Published(
        "frappe/log.tsv", "\t", {name: name for name in ("user", "item", *_FRAPPE_CONTEXT)}
    ),
    "amazon": Published("amazon/train.csv", ",", {"MGR_ID": "user", "RESOURCE": "item"}),
    # A tag may hold semicolons, so it is read as part of a separator.
    "tags": Published("ml-tags/tags.dat", r"^(\d+);(\d+);.*;", {1: "user", 2: "item", 3: "time"}),
}


def read(folder: Path, name: str) -> pd.DataFrame:
    file, separator, columns = LOGS[name]
    header = 0 if isinstance(next(iter(columns)), str) else None
    log = pd.read_csv(folder / file, sep=separator, header=header, engine="python")
    log = log[log["ACTION"] == 1] if "ACTION" in log else log  # the requests that were granted
    log = log[list(columns)].rename(columns=columns).sample(frac=1, random_state=0)
    return log.assign(user=log["user"].factorize()[0], item=log["item"].factorize()[0])


def split(log: pd.DataFrame, share: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A held-out item has one row, in one of the contexts in which its user had it."""
    if "time" in log:
        pairs = log.sort_values("time", kind="stable").drop_duplicates(["user", "item"])
    else:  # in an order that does not follow how often a pair is repeated
        pairs = log.drop_duplicates(["user", "item"]).sample(frac=1, random_state=1)
    by_user = pairs.groupby("user")
    held = pairs[
        by_user.cumcount(ascending=False) < (share * by_user["item"].transform("size")).round()
    ]
    keys = log.set_index(["user", "item"]).index
    return log[~keys.isin(held.set_index(["user", "item"]).index)], held


def matrix(log: pd.DataFrame, shape: tuple[int, int]) -> Any:
    counts = sparse.csr_matrix((np.ones(len(log), np.float32), (log["user"], log["item"])), shape)
    return counts.sign()


def queries_of(held: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
    """One for each user and context, and the query of each row."""
    columns = [name for name in held if name not in ("item", "time")]
    return held[columns].drop_duplicates(), held.groupby(columns, sort=False).ngroup().to_numpy()


def ndcg(lists: np.ndarray, held: pd.DataFrame) -> float:
    """Of `lists` [queries, TOP]. Missed items stand behind the list, where they raise the ideal."""
    wanted = held.groupby(queries_of(held)[1])["item"].agg(set)
    hits = np.array(
        [[item in own for item in line] for line, own in zip(lists, wanted, strict=True)]
    )
    missed = np.arange(TOP) < (wanted.map(len).to_numpy() - hits.sum(1))[:, None]
    order = np.tile(np.arange(2 * TOP, 0, -1), (len(hits), 1))
    return float(ndcg_score(np.hstack([hits, missed]), order, k=TOP, ignore_ties=True))


def judged(scores: np.ndarray, seen: Any, held: pd.DataFrame) -> float:
    """Of `scores` [users, items]."""
    scores[seen.nonzero()] = scores[:, seen.getnnz(0) == 0] = -np.inf
    best = torch.from_numpy(scores).topk(TOP).indices.numpy()
    return ndcg(best[queries_of(held)[0]["user"]], held)


Fits = Iterator[tuple[Any, np.ndarray]]  # settings, with their scores


def popularity(seen: Any, settings: list[Any]) -> Fits:
    yield None, np.tile(seen.getnnz(0).astype(np.float32), (seen.shape[0], 1))


def als(seen: Any, settings: list[Any]) -> Fits:
    from implicit.cpu.als import AlternatingLeastSquares

    for penalty, alpha in settings:
        model = AlternatingLeastSquares(64, penalty, alpha, num_threads=1, random_state=0)
        model.fit(seen, show_progress=False)
        yield (penalty, alpha), model.user_factors @ model.item_factors.T


def ease(seen: Any, settings: list[Any]) -> Fits:
    """Steck (2019). By Woodbury's identity, only a matrix of users by users is inverted."""
    gram, dense = (seen @ seen.T).toarray().astype(np.float64), seen.toarray()
    for penalty in settings:
        inverse = np.linalg.inv(gram + penalty * np.eye(len(gram))).astype(np.float32)
        product = (seen.T @ inverse).T  # X P, where P = (X'X + penalty)^-1
        diagonal = (1 - (dense * product).sum(0)) / penalty  # of P
        yield penalty, dense - product / diagonal


RIVALS: dict[str, tuple[Callable[[Any, list[Any]], Fits], list[Any]]] = {
    "popularity": (popularity, [None]),
    "ALS": (
        als,
        [
            (penalty, alpha)
            for alpha, own in (
                (1, (3, 10)),
                (4, (10, 30, 60)),
                (16, (30, 100, 200)),
                (64, (200, 600)),
            )
            for penalty in own
        ],
    ),
    "EASE": (ease, [3, 10, 30, 100, 300, 1000, 3000]),
}


def rivals(log: pd.DataFrame) -> Iterator[dict[str, Any]]:
    shape = (log["user"].max() + 1, log["item"].max() + 1)
    train, test = split(log, 0.2)
    inner, valid = split(train, 0.1)
    for name, (fits, grid) in RIVALS.items():
        began, seen = time.process_time(), matrix(inner, shape)
        found = {setting: judged(scores, seen, valid) for setting, scores in fits(seen, grid)}
        seen = matrix(train, shape)
        setting, scores = next(fits(seen, [max(found, key=found.__getitem__)]))
        seconds = time.process_time() - began
        score = judged(scores, seen, test)
        yield {"method": name, "ndcg": score, "cpu_seconds": seconds, "chosen": setting}


def ours(log: pd.DataFrame) -> Iterator[dict[str, Any]]:
    train, test = split(log, 0.2)
    for name in _MODELS:
        began = time.process_time()
        model = Recommender(name, time="time" if "time" in log else None).fit(train)
        seconds = time.process_time() - began
        lists = model.recommend(queries_of(test)[0], TOP)["item"].reshape(-1, TOP)
        yield {
            "method": name,
            "ndcg": ndcg(lists, test),
            "cpu_seconds": seconds,
            "epochs": model.history_.best.epoch,
            "validation_ndcg": model.history_.best.metrics["ndcg"],
            "evaluate": model.evaluate(test),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="the folder of the data sets")
    parser.add_argument("--logs", nargs="+", choices=LOGS, default=list(LOGS))
    parser.add_argument("--only", choices=["ours", "rivals"])
    parser.add_argument("--out", type=Path, help="the results file")
    arguments = parser.parse_args()
    results = Results("recommend", path=arguments.out)
    for name in arguments.logs:
        log = read(arguments.data, name)
        print(f"{name}: {len(log):,} rows; NDCG@10, and CPU time with tuning")
        for part in (rivals, ours):
            for row in part(log) if arguments.only in (None, part.__name__) else ():
                results.add(log=name, **row)
                print("  {method:<12}{ndcg:.4f}  {cpu_seconds:5.1f} s".format(**row), flush=True)
    results.finish(complete=not arguments.only and set(arguments.logs) == set(LOGS))


if __name__ == "__main__":
    main()
