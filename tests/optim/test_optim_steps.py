"""Every backend beside torch.optim, and beside the reference where torch has no counterpart."""

import pytest
import torch
from optim_cases import FUSED_GPU, NAMES, parameter, skewed_rows, sparse_gradient, use_backend
from torch.testing import assert_close

from iofm_ext import optim

pytestmark = pytest.mark.parametrize("name", NAMES)
every_backend = pytest.mark.parametrize("backend", ["native", "reference", FUSED_GPU])
kernels = pytest.mark.parametrize("backend", ["native", FUSED_GPU])


def beside_torch(name, start, device, **settings):
    """Ours, and torch's in float64."""
    ours, theirs = parameter(start, device), parameter(start, dtype=torch.float64)
    return (
        (ours, getattr(optim, name)([ours], **settings)),
        (theirs, getattr(torch.optim, name)([theirs], **settings)),
    )


def step_both(ours, theirs, grad):
    ours[0].grad, theirs[0].grad = grad, grad.cpu().double().to_dense()
    ours[1].step()
    theirs[1].step()


@every_backend
@pytest.mark.parametrize("shape", [(), (37, 31)])
@pytest.mark.parametrize("weight_decay", [0, 0.1])
def test_dense_steps_equal_torch(monkeypatch, name, backend, shape, weight_decay):
    device = use_backend(monkeypatch, backend)
    extra = {"betas": (0.8, 0.99)} if name == "Adam" else {"initial_accumulator_value": 0.1}
    ours, theirs = beside_torch(
        name, torch.randn(shape), device, lr=0.05, weight_decay=weight_decay, eps=1e-3, **extra
    )
    for lr in (0.05, 0.05, 0.01):
        ours[1].set_lr(lr)
        theirs[1].param_groups[0]["lr"] = lr
        step_both(ours, theirs, torch.randn(shape, device=device))
    assert_close(ours[0].cpu(), theirs[0].float(), rtol=1e-6, atol=1e-6)


