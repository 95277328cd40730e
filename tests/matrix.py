"""The tests that every kernel passes.

A backend's test file subclasses `Matrix` and defines a `target` fixture that yields a `Target`.
"""

from dataclasses import dataclass, replace

import pytest
import torch

from iofm_ext import interaction, table_interaction
from iofm_ext.ops.problem import DTYPES
from iofm_ext.ops.verify import INPUTS, Case, draw_inputs, error_ratios, evaluate


@dataclass(frozen=True)
class Target:
    backend: str
    device: str = "cpu"
    dtypes: tuple = DTYPES
    # Emulators and interpreters are slow: they leave out LARGE_CASES, and check gradients along
    # random directions instead of element by element.
    simulated: bool = False


CASES = {
    "one-of-each": Case(1, 2, 1, 1),
    "one-sample": Case(1, 5, 16, 16),
    "odd-sizes": Case(19, 5, 7, 5),
    "past-tile-edges": Case(33, 4, 33, 17),
    "three-fields": Case(35, 3, 72, 8),
    "narrow": Case(17, 9, 16, 32),
    "wide": Case(5, 3, 136, 136),
    "masked": Case(21, 6, 10, 12, absent=0.4),
    "dropout": Case(18, 5, 37, 16, dropout=0.3, absent=0.1),
    "shared-dropout": Case(9, 4, 16, 8, dropout=0.5, shared_dropout=True),
    "small-embeddings": Case(16, 5, 32, 16, std=0.01),
    "common-mean": Case(16, 5, 32, 16, mean=1.0, std=0.1),
    "narrow-common-mean": Case(16, 5, 16, 16, mean=1.0, std=0.1),
    "table": Case(40, 4, 16, 16, table_rows=6, absent=0.2),
    "table-values-dropout": Case(37, 4, 9, 20, table_rows=5, values=True, dropout=0.2, sparse=True),
}
LARGE_CASES = {
    "frappe": Case(128, 10, 256, 256, dropout=0.2),
    "movielens": Case(2050, 3, 256, 8),
    "criteo": Case(150, 39, 16, 32, absent=0.1),
    "most-fields": Case(2, 256, 4, 4),
    "widest": Case(7, 3, 1024, 1024),
    "table-many-repeats": Case(4500, 6, 24, 40, table_rows=50, absent=0.1),
    "table-no-repeats": Case(300, 7, 64, 64, table_rows=100_000, sparse=True),
    "table-wide-dropout": Case(200, 8, 100, 130, table_rows=12, dropout=0.2),
}
SMALL = Case(6, 4, 5, 3)


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def inputs_on(target, case, dtype=torch.float32):
    return {name: tensor.to(target.device) for name, tensor in draw_inputs(case, dtype).items()}


def assert_accurate(target, case, dtype):
    if dtype not in target.dtypes:
        pytest.skip(f"{target.backend} does not take {dtype} here")
    ratios = error_ratios(case, target.backend, target.device, dtype)
    assert all(ratio <= 1 for ratio in ratios.values()), ratios


def assert_identical(left, right):
    for name in left:
        assert torch.equal(left[name], right[name]), name


