"""One small matrix times several others, as in I = T Ibar and O = T Obar.

They are too small for their arithmetic to count. This takes one launch each way, and cuBLAS seven.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Block

from iofm_ext.ops.triton.runtime import ceil_div, constants, launch, power_of_two

_COLUMNS = tl.constexpr(16)
_ELEMENTS = tl.constexpr(4096)  # of a program's [inner, rows, columns]


@triton.jit
def _multiply(jobs: Block, INNER: tl.constexpr) -> None:
    """Job `program_id(1)` is a sum of products. A program owns a tile of its result."""
    for number in tl.static_range(len(jobs)):
        if tl.program_id(1) == number:
            _multiply_tile(*jobs[number], INNER[number])


@triton.jit
def _multiply_tile(
    out: Block, height: Block, width: Block, depth: Block, terms: Block, INNER: tl.constexpr
) -> None:
    ROWS: tl.constexpr = _ELEMENTS // (INNER * _COLUMNS)
    across = tl.cdiv(width, _COLUMNS)
    top = tl.program_id(0) // across * ROWS
    if top < height:
        rows = (top + tl.arange(0, ROWS))[None, :, None]
        columns = (tl.program_id(0) % across * _COLUMNS + tl.arange(0, _COLUMNS))[None, None, :]
        total = tl.zeros([INNER, ROWS, _COLUMNS], tl.float32)
        for start in range(0, depth, INNER):
            inner = (start + tl.arange(0, INNER))[:, None, None]
            for term in tl.static_range(len(terms)):
                left, left_strides, right, right_strides = terms[term]
                left += rows * left_strides[0] + inner * left_strides[1]
                right += inner * right_strides[0] + columns * right_strides[1]
                factor = tl.load(left, (rows < height) & (inner < depth), 0.0)
                total += factor * tl.load(right, (inner < depth) & (columns < width), 0.0)
        inside = (rows < height) & (columns < width)
        tl.store(out + rows * width + columns, tl.sum(total, 0, keep_dims=True), inside)


def _sums_of_products(*sums: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, ...]:
    """For each list of equally shaped (left, right), the sum of left @ right."""
    if torch.is_grad_enabled():  # a second derivative needs torch's own ops
        return tuple(torch.stack([a @ b for a, b in terms]).sum(0) for terms in sums)
    jobs, inners, programs = [], [], 0
    for terms in sums:
        (height, depth), width = terms[0][0].shape, terms[0][1].shape[1]
        factors = tuple((a, a.stride(), b, b.stride()) for a, b in terms)
        jobs.append((terms[0][0].new_empty(height, width), height, width, depth, factors))
        inners.append(power_of_two(depth, _ELEMENTS.value // _COLUMNS.value))
        rows = _ELEMENTS.value // (inners[-1] * _COLUMNS.value)
        programs = max(programs, ceil_div(height, rows) * ceil_div(width, _COLUMNS.value))
    launch(_multiply, (programs, len(jobs)), tuple(jobs), INNER=constants(inners))
    return tuple(job[0] for job in jobs)


class Products(torch.autograd.Function):
    """`left @ right` for each of `rights`, which have one shape. All are float32."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, *rights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(left, *rights)
        return _sums_of_products(*([(left, right)] for right in rights))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        left, *rights = ctx.saved_tensors
        of_left = [(each, right.T) for each, right in zip(gradients, rights, strict=True)]
        return _sums_of_products(of_left, *([(left.T, each)] for each in gradients))
