"""Scores and metrics of a model on rows."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from iofm_ext.training import distributed, metrics
from iofm_ext.training.sources import Source, read, scan

_BATCH_ROWS = 4096


def predict_scores(
    model: nn.Module, rows: Source, batch_size: int = _BATCH_ROWS, **options: Any
) -> Tensor:
    """Raw scores [n] on the CPU, in the rows' order, taken in eval mode on the model's device.

    `options` go to the model's call.
    """
    return _scores(model, rows, range(0, len(rows), batch_size), batch_size, **options)


class Validation:
    """Metrics over all validation rows, of which each process scores a share."""

    def __init__(
        self, rows: Source, task: str, label_range: tuple[float, float], label_scale: float
    ) -> None:
        self._rows, self._task = rows, task
        self._label_range, self._label_scale = label_range, label_scale
        parts: dict[str, list[Tensor]] = {}
        for part in scan(rows):
            for name in part.tensors().keys() - {"ids", "values"}:
                parts.setdefault(name, []).append(getattr(part, name).to("cpu", copy=True))
        self._columns = {name: torch.cat(column).numpy() for name, column in parts.items()}

    def __len__(self) -> int:
        return len(self._rows)

    def require(self, metric: str) -> None:
        """Refuse, before any training, a metric that no scores would define on these rows."""
        if metric == "group_auc" and "groups" not in self._columns:
            raise ValueError("monitoring group_auc needs a group for each validation row")
        if metric.endswith("auc") and metric not in self._summarize(torch.zeros(len(self))):
            where = "within one group" if metric == "group_auc" else "among them"
            raise ValueError(f"{metric} needs validation rows with different labels {where}")

    def measure(self, model: nn.Module) -> dict[str, float] | None:
        """The metrics, or None if a score is not finite."""
        processes = distributed.world_size()
        size = min(_BATCH_ROWS, -(-len(self._rows) // processes))
        starts = range(distributed.rank() * size, len(self._rows), processes * size)
        scores = distributed.add_up(_scores(model, self._rows, starts, size))
        return self._summarize(scores) if scores.isfinite().all() else None

    def _summarize(self, scores: Tensor) -> dict[str, float]:
        """Those of the task's metrics that these rows define."""
        found = metrics.summarize(
            self._task, scores=scores.numpy(), label_range=self._label_range, **self._columns
        )
        if self._task == "regression":
            found["rmse"] *= self._label_scale
        return {name: value for name, value in found.items() if not math.isnan(value)}


def _scores(model: nn.Module, rows: Source, starts: range, size: int, **options: Any) -> Tensor:
    """Scores of the batches at `starts`, with zeros elsewhere."""
    weight = next(model.parameters())
    scores = weight.new_zeros(len(rows), dtype=torch.promote_types(weight.dtype, torch.float32))
    was_training = model.training
    if was_training:  # Changing mode walks every module, which a single row would notice.
        model.eval()
    try:
        with torch.no_grad():
            for start in starts:
                at = start
                for piece in read(rows, start, start + size).pieces():
                    inputs = piece.to(weight.device).inputs()
                    scores[at : at + len(piece)] = model(*inputs, **options)
                    at += len(piece)
    finally:
        if was_training:
            model.train()
    return scores.cpu()
