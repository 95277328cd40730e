"""A batch on a GPU, whose embeddings and linear score come from one launch."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from iofm_ext.models.fields import Fields
from iofm_ext.ops.triton.step.lookup import Filled, Lookup, Slots


class Gathered:
    """Stands in for `Features`, which takes dozens of launches to the same results."""

    def __init__(
        self,
        fields: Fields,
        ids: Tensor,
        values: Tensor | None,
        shared: Sequence[int],
        tables: list[nn.Embedding],
        linear: nn.Embedding | None,
        bias: Tensor,
    ) -> None:
        slotted = ids if ids.dim() == 3 else ids.unsqueeze(2)
        values = None if values is None else values.to(bias.dtype).contiguous()
        batch = Slots(slotted.contiguous(), values, fields.kept(ids), fields.dims, fields.offsets)
        self._score, self._mask, self._stray, *embeddings = Lookup.apply(
            batch,
            None if linear is None else tables.index(linear),
            [table.sparse for table in tables],
            bias,
            *(table.weight.contiguous() for table in tables),
        )
        self._embeddings = dict(zip(tables, embeddings, strict=True))
        self._shared = shared

    def embed(self, table: nn.Embedding) -> Tensor:
        return self._embeddings[table]

    def table_form(self, table: nn.Embedding) -> None:
        return None

    def linear_score(self, linear: nn.Embedding, bias: Tensor) -> Tensor:
        return self._score

    def field_mask(self) -> Tensor:
        return self._mask

    def shared_fields(self) -> Sequence[int]:
        return self._shared

    def flag(self, scores: Tensor) -> Tensor:
        return Filled.apply(scores, self._stray, torch.nan)
