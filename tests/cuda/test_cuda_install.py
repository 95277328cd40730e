"""An nvcc that cannot build the module leaves an install that works, and says why."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from iofm_ext.ops import native

ROOT = Path(__file__).parents[2]
NVCC = shutil.which("nvcc")
needs_nvcc = pytest.mark.skipif(not NVCC, reason="needs nvcc")
pytestmark = pytest.mark.skipif(
    not (shutil.which("cmake") and shutil.which("ninja")), reason="needs cmake and ninja"
)


@pytest.fixture
def source(tmp_path):
    """The project, with an empty file for the CPU module, which is slow to compile."""
    for name in ("setup.py", "CMakeLists.txt"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    (tmp_path / "iofm_ext").mkdir()
    shutil.copy(ROOT / "iofm_ext/version.py", tmp_path / "iofm_ext")
    (tmp_path / "csrc/cpu/CMakeLists.txt").write_text(
        'file(WRITE "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/_iofm_cpu.so" "")'
    )
    return tmp_path


def build(source, **variables):
    defaults = {"IOFM_CUDA": "", "CUDACXX": NVCC or "", "TORCH_CUDA_ARCH_LIST": "8.0"}
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", "installed"]
    environment = os.environ | defaults | variables
    return subprocess.run(command, cwd=source, env=environment, capture_output=True, text=True)


@pytest.fixture
def reason(source, monkeypatch):
    """Builds, and gives what loading the CUDA module then raises."""

    def reason(**variables):
        run = build(source, **variables)
        assert run.returncode == 0, run.stdout + run.stderr
        assert sorted(os.listdir(source / "installed")) == ["_iofm_cpu.so", "_iofm_cuda.py"]
        monkeypatch.syspath_prepend(source / "installed")
        monkeypatch.delitem(sys.modules, "_iofm_cuda", raising=False)
        with pytest.raises(ImportError, match=r"^_iofm_cuda is not built .*pip install.*$") as info:
            native.load.__wrapped__("_iofm_cuda")
        return str(info.value)

    return reason


def test_skipping_replaces_an_earlier_module(source, reason):
    (source / "installed").mkdir()
    (source / "installed/_iofm_cuda.so").touch()
    assert "(IOFM_CUDA=0 was set)" in reason(IOFM_CUDA="0")


def test_no_nvcc(reason):
    assert "CUDACXX: missing-nvcc" in reason(CUDACXX="missing-nvcc")


@needs_nvcc
def test_a_rejected_host_compiler(reason):
    found = reason(NVCC_APPEND_FLAGS="-Xcompiler=-U__GNUC__,-D__GNUC__=99")
    assert re.search(r"\(host_config.h\S+ error: .* gcc versions later than \d+ are not", found)


@needs_nvcc
def test_an_old_nvcc(source, reason):
    nvcc = source / "nvcc"
    nvcc.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && echo "nvcc: NVIDIA (R) Cuda compiler driver V11.8.89" '
        f'|| exec "{NVCC}" "$@"\n'
    )
    nvcc.chmod(0o755)
    assert "(nvcc 11.8.89 is older than 12.0)" in reason(CUDACXX=str(nvcc))


@needs_nvcc
def test_no_usable_target(reason):
    assert "TORCH_CUDA_ARCH_LIST='7.0' names no GPU" in reason(TORCH_CUDA_ARCH_LIST="7.0")


@needs_nvcc
def test_an_error_in_the_source(source, reason):
    for name in ("module.cpp", "plan.cpp", "device.cu"):
        (source / "csrc/cuda" / name).write_text("")
    (source / "csrc/cuda/kernels.cu").write_text("int number = unknown;\n")
    assert '(kernels.cu(1): error: identifier "unknown" is undefined)' in reason()


def test_iofm_cuda_1_makes_it_an_error(source):
    run = build(source, IOFM_CUDA="1", CUDACXX="missing-nvcc")
    assert run.returncode != 0
    assert "missing-nvcc" in run.stderr
    assert "IOFM_CUDA=1 requires it" in run.stderr


def test_the_cpu_module_is_always_required(source):
    (source / "csrc/cpu/CMakeLists.txt").write_text('message(FATAL_ERROR "no OpenMP")')
    run = build(source)
    assert run.returncode != 0
    assert "no OpenMP" in run.stderr


def test_the_toolkits_script_tries_every_nvcc_and_fails():
    command = [sys.executable, ROOT / "tests/cuda/toolkits.py", "missing-1", "missing-2"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 1
    verdicts = [line.split(": ")[:2] for line in run.stdout.splitlines()]
    assert verdicts == [["missing-1", "FAILED"], ["missing-2", "FAILED"]]
