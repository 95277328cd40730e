"""Whether Triton runs on a device, and the one way in which its kernels are launched."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from iofm_ext.ops.triton.numerics import INTERPRETED


class Card(NamedTuple):
    processors: int
    capability: int  # 90 for sm_90


@functools.cache
def card(device: torch.device) -> Card:
    if device.type == "cpu":
        return Card(processors=1, capability=0)
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, 10 * properties.major + properties.minor)


@triton.jit
def _nothing() -> None:
    pass


@functools.cache
def why_not_on(device: torch.device) -> str | None:
    if device.type == "cpu" and INTERPRETED:
        return None
    if device.type != "cuda":
        return "it needs an NVIDIA GPU, or TRITON_INTERPRET=1 to be interpreted slowly on a CPU"
    if torch.version.hip is not None:
        return "it needs an NVIDIA GPU, and this torch is built for ROCm"
    if card(device).capability < 80:
        return f"Triton needs sm_80 or newer, and this card is sm_{card(device).capability}"
    try:  # A launch needs a C compiler, Python's headers, and a driver that takes Triton's code.
        with torch.cuda.device(device):
            _nothing[(1,)](enable_fp_fusion=True)
    except Exception as error:
        return f"Triton cannot launch a kernel: {' '.join(str(error).split())[:300]}"
    return None


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """On the current stream of the first tensor's device. An empty grid launches nothing."""
    first: Any = arguments
    while not isinstance(first, Tensor):
        first = first[0]
    if all(grid):
        with torch.cuda.device_of(first):
            # Fusion is not the default of every Triton release.
            kernel[grid](*arguments, enable_fp_fusion=True, **options)


def constants(numbers: Iterable[int]) -> tuple[tl.constexpr, ...]:
    """An argument whose items are each known at compile time."""
    return tuple(map(tl.constexpr, numbers))


# Triton's own versions of these are slow to call from Python.


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def power_of_two(size: int, most: int) -> int:
    """The first that holds `size`, or `most`."""
    return min(1 << max(size - 1, 0).bit_length(), most)
