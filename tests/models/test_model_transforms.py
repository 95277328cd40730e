import pytest
import torch

from iofm_ext import models


@pytest.mark.parametrize("name", models.MODELS)
def test_func_grad_gives_autograds_gradients(name):
    model = models.build(name, [4, 5, 6]).eval().double()
    ids, weights = torch.tensor([[1, 2, 3], [0, -1, 5]]), dict(model.named_parameters())
    found = torch.func.grad(lambda w: torch.func.functional_call(model, w, ids).sum())(weights)
    expected = torch.autograd.grad(model(ids).sum(), list(weights.values()))
    torch.testing.assert_close(tuple(found.values()), expected)
