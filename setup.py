"""Builds the native modules with CMake and ninja. They do not link torch, so it is not needed."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

ROOT = Path(__file__).parent.resolve()


def build_module(device: str, folder: Path) -> Path:
    """Builds `_iofm_<device>` in `folder` and gives its file. Prints the log, even if it fails."""
    output = folder / "module"
    shutil.rmtree(output, ignore_errors=True)
    configure = [
        *("cmake", "--fresh", "-G", "Ninja", "-S", str(ROOT), "-B", str(folder)),
        f"-DIOFM_MODULE={device}",
        f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    english = os.environ | {"LC_ALL": "C"}  # for first_error
    for command in (configure, ["cmake", "--build", str(folder)]):
        run = subprocess.run(command, env=english, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        log = run.stdout.decode(errors="replace")
        print(log, end="", flush=True)
        if run.returncode:
            raise CompileError(textwrap.shorten(first_error(log), 160, placeholder=" ..."))
    return next(output.iterdir())


def first_error(log: str) -> str:
    """A compiler's first complaint, else CMake's, else the end of the log."""
    if cmake := re.search(r"^CMake Error.*?:\s(.*?)(^\S|\Z)", log, re.MULTILINE | re.DOTALL):
        log = re.sub(r"\n  (?=\S)", " ", cmake[1])  # CMake wraps lines, even those it quotes
    if compiler := re.search(r"[^/\n]*\b(error|fatal) *:.*", log):
        return compiler[0]
    return log if cmake else " ".join(log.splitlines()[-2:])


def cuda_module_or_stub(folder: Path) -> Path:
    """GPUs can do without the module, so a stub that raises the reason may take its place."""
    wanted = os.environ.get("IOFM_CUDA")
    reason = "IOFM_CUDA=0 was set"
    if wanted != "0":
        try:
            return build_module("cuda", folder)
        except CompileError as error:
            reason = str(error)
    message = f"_iofm_cuda is not built ({reason})"
    if wanted == "1":
        raise CompileError(f"{message}, and IOFM_CUDA=1 requires it")
    message += ": fix that and run `pip install .` in the source folder"
    print(message)
    stub = folder.with_name("_iofm_cuda.py")
    stub.write_text(f"raise ImportError({message!a})\n")
    return stub


class CMakeBuild(build_ext):
    def run(self) -> None:
        build = Path(self.build_temp).resolve()
        modules = build_module("cpu", build / "cpu"), cuda_module_or_stub(build / "cuda")
        target = Path(self.get_ext_fullpath("_iofm_cpu")).parent
        target.mkdir(parents=True, exist_ok=True)
        for stale in target.glob("_iofm_*"):
            stale.unlink()
        for module in modules:
            self.copy_file(str(module), str(target / module.name))


if __name__ == "__main__":
    extensions = [Extension(name, sources=[]) for name in ("_iofm_cpu", "_iofm_cuda")]
    setup(ext_modules=extensions, cmdclass={"build_ext": CMakeBuild})
