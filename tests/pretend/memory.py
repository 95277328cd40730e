"""Which card holds a tensor. The mark is on its storage, so that every view shares it."""

import weakref
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def unobserved():
    """Inside, torch shows tensors as the host tensors that they are."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def map_tensors(change, value):
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {name: map_tensors(change, item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_tensors(change, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return value


def _arrays_of(tensor):
    if not tensor.is_sparse:
        return (tensor,)
    with unobserved():
        return tensor._indices(), tensor._values()


def arrays_in(value):
    """The dense tensors, with each sparse one as its indices and its values."""
    with torch._C.DisableTorchFunction():
        return [array for tensor in tensors_in(value) for array in _arrays_of(tensor)]


def storages_in(value):
    with torch._C.DisableTorchFunction():
        return [x.untyped_storage() for x in arrays_in(value) if torch._C._has_storage(x)]


def card_of(value):
    """The number of the first card that holds one of these tensors, or None for the host."""
    return next((storage.card for storage in storages_in(value) if hasattr(storage, "card")), None)


def name_of(card):
    return "cpu" if card is None else f"cuda:{card}"


class Memory:
    """What the cards hold. Unwritten memory is all `blank` bytes."""

    def __init__(self, blank):
        self.used = self.peak = 0
        self._blank, self._live = blank, weakref.WeakSet()

    def place(self, value, card):
        for storage in storages_in(value):
            if card is not None and not hasattr(storage, "card"):
                storage.card = card
                self._live.add(storage)
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return value

    def allocated(self, tensor, card):
        with unobserved():
            for storage in storages_in(tensor):
                storage.fill_(self._blank)
        return self.place(tensor, card)

    def snapshot(self):
        with unobserved():
            return weakref.WeakKeyDictionary({s: s.clone() for s in self._live if s.data_ptr()})

    def restore(self, snapshot):
        """What was allocated since the snapshot becomes unwritten."""
        with unobserved():
            for storage in list(self._live):
                if storage in snapshot:
                    storage.copy_(snapshot[storage])
                elif storage.data_ptr():
                    storage.fill_(self._blank)

    def _count(self, size):
        self.used += size
        self.peak = max(self.peak, self.used)
