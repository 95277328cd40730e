"""How firmly the rows trained on so far hold each weight.

Near its minimum, their summed loss is about sum(curvature (w - w0)^2) / 2. That stands in for them
when the model is trained further (`anchoring.py`), and takes one number for each table row.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from iofm_ext.models import Model
from iofm_ext.training.batches import Batch, Feed
from iofm_ext.training.randomness import own_draws, seed_draws
from iofm_ext.training.settings import TrainSettings
from iofm_ext.training.softmax import SampledSoftmax
from iofm_ext.training.sources import Source, scan

_BATCH_ROWS, _BATCHES = 256, 64
_ALIKE_IN_A_ROW = 4  # a few directions have most of a row's curvature, so its mean is too low
_ALIKE_IN_A_LAYER = 50  # likewise, for its weights act together
_FADING = 0.25  # old rows count less as newer ones arrive, so that a model can follow a drift


def fading(observations: float, newer_observations: float) -> float:
    return 1 / (1 + _FADING * newer_observations / observations)


@dataclass(frozen=True)
class Evidence:
    observations: float
    curvatures: dict[str, Tensor]  # by parameter: [its first size], the mean over the others

    def grown(self, old: Model, new: Model) -> Evidence:
        """For `new = old.grown(...)`. Nothing holds the rows of new ids."""
        curvatures = dict(self.curvatures)
        for name in _table_names(old):
            fields = zip(
                curvatures[name].split(old.fields.own_dims), new.fields.own_dims, strict=True
            )
            curvatures[name] = torch.cat(
                [torch.nn.functional.pad(held, (0, size - len(held))) for held, size in fields]
            )
        return replace(self, curvatures=curvatures)

    def times(self, factor: float) -> Evidence:
        curvatures = {name: factor * held for name, held in self.curvatures.items()}
        return Evidence(factor * self.observations, curvatures)

    def faded_by(self, newer_observations: float) -> Evidence:
        return self.times(fading(self.observations, newer_observations))

    def plus(self, other: Evidence) -> Evidence:
        curvatures = {name: self.curvatures[name] + new for name, new in other.curvatures.items()}
        return Evidence(self.observations + other.observations, curvatures)

    def assumed_of(self, model: Model, earlier: Model, observations: float) -> Evidence:
        """For a model that kept none: as if its rows were like these, with all ids as common."""
        curvatures = self.times(observations / self.observations).curvatures
        for name in _table_names(model):
            fields = zip(
                curvatures[name].split(model.fields.own_dims), earlier.fields.own_dims, strict=True
            )
            curvatures[name] = torch.cat(
                [(held.sum() / size).expand(size) for held, size in fields]
            )
        return Evidence(observations, curvatures)


def measure(model: Model, rows: Source, settings: TrainSettings, observations: float) -> Evidence:
    """Exactly for a sample of the rows, and for the others from how often they hold each id.

    The model is in eval mode. Curvatures are in the units of the rows' weights.
    """
    device, parameters = model.bias.device, dict(model.named_parameters())
    parameters = {name: p for name, p in parameters.items() if p.requires_grad}
    sums = {name: p.new_zeros(p.shape[:1] or 1) for name, p in parameters.items()}
    sampled, every = _Counts(model), _Counts(model)
    feed = Feed(rows, replace(settings, batch_size=_BATCH_ROWS), device)
    signs = torch.Generator().manual_seed(settings.seed)
    with closing(feed.batches()) as batches, torch.enable_grad(), model.sparse_tables(True):
        for batch in itertools.islice(batches, min(feed.steps_per_epoch, _BATCHES)):
            sampled.add(batch.ids, batch.weights)
            probe = _probe(model, batch, settings.task, signs)
            _add_gradients(sums, probe, parameters)
    for block in scan(rows):
        block = block.to("cpu")
        every.add(block.ids, block.weights, block.widths)

    curvatures, tables = {}, _table_names(model)
    unseen, one = (every.by_row - sampled.by_row).clamp_(min=0), every.weight / len(rows)
    for name, total in sums.items():
        total = total.cpu()
        if name in tables:
            usual = total.sum() / sampled.by_row.sum().clamp(min=one)
            total += unseen * (total + one * usual) / (sampled.by_row + one)
            total *= min(parameters[name].shape[1], _ALIKE_IN_A_ROW)
        else:
            total *= every.weight / (sampled.weight or one)
            total *= 1 if parameters[name] is model.bias else _ALIKE_IN_A_LAYER
        curvatures[name] = total
    return Evidence(observations, curvatures)


def measure_softmax(
    model: Model, softmax: SampledSoftmax, settings: TrainSettings, observations: float
) -> Evidence:
    """From the squared gradients of all rows: how often an id is drawn cannot be counted."""
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    sums = {name: p.new_zeros(len(p)) for name, p in parameters.items()}
    feed = softmax.feed(settings)
    with (
        closing(feed.batches()) as batches,
        own_draws(model.bias.device),
        torch.enable_grad(),
        model.sparse_tables(bool(settings.sparse)),
    ):
        seed_draws(settings.seed, model.bias.device)
        for batch in itertools.islice(batches, feed.steps_per_epoch):
            assert batch.weights is not None
            losses = torch.nn.functional.logsigmoid(softmax.margins(softmax.draw(batch)))
            probe = losses @ (batch.weights.sqrt() * torch.randn_like(losses).sign())
            _add_gradients(sums, probe, parameters)
    alike = {name: min(parameters[name].shape[1], _ALIKE_IN_A_ROW) for name in _table_names(model)}
    curvatures = {name: alike.get(name, _ALIKE_IN_A_LAYER) * t.cpu() for name, t in sums.items()}
    return Evidence(observations, curvatures)


def _probe(model: Model, batch: Batch, task: str, signs: torch.Generator) -> Tensor:
    """Its squared gradient is the loss's Gauss-Newton diagonal: random signs cancel the rest."""
    scores = model(batch.ids, batch.values)
    if task == "ranking":
        scores = scores[::2] - scores[1::2]
    chances = scores.detach().sigmoid()
    bend = torch.ones_like(chances) if task == "regression" else chances * (1 - chances)
    bend = bend if batch.weights is None else bend * batch.weights
    sign = 2 * torch.randint(2, scores.shape, generator=signs) - 1
    return (scores * bend.sqrt() * sign.to(scores)).sum()


