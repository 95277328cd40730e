"""The reference against the formula, and what bad arguments raise."""

import itertools

import pytest
import torch

from iofm_ext import interaction, table_interaction
from iofm_ext.ops.verify import INPUTS, Case, draw_inputs

BACKENDS = pytest.mark.parametrize("backend", ["cpu", "reference"])


def arguments(case=Case(5, 4, 6, 3, absent=0.3), dtype=torch.float32):  # noqa: B008
    inputs = draw_inputs(case, dtype)
    del inputs["grad_scores"]
    return inputs


def test_the_reference_is_the_formula():
    inputs = arguments(dtype=torch.float64)
    embeddings, input_aware, output_aware, weight, bias, projection = map(inputs.get, INPUTS)
    scores = interaction(**inputs, temperature=3.0, backend="reference")
    for row, present, score in zip(embeddings, inputs["mask"], scores, strict=True):
        weighted = norm = 0
        for pair, (i, j) in enumerate(itertools.combinations(range(4), 2)):
            if present[i] and present[j]:
                product = row[i] * row[j]
                logit = projection @ (weight @ (product * input_aware[pair]) + bias).relu() / 3
                weighted += logit.exp() * (product @ output_aware[pair])
                norm += logit.exp()
        assert float(score) == pytest.approx(float(weighted / norm if norm else 0))


@BACKENDS
def test_none_stands_for_ones(backend):
    inputs, ones = arguments(), torch.ones(6, 6)
    left, right = (
        interaction(**inputs | {"input_aware": x, "output_aware": x}, backend=backend)
        for x in (None, ones)
    )
    assert torch.equal(left, right)


@BACKENDS
@pytest.mark.parametrize("shared", [False, True])
def test_dropout_keeps_the_mean(backend, shared):
    inputs = arguments(Case(1, 3, 8, 4))
    inputs["embeddings"] = inputs["embeddings"].expand(40_000, -1, -1)
    dropped = interaction(**inputs, dropout=0.4, backend=backend, shared_dropout=shared)
    assert (dropped.mean() - interaction(**inputs)[0]).abs() < 4 * dropped.std() / 200


@BACKENDS
def test_shared_dropout_is_one_mask_for_all_pairs(backend):
    ones = (torch.ones(50, 4, 32), None, None, torch.ones(2, 32), torch.ones(2), torch.ones(2))
    for shared in (False, True):
        *_, pair_scores = interaction(
            *ones, dropout=0.5, backend=backend, shared_dropout=shared, return_pairs=True
        )
        assert bool((pair_scores == pair_scores[:, :1]).all()) == shared


@BACKENDS
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("embeddings", torch.ones(5, 4), ValueError),
        ("embeddings", torch.ones(5, 4, 6, dtype=torch.int64), TypeError),
        ("embeddings", [[[1.0]]], TypeError),
        ("input_aware", torch.ones(5, 6), ValueError),
        ("output_aware", torch.ones(6), ValueError),
        ("weight", torch.ones(3, 7), ValueError),
        ("weight", torch.ones(0, 6), ValueError),
        ("weight", torch.ones(3, 6, dtype=torch.float64), TypeError),
        ("bias", torch.ones(4), ValueError),
        ("bias", None, TypeError),
        ("projection", torch.ones(3, device="meta"), ValueError),
        ("mask", torch.ones(5, 4), TypeError),
        ("mask", torch.ones(5, 3, dtype=torch.bool), ValueError),
        ("temperature", 0.0, ValueError),
        ("temperature", -1.0, ValueError),
        ("temperature", torch.nan, ValueError),
        ("temperature", None, TypeError),
        ("temperature", torch.tensor(2.0, requires_grad=True), TypeError),
        ("dropout", None, TypeError),
        ("shared_dropout", "no", TypeError),
        ("dropout", 1.0, ValueError),
        ("dropout", -0.1, ValueError),
        ("backend", "fast", ValueError),
    ],
)
def test_a_bad_argument_is_named(backend, name, value, error):
    with pytest.raises(error, match=name):
        interaction(**{**arguments(), "backend": backend, name: value})


@BACKENDS
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("table", torch.ones(0, 6)),
        ("table", torch.ones(2, 4, 6)),
        ("index", torch.ones(5, 4)),
        ("values", torch.ones(5, 3)),
    ],
)
def test_a_bad_table_argument_is_named(backend, name, value):
    inputs = arguments(Case(5, 4, 6, 3, table_rows=9))
    inputs["table"] = inputs.pop("embeddings")
    with pytest.raises((TypeError, ValueError), match=name):
        table_interaction(**{**inputs, name: value}, backend=backend)


@pytest.mark.parametrize(("m", "k", "t"), [(257, 1, 1), (2, 1025, 1), (2, 1, 1025)])
def test_sizes_past_the_limits_are_refused(m, k, t):
    tensors = (torch.ones(1, m, k), None, None, torch.ones(t, k), torch.ones(t), torch.ones(t))
    with pytest.raises(ValueError, match="up to 256 fields"):
        interaction(*tensors)


def test_a_named_backend_never_falls_back():
    with pytest.raises(RuntimeError, match="backend 'cuda' cannot"):
        interaction(**arguments(), backend="cuda")
