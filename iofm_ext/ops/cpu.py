"""The adapter of the C++ kernel."""

import functools
import os

import torch
from torch import Tensor

from iofm_ext.ops import native
from iofm_ext.ops.problem import Gradients, Outputs, Problem, pair_count

_module = native.load("_iofm_cpu")

INSTRUCTION_SETS: list[str] = _module.instruction_sets()  # that this machine has, best first
instruction_set = os.environ.get("IOFM_CPU_ISA", INSTRUCTION_SETS[0])


def why_unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    return None if device.type == "cpu" else "it takes CPU tensors only"


_state_size = functools.cache(_module.state_size)


def state_bytes(problem: Problem) -> int:
    """See StateSize in csrc/cpu/state.h."""
    batch, fields, _, hidden = problem.sizes
    number = 8 if problem.embeddings.dtype == torch.float64 else 4
    fixed, per_pack, per_kept_pack, most_kept_packs = _state_size(int(hidden), number)
    packs = (batch + 15) // 16 * pair_count(fields)
    return fixed + per_pack * packs + per_kept_pack * torch.sym_min(packs, most_kept_packs)


def _widened(problem: Problem) -> Problem:
    """The kernel computes bfloat16 and float16 in float32."""
    if problem.embeddings.element_size() > 2:
        return problem
    return Problem._make(
        item.float() if isinstance(item, Tensor) and item.is_floating_point() else item
        for item in problem
    )


def forward(problem: Problem, outputs: Outputs) -> None:
    wide = _widened(problem)
    scores = outputs.scores if wide is problem else wide.embeddings.new_empty(len(outputs.scores))
    addresses = native.addresses((scores, *outputs[1:]))
    _module.forward(native.pack(wide), addresses, instruction_set, torch.get_num_threads())
    if wide is not problem:
        outputs.scores.copy_(scores)


def backward(problem: Problem, state: Tensor, grad_scores: Tensor) -> Gradients:
    wide = _widened(problem)
    if wide is not problem:
        grad_scores = grad_scores.float()
    gradients = native.empty_gradients(wide)
    rows = None if problem.index is None else problem.index.new_empty(problem.index.numel())
    row_count = _module.backward(
        native.pack(wide),
        *native.addresses((state, grad_scores, rows)),
        native.addresses(gradients[:6]),
        instruction_set,
        torch.get_num_threads(),
    )
    if rows is None:
        return gradients
    summed = gradients.embeddings.resize_(row_count, problem.embeddings.shape[1])
    return Gradients(summed, *gradients[1:6], rows.resize_(row_count))
