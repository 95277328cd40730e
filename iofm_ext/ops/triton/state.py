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
    bits: Tensor
    pair_scores: Tensor  # and this one also where backward computes s again

    @property
    def saved(self) -> tuple[Tensor, ...]:
        return self[-3:] if self.pair_scores.numel() else self[-3:-1]


def padded_sizes(problem: Problem) -> Padded:
    batch, _, embed, hidden = problem.sizes
    return Padded(round_up(batch, 16), round_up(embed, 16), padded_height(embed, hidden))


def rescores(problem: Problem) -> bool:
    """Whether backward computes s again, so that forward need not save it.

    That takes programs which see every column, and products which were not rounded to 16 bits. It
    costs instructions, so it is kept for where s would be larger than the embeddings.
    """
    _, fields, embed, hidden = problem.sizes
    possible = problem.embeddings.dtype == torch.float32 and embed <= 16 and hidden <= 32
    return possible and len(problem.input_aware) > fields * embed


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
        (torch.int32, saved * padded.words),
        (torch.float32, 0 if rescores(problem) else saved),
    ]


def state_bytes(problem: Problem, save: bool = True) -> int:
    return sum(dtype.itemsize * length for dtype, length in _sections(problem, save))


def view_state(problem: Problem, buffer: Tensor, save: bool = True) -> State:
    sections = _sections(problem, save)
    pieces = buffer.split_with_sizes([dtype.itemsize * length for dtype, length in sections])
    return State(*(piece.view(dtype) for piece, (dtype, _) in zip(pieces, sections, strict=True)))
