"""Qu et al., "Product-based Neural Networks for User Response Prediction", ICDM 2016."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from iofm_ext.models.base import DEFAULT_HIDDEN, DeepOnly
from iofm_ext.models.fields import Features
from iofm_ext.models.layers import inner_products, upper_triangle
from iofm_ext.ops.problem import pair_count


class PNN(DeepOnly):
    """An MLP on the embeddings and their products.

    "inner" (IPNN) adds <e_i, e_j> for each pair; "outer" (OPNN) adds the outer product of
    sum_i e_i with itself, of which the upper triangle says everything; "both" is PNN*.
    """

    def __init__(
        self,
        field_dims: Sequence[int],
        embed_dim: int = 16,
        hidden: Sequence[int] = DEFAULT_HIDDEN,
        *,
        product: str = "both",
        mlp_dropout: float = 0.0,
        batch_norm: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(field_dims, **common)
        self._configure(embed_dim=embed_dim, product=product)
        self._add_tables(embedding=embed_dim)
        self.inner, self.outer = product != "outer", product != "inner"
        m = len(self.field_dims)
        inputs = m * embed_dim + self.inner * pair_count(m) + self.outer * pair_count(embed_dim + 1)
        self._add_mlp(inputs, hidden, batch_norm, mlp_dropout)

    def _mlp_inputs(self, features: Features) -> Tensor:
        embeddings = features.embed(self.embedding)
        inputs = [embeddings.flatten(1)]
        if self.inner and embeddings.shape[1] > 1:
            inputs.append(inner_products(embeddings))
        if self.outer:
            total = embeddings.sum(1)
            inputs.append(upper_triangle(total.unsqueeze(2) * total.unsqueeze(1), offset=0))
        return torch.cat(inputs, 1)