def _add_gradients(
    sums: dict[str, Tensor], probe: Tensor, parameters: Mapping[str, Tensor]
) -> None:
    gradients = torch.autograd.grad(probe, list(parameters.values()), allow_unused=True)
    for total, gradient in zip(sums.values(), gradients, strict=True):
        if gradient is not None:
            _add_squares(total, gradient)


def _add_squares(total: Tensor, gradient: Tensor) -> None:
    if gradient.is_sparse:
        gradient = gradient.coalesce()
        total[gradient.indices()[0]] += gradient.values().square().mean(1)
    elif len(total):  # a model of one field has no pairs
        total += gradient.reshape(len(total), -1).square().mean(1)


class _Counts:
    """The weight of some rows, and of those that hold each id."""

    def __init__(self, model: Model) -> None:
        self._offsets = model.fields.offsets.cpu()
        self.weight, self.by_row = 0.0, torch.zeros(sum(model.fields.own_dims))

    def add(self, ids: Tensor, weights: Tensor | None, widths: tuple[int, ...] = ()) -> None:
        """`ids` is as a model takes it, or flat with `widths` slots for each field."""
        ids = ids.cpu()
        weights = torch.ones(len(ids)) if weights is None else weights.cpu()
        weights = weights.repeat_interleave(len(ids) // len(weights))  # a pair has two rows
        offsets = self._offsets
        if len(offsets) > 1:
            offsets = offsets.repeat_interleave(torch.tensor(widths or ids[0, 0].numel()))
        ids = ids.flatten(1)
        slots = (ids >= 0) * weights[:, None]
        self.by_row.index_add_(0, (ids.clamp(min=0) + offsets).flatten(), slots.flatten())
        self.weight += float(weights.sum())


def _table_names(model: Model) -> list[str]:
    tables = model.named_tables().items()
    return [f"{name}.weight" for name, table in tables if table.weight.requires_grad]
