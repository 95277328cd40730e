"""The optimizers in plain PyTorch: the definition that the kernels follow, for any device or dtype.

No shape depends on the data, so nothing here makes a GPU wait for the host.
"""

import torch
from torch import Tensor

from iofm_ext.optim.rule import MAX_STRETCHES, Rule, Target, Update

_CHUNK_ELEMENTS = 1 << 20  # bounds the temporaries when a whole table catches up


@torch.no_grad()
def step(updates: list[Update]) -> None:
    for rule, tick, targets, grads in updates:
        for target, grad in zip(targets, grads, strict=True):
            rows = None
            if grad.is_sparse:
                rows, grad = _sum_copies(grad, target.squares.dtype)
                if target.row_clock is not None:
                    _replay(rule, target, rows)
                    target.row_clock[rows] = target.clock + tick[:2]
            target.clock.add_(tick[:2])
            _descend(rule, tick[1], target, rows, grad)


@torch.no_grad()
def catch_up(rule: Rule, targets: list[Target], rows: Tensor | None) -> None:
    for target in targets:
        param = target.param
        if param.numel() == 0:
            continue
        if rows is None:
            chunk = max(1, _CHUNK_ELEMENTS // param[0].numel())
            for part in torch.arange(len(param), device=param.device).split(chunk):
                _replay(rule, target, part)
        elif len(rows):
            # Dropping the rows outside would synchronise: repeat a row inside in their place.
            inside = (rows >= 0) & (rows < len(param))
            stand_in = torch.where(inside, rows, 0).max()
            _replay(rule, target, torch.where(inside, rows, stand_in))


def _sum_copies(grad: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The rows of a sparse gradient, repeats included, each with the total of its copies."""
    rows, order = grad._indices()[0].sort(stable=True)
    values = grad._values()[order].to(dtype)
    first_copy = torch.searchsorted(rows, rows)
    totals = torch.zeros_like(values).index_put_((first_copy,), values, accumulate=True)
    return rows, totals[first_copy]


def _read(target: Target, rows: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    at = ... if rows is None else rows
    squares = target.squares[at]
    mean = torch.zeros_like(squares) if target.mean is None else target.mean[at]
    return target.param[at].to(squares.dtype), mean, squares


def _write(target: Target, rows: Tensor | None, *values: Tensor) -> None:
    for whole, part in zip((target.param, target.mean, target.squares), values, strict=True):
        if whole is not None:
            whole[... if rows is None else rows] = part.to(whole.dtype)


def _descend(rule: Rule, lr: Tensor, target: Target, rows: Tensor | None, grad: Tensor) -> None:
    param, mean, squares = _read(target, rows)
    grad = grad + rule.weight_decay * param if rule.weight_decay else grad.to(param.dtype)
    if rule.adam:
        steps = target.clock[0]
        mean = rule.beta1 * mean + (1 - rule.beta1) * grad
        squares = rule.beta2 * squares + (1 - rule.beta2) * grad * grad
        lr = lr / (1 - rule.beta1**steps)
        root = (squares / (1 - rule.beta2**steps)).sqrt()
    else:
        mean, squares = grad, squares + grad * grad
        root = squares.sqrt()
    _write(target, rows, param - lr * mean / (root + rule.eps), mean, squares)


def _replay(rule: Rule, target: Target, rows: Tensor) -> None:
    """Take the steps that `rows` have missed, in which the L2 term was their whole gradient."""
    assert target.row_clock is not None
    values = _read(target, rows)
    per_row = (-1,) + (1,) * (target.param.dim() - 1)
    last_step, last_rates = (column.view(per_row) for column in target.row_clock[rows].unbind(1))
    missed = target.clock[0] - last_step
    lr = (target.clock[1] - last_rates) / missed.clamp(min=1)
    done = 0
    for number in range(MAX_STRETCHES):
        longest = max(done, 1)
        length = (missed - done).clamp(0, longest if number + 1 < MAX_STRETCHES else None)
        if length.is_cpu and not length.any():
            break
        moved = _stretch(rule, lr, last_step + done, length.clamp(min=1), *values)
        param, mean, squares = (
            torch.where(length > 0, new.to(old.dtype), old)
            for new, old in zip(moved, values, strict=True)
        )
        values = param, mean, squares
        done += longest
    _write(target, rows, *values)
    target.row_clock[rows] = target.clock


def _stretch(
    rule: Rule, lr: Tensor, start: Tensor, n: Tensor, param: Tensor, mean: Tensor, squares: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`n` steps without a gradient, after step `start`, in one go; exact for n = 1.

    The divisor is held at its value in the middle of the stretch. The weight then relaxes like
    exp(-x), with x = stiffness / divisor. 1 / (1 + x + x^2 / 2) stands for that: it cannot
    overshoot, however long the stretch.
    """
    decay, middle = rule.weight_decay, (n + 1) / 2
    pull = decay * param
    if rule.adam:
        keep_mean, keep, keep_middle = rule.beta1**n, rule.beta2**n, rule.beta2**middle
        gain = 1 - keep
        coast = rule.beta1 * (1 - keep_mean) / (1 - rule.beta1)  # steps' worth of the old mean
        lr = lr / (1 - rule.beta1 ** (start + middle))
        held = keep_middle * squares + (1 - keep_middle) * pull * pull
        held = held / (1 - rule.beta2 ** (start + middle))
    else:
        keep_mean = coast = torch.zeros_like(n)
        keep, gain = torch.ones_like(n), n
        held = squares + middle * pull * pull
    divisor = held.sqrt() + rule.eps
    implicit = (n > 1).to(n.dtype) / 2
    stiffness = 2 * implicit * lr * decay * (n - coast)
    push = lr * (coast * mean + (n - coast) * pull)
    push = push / (divisor * (divisor + stiffness) + stiffness * stiffness / 2).clamp(min=1e-37)
    move = push * (divisor + stiffness / 2)
    mean_pull = pull - implicit * decay * push * (divisor + stiffness)
    mean_square = mean_pull * (pull - implicit * decay * move)
    mean = keep_mean * mean + (1 - keep_mean) * mean_pull
    return param - move, mean, keep * squares + gain * mean_square.abs()
