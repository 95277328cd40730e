"""Imported only while torch.compile traces a call, for the decorator loads the whole compiler."""

import torch

from iofm_ext.ops import backends


@torch.compiler.assume_constant_result
def resolve(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    return backends.resolve(backend, device, dtype)
