"""A trained model with its encoder: raw rows in, scores out."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch

from iofm_ext.data import Rows, UnknownTally
from iofm_ext.job import TrainedModel
from iofm_ext.models import Terms
from iofm_ext.training import choose_device, metrics, predict_scores
from iofm_ext.training.metrics import Floats, Integers

_FEW_ROWS, _FEW_SLOTS = 1024, 2**16

if hasattr(os, "register_at_fork"):
    # OpenMP's threads do not survive a fork, and the child would wait for them for ever.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class Ranking(NamedTuple):
    """The best candidates first."""

    indices: Integers  # positions among the candidates
    scores: Floats


def _best_first(scores: Floats, top: int | None) -> Integers:
    """The positions of the `top` highest scores, with ties in their own order."""
    lowest = -np.inf
    if top and top < len(scores):
        lowest = np.partition(scores, -int(top))[-int(top)]
    contenders = np.flatnonzero(scores >= lowest)
    return contenders[np.argsort(-scores[contenders], kind="stable")[:top]]


def finite(scores: np.ndarray) -> Floats:
    if not np.isfinite(scores).all():
        raise ValueError("a score is not finite: a row holds a value far too large to score")
    return scores.astype(np.float64)


class Predictor(TrainedModel):
    """`data` is anything that `iofm_ext.data.open_source` takes."""

    @classmethod
    def of(cls, trained: TrainedModel) -> Predictor:
        from iofm_ext.trained.recommending import RecommendingPredictor  # which extends this class

        return (RecommendingPredictor if trained.catalogue else cls)(**vars(trained))

    @property
    def task(self) -> str:
        return self.plan.task

    @property
    def positive(self) -> Any:
        """The class that scores are for; None unless the task is binary."""
        return self.encoder.classes[1] if self.encoder.classes else None

    def to(self, device: str = "auto", backend: str = "auto") -> Predictor:
        self.model.to(choose_device(device)).use_backend(backend)
        return self

    def raw_scores(self, rows: Rows, shared_fields: Sequence[int] = ()) -> Floats:
        """Log-odds, unclipped predictions or ranking scores."""
        model = self.model
        few = 0 < len(rows) <= _FEW_ROWS and rows.ids.numel() <= _FEW_SLOTS
        if few and model.bias.is_cpu and not model.training:
            with torch.inference_mode():  # batching would cost as much as one row's score
                found = model(*rows.inputs())
        elif shared_fields and model.bias.is_cuda:  # the CPU's kernel finds them by itself
            found = predict_scores(model, rows, shared_fields=shared_fields)
        else:
            found = predict_scores(model, rows)
        scores = finite(found.numpy())
        scores = self.crosses.blended(scores, rows) if self.crosses else scores
        return scores * self.output.scale + self.output.shift

    def completed(self, rows: Rows) -> Rows:
        """With the fields that the model supplies itself, if it has any."""
        return rows

    def terms(self, rows: Rows) -> Terms:
        """The parts of the scores before `output`, for rows that are `completed`."""
        terms = self.model.terms(*rows.to(self.model.bias.device).inputs())
        return self.crosses.blended_terms(terms, rows) if self.crosses else terms

    def finish(self, raw: Floats) -> Floats:
        """What users get for raw scores: probabilities, predicted values or ranking scores."""
        if self.task == "binary":
            return metrics.sigmoid(raw)
        return raw if self.output.bounds is None else raw.clip(*self.output.bounds)

    def encode(
        self, data: Any, labelled: bool = False, tally: UnknownTally | None = None
    ) -> Iterator[Rows]:
        """Blocks of encoded rows, in order. Memory does not grow with their number."""
        for rows in self.encoder.stream(data, labelled=labelled):
            if tally is not None:
                tally.add(rows)
            yield rows

    def decide(self, data: Any) -> Floats:
        """The raw score of each row."""
        blocks = [self.raw_scores(rows) for rows in self.encoder.stream(data)]
        return blocks[0] if len(blocks) == 1 else np.concatenate([np.empty(0), *blocks])

    def evaluate(
        self, data: Any, tally: UnknownTally | None = None, **names: Any
    ) -> dict[str, float]:
        """The task's metrics on labelled rows; NaN for those that the rows do not define.

        `label`, `weight` and `group` name those columns, where they are not as in training.
        """
        names = {role: name for role, name in names.items() if name is not None}
        encoder = copy.copy(self.encoder)
        encoder.settings = replace(encoder.settings, **names)
        parts: dict[str, list[np.ndarray]] = {}
        for rows in replace(self, encoder=encoder).encode(data, labelled=True, tally=tally):
            for role in names:
                if getattr(rows, f"{role}s") is None:
                    raise ValueError(f"the data has no column {names[role]!r} for the {role}")
            parts.setdefault("scores", []).append(self.raw_scores(rows))
            for name in rows.tensors().keys() - {"ids", "values"}:
                parts.setdefault(name, []).append(getattr(rows, name).numpy())
        if not any(map(len, parts.get("scores", []))):
            raise ValueError("there are no rows to evaluate")
        columns = {name: np.concatenate(part) for name, part in parts.items()}
        labels = columns.pop("labels").astype(np.float64) + self.encoder.label_origin
        found = metrics.summarize(self.task, labels, label_range=self.output.bounds, **columns)
        if self.task == "regression" and len(np.unique(labels)) == 2:  # as the paper's +-1
            positive = labels == labels.max()
            found["auc"] = metrics.auc(positive, columns["scores"], columns.get("weights"))
        return found

    def rank(self, context: Any, candidates: Any, top: int | None = None) -> Ranking:
        """Order candidates by their scores beside one row of context.

        A column that both have is the candidates'. Ties keep the candidates' order.
        """
        if top is not None and (not isinstance(top, Integral) or top < 0):
            raise ValueError(f"top must be an integer, 0 or more, not {top!r}")
        scores = self.raw_scores(*self._joined(context, candidates))
        best = _best_first(scores, top)
        return Ranking(best, self.finish(scores[best]))

    def _joined(self, context: Any, candidates: Any) -> tuple[Rows, list[int]]:
        """The candidates' whole rows, and the fields that the context fills."""
        encoder = self.encoder
        if encoder.fieldless:
            raise ValueError("rank needs rows with fields, to tell context from candidates")
        (fixed, in_context), (many, varies) = map(encoder.encode_part, (context, candidates))
        if len(fixed) != 1:
            raise ValueError(f"the context must be one row, not {len(fixed)}")
        for name, *given in zip(encoder.field_names, varies, in_context, strict=True):
            if len(many) and not any(given):
                raise ValueError(f"neither the context nor the candidates have {name!r}")
        widths = [max(pair) for pair in zip(fixed.widths, many.widths, strict=True)]
        fixed, many = fixed.widened(widths), many.widened(widths)
        slot_varies = torch.from_numpy(np.repeat(varies, widths))
        joined = replace(many, ids=torch.where(slot_varies, many.ids, fixed.ids))
        if fixed.values is not None or many.values is not None:
            own, shared = many.with_values().values, fixed.with_values().values
            assert own is not None and shared is not None
            joined = replace(joined, values=torch.where(slot_varies, own, shared))
        return joined, [number for number, own in enumerate(varies) if not own]
