"""Logistic or linear regression on sparse features."""

from collections.abc import Sequence

from torch import Tensor

from iofm_ext.models.base import Model, Terms
from iofm_ext.models.fields import Features


class LR(Model):
    """w0 + sum_i w_i x_i, the baseline of Guo et al., "DeepFM", IJCAI 2017."""

    def __init__(
        self,
        field_dims: Sequence[int],
        *,
        sparse: bool = False,
        field_dropout: float = 0.0,
        fieldless: bool = False,
        table_of: Sequence[int] | None = None,
    ) -> None:
        super().__init__(
            field_dims,
            sparse=sparse,
            field_dropout=field_dropout,
            fieldless=fieldless,
            table_of=table_of,
        )
        self._add_tables(linear=1)

    def _score(self, features: Features) -> Tensor:
        return self._linear_score(features)

    def _terms(self, features: Features) -> Terms:
        return self._linear_terms(features)
