"""A model's score of an item for a query, from the embeddings of their fields.

Leave out the terms that are the same for every item, and an FM's score is <query, item> + bias.
An attentional model's would be too if its attention were even. That product is its first stage.
"""

import torch
from torch import Tensor

from iofm_ext.models import AFM, FM, IFM, IOFM, MODELS, Model, Terms
from iofm_ext.models.attentional import AttentionalModel
from iofm_ext.models.quadratic import bi_interaction
from iofm_ext.ops.problem import pair_count, pair_fields

RECOMMENDING = [name for name, entry in MODELS.items() if entry.cls in (FM, AFM, IFM, IOFM)]


class Towers:
    """An FM's. `of_item` tells the item's fields from the query's."""

    def __init__(self, model: Model, of_item: Tensor) -> None:
        self.model, self._of_item = model, of_item

    def queries(self, fields: Tensor) -> Tensor:
        """[n, the query's fields, k] -> vectors."""
        return fields.sum(1)

    def items(self, fields: Tensor, linear: Tensor) -> tuple[Tensor, Tensor]:
        """[n, the item's fields, k] and [n] -> vectors and biases."""
        biases = linear + bi_interaction(fields).sum(1) if fields.shape[1] > 1 else linear
        return fields.sum(1), biases

    def terms(self, ids: Tensor, values: Tensor | None) -> Terms:
        """Those that are the same for every item are 0."""
        terms, own = self.model.terms(ids, values), self._of_item
        assert terms.pairs is not None
        paired = own[pair_fields(len(own), own.device)].any(0)
        return Terms(torch.zeros_like(terms.bias), terms.linear * own, terms.pairs * paired)


class AttentionalTowers(Towers):
    """An item's vector is its fields' embeddings, end to end.

    An absent field is a vector of zeros. Masked, it would hand its attention to the other pairs,
    and a query with little context would get scores of another scale.
    """

    def __init__(self, model: AttentionalModel, of_item: Tensor, device: torch.device) -> None:
        super().__init__(model, of_item.to(device))
        self._attention, count = model.interaction, len(of_item)
        numbers = torch.zeros(count, count, dtype=torch.int64)
        numbers[tuple(torch.triu_indices(count, count, 1))] = torch.arange(pair_count(count))
        numbers = numbers + numbers.T
        self._crossing = numbers[~of_item][:, of_item].to(device)
        item_fields = int(of_item.sum())
        own = torch.triu_indices(item_fields, item_fields, 1)
        self._among_items = numbers[of_item][:, of_item][tuple(own)].to(device)
        self._first, self._second = own.to(device)
        # Each field's place among those of its side.
        places = torch.where(of_item, of_item.cumsum(0), (~of_item).cumsum(0)) - 1
        self._places = places.to(device)

    def queries(self, fields: Tensor) -> Tensor:
        return torch.einsum("nqk,qik->nik", fields, self._even_output(self._crossing)).flatten(1)

    def items(self, fields: Tensor, linear: Tensor) -> tuple[Tensor, Tensor]:
        products = fields.index_select(1, self._first) * fields.index_select(1, self._second)
        pairs = products.flatten(1) @ self._even_output(self._among_items).flatten()
        return fields.flatten(1), linear + pairs

    def attended(self, queries: Tensor, vectors: Tensor, lines: Tensor, items: Tensor) -> Tensor:
        """[n]: the op's output for the fields `queries[lines]` beside `vectors[items]`.

        The op gets each field's vector once, so the CPU's kernel sees that a query's own pairs
        repeat, and scores them once for a run of its items, forward and backward.
        """
        own, others = self._crossing.shape
        table = torch.cat([queries.flatten(0, 1), vectors.reshape(-1, queries.shape[2])])
        starts = (items * others + len(queries) * own).unsqueeze(1), (lines * own).unsqueeze(1)
        index = torch.where(self._of_item, *starts) + self._places
        return self._attention.over_vectors(table, index)

    @torch.no_grad()
    def terms(self, ids: Tensor, values: Tensor | None) -> Terms:
        """Every pair counts, for its attention depends on the item."""
        model = self.model
        embeddings = model.fields(ids, values, model.bias.dtype).embed(model.embedding)
        _, attention, sums = self._attention(embeddings, return_pairs=True)
        return super().terms(ids, values)._replace(pairs=attention * sums, attention=attention)

    def _even_output(self, pairs: Tensor) -> Tensor:
        """O at these pairs, times an even share of the attention."""
        count, width = len(self._of_item), self.model.embedding.embedding_dim
        output = self._attention.aware(count)[1]
        if output is None:
            output = self.model.bias.new_ones(pair_count(count), width)
        return output.index_select(0, pairs.flatten()).view(*pairs.shape, width) / pair_count(count)


def towers_of(model: Model, item_fields: list[int], device: torch.device) -> Towers:
    of_item = torch.tensor([field in item_fields for field in range(len(model.field_dims))])
    if isinstance(model, AttentionalModel):
        return AttentionalTowers(model, of_item, device)
    return Towers(model, of_item.to(device))