@every_backend
@pytest.mark.parametrize("weight_decay", [0, 0.1])
def test_gaps_of_up_to_three_steps_equal_dense_torch(monkeypatch, name, backend, weight_decay):
    device = use_backend(monkeypatch, backend)
    ours, theirs = beside_torch(name, torch.randn(6, 5), device, lr=0.05, weight_decay=weight_decay)
    for rows in ([0, 1, 0, 0], [2, 0], [], [5, 3, 5, 4], [1, 0]):
        step_both(ours, theirs, sparse_gradient(ours[0], rows))
    ours[1].catch_up()
    assert_close(ours[0].cpu(), theirs[0].float(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("lr", "weight_decay"), [(1e-3, 0.05), (1e-2, 1e-5), (1e-3, 1e-7)])
def test_long_gaps_stay_near_dense_torch(name, lr, weight_decay):
    start = 0.1 * torch.randn(6, 64, dtype=torch.float64)
    ours, theirs = beside_torch(name, start, "cpu", lr=lr, weight_decay=weight_decay)
    for _ in range(20):
        step_both(ours, theirs, sparse_gradient(ours[0], range(6), scale=3e-4))
    start, nothing, done = theirs[0].detach().clone(), sparse_gradient(ours[0], []), 0
    for row, gap in enumerate([5, 10, 30, 100, 300, 1000]):
        for _ in range(gap - done):
            step_both(ours, theirs, nothing)
        done = gap
        ours[1].catch_up(torch.tensor([row]))
        error, distance = (ours[0] - theirs[0])[row].norm(), (theirs[0] - start)[row].norm()
        assert error < 0.06 * distance, gap


def test_missed_steps_keep_the_rates_they_had(name):
    start = 5 + torch.rand(1, 8)
    ours, theirs = beside_torch(name, start, "cpu", lr=1e-2, weight_decay=0.1)
    step_both(ours, theirs, sparse_gradient(ours[0], [0], scale=0.0))
    for _ in range(30):
        step_both(ours, theirs, sparse_gradient(ours[0], []))
    ours[1].set_lr(0.0)
    ours[1].catch_up()
    assert_close(start - ours[0], start - theirs[0].float(), rtol=0.02, atol=0)


def run_with_gaps(name, start, device, batches):
    param = parameter(start, device)
    optimizer = getattr(optim, name)([param], lr=0.01, weight_decay=1e-3)
    for rows, values, idle_steps in batches:
        optimizer.catch_up(torch.cat([rows[::2], torch.tensor([-1, 0, len(start), 2**32 + 1])]))
        param.grad = sparse_gradient(param, rows, values)
        optimizer.step()
        optimizer.state[param]["clock"] += torch.tensor([1, 0.01], device=device) * idle_steps
    optimizer.catch_up()
    return {"param": param, **optimizer.state[param]}


@kernels
@pytest.mark.parametrize(("row_shape", "count"), [((), 300), ((16,), 70), ((5, 14), 20)])
def test_kernels_equal_the_reference(monkeypatch, name, backend, row_shape, count):
    start = torch.randn(40, *row_shape)
    batches = [
        (skewed_rows(40, count), torch.randn(count, *row_shape), idle_steps)
        for idle_steps in (21, 100_000 if row_shape == () else 0)
    ]
    found = run_with_gaps(name, start, use_backend(monkeypatch, backend), batches)
    expected = run_with_gaps(name, start.double(), use_backend(monkeypatch, "reference"), batches)
    assert_close(found, expected, rtol=1e-4, atol=1e-5, check_dtype=False, check_device=False)


@pytest.mark.parametrize("width", [1, 16, 156, 1100])
def test_the_cpu_kernel_over_many_blocks_of_rows(monkeypatch, name, width):
    start = torch.randn(150, width)
    batches = [(skewed_rows(150, 200), torch.randn(200, width), idle) for idle in (0, 2, 9, 40)]
    found = run_with_gaps(name, start, "cpu", batches)
    expected = run_with_gaps(name, start.double(), use_backend(monkeypatch, "reference"), batches)
    assert_close(found, expected, rtol=1e-4, atol=1e-5, check_dtype=False)


def test_float64_kernel_equals_the_reference_to_rounding(monkeypatch, name):
    start = torch.randn(5000, 3, dtype=torch.float64)
    batches = [(skewed_rows(5000, 200), torch.randn(200, 3), idle) for idle in (0, 7, 300, 50_000)]
    found = run_with_gaps(name, start, "cpu", batches)
    expected = run_with_gaps(name, start, use_backend(monkeypatch, "reference"), batches)
    assert_close(found, expected, rtol=1e-9, atol=1e-12)


@kernels
def test_a_row_with_copies_in_many_tiles(monkeypatch, name, backend):
    device = use_backend(monkeypatch, backend)
    ours, theirs = beside_torch(name, torch.randn(3, 33), device, lr=0.1, eps=10.0)
    rows = torch.tensor([0] * 3 + [1] * 277 + [2] * 9)[torch.randperm(289)]
    step_both(ours, theirs, sparse_gradient(ours[0], rows))
    assert_close(ours[0].cpu(), theirs[0].float())


@every_backend
def test_a_nan_gradient_reaches_its_own_row_alone(monkeypatch, name, backend):
    param = parameter(torch.randn(4, 2), use_backend(monkeypatch, backend))
    values = torch.ones(4, 2)
    values[1] = torch.nan
    param.grad = sparse_gradient(param, [0, 1, 2, 1], values)
    getattr(optim, name)([param], weight_decay=0.1).step()
    assert param.isnan().all(1).tolist() == param.isnan().any(1).tolist() == [0, 1, 0, 0]


def test_results_do_not_depend_on_the_thread_count(threads, name):
    start = torch.randn(20_000, 10)
    batches = [(skewed_rows(20_000, 20_000), torch.randn(20_000, 10), 5) for _ in range(2)]
    results = []
    for count in (1, 3):
        threads(count)
        results.append(run_with_gaps(name, start, "cpu", batches))
    assert_close(*results, rtol=0, atol=0)


def test_tables_with_different_rows_in_one_step(name):
    starts = [torch.randn(9, 1), torch.randn(9, 4), torch.randn(9, 4), torch.randn(3)]
    ours = [parameter(start) for start in starts]
    theirs = [parameter(start) for start in starts]
    for mine, other, rows in zip(ours, theirs, ([1, 2, 1], [1, 2, 1], [1, 2, 8], [0]), strict=True):
        mine.grad = sparse_gradient(mine, rows)
        other.grad = mine.grad.to_dense()
    getattr(optim, name)(ours, eps=1.0).step()
    getattr(torch.optim, name)(theirs, eps=1.0).step()
    assert_close(ours, theirs)


def test_a_dense_gradient_after_sparse_ones(name):
    ours, theirs = beside_torch(name, torch.randn(5, 3), "cpu", lr=0.05, weight_decay=0.1)
    for rows in ([0], [1], None, [2], [3]):
        grad = torch.randn(3, 5).T if rows is None else sparse_gradient(ours[0], rows)
        step_both(ours, theirs, grad)
    ours[1].catch_up()
    assert_close(ours[0], theirs[0].float())


@pytest.mark.parametrize("start", [torch.randn(4, 6).T, torch.randn(6, 4).bfloat16()])
def test_strided_and_half_precision_parameters(name, start):
    ours, theirs = beside_torch(name, start, "cpu", lr=0.5, weight_decay=0.1)
    for rows in ([0, 2, 0], [5]):
        step_both(ours, theirs, sparse_gradient(ours[0], rows))
    ours[1].catch_up()
    tolerance = 8 * torch.finfo(start.dtype).eps
    assert_close(ours[0].double(), theirs[0], rtol=tolerance, atol=tolerance)


def test_sparse_training_ends_where_dense_training_does(name):
    """Logistic regression on rare ids, with enough L2 to halve an idle row between its visits."""
    truth = torch.randn(300, 1)
    tables = [torch.nn.Embedding(300, 1, sparse=sparse) for sparse in (True, False)]
    tables[1].load_state_dict(tables[0].state_dict())
    ours = getattr(optim, name)(tables[0].parameters(), lr=0.05, weight_decay=3e-3)
    theirs = getattr(torch.optim, name)(tables[1].parameters(), lr=0.05, weight_decay=3e-3)
    for _ in range(400):
        ids = skewed_rows(300, 64).view(32, 2)
        labels = torch.bernoulli(truth[ids].sum(1).sigmoid())
        ours.catch_up(ids)
        for table, optimizer in zip(tables, (ours, theirs), strict=True):
            optimizer.zero_grad()
            scores = table(ids).sum(1)
            torch.nn.functional.binary_cross_entropy_with_logits(scores, labels).backward()
            optimizer.step()
    ours.catch_up()
    assert (tables[0].weight - tables[1].weight).norm() < 0.05 * tables[1].weight.norm()
