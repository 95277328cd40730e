"""Scoring on a GPU where some fields are alike in all samples, as the context is in ranking.

With those fields last, the pairs among them are the last pairs. They are scored for one sample, the
others for all, and the two softmaxes are joined. The CPU kernel finds such repeats by itself.
"""

import functools
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from iofm_ext.ops import backends
from iofm_ext.ops.launch import laid_out
from iofm_ext.ops.problem import GpuKernel, Problem, check, pair_count

FEWEST_SAVED_PRODUCTS = 2**32  # fewer take less time than the launches that this adds


def gains_from_sharing(problem: Problem, shared: Sequence[int]) -> bool:
    embeddings = problem.embeddings
    if not embeddings.is_cuda or torch.is_grad_enabled() or backends.is_traced((embeddings,)):
        return False
    check(problem)
    batch, fields, embed, hidden = problem.sizes
    if not set(shared) <= set(range(fields)):
        raise ValueError(f"shared_fields must lie in 0 to {fields - 1}, not {list(shared)}")
    count = len(set(shared))
    return (
        batch * pair_count(count) * embed * hidden >= FEWEST_SAVED_PRODUCTS
        and count < fields
        and embeddings.dtype is torch.float32
        and not (problem.dropout or torch.is_autocast_enabled("cuda"))
    )


@functools.lru_cache(16)
def _orders(fields: int, shared: frozenset[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """The fields with the shared ones last, and their pairs' numbers in the original order."""
    order = torch.tensor(sorted(range(fields), key=shared.__contains__), device="cpu")
    first, second = order[torch.triu_indices(fields, fields, 1, device="cpu")].sort(0).values
    return order.to(device), (first * (2 * fields - first - 3) // 2 + second - 1).to(device)


def score_sharing(problem: Problem, shared: Sequence[int], kernel_name: str) -> Tensor:
    check(problem, for_kernel=True)
    kernel, fields = cast(GpuKernel, backends.kernel(kernel_name)), problem.sizes[1]
    order, pairs = _orders(fields, frozenset(shared), problem.embeddings.device)
    embeddings = problem.embeddings.index_select(1, order)
    mask = None if problem.mask is None else problem.mask.index_select(1, order)
    input_aware, output_aware = (each.index_select(0, pairs) for each in problem[1:3])

    def part(slots: tuple[slice, slice], its_pairs: slice) -> tuple[Tensor, ...]:
        piece = problem._replace(
            embeddings=embeddings[slots],
            mask=None if mask is None else mask[slots],
            input_aware=input_aware[its_pairs],
            output_aware=output_aware[its_pairs],
        )
        scores = embeddings.new_empty(len(piece.embeddings))
        return scores, *kernel.forward_part(laid_out(piece), scores)

    count = len(set(shared))
    own, own_peak, own_mass = part((slice(None), slice(None)), slice(-pair_count(count)))
    once, peak, mass = part((slice(1), slice(-count, None)), slice(-pair_count(count), None))
    own_share = ((own_peak - peak) + (own_mass / mass).log()).sigmoid()
    return torch.where(own_mass == 0, once, once.lerp(own, own_share))
