"""Shuffled batches. Which rows a step gets depends on the seed and the step's number alone.

An epoch is a series of windows, each shuffled in memory. Rows in memory are one window. Rows on
disk are dealt into windows in short runs, while a thread reads one window ahead.
"""

import itertools
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from iofm_ext.data.rows import FEW_SLOTS, Rows
from iofm_ext.training.pairs import draw_partners
from iofm_ext.training.settings import TrainSettings
from iofm_ext.training.sources import Source, read

WINDOW_BYTES = 128 << 20
RUNS_PER_WINDOW = 512
_GATHERED_ROWS = 8192  # Gathering several batches at once keeps Python out of the step.


class Batch(NamedTuple):
    """For ranking, `ids` and `values` hold two rows for each label: a row, then its partner."""

    ids: Tensor
    values: Tensor | None
    labels: Tensor  # for ranking, 1 where the first row of the pair should score higher
    weights: Tensor | None

    def share(self, rank: int, processes: int) -> "Batch":
        """One process's part. The parts may differ in size by a label."""
        size = len(self.labels)
        start, stop = size * rank // processes, size * (rank + 1) // processes
        return Batch._make(
            None if t is None else t[start * len(t) // size : stop * len(t) // size] for t in self
        )


class _Window(NamedTuple):
    rows: Rows
    order: Tensor  # [n], or for ranking [n, 2]: each row beside its partner
    random: np.random.Generator


class Feed:
    """The batches of a run, the same in every process.

    Each window is cut into batches of equal size, give or take a row, and never above
    `batch_size`: a last batch of a few rows would be a noisy step, and worse under batch norm.
    """

    def __init__(self, source: Source, settings: TrainSettings, device: torch.device) -> None:
        self._settings, self._device = settings, device
        batch_size = settings.batch_size_for(len(source))
        windows = _count_windows(source, batch_size)
        self._whole = read(source, 0, len(source)) if windows == 1 else None
        self._source = source if self._whole is None else self._whole.to("cpu")
        self._window_rows, self._run_rows = _plan_windows(len(source), windows)
        self._window_steps = [-(-rows // batch_size) for rows in self._window_rows]
        self.steps_per_epoch = sum(self._window_steps)
        self.rows_per_step = len(source) / self.steps_per_epoch
        self.smallest_batch = int(np.floor_divide(self._window_rows, self._window_steps).min())
        if settings.task == "ranking" and not self._load(0, 0).order.diff().any():
            raise ValueError("ranking needs training rows with different labels within one group")

    def batches(self, step: int = 0) -> Generator[Batch, None, None]:
        """The batches from `step` on, epoch after epoch."""
        epoch, skipped = divmod(step, self.steps_per_epoch)
        number = 0
        while skipped >= self._window_steps[number]:
            skipped -= self._window_steps[number]
            number += 1
        windows = len(self._window_steps)
        resident = None if self._whole is None else self._whole.to(self._device)
        with ThreadPoolExecutor(1, "iofm-reader") as reader:
            coming = reader.submit(self._load, epoch, number)
            for position in itertools.count(epoch * windows + number):
                window = coming.result()
                coming = reader.submit(self._load, *divmod(position + 1, windows))
                rows = window.rows.to(self._device) if resident is None else resident
                yield from self._cut(rows, window, self._window_steps[position % windows], skipped)
                del rows  # before the next window comes to the device
                skipped = 0

    def _load(self, epoch: int, number: int) -> _Window:
        """Runs on the reader's thread, and leaves the GPU alone: a capture may be going on."""
        random = np.random.default_rng([self._settings.seed, epoch, number, 1])
        rows = self._source if isinstance(self._source, Rows) else self._read(epoch, number)
        order = torch.from_numpy(random.permutation(len(rows)))
        if self._settings.task == "ranking":
            order = torch.stack([order, draw_partners(rows, random)[order]], 1)
        return _Window(rows, order, random)

    def _read(self, epoch: int, number: int) -> Rows:
        """One run from each stretch of the file, so that even a sorted log mixes evenly."""
        windows = len(self._window_rows)
        runs = -(-len(self._source) // self._run_rows)
        stretches, left_over = divmod(runs, windows)
        dealt = np.arange(stretches * windows).reshape(stretches, windows)
        mine = np.random.default_rng([self._settings.seed, epoch]).permuted(dealt, axis=1)[
            :, number
        ]
        if not left_over:  # The short last run stays in the window that was planned for it.
            mine = np.append(mine[:-1], dealt[-1, number])
        elif number < left_over:
            mine = np.append(mine, dealt.size + number)
        starts = (mine * self._run_rows).tolist()
        return Rows.concat([read(self._source, at, at + self._run_rows) for at in starts])

    def _cut(self, rows: Rows, window: _Window, steps: int, skipped: int) -> Iterator[Batch]:
        order = window.order.to(self._device)
        together = max(1, _GATHERED_ROWS * steps // len(rows))
        wide = max(rows.widths) > FEW_SLOTS
        if wide:  # so that a long cell pads its own batch only
            together = 1
        for first in range(0, steps, together):
            edges = [len(rows) * n // steps for n in range(first, min(first + together, steps) + 1)]
            chosen = rows.take(order[edges[0] : edges[-1]].flatten())
            if wide and chosen.ids.is_cpu:  # a CUDA graph needs one shape
                chosen = chosen.trimmed()
            _make_unknown(chosen.ids, self._settings.unknown_rate, window.random)
            sizes = [stop - start for start, stop in itertools.pairwise(edges)]
            split = _split(chosen, sizes, pairwise=order.dim() == 2)
            yield from itertools.islice(split, max(skipped - first, 0), None)


def _count_windows(source: Source, batch_size: int) -> int:
    if isinstance(source, Rows):
        return 1
    row_bytes = sum(tensor.nbytes for tensor in source.read(0, 1).tensors().values())
    # The shuffled order and the partners cost a few integers a row too.
    return -(-len(source) // max(WINDOW_BYTES // (row_bytes + 32), batch_size))


def _plan_windows(total: int, windows: int) -> tuple[list[int], int]:
    """The rows of each window, and the rows of a run."""
    run_rows = -(-total // (windows * RUNS_PER_WINDOW))
    runs = -(-total // run_rows)
    sizes = [len(range(number, runs, windows)) * run_rows for number in range(windows)]
    sizes[(runs - 1) % windows] -= runs * run_rows - total
    return sizes, run_rows


def _make_unknown(ids: Tensor, rate: float, random: np.random.Generator) -> None:
    """Turn about `rate` of the ids into 0, the unknown id. Absent ones stay absent."""
    if rate:
        count = random.binomial(ids.numel(), rate)
        places = torch.from_numpy(random.choice(ids.numel(), count, replace=False))
        places = places.to(ids.device, non_blocking=True)
        ids.put_(places, ids.take(places).clamp_(max=0))


def _split(chosen: Rows, sizes: list[int], pairwise: bool) -> Iterator[Batch]:
    labels, weights, input_sizes = chosen.labels, chosen.weights, sizes
    assert labels is not None
    if pairwise:
        lead = labels[::2] - labels[1::2]
        labels = (lead > 0).to(lead.dtype)
        weights = lead.sign().abs() if weights is None else weights[::2] * (lead != 0)
        input_sizes = [2 * size for size in sizes]
    ids, values = chosen.inputs()
    return map(
        Batch,
        ids.split(input_sizes),
        itertools.repeat(None) if values is None else values.split(input_sizes),
        labels.split(sizes),
        itertools.repeat(None) if weights is None else weights.split(sizes),
    )
