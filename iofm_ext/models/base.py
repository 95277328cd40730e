"""What every model has: fields, tables, a bias, and the calls around `forward`."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from iofm_ext.models.fields import Features, Fields, TableRows
from iofm_ext.models.layers import MLP
from iofm_ext.models.listed import Listed
from iofm_ext.models.options import checked
from iofm_ext.models.tables import check_tables_fit, grown_table, new_table
from iofm_ext.ops.backends import fuses_on_gpu

DEFAULT_HIDDEN = (256, 128)


class Terms(NamedTuple):
    """A score taken apart: bias + linear.sum(1) + pairs.sum(1) + deep."""

    bias: Tensor  # []
    linear: Tensor  # [B, m]
    pairs: Tensor | None = None  # [B, l], in `torch.triu_indices(m, m, 1)` order
    attention: Tensor | None = None  # [B, l]; already a factor of `pairs`
    deep: Tensor | None = None  # [B]


class Model(nn.Module):
    """The base of all models. A subclass adds its tables and defines `_score`.

    It may define `_terms`, for explanations, and `penalty`. docs/layer.md has an example.

    Args:
        field_dims: the number of ids in each field.
        sparse: give the tables sparse gradients.
        init_std: the standard deviation of the first embeddings. Linear weights start at 0.
        field_dropout: in training, the chance that a field of a sample is made absent.
        fieldless: the rows have no fields; `field_dims` is [N], and each slot holds any feature.
        table_of: for each field, the one whose table rows it reads, as a history reads the item's.
    """

    # What ties the model to fields, or None if it also takes rows without them.
    needs_fields: ClassVar[str | None] = None

    embedding: nn.Embedding
    linear: nn.Embedding

    def __init__(
        self,
        field_dims: Sequence[int],
        *,
        sparse: bool = False,
        init_std: float = 0.01,
        field_dropout: float = 0.0,
        fieldless: bool = False,
        table_of: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.field_dims: list[int] = checked(field_dims=field_dims)["field_dims"]
        self._options = checked(
            sparse=sparse, init_std=init_std, field_dropout=field_dropout, fieldless=fieldless
        )
        if fieldless and self.needs_fields:
            raise ValueError(
                f"{type(self).__name__} needs rows with fields, because {self.needs_fields}; "
                "LR, FM, NFM and AFM take rows without"
            )
        if fieldless and len(self.field_dims) != 1:
            raise ValueError("with fieldless=True, field_dims must be [number of features]")
        check_tables_fit(self.field_dims, 1)
        self.fields = Fields(self.field_dims, fieldless, field_dropout, table_of)
        if table_of is not None:
            self._options["table_of"] = list(map(int, table_of))
        self.bias = nn.Parameter(torch.zeros(1))
        self.register_load_state_dict_post_hook(_restore_fields)

    def forward(
        self, ids: Tensor, values: Tensor | None = None, *, shared_fields: Sequence[int] = ()
    ) -> Tensor:
        """Raw scores [B].

        Args:
            ids: [B, m], numbered within each field and -1 where absent; or [B, m, n], padded
                with -1, where a field's embedding is the sum of its v x.
            values: of the same shape; None stands for ones, and 0 for absent.
            shared_fields: fields that you know to be alike in all samples, as in `interaction`.
        """
        features = self._features(ids, values, shared_fields)
        return features.flag(self._score(features))

    @torch.no_grad()
    def terms(self, ids: Tensor, values: Tensor | None = None) -> Terms:
        """The parts that add up to the score in eval mode."""
        training = [module for module in self.modules() if module.training]
        try:
            self.eval()
            self.fields.check_arguments(ids, values)
            features = self.fields(ids, values, self.bias.dtype)
            terms = self._terms(features)
        finally:
            for module in training:
                module.training = True
        return terms._replace(linear=features.flag(terms.linear.T).T)

    def penalty(self) -> Tensor | None:
        """What to add to the mean loss, if anything."""
        return None

    def tables(self) -> list[nn.Embedding]:
        """The embeddings that have a row for each id."""
        return list(self.named_tables().values())

    @contextmanager
    def sparse_tables(self, sparse: bool) -> Iterator[None]:
        """Give the tables sparse or dense gradients for a while."""
        before = {table: table.sparse for table in self.tables()}
        try:
            for table in before:
                table.sparse = sparse
            yield
        finally:
            for table, flag in before.items():
                table.sparse = flag

    def table_rows(self, ids: Tensor) -> Tensor:
        """The rows of each table that `forward(ids)` may read, always valid, with no check."""
        return self.fields.unchecked_rows(ids)

    @classmethod
    def option_names(cls) -> list[str]:
        """The constructor's options, with those that it hands on to its base classes."""
        names: list[str] = []
        for owner in (owner for owner in cls.__mro__ if "__init__" in vars(owner)):
            spec = inspect.getfullargspec(vars(owner)["__init__"])
            names += spec.args[2:] + spec.kwonlyargs
            if spec.varkw is None:
                break
        return list(dict.fromkeys(names))

    def config(self) -> dict[str, Any]:
        """JSON options such that `type(self)(self.field_dims, **config)` is the same model."""
        names = [name for name in self.option_names() if name in self._options]
        return {name: copy.copy(self._options[name]) for name in names}

    def use_backend(self, backend: str) -> None:
        """Switch the fused op's backend. Models without the op have nothing to switch."""
        self._configure(backend=backend)

    @torch.no_grad()
    def start_from(self, fm: "Model") -> Self:
        """Take v, w and w0 from a trained FM, as far as this model has them, and return self."""
        if not isinstance(fm, Model) or not hasattr(fm, "embedding") or not hasattr(fm, "linear"):
            raise TypeError(f"start_from takes a trained FM, not {type(fm).__name__}")
        if (fm.field_dims, fm.fields.own_dims) != (self.field_dims, self.fields.own_dims):
            raise ValueError(
                "start_from: the FM has other field_dims, so its ids mean other things"
            )
        theirs = fm.embedding.embedding_dim
        ours = self._options.get("embed_dim", theirs)
        if ours != theirs:
            raise ValueError(
                f"start_from: the FM's embed_dim is {theirs}, but this model's is {ours}"
            )
        self.bias.copy_(fm.bias)
        for name, table in self.named_tables().items():
            source = (fm.linear if name == "linear" else fm.embedding).weight
            # FFM has one vector for each other field, and each starts as the FM's.
            table.weight.unflatten(1, (-1, source.shape[1])).copy_(source.unsqueeze(1))
        return self

    def grown(self, field_dims: Sequence[int]) -> Self:
        """A copy with new ids at the end of each field; the old ids score as before."""
        old, new = self.field_dims, checked(field_dims=field_dims)["field_dims"]
        if len(new) != len(old) or any(now < before for now, before in zip(new, old, strict=True)):
            raise ValueError(f"field_dims can only grow, field by field: from {old} to {new}")
        options = self._options
        fields = Fields(new, options["fieldless"], self.fields.dropout, options.get("table_of"))
        sizes = self.fields.own_dims, fields.own_dims
        check_tables_fit(sizes[1], sum(table.embedding_dim for table in self.tables()), self.bias)
        replaced: dict[int, Any] = {id(old): new, id(self.fields): fields.to(self.bias.device)}
        for name, table in self.named_tables().items():
            replaced[id(table)] = grown_table(table, *sizes, self._first_std(name))
        return copy.deepcopy(self, replaced).train(self.training)

    def named_tables(self) -> dict[str, nn.Embedding]:
        rows = sum(self.fields.own_dims)
        return {
            name: module
            for name, module in self.named_children()
            if isinstance(module, nn.Embedding) and module.num_embeddings == rows
        }

    def _configure(self, **options: Any) -> None:
        self._options.update(checked(**options))

    def _first_std(self, table: str) -> float:
        return 0.0 if table == "linear" else self._options["init_std"]

    def _add_tables(self, **widths: int) -> None:
        check_tables_fit(self.fields.own_dims, sum(widths.values()))
        rows, sparse = sum(self.fields.own_dims), self._options["sparse"]
        for name, width in widths.items():
            self.add_module(name, new_table(rows, width, self._first_std(name), sparse))

    def _add_mlp(
        self, inputs: int, hidden: Sequence[int], batch_norm: bool, dropout: float
    ) -> None:
        self._configure(hidden=hidden, batch_norm=batch_norm, mlp_dropout=dropout)
        self.mlp = MLP(inputs, self._options["hidden"], batch_norm, dropout)

    def _features(self, ids: Tensor, values: Tensor | None, shared: Sequence[int]) -> Features:
        self.fields.check_arguments(ids, values)
        if ids.is_cuda and (values is None or not values.requires_grad):
            tables = self.tables()
            # The kernels number a batch's slots in 32 bits.
            if fuses_on_gpu(self.bias, *(t.weight for t in tables)) and 0 < ids.numel() < 2**30:
                from iofm_ext.models.gathered import Gathered  # which imports Triton

                linear = getattr(self, "linear", None)
                return Gathered(self.fields, ids, values, shared, tables, linear, self.bias)
        if Listed.takes(self.fields, ids, values, self.bias):
            return Listed(self.fields, ids, values, self.bias.dtype)
        return self.fields(ids, values, self.bias.dtype)

    def _linear_score(self, features: Features) -> Tensor:
        return features.linear_score(self.linear, self.bias)

    def _linear_terms(self, features: Features, **others: Tensor | None) -> Terms:
        return Terms(self.bias[0].clone(), features.embed(self.linear).squeeze(2), **others)

    def _score(self, features: Features) -> Tensor:
        raise NotImplementedError

    def _terms(self, features: Features) -> Terms:
        assert isinstance(features, TableRows)
        return Terms(self.bias[0].clone(), self.bias.new_zeros(features.rows.shape[:2]))


class DeepOnly(Model):
    """A model whose score is w0 plus one MLP, with no linear part beside it."""

    needs_fields = "its MLP has inputs for each field"

    def _mlp_inputs(self, features: Features) -> Tensor:
        raise NotImplementedError

    def _score(self, features: Features) -> Tensor:
        return self.mlp(self._mlp_inputs(features)) + self.bias

    def _terms(self, features: Features) -> Terms:
        return super()._terms(features)._replace(deep=self.mlp(self._mlp_inputs(features)))


def _restore_fields(model: Model, _: object) -> None:
    model.fields.restore(model.bias.device)
