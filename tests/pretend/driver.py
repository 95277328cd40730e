"""Builds and loads libcuda.c, and reads the launches that it receives."""

import ctypes
import functools
import re
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import emulation
import triton
from torch import Tensor

_SOURCE = Path(__file__).with_name("libcuda.c")
_HEADERS = Path(triton.__file__).parent / "backends/nvidia/include"
_Pointers = ctypes.POINTER(ctypes.c_void_p)
_Observer = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_size_t] * 6, _Pointers)
_C_TYPES = {
    "fp32": ctypes.c_float,
    "fp64": ctypes.c_double,
    "u1": ctypes.c_bool,
    **{f"i{bits}": getattr(ctypes, f"c_int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": getattr(ctypes, f"c_uint{bits}") for bits in (8, 16, 32, 64)},
}


class Launch(NamedTuple):
    name: str
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    stream: int
    arguments: list[int | float]
    given: list[int | float]  # what Python passed for those: addresses and numbers
    compiled: Any  # Triton's CompiledKernel


@functools.cache
def _library():
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{_HEADERS}", _SOURCE]
    path = emulation.cached("libcuda.so.1", _SOURCE.read_bytes() + bytes(_HEADERS), command)
    return path, ctypes.CDLL(path)  # whoever asks for that name from now on gets this one


def install(patch, runtime):
    path, library = _library()
    patch.setenv("TRITON_LIBCUDA_PATH", str(path.parent))
    for number, card in enumerate(runtime.cards):
        library.describe_card(number, *card[:3])


def _passed(kind, value):
    """The C type and value of each argument that is not compiled in."""
    if isinstance(kind, tuple):
        return [item for pair in zip(kind, value, strict=True) for item in _passed(*pair)]
    if kind == "constexpr":
        return []
    if isinstance(value, Tensor):
        return [(ctypes.c_uint64, value.data_ptr())]
    return [(_C_TYPES[kind], value)]


@contextmanager
def receiving(compiled, arguments):
    """Gives a list that fills with the launches of a kernel, which was given `arguments`."""
    signature = compiled.src.signature
    passed = _passed(tuple(signature.values()), [arguments[name] for name in signature])
    # The launcher and the machine code must agree. Triton appends two scratch pointers.
    entry = re.search(r"\.entry [^)]*", compiled.asm["ptx"])[0]
    widths = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", entry)]
    assert widths == [ctypes.sizeof(kind) for kind, _ in passed] + [8, 8], entry
    launches = []

    def observe(name, x, y, z, threads, shared_bytes, stream, pointers):
        values = [kind.from_address(pointers[at]).value for at, (kind, _) in enumerate(passed)]
        configuration = name.decode(), (x, y, z), threads, shared_bytes, stream
        launches.append(Launch(*configuration, values, [value for _, value in passed], compiled))

    library, observer = _library()[1], _Observer(observe)
    library.observe_launches(observer)
    try:
        yield launches
    finally:
        library.observe_launches(None)