class Matrix:
    @pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
    @pytest.mark.parametrize("name", CASES)
    def test_outputs_and_gradients(self, target, name, dtype):
        assert_accurate(target, CASES[name], dtype)

    @pytest.mark.parametrize("dtype", DTYPES[:3], ids=dtype_name)
    @pytest.mark.parametrize("name", LARGE_CASES)
    def test_large_outputs_and_gradients(self, target, name, dtype):
        if target.simulated:
            pytest.skip("too slow to simulate")
        assert_accurate(target, LARGE_CASES[name], dtype)

    @pytest.mark.parametrize("table_rows", [0, 4], ids=["dense", "table"])
    def test_gradcheck(self, target, table_rows):
        if torch.float64 not in target.dtypes:
            pytest.skip(f"{target.backend} does not take float64")
        case = replace(SMALL, batch=3, absent=0.2, table_rows=table_rows)
        inputs = inputs_on(target, case, torch.float64)
        options = {"temperature": 0.7, "dropout": 0.25, "backend": target.backend}

        def scores(embeddings, *parameters):
            torch.manual_seed(1)
            if table_rows:
                return table_interaction(embeddings, inputs["index"], *parameters, **options)
            return interaction(embeddings, *parameters, mask=inputs["mask"], **options)

        leaves = [inputs[name].requires_grad_() for name in INPUTS]
        assert torch.autograd.gradcheck(scores, leaves, fast_mode=target.simulated)

    def test_results_repeat_bit_for_bit(self, target):
        case = CASES["dropout"] if target.simulated else LARGE_CASES["table-wide-dropout"]
        inputs = inputs_on(target, case)
        assert_identical(*(evaluate(case, inputs, target.backend) for _ in range(2)))

    def test_strided_and_misaligned_inputs(self, target):
        case = replace(SMALL, embed=8, absent=0.2)
        inputs = inputs_on(target, case)
        strided = {name: torch.stack([x, x], -1)[..., 1] for name, x in inputs.items()}
        shifted = {
            name: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)
            for name, x in inputs.items()
        }
        expected = evaluate(case, inputs, target.backend)
        assert_identical(evaluate(case, strided, target.backend), expected)
        assert_identical(evaluate(case, shifted, target.backend), expected)

    def test_lazy_zeros_and_negations(self, target):
        inputs = inputs_on(target, SMALL)
        *others, projection = leaves = [inputs[name].requires_grad_() for name in INPUTS]
        scores = interaction(*leaves, backend=target.backend)
        negated = torch._neg_view(-projection)
        assert torch.equal(interaction(*others, negated, backend=target.backend), scores)
        assert not any(x.any() for x in torch.autograd.grad(scores.sgn().sum(), leaves))

    def test_inference_gives_the_training_scores(self, target):
        case = CASES["masked"]
        inputs = inputs_on(target, case)
        tensors = [inputs[name] for name in INPUTS]
        scores = interaction(*tensors, case.temperature, inputs["mask"], backend=target.backend)
        torch.testing.assert_close(scores, evaluate(case, inputs, target.backend)["scores"])

    @pytest.mark.parametrize("case", [replace(SMALL, batch=0), replace(SMALL, fields=1)], ids=str)
    def test_no_pairs_at_all(self, target, case):
        results = evaluate(case, inputs_on(target, case), target.backend)
        assert results["scores"].shape == (case.batch,)
        assert not any(result.any() for result in results.values())

    def test_rows_without_a_live_pair_score_zero(self, target):
        inputs = inputs_on(target, replace(SMALL, absent=1.0))
        inputs["mask"][::2, 1] = True
        assert not any(x.any() for x in evaluate(SMALL, inputs, target.backend).values())

    def test_absent_fields_may_hold_anything(self, target):
        case = replace(SMALL, absent=0.3)
        inputs = inputs_on(target, case)
        expected = evaluate(case, inputs, target.backend)
        inputs["embeddings"][~inputs["mask"]] = torch.nan
        assert_identical(evaluate(case, inputs, target.backend), expected)

    def test_absent_table_slots_may_hold_any_value(self, target):
        case = replace(SMALL, absent=0.3, table_rows=5, values=True)
        inputs = inputs_on(target, case)
        expected = evaluate(case, inputs, target.backend)
        inputs["values"][inputs["index"] < 0] = torch.nan
        assert_identical(evaluate(case, inputs, target.backend), expected)

    @pytest.mark.parametrize("name", INPUTS)
    def test_a_live_nan_reaches_the_score(self, target, name):
        inputs = inputs_on(target, SMALL)
        inputs[name].view(-1)[0] = torch.nan
        scores = evaluate(SMALL, inputs, target.backend)["scores"]
        poisoned = 1 if name == "embeddings" else SMALL.batch
        assert scores[:poisoned].isnan().all()
        assert scores[poisoned:].isfinite().all()

    def test_an_index_past_the_table_scores_nan(self, target):
        case = replace(SMALL, table_rows=5)
        inputs = inputs_on(target, case)
        inputs["index"][1, 2], inputs["index"][4, 0] = 5, 2**40
        scores = evaluate(case, inputs, target.backend)["scores"]
        assert scores.isnan().tolist() == [False, True, False, False, True, False]

    @pytest.mark.parametrize("dropout", [0.0, 0.3])
    def test_a_lone_pair_gives_the_attention_no_gradient(self, target, dropout):
        inputs = inputs_on(target, Case(20, 2, 16, 8))
        leaves = [inputs[name].requires_grad_() for name in INPUTS]
        scores = interaction(*leaves, dropout=dropout, backend=target.backend)
        gradients = torch.autograd.grad(scores, leaves, inputs["grad_scores"])
        assert [bool(each.any()) for each in gradients] == [True, False, True, False, False, False]

    def test_huge_logits(self, target):
        case = replace(SMALL, temperature=1e-6)
        inputs = inputs_on(target, case)
        inputs["bias"] += 3  # every unit is on somewhere, so that no two logits tie
        results = evaluate(case, inputs, target.backend)
        torch.testing.assert_close(results["scores"], evaluate(case, inputs, "reference")["scores"])
        assert all(result.isfinite().all() for result in results.values())
