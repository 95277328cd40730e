"""What nvcc made of the source. These tests read the installed module and need no GPU."""

import functools
import importlib.util
import itertools
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from binary import CORES, Binary, Kernel, count, search_path
from emulation import A100, CSRC, EMULATOR, H100, RTX_3090, T4, plans
from matrix import dtype_name
from op_shapes import FIVE_SHAPES

from iofm_ext.ops import native
from iofm_ext.ops.backends import why_unavailable
from iofm_ext.ops.problem import DTYPES, MAX_FIELDS, MAX_WIDTH

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
PRECISIONS = [*((dtype, False) for dtype in DTYPES), (torch.float32, True)]
WIDTHS = (1, 16, 17, 32, 33, 64, 65, 129, 256, 257, MAX_WIDTH)
FIELDS = (2, 3, 7, 10, 22, 32, 33, 39, 48, 64, 110, MAX_FIELDS)


def card_name(card):
    return f"sm_{card.architecture}"


@pytest.fixture
def module():
    if os.environ.get("IOFM_CUDA") == "0":
        pytest.skip("IOFM_CUDA=0 leaves the CUDA module out")
    return native.load("_iofm_cuda")


@functools.cache
def machine_code(module, card):
    if not shutil.which("cuobjdump", path=search_path()):
        pytest.skip("needs cuobjdump, from the CUDA toolkit or Triton's wheel")
    binary = Binary(module, card.architecture)
    if not binary.kernels and os.environ.get("TORCH_CUDA_ARCH_LIST"):
        pytest.skip(f"TORCH_CUDA_ARCH_LIST leaves out {card_name(card)}")
    return binary


def chosen_kernels(module, card, shapes, precisions):
    for shape, (dtype, tf32) in itertools.product(shapes, precisions):
        both = plans(module, card, dtype, shape, tf32)
        for direction, plan in zip(("forward", "backward"), both, strict=True):
            special = plan["one_slice" if direction == "forward" else "fields_in_shared"]
            special &= plan["math"] != CORES
            template = dtype_name(dtype), plan["math"], plan["warp_units"], special
            yield Kernel(direction, *template, plan.get("rescores", False)), plan


@needs_nvcc
@pytest.mark.parametrize("card", [T4, A100, RTX_3090, H100], ids=card_name)
def test_every_choice_is_compiled_and_fits_the_card(module, card):
    kernels = machine_code(module, card).kernels
    shapes = itertools.product((1, 4096, 2**31), FIELDS, WIDTHS, WIDTHS)
    chosen = set()
    for kernel, plan in chosen_kernels(module, card, shapes, PRECISIONS):
        chosen.add(kernel)
        assert plan["shared_bytes"] <= card.shared_bytes
        # Each quarter of a multiprocessor has 512 registers for each lane, handed out in eights.
        assert -(-plan["warps"] // 4) * -(-kernels[kernel].registers // 8) * 8 <= 512
    # The kernels that a target never runs are left empty.
    assert chosen == {kernel for kernel, resources in kernels.items() if resources.registers > 32}


@needs_nvcc
@pytest.mark.parametrize("card", [A100, RTX_3090, H100], ids=card_name)
def test_benchmark_kernels_spill_nothing_and_use_tensor_cores(module, card):
    binary = machine_code(module, card)
    precisions = [precision for precision in PRECISIONS if precision[0] != torch.float64]
    chosen = {
        kernel for kernel, _ in chosen_kernels(module, card, FIVE_SHAPES.values(), precisions)
    }
    assert not [kernel for kernel in chosen if binary.kernels[kernel].local_bytes]
    for kernel in chosen:
        if kernel.dtype != "float16":  # bfloat16's twin, and disassembly is slow
            loop = binary.product_loop(kernel)
            assert count(loop, "HMMA") > 0, kernel
            # On one slice, forward's loop also looks up its pairs' fields and their rows.
            scalars = 5 if kernel.direction == "forward" and kernel.special else 0
            assert 0 < count(loop, "LDS") <= count(loop, r"LDS\.(64|128)") + scalars, kernel
            assert count(loop, "ATOM|RED") == 0, kernel


@needs_nvcc
def test_the_module_loads_without_a_driver_and_says_what_it_needs(module):
    assert (
        why_unavailable("cuda", torch.device("cpu"), torch.float32) == "it takes CUDA tensors only"
    )
    if not torch.cuda.is_available():
        assert "no NVIDIA GPU" in why_unavailable("cuda", torch.device("cuda"), torch.float32)


@needs_nvcc
@pytest.mark.emulated
def test_the_emulators_layouts_are_cutes(tmp_path):
    cutlass = importlib.util.find_spec("cutlass_library")
    if cutlass is None:
        pytest.skip("needs the nvidia-cutlass package")
    headers = Path(cutlass.origin).parent / "source" / "include"
    program = tmp_path / "check"
    source = EMULATOR / "check_layouts.cpp"
    subprocess.run(["nvcc", "-std=c++17", f"-I{headers}", source, "-o", program], check=True)
    # Three mma shapes with 10, 16 and 16 values a lane, and 4 for the transposition.
    assert subprocess.run([program], capture_output=True, text=True).stdout == f"{32 * 46}\n"


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake")
@pytest.mark.parametrize(
    ("wanted", "targets"),
    [
        ("", "sm_75 sm_80 compute_80 sm_86 sm_90"),
        ("8.6", "sm_86"),
        ("7.5+PTX;9.0a", "sm_75 compute_75 sm_90"),
        ("6.0 7.0 8.9+PTX 12.0", "sm_89 compute_80"),
        ("Ampere", "sm_80 sm_86 compute_80"),
        ("7.0", ""),
    ],
)
def test_targets_follow_torch_cuda_arch_list(tmp_path, wanted, targets):
    script = tmp_path / "flags.cmake"
    script.write_text(
        f'cmake_policy(VERSION 3.24)\ninclude("{CSRC}/cuda/targets.cmake")\n'
        f'iofm_cuda_target_flags("{wanted}" "sm_70 sm_75 sm_80 sm_86 sm_89 sm_90" flags)\n'
        'message(STATUS "${flags}")'
    )
    flags = subprocess.check_output(["cmake", "-P", script], text=True)
    assert re.findall(r",code=(\w+)", flags) == targets.split()
