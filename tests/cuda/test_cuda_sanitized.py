"""The emulator under AddressSanitizer and UBSan, and proof that it notices faults."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from emulation import CSRC, ORDERS, ROOT, SANITIZED, T4, build, emulate, needs_emulator

from iofm_ext.ops.verify import Case, error_ratios

pytestmark = [pytest.mark.emulated, needs_emulator]
MATRIX = Path(__file__).with_name("test_cuda_matrix.py")


def run_sanitized(module, selection):
    """AddressSanitizer must be loaded first, so this takes a new process."""
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not Path(libraries[0]).is_absolute():
        pytest.skip("this g++ has no AddressSanitizer")
    environment = {
        "IOFM_EMULATOR": str(module()),
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:max_redzone=2048:redzone=128",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qxs",
        "-pno:cacheprovider",
        MATRIX,
        "-k",
        selection,
    ]
    return subprocess.run(
        command, env=os.environ | environment, cwd=ROOT, capture_output=True, text=True
    )


def planted(folder, file, right, wrong):
    """A copy of the source with one change."""
    source = shutil.copytree(CSRC, folder / "csrc")
    text = (source / "cuda" / file).read_text()
    assert text.count(right) == 1
    (source / "cuda" / file).write_text(text.replace(right, wrong))
    return source


def test_the_matrix_is_clean():
    # One dtype of each size, on the card that takes most paths with it. Only sm_90 splits pairs.
    cases = "planner_paths or outputs_and_gradients"
    kept = "sm_86 and (float32 or bfloat16) or sm_75 and float64 or sm_90 and float32 and outputs"
    selection = f"TestEmulated and not Once and (not ({cases}) or {kept}) or without_a_neighbour"
    run = run_sanitized(lambda: build(SANITIZED), selection)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-6000:]


def test_a_planted_out_of_bounds_read_is_caught(tmp_path):
    # Without the bound, dy is read past the batch, for samples whose gradients are all 0 anyway.
    source = planted(
        tmp_path, "backward_slice.cuh", "return sample < problem.batch ?", "return true ?"
    )
    run = run_sanitized(lambda: build(SANITIZED, source), "sm_90 and odd-sizes-float64")
    assert run.returncode != 0
    assert "heap-buffer-overflow" in run.stderr
    assert "backward_slice.cuh" in run.stderr


@pytest.mark.parametrize(
    ("file", "barrier"),
    [
        ("forward.cuh", "__syncthreads();  // every thread's softmax is complete"),
        ("backward.cuh", "__syncthreads();  // the next step gives these fields"),
    ],
    ids=["forward", "backward"],
)
def test_a_planted_missing_barrier_is_caught(tmp_path, file, barrier):
    module = build(float64_source=planted(tmp_path, file, barrier, "//"))
    errors = []
    for order in ORDERS:
        with emulate(T4._replace(multiprocessors=1, order=order), module):
            errors += error_ratios(Case(17, 9, 16, 32), "cuda", "cpu", torch.float64).values()
    assert max(errors) > 1
