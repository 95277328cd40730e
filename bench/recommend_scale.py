"""The time for one user's top 10, and peak memory, on generated logs of two sizes.

    python bench/recommend_scale.py

Each case runs in a new process on one thread: a few training steps, a check, then recommending.
"""

import argparse
import itertools
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from harness import Results

from iofm_ext import Recommender

_ROWS_A_USER, _CALLS = 10, 200


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(name: str, size: int) -> dict[str, float]:
    torch.set_num_threads(1)
    before, random = peak_megabytes(), np.random.default_rng(0)
    users = np.arange(size).repeat(_ROWS_A_USER)
    log = {"user": users, "item": (size * random.random(len(users)) ** 3).astype(np.int64)}
    items = {"item": np.arange(size), "genre": random.choice(list("abcdefgh"), size)}
    model = Recommender(name, epochs=0.05, refit=False, device="cpu").fit(log, items)
    model.recommend(0)  # the first call embeds the catalogue
    began = time.process_time()
    for user in range(_CALLS):
        model.recommend(user)
    alone, began = time.process_time() - began, time.process_time()
    model.recommend(range(_CALLS))
    together = time.process_time() - began
    return {
        "rows": len(users),
        "ms_a_user_alone": 1000 * alone / _CALLS,
        "ms_a_user_in_one_call": 1000 * together / _CALLS,
        "peak_megabytes_above_imports": peak_megabytes() - before,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sizes", nargs="+", type=int, default=[10_000, 100_000])
    parser.add_argument("--out", type=Path, help="the results file")
    arguments = parser.parse_args()
    results = Results("recommend-scale", path=arguments.out)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name, size in itertools.product(("fm", "iofm"), arguments.sizes):
            results.add(
                model=name, users_and_items=size, **pool.submit(measure, name, size).result()
            )
            print(results.rows[-1], flush=True)
    results.finish()


if __name__ == "__main__":
    main()
