"""A model without its tables: the fields' embeddings in, the network's scores out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from iofm_ext.graph import Value
from iofm_ext.graph.builder import OPSET
from iofm_ext.models import Model
from iofm_ext.models.attention import PairAttention
from iofm_ext.models.attentional import AttentionalModel
from iofm_ext.models.fields import Features
from iofm_ext.trained.export.tracing import plain_copy, traced

_DEAD = -1e30  # a logit that no live pair has, and of which two still add up to a number


class _Embedded:
    """`Features` whose table rows are read already."""

    def __init__(self, embeddings: dict[nn.Embedding, Tensor], mask: Tensor) -> None:
        self._embeddings, self._mask = embeddings, mask

    def embed(self, table: nn.Embedding) -> Tensor:
        return self._embeddings[table]

    def table_form(self, table: nn.Embedding) -> None:
        return None

    def linear_score(self, linear: nn.Embedding, bias: Tensor) -> Tensor:
        return self.embed(linear).sum((1, 2)) + bias

    def field_mask(self) -> Tensor:
        return self._mask

    def shared_fields(self) -> Sequence[int]:
        return ()

    def flag(self, scores: Tensor) -> Tensor:
        return scores


class _FewNodes(nn.Module):
    """`PairAttention` in the ops that onnxruntime is quickest at, and few of them.

    relu(u + b) is max(u, -b) + b, whose last term the softmax ignores. An absent field's embedding
    is 0, so only the logits need the mask. Constants have a row for each pair, since broadcasting
    a short row is slow.
    """

    @torch.no_grad()
    def __init__(self, attention: PairAttention, fields: int) -> None:
        super().__init__()
        self.first, self.second = (side.clone() for side in torch.triu_indices(fields, fields, 1))
        self.input_aware, self.output_aware = (
            None if matrix is None else matrix.clone() for matrix in attention.aware(fields)
        )
        self.weight = attention.weight.T.contiguous()
        self.floor = -attention.bias.repeat(len(self.first), 1)
        self.projection = attention.projection[None] / attention.temperature
        self.holds = torch.eye(fields)[:, self.first] + torch.eye(fields)[:, self.second]

    def over_table(self, table: nn.Embedding, features: Features) -> Tensor:
        return self.over_embeddings(features.embed(table), features)

    def over_embeddings(self, embeddings: Tensor, features: Any) -> Tensor:
        if not len(self.first):
            return torch.zeros(())
        products = embeddings.index_select(1, self.first) * embeddings.index_select(1, self.second)
        inputs = products if self.input_aware is None else products * self.input_aware
        logits = self.projection @ torch.maximum(inputs @ self.weight, self.floor).transpose(1, 2)
        dead = torch.where(features.field_mask(), 0.0, _DEAD).unsqueeze(1) @ self.holds
        outputs = products if self.output_aware is None else products * self.output_aware
        return ((logits + dead).softmax(2) @ outputs).sum((1, 2))


class _AnySlots(_FewNodes):
    """The same for rows without fields: over all n x n pairs, of which one triangle is live."""

    def over_embeddings(self, embeddings: Tensor, features: Any) -> Tensor:
        assert self.output_aware is not None  # only AFM takes such rows
        mask, slots = features.field_mask(), torch.arange(embeddings.shape[1])
        live = (mask.unsqueeze(1) & mask.unsqueeze(2) & (slots < slots.unsqueeze(1))).flatten(1)
        products = (embeddings.unsqueeze(1) * embeddings.unsqueeze(2)).flatten(1, 2)
        logits = (torch.maximum(products @ self.weight, self.floor) * self.projection).sum(2)
        attention = torch.where(live, logits, _DEAD).softmax(1) * live
        return (attention * (products * self.output_aware).sum(2)).sum(1)


class _Network(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model = plain_copy(model)
        if isinstance(model, AttentionalModel):
            count = model.fields.count
            form = _FewNodes if count else _AnySlots
            model.add_module("interaction", form(model.interaction, count or 2))

    def forward(self, mask: Tensor, *embeddings: Tensor) -> Tensor:
        tables = self.model.tables()
        return self.model._score(_Embedded(dict(zip(tables, embeddings, strict=True)), mask))


def scores(model: Model, mask: Value, embeddings: Sequence[Value]) -> Value:
    """`mask` is [batch, m], and `embeddings` [batch, m, width] for each of `model.tables()`."""
    shape = (7, model.fields.count or 5)
    example = [torch.ones(shape, dtype=torch.bool)]
    example += [torch.ones(*shape, table.embedding_dim) for table in model.tables()]
    axes = dict.fromkeys((0,) if model.fields.count else (0, 1), torch.export.Dim.AUTO)
    network = traced(_Network(model), example, axes, opset_version=OPSET)
    return mask.graph.inline(network.graph, [mask, *embeddings], np.float32)
