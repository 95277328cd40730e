"""From ids numbered within each field to rows of one shared table."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

_ID_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_MOST_PADDED_SLOTS = 4  # in a field; beyond, finding the present slots costs less than reading all
_FEWEST_TO_SHARE = 128  # samples; with fewer, looking for shared fields costs more than it saves


class TableForm(NamedTuple):
    """The arguments of `table_interaction` that stand for a batch's embeddings."""

    table: Tensor
    rows: Tensor
    values: Tensor | None = None
    sparse: bool = False


class Features(Protocol):
    """A checked batch, as a model's `_score` and `_terms` read it."""

    def embed(self, table: nn.Embedding) -> Tensor:
        """[B, m, width]: each field's sum of v x, and 0 where it is absent."""

    def table_form(self, table: nn.Embedding) -> TableForm | None:
        """The same, where the op does better to read the rows itself."""

    def linear_score(self, linear: nn.Embedding, bias: Tensor) -> Tensor:
        """[B]: w0 + sum_i w_i x_i."""

    def field_mask(self) -> Tensor | None:
        """[B, m]: the fields that hold at least one feature. None stands for all."""

    def shared_fields(self) -> Sequence[int]:
        """Fields that are alike in all samples, where the op needs to be told."""

    def flag(self, scores: Tensor) -> Tensor:
        """`scores` [B] with NaN for the samples that have an id outside its field."""


