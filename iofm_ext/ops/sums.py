"""The sums of LR, FM and FFM on a CPU, read straight from the tables and only for present slots.

With e_i the sum of v x over the slots of field i:

    score  = w0 + sum w x
    pooled = sum over i < j of e_i * e_j                          Pairs.POOLED
    score += sum over i < j of <e_i, e_j>                         Pairs.SUMMED
    score += sum over i < j of <e_i[block j], e_j[block i]>       Pairs.FIELD_AWARE

A sparse gradient names each row once, in ascending order.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from iofm_ext.ops import backends, native
from iofm_ext.ops.launch import readable

MOST_NUMBERED = 2**31 - 1024  # slots of a batch, and rows of a table: the kernel takes 32 bits

type Spans = Sequence[tuple[int, int]]  # each field's first table row, and its number of ids


class Pairs(enum.IntEnum):
    """As in csrc/cpu/sums/work.h."""

    NONE = 0
    POOLED = 1
    SUMMED = 2
    FIELD_AWARE = 3


class Call(NamedTuple):
    listed: Any  # from `list_slots`
    batch: int
    pairs: Pairs
    sparse: bool
    plain: Callable[[], Sequence[Tensor]]  # the same results in PyTorch, for a second derivative


def list_slots(
    ids: Tensor, values: Tensor | None, kept: Tensor | None, spans: Spans, dtype: torch.dtype
) -> Any:
    """The present slots of ids [B, m] or [B, m, n]. Ids outside their field are left out."""
    module = native.load("_iofm_cpu")
    listing = module.ListedDoubles if dtype is torch.float64 else module.ListedFloats
    wide = ids.dtype is torch.int64
    ids = readable(ids if wide else ids.int())
    values = None if values is None else readable(values.to(dtype))
    slots = ids.shape[2] if ids.dim() == 3 else 1
    return listing(ids, wide, values, kept, spans, ids.shape[0], ids.shape[1], slots)


def table_sums(call: Call, bias: Tensor, linear: Tensor, table: Tensor | None) -> Sequence[Tensor]:
    """The scores [B], and for `Pairs.POOLED` the pooled vectors [B, k]."""
    wanted = bias.requires_grad or linear.requires_grad or getattr(table, "requires_grad", False)
    if wanted and torch.is_grad_enabled():
        return _TableSums.apply(call, bias, linear, table)
    return _forward(call, bias, linear, table, None)


def _source(call: Call, linear: Tensor, table: Tensor | None, totals: Tensor | None) -> tuple:
    return call.pairs, linear, table, 0 if table is None else table.shape[1], totals


def _machine() -> tuple[str, int]:
    kernel: Any = backends.kernel("cpu")
    return kernel.instruction_set, torch.get_num_threads()


def _empty_vectors(call: Call, table: Any, *wanted_for: Pairs) -> Tensor | None:
    return table.new_empty(call.batch, table.shape[1]) if call.pairs in wanted_for else None


def _forward(
    call: Call, bias: Tensor, linear: Tensor, table: Tensor | None, totals: Tensor | None
) -> tuple[Tensor, ...]:
    scores, pooled = bias.new_empty(call.batch), _empty_vectors(call, table, Pairs.POOLED)
    call.listed.forward(*_source(call, linear, table, totals), bias, scores, pooled, *_machine())
    return (scores,) if pooled is None else (scores, pooled)


class _TableSums(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Call, bias: Tensor, linear: Tensor, table: Tensor | None
    ) -> tuple[Tensor, ...]:
        ctx.call, totals = call, _empty_vectors(call, table, Pairs.POOLED, Pairs.SUMMED)
        ctx.save_for_backward(bias, linear, table, totals)
        return _forward(call, bias, linear, table, totals)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        call, (bias, linear, table, totals) = ctx.call, ctx.saved_tensors
        if torch.is_grad_enabled() or backends.is_traced(upstream):
            return None, *_plain_gradients(call, (bias, linear, table), upstream)
        count = call.listed.count_distinct() if call.sparse else linear.shape[0]
        rows = linear.new_empty(1, count, dtype=torch.int64) if call.sparse else None
        gradients = [linear.new_empty(count, 1), None]
        if table is not None:
            gradients[1] = table.new_empty(count, table.shape[1])
        grad_scores, grad_pooled, *_ = *map(readable, upstream), None
        source = _source(call, linear, table, totals)
        call.listed.backward(*source, grad_scores, grad_pooled, rows, *gradients, *_machine())
        if rows is not None:
            gradients = [
                None
                if values is None
                else torch.sparse_coo_tensor(
                    rows, values, whole.shape, check_invariants=False, is_coalesced=True
                )
                for values, whole in zip(gradients, (linear, table), strict=True)
            ]
        return None, upstream[0].sum(0, keepdim=True), *gradients


def _plain_gradients(
    call: Call, inputs: Sequence[Any], upstream: Sequence[Tensor]
) -> list[Tensor | None]:
    wanted = [getattr(tensor, "requires_grad", False) for tensor in inputs]
    leaves = [tensor for tensor, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
    with torch.enable_grad():
        live = [pair for pair in zip(call.plain(), upstream, strict=True) if pair[0].requires_grad]
    outputs, slopes = zip(*live, strict=True)
    found = iter(torch.autograd.grad(outputs, leaves, slopes, create_graph=torch.is_grad_enabled()))
    return [next(found) if is_wanted else None for is_wanted in wanted]
