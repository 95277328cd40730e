"""How much each pair of fields interacts.

A pair's term also carries what either field does alone. To centre it, each row swaps values with
a partner: in t(a, b) - t(a, b') - t(a', b) + t(a', b'), all that depends on one field cancels, and
the variance of the rest is four times that of the interaction. Unlike means by value, this needs
no id to occur twice.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from iofm_ext.data import Rows
from iofm_ext.trained.predictor import Predictor
from iofm_ext.training.metrics import Floats

_TERMS_PER_BLOCK = 1 << 20
_SAMPLED_ROWS = 4096


def block_rows(rows: Rows) -> int:
    """How many rows' terms to hold at a time."""
    fields = rows.ids.shape[1] if rows.fieldless else len(rows.widths)
    return min(max(_TERMS_PER_BLOCK // max(fields * max(fields, *rows.widths), 1), 1), 4096)


class Sample:
    """An even sample of any number of rows, in random order."""

    def __init__(self) -> None:
        self.rows: Rows | None = None
        self._keys, self._random = torch.empty(0), torch.Generator().manual_seed(0)

    def add(self, rows: Rows) -> None:
        keys = torch.cat([self._keys, torch.rand(len(rows), generator=self._random)])
        self._keys, kept = keys.topk(min(len(keys), _SAMPLED_ROWS))
        self.rows = (rows if self.rows is None else Rows.concat([self.rows, rows])).take(kept)

    def watching(self, blocks: Iterable[Rows]) -> Iterator[Rows]:
        for rows in blocks:
            self.add(rows)
            yield rows


def strengths(predictor: Predictor, rows: Rows | None) -> Floats:
    """[m, m]: the standard deviation of each interaction, and on the diagonal of each field."""
    if predictor.encoder.fieldless:
        raise ValueError("a field-by-field table needs rows with fields")
    if rows is None or len(rows) < 2:
        raise ValueError("strengths compare rows with each other, so they need at least two")
    sample = Sample()
    sample.add(rows)
    assert sample.rows is not None
    own = predictor.completed(sample.rows)
    partners = own.map(lambda tensor: tensor.roll(1, 0))
    size = block_rows(own)
    blocks = [slice(start, start + size) for start in range(0, len(own), size)]
    squares = sum(_squares(predictor, own.take(block), partners.take(block)) for block in blocks)
    return np.sqrt(np.asarray(squares) / len(own)) * predictor.output.scale


def _squares(predictor: Predictor, own: Rows, partners: Rows) -> Floats:
    fields = torch.arange(len(own.widths))
    first, second = torch.triu_indices(len(fields), len(fields), 1)

    def terms(swapped: Tensor) -> tuple[Tensor, Tensor]:
        slots = swapped.repeat_interleave(torch.tensor(own.widths))
        rows = replace(own, ids=torch.where(slots, partners.ids, own.ids))
        if own.values is not None and partners.values is not None:
            rows = replace(rows, values=torch.where(slots, partners.values, own.values))
        found = predictor.terms(rows)
        pairs = torch.zeros(len(own), len(first)) if found.pairs is None else found.pairs
        return found.linear.cpu(), pairs.cpu()

    (linear, neither), (other_linear, both) = terms(fields < 0), terms(fields >= 0)
    alone, table = linear - other_linear, torch.zeros(len(fields), len(fields))
    # Two fields first differ in one bit of their numbers, so few swaps part all the pairs.
    for bit in range((len(fields) - 1).bit_length()):
        swapped, pairs = (fields >> bit) & 1 == 1, (first ^ second) >> bit == 1
        i, j = first[pairs], second[pairs]  # j has the bit
        only_j, only_i = terms(swapped)[1][:, pairs], terms(~swapped)[1][:, pairs]
        change = (neither - both)[:, pairs]
        alone.index_add_(1, i, (change + only_j - only_i) / 2)
        alone.index_add_(1, j, (change + only_i - only_j) / 2)
        interaction = (neither + both)[:, pairs] - only_i - only_j
        table[i, j] = table[j, i] = interaction.square().sum(0) / 4
    return (table + torch.diag(alone.square().sum(0) / 2)).double().numpy()