class TableRows(NamedTuple):
    """`Features` in plain PyTorch. All but `stray` have the shape of the ids."""

    rows: Tensor  # table rows; an absent slot points at some row of its own field
    values: Tensor | None  # 0 in absent slots; None when all values are 1
    present: Tensor | None  # None when every slot is present
    stray: Tensor | None  # [B]: samples with an id outside its field, where raising would sync

    def embed(self, table: nn.Embedding) -> Tensor:
        slotted = self.rows.dim() == 3 and self._can_inspect()
        wide = slotted and self.rows.shape[2] > _MOST_PADDED_SLOTS
        if wide and self.present is not None:
            return self._embed_present(table, self.present)
        vectors = table(self.rows)
        if self.present is not None:
            # Not a product with 0, which would let a NaN through.
            vectors = torch.where(self.present.unsqueeze(-1), vectors, 0.0)
        if self.values is not None:
            vectors = vectors * self.values.unsqueeze(-1)
        return vectors if self.rows.dim() == 2 else vectors.sum(2)

    def _embed_present(self, table: nn.Embedding, present: Tensor) -> Tensor:
        """The same without reading the padding, of which one long field gives the others much."""
        batch, fields, width = self.rows.shape
        slots = present.flatten().nonzero().squeeze(1)
        vectors = table(self.rows.take(slots))
        if self.values is not None:
            vectors = vectors * self.values.take(slots).unsqueeze(1)
        sums = vectors.new_zeros(batch * fields, table.embedding_dim)
        return sums.index_add(0, slots // width, vectors).unflatten(0, (batch, fields))

    def linear_score(self, linear: nn.Embedding, bias: Tensor) -> Tensor:
        return self.embed(linear).sum((1, 2)) + bias

    def table_form(self, table: nn.Embedding) -> TableForm | None:
        rows, values, present, _ = self
        if rows.dim() == 3:
            return self._embed_shared_once(table)
        if values is None and present is not None:
            rows = torch.where(present, rows, -1)
        return TableForm(table.weight, rows, values, table.sparse)

    def _embed_shared_once(self, table: nn.Embedding) -> TableForm | None:
        """`embed` for [B, m, n] as vectors and an index [B, m] into them, -1 where absent.

        A field that all samples share, as the context does in ranking, has one vector, so that the
        op sees its repeats. None unless there is a pair of such fields and no need of gradients.
        """
        if not self._can_inspect() or torch.is_grad_enabled() or len(self.rows) < _FEWEST_TO_SHARE:
            return None
        batch, fields, _ = self.rows.shape
        alike = torch.ones(fields, dtype=torch.bool, device="cpu")
        for part in (part for part in self[:3] if part is not None):
            alike &= (part == part[0]).all(0).all(1)
            if alike.sum() < 2:
                return None
        shared, own = (which.nonzero().squeeze(1) for which in (alike, ~alike))
        once = self._map(lambda part: part[:1].index_select(1, shared)).embed(table)
        each = self._map(lambda part: part.index_select(1, own)).embed(table)
        vectors = torch.cat([once[0], each.flatten(0, 1)])
        numbers = torch.arange(len(vectors), device="cpu")
        index = numbers.new_empty(batch, fields)
        index[:, shared] = numbers[: len(shared)]
        index[:, own] = numbers[len(shared) :].view(batch, len(own))
        mask = self.field_mask()
        return TableForm(vectors, index if mask is None else torch.where(mask, index, -1))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "TableRows":
        return TableRows._make(None if part is None else change(part) for part in self)

    def _can_inspect(self) -> bool:
        """Branching on the batch's numbers would synchronise a GPU, and break a compiled graph."""
        return self.rows.is_cpu and self.stray is None and not torch.compiler.is_compiling()

    def field_mask(self) -> Tensor | None:
        if self.present is None or self.present.dim() == 2:
            return self.present
        return self.present.any(2)

    def shared_fields(self) -> Sequence[int]:
        return ()

    def flag(self, scores: Tensor) -> Tensor:
        return scores if self.stray is None else scores.masked_fill(self.stray, torch.nan)


def _check_ids(ids: Tensor, dims: Tensor) -> bool:
    """Raise if an id lies outside its field; return whether any is absent."""
    if ids.numel() == 0:
        return True
    lowest = int(ids.min())
    if lowest < -1 or (ids >= dims).any():
        place = ((ids.long() < -1) | (ids >= dims)).nonzero()[0].tolist()
        field = place[1] if len(dims) > 1 else 0
        raise ValueError(
            f"ids{place} is {int(ids[tuple(place)])}, outside field {field}, "
            f"which takes 0 to {int(dims[field]) - 1}, or -1 for absent"
        )
    return lowest < 0


def _checked_ids(ids: Tensor, dims: Tensor) -> Tensor:
    _check_ids(ids, dims)
    return ids.clone()


# An opaque op keeps the data-dependent error inside one compiled graph.
torch.library.define("iofm_ext::checked_ids", "(Tensor ids, Tensor dims) -> Tensor")
torch.library.impl("iofm_ext::checked_ids", "default", _checked_ids)
torch.library.register_fake("iofm_ext::checked_ids", lambda ids, dims: torch.empty_like(ids))


def _can_raise(ids: Tensor) -> bool:
    """False on a GPU, where it would synchronise, and in ONNX, which has no op for it."""
    if not ids.is_cpu or torch.jit.is_tracing():
        return False
    return not (torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export())


class Fields(nn.Module):
    """Checks a batch, finds its table rows and, in training, drops whole fields."""

    dims: Tensor
    offsets: Tensor
    last_rows: Tensor

    def __init__(
        self,
        field_dims: Sequence[int],
        fieldless: bool,
        dropout: float,
        table_of: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.count = None if fieldless else len(field_dims)
        self.dropout = dropout
        owners = list(range(len(field_dims)) if table_of is None else table_of)
        if len(owners) != len(field_dims) or not all(
            owner in range(len(owners)) and owners[owner] == owner and field_dims[owner] == size
            for owner, size in zip(owners, field_dims, strict=True)
        ):
            raise ValueError(
                "table_of must give each field its own number, or that of an equally large field "
                f"that has its own rows, not {owners}"
            )
        # The table rows that each field brings.
        self.own_dims = [size * (owners[field] == field) for field, size in enumerate(field_dims)]
        self.table_size, firsts = sum(self.own_dims), [0, *accumulate(self.own_dims)]
        self.spans = [(firsts[owner], size) for owner, size in zip(owners, field_dims, strict=True)]
        for name, bounds in self._bounds().items():
            self.register_buffer(name, bounds, persistent=False)

    def _bounds(self, device: torch.device | None = None) -> dict[str, Tensor]:
        offsets, dims = (
            torch.tensor(part, device=device) for part in zip(*self.spans, strict=True)
        )
        return {"dims": dims, "offsets": offsets, "last_rows": offsets + dims - 1}

    def restore(self, device: torch.device) -> None:
        """No state dict holds the buffers, so a model that was built on "meta" lacks them."""
        for name, bounds in self._bounds(device).items():
            held = self.get_buffer(name)  # kept if it can be, for a CUDA graph may have its address
            if held.is_meta or held.device != device or not torch.equal(held, bounds):
                setattr(self, name, bounds)

    def unchecked_rows(self, ids: Tensor) -> Tensor:
        first, last = self.offsets, self.last_rows
        if ids.dim() == 3:
            first, last = first.unsqueeze(1), last.unsqueeze(1)
        return (ids + first).clamp_(first, last)

    def forward(self, ids: Tensor, values: Tensor | None, dtype: torch.dtype) -> TableRows:
        """Of arguments that `check_arguments` has passed."""
        return self.rows_of(ids, values, dtype, self.kept(ids))

    def rows_of(
        self, ids: Tensor, values: Tensor | None, dtype: torch.dtype, kept: Tensor | None
    ) -> TableRows:
        dims, offsets = self.dims, self.offsets
        if ids.dim() == 3:
            dims, offsets = dims.unsqueeze(1), offsets.unsqueeze(1)

        stray = None
        any_absent = True
        if not _can_raise(ids):
            ids = ids.long()
            outside = (ids < -1) | (ids >= dims)
            stray = outside.flatten(1).any(1)
            ids = ids.masked_fill(outside, -1)
        elif torch.compiler.is_compiling():
            ids = torch.ops.iofm_ext.checked_ids(ids, dims)
        else:
            any_absent = _check_ids(ids, dims)

        present = ids >= 0 if any_absent else None
        rows = (ids.clamp(min=0) if any_absent else ids) + offsets
        if kept is not None:
            kept = kept if ids.dim() == 2 else kept.unsqueeze(2).expand_as(ids)
            present = kept if present is None else present & kept
        if values is not None:
            values = values.to(dtype)
            if present is not None:
                values = torch.where(present, values, 0.0)
            present = values != 0
        return TableRows(rows, values, present, stray)

    def kept(self, ids: Tensor) -> Tensor | None:
        """bool [B, m]: the fields that this draw of field dropout leaves."""
        if self.dropout and self.training:
            return torch.rand(ids.shape[:2], device=ids.device) >= self.dropout
        return None

    def check_arguments(self, ids: Tensor, values: Tensor | None) -> None:
        device = self.dims.device
        if not isinstance(ids, Tensor) or ids.dtype not in _ID_DTYPES:
            found = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
            raise TypeError(f"ids must be a tensor of integers, not {found}")
        if ids.dim() not in (2, 3) or (self.count is not None and ids.shape[1] != self.count):
            m = self.count or "slots"
            raise ValueError(f"ids must be [batch, {m}] or [batch, {m}, n], not {list(ids.shape)}")
        if ids.device != device:
            raise ValueError(f"ids is on {ids.device}, but the model is on {device}")
        if values is None:
            return
        if not isinstance(values, Tensor) or values.is_complex():
            raise TypeError("values must be a tensor of real numbers, or None")
        if values.shape != ids.shape:
            raise ValueError(
                f"values must have the shape of ids, {list(ids.shape)}, not {list(values.shape)}"
            )
        if values.device != device:
            raise ValueError(f"values is on {values.device}, but the model is on {device}")
