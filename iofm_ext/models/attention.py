"""The fused op as a module: attention weights, and whatever makes I and O."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from iofm_ext.models.aware import io_matrices
from iofm_ext.models.fields import Features
from iofm_ext.models.options import checked
from iofm_ext.models.tables import check_fits
from iofm_ext.ops import interaction, table_interaction


class PairAttention(nn.Module):
    """Attention over pairs. `aware(m)` returns I and O; the options have been checked."""

    def __init__(
        self, aware: nn.Module, options: dict[str, Any], shared_dropout: bool = False
    ) -> None:
        super().__init__()
        k, t = options["embed_dim"], options["attention_dim"]
        check_fits(f"attention_dim={t:,} with embed_dim={k:,}", t * k)
        std = math.sqrt(2 / (k + t))
        self.weight = nn.Parameter(std * torch.randn(t, k))
        self.bias = nn.Parameter(std * torch.randn(t))
        self.projection = nn.Parameter(torch.randn(t))
        self.aware = aware
        self.shared_dropout = shared_dropout
        self.temperature: float = options["temperature"]
        self.dropout: float = options["dropout"]
        self.backend: str = options["backend"]
        self.attention_l2: float = options["attention_l2"]
        self.aware_l2: float = options.get("aware_l2", 0.0)
        self.factor_l2: float = options.get("factor_l2", 0.0)
        self.num_fields: int | None = options.get("num_fields")

    def forward(
        self,
        embeddings: Tensor,
        mask: Tensor | None = None,
        *,
        return_pairs: bool = False,
        shared_fields: Sequence[int] = (),
    ) -> Any:
        """[B, m, k] -> y [B], or (y, a [B, l], s [B, l]). `mask` [B, m] is True where present."""
        m, k = self.num_fields, self.weight.shape[1]
        if not isinstance(embeddings, Tensor):
            raise TypeError(f"embeddings must be a tensor, not {type(embeddings).__name__}")
        shape = embeddings.shape
        if len(shape) != 3 or shape[2] != k or (m is not None and shape[1] != m):
            raise ValueError(f"embeddings must be [batch, {m or 'm'}, {k}], not {list(shape)}")
        options = {"return_pairs": return_pairs, "shared_fields": shared_fields}
        return self._run(interaction, (embeddings,), shape[1], mask, **options)

    def over_embeddings(
        self, embeddings: Tensor, features: Features, return_pairs: bool = False
    ) -> Any:
        mask, shared = features.field_mask(), features.shared_fields()
        return self(embeddings, mask, return_pairs=return_pairs, shared_fields=shared)

    def over_table(
        self, table: nn.Embedding, features: Features, return_pairs: bool = False
    ) -> Any:
        """The same on a batch's table rows, which the op reads itself where it can."""
        form = features.table_form(table)
        if form is None:
            return self.over_embeddings(features.embed(table), features, return_pairs)
        weight, index, values, sparse = form
        options = {"sparse": sparse, "return_pairs": return_pairs}
        return self._run(table_interaction, (weight, index), index.shape[1], values, **options)

    def over_vectors(self, vectors: Tensor, index: Tensor) -> Tensor:
        """y [B] of the embeddings `vectors[index]`."""
        return self._run(table_interaction, (vectors, index), index.shape[1], None)

    def penalty(self) -> Tensor | None:
        """attention_l2 |W|^2 + aware_l2 (|I|^2 + |O|^2) + factor_l2 |what makes I and O|^2."""
        parts = [(self.attention_l2, self.weight)] if self.attention_l2 else []
        if self.aware_l2:
            matrices = self.aware(self.num_fields)
            parts += [(self.aware_l2, matrix) for matrix in matrices if matrix is not None]
        if self.factor_l2:
            parts += [(self.factor_l2, factor) for factor in self.aware.parameters()]
        total = None
        for strength, tensor in parts:
            # In float32 at least: the sum of squares overflows float16.
            flat = tensor.reshape(-1).to(torch.promote_types(tensor.dtype, torch.float32))
            squares = (flat * flat).sum()
            total = strength * squares if total is None else total.add(squares, alpha=strength)
        return total

    def _run(
        self, op: Any, source: tuple[Tensor, ...], m: int, liveness: Tensor | None, **options: Any
    ) -> Any:
        return op(
            *source,
            *self.aware(m),
            self.weight,
            self.bias,
            self.projection,
            self.temperature,
            liveness,
            self.dropout if self.training else 0.0,
            self.backend,
            shared_dropout=self.shared_dropout,
            **options,
        )


class Interaction(PairAttention):
    """IOFM's interaction over embeddings [B, num_fields, embed_dim] that you bring yourself.

    The options are those of `IOFM`. Add `penalty()` to your loss if you set a strength.
    """

    def __init__(
        self,
        num_fields: int,
        embed_dim: int,
        attention_dim: int = 16,
        rank: int = 16,
        temperature: float = 10.0,
        dropout: float = 0.0,
        backend: str = "auto",
        *,
        variant: str = "shared",
        init: str = "fm",
        attention_l2: float = 0.0,
        aware_l2: float = 0.0,
        factor_l2: float = 0.0,
    ) -> None:
        options = checked(
            num_fields=num_fields,
            embed_dim=embed_dim,
            attention_dim=attention_dim,
            rank=rank,
            temperature=temperature,
            dropout=dropout,
            backend=backend,
            variant=variant,
            init=init,
            attention_l2=attention_l2,
            aware_l2=aware_l2,
            factor_l2=factor_l2,
        )
        super().__init__(io_matrices(num_fields, embed_dim, rank, variant, init), options)
        self.options = options
