"""Loading the compiled modules, and their arguments as csrc/bindings.h reads them."""

import contextlib
import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from iofm_ext.ops.dropout import drop_threshold
from iofm_ext.ops.problem import DTYPES, Gradients, Problem
from iofm_ext.version import __version__


@functools.cache
def load(name: str) -> ModuleType:
    """`_iofm_cpu` or `_iofm_cuda`; the ImportError says how to get a missing one."""
    needs = "nvcc on PATH" if name == "_iofm_cuda" else "a C++ compiler"
    advice = f"run `pip install .` in the source folder, with {needs}"
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError:  # setup.py's stub for a failed build raises its own ImportError
        raise ImportError(f"{name} is not built: {advice}") from None
    if module.__version__ != __version__:
        raise ImportError(f"{name} is of version {module.__version__}, not {__version__}: {advice}")
    return module


def pack(problem: Problem) -> tuple[object, ...]:
    embeddings = problem.embeddings
    dtype, rows = DTYPES.index(embeddings.dtype), embeddings.shape[0]
    return problem, problem.sizes, dtype, rows, drop_threshold(problem.dropout)


def empty_gradients(problem: Problem) -> Gradients:
    """For a problem that is contiguous."""
    if problem.index is None:
        return Gradients(*map(torch.empty_like, problem[:6]))
    per_slot = problem.embeddings.new_empty(problem.sizes[:3])
    return Gradients(per_slot, *map(torch.empty_like, problem[1:6]))


def on_huge_pages(empty: Tensor) -> Tensor:
    """Marks a table that is not yet written for huge pages, where random rows are read sooner."""
    if empty.is_cpu and type(empty) is Tensor:
        with contextlib.suppress(ImportError):
            load("_iofm_cpu").prefer_huge_pages(empty.data_ptr(), empty.nbytes)
    return empty
