"""The loss of a log of positives: a softmax of each row's item against sampled others.

All rows of a step share one draw of negatives, so that scoring them is one matrix product. That
is an attentional model's first stage, by which each row then draws a few for the whole model.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from iofm_ext.data import Encoder, Rows
from iofm_ext.data.catalogue import ITEM, USER, Catalogue
from iofm_ext.models import Model
from iofm_ext.training.batches import Batch, Feed
from iofm_ext.training.retrieval import Bags, Items, Sides
from iofm_ext.training.settings import TrainSettings, choose_device
from iofm_ext.training.top_metrics import Lists, TopValidation
from iofm_ext.training.towers import AttentionalTowers

_SPARED = 128  # of a user's latest items, which are no negatives where the user takes a new one
_FLATTENING = 0.75  # the power of popularity by which negatives are drawn
_RESCORED = 16  # of the negatives, for each row
_NEVER = -1e4  # finite, for a row may have no negative left


class Positives(NamedTuple):
    """What the softmax needs beside the training rows."""

    catalogue: Catalogue  # without the held-out rows
    spans: np.ndarray  # of each row's history
    repeats: np.ndarray  # whether each row's user has had its item in another row before
    lists: Lists | None  # for validation


class Draw(NamedTuple):
    queries: Bags
    items: Tensor  # each row's own, then the negatives
    offsets: Tensor  # [rows, negatives]: the log-Q correction, or _NEVER


class SampledSoftmax:
    """Nothing here reads a value back to the host, so a CUDA graph can hold the draws too."""

    def __init__(
        self,
        model: Model,
        encoder: Encoder,
        rows: Rows,
        positives: Positives,
        settings: TrainSettings,
    ) -> None:
        device, catalogue = choose_device(settings.device), positives.catalogue
        self.model, self.rows, self.catalogue, self._settings = model, rows, catalogue, settings
        self._sides = sides = Sides(model, encoder, catalogue, settings.history_length, device)
        self.validation = TopValidation(positives.lists, sides) if positives.lists else None
        self._contexts = sides.bags(rows, sides.query_fields)
        self._unknown = sides.bags(_unknown_row(rows), sides.query_fields).rows
        self._items = rows.ids[:, ITEM].contiguous().to(device)
        self._spans = torch.from_numpy(positives.spans).to(device)
        self._is_new = torch.from_numpy(~positives.repeats).to(device)

        live = np.flatnonzero(catalogue.popularity)  # a new item was not turned down by anyone
        self._count = min(settings.negatives, len(live))
        chances = torch.from_numpy(
            inclusion(catalogue.popularity[live] ** _FLATTENING, self._count)
        )
        self._live = torch.from_numpy(live).to(device, torch.int32)
        self._edges = chances.cumsum(0)[:-1].to(device)
        self._corrections = -chances.log().float().to(device)

    def feed(self, settings: TrainSettings) -> Feed:
        """Its batches hold the rows' numbers for ids."""
        numbers = torch.arange(len(self.rows)).unsqueeze(1)
        rows = Rows(numbers, labels=self.rows.labels, weights=self.rows.weights)
        return Feed(rows, replace(settings, unknown_rate=0.0), self._sides.device)

    def draw(self, batch: Batch) -> Draw:
        numbers, sides, device = batch.ids[:, 0], self._sides, self._sides.device
        spans, own = self._spans.index_select(0, numbers), self._items.index_select(0, numbers)
        latest = sides.latest(spans, max(sides.history_length, _SPARED))
        queries = self._thinned(self._contexts.take(numbers), sides.history(spans, latest))

        # Evenly spaced points on the items' chances, laid end to end, meet no item twice.
        columns = torch.arange(self._count, device=device)
        points = columns + torch.rand(1, dtype=torch.float64, device=device)
        drawn = torch.searchsorted(self._edges, points, right=True)
        negatives = self._live.index_select(0, drawn)
        # An item that was not drawn falls in a spare column.
        column_of = torch.full_like(sides.prior, self._count, dtype=torch.int64)
        column_of.scatter_(0, negatives.long(), columns)
        spared = latest * self._is_new.index_select(0, numbers).unsqueeze(1)
        spared = column_of.take(torch.cat([own.unsqueeze(1), spared], 1).long())
        offsets = torch.nn.functional.pad(self._corrections.index_select(0, drawn), (0, 1))
        offsets = offsets.repeat(len(numbers), 1).scatter_(1, spared, _NEVER)
        return Draw(queries, torch.cat([own, negatives]), offsets[:, :-1])

    def _thinned(self, contexts: Bags, history: Bags) -> Bags:
        """With some ids unknown, and some slots dropped. An unknown user has no history."""
        unknown = torch.rand_like(contexts.values) < self._settings.unknown_rate
        contexts = contexts._replace(rows=torch.where(unknown, self._unknown, contexts.rows))
        history = history._replace(values=history.values * ~unknown[:, USER, None])
        rows, values = contexts.beside(history)
        rate = self.model.fields.dropout
        return Bags(rows, values * (torch.rand_like(values) >= rate) / (1 - rate))

    def table_rows(self, draw: Draw) -> Tensor:
        """Those that `margins` reads."""
        read = [draw.queries, *(bags.take(draw.items) for bags in self._sides.items)]
        return torch.cat([bags.rows.flatten() for bags in read]).long()

    def margins(self, draw: Draw) -> Tensor:
        """The log-odds of each row's item against all others. Their logloss is the softmax's."""
        first, whole = self.margins_by_stage(draw)
        # Both stages learn, which keeps the first close to the second.
        return first if whole is None else (first + whole) / 2

    def margins_by_stage(self, draw: Draw) -> tuple[Tensor, Tensor | None]:
        """By the dot product, and by the whole model if that is more."""
        sides, towers = self._sides, self._sides.towers
        bags = draw.queries.split(sides.query_widths(self.rows))
        items, fields = sides.embedded(draw.items, *bags)
        stacked = torch.stack(fields, 1)
        queries = towers.queries(stacked)
        sizes = [len(queries), self._count]
        (own, others), (own_biases, other_biases) = (each.split(sizes) for each in items[:2])
        rivals = torch.addmm(draw.offsets + other_biases, queries, others.T)
        mass = rivals.logsumexp(1)
        margins = (queries * own).sum(1) + own_biases - mass
        if not isinstance(towers, AttentionalTowers):
            return margins, None
        whole = _rescored(towers, stacked, items, rivals.detach(), draw.offsets) - mass.detach()
        return margins, whole


