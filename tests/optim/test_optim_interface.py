"""State, settings, errors, and fitting in with the rest of torch."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from optim_cases import NAMES, parameter, skewed_rows, sparse_gradient
from torch.testing import assert_close

from iofm_ext import optim

both = pytest.mark.parametrize("name", NAMES)


def table_and_layer(name, starts):
    table, layer = map(parameter, starts)
    groups = [{"params": [table], "weight_decay": 0.01}, {"params": [layer], "lr": 0.003}]
    return table, layer, getattr(optim, name)(groups, lr=0.07)


def train(table, layer, optimizer, seeds):
    for seed in seeds:
        torch.manual_seed(seed)
        table.grad = sparse_gradient(table, skewed_rows(len(table), 4))
        layer.grad = torch.randn_like(layer)
        optimizer.step()


@both
def test_state_resumes_bit_for_bit_with_rows_still_behind(name):
    unbroken = table_and_layer(name, [torch.randn(50, 3), torch.randn(7)])
    train(*unbroken, range(10))
    unbroken[2].set_lr([0.02, 0.001])
    state = unbroken[2].state_dict()
    assert all(type(t) is torch.Tensor for entry in state["state"].values() for t in entry.values())
    state["param_groups"] = json.loads(json.dumps(state["param_groups"]))
    resumed = table_and_layer(name, unbroken[:2])
    resumed[2].load_state_dict(state)
    for run in (unbroken, resumed, copied := copy.deepcopy(resumed)):
        train(*run, range(10, 20))
        run[2].catch_up()
    assert_close(resumed[:2], unbroken[:2], rtol=0, atol=0)
    assert_close(copied[:2], unbroken[:2], rtol=0, atol=0)


def test_state_that_does_not_fit_is_refused():
    run = table_and_layer("Adam", [torch.randn(50, 3), torch.randn(7)])
    train(*run, [0])
    state = run[2].state_dict()
    with pytest.raises(ValueError, match=r"parameter 0 is .*\(50, 3\).* expected .*\(60, 3\)"):
        table_and_layer("Adam", [torch.randn(60, 3), torch.randn(7)])[2].load_state_dict(state)
    with pytest.raises(ValueError, match="not from Adagrad"):
        table_and_layer("Adagrad", run[:2])[2].load_state_dict(state)
    with pytest.raises(ValueError, match=r"\[1, 1\] parameters"):
        optim.Adam(run[:2]).load_state_dict(state)


def test_a_parameter_that_outgrew_its_state_is_refused():
    table, layer, optimizer = table_and_layer("Adam", [torch.randn(50, 3), torch.randn(7)])
    train(table, layer, optimizer, [0])
    table.data = torch.randn(80, 3)
    with pytest.raises(ValueError, match="create a new optimizer"):
        optimizer.catch_up()


@pytest.mark.parametrize("row", [-1, 4])
def test_a_row_outside_the_table_changes_nothing(row):
    layer, table = parameter(torch.ones(2)), parameter(torch.ones(4, 2))
    layer.grad, table.grad = torch.ones(2), sparse_gradient(table, [0, row])
    with pytest.raises(ValueError, match="outside its table of 4 rows"):
        optim.Adam([layer, table]).step()
    assert (layer == 1).all() and (table == 1).all()


@pytest.mark.parametrize(
    "settings",
    [{"lr": -1}, {"lr": torch.nan}, {"weight_decay": -1}, {"eps": torch.inf}, {"betas": (0.9, 1)}],
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        optim.Adam([{"params": [parameter(torch.ones(1))], **settings}])


@both
def test_a_step_leaves_other_rows_and_their_state_alone(name):
    table = parameter(torch.ones(100, 2))
    optimizer = getattr(optim, name)([table], weight_decay=0.1)
    for _ in range(3):
        table.grad = sparse_gradient(table, [7, 7])
        optimizer.step()
    assert optimizer.lags
    assert (table != 1).any(1).nonzero().tolist() == [[7]]
    assert optimizer.state[table]["row_clock"].any(1).nonzero().tolist() == [[7]]
    optimizer.catch_up(torch.tensor([[3, -1], [3, 100]], dtype=torch.int32))
    assert (table != 1).any(1).nonzero().tolist() == [[3], [7]]


def test_adagrad_without_decay_keeps_no_row_clocks():
    table = parameter(torch.ones(100, 2))
    table.grad = sparse_gradient(table, [7])
    optimizer = optim.Adagrad([table])
    optimizer.step()
    assert not optimizer.lags
    assert set(optimizer.state[table]) == {"clock", "sum"}


@both
@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_schedulers_closures_and_hooks(name, kind):
    results, calls = [], []
    for package in (optim, torch.optim):
        param, unused = parameter(torch.arange(4.0)), parameter(torch.ones(1))
        optimizer = getattr(package, name)([param, unused], lr=kind(0.1))
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def closure(param=param, optimizer=optimizer):
            optimizer.zero_grad(set_to_none=False)
            loss = param.square().sum()
            loss.backward()
            return loss

        for _ in range(3):
            loss = optimizer.step(closure)
            schedule.step()
        results.append((param, unused, loss))
    assert_close(*results)
    assert len(calls) == 6


def test_autograd_sees_that_a_step_changed_the_parameter():
    param = parameter(torch.ones(3))
    loss = param.square().sum()
    param.grad = torch.ones(3)
    optim.Adam([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_training_does_not_import_the_compiler():
    script = """
import sys, torch
from iofm_ext.optim import Adam
param = torch.ones(2, requires_grad=True)
optimizer = Adam([param])
param.sum().backward()
optimizer.step()
optimizer.zero_grad()
optimizer.load_state_dict(optimizer.state_dict())
assert not {"torch._dynamo", "triton"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
@both
def test_a_captured_step_follows_new_gradients_and_rates(name):
    start, batches = (
        torch.randn(50, 16),
        [(skewed_rows(50, 99), torch.randn(99, 16)) for _ in "abcd"],
    )
    results = []
    for captured in (False, True):
        table = parameter(start, "cuda")
        optimizer = getattr(optim, name)([table], weight_decay=0.01)
        table.grad = sparse_gradient(table, *batches[0])
        optimizer.step()
        optimizer.catch_up(table.grad._indices())
        advance = optimizer.step
        if captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
            advance = graph.replay
        for number, (rows, values) in enumerate(batches):
            table.grad._indices().copy_(rows[None])
            table.grad._values().copy_(values)
            optimizer.set_lr(0.1 / (1 + number))
            advance()
        optimizer.catch_up()
        results.append(table)
    assert_close(*results, rtol=0, atol=0)
