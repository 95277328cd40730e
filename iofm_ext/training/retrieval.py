"""The best items of a catalogue: by a dot product, and then by attention if the model has it.

A query's fields are the user, the context and the history; an item's, its id and its features.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from iofm_ext.data import Encoder, Rows
from iofm_ext.data.catalogue import ITEM, USER, Catalogue
from iofm_ext.data.log import item_fields
from iofm_ext.models import Model
from iofm_ext.training.towers import AttentionalTowers, towers_of

SHORTLIST = 500  # the items that the first stage hands to an attentional model
_RECENCY = 0.5  # the j-th latest item of a history counts j to the power of minus this
_MOST_SCORES = 2**22  # in memory at once
_MOST_QUERIES, _MOST_ITEMS = 1024, 2**14  # that are embedded at once
_MOST_RESCORED = 2**15  # in one call of the op


class Bags(NamedTuple):
    """[n, slots]: table rows, and their values, which are 0 in absent slots."""

    rows: Tensor
    values: Tensor

    def take(self, index: Tensor) -> Bags:
        return Bags(self.rows.index_select(0, index), self.values.index_select(0, index))

    def split(self, widths: list[int]) -> list[Bags]:
        return list(map(Bags, self.rows.split(widths, 1), self.values.split(widths, 1)))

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


class Items(NamedTuple):
    vectors: Tensor
    biases: Tensor  # beside the dot product
    linear: Tensor  # beside the attention; with the prior, as `biases` are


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
        self.towers = towers_of(model, own, device)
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

    def query_widths(self, rows: Rows) -> list[int]:
        return [*(rows.widths[field] for field in self.query_fields), self.history_length]

    def queries(self, rows: Rows) -> Tensor:
        """[n, the query's fields, k], with the histories that the rows' users have now."""
        bags = self.bags(rows, self.query_fields).beside(self.present_history(rows)[1])
        table = self.towers.model.embedding
        return torch.stack(summed(table, *bags.split(self.query_widths(rows))), 1)

    def embedded(self, items: Tensor, *queries: Bags) -> tuple[Items, tuple[Tensor, ...]]:
        """These item ids, and [n, k] for each of `queries`."""
        model, fields = self.towers.model, [bags.take(items) for bags in self.items]
        sums = summed(model.embedding, *fields, *queries)
        linear = torch.cat(summed(model.linear, *fields), 1).sum(1)
        linear = linear + self.prior.index_select(0, items)
        vectors, biases = self.towers.items(torch.stack(sums[: len(fields)], 1), linear)
        return Items(vectors, biases, linear), sums[len(fields) :]


def users_of(rows: Rows) -> np.ndarray:
    """A missing user is an unknown one, who has no events."""
    return rows.ids[:, USER].numpy().clip(min=0)


class Best(NamedTuple):
    """[n, top], best first. Where too few items are left, the rest have the id 0."""

    items: np.ndarray
    scores: np.ndarray


class Index:
    """Every item's vector, for the weights that the model has now."""

    @torch.no_grad()
    def __init__(self, sides: Sides) -> None:
        self.sides, self._count = sides, len(sides.prior)
        ids = torch.arange(self._count, device=sides.device).split(_MOST_ITEMS)
        vectors, *others = zip(*(sides.embedded(part)[0] for part in ids), strict=True)
        self._biases, self._linear = map(torch.cat, others)
        # One query's product with columns takes a third of the time of that with rows.
        self._columns = torch.cat([part.T for part in vectors], 1)

    @property
    def has_two_stages(self) -> bool:
        return isinstance(self.sides.towers, AttentionalTowers)

    @torch.no_grad()
    def own_scores(self, rows: Rows) -> Tensor:
        """[n]: of each row's own item."""
        items = rows.ids[:, ITEM].clamp(min=0).to(self.sides.device, torch.int64)
        queries = self.sides.queries(rows)
        if self.has_two_stages:
            return self._rescored(queries, items.unsqueeze(1)).squeeze(1)
        products = self.sides.towers.queries(queries) * self._vectors(items)
        return products.sum(1) + self._biases.index_select(0, items)

    @torch.no_grad()
    def best(
        self,
        rows: Rows,
        top: int,
        include_seen: bool = False,
        barred: Tensor | None = None,
        shortlist: int = SHORTLIST,
    ) -> Iterator[Best]:
        """For the rows in order, a few at a time. `barred` is True for item ids to leave out."""
        for part in self._parts(rows):
            queries = self.sides.queries(part)
            scores = torch.addmm(self._biases, self.sides.towers.queries(queries), self._columns)
            self._leave_out(scores, part, include_seen, barred)
            if not self.has_two_stages:
                yield _top(scores, top)
                continue
            scores, items = scores.topk(min(max(shortlist, top), self._count), sorted=False)
            scores = torch.where(scores == -torch.inf, scores, self._rescored(queries, items))
            yield _top(scores, top, items)

    def most_popular(self, rows: Rows, top: int, include_seen: bool) -> Iterator[Best]:
        """As `best`, for the baseline."""
        popularity = torch.from_numpy(self.sides.catalogue.popularity).to(self._biases)
        for part in self._parts(rows):
            scores = popularity.repeat(len(part), 1)
            self._leave_out(scores, part, include_seen, None)
            yield _top(scores, top)

    def _vectors(self, items: Tensor) -> Tensor:
        return self._columns.index_select(1, items).T

    def _parts(self, rows: Rows) -> Iterator[Rows]:
        size = min(max(_MOST_SCORES // self._count, 1), _MOST_QUERIES)
        return (rows.take(slice(start, start + size)) for start in range(0, len(rows), size))

    def _leave_out(
        self, scores: Tensor, rows: Rows, include_seen: bool, barred: Tensor | None
    ) -> None:
        scores[:, 0] = -torch.inf
        if barred is not None:
            scores.masked_fill_(barred.to(scores.device), -torch.inf)
        if not include_seen:
            lines, seen = self.sides.catalogue.seen_by(users_of(rows))
            places = torch.from_numpy(lines * self._count + seen).to(scores.device)
            scores.view(-1).index_fill_(0, places, -torch.inf)

    def _rescored(self, queries: Tensor, items: Tensor) -> Tensor:
        """The whole model's scores of `items` [n, any], each line for its query."""
        towers, found = self.sides.towers, []
        assert isinstance(towers, AttentionalTowers)
        lines = torch.arange(items.numel(), device=items.device) // items.shape[1]
        for own, chosen in zip(
            lines.split(_MOST_RESCORED), items.flatten().split(_MOST_RESCORED), strict=True
        ):
            distinct, places = chosen.unique(return_inverse=True)
            found.append(towers.attended(queries, self._vectors(distinct), own, places))
        return torch.cat(found).view_as(items) + self._linear.take(items)


def _top(scores: Tensor, top: int, items: Tensor | None = None) -> Best:
    """`items` are the ids that `scores` are of, if not all."""
    scores, places = scores.topk(min(top, scores.shape[1]))
    ids, values = (places if items is None else items.gather(1, places)).cpu(), scores.cpu().numpy()
    return Best(ids.numpy() * (values != -np.inf), values)
