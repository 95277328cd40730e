"""Large CPU tensors whose memory is used again once nothing refers to them.

The C allocator often hands such a block back to the system, and faulting it in at every training
step costs up to a quarter of the step.
"""

import math
import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor

_FEWEST_BYTES, _MOST_BYTES = 1 << 20, 256 << 20
_spare: deque[Any] = deque(maxlen=1)  # NumPy bytes; a deque's pop and append are atomic


def recycled_empty(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """`like.new_empty(shape)`, but that it cannot be resized to more elements."""
    size = math.prod(shape) * like.element_size()
    if not _FEWEST_BYTES <= size <= _MOST_BYTES:
        return like.new_empty(shape)
    try:
        memory = _spare.pop()
    except IndexError:
        memory = ()
    if len(memory) < size:
        memory = like.new_empty(size, dtype=torch.uint8).numpy()
    view = memory[:size]  # lives as long as the tensor's storage, whichever views share that
    weakref.finalize(view, _spare.append, memory)
    return torch.frombuffer(view, dtype=like.dtype).view(shape)
