"""Makes Triton's interpreter report what a card would punish: stray accesses and races."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from quick_interpreter import quick_calls
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

NOBODY, MANY = -1, -2


class Region:
    """A tensor argument, with the program that read and that wrote each element."""

    def __init__(self, tensor):
        self.start, self.step = tensor.data_ptr(), tensor.element_size()
        length = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        self.stop = self.start + length * self.step
        self.readers, self.writers = np.full((2, length), NOBODY)

    def record(self, addresses, program, writing):
        elements = (addresses - self.start) // self.step
        for earlier in (self.writers, self.readers) if writing else (self.writers,):
            others = earlier[elements]
            assert ((others == NOBODY) | (others == program)).all(), "two programs race"
        marks = self.writers if writing else self.readers
        alone = (marks[elements] == NOBODY) | (marks[elements] == program)
        marks[elements] = np.where(alone, program, MANY)


@contextmanager
def checked_memory(arguments):
    """Within it, each load or store must stay inside one argument, and programs must not race.

    A program that has passed an atomic counter is taken to have waited for the others.
    """
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    regions, waited = [Region(tensor) for tensor in tensors if tensor.numel()], set()
    builder = interpreter.interpreter_builder
    load, store = builder.create_masked_load, builder.create_masked_store
    atomic = builder.create_atomic_rmw

    def check(pointers, mask, writing):
        addresses = pointers.data[np.broadcast_to(mask.data != 0, pointers.data.shape)].astype(
            np.int64
        )
        if addresses.size:
            first, last = addresses.min(), addresses.max()
            inside = [region for region in regions if region.start <= first <= last < region.stop]
            assert inside, "an access is out of bounds"
            if builder.grid_idx not in waited:
                program = np.ravel_multi_index(builder.grid_idx, builder.grid_dim)
                inside[0].record(addresses, program, writing)

    def checked_load(pointers, mask, *rest):
        check(pointers, mask, writing=False)
        return load(pointers, mask, *rest)

    def checked_store(pointers, value, mask, *rest):
        check(pointers, mask, writing=True)
        return store(pointers, value, mask, *rest)

    def checked_atomic(operation, pointers, value, mask, *rest):
        waited.add(builder.grid_idx)
        check(pointers, mask, writing=True)
        return atomic(operation, pointers, value, mask, *rest)

    with mock.patch.multiple(
        builder,
        create_masked_load=checked_load,
        create_masked_store=checked_store,
        create_atomic_rmw=checked_atomic,
    ):
        yield


@contextmanager
def checked_launches():
    """Every interpreted launch is checked, and memory that nobody wrote holds NaN."""
    run = interpreter.InterpretedFunction.run

    def checked_run(kernel, *arguments, **options):
        with checked_memory(arguments), quick_calls():
            return run(kernel, *arguments, **options)

    with mock.patch.object(interpreter.InterpretedFunction, "run", checked_run):
        torch.set_deterministic_debug_mode("warn")  # which fills new tensors
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode("default")
