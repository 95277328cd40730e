"""The kernels around the op, each beside the PyTorch that defines it."""

import pytest
import torch
from torch.testing import assert_close

from iofm_ext.models import base, build
from iofm_ext.training.step import summed_loss

pytest.importorskip("triton")

from iofm_ext.models.gathered import Gathered
from iofm_ext.ops.triton.step import sorting
from iofm_ext.ops.triton.step.loss import add_loss
from iofm_ext.ops.triton.step.products import Products
from iofm_ext.ops.triton.step.row_sums import Copies, sum_copies
from iofm_ext.ops.triton.step.sorting import Sorted, sort_rows

DIMS = [2, 40, 7]
ROWS = {
    "one": lambda: torch.tensor([3]),
    "shuffled": lambda: torch.randint(-2, 60, (4700,)),
    "by-field": lambda: torch.cat([torch.randint(5, (700,)) + 5 * n for n in (0, 2, 1)]),
    "whole-chunks": lambda: torch.full((1024,), 7),
}


@pytest.mark.parametrize("name", ROWS)
def test_the_sort_is_stable(device, name):
    rows = ROWS[name]().to(device)
    expected = rows.clamp(-1, 50).sort(stable=True)
    assert_close(tuple(sort_rows(rows, 50)), tuple(expected), check_dtype=False)


def test_long_lists_and_huge_tables_take_torchs_sort(device, monkeypatch):
    monkeypatch.setattr(sorting, "launch", None)
    for rows, table_rows in [
        (torch.randint(9, (2**18 + 1,)), 9),
        (torch.tensor([2**33, 1]), 2**34),
    ]:
        found = sort_rows(rows.to(device), table_rows)
        assert_close(
            tuple(found), tuple(rows.sort(stable=True)), check_dtype=False, check_device=False
        )


@pytest.mark.parametrize(("widths", "hot"), [((5, 1), 300), ((70,), 40), ((1,), 65 * 128)])
def test_each_rows_copies_add_up(device, widths, hot):
    rows = torch.cat([torch.randint(-1, 11, (50,)), torch.full((hot,), 4)]).to(device)
    gradients = [torch.randn(len(rows), 1, width, device=device) for width in widths]
    sums = sum_copies(Copies(gradients), Sorted(*rows.sort(stable=True)), 10, by_row=True)
    members = (rows == torch.arange(10, device=device)[:, None]).double()
    expected = [members @ each[:, 0].double() for each in gradients]
    assert_close(list(sums), expected, check_dtype=False, rtol=1e-5, atol=1e-4)


def gathered_scores(model, ids, values):
    linear = getattr(model, "linear", None)
    features = Gathered(model.fields, ids, values, (), model.tables(), linear, model.bias)
    return features.flag(model._score(features))


@pytest.fixture
def both_ways(device, monkeypatch):
    """Gives function(scores of a model), through the fused lookup and through plain PyTorch."""
    monkeypatch.setattr(base, "fuses_on_gpu", lambda *_: False)

    def results(model, ids, values, function):
        model.to(device)
        inputs = ids.to(device), None if values is None else values.to(device)
        for parameter in model.parameters():
            parameter.detach().normal_(std=0.5)
        found = []
        for forward in (gathered_scores, type(model).__call__):
            torch.manual_seed(0)
            found.append(function(forward(model, *inputs), model))
        return found

    return results


def with_gradients(scores, model):
    wanted = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(scores.square().sum(), wanted)
    return scores, [(each.is_sparse, each.to_dense()) for each in gradients]


def ragged(*slots, dims=DIMS, batch=19):
    ids = torch.stack([torch.randint(-1, size, (batch, *slots)) for size in dims], 1)
    values = torch.randn(ids.shape) * (torch.rand(ids.shape) > 0.2)
    return ids, values.masked_fill(ids < 0, torch.nan)


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    ("name", "options", "slots"),
    [
        ("lr", {"field_dropout": 0.4}, ()),
        ("fm", {"embed_dim": 70}, (2,)),
        ("fnn", {"embed_dim": 3, "hidden": [4]}, ()),
        ("ipnn", {"embed_dim": 3, "hidden": [4]}, ()),
        ("fm-dnn", {"embed_dim": 3, "hidden": [4]}, ()),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_the_lookup_gives_pytorchs_scores_and_gradients(both_ways, name, options, slots, sparse):
    model = build(name, DIMS, sparse=sparse, **options)
    assert_close(*both_ways(model, *ragged(*slots), with_gradients), rtol=1e-4, atol=1e-3)


def test_rows_without_fields_or_values_and_a_frozen_table(both_ways):
    model = build("fm", [9], embed_dim=2, fieldless=True)
    model.embedding.requires_grad_(False)
    ids = ragged(dims=[9] * 70, batch=3)[0].short()
    assert_close(*both_ways(model, ids, None, with_gradients), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_the_lookup_has_a_second_derivative(both_ways, sparse):
    def curvature(scores, model):
        tables = [table.weight for table in model.tables()]
        slopes = torch.autograd.grad(scores.square().sum(), tables, create_graph=True)
        if sparse:  # torch differentiates no sparse gradient of its own embedding
            return [slope.detach().to_dense() for slope in slopes]
        return with_gradients(torch.cat([slope.flatten() for slope in slopes]) / 100, model)

    model = build("fm", DIMS, embed_dim=2, sparse=sparse)
    assert_close(*both_ways(model, *ragged(2), curvature), rtol=1e-4, atol=1e-4)


def test_a_stray_id_scores_nan_and_teaches_nothing(device):
    model = build("fm", DIMS, embed_dim=2, init_std=1.0).to(device)
    ids = torch.tensor([[0, 1, 2], [2, 5, 5], [1, -2, 6], [1, 2**40, 6]], device=device)
    scores, gradients = with_gradients(gathered_scores(model, ids, None), model)
    assert scores.isnan().tolist() == [False, True, True, True]
    assert_close(gradients, with_gradients(gathered_scores(model, ids[:1], None), model)[1])


@pytest.mark.parametrize(("pairs", "rank", "embed"), [(1, 1, 1), (300, 3, 17), (45, 16, 32)])
def test_products_and_their_two_derivatives(device, pairs, rank, embed):
    sizes = [(pairs, rank), (rank, embed), (rank, embed)]
    factors = [torch.randn(size, device=device, requires_grad=True) for size in sizes]
    results = []
    for multiply in (Products.apply, lambda left, *rights: [left @ right for right in rights]):
        first, second = multiply(*factors)
        loss = (first.square() + second).sum()
        slopes = torch.autograd.grad(loss, factors, retain_graph=True)
        (slope,) = torch.autograd.grad(loss, factors[0], create_graph=True)
        results.append((first, second, slopes, torch.autograd.grad(slope.sum(), factors)))
    assert_close(*results, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("count", [7, 5000])
def test_the_loss_and_its_gradient(device, squared, count):
    scores, labels = 30 * torch.randn(count, device=device), torch.rand(count, device=device)
    weights = torch.rand(count, device=device) if count == 7 else None
    total = torch.ones((), dtype=torch.float64, device=device)
    slopes = add_loss(total, squared, scores, labels, weights, 0.5)
    loss = summed_loss(squared, scores.requires_grad_(), labels, weights)
    assert_close((total.float(), slopes), (1 + loss, *torch.autograd.grad(0.5 * loss, scores)))
    add_loss(total, squared, torch.full_like(labels, torch.nan), labels, weights, 0.5)
    assert total.isnan()
