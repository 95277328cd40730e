"""On a GPU, the pairs among fields that all samples share are scored once."""

import numpy as np
import pytest
import torch
from app_support import log
from matrix import Target, inputs_on

from iofm_ext import Classifier, interaction
from iofm_ext.ops import backends, shared_fields
from iofm_ext.ops.verify import INPUTS, Case

SHARED = [4, 0, 2]


@pytest.fixture
def parts(gpu, monkeypatch):
    """The samples and pairs of each part that a kernel scores."""
    found = []
    for kernel in map(backends.kernel, ("cuda", "triton")):

        def forward_part(problem, scores, run=kernel.forward_part):
            found.append((len(scores), len(problem.input_aware)))
            return run(problem, scores)

        monkeypatch.setattr(kernel, "forward_part", forward_part)
    monkeypatch.setattr(shared_fields, "FEWEST_SAVED_PRODUCTS", 1)
    return found


@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize("context", [[1, 1, 1], [1, 0, 1], [0, 0, 1]], ids=str)
@pytest.mark.parametrize("temperature", [2.0, 1e-5])
def test_the_scores_are_those_of_whole_rows(parts, backend, context, temperature):
    if reason := backends.why_unavailable(backend, torch.device("cuda", 0), torch.float32):
        pytest.skip(reason)
    inputs = inputs_on(Target(backend, "cuda"), Case(19, 5, 7, 6, absent=0.4))
    inputs["embeddings"][:, SHARED] = inputs["embeddings"][:1, SHARED]
    inputs["mask"][:, SHARED] = torch.tensor(context, dtype=torch.bool, device="cuda")
    arguments = *(inputs[name] for name in INPUTS), temperature, inputs["mask"], 0.0
    with torch.no_grad():
        found = interaction(*arguments, backend, shared_fields=SHARED)
        torch.testing.assert_close(found, interaction(*arguments, "reference"))
        with pytest.raises(ValueError, match=r"must lie in 0 to 4, not \[0, 5\]"):
            interaction(*arguments, backend, shared_fields=[0, 5])
    assert parts == [(19, 7), (1, 3)]


def test_rank_tells_the_op_which_fields_the_context_fills(parts):
    rows = log(200)[["genre", "item", "device", "daytime", "click"]]
    fitted = Classifier(epochs=1, embed_dim=4, device="cpu").fit(rows, "click")
    question = rows[["genre", "device", "daytime"]][:1], rows[["item"]][:30]
    expected = fitted.rank(*question).scores
    fitted.predictor_.to("cuda")
    np.testing.assert_allclose(fitted.rank(*question).scores, expected, atol=1e-6)
    assert parts == [(30, 3), (1, 3)]
