"""Which backend runs a call."""

import functools
import importlib
import warnings
from typing import cast

import torch

from iofm_ext.ops.problem import Kernel

KERNELS = ("cuda", "triton", "cpu")
BACKENDS = ("auto", *KERNELS, "reference")
_PREFERRED = {"cuda": ("cuda", "triton"), "cpu": ("cpu",)}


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
def _best_backend(device: torch.device, dtype: torch.dtype) -> str:
    reasons = []
    for name in _PREFERRED.get(device.type, ()):
        reason = why_unavailable(name, device, dtype)
        if reason is None:
            return name
        reasons.append(f"{name}: {reason}")
    advice = "; ".join(reasons) or "kernels exist for CPUs and NVIDIA GPUs"
    warnings.warn(
        f"no fused kernel takes {dtype} on {device}, so the slower PyTorch reference runs "
        f"({advice}). `iofm doctor` tells more.",
        stacklevel=2,
    )
    return "reference"


def resolve(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """A kernel's name or "reference". A backend asked for by name never falls back."""
    if backend == "auto":
        return _best_backend(device, dtype)
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")
    if backend != "reference" and (reason := why_unavailable(backend, device, dtype)):
        raise RuntimeError(f"backend {backend!r} cannot take {dtype} on {device}: {reason}")
    return backend


# What torch.compiler.assume_constant_result sets; calling it would import the whole compiler.
resolve._dynamo_marked_constant = True  # type: ignore[attr-defined]
