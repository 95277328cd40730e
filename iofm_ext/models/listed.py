"""A batch on a CPU, whose linear score and pair sums come from one pass over its present slots."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from iofm_ext.models.fields import Features, Fields, TableForm, TableRows
from iofm_ext.models.quadratic import bi_interaction, field_aware_sum
from iofm_ext.ops import sums
from iofm_ext.ops.backends import fuses_on_cpu
from iofm_ext.ops.sums import Pairs


def score_sums(
    features: Features, pairs: Pairs, bias: Tensor, linear: nn.Embedding, table: nn.Embedding
) -> Sequence[Tensor]:
    """What ops/sums.py defines: the scores [B], and for `Pairs.POOLED` the pooled vectors."""
    if isinstance(features, Listed):
        return features.sums(pairs, bias, linear, table)
    return _plain_sums(features, pairs, bias, linear, table)


def _plain_sums(
    features: Features, pairs: Pairs, bias: Tensor, linear: nn.Embedding, table: nn.Embedding | None
) -> Sequence[Tensor]:
    scores = features.linear_score(linear, bias)
    if table is None:
        return (scores,)
    embeddings = features.embed(table)
    if pairs is Pairs.POOLED:
        return scores, bi_interaction(embeddings)
    if pairs is Pairs.SUMMED:
        return (scores + bi_interaction(embeddings).sum(1),)
    return (scores + field_aware_sum(embeddings.unflatten(2, (embeddings.shape[1], -1))),)


class Listed:
    """Stands in for `Features`. What the kernel does not compute, `TableRows` does."""

    def __init__(
        self, fields: Fields, ids: Tensor, values: Tensor | None, dtype: torch.dtype
    ) -> None:
        kept = fields.kept(ids)
        self._fields, self._batch = fields, (ids, values, dtype, kept)
        self._listed = sums.list_slots(ids, values, kept, fields.spans, dtype)

    @staticmethod
    def takes(fields: Fields, ids: Tensor, values: Tensor | None, bias: Tensor) -> bool:
        return (
            fuses_on_cpu(bias, ids, values)
            and (values is None or not values.requires_grad)
            and 0 < ids.numel() < sums.MOST_NUMBERED
            and fields.table_size < sums.MOST_NUMBERED
        )

    @cached_property
    def _rows(self) -> TableRows:
        ids, values = self._batch[:2]
        if values is None and ids.dim() == 2 and self._listed.is_full():  # so all are checked
            return TableRows(ids + self._fields.offsets, None, None, None)
        return self._fields.rows_of(*self._batch)

    def sums(
        self, pairs: Pairs, bias: Tensor, linear: nn.Embedding, table: nn.Embedding | None
    ) -> Sequence[Tensor]:
        def plain() -> Sequence[Tensor]:
            return _plain_sums(self._rows, pairs, bias, linear, table)

        if not self._reads(linear, linear.sparse) or linear.weight.shape[1] != 1:
            return plain()
        if table is not None and not self._reads(table, linear.sparse):
            return plain()
        call = sums.Call(self._listed, self._batch[0].shape[0], pairs, linear.sparse, plain)
        return sums.table_sums(call, bias, linear.weight, None if table is None else table.weight)

    def _reads(self, table: nn.Embedding, sparse: bool) -> bool:
        """The kernel trusts these, and a user may have replaced a table."""
        if type(table) is not nn.Embedding or table.sparse != sparse:
            return False
        weight = table.weight
        return (
            type(weight) in (nn.Parameter, Tensor)
            and weight.is_cpu
            and weight.dtype is self._batch[2]
            and weight.shape[0] == self._fields.table_size
            and weight.is_contiguous()
        )

    def linear_score(self, linear: nn.Embedding, bias: Tensor) -> Tensor:
        return self.sums(Pairs.NONE, bias, linear, None)[0]

    def embed(self, table: nn.Embedding) -> Tensor:
        return self._rows.embed(table)

    def table_form(self, table: nn.Embedding) -> TableForm | None:
        return self._rows.table_form(table)

    def field_mask(self) -> Tensor | None:
        return self._rows.field_mask()

    def shared_fields(self) -> Sequence[int]:
        return ()

    def flag(self, scores: Tensor) -> Tensor:
        """`TableRows` raises, and names the place, if an id lies outside its field."""
        return self._rows.flag(scores) if self._listed.has_stray() else scores
