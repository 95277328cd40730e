"""A batch's loss and its gradient in one launch. training/step.py defines them in PyTorch."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as Block

from iofm_ext.ops.triton.numerics import widen
from iofm_ext.ops.triton.runtime import launch

_SAMPLES = tl.constexpr(4096)  # at a time


@triton.jit(do_not_specialize=["count"])
def _loss(
    scores: Block,
    labels: Block,
    weights: Block,
    slopes: Block,
    loss_sum: Block,
    scale: Block,
    count: Block,
    SQUARED: tl.constexpr,
) -> None:
    """One program, so that the sum has one order."""
    total = tl.zeros([_SAMPLES], tl.float32)
    for start in range(0, count, _SAMPLES):
        at = start + tl.arange(0, _SAMPLES)
        real = at < count
        score, label = widen(tl.load(scores + at, real, 0.0)), widen(tl.load(labels + at, real, 0))
        weight = real.to(tl.float32) if weights is None else widen(tl.load(weights + at, real, 0))
        if SQUARED:
            slope = score - label
            loss = slope * slope / 2
        else:
            odds = tl.exp(-tl.abs(score))
            slope = tl.where(score < 0, odds, 1.0) / (1 + odds) - label
            loss = tl.maximum(score, 0.0) - score * label + tl.log(1 + odds)
        total += weight * loss
        tl.store(slopes + at, scale * weight * slope, real)
    tl.store(loss_sum, tl.load(loss_sum) + tl.sum(total).to(tl.float64))


def add_loss(
    loss_sum: Tensor,
    squared: bool,
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    scale: float,
) -> Tensor:
    """Adds the summed loss to `loss_sum`, and returns `scale` times its gradient in the scores."""
    inputs = [x if x is None else x.contiguous() for x in (scores, labels, weights)]
    slopes = torch.empty_like(scores, memory_format=torch.contiguous_format)
    launch(_loss, (1,), *inputs, slopes, loss_sum, scale, len(scores), squared, num_warps=32)
    return slopes
