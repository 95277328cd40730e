"""The Triton backend: fused GPU kernels that need no nvcc. It implements `problem.Kernel`."""

import functools
from collections.abc import Iterator

import torch
import triton
from torch import Tensor
from torch.torch_version import TorchVersion

from iofm_ext.ops.cuda import tf32_allowed
from iofm_ext.ops.native import empty_gradients
from iofm_ext.ops.problem import Gradients, Outputs, Problem

if TorchVersion(triton.__version__) < "3.6":
    raise ImportError(
        f"the kernels need Triton 3.6 or newer, and {triton.__version__} is installed"
    )

from iofm_ext.ops.triton.launch import Launch, backward_launches, forward_launches
from iofm_ext.ops.triton.numerics import INTERPRETED
from iofm_ext.ops.triton.state import state_bytes
from iofm_ext.ops.triton.tiles import Card

__all__ = ["backward", "forward", "state_bytes", "why_unavailable"]


def why_unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype == torch.float64:
        return "the Triton kernels take float32, bfloat16 and float16, not float64"
    if device.type == "cpu" and INTERPRETED:
        return None
    if device.type != "cuda" or torch.version.hip is not None:
        return "it needs an NVIDIA GPU, or TRITON_INTERPRET=1 to be interpreted slowly on a CPU"
    if _card(device).capability < 80:
        return f"Triton needs sm_80 or newer, and this card is sm_{_card(device).capability}"
    if 100 <= _card(device).capability < 120 and TorchVersion(triton.__version__) < "3.9":
        # https://github.com/triton-lang/triton/issues/10821
        return "on this card, Triton before 3.9 miscompiles products that share an accumulator"
    return None


@functools.cache
def _card(device: torch.device) -> Card:
    if device.type == "cpu":
        return Card(processors=1, capability=0)
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, 10 * properties.major + properties.minor)


def _run(launches: Iterator[Launch], tensor: Tensor) -> None:
    with torch.cuda.device_of(tensor):  # Triton launches on the current device's current stream
        for kernel, grid, arguments, options in launches:
            kernel[grid](*arguments, **options)


def forward(problem: Problem, outputs: Outputs) -> None:
    card = _card(problem.embeddings.device)
    _run(
        forward_launches(problem, outputs.without_none(), card, tf32_allowed()), problem.embeddings
    )


def backward(problem: Problem, state: Tensor, grad_scores: Tensor) -> Gradients:
    gradients = empty_gradients(problem)
    card = _card(state.device)
    _run(
        backward_launches(problem, state, grad_scores, gradients, card, tf32_allowed()),
        state,
    )
    return gradients
