"""The time for one user's top 10, and peak memory, on generated logs of two sizes.

    python bench/recommend_scale.py

Each size runs in a new process on one thread: a few training steps, a check, then recommending.
"""

import argparse
import resource
import subprocess
import sys
import time

import numpy as np
import torch

from iofm_ext import Recommender

_ROWS_A_USER, _CALLS = 10, 200


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(size: int) -> None:
    torch.set_num_threads(1)
    before, random = peak_megabytes(), np.random.default_rng(0)
    users = np.arange(size).repeat(_ROWS_A_USER)
    log = {"user": users, "item": (size * random.random(len(users)) ** 3).astype(np.int64)}
    items = {"item": np.arange(size), "genre": random.choice(list("abcdefgh"), size)}
    model = Recommender(epochs=0.05, refit=False, device="cpu").fit(log, items)
    model.recommend(0)  # the first call embeds the catalogue
    began = time.process_time()
    for user in range(_CALLS):
        model.recommend(user)
    alone, began = time.process_time() - began, time.process_time()
    model.recommend(range(_CALLS))
    together = time.process_time() - began
    print(
        f"{size:,} users and items, {len(users):,} rows: {1000 * alone / _CALLS:.2f} ms a user "
        f"alone, {1000 * together / _CALLS:.2f} ms in one call; "
        f"{peak_megabytes() - before:,.0f} MB above the imports"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--size", type=int, help="users, and items; default: 10,000 and 100,000")
    if size := parser.parse_args().size:
        return measure(size)
    for size in (10_000, 100_000):
        subprocess.run([sys.executable, __file__, "--size", str(size)], check=True)


if __name__ == "__main__":
    main()
