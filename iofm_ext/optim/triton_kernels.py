# mypy: allow-untyped-defs
"""Adagrad and Adam in Triton; reference.py defines the arithmetic."""

import triton
import triton.language as tl

from iofm_ext.ops.triton.step.row_sums import run_ends
from iofm_ext.optim import rule

_MAX_STRETCHES = tl.constexpr(rule.MAX_STRETCHES)


@triton.jit
def _one_minus_exp(x):
    """1 - exp(x) for x <= 0, without cancellation near 0."""
    series = -x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return tl.where(x > -0.125, series, 1 - tl.exp(x))


@triton.jit
def _descend(param, mean, squares, grad, clock, tick, settings, ADAM: tl.constexpr):
    log_beta1, log_beta2, eps, decay = settings
    lr = tl.load(tick + 1).to(tl.float32)
    grad += decay * param
    if ADAM:
        number = (tl.load(clock) + 1).to(tl.float32)
        mean += _one_minus_exp(log_beta1) * (grad - mean)
        squares += _one_minus_exp(log_beta2) * (grad * grad - squares)
        lr = lr / _one_minus_exp(number * log_beta1)
        root = tl.sqrt(squares * (1 / _one_minus_exp(number * log_beta2)))
    else:
        mean = grad
        squares += grad * grad
        root = tl.sqrt(squares)
    return param - lr * mean / (root + eps), mean, squares


@triton.jit
def _stretch(param, mean, squares, lr, start, n, settings, ADAM: tl.constexpr):
    log_beta1, log_beta2, eps, decay = settings
    middle = (n + 1) / 2
    pull = decay * param
    if ADAM:
        gain_mean = _one_minus_exp(n * log_beta1)
        gain = _one_minus_exp(n * log_beta2)
        coast = gain_mean * (tl.exp(log_beta1) / _one_minus_exp(log_beta1))
        lr = lr / _one_minus_exp((start + middle) * log_beta1)
        held = squares + _one_minus_exp(middle * log_beta2) * (pull * pull - squares)
        held *= 1 / _one_minus_exp((start + middle) * log_beta2)
    else:
        coast = tl.zeros_like(n)
        held = squares + middle * pull * pull
    divisor = tl.sqrt(held) + eps
    implicit = tl.where(n > 1, 0.5, 0.0)
    stiffness = 2 * implicit * lr * decay * (n - coast)
    push = lr * (coast * mean + (n - coast) * pull)
    push /= divisor * (divisor + stiffness) + tl.maximum(stiffness * stiffness / 2, 1e-37)
    move = push * (divisor + stiffness / 2)
    mean_pull = pull - implicit * decay * push * (divisor + stiffness)
    mean_square = tl.abs(mean_pull * (pull - implicit * decay * move))
    if ADAM:
        mean += gain_mean * (mean_pull - mean)
        squares = tl.exp(n * log_beta2) * squares + gain * mean_square
    else:
        squares += n * mean_square
    return param - move, mean, squares


@triton.jit
def _replay(param, mean, squares, lr, start, missed, settings, ADAM: tl.constexpr):
    """lr, start and missed are [ROWS, 1]; the tile loops until its longest gap is closed."""
    most = tl.max(missed)
    done = tl.zeros_like(most)
    while done < most:
        longest = tl.where(done < 2 ** (_MAX_STRETCHES - 2), tl.maximum(done, 1.0), 2 * most)
        n = tl.minimum(missed - done, longest)
        new_param, new_mean, new_squares = _stretch(
            param, mean, squares, lr, start + done, tl.maximum(n, 1.0), settings, ADAM
        )
        param = tl.where(n > 0, new_param, param)
        mean = tl.where(n > 0, new_mean, mean)
        squares = tl.where(n > 0, new_squares, squares)
        done += longest
    return param, mean, squares


@triton.jit
def _load_state(state, at, mask, ADAM: tl.constexpr):
    """`state` holds a Target's first three tensors."""
    param = tl.load(state[0] + at, mask, other=0.0)
    mean = tl.load(state[1] + at, mask, other=0.0) if ADAM else tl.zeros_like(param)
    return param, mean, tl.load(state[2] + at, mask, other=1.0)


