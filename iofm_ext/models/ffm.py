"""Juan et al., "Field-aware Factorization Machines for CTR Prediction", RecSys 2016."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from iofm_ext.models.base import Model, Terms
from iofm_ext.models.fields import Features
from iofm_ext.models.layers import upper_triangle
from iofm_ext.models.listed import score_sums
from iofm_ext.ops.sums import Pairs


class FFM(Model):
    """FM in which a feature has one vector for each field: <v_{i, f(j)}, v_{j, f(i)}> x_i x_j.

    A table row holds a feature's m vectors side by side, so a sample reads m rows.
    """

    needs_fields = "a feature has one vector for each field"

    def __init__(self, field_dims: Sequence[int], embed_dim: int = 8, **common: Any) -> None:
        super().__init__(field_dims, **common)
        self._configure(embed_dim=embed_dim)
        self._add_tables(embedding=len(self.field_dims) * embed_dim, linear=1)

    def _score(self, features: Features) -> Tensor:
        return score_sums(features, Pairs.FIELD_AWARE, self.bias, self.linear, self.embedding)[0]

    def _terms(self, features: Features) -> Terms:
        vectors = features.embed(self.embedding).unflatten(2, (len(self.field_dims), -1))
        pairs = upper_triangle((vectors * vectors.transpose(1, 2)).sum(3))
        return self._linear_terms(features, pairs=pairs)
