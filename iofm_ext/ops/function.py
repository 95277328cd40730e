"""The autograd.Function over every kernel.

Eager calls go straight to the kernel, because torch's dispatcher costs more than a small batch's
arithmetic. Whatever traces or intercepts ops gets those of library.py instead.
"""

from typing import Any

import torch
from torch import Tensor

from iofm_ext.ops import backends, launch, library
from iofm_ext.ops.library import backward_op, forward_op
from iofm_ext.ops.problem import TENSOR_FIELDS, Problem, check
from iofm_ext.ops.torch_private import is_transformed


def _any_requires_grad(tensors: tuple[Any, ...]) -> bool:
    for tensor in tensors:  # noqa: SIM110 (a generator costs a hundredth of a small call)
        if getattr(tensor, "requires_grad", False):
            return True
    return False


class FusedInteraction(torch.autograd.Function):
    """Takes (problem, kernel, backend, sparse, return_pairs) and the problem's six inputs."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *_: Tensor) -> tuple[Tensor, ...]:
        problem, kernel, backend, sparse, return_pairs = call
        scores, attention, pair_scores, state = launch.forward(problem, kernel, return_pairs, True)
        ctx.save_for_backward(*problem[:TENSOR_FIELDS], state)
        ctx.options = (problem[TENSOR_FIELDS:], kernel, backend, sparse)
        if not return_pairs:
            return (scores,)
        ctx.mark_non_differentiable(attention, pair_scores)
        return scores, attention, pair_scores

    @staticmethod
    def backward(ctx: Any, grad_scores: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, state = ctx.saved_tensors
        numbers, kernel, backend, sparse = ctx.options
        problem = Problem(*tensors, *numbers)
        # Under create_graph the op leaves a node that refuses a second derivative.
        if torch.is_grad_enabled() or backends.is_traced((grad_scores,)):
            return None, *backward_op(*problem, backend, sparse, state, grad_scores)
        return None, *launch.backward(problem, kernel, sparse, state, grad_scores)


class _Transformable(torch.autograd.Function):
    """The op and its registered backward, in the form that torch.func asks for."""

    generate_vmap_rule = True
    setup_context = staticmethod(library.remember)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return forward_op(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return library.differentiate(ctx, *grads, op=_TransformableBackward.apply)


class _TransformableBackward(torch.autograd.Function):
    generate_vmap_rule = True
    backward = staticmethod(library.refuse_second_derivative)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return backward_op(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass


def fused_interaction(
    problem: Problem, backend: str, resolved: str, sparse: bool, return_pairs: bool
) -> tuple[Tensor, ...]:
    """y, then a and s if asked for. State is kept only when a backward can follow.

    `resolved` names the kernel. A traced graph keeps `backend`, for it may move to another device.
    """
    inputs = problem[:6]
    save = torch.is_grad_enabled() and _any_requires_grad(inputs)
    if backends.has_tangents((*inputs, problem.values)):  # an op would drop one without a word
        raise NotImplementedError("the fused kernels have no jvp; use backend='reference'")
    if backends.is_traced(problem[:TENSOR_FIELDS]):
        transformed = save and not torch.compiler.is_compiling() and is_transformed()
        op = _Transformable.apply if transformed else forward_op
        return op(*problem, backend, sparse, return_pairs, save)
    check(problem, for_kernel=True)
    kernel = backends.kernel(resolved)
    if save:
        return FusedInteraction.apply((problem, kernel, backend, sparse, return_pairs), *inputs)
    return launch.forward(problem, kernel, return_pairs, False)
