"""The layout of the buffer that forward works in and leaves for backward."""

from typing import NamedTuple

import torch
from torch import Tensor

from iofm_ext.ops.problem import Problem
from iofm_ext.ops.triton.runtime import ceil_div, round_up
from iofm_ext.ops.triton.tiles import padded_height


class Padded(NamedTuple):
    """Multiples of 16, so that every row of every array can be read as 16-byte vectors."""

    stride: int  # B
    width: int  # k
    height: int  # t

    @property
    def words(self) -> int:
        return ceil_div(self.height, 32)


class State(NamedTuple):
    """Flat views of the buffer. The kernels' signatures give their shapes."""

    aware: Tensor
    layer: Tensor
    forward_weight: Tensor
    scaled_weight: Tensor
    scaled_parts: Tensor
    softmaxes: Tensor
    logits: Tensor  # these three are empty unless the pairs are saved
    pair_scores: Tensor
    bits: Tensor


def padded_sizes(problem: Problem) -> Padded:
    batch, _, embed, hidden = problem.sizes
    return Padded(round_up(batch, 16), round_up(embed, 16), padded_height(embed, hidden))


def _sections(problem: Problem, save: bool) -> list[tuple[torch.dtype, int]]:
    """Each view's dtype and length. The TF32 setting has no say: it may change before backward."""
    stride, width, height = padded = padded_sizes(problem)
    pairs, dtype = problem.input_aware.shape[0], problem.embeddings.dtype
    saved = pairs * stride if save else 0
    return [
        (torch.float32, pairs * 2 * width),
        (torch.float32, 2 * height),
        (dtype, (2 if dtype == torch.float32 else 1) * height * width),
        (torch.float32, height * width),
        (torch.bfloat16, 3 * height * width),
        (torch.float32, 4 * stride),
        (torch.float32, saved),
        (torch.float32, saved),
        (torch.int32, saved * padded.words),
    ]


def state_bytes(problem: Problem, save: bool = True) -> int:
    return sum(dtype.itemsize * length for dtype, length in _sections(problem, save))


def view_state(problem: Problem, buffer: Tensor, save: bool = True) -> State:
    sections = _sections(problem, save)
    pieces = buffer.split_with_sizes([dtype.itemsize * length for dtype, length in sections])
    return State(*(piece.view(dtype) for piece, (dtype, _) in zip(pieces, sections, strict=True)))
