"""Which rows are set aside for validation: the latest, whole groups, or some of each class.

The choice is made over all blocks together, so it is the same for one file and for a thousand.
"""

from collections.abc import Callable, Iterable

import numpy as np

from iofm_ext.data.encode.targets import Targets, group_codes
from iofm_ext.data.read.blocks import Block

MOST_HELD_OUT = 500_000  # rows; they stay in memory, and more would not sharpen a metric
FEWEST_HELD_OUT = 5
_LARGEST_SHARE = 0.6  # that the latest rows may grow to, for a whole day or for a rare class
_SCRAMBLE = 0x5851F42D4C957F2D  # odd, so that distinct codes stay distinct

Labelled = Iterable[tuple[Block, np.ndarray]]  # blocks with their labels


class HoldOut:
    """Give `of` every block in order. `survey` is called once if rows have a time or a group."""

    def __init__(
        self, share: float, rows: int, seed: int, targets: Targets, survey: Callable[[], Labelled]
    ) -> None:
        self._share = min(share, MOST_HELD_OUT / max(rows, 1))
        self._enough = self._share * rows >= FEWEST_HELD_OUT
        self._targets, self._survey = targets, survey
        self._rng, self._salt = np.random.default_rng(seed), seed % 2**63
        self._first_class: bool | None = None
        self._seen, self._drawn = [0, 0], [0, 0]  # of each class
        self._groups: np.ndarray | None = None  # the keys of those that are held out
        self._boundary: float | None = None  # lower keys are held out, and a share of this one

    def of(self, block: Block, labels: np.ndarray) -> np.ndarray:
        """Whether each of a block's rows is held out."""
        if not self._enough:
            return np.zeros(block.size, bool)
        if self._first_class is None:
            self._first_class = bool(labels[0] > 0.5)
            if "time" in block.roles:
                self._choose_latest(block.roles["time"].name)
            elif "group" in block.roles:
                self._choose_groups()
        if self._groups is not None:
            return np.isin(self._keys(block), self._groups)
        if self._boundary is None:
            return self._draw(self._classes(labels))
        keys = self._keys(block)
        held, tied = keys < self._boundary, keys == self._boundary
        if self._share:
            held[tied] = self._draw(self._classes(labels[tied]))
        return held

    def _classes(self, labels: np.ndarray) -> np.ndarray:
        """Two masks: of the class that came first, and of the other."""
        other = ((labels > 0.5) != self._first_class) & (self._targets.task == "binary")
        return np.array([~other, other])

    def _draw(self, classes: np.ndarray) -> np.ndarray:
        """Of each class, the rows that top it up to its share so far.

        One of two rows or more is on both sides.
        """
        held = np.zeros(classes.shape[1], bool)
        for n in (1, 0) if classes[1, :1].any() else (0, 1):
            rows = np.flatnonzero(classes[n])
            seen = self._seen[n] = self._seen[n] + len(rows)
            due = min(max(round(self._share * seen), 1), seen - 1) - self._drawn[n]
            if (due := min(due, len(rows))) > 0:
                held[self._rng.choice(rows, due, replace=False)] = True
                self._drawn[n] += due
        return held

    def _keys(self, block: Block) -> np.ndarray:
        """Rows with lower keys are held out first."""
        if "time" in block.roles:
            return np.nan_to_num(-self._targets.times(block), nan=np.inf)
        return (group_codes(block.roles["group"]) ^ self._salt) * _SCRAMBLE

    def _census(self) -> tuple[np.ndarray, np.ndarray, int]:
        """Each class's lowest keys in order, their rows by class, and the count of all rows."""
        parts: list[tuple[np.ndarray, np.ndarray]] = []
        total = waiting = 0
        for block, labels in self._survey():
            parts.append((self._keys(block), self._classes(labels)))
            total, waiting = total + block.size, waiting + block.size
            if waiting > 2 * MOST_HELD_OUT:
                parts, waiting = [_lowest(parts)], 0
        return *_lowest(parts), total

    def _choose_latest(self, column: str) -> None:
        """Rows of one time stay together, unless that would hold out far too many or too few."""
        keys, counts, total = self._census()
        if not (timed := int(np.isfinite(keys).sum())):
            raise ValueError(f"column {column!r} holds no dates or numbers to serve as the time")
        rows, wanted = np.append(0, counts.sum(0).cumsum()), self._share * total
        most = max(wanted, min(_LARGEST_SHARE * total, MOST_HELD_OUT))
        furthest = min(int(rows.searchsorted(most, "right")) - 1, timed)
        spans = [at[[0, -1]] for at in map(np.flatnonzero, counts) if len(at)]
        reaches = [first + 1 for first, last in spans if first < min(last, furthest)]
        stop = max(1, int(np.abs(rows - wanted).argmin()), *reaches)
        stop = min(stop, furthest, *(last for _, last in spans))  # training keeps both classes
        self._boundary, self._share = keys[stop], 0.0
        if rows[stop] < wanted / 2 and stop < timed:
            self._share = (wanted - rows[stop]) / counts[:, stop].sum()

    def _choose_groups(self) -> None:
        """None if nearly all rows are in a few large ones: then rows are drawn one by one."""
        keys, counts, total = self._census()
        sizes, wanted = counts.sum(0), self._share * total
        sizes[sizes > 2 * wanted] = 0
        held = (sizes > 0) & (sizes.cumsum() - sizes / 2 <= wanted)
        classes = sorted(map(np.flatnonzero, counts), key=len, reverse=True)
        for groups in classes:
            if not held[groups].any():
                held[groups[sizes[groups] > 0][:1]] = True
        for groups in classes:
            if held[groups].all():  # training keeps both classes
                held[groups[-1:]] = False
        self._groups = keys[held] if sizes[held].sum() > wanted / 4 else None


def _lowest(parts: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Keys with their counts in two classes, merged, and cut to more than can be held out."""
    keys, at = np.unique(np.concatenate([keys for keys, _ in parts]), return_inverse=True)
    counts = np.array([np.bincount(at, line) for line in np.hstack([c for _, c in parts])])
    present = counts > 0
    kept = (present & (present.cumsum(1) <= 2 * MOST_HELD_OUT)).any(0)
    return keys[kept], counts[:, kept]
