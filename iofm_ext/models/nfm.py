"""He and Chua, "Neural Factorization Machines for Sparse Predictive Analytics", SIGIR 2017."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from iofm_ext.models.base import Model, Terms
from iofm_ext.models.fields import Features
from iofm_ext.models.layers import BiInteraction
from iofm_ext.models.listed import score_sums
from iofm_ext.ops.sums import Pairs


class NFM(Model):
    """The linear part plus an MLP on FM's pooled vector, sum_{i<j} e_i * e_j.

    `hidden=None` is the paper's single layer, as wide as the embeddings but at least 64.
    `dropout` acts on the pooled vector, and `batch_norm` on it and on the hidden layers.
    """

    def __init__(
        self,
        field_dims: Sequence[int],
        embed_dim: int = 16,
        hidden: Sequence[int] | None = None,
        *,
        dropout: float = 0.0,
        mlp_dropout: float = 0.0,
        batch_norm: bool = True,
        **common: Any,
    ) -> None:
        super().__init__(field_dims, **common)
        self._configure(embed_dim=embed_dim, dropout=dropout)
        self._add_tables(embedding=embed_dim, linear=1)
        hidden = [max(embed_dim, 64)] if hidden is None else hidden
        self._add_mlp(embed_dim, hidden, batch_norm, mlp_dropout)
        self.pool = BiInteraction(embed_dim, batch_norm, dropout)

    def _parts(self, features: Features) -> tuple[Tensor, Tensor]:
        linear, pooled = score_sums(features, Pairs.POOLED, self.bias, self.linear, self.embedding)
        return linear, self.mlp(self.pool(pooled))

    def _score(self, features: Features) -> Tensor:
        linear, deep = self._parts(features)
        return linear + deep

    def _terms(self, features: Features) -> Terms:
        return self._linear_terms(features, deep=self._parts(features)[1])
