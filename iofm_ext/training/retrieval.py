"""An FM's score as a dot product, and the best items of a whole catalogue by it.

Leave out the terms that are the same for every item, and what remains is <query, item> + bias.
The query is the sum over the user, the context and the history; the item, over it and its features.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from iofm_ext.data import Encoder, Rows
from iofm_ext.data.catalogue import ITEM, USER, Catalogue
from iofm_ext.data.log import item_fields
from iofm_ext.models import Model
from iofm_ext.models.quadratic import bi_interaction

_RECENCY = 0.5  # the j-th latest item of a history counts j to the power of minus this
_MOST_SCORES = 2**22  # in memory at once
_MOST_QUERIES, _MOST_ITEMS = 1024, 2**14  # that are embedded at once


class Bags(NamedTuple):
    """[n, slots]: table rows, and their values, which are 0 in absent slots."""

    rows: Tensor
    values: Tensor

    def take(self, index: Tensor) -> Bags:
        return Bags(self.rows.index_select(0, index), self.values.index_select(0, index))

    def beside(self, other: Bags) -> Bags:
        return Bags(
            torch.cat([self.rows, other.rows], 1), torch.cat([self.values, other.values], 1)
        )


def summed(table: nn.Embedding, *parts: Bags) -> tuple[Tensor, ...]:
    """[n, width] for each. In one look-up, for adding sparse gradients up may synchronise a GPU."""
    starts, done = [], 0
    for rows, _ in parts:
        stop = done + rows.numel()
        starts.append(torch.arange(done, stop, rows.shape[1], dtype=rows.dtype, device=rows.device))
        done = stop
    rows, values = (torch.cat([each.flatten() for each in own]) for own in zip(*parts, strict=True))
    sums = F.embedding_bag(
        rows,
        table.weight,
        torch.cat(starts),
        mode="sum",
        sparse=table.sparse,
        per_sample_weights=values,
    )
    return sums.split([len(own) for own in starts])


class Sides:
    """A catalogue on a device, as the two sides of the product read it."""

    def __init__(
        self,
        model: Model,
        encoder: Encoder,
        catalogue: Catalogue,
        history_length: int,
        device: torch.device,
    ) -> None:
        self.catalogue, self.history_length, self.device = catalogue, history_length, device
        self._offsets = model.fields.offsets.tolist()
        own = item_fields(encoder)
        self.query_fields = [n for n in range(len(encoder.fields) - 1) if n not in own]
        self.items = [self.bags(catalogue.items, [field]) for field in own]
        self.prior = torch.from_numpy(catalogue.prior).to(device)
        self._seen = torch.from_numpy(catalogue.seen).to(device)
        # For each length of a history, its values. Their squares add up to 1, as in any list.
        ranks = torch.arange(1.0, history_length + 1)
        values = ranks.pow(-_RECENCY * catalogue.timed).expand(history_length + 1, -1).tril(-1)
        self._history_values = F.normalize(values).to(device)

    def bags(self, rows: Rows, fields: Sequence[int]) -> Bags:
        ids = rows.ids.split(list(rows.widths), 1)
        values = rows.with_values().tensors()["values"].split(list(rows.widths), 1)
        return Bags(
            torch.cat([ids[n].clamp(min=0) + self._offsets[n] for n in fields], 1).to(self.device),
            torch.cat([values[n] * (ids[n] >= 0) for n in fields], 1).to(self.device),
        )

    def latest(self, spans: Tensor, count: int) -> Tensor:
        """[n, count]: the items of histories, latest first, then 0."""
        start, size, end, length = spans.unsqueeze(2).unbind(1)
        back = torch.arange(1, count + 1, device=spans.device)
        at = end - back
        present = back <= length
        return self._seen.take((start + at + size * (at < 0)) * present) * present

    def history(self, spans: Tensor, latest: Tensor) -> Bags:
        values = self._history_values.index_select(0, spans[:, 3].clamp(max=self.history_length))
        return Bags(latest[:, : self.history_length] + self._offsets[ITEM], values)

    def present_history(self, rows: Rows) -> tuple[Tensor, Bags]:
        """The items and the bags of the histories that the rows' users have now."""
        spans = torch.from_numpy(self.catalogue.spans_now(users_of(rows))).to(self.device)
        latest = self.latest(spans, self.history_length)
        return latest, self.history(spans, latest)

    def queries(self, model: Model, rows: Rows) -> Tensor:
        """[n, k]."""
        bags = self.bags(rows, self.query_fields).beside(self.present_history(rows)[1])
        return summed(model.embedding, bags)[0]

    def vectors(self, model: Model, items: Tensor, *queries: Bags) -> tuple[Tensor, ...]:
        """The vectors [n, k] and biases [n] of these item ids, then the vectors of any queries."""
        fields = [bags.take(items) for bags in self.items]
        sums = summed(model.embedding, *fields, *queries)
        each = torch.stack(sums[: len(fields)], 1)
        biases = self.prior.index_select(0, items) + torch.cat(
            summed(model.linear, *fields), 1
        ).sum(1)
        if len(fields) > 1:
            biases = biases + bi_interaction(each).sum(1)
        return each.sum(1), biases, *sums[len(fields) :]


