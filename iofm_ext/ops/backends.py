"""Which kernels run a call."""

import functools
import importlib
import warnings
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from iofm_ext.ops.problem import Kernel
from iofm_ext.ops.torch_private import is_intercepted

KERNELS = ("cuda", "triton", "cpu")
BACKENDS = ("auto", *KERNELS, "reference")
_PREFERRED = {"cuda": ("cuda", "triton"), "cpu": ("cpu",)}
_PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None)}


@functools.cache
def kernel(name: str) -> Kernel:
    return cast(Kernel, importlib.import_module(f"iofm_ext.ops.{name}"))


def why_unavailable(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """None when the kernel `name` can take tensors of this device and dtype."""
    try:
        return kernel(name).why_unavailable(device, dtype)
    except ImportError as error:
        return str(error)


@functools.cache
def _warn_of_plain_pytorch(device: torch.device, dtype: torch.dtype) -> None:
    """Once, whether the op, the optimizer or the rest of a step is the first to lack its kernel."""
    reasons = {
        name: why_unavailable(name, device, dtype) for name in _PREFERRED.get(device.type, ())
    }
    causes = "; ".join(f"{name}: {reason}" for name, reason in reasons.items() if reason)
    warnings.warn(
        f"some fused kernels cannot take {dtype} on {device}, so slower plain PyTorch stands in "
        f"({causes or 'kernels exist for CPUs and NVIDIA GPUs'}). `iofm doctor` tells more.",
        stacklevel=2,
    )


@functools.cache
def _best_backend(device: torch.device, dtype: torch.dtype) -> str:
    for name in _PREFERRED.get(device.type, ()):
        if why_unavailable(name, device, dtype) is None:
            return name
    _warn_of_plain_pytorch(device, dtype)
    return "reference"


def why_no_step_kernels(device: torch.device) -> str | None:
    """Of the kernels around the op, such as the optimizers': C++ on a CPU, and Triton on a GPU."""
    try:
        if device.type == "cpu":
            return kernel("cpu").why_unavailable(device, torch.float32)
        return importlib.import_module("iofm_ext.ops.triton.runtime").why_not_on(device)
    except ImportError as error:
        return str(error)


@functools.cache
def has_step_kernels(device: torch.device) -> bool:
    if why_no_step_kernels(device) is None:
        return True
    _warn_of_plain_pytorch(device, torch.float32)
    return False


def resolve(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """A kernel's name or "reference". A backend asked for by name never falls back."""
    if backend == "auto":
        return _best_backend(device, dtype)
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    if backend != "reference" and (reason := why_unavailable(backend, device, dtype)):
        raise RuntimeError(f"backend {backend!r} cannot take {dtype} on {device}: {reason}")
    return backend


def is_traced(tensors: tuple[Any, ...]) -> bool:
    """Whether something follows torch's ops, and so would miss a kernel that is called directly."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or is_intercepted()
        or not _PLAIN_TYPES.issuperset(map(type, tensors))
    )


def has_tangents(tensors: tuple[Any, ...]) -> bool:
    return any(isinstance(t, Tensor) and forward_ad.unpack_dual(t)[1] is not None for t in tensors)


def fuses_on_gpu(*tensors: Tensor) -> bool:
    """Whether a Triton kernel takes the place of torch's ops on these tensors of one device."""
    return (
        tensors[0].is_cuda
        and not (is_traced(tensors) or has_tangents(tensors))
        and all(tensor.dtype is torch.float32 for tensor in tensors)
        and has_step_kernels(tensors[0].device)
    )


def fuses_on_cpu(first: Tensor, *others: Tensor | None) -> bool:
    """The same for a C++ kernel, which computes in the dtype of the first tensor."""
    tensors = (first, *others)
    return (
        first.is_cpu
        and not (is_traced(tensors) or has_tangents(tensors))
        and first.dtype in (torch.float32, torch.float64)
        and has_step_kernels(first.device)
    )
