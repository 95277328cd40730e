"""Running a kernel on a checked problem: memory layout, outputs, and the table's gradient."""

import warnings
from typing import Any

import torch
from torch import Tensor

from iofm_ext.ops.backends import fuses_on_gpu
from iofm_ext.ops.native import empty_gradients
from iofm_ext.ops.problem import (
    TENSOR_FIELDS,
    Gradients,
    Kernel,
    Outputs,
    Problem,
    accumulation_dtype,
    pair_count,
)


def _is_readable(tensor: Tensor) -> bool:
    """Whether its memory holds its numbers, in order. Autograd's lazy zeros have no memory."""
    address = tensor.data_ptr()
    return address > 0 and address % 16 == 0 and tensor.is_contiguous() and not tensor.is_neg()


def readable(tensor: Tensor) -> Tensor:
    return tensor if _is_readable(tensor) else tensor.new_empty(tensor.shape).copy_(tensor)


def laid_out(problem: Problem) -> Problem:
    tensors: Any = problem[:TENSOR_FIELDS]
    for tensor in tensors:
        if tensor is not None and not _is_readable(tensor):
            tensors = [None if tensor is None else readable(tensor) for tensor in tensors]
            return Problem(*tensors, *problem[TENSOR_FIELDS:])
    return problem


def _has_pairs(problem: Problem) -> bool:
    shape = (problem.embeddings if problem.index is None else problem.index).shape
    return shape[0] > 0 and shape[1] > 1


def state_bytes(problem: Problem, kernel: Kernel) -> int:
    return kernel.state_bytes(problem) if _has_pairs(problem) else 0


def empty_outputs(problem: Problem, kernel: Kernel, return_pairs: bool, save: bool) -> Outputs:
    batch, fields, _, _ = problem.sizes
    empty = problem.embeddings.new_empty
    attention = pair_scores = state = None
    if return_pairs:
        wide = accumulation_dtype(problem.embeddings.dtype)
        attention, pair_scores = (empty(batch, pair_count(fields), dtype=wide) for _ in range(2))
    if save:
        state = empty(state_bytes(problem, kernel), dtype=torch.uint8)
    return Outputs(empty(batch), attention, pair_scores, state)


def forward(problem: Problem, kernel: Kernel, return_pairs: bool, save: bool) -> Outputs:
    outputs = empty_outputs(problem, kernel, return_pairs, save)
    if _has_pairs(problem):
        kernel.forward(laid_out(problem), outputs)
    else:
        outputs.scores.zero_()
    return outputs


def backward(
    problem: Problem, kernel: Kernel, sparse: bool, state: Tensor, grad_scores: Tensor
) -> tuple[Tensor, ...]:
    problem = laid_out(problem)
    if _has_pairs(problem):
        gradients = kernel.backward(problem, readable(state), readable(grad_scores))
    else:
        gradients = Gradients(*(gradient.zero_() for gradient in empty_gradients(problem)[:6]))
    return input_gradients(problem, gradients, sparse)


def input_gradients(problem: Problem, gradients: Gradients, sparse: bool) -> tuple[Tensor, ...]:
    """A kernel's gradients in the dtype and shape of the six inputs."""
    dtype = problem.embeddings.dtype
    tensors: tuple[Tensor, ...] = gradients[:6]
    if dtype.itemsize == 2:
        tensors = tuple(gradient.to(dtype) for gradient in tensors)
    if problem.index is None:
        return tensors
    slots, *parameters = tensors
    return _table_gradient(problem, slots, gradients.rows, sparse), *parameters


def _table_gradient(problem: Problem, slots: Tensor, rows: Tensor | None, sparse: bool) -> Tensor:
    assert problem.index is not None
    shape, index = problem.embeddings.shape, problem.index
    if not sparse and fuses_on_gpu(slots):
        from iofm_ext.ops.triton.step.row_sums import Copies, sum_copies
        from iofm_ext.ops.triton.step.sorting import sort_rows

        order = sort_rows(index.T.flatten().contiguous(), shape[0])
        return sum_copies(Copies([slots]), order, shape[0], by_row=True)[0]
    if rows is None:  # absent slots hold zeros
        rows, slots = index.flatten().clamp(0, shape[0] - 1), slots.flatten(0, 1)
    if sparse:
        return torch.sparse_coo_tensor(rows.unsqueeze(0), slots, shape, check_invariants=False)
    if slots.is_cuda:  # this one sorts, where the other may use atomics, whose sums do not repeat
        sums = slots.new_zeros(shape, dtype=accumulation_dtype(slots.dtype))
        return sums.index_put_((rows,), slots.to(sums.dtype), accumulate=True).to(slots.dtype)
    return torch.ops.aten.embedding_dense_backward(slots, rows, shape[0], -1, False)


# Torch 2.11 warns of segfaults at its first sparse tensor, even one whose checks were declined.
with warnings.catch_warnings(action="ignore"):
    _zero = torch.zeros(1, dtype=torch.int64, device="cpu")
    torch.sparse_coo_tensor(_zero[None], _zero, (1,), check_invariants=False)
