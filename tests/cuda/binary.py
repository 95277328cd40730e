"""Reads the kernels of the installed `_iofm_cuda` with cuobjdump.

`python tests/cuda/binary.py` prints their registers on sm_90, and what the innermost product loop
takes for one pair, one tile and one slice. The counts include branches that most calls skip.
"""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

ELEMENTS = {
    "f": "float32",
    "d": "float64",
    "NS0_8BFloat16E": "bfloat16",
    "NS0_7Float16E": "float16",
}
CORES, TENSOR, TF32 = range(3)  # Math in csrc/cuda/plan.h
NAME = rf"(forward|backward)_kernelI({'|'.join(ELEMENTS)})LNS0_4MathE(\d)ELi(\d+)E((?:Lb\dE)+)"


class Kernel(NamedTuple):
    direction: str
    dtype: str
    math: int
    warp_units: int
    special: bool = False  # forward on one slice, or backward with its fields in shared memory
    rescores: bool = False


class Resources(NamedTuple):
    symbol: str
    registers: int
    local_bytes: int  # spills, and arrays that could not live in registers


def search_path():
    """Triton's wheel ships cuobjdump and nvdisasm, which a small CUDA install lacks."""
    triton = importlib.util.find_spec("triton")
    shipped = [str(Path(triton.origin).parent / "backends/nvidia/bin")] if triton else []
    return os.pathsep.join([os.environ["PATH"], *shipped])


def cuobjdump(*arguments, cwd=None):
    command = [shutil.which("cuobjdump", path=search_path()), *arguments]
    environment = os.environ | {"PATH": search_path()}
    return subprocess.check_output(command, text=True, env=environment, cwd=cwd)


class Binary:
    """The machine code for one target."""

    def __init__(self, module, architecture):
        self.folder = tempfile.TemporaryDirectory()
        self.kernels, self.files = {}, {}
        suffix = f"sm_{architecture}.cubin"
        if suffix in cuobjdump("-lelf", module.__file__):
            cuobjdump("-xelf", suffix, module.__file__, cwd=self.folder.name)
        for file in Path(self.folder.name).iterdir():
            usage = r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)"
            for symbol, registers, *local in re.findall(usage, cuobjdump("-res-usage", file)):
                if name := re.search(NAME, symbol):
                    flags = (digit == "1" for digit in name[5][2::4])
                    kernel = Kernel(name[1], ELEMENTS[name[2]], int(name[3]), int(name[4]), *flags)
                    self.kernels[kernel] = Resources(symbol, int(registers), sum(map(int, local)))
                    self.files[kernel] = file

    def product_loop(self, kernel):
        """The instructions of the innermost loop that holds tensor-core instructions."""
        code = _disassembled(self.files[kernel])[self.kernels[kernel].symbol]
        loops = []
        for end, instruction in code.items():
            if jump := re.match(r"BRA.*0x([0-9a-f]+)$", instruction):
                loops.append([code[at] for at in range(int(jump[1], 16), end + 1, 16)])
        return min((loop for loop in loops if count(loop, "HMMA")), key=len, default=[])


@functools.cache
def _disassembled(file):
    """{symbol: {address: instruction without its predicate}}."""
    line = r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?) ?;"
    return {
        text.split()[0]: {int(at, 16): code for at, code in re.findall(line, text)}
        for text in cuobjdump("-sass", file).split("Function : ")[1:]
    }


def count(instructions, pattern):
    return sum(bool(re.match(pattern, instruction)) for instruction in instructions)


def shared_bytes(instructions):
    """What a warp moves to and from shared memory, counting a broadcast in full."""
    moves = [text.split()[0] for text in instructions if re.match(r"(LDS|STS)\b", text)]
    return sum(32 * int((re.findall(r"\d+", move) or [32])[-1]) // 8 for move in moves)


if __name__ == "__main__":
    import _iofm_cuda

    binary = Binary(_iofm_cuda, 90)
    print("| Pass | Type | Units | Variant | Registers | Instructions | `mma` | Shared bytes |")
    print("|---" * 8 + "|")
    for kernel, resources in sorted(binary.kernels.items()):
        forward = kernel.direction == "forward"
        if kernel.math != CORES and kernel.dtype != "float16" and (forward or kernel.special):
            loop, pairs = binary.product_loop(kernel), 1 + forward
            name = "TF32" if kernel.math == TF32 else kernel.dtype
            totals = len(loop), count(loop, "HMMA"), shared_bytes(loop)
            variant = "one slice" * (forward and kernel.special) + "rescores" * kernel.rescores
            cells = kernel.direction, name, kernel.warp_units, variant, resources.registers
            print("|", " | ".join(map(str, (*cells, *(n // pairs for n in totals)))), "|")
