"""Scores taken apart into named terms."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from iofm_ext.data import Rows
from iofm_ext.trained import pictures
from iofm_ext.trained.predictor import Predictor
from iofm_ext.trained.strengths import block_rows, strengths
from iofm_ext.training.metrics import Floats
from iofm_ext.training.storage import PathLike


class Term(NamedTuple):
    """One part of a row's raw score."""

    kind: str  # bias, linear, pair, deep, or rest for what `top` left out
    contribution: float
    fields: tuple[str, ...] = ()
    values: tuple[str, ...] = ()  # of those fields, as the model saw them
    attention: float | None = None

    @property
    def name(self) -> str:
        named = (f"{field}={value}" for field, value in zip(self.fields, self.values, strict=True))
        return " x ".join(named) or self.kind


@dataclass(frozen=True, eq=False)
class Explanation:
    """`score = bias + linear.sum(1) + pairs.sum(1) + deep`, for n rows, m fields and l pairs.

    A part that the model lacks is None. In rows without fields, each slot is a field.
    """

    fields: list[str]
    score: Floats  # [n]: log-odds of the positive class, or the prediction before it is clipped
    bias: float
    linear: Floats  # [n, m]
    pairs: Floats | None  # [n, l], in the order of `pair_fields`
    attention: Floats | None  # [n, l]; already a factor of `pairs`
    deep: Floats | None  # [n]
    rows: Rows = field(repr=False)
    predictor: Predictor = field(repr=False)

    def __len__(self) -> int:
        return len(self.score)

    @property
    def pair_fields(self) -> list[tuple[str, str]]:
        return list(itertools.combinations(self.fields, 2))

    def terms(self, row: int, top: int | None = None) -> list[Term]:
        """A row's terms, which add up to its score: the bias, then the largest first.

        Absent fields have none. Past `top`, the others are summed into one.
        """
        values = self._values(row)
        present = np.array([value is not None for value in values], bool)
        first, second = np.triu_indices(0 if self.pairs is None else len(values), 1)
        parts: list[Any] = [self.linear[row], [] if self.pairs is None else self.pairs[row]]
        parts.append([] if self.deep is None else [self.deep[row]])
        amounts = np.concatenate(parts)
        live = np.concatenate([present, present[first] & present[second], [True] * len(parts[2])])
        order = np.flatnonzero(live)
        order = order[np.argsort(-np.abs(amounts[order]), kind="stable")]

        def term(place: int) -> Term:
            amount, pair = float(amounts[place]), place - len(values)
            if pair >= len(first):
                return Term("deep", amount)
            members = (place,) if pair < 0 else (first[pair], second[pair])
            weight = None if pair < 0 or self.attention is None else self.attention[row, pair]
            return Term(
                "linear" if pair < 0 else "pair",
                amount,
                tuple(self.fields[member] for member in members),
                tuple(str(values[member]) for member in members),
                None if weight is None else float(weight),
            )

        terms = [Term("bias", self.bias), *map(term, order[:top])]
        if top is not None and len(order) > top:
            terms.append(Term("rest", float(amounts[order[top:]].sum())))
        return terms

    def strengths(self) -> Floats:
        """[m, m]: how far each interaction, and each field alone, moves these rows' scores."""
        return strengths(self.predictor, self.rows)

    def plot(self, path: PathLike | None = None) -> Any:
        """The heat map of `strengths` as a matplotlib figure, also saved if a path is given."""
        return pictures.heat_map(self.fields, self.strengths(), path)

    def _values(self, row: int) -> list[str | None]:
        """What each field holds, or None where it is absent."""
        ids = self.rows.ids[row]
        if self.rows.values is not None:
            ids = ids.masked_fill(self.rows.values[row] == 0, -1)
        encoder = self.predictor.encoder
        fieldless, slots = encoder.fieldless, iter(ids.tolist())
        names = []
        for number, width in enumerate([1] * len(ids) if fieldless else self.rows.widths):
            held = [id_ for id_ in itertools.islice(slots, width) if id_ >= 0]
            owner = 0 if fieldless else number
            names.append([encoder.feature_name(owner, id_) for id_ in held])
        return ["|".join(dict.fromkeys(held)) if held else None for held in names]


def explain(predictor: Predictor, rows: Rows) -> Explanation:
    encoder, output, rows = predictor.encoder, predictor.output, predictor.completed(rows)
    size = block_rows(rows)
    blocks = [
        predictor.terms(rows.take(slice(start, start + size)))
        for start in range(0, max(len(rows), 1), size)
    ]

    def joined(name: str, scale: float) -> Any:
        parts = [getattr(block, name) for block in blocks]
        return None if parts[0] is None else torch.cat(parts).cpu().double().numpy() * scale

    bias = float(blocks[0].bias) * output.scale + output.shift
    linear, pairs, deep = (joined(name, output.scale) for name in ("linear", "pairs", "deep"))
    score = bias + linear.sum(1) + (0 if pairs is None else pairs.sum(1))
    if not isinstance(predictor.plan.model, str):  # a user's model need not account for it all
        deep = predictor.raw_scores(rows) - score
    slots = [f"slot {slot + 1}" for slot in range(linear.shape[1])]
    return Explanation(
        fields=slots if encoder.fieldless else list(encoder.field_names),
        score=score if deep is None else score + deep,
        bias=bias,
        linear=linear,
        pairs=pairs,
        attention=joined("attention", 1.0),
        deep=deep,
        rows=rows,
        predictor=predictor,
    )


def explain_stream(predictor: Predictor, blocks: Iterable[Rows]) -> Iterator[Explanation]:
    """Explanations of a bounded number of rows at a time."""
    for rows in blocks:
        size = block_rows(rows)
        for start in range(0, len(rows), size):
            yield explain(predictor, rows.take(slice(start, start + size)))
