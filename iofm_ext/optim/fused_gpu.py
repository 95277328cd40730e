"""Launches the Triton optimizers. Nothing here waits for the GPU, so a CUDA graph can hold it."""

import math
from typing import NamedTuple

from torch import Tensor

from iofm_ext.ops.triton.runtime import ceil_div, launch, power_of_two
from iofm_ext.ops.triton.step.row_sums import Copies, sum_copies
from iofm_ext.ops.triton.step.sorting import sort_rows
from iofm_ext.optim import triton_kernels as kernels
from iofm_ext.optim.rule import Rule, Target, Update

DENSE_BLOCK = 1024
MOST_JOBS = 16  # in a launch; each has its own copy of the code
TILE_ELEMENTS = 512  # four a thread, which leaves registers for the replay of missed steps
MAX_TILE_ROWS = 128
MAX_TILE_COLUMNS = 64
REGISTERS = 128  # left to itself, ptxas spills a few bytes to reach a round number


class _Job(NamedTuple):
    rule: Rule
    tick: Tensor
    target: Target
    grad: Tensor


def step(updates: list[Update]) -> None:
    jobs = [
        _Job(rule, tick, target, grad)
        for rule, tick, targets, grads in updates
        for target, grad in zip(targets, grads, strict=True)
    ]
    same_rows: dict[tuple[object, ...], list[_Job]] = {}
    for job in jobs:
        if job.grad.is_sparse and job.grad._values().numel():
            rows = job.grad._indices()[0]
            key = rows.data_ptr(), rows.shape, rows.stride(), len(job.grad)
            same_rows.setdefault(key, []).append(job)
    for tables in same_rows.values():
        _sparse_step(tables)
    for first in range(0, len(jobs), MOST_JOBS):
        _dense_step(jobs[first : first + MOST_JOBS])


def catch_up(rule: Rule, targets: list[Target], rows: Tensor | None) -> None:
    for target in targets:
        if target.param.numel():
            _update_rows(rule, target, rows)


def _settings(rule: Rule) -> tuple[float, ...]:
    """Kernel arguments are float32, in which a beta near 1 would lose its distance from 1."""
    log_betas = (math.log(max(beta, 1e-30)) for beta in (rule.beta1, rule.beta2))
    return *log_betas, rule.eps, rule.weight_decay


def _state(target: Target) -> tuple[Tensor, ...]:
    """Triton 3.6 takes no None within nested tuples, so Adagrad's mean has a stand-in."""
    return target.param, target.squares if target.mean is None else target.mean, target.squares


def _dense_step(jobs: list[_Job]) -> None:
    """Also advances the clocks of the tables, which have had their sparse step."""
    arguments, programs = [], 0
    for rule, tick, target, grad in jobs:
        values, count = (target.param, 0) if grad.is_sparse else (grad.contiguous(), grad.numel())
        arguments.append(
            (_state(target), target.clock, tick, values, count, programs, _settings(rule))
        )
        programs += ceil_div(count, DENSE_BLOCK)
    launch(kernels.dense_step, (max(programs, 1),), tuple(arguments), rule.adam, DENSE_BLOCK)


def _sparse_step(tables: list[_Job]) -> None:
    """Their gradients name the same rows, so they share one sort."""
    rows, table_rows = tables[0].grad._indices()[0].contiguous(), len(tables[0].grad)
    order = sort_rows(rows, table_rows)
    copies = Copies([job.grad._values().contiguous().view(len(rows), 1, -1) for job in tables])
    for job, sums in zip(tables, sum_copies(copies, order, table_rows, by_row=False), strict=True):
        _update_rows(job.rule, job.target, order.rows, job.tick, sums)


def _update_rows(
    rule: Rule,
    target: Target,
    rows: Tensor | None,
    tick: Tensor | None = None,
    sums: Tensor | None = None,
) -> None:
    table_rows = len(target.param)
    count, width = table_rows if rows is None else len(rows), target.param.numel() // table_rows
    columns = power_of_two(width, MAX_TILE_COLUMNS)
    tile_rows = min(TILE_ELEMENTS // columns, MAX_TILE_ROWS)
    launch(
        kernels.update_rows,
        (ceil_div(count, tile_rows),),
        *(_state(target), target.clock, target.row_clock, rows, tick, sums, count, table_rows),
        *(_settings(rule), rule.adam, width, columns, tile_rows),
        maxnreg=REGISTERS,
    )
