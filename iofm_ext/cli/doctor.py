"""`iofm doctor`. It fails if a backend that is there, or training on a GPU, gives wrong results."""

import importlib.util
import itertools
import platform
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import torch

from iofm_ext.ops import backends, native
from iofm_ext.ops.verify import Case, error_ratios
from iofm_ext.training.verify import TOLERANCE, weight_error
from iofm_ext.version import __version__

_CASES = (
    Case(batch=19, fields=6, embed=24, hidden=20, absent=0.2, dropout=0.25),
    Case(batch=33, fields=5, embed=16, hidden=16, absent=0.1, table_rows=12, values=True),
)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_EXTRAS = {"plot": ("matplotlib",), "onnx": ("onnx", "onnxscript", "onnxruntime")}


def run(arguments: Namespace) -> int:
    gpus = [torch.device("cuda", number) for number in range(torch.cuda.device_count())]
    print(f"iofm_ext {__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    print(f"CPU: {platform.machine()}, {torch.get_num_threads()} threads")
    for gpu in gpus:
        major, minor = torch.cuda.get_device_capability(gpu)
        print(f"{gpu}: {torch.cuda.get_device_name(gpu)}, sm_{major}{minor}")

    print("\nEach backend's scores and gradients, against the reference in float64:")
    passed = True
    for name in backends.KERNELS:
        devices = [torch.device("cpu")] if name == "cpu" else gpus
        if not devices:
            print(f"  {name:<10} unavailable: {_why_no_gpu(name)}")
        for device in devices:
            passed &= _check(name, device)
    print(f"  {'reference':<10} available: plain PyTorch, on any device")

    if gpus:
        print("\nA few training steps, against the CPU's weights:")
    for gpu in gpus:
        passed &= _check_training(gpu)

    print("\nExtras:")
    for extra, modules in _EXTRAS.items():
        missing = [module for module in modules if importlib.util.find_spec(module) is None]
        print(f"  {extra:<10} {'missing ' + ', '.join(missing) if missing else 'installed'}")
    return 0 if passed else 1


def _why_no_gpu(name: str) -> str:
    cause = "torch sees none" if torch.version.cuda else "this torch is built without CUDA"
    reason = f"it needs an NVIDIA GPU, and {cause}"
    try:
        if name == "cuda":  # a package is often built on one machine for another
            native.load("_iofm_cuda")
    except ImportError as error:
        return f"{reason}; also, {error}"
    return reason


def _check(name: str, device: torch.device) -> bool:
    if reason := backends.why_unavailable(name, device, torch.float32):
        print(f"  {name:<10} unavailable on {device}: {reason}")
        return True
    passed = True
    for dtype in _DTYPES:
        label = f"{name:<10} {str(dtype).removeprefix('torch.'):<8} on {device}"
        if reason := backends.why_unavailable(name, device, dtype):
            print(f"  {label}: unavailable: {reason}")
        else:
            passed &= _report(label, partial(_worst_result, name, device, dtype))
    return passed


def _worst_result(name: str, device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    found = [error_ratios(case, name, device, dtype) for case in _CASES]
    return max((ratio, result) for each in found for result, ratio in each.items())


def _check_training(gpu: torch.device) -> bool:
    if reason := backends.why_no_step_kernels(gpu):
        print(f"  on {gpu}, all but the op runs in plain PyTorch: {reason}")
    passed = True
    for sparse, graphed in itertools.product((False, True), repeat=2):
        label = f"{'sparse' if sparse else 'dense':<10} {'graphed' if graphed else 'eager':<8}"
        passed &= _report(f"{label} on {gpu}", partial(_weights, gpu, sparse, graphed))
    return passed


def _weights(gpu: torch.device, sparse: bool, graphed: bool) -> tuple[float, str]:
    return weight_error(gpu, sparse, graphed) / TOLERANCE, "a weight"


def _report(label: str, measure: Callable[[], tuple[float, str]]) -> bool:
    """`measure` gives an error as a share of the tolerance, and what has that error."""
    try:
        ratio, result = measure()
    except Exception as error:  # whatever it is, it is the finding, and the other checks go on
        print(f"  {label}: FAILED: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
        return False
    if ratio <= 1:
        print(f"  {label}: ok, within {ratio:.0%} of the tolerance")
    else:
        print(f"  {label}: FAILED: {result} is off by {ratio:.3g} times the tolerance")
    return ratio <= 1
