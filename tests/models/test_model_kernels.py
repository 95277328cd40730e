"""The CPU kernel for the sums of LR, FM and FFM, against the same models in plain PyTorch."""

import pytest
import torch
from model_cases import DIMS, ragged_batch, random_ids, random_model
from torch.profiler import profile

from iofm_ext.models.listed import Listed
from iofm_ext.ops import cpu

NINE = [*DIMS, 1, 300, 2, 6, 700]


def results(model, *inputs):
    model.zero_grad()
    torch.manual_seed(0)
    scores = model(*inputs)
    scores.backward(torch.linspace(-1, 2, len(scores), dtype=scores.dtype))
    return [scores.detach(), *(parameter.grad.to_dense() for parameter in model.parameters())]


def plain_results(model, *inputs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Listed, "takes", lambda *_: False)
        return results(model, *inputs)


@pytest.mark.parametrize("instruction_set", cpu.INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("slots", [(), (3,)], ids=["single", "multi-valued"])
@pytest.mark.parametrize("name", ["fm", "nfm", "ffm"])
def test_every_width(monkeypatch, instruction_set, dtype, slots, name):
    monkeypatch.setattr(cpu, "instruction_set", instruction_set)
    assert_every_width(name, dtype, slots)


def assert_every_width(name, dtype, slots):
    ids, values = ragged_batch(20, NINE, slots)
    for width in (1, 2, 3, 4, 8, 16, 21):
        options = {"batch_norm": False, "sparse": width % 3 > 0, "field_dropout": 0.2}
        model = random_model(name, NINE, embed_dim=width, **options).to(dtype).train()
        for inputs in ((ids, values), (ids.int(),)):
            expected = plain_results(model, *inputs)
            tolerance = 1e3 * torch.finfo(dtype).eps
            for found, wanted in zip(results(model, *inputs), expected, strict=True):
                assert (found - wanted).abs().max() <= tolerance * max(wanted.abs().max(), 1)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", ["lr", "fm", "ffm"])
def test_the_number_of_threads_changes_no_bit_of_the_tables(threads, name, sparse):
    model = random_model(name, NINE, embed_dim=20, batch_norm=False, sparse=sparse).float()
    inputs = ragged_batch(2000, NINE, (2,))
    threads(1)
    expected = results(model, *inputs)
    threads(3)
    assert all(map(torch.equal, results(model, *inputs), expected))


def test_a_sparse_gradient_names_each_present_row_once():
    model = random_model("ffm", NINE, sparse=True)
    ids, values = ragged_batch(50, NINE)
    model(ids, values).sum().backward()
    present = model.table_rows(ids)[(ids >= 0) & (values != 0)]
    for table in model.tables():
        assert torch.equal(table.weight.grad._indices()[0], present.unique())


@pytest.mark.parametrize("name", ["lr", "fm", "ffm", "nfm"])
def test_no_embeddings_are_gathered(name):
    model = random_model(name, sparse=True)
    with profile() as profiler:
        model(random_ids(8)).sum().backward()
    assert not [event.name for event in profiler.events() if "embedding" in event.name]


@pytest.mark.parametrize("name", ["lr", "fm", "ffm"])
def test_a_second_derivative_is_that_of_plain_pytorch(name, monkeypatch):
    model, inputs = random_model(name), ragged_batch()
    weights = [table.weight for table in model.tables()]

    def second():
        first = torch.autograd.grad(model(*inputs).square().sum(), weights, create_graph=True)
        return torch.autograd.grad(sum(part.square().sum() for part in first), weights)

    fused = second()
    monkeypatch.setattr(Listed, "takes", lambda *_: False)
    torch.testing.assert_close(fused, second())


@pytest.mark.parametrize("name", ["lr", "fm", "ffm"])
def test_fields_may_share_a_table(name):
    dims = [7, 4, 7, 3]
    model = random_model(name, dims, table_of=[2, 1, 2, 3], sparse=True).eval()
    inputs = ragged_batch(30, dims, (2,))
    torch.testing.assert_close(results(model, *inputs), plain_results(model, *inputs))


def test_a_table_that_is_too_short_is_not_read_past_its_end():
    model = random_model("fm")
    model.embedding = torch.nn.Embedding(2, 3).double()
    with pytest.raises(IndexError):
        model(random_ids(8))
