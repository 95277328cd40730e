"""Speeds up Triton's interpreter without changing more than its rounding."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def _scan(operation, inputs):
    """By doubling strides, so with few calls of the combining function. A card takes a tree too."""
    axis, arrays = operation.axis, [x.handle.data for x in inputs]
    places = np.indices(arrays[0].shape)[axis]

    def tensors(arrays):
        return [operation.to_tensor(a, x.dtype) for a, x in zip(arrays, inputs, strict=True)]

    for stride in 1 << np.arange(int(places.max()).bit_length()):
        earlier = tensors(np.roll(array, stride, axis) for array in arrays)
        combined = operation.combine_fn.fn(*earlier, *tensors(arrays))
        arrays = [
            np.where(places < stride, array, x.handle.data)
            for array, x in zip(arrays, combined, strict=True)
        ]
    return tensors(arrays)


def _sort(x):
    return tl.tensor(interpreter.TensorHandle(np.sort(x.handle.data), x.dtype), x.type)


@contextmanager
def quick_calls():
    """For one launch. The interpreter patches the language anew at each call of a device function,
    where once for each module is enough, combines a custom scan element by element, and sorts by a
    network. It also repeats integer arithmetic in 64 bits, for an assertion that it then drops."""
    builder = interpreter.interpreter_builder
    patch, patched = interpreter._patch_lang, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    with (
        mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(interpreter.ScanOps, "generic_scan", _scan),
        mock.patch.object(tl, "sort", _sort),
    ):
        yield
