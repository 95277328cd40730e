"""Rendle, "Factorization Machines", ICDM 2010."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from iofm_ext.models.base import Model, Terms
from iofm_ext.models.fields import Features
from iofm_ext.models.layers import BiInteraction, inner_products
from iofm_ext.models.listed import score_sums
from iofm_ext.ops.sums import Pairs


class FM(Model):
    """w0 + sum_i w_i x_i + sum_{i<j} <v_i, v_j> x_i x_j.

    `batch_norm` and `dropout` act on the pooled vector, before its k elements are summed.
    """

    def __init__(
        self,
        field_dims: Sequence[int],
        embed_dim: int = 16,
        *,
        dropout: float = 0.0,
        batch_norm: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(field_dims, **common)
        self._configure(embed_dim=embed_dim, dropout=dropout, batch_norm=batch_norm)
        self._add_tables(embedding=embed_dim, linear=1)
        self.pool = BiInteraction(embed_dim, batch_norm, dropout)

    def _score(self, features: Features) -> Tensor:
        weights = self.bias, self.linear, self.embedding
        if self.pool.norm is None and not (self.pool.dropout and self.pool.training):
            return score_sums(features, Pairs.SUMMED, *weights)[0]
        linear, pooled = score_sums(features, Pairs.POOLED, *weights)
        return linear + self.pool(pooled).sum(1)

    def _terms(self, features: Features) -> Terms:
        embeddings = features.embed(self.embedding)
        if self.pool.norm is None:
            return self._linear_terms(features, pairs=inner_products(embeddings))
        scale, shift = self.pool.norm.affine_map()
        terms = self._linear_terms(features, pairs=inner_products(embeddings, scale))
        return terms._replace(bias=terms.bias + shift.sum())
