"""Passes CPU tensors to the C++ optimizers as addresses and sizes."""

import torch
from torch import Tensor

from iofm_ext.ops.native import load
from iofm_ext.optim.rule import Rule, Target, Update

_module = load("_iofm_cpu")


def step(updates: list[Update]) -> None:
    for update in updates:
        _step_group(*update)


def _step_group(rule: Rule, tick: Tensor, targets: list[Target], grads: list[Tensor]) -> None:
    alive = []  # copies made here must outlive the call
    updates = []
    for target, grad in zip(targets, grads, strict=True):
        if grad.is_sparse:
            rows, values = grad._indices().contiguous(), grad._values().contiguous()
            alive.append(rows)
            address, count = rows.data_ptr(), rows.numel()
        else:
            values, address, count = grad.contiguous(), 0, -1
        if values.dtype is not target.param.dtype:
            values = values.to(target.param.dtype)
        alive.append(values)
        updates.append((_describe(target), values.data_ptr(), address, count))
    _module.optimizer_step(rule, tick.tolist()[1], updates, torch.get_num_threads())


def catch_up(rule: Rule, targets: list[Target], rows: Tensor | None) -> None:
    address, count = (0, -1) if rows is None else (rows.data_ptr(), rows.numel())
    tables = [_describe(target) for target in targets]
    _module.optimizer_catch_up(rule, tables, address, count, torch.get_num_threads())


def _describe(target: Target) -> tuple[int, ...]:
    param = target.param
    rows = param.shape[0] if param.dim() else 1
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in target]
    return (*addresses, rows, param.numel(), param.dtype is torch.float64)