def users_of(rows: Rows) -> np.ndarray:
    """A missing user is an unknown one, who has no events."""
    return rows.ids[:, USER].numpy().clip(min=0)


class Best(NamedTuple):
    """[n, top], best first. Where too few items are left, the rest have the id 0."""

    items: np.ndarray
    scores: np.ndarray


class Index:
    """Every item's vector, for the weights that a model has now."""

    def __init__(self, model: Model, sides: Sides) -> None:
        self.model, self.sides = model, sides
        ids = torch.arange(len(sides.prior), device=sides.device).split(_MOST_ITEMS)
        with torch.no_grad():
            parts = [sides.vectors(model, part) for part in ids]
        self._vectors, self._biases = map(torch.cat, zip(*parts, strict=True))

    def scores(self, rows: Rows) -> Tensor:
        """[n, item ids]."""
        with torch.no_grad():
            return F.linear(self.sides.queries(self.model, rows), self._vectors, self._biases)

    def own_scores(self, rows: Rows) -> Tensor:
        """[n]: of each row's own item."""
        items = rows.ids[:, ITEM].clamp(min=0).to(self.sides.device)
        with torch.no_grad():
            products = self.sides.queries(self.model, rows) * self._vectors.index_select(0, items)
        return products.sum(1) + self._biases.index_select(0, items)

    def popularity(self, rows: Rows) -> Tensor:
        """As `scores`, for the baseline."""
        return self._popularity.repeat(len(rows), 1)

    @cached_property
    def _popularity(self) -> Tensor:
        return torch.from_numpy(self.sides.catalogue.popularity).to(self._biases)

    def best(
        self,
        rows: Rows,
        top: int,
        include_seen: bool = False,
        barred: Tensor | None = None,
        by: Callable[[Rows], Tensor] | None = None,
    ) -> Iterator[Best]:
        """For the rows in order, a few at a time. `barred` is True for item ids to leave out."""
        count, device = len(self._biases), self.sides.device
        size = min(max(_MOST_SCORES // count, 1), _MOST_QUERIES)
        for start in range(0, len(rows), size):
            part = rows.take(slice(start, start + size))
            scores = (by or self.scores)(part)
            scores[:, 0] = -torch.inf
            if barred is not None:
                scores.masked_fill_(barred.to(device), -torch.inf)
            if not include_seen:
                lines, seen = self.sides.catalogue.seen_by(users_of(part))
                places = torch.from_numpy(lines * count + seen).to(device)
                scores.view(-1).index_fill_(0, places, -torch.inf)
            values, items = (found.cpu().numpy() for found in scores.topk(min(top, count)))
            yield Best(items * (values != -np.inf), values)