@triton.jit
def _store_state(state, at, mask, param, mean, squares, ADAM: tl.constexpr):
    tl.store(state[0] + at, param, mask)
    tl.store(state[2] + at, squares, mask)
    if ADAM:
        tl.store(state[1] + at, mean, mask)


@triton.jit
def dense_step(jobs, ADAM: tl.constexpr, BLOCK: tl.constexpr):
    """Each job is a parameter, with its share of the programs. The last program to end advances
    all the clocks. A job without elements has only that done."""
    for number in tl.static_range(len(jobs)):
        state, clock, tick, grads, count, first_program, settings = jobs[number]
        start = (tl.program_id(0) - first_program).to(tl.int64) * BLOCK
        if (start >= 0) & (start < count):
            at = start + tl.arange(0, BLOCK)
            param, mean, squares = _load_state(state, at, at < count, ADAM)
            grad = tl.load(grads + at, at < count, other=0.0).to(tl.float32)
            param, mean, squares = _descend(param, mean, squares, grad, clock, tick, settings, ADAM)
            _store_state(state, at, at < count, param, mean, squares, ADAM)

    ended = jobs[0][2] + 2
    tl.debug_barrier()  # every warp has read its clock
    if tl.atomic_add(ended, 1.0, sem="relaxed") == tl.num_programs(0) - 1:
        both, later = tl.arange(0, 2), ()
        for number in tl.static_range(len(jobs)):  # all loads first, so that they wait only once
            advanced = tl.load(jobs[number][1] + both) + tl.load(jobs[number][2] + both)
            later += (advanced,)  # type: ignore[assignment]
        for number in tl.static_range(len(jobs)):
            tl.store(jobs[number][1] + both, later[number])
        tl.store(ended, 0.0)


@triton.jit(do_not_specialize=["count", "table_rows"])
def update_rows(
    state, clock, row_clocks, rows, tick, sums, count, table_rows, settings,
    ADAM: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Catches up, given `row_clocks`, and takes a step, given the `sums` of sorted rows' runs.

    Without a step, `rows` are in any order, and None stands for all.
    """
    entry = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    if sums is not None:
        row, owned = run_ends(rows, entry, count, table_rows)
    else:
        row = entry if rows is None else tl.load(rows + entry, entry < count, other=-1)
        owned = (row >= 0) & (row < table_rows)
    row = row.to(tl.int64)
    if row_clocks is not None:
        steps, rates = tl.load(clock), tl.load(clock + 1)
        last_step = tl.load(row_clocks + 2 * row, owned, other=0.0)
        if sums is None:
            owned &= last_step < steps
            if rows is not None:  # a row goes to whichever of its copies sets its clock first
                words = (row_clocks + 2 * row).to(tl.pointer_type(tl.int64))
                now = steps.to(tl.int64, bitcast=True)
                tl.debug_barrier()  # every warp has read the clocks that one of them now sets
                owned &= tl.atomic_xchg(words, now, owned, sem="relaxed") != now
        last_rates = tl.load(row_clocks + 2 * row + 1, owned, other=0.0)
        missed = tl.where(owned, steps - last_step, 0.0).to(tl.float32)[:, None]
        mean_lr = (rates - last_rates).to(tl.float32)[:, None] / tl.maximum(missed, 1.0)
        start = last_step.to(tl.float32)[:, None]

    for first_column in range(0, WIDTH, COLUMNS):
        column = first_column + tl.arange(0, COLUMNS)[None, :]
        at, mask = row[:, None] * WIDTH + column, owned[:, None] & (column < WIDTH)
        param, mean, squares = _load_state(state, at, mask, ADAM)
        if row_clocks is not None:
            param, mean, squares = _replay(
                param, mean, squares, mean_lr, start, missed, settings, ADAM
            )
        if sums is not None:
            grad = tl.load(sums + entry[:, None] * WIDTH + column, mask, other=0.0)
            param, mean, squares = _descend(param, mean, squares, grad, clock, tick, settings, ADAM)
        _store_state(state, at, mask, param, mean, squares, ADAM)

    if row_clocks is not None:
        if sums is not None:
            steps += tl.load(tick)
            rates += tl.load(tick + 1)
        tl.debug_barrier()  # several warps may read one row's clock
        tl.store(row_clocks + 2 * row, steps, owned)
        tl.store(row_clocks + 2 * row + 1, rates, owned)