def _rescored(
    towers: AttentionalTowers, queries: Tensor, items: Items, rivals: Tensor, offsets: Tensor
) -> Tensor:
    """Each row's margin in the whole model, plus the log of its rivals' mass in the first stage.

    The ratio of the two stages' masses is estimated from rivals drawn by their share of the first.
    """
    size, device = len(queries), queries.device
    points = torch.arange(_RESCORED, device=device) + torch.rand(size, 1, device=device)
    edges = rivals.softmax(1).cumsum(1)
    drawn = torch.searchsorted(edges, points / _RESCORED * edges[:, -1:])
    drawn.clamp_(max=rivals.shape[1] - 1)  # in a run that diverges, the edges are NaN
    lines = torch.arange(size, device=device).unsqueeze(1)
    chosen = torch.cat([lines, drawn + size], 1)
    lines, flat = lines.expand_as(chosen).flatten(), chosen.flatten()
    linear = items.linear.index_select(0, flat)
    scores = (towers.attended(queries, items.vectors, lines, flat) + linear).view_as(chosen)
    gains = scores[:, 1:] - (rivals.gather(1, drawn) - offsets.gather(1, drawn))
    return scores[:, 0] - gains.logsumexp(1) + math.log(_RESCORED)


def inclusion(weights: np.ndarray, count: int) -> np.ndarray:
    """Chances that add up to `count`, in proportion to `weights` but none above 1."""
    falling = np.sort(weights)[::-1]
    # With the heaviest n certain, the others share what is left.
    factors = (count - np.arange(count)) / falling[::-1].cumsum()[::-1][:count]
    return np.minimum(weights * factors.max(), 1.0)


def _unknown_row(rows: Rows) -> Rows:
    return Rows(torch.zeros_like(rows.ids[:1]), widths=rows.widths)
