"""A trained recommender: users in, their best items out."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from iofm_ext.data import Rows, UnknownTally, open_source
from iofm_ext.data.catalogue import ITEM, USER
from iofm_ext.data.log import as_integers, item_names, read_wanted
from iofm_ext.data.read.blocks import Block
from iofm_ext.data.rows import ABSENT
from iofm_ext.models import Terms
from iofm_ext.ranges import SIZE
from iofm_ext.trained.predictor import Predictor, Ranking, finite
from iofm_ext.training.metrics import Floats, Integers
from iofm_ext.training.retrieval import SHORTLIST, Index, Sides
from iofm_ext.training.top_metrics import TOP, Lists, first_stage_recall

_SCORED_ROWS = 8192


class Recommended(NamedTuple):
    """Columns with a line for each recommended item."""

    users: np.ndarray  # as they were given
    ranks: Integers  # from 1
    items: np.ndarray
    scores: Floats


class RecommendingPredictor(Predictor):
    """Its rows need a user, and may have context. It adds the history and the item's features."""

    @cached_property
    def _index(self) -> Index:
        assert self.catalogue is not None
        length, device = self.plan.history_length, self.model.bias.device
        return Index(Sides(self.model, self.encoder, self.catalogue, length, device))

    @cached_property
    def _item_names(self) -> np.ndarray:
        names = ["0", *item_names(self.encoder)]
        integers = self._index.sides.catalogue.integer_ids
        return as_integers(names) if integers else np.array(names, object)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k != "_index"}

    def to(self, device: str = "auto", backend: str = "auto") -> Predictor:
        vars(self).pop("_index", None)
        return super().to(device, backend)

    def recommend(
        self,
        users: Any,
        top: int = TOP,
        include_seen: bool = False,
        allowed: Any = None,
        tally: UnknownTally | None = None,
        shortlist: int = SHORTLIST,
    ) -> Iterator[Recommended]:
        """For each row of `users` in order, in constant memory. `allowed` has the item's column."""
        top, shortlist = SIZE.check("top", top), SIZE.check("shortlist", shortlist)
        barred = None if allowed is None else self._barred(allowed)
        for block in self._blocks(users, "user"):
            given, start = np.array(block.roles["user"].cells_by_row(), object), 0
            for rows in self.encoder.encode_block(block):
                if tally is not None:
                    tally.add(rows)
                for items, scores in self._index.best(rows, top, include_seen, barred, shortlist):
                    lines, ranks = items.nonzero()
                    yield Recommended(
                        given[start + lines],
                        ranks + 1,
                        self._item_names[items[lines, ranks]],
                        finite(scores[lines, ranks]),
                    )
                    start += len(items)

    def _blocks(self, data: Any, role: str) -> Iterator[Block]:
        """Of a table that has that role's column, and need not have the other's."""
        own, other = (USER, ITEM) if role == "user" else (ITEM, USER)
        request, names = self.encoder.request(labelled=False), self.encoder.columns
        columns = [name for name in request.columns or () if name != names[other]]
        layouts = [*request.layouts, [names[own]]]
        request = replace(request, columns=columns, roles={role: names[own]}, layouts=layouts)
        return open_source(data).blocks(request)

    def _barred(self, allowed: Any) -> Tensor:
        barred, unknown = torch.ones(len(self._item_names), dtype=torch.bool), 0
        for block in self._blocks(allowed, "item"):
            for rows in self.encoder.encode_block(block):
                barred[rows.ids[:, ITEM].clamp(min=0)] = False
                unknown += int((rows.ids[:, ITEM] <= 0).sum())
        if unknown:
            warnings.warn(
                f"{unknown:,} of the allowed items are in neither the log nor the table of items "
                "that the model was trained on, and are left out",
                stacklevel=4,
            )
        return barred

    def evaluate(
        self,
        data: Any,
        tally: UnknownTally | None = None,
        top: int = TOP,
        include_seen: bool = False,
        shortlist: int = SHORTLIST,
        **names: Any,
    ) -> dict[str, float]:
        """The metrics at `top` on a later log, and those of recommending the most popular items."""
        if given := [role for role, name in names.items() if name is not None]:
            raise ValueError(f"{given[0]} does not apply to evaluating a recommender")
        top, shortlist = SIZE.check("top", top), SIZE.check("shortlist", shortlist)
        index = self._index
        wanted = read_wanted(self.encoder, data)
        if tally is not None:
            tally.add(wanted.rows)
        lists = Lists(wanted, index.sides.catalogue, include_seen)
        queries = lists.queries
        found = lists.metrics(index.best(queries, top, include_seen, None, shortlist), top)
        baseline = lists.metrics(index.most_popular(queries, top, include_seen), top)
        found |= {f"popularity_{name}": value for name, value in baseline.items()}
        if index.has_two_stages:
            kept = first_stage_recall(index, queries, top, include_seen, shortlist)
            found["first_stage_recall"] = kept
        return found | {"top": top, "lists": len(queries)}

    def rank(self, context: Any, candidates: Any, top: int | None = None) -> Ranking:
        raise ValueError("a recommender ranks candidates with `recommend(users, allowed=...)`")

    def raw_scores(self, rows: Rows, shared_fields: Sequence[int] = ()) -> Floats:
        starts = range(0, len(rows), _SCORED_ROWS)
        parts = [self._index.own_scores(rows.take(slice(n, n + _SCORED_ROWS))) for n in starts]
        return finite(torch.cat(parts).cpu().numpy() if parts else np.empty(0))

    def completed(self, rows: Rows) -> Rows:
        sides = self._index.sides
        items = sides.catalogue.items.take(rows.ids[:, ITEM].clamp(min=0))
        latest, (_, values) = sides.present_history(rows)
        history = Rows(latest.masked_fill(values == 0, ABSENT), values, (sides.history_length,))
        fields = [
            _field(rows if n in sides.query_fields else items, n)
            for n in range(len(rows.widths) - 1)
        ]
        ids, weights = zip(*fields, _field(history.to("cpu"), 0), strict=True)
        return Rows(torch.cat(ids, 1), torch.cat(weights, 1), tuple(part.shape[1] for part in ids))

    def terms(self, rows: Rows) -> Terms:
        """The item's linear term has its popularity."""
        sides = self._index.sides
        rows = rows.to(sides.device)
        terms = sides.towers.terms(*rows.inputs())
        terms.linear[:, ITEM] += sides.prior.index_select(0, rows.ids[:, ITEM].clamp(min=0))
        return terms


def _field(rows: Rows, number: int) -> tuple[Tensor, Tensor]:
    slots = slice(sum(rows.widths[:number]), sum(rows.widths[: number + 1]))
    return rows.ids[:, slots], rows.with_values().tensors()["values"][:, slots]
