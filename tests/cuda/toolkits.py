"""Builds the CUDA module with each nvcc, as `pip install .` would, and imports it.

    python tests/cuda/toolkits.py NVCC...

It needs no GPU, only setuptools, pybind11, CMake and ninja, and installs nothing.
"""

import contextlib
import io
import os
import re
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from setuptools.errors import CompileError

build_module = runpy.run_path(str(Path(__file__).parents[2] / "setup.py"))["build_module"]


def check(nvcc: str) -> bool:
    os.environ["CUDACXX"] = os.path.abspath(nvcc) if os.sep in nvcc else nvcc
    log, start = io.StringIO(), time.monotonic()
    try:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(log):
            module = build_module("cuda", Path(folder))
            # -S hides an installed module.
            command = [sys.executable, "-S", "-c", "import _iofm_cuda"]
            subprocess.run(command, cwd=module.parent, check=True)
    except (CompileError, subprocess.CalledProcessError) as error:
        print(log.getvalue(), file=sys.stderr)
        print(f"{nvcc}: FAILED: {error}", flush=True)
        return False
    versions = re.findall(r"CUDA compiler identification is (.*)", log.getvalue())[0]
    print(f"{nvcc}: ok in {time.monotonic() - start:.0f} s, {versions}", flush=True)
    return True


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    passed = [check(nvcc) for nvcc in sys.argv[1:]]
    sys.exit(0 if all(passed) else 1)
