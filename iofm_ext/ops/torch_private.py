"""All that we use of torch's private API, each with what it saves (`python bench/private_api.py`).

Nothing belongs here that saves less than a tenth of a whole job. The figures are CPU time on
one core of an AMD EPYC (Zen 3), with torch 2.16.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def is_transformed() -> bool:
    """Whether a transform of torch.func is active."""
    return torch._C._are_functorch_transforms_active()


def is_intercepted() -> bool:
    """The same, or a dispatch mode. No public call tells either.

    Without asking, every call would have to go through torch's dispatcher, which makes training
    on 3,000 rows take 1.16 times as long, and scoring one row 1.10 times.
    """
    return is_in_torch_dispatch_mode() or is_transformed()


def without_compiler(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method of `torch.optim.Optimizer`, less the wrapper that hides it from torch.compile.

    That wrapper imports the compiler, which makes a process that trains on 3,000 rows take 1.37
    times as long.
    """
    return inspect.unwrap(method)
