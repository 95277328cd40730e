"""The adapter of the CUDA kernel."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch
from torch import Tensor

from iofm_ext.ops import native
from iofm_ext.ops.problem import Gradients, Outputs, Problem, accumulation_dtype, pair_count

MAX_TABLE_ROWS = 2**31 - 1

# The emulator in tests/cuda replaces these three and runs the rest as it is.
_DEVICE_TYPE = "cuda"


def _module() -> ModuleType:
    return native.load("_iofm_cuda")


@contextmanager
def _current(device: torch.device) -> Iterator[tuple[int, int]]:
    """Makes the device current, and gives its number and its current stream."""
    index = torch.cuda.current_device() if device.index is None else device.index
    with torch.cuda.device(index):
        yield index, torch.cuda.current_stream(index).cuda_stream


@functools.cache
def _why_not_on(device: torch.device) -> str | None:
    module = _module()
    with _current(device) as (index, _):
        try:
            module.check_device(index)
        except RuntimeError as error:
            return (
                f"{error}. It needs compute capability 7.5 or newer, a build for this GPU "
                "(TORCH_CUDA_ARCH_LIST) and a driver as new as the nvcc that built it"
            )
    return None


def why_unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    _module()
    if device.type != _DEVICE_TYPE:
        return "it takes CUDA tensors only"
    if device.type == "cuda" and not (torch.version.cuda and torch.cuda.is_available()):
        return "torch sees no NVIDIA GPU"
    return _why_not_on(device)


def state_bytes(problem: Problem) -> int:
    """The size of `State` in csrc/cuda/batch.cuh."""
    batch, fields, embed, hidden = problem.sizes
    pairs = pair_count(fields)
    rescores = problem.embeddings.dtype == torch.float32 and embed <= 16 and hidden <= 32
    numbers = pairs + 4 if rescores else 2 * pairs
    number = accumulation_dtype(problem.embeddings.dtype).itemsize
    return (batch + 15) // 16 * 16 * (numbers * number + pairs * 4 * ((hidden + 31) // 32))


def tf32_allowed() -> bool:
    # Once this has been set, reading `allow_tf32` raises.
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def _launch(name: str, problem: Problem, *arguments: object) -> None:
    embeddings = problem.embeddings
    if problem.index is not None and embeddings.shape[0] > MAX_TABLE_ROWS:
        raise ValueError(
            f"the CUDA kernel takes a table of up to {MAX_TABLE_ROWS} rows, "
            f"not {embeddings.shape[0]}"
        )
    allocate = functools.partial(embeddings.new_empty, dtype=torch.uint8)
    with _current(embeddings.device) as (index, stream):
        context = (index, stream, tf32_allowed(), allocate)
        getattr(_module(), name)(native.pack(problem), *arguments, context)


def forward(problem: Problem, outputs: Outputs) -> None:
    _launch("forward", problem, outputs)


def forward_part(problem: Problem, scores: Tensor) -> Tensor:
    masses = scores.new_empty(2, len(scores), dtype=accumulation_dtype(scores.dtype))
    _launch("forward_part", problem, len(problem.input_aware), scores, masses)
    return masses


def backward(problem: Problem, state: Tensor, grad_scores: Tensor) -> Gradients:
    gradients = native.empty_gradients(problem)
    _launch("backward", problem, state, grad_scores, gradients)
    return gradients
