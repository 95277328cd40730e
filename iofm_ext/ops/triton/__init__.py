"""The Triton backend: fused GPU kernels that need no nvcc. It implements `problem.GpuKernel`.

The kernels for the rest of a GPU step, which serve the CUDA backend too, are in `step`.
"""

import torch
import triton
from torch.torch_version import TorchVersion

if TorchVersion(triton.__version__) < "3.6":
    raise ImportError(
        f"the kernels need Triton 3.6 or newer, and {triton.__version__} is installed"
    )

from iofm_ext.ops.triton import runtime
from iofm_ext.ops.triton.launch import backward, forward, forward_part
from iofm_ext.ops.triton.state import state_bytes

__all__ = ["backward", "forward", "forward_part", "state_bytes", "why_unavailable"]


def why_unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    if reason := runtime.why_not_on(device):
        return reason
    if dtype == torch.float64:
        return "the Triton kernels take float32, bfloat16 and float16, not float64"
    if 100 <= runtime.card(device).capability < 120 and TorchVersion(triton.__version__) < "3.9":
        # https://github.com/triton-lang/triton/issues/10821
        return "on this card, Triton before 3.9 miscompiles products that share an accumulator"
    return None
