# mypy: allow-untyped-defs
"""Adagrad and Adam in Triton; reference.py defines the arithmetic.

A sparse gradient arrives sorted by row, so that a row's copies form a run. A program owns a tile
of ROWS entries, and updates the rows whose runs end in it. Runs that begin in earlier tiles get
those tiles' partial sums from a first kernel. There are no atomics: results repeat bit for bit.
"""

import triton
import triton.language as tl

from iofm_ext.optim import rule

_MAX_STRETCHES = tl.constexpr(rule.MAX_STRETCHES)


@triton.jit
def _one_minus_exp(x):
    """1 - exp(x) for x <= 0, without cancellation near 0."""
    series = -x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return tl.where(x > -0.125, series, 1 - tl.exp(x))


@triton.jit
def _descend(
    param, mean, squares, grad, clock, tick, log_beta1, log_beta2, eps, decay, ADAM: tl.constexpr
):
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
def _stretch(
    param, mean, squares, lr, start, n, log_beta1, log_beta2, eps, decay, ADAM: tl.constexpr
):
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
def _replay(
    param, mean, squares, lr, start, missed, log_beta1, log_beta2, eps, decay, ADAM: tl.constexpr
):
    """lr, start and missed are [ROWS, 1]; the tile loops until its longest gap is closed."""
    most = tl.max(missed)
    done = tl.zeros_like(most)
    while done < most:
        longest = tl.where(done < 2 ** (_MAX_STRETCHES - 2), tl.maximum(done, 1.0), 2 * most)
        n = tl.minimum(missed - done, longest)
        new_param, new_mean, new_squares = _stretch(
            param, mean, squares, lr, start + done, tl.maximum(n, 1.0),
            log_beta1, log_beta2, eps, decay, ADAM,
        )  # fmt: skip
        param = tl.where(n > 0, new_param, param)
        mean = tl.where(n > 0, new_mean, mean)
        squares = tl.where(n > 0, new_squares, squares)
        done += longest
    return param, mean, squares


@triton.jit
def _load_state(weights, means, all_squares, at, mask, ADAM: tl.constexpr):
    param = tl.load(weights + at, mask, other=0.0)
    mean = tl.load(means + at, mask, other=0.0) if ADAM else tl.zeros_like(param)
    return param, mean, tl.load(all_squares + at, mask, other=1.0)


@triton.jit
def _store_state(weights, means, all_squares, at, mask, param, mean, squares, ADAM: tl.constexpr):
    tl.store(weights + at, param, mask)
    tl.store(all_squares + at, squares, mask)
    if ADAM:
        tl.store(means + at, mean, mask)


