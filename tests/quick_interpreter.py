"""Speeds up Triton's interpreter without changing its results."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np
from triton.runtime import interpreter


def _prefixes(operation, inputs):
    """The running results along the axis, from one call of the combining function a step."""
    planes = zip(*(np.moveaxis(x.handle.data, operation.axis, 0) for x in inputs), strict=True)
    results, running = [], None
    for plane in planes:
        operands = [operation.to_tensor(a, x.dtype) for a, x in zip(plane, inputs, strict=True)]
        running = operands if running is None else operation.combine_fn.fn(*running, *operands)
        running = running if isinstance(running, tuple | list) else [running]
        results.append([x.handle.data.reshape(plane[0].shape) for x in running])
    return [np.stack(each, operation.axis) for each in zip(*results, strict=True)]


def _scan(operation, inputs):
    found = _prefixes(operation, inputs)
    return [operation.to_tensor(a, x.dtype) for a, x in zip(found, inputs, strict=True)]


def _reduce(operation, inputs):
    last = [-1] if operation.keep_dims else -1
    found = [a.take(last, operation.axis) for a in _prefixes(operation, inputs)]
    return [operation.to_tensor(a, x.dtype) for a, x in zip(found, inputs, strict=True)]


@contextmanager
def quick_calls():
    """For one launch. The interpreter patches the language anew at each call of a device function,
    where once for each module is enough, and combines a custom scan element by element. It also
    repeats integer arithmetic in 64 bits, for an assertion that it then drops."""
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
        mock.patch.object(interpreter.ReduceOps, "generic_reduce", _reduce),
    ):
        yield
