"""Forward and backward as torch.library ops, so that torch.compile and torch.export see them.

Exported graphs call these directly, so they check their own arguments.
"""

from typing import Any

import torch
from torch import Tensor

from iofm_ext.ops import launch
from iofm_ext.ops.backends import kernel as kernel_named
from iofm_ext.ops.backends import resolve
from iofm_ext.ops.native import empty_gradients
from iofm_ext.ops.problem import TENSOR_FIELDS, Kernel, Problem, check, check_source, check_tensor

_PROBLEM = (
    "Tensor embeddings, Tensor input_aware, Tensor output_aware, Tensor weight, Tensor bias, "
    "Tensor projection, Tensor? mask, Tensor? index, Tensor? values, Tensor? seed, "
    "float temperature, float dropout, bool shared_dropout, str backend, bool sparse"
)
torch.library.define(
    "iofm::forward",
    f"({_PROBLEM}, bool return_pairs, bool save) -> (Tensor, Tensor, Tensor, Tensor)",
)
torch.library.define(
    "iofm::backward",
    f"({_PROBLEM}, Tensor state, Tensor grad_scores)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
forward_op = torch.ops.iofm.forward.default
backward_op = torch.ops.iofm.backward.default


def _checked_kernel(problem: Problem, backend: str) -> Kernel:
    check_source(problem.embeddings, problem.index)
    if (problem.values if problem.index is None else problem.mask) is not None:
        raise ValueError("values go with an index, and a mask goes without one")
    check(problem, for_kernel=True)
    name = resolve(backend, problem.embeddings.device, problem.embeddings.dtype)
    if name == "reference":
        raise RuntimeError(f"no fused kernel runs on {problem.embeddings.device}")
    return kernel_named(name)


@torch.library.impl("iofm::forward", "default")
def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    *fields, backend, _, return_pairs, save = arguments
    problem = Problem(*fields)
    kernel = _checked_kernel(problem, backend)
    return (*launch.forward(problem, kernel, return_pairs, save).without_none(),)


@torch.library.register_fake("iofm::forward")
def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    *fields, backend, _, return_pairs, save = arguments
    problem = Problem(*fields)
    kernel = _checked_kernel(problem, backend)
    return (*launch.empty_outputs(problem, kernel, return_pairs, save).without_none(),)


@torch.library.impl("iofm::backward", "default")
def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    *fields, backend, sparse, state, grad_scores = arguments
    problem = Problem(*fields)
    kernel = _checked_kernel(problem, backend)
    dtype, device = problem.embeddings.dtype, problem.embeddings.device
    check_tensor("grad_scores", grad_scores, problem.sizes[:1], dtype, device)
    if state.numel() == 0:  # a graph that was exported under no_grad kept nothing
        state = launch.forward(problem, kernel, False, True).state
    check_tensor("state", state, (launch.state_bytes(problem, kernel),), torch.uint8, device)
    return launch.backward(problem, kernel, sparse, state, grad_scores)


@torch.library.register_fake("iofm::backward")
def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    *fields, _, sparse, _, _ = arguments
    problem = Problem(*[x.contiguous() for x in fields[:6]], *fields[6:])
    return launch.input_gradients(problem, empty_gradients(problem), sparse)


def remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:TENSOR_FIELDS], output[3])
    ctx.options = inputs[TENSOR_FIELDS:-2]


def differentiate(
    ctx: Any, grad_scores: Tensor | None, *_: Any, op: Any = backward_op
) -> tuple[Tensor | None, ...]:
    *tensors, state = ctx.saved_tensors
    arguments = (*tensors, *ctx.options, state, grad_scores)
    gradients = () if grad_scores is None else op(*arguments)
    return (*gradients, *[None] * (len(arguments) - len(gradients)))


def refuse_second_derivative(ctx: Any, *_: Any) -> None:
    raise RuntimeError("the fused kernels have no second derivative; use backend='reference'")


torch.library.register_autograd("iofm::forward", differentiate, setup_context=remember)
torch.library.register_autograd("iofm::backward", refuse_second_derivative)
