"""IOFM beside an MLP: the higher-order step that Hu et al. (2020) leave as future work."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from iofm_ext.models.base import DEFAULT_HIDDEN, Terms
from iofm_ext.models.fields import Features
from iofm_ext.models.iofm import IOFM


class DeepIOFM(IOFM):
    """IOFM plus an MLP on the same embeddings, as DeepFM is to FM. It takes IOFM's options."""

    def __init__(
        self,
        field_dims: Sequence[int],
        embed_dim: int = 16,
        *,
        hidden: Sequence[int] = DEFAULT_HIDDEN,
        mlp_dropout: float = 0.0,
        batch_norm: bool = False,
        **iofm: Any,
    ) -> None:
        super().__init__(field_dims, embed_dim, **iofm)
        self._add_mlp(len(self.field_dims) * embed_dim, hidden, batch_norm, mlp_dropout)

    def _score(self, features: Features) -> Tensor:
        embeddings = features.embed(self.embedding)
        pairs = self.interaction.over_embeddings(embeddings, features)
        return self._linear_score(features) + pairs + self.mlp(embeddings)

    def _terms(self, features: Features) -> Terms:
        return super()._terms(features)._replace(deep=self.mlp(features.embed(self.embedding)))
