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
    double = problem.embeddings.dtype is torch.float64
    fixed, per_pack, per_kept_pack, most_kept_packs = _state_size(int(hidden), 8 if double else 4)
    packs = (batch + 15) // 16 * pair_count(fields)
    smaller = min if type(packs) is int else torch.sym_min  # which is slow
    return fixed + per_pack * packs + per_kept_pack * smaller(packs, most_kept_packs)


def _widened(problem: Problem) -> Problem:
    """The kernel takes 16-bit numbers as float32, but for dense embeddings of bfloat16."""
    embeddings = problem.embeddings
    if embeddings.dtype is not torch.bfloat16 or problem.index is not None:
        embeddings = embeddings.float()
    rest = (
        x.float() if isinstance(x, Tensor) and x.is_floating_point() else x for x in problem[1:]
    )
    return Problem._make((embeddings, *rest))


def forward(problem: Problem, outputs: Outputs) -> None:
    scores = outputs.scores
    if scores.element_size() == 2:
        problem = _widened(problem)
        outputs = outputs._replace(scores=torch.empty_like(scores, dtype=torch.float32))
    _module.forward(native.pack(problem), outputs, instruction_set, torch.get_num_threads())
    if outputs.scores is not scores:
        scores.copy_(outputs.scores)


def backward(problem: Problem, state: Tensor, grad_scores: Tensor) -> Gradients:
    if problem.embeddings.element_size() == 2:
        problem, grad_scores = _widened(problem), grad_scores.float()
    gradients = native.empty_gradients(problem)
    rows = None if problem.index is None else problem.index.new_empty(problem.index.numel())
    threads = torch.get_num_threads()
    row_count = _module.backward(
        native.pack(problem), state, grad_scores, rows, gradients, instruction_set, threads
    )
    if rows is None:
        return gradients
    summed = gradients.embeddings.resize_(row_count, problem.embeddings.shape[1])
    return Gradients(summed, *gradients[1:6], rows.resize_(row_count))
