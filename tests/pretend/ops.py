"""Holds each of torch's ops to a card's rules, runs it on the host, and issues it as work."""

import functools
from contextlib import nullcontext

import torch
from torch._C import DispatchKey
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from pretend import tracers
from pretend.memory import arrays_in, card_of, name_of, storages_in, tensors_in
from pretend.runtime import Work, describe

aten = torch.ops.aten
_ALLOCATIONS = (
    *(aten.empty, aten.empty_like, aten.empty_strided),
    *(aten.new_empty, aten.new_empty_strided),
)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_UNTAGGED_READS = (aten._coalesce, aten._to_sparse, aten.unique_consecutive)


class Ops(TorchDispatchMode):
    def __init__(self, runtime, calls):
        self._runtime, self._calls = runtime, calls

    # The usual way in also sets a flag, at which the package leaves its eager path.
    def __enter__(self):
        torch._C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *_):
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or the first op imports the compiler

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        card, target = card_of((args, kwargs)), self._runtime.thread.target
        if card is None and target is None:
            with torch._C.DisableTorchFunction():
                return op(*args, **kwargs)
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
            tracers.refuse("make_fx")
        if op.namespace != "aten" and _has_kernel(op, DispatchKey.CompositeExplicitAutograd):
            with _Within(self), self._calls:  # an op that is written in Python
                return op.redispatch(torch._C.DispatchKeySet(DispatchKey.CPU), *args, **kwargs)
        with torch._C.DisableTorchFunction():
            if _has_kernel(op, DispatchKey.CompositeImplicitAutograd):  # only in inference mode
                with self:
                    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            if op is aten.copy_.default:
                return self._copy(*args, **kwargs)
            if op in (aten.add.Tensor, aten.add_.Tensor) and args[0].is_sparse:
                with self:
                    return _add_sparse(op, *args, **kwargs)
            # C++ asks for "cpu" where it means its inputs' device, so go by the call from Python.
            is_new = kwargs.get("device") is not None and op is not aten._to_copy.default
            if is_new or not tensors_in((args, kwargs)):
                card = target
            elif card is not None:
                _check_devices(op, args, kwargs, card)
            if card is None:
                return op(*args, **kwargs)
            return self._run(op, args, kwargs, card)

    def _run(self, op, args, kwargs, card):
        runtime = self._runtime
        if op.overloadpacket in _ALLOCATIONS:
            return runtime.memory.allocated(op(*args, **kwargs), card)
        if waits := _waits(op, args, kwargs):
            runtime.wait(op)
        inputs, written = storages_in((args, kwargs)), _written(op, args, kwargs)
        random = torch.Tag.nondeterministic_seeded in op.tags

        def run(args, kwargs):
            with runtime.drawing_on(card) if random else nullcontext():
                return op(*args, **kwargs)

        def made(result):
            return [x for x in arrays_in(result) if not set(storages_in(x)) & set(inputs)]

        def repeat(args, kwargs, results):
            for kept, fresh in zip(results, made(run(args, kwargs)), strict=True):
                kept.copy_(fresh)

        result = run(args, kwargs)
        results = runtime.memory.place(made(result), card)
        if waits or op.overloadpacket is aten._assert_async or _any_elements([results, written]):
            kind, name = ("copy", "device to device") if op is aten.clone.default else ("aten", op)
            work = Work(kind, str(name), describe((args, kwargs, results)), waits)
            log = [] if _is_spared(op, args) else [work]
            runtime.issue(card, log, repeat, args, kwargs, results)
        return result

    def _copy(self, target, source, non_blocking=False):
        runtime, cards = self._runtime, (card_of(source), card_of(target))
        direction = " to ".join("host" if card is None else "device" for card in cards)
        if cards == (None, None) or not target.numel():
            return aten.copy_(target, source)
        waits = None in cards and not non_blocking
        if waits or (None in cards and runtime.thread.capture):
            runtime.wait(f"a copy from {direction}")
        runtime.memory.place(aten.copy_(target, source), cards[1])
        work = Work("copy", direction, describe((source, target)), waits)
        runtime.issue(card_of((target, source)), [work], _copy_arrays, target, source)
        return target


class _Within(TorchFunctionMode):
    """Enters a dispatch mode for each call. Were it active, it would get the outer op again."""

    def __init__(self, mode):
        self._mode = mode

    def __torch_function__(self, function, types, args=(), kwargs=None):
        with self._mode:
            return function(*args, **(kwargs or {}))


def _copy_arrays(target, source):
    for kept, fresh in zip(arrays_in(target), arrays_in(source), strict=True):
        kept.copy_(fresh)


@functools.cache
def _has_kernel(op, key):
    known = torch._C._dispatch_has_kernel(op.name())
    return known and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def _any_elements(value):
    return any(array.numel() for array in arrays_in(value))


def _written(op, args, kwargs):
    """The arguments whose elements the op changes."""
    if torch.Tag.inplace_view in op.tags or op.overloadpacket in (aten._coalesced_, aten.set_):
        return []
    schema = op._schema.arguments
    named = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    return tensors_in([named.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write])


def _check_devices(op, args, kwargs, card):
    """A card also reads a single number from the host, and indices."""
    if op.overloadpacket in _INDEXING:
        args = (args[0], [x for x in args[1] if card_of(x) is not None], *args[2:])
    written = {id(tensor) for tensor in _written(op, args, kwargs)}
    for tensor in tensors_in((args, kwargs)):
        other = card_of(tensor)
        if other != card and (other is not None or tensor.dim() or id(tensor) in written):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"cuda:{card} and {name_of(other)}! ({op})"
            )


def _waits(op, args, kwargs):
    if op.overloadpacket in _INDEXING:
        indices = tensors_in(args[1])
        fills = len(args) > 2 and len(indices) == 1 and card_of(args[2]) is None  # masked_fill_
        return any(card_of(x) is None or (x.dtype == torch.bool and not fills) for x in indices)
    if kwargs.get("output_size") is not None:
        return False
    return op.overloadpacket in _UNTAGGED_READS or not _READS.isdisjoint(op.tags)


def _is_spared(op, args):
    """Autograd adopts a contiguous sparse gradient. Only under a dispatch mode does it copy one."""
    return (
        op is aten.clone.default
        and args[0].is_sparse
        and isinstance(torch._C._current_autograd_node(), torch._C._functions.AccumulateGrad)
        and all(array.is_contiguous() for array in arrays_in(args[0]))
    )


def _add_sparse(op, left, right, alpha=1):
    """A card concatenates the entries. The host merges them, to a size that the values decide."""
    values = right._values() if alpha == 1 else alpha * right._values()
    total = torch.sparse_coo_tensor(
        torch.cat([left._indices(), right._indices()], 1),
        torch.cat([left._values(), values]),
        left.shape,
        check_invariants=False,
    )
    if total._nnz() > total.numel():  # as torch does, lest the entries grow without bound
        total = total.coalesce()
    if op is aten.add.Tensor:
        return total
    left.data = total
    return left
