"""Seeded, generated click logs whose labels depend on planted interactions between fields."""

import csv
import os

import numpy as np

CRITEO_COUNTS = 13
# From a handful of values to ten million, as in a display-advertising log.
CRITEO_CARDINALITIES = (
    *(1_500, 600, 10_000_000, 2_000_000, 300, 24, 12_000, 600, 3, 90_000, 5_500, 8_000_000, 3_000),
    *(27, 15_000, 5_000_000, 10, 5_500, 2_000, 4, 7_000_000, 18, 15, 300_000, 100, 140_000),
)
_PLANTED_PAIRS = ((0, 5), (1, 13), (4, 16), (8, 24), (19, 22))
_ROWS_PER_WRITE = 65_536


def _clicks(rng: np.random.Generator, logits: np.ndarray) -> np.ndarray:
    return (rng.logistic(size=len(logits)) < logits).astype(np.int64)


def click_log(rows: int = 20_000, seed: int = 0) -> dict[str, np.ndarray]:
    """A small, readable log as a dict of columns; its label is `click`.

    Users like some items more than others, each genre has its device, and price puts everyone off.
    The seed draws the rows only: logs of different seeds share the same users, items and tastes.
    """
    users, items = 200, 100
    genres = np.array(["news", "games", "music", "sport"])
    devices = np.array(["phone", "tablet", "desktop", "tv"])
    daytimes = np.array(["morning", "afternoon", "evening", "night"])
    world = np.random.default_rng(2019)
    taste, appeal = world.normal(size=(users, 2)), world.normal(size=(items, 2))
    genre_of, price_of = world.integers(4, size=items), world.lognormal(1, 0.6, items).round(2)

    rng = np.random.default_rng(seed)
    user, item, device, daytime = (rng.integers(n, size=rows) for n in (users, items, 4, 4))
    logits = (
        1.2 * (taste[user] * appeal[item]).sum(1)
        + 3.0 * (genre_of[item] == device)
        - 0.6 * np.log(price_of[item])
        - 1.0
    )
    return {
        "user": np.array([f"u{n}" for n in range(users)])[user],
        "item": np.array([f"i{n}" for n in range(items)])[item],
        "genre": genres[genre_of[item]],
        "price": price_of[item],
        "device": devices[device],
        "daytime": daytimes[daytime],
        "click": _clicks(rng, logits),
    }


def write_click_log(path: str | os.PathLike[str], rows: int = 20_000, seed: int = 0) -> None:
    """Write `click_log(rows, seed)` as a CSV file with a header."""
    log = click_log(rows, seed)
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(log)
        writer.writerows(zip(*(column.tolist() for column in log.values()), strict=True))


def write_criteo_like(path: str | os.PathLike[str], rows: int, seed: int = 0) -> None:
    """Write a log laid out as Criteo's: tabs, no header, a label, 13 counts and 26 hashes.

    Frequencies fall off by a power law, and cells are empty here and there. Memory is constant.
    """
    import pyarrow as pa
    from pyarrow.csv import WriteOptions, write_csv

    rng = np.random.default_rng(seed)
    options = WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with open(path, "wb") as file:
        for start in range(0, rows, _ROWS_PER_WRITE):
            columns = _criteo_columns(rng, min(_ROWS_PER_WRITE, rows - start))
            write_csv(pa.table(columns, [""] * len(columns)), file, options)


def _criteo_columns(rng: np.random.Generator, rows: int) -> list[np.ndarray]:
    counts = [
        np.minimum(rng.lognormal(0.5 + column % 5, 1.5, rows), 999_999).astype(np.uint32)
        for column in range(CRITEO_COUNTS)
    ]
    hashes = [
        _scrambled((size + 1.0) ** rng.random(rows) ** 1.3, column)
        for column, size in enumerate(CRITEO_CARDINALITIES)
    ]
    signs = [(column & 1) * 2.0 - 1 for column in hashes]
    logits = 0.25 * np.log1p(counts[0]) + 0.3 * signs[6] - 1.8
    logits += 0.6 * sum(signs[i] * signs[j] for i, j in _PLANTED_PAIRS)
    texts = [np.frombuffer(h.astype(">u4").tobytes().hex().encode(), "S8") for h in hashes]
    columns = [_clicks(rng, logits), *counts, *texts]
    columns[3::3] = [np.ma.array(cells, mask=rng.random(rows) < 0.25) for cells in columns[3::3]]
    return columns


def _scrambled(ranks: np.ndarray, salt: int) -> np.ndarray:
    """A one-to-one map of ranks to 32-bit values that look like hashes."""
    bits = ranks.astype(np.uint32) + np.uint32(salt << 24)
    for odd in (0x9E3779B1, 0x85EBCA6B):
        bits *= np.uint32(odd)
        bits ^= bits >> 15
    return bits