@triton.jit
def dense_step(
    weights, means, all_squares, clock, tick, grads, count, log_beta1, log_beta2, eps, decay,
    ADAM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = at < count
    param, mean, squares = _load_state(weights, means, all_squares, at, mask, ADAM)
    grad = tl.load(grads + at, mask, other=0.0).to(tl.float32)
    param, mean, squares = _descend(
        param, mean, squares, grad, clock, tick, log_beta1, log_beta2, eps, decay, ADAM
    )
    _store_state(weights, means, all_squares, at, mask, param, mean, squares, ADAM)


@triton.jit(do_not_specialize=["count"])
def sum_last_runs(
    rows, order, values, carries, count,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """carries[tile] = the sum of the tile's entries that name the same row as its last."""
    tile = tl.program_id(0).to(tl.int64)
    entry = tile * ROWS + tl.arange(0, ROWS)
    last_row = tl.load(rows + tl.minimum(tile * ROWS + ROWS, count) - 1)
    in_run = (entry < count) & (tl.load(rows + entry, entry < count, other=-1) == last_row)
    source = tl.load(order + entry, in_run, other=0)
    for first_column in range(0, WIDTH, COLUMNS):
        column = first_column + tl.arange(0, COLUMNS)
        mask = in_run[:, None] & (column < WIDTH)[None, :]
        copies = tl.load(values + source[:, None] * WIDTH + column[None, :], mask, other=0.0)
        tl.store(carries + tile * WIDTH + column, tl.sum(copies.to(tl.float32), 0), column < WIDTH)


@triton.jit
def _add_within_run(row_a, sum_a, row_b, sum_b):
    return row_b, tl.where(row_a == row_b, sum_a + sum_b, sum_b)


@triton.jit
def _carried_in(rows, carries, end, row, column, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    """What the tiles before tile `end` hold of `row`."""
    AT_ONCE: tl.constexpr = 4 * ROWS  # tiles; each turn of the loop waits for memory twice
    total = tl.zeros(column.shape, tl.float32)
    while end > 0:
        earlier = end - 1 - tl.arange(0, AT_ONCE)
        last_row = tl.load(rows + earlier * ROWS + ROWS - 1, earlier >= 0, other=-1)
        same = (earlier >= 0) & (last_row == row)
        mask = same[:, None] & (column < WIDTH)[None, :]
        total += tl.sum(tl.load(carries + earlier[:, None] * WIDTH + column[None, :], mask, 0.0), 0)
        end = tl.where(tl.sum(same.to(tl.int32)) == AT_ONCE, end - AT_ONCE, 0)
    return total


@triton.jit(do_not_specialize=["count", "table_rows"])
def update_rows(
    weights, means, all_squares, clock, row_clocks, rows, tick, order, values, carries,
    count, table_rows, log_beta1, log_beta2, eps, decay,
    ADAM: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Catch up (given row_clocks) and take a step (given values), on sorted rows or on all."""
    tile = tl.program_id(0).to(tl.int64)
    entry = tile * ROWS + tl.arange(0, ROWS)
    if rows is None:
        row = entry
        owned = entry < count
    else:
        row = tl.load(rows + entry, entry < count, other=-1)
        next_row = tl.load(rows + entry + 1, entry + 1 < count, other=-1)
        owned = (row != next_row) & (row >= 0) & (row < table_rows)
    wide_row = row.to(tl.int64)
    if row_clocks is not None:
        steps, rates = tl.load(clock), tl.load(clock + 1)
        last_step = tl.load(row_clocks + 2 * wide_row, owned, other=0.0)
        last_rates = tl.load(row_clocks + 2 * wide_row + 1, owned, other=0.0)
        missed = tl.where(owned, steps - last_step, 0.0).to(tl.float32)[:, None]
        mean_lr = (rates - last_rates).to(tl.float32)[:, None] / tl.maximum(missed, 1.0)
        start = last_step.to(tl.float32)[:, None]
    if values is not None:
        source = tl.load(order + entry, entry < count, other=0)
        first_row = tl.load(rows + tile * ROWS)
        # Only a run's last tile looks back, or the work would grow with the square of its length.
        continued = tl.load(rows + tile * ROWS - 1, tile > 0, other=-1) == first_row
        ends_here = tl.max((owned & (row == first_row)).to(tl.int32)) > 0
        earlier_tiles = tl.where(continued & ends_here, tile, 0)

    for first_column in range(0, WIDTH, COLUMNS):
        column = first_column + tl.arange(0, COLUMNS)
        at = wide_row[:, None] * WIDTH + column[None, :]
        mask = owned[:, None] & (column < WIDTH)[None, :]
        param, mean, squares = _load_state(weights, means, all_squares, at, mask, ADAM)
        if row_clocks is not None:
            param, mean, squares = _replay(
                param, mean, squares, mean_lr, start, missed, log_beta1, log_beta2, eps, decay, ADAM
            )
        if values is not None:
            present = (entry < count)[:, None] & (column < WIDTH)[None, :]
            copies = tl.load(values + source[:, None] * WIDTH + column[None, :], present, other=0.0)
            keys = tl.broadcast_to(row[:, None], (ROWS, COLUMNS))
            grad = tl.associative_scan((keys, copies.to(tl.float32)), 0, _add_within_run)[1]
            carry = _carried_in(rows, carries, earlier_tiles, first_row, column, WIDTH, ROWS)
            grad += tl.where(keys == first_row, carry[None, :], 0.0)
            param, mean, squares = _descend(
                param, mean, squares, grad, clock, tick, log_beta1, log_beta2, eps, decay, ADAM
            )
        _store_state(weights, means, all_squares, at, mask, param, mean, squares, ADAM)

    if row_clocks is not None:
        if values is not None:
            steps += tl.load(tick)
            rates += tl.load(tick + 1)
        tl.debug_barrier()  # several warps may read one row's clock
        tl.store(row_clocks + 2 * wide_row, steps, owned)
        tl.store(row_clocks + 2 * wide_row + 1, rates, owned)
