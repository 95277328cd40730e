"""Builds `_iofm_cuda` for the CPU from the unchanged source, and routes the real adapter to it."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from iofm_ext.ops import cuda
from iofm_ext.ops.problem import DTYPES
from iofm_ext.version import __version__

ROOT = Path(__file__).parents[2]
CSRC = ROOT / "csrc"
EMULATOR = Path(__file__).parent / "emulator"
BUILDS = ROOT / "build" / "emulator"
DTYPE_NAMES = ("kFloat32", "kFloat64", "kBFloat16", "kFloat16")
ORDERS = ("forward", "reversed", "shuffled")

FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing")
PLAIN = ("-Og",)
# AddressSanitizer does not know the fibers' stacks; UBSan's bounds check covers arrays there.
SANITIZED = (
    *("-Og", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
    *("--param=asan-stack=0", "-fno-sanitize=null,object-size,pointer-overflow,vptr"),
)

needs_emulator = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("g++"),
    reason="the CUDA emulator needs g++ on x86-64 Linux",
)


class Card(NamedTuple):
    architecture: int
    multiprocessors: int
    shared_bytes: int
    order: str = "forward"  # in which blocks, warps and lanes take their turns

    def __str__(self):
        return f"sm_{self.architecture}-{self.order}"


T4 = Card(75, 40, 64 * 1024)
A100 = Card(80, 108, 163 * 1024)
RTX_3090 = Card(86, 82, 99 * 1024)
H100 = Card(90, 132, 227 * 1024)


def plans(module, card, dtype, shape, tf32=False):
    """What forward and backward would do with B, m, k and t."""
    return module.plans(DTYPES.index(dtype), *shape, *card[1:3], card.architecture >= 80, tf32)


def cached(name, key, command):
    """Runs the compiler, unless an earlier test or run has made the same file."""
    output = BUILDS / hashlib.sha256(key).hexdigest()[:20] / name
    if not output.exists():
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
            subprocess.run([*command, "-o", f"{scratch}/{name}"], check=True)
            os.replace(f"{scratch}/{name}", output)
    return output


def _compile(source, flags, csrc=CSRC):
    command = ["g++", *FLAGS, *flags, f"-I{EMULATOR}", f"-I{csrc}", "-xc++", source]
    text = subprocess.run([*command, "-E", "-P"], check=True, stdout=subprocess.PIPE).stdout
    return cached("object.o", repr((FLAGS, flags)).encode() + text, [*command, "-c"])


@functools.cache
def _kernels(dtype, flags, csrc=CSRC):
    return _compile(csrc / "cuda/kernels.cu", (*flags, f"-DIOFM_DTYPE={dtype}"), csrc)


@functools.cache
def _host_objects():
    includes = (pytest.importorskip("pybind11").get_include(), sysconfig.get_path("include"))
    bindings = (f'-DIOFM_VERSION="{__version__}"', *(f"-I{folder}" for folder in includes))
    return (
        _compile(CSRC / "cuda/module.cpp", bindings),
        _compile(CSRC / "cuda/plan.cpp", PLAIN),
        _compile(CSRC / "cuda/device.cu", ()),
        _compile(EMULATOR / "machine.cpp", ("-O2", "-fcf-protection=none", "-Dlaunch=run_launch")),
        _compile(EMULATOR / "observer.cpp", ()),
        _compile(EMULATOR / "instructions.cpp", ("-O3", "-mf16c")),
    )


def build(flags=PLAIN, float64_source=CSRC):
    """The module's path. A planted fault rebuilds only the float64 kernels, from a changed copy."""
    sources = [float64_source if dtype == "kFloat64" else CSRC for dtype in DTYPE_NAMES]
    # float16 goes to the same addresses as bfloat16, and sanitizers are slow to compile.
    each_flags = [PLAIN if dtype == "kFloat16" else flags for dtype in DTYPE_NAMES]
    objects = [*_host_objects(), *map(_kernels, DTYPE_NAMES, each_flags, sources)]
    return cached("_iofm_cuda.so", repr(objects).encode(), ["g++", "-shared", *flags, *objects])


@functools.cache
def load(path):
    spec = importlib.util.spec_from_file_location(f"emulated_{path.parent.name}._iofm_cuda", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def emulate(card, path=None):
    """Inside, `backend="cuda"` takes CPU tensors, and memory that nobody wrote holds NaN."""
    path = path or Path(os.environ.get("IOFM_EMULATOR") or build())
    module = load(path)
    index = ctypes.CDLL(path).add_card(*card[:3], ORDERS.index(card.order))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "_DEVICE_TYPE", "cpu")
        patch.setattr(cuda, "_module", lambda: module)
        patch.setattr(cuda, "_current", lambda device: contextlib.nullcontext((index, 0)))
        patch.setattr(cuda, "_why_not_on", cuda._why_not_on.__wrapped__)
        deterministic = torch.are_deterministic_algorithms_enabled()
        # This mode fills what torch.empty returns. Its public switch imports the whole compiler.
        torch._C._set_deterministic_algorithms(True)
        try:
            yield module
        finally:
            torch._C._set_deterministic_algorithms(deterministic)
