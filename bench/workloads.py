"""Real and generated inputs, and the training step that the whole-job benchmarks time."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from data_files import find_file
from harness import CPU, Work
from torch import Tensor

from iofm_ext.data import EncodeSettings, Rows, prepare
from iofm_ext.models import Model
from iofm_ext.training import TrainSettings
from iofm_ext.training.batches import Batch
from iofm_ext.training.loop import _use_sparse
from iofm_ext.training.optimizing import build_optimizer
from iofm_ext.training.step import Step


class DataSet(NamedTuple):
    label: str | None
    batch: int
    embed_dim: int
    attention_dim: int


DATA_SETS = {
    "frappe": DataSet(None, 128, 256, 256),
    "ml-tags": DataSet(None, 4096, 256, 8),
    "criteo": DataSet(None, 4096, 16, 32),
    "avazu": DataSet("click", 4096, 16, 16),
}


class Log(NamedTuple):
    """One id in every field, and no values: the form that all peers can take."""

    field_dims: list[int]
    ids: Tensor  # int64 [n, m]
    labels: Tensor  # [n]

    def batches(self, size: int, most: int = 256) -> list[Batch]:
        size = min(size, len(self.ids))
        picks = torch.randperm(len(self.ids)).split(size)[: min(most, len(self.ids) // size)]
        return [Batch(self.ids[pick], None, self.labels[pick], None) for pick in picks]


def _file(folder: Path, part: str) -> Path:
    if file := find_file(folder, part):
        return file
    raise FileNotFoundError(f"{folder} has no {part} file; docs/figures.md has the layout")


@functools.cache
def real_log(folder: Path, name: str, part: str = "train") -> Log:
    """A part of a data set, under the encoding of its training rows."""
    settings = EncodeSettings(label=DATA_SETS[name].label, min_count=1)
    encoder, rows, _ = prepare(_file(folder / name, "train"), settings, hold_out=0)
    if part != "train":
        rows = encoder.encode(_file(folder / name, part), labelled=True)
    if not isinstance(rows, Rows):
        raise ValueError(f"{folder / name} is too large to hold in memory: use a sample of it")
    assert rows.labels is not None
    first_slots = [0, *itertools.accumulate(rows.widths[:-1])]
    return Log(list(encoder.field_dims), rows.ids[:, first_slots].clamp(min=0).long(), rows.labels)


def skewed_ids(field_dims: Sequence[int], rows: int) -> Tensor:
    """[rows, m] under Zipf's law, with the common ids scattered over each field."""
    dims = torch.tensor(field_dims)
    ranks = ((dims + 1) ** torch.rand(rows, len(dims), dtype=torch.float64)).long()
    return ranks * 1_000_003 % dims


def generated_log(table_rows: int, fields: int, rows: int) -> Log:
    """As in real logs, a few fields hold nearly all of the table: here, a quarter of them."""
    large = max(fields // 4, 1)
    small = [min(4 + 9 * field, max(table_rows // fields, 2)) for field in range(fields - large)]
    field_dims = [max((table_rows - sum(small)) // large, 2)] * large + small
    return Log(field_dims, skewed_ids(field_dims, rows), torch.randint(2, (rows,)).float())


def generated_frame(rows: int, table_rows: int = 5000) -> tuple[pd.DataFrame, pd.Series]:
    """Ten columns of text, the first two with many values, and a label."""
    log = generated_log(table_rows, 10, rows)
    frame = "v" + pd.DataFrame(log.ids.numpy()).add_prefix("field").astype(str)
    return frame, pd.Series(log.labels.long().numpy())


def training_step(
    model: Model, batches: Sequence[Batch], settings: TrainSettings, warm_up: int = 0
) -> Work:
    """The trainer's own step, on the next of `batches` at each call.

    After `warm_up` steps rare rows have fallen behind, and catching them up costs what it would
    in the middle of a run.
    """
    sparse = _use_sparse(model, settings, CPU, batches[0].ids.numel())
    for table in model.tables():
        table.sparse = sparse
    step = Step(model.train(), build_optimizer(model, settings), settings, len(batches[0].labels))
    feed = itertools.cycle(batches)
    for batch in itertools.islice(feed, warm_up):
        step(batch)
    return lambda: step(next(feed))
