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
_HEX_PAIRS = np.frombuffer(bytes(range(256)).hex().encode(), np.uint8).reshape(256, 2)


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
    rng = np.random.default_rng(seed)
    with open(path, "wb") as file:
        for start in range(0, rows, _ROWS_PER_WRITE):
            file.write(_criteo_lines(rng, min(_ROWS_PER_WRITE, rows - start)))


def _criteo_lines(rng: np.random.Generator, rows: int) -> bytes:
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

    # Every cell is a fixed number of bytes, of which the zeros are then squeezed out.
    cells = [*map(_decimal_digits, counts), *map(_hex_digits, hashes)]
    line = [_decimal_digits(_clicks(rng, logits))]
    for column, cell in enumerate(cells):
        if column % 3 == 2:
            cell[rng.random(rows) < 0.25] = 0
        line += [np.full((rows, 1), ord("\t"), np.uint8), cell]
    text = np.hstack([*line, np.full((rows, 1), ord("\n"), np.uint8)])
    return text[text != 0].tobytes()


def _scrambled(ranks: np.ndarray, salt: int) -> np.ndarray:
    """A one-to-one map of ranks to 32-bit values that look like hashes."""
    bits = ranks.astype(np.uint32) + np.uint32(salt << 24)
    for odd in (0x9E3779B1, 0x85EBCA6B):
        bits *= np.uint32(odd)
        bits ^= bits >> 15
    return bits


def _decimal_digits(numbers: np.ndarray) -> np.ndarray:
    leading = numbers[:, None] // 10 ** np.arange(5, -1, -1, dtype=np.uint32)
    digits = (leading % 10 + ord("0")).astype(np.uint8)
    digits[:, :-1] *= leading[:, :-1] > 0
    return digits


def _hex_digits(numbers: np.ndarray) -> np.ndarray:
    return _HEX_PAIRS[numbers.astype(">u4").view(np.uint8)].reshape(-1, 8)
