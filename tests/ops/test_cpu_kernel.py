from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matrix import CASES, LARGE_CASES, Matrix, Target, assert_accurate, assert_identical, inputs_on

from iofm_ext import interaction, table_interaction
from iofm_ext.ops import cpu, launch
from iofm_ext.ops.problem import Problem
from iofm_ext.ops.verify import INPUTS, Case, evaluate

CPU = Target("cpu")


@pytest.fixture(params=cpu.INSTRUCTION_SETS)
def target(request, monkeypatch):
    monkeypatch.setattr(cpu, "instruction_set", request.param)
    return CPU


class TestCpu(Matrix):
    pass


@pytest.mark.parametrize("count", [2, 3, 7])
@pytest.mark.parametrize("name", ["criteo", "table-many-repeats", "table-wide-dropout"])
def test_threads_are_accurate_and_repeat(threads, count, name):
    case = LARGE_CASES[name]
    threads(count)
    assert_accurate(CPU, case, torch.float32)
    inputs = inputs_on(CPU, case)
    assert_identical(evaluate(case, inputs, "cpu"), evaluate(case, inputs, "cpu"))


def test_the_thread_count_may_change_before_backward(threads):
    case = LARGE_CASES["criteo"]
    inputs = inputs_on(CPU, case, torch.float64)
    leaves = [inputs[name].requires_grad_() for name in INPUTS]
    threads(5)
    scores = interaction(*leaves, case.temperature, inputs["mask"], backend="cpu")
    threads(2)
    gradients = torch.autograd.grad(scores, leaves, inputs["grad_scores"])
    expected = evaluate(case, inputs, "reference")
    torch.testing.assert_close(gradients, [expected[f"grad_{name}"] for name in INPUTS])


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    case=st.builds(
        Case,
        batch=st.integers(1, 150),
        fields=st.integers(2, 9),
        embed=st.integers(1, 80),
        hidden=st.integers(1, 80),
        absent=st.sampled_from([0, 0.1, 0.8]),
        dropout=st.sampled_from([0, 0.4]),
        shared_dropout=st.booleans(),
        table_rows=st.sampled_from([0, 1, 4, 1000]),
    ),
    values=st.booleans(),
    instruction_set=st.sampled_from(cpu.INSTRUCTION_SETS),
)
def test_any_shape(case, values, instruction_set):
    case = replace(case, values=values and case.table_rows > 0)
    inputs = inputs_on(CPU, case, torch.float64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "instruction_set", instruction_set)
        results = evaluate(case, inputs, "cpu")
    torch.testing.assert_close(results, evaluate(case, inputs, "reference"), atol=1e-9, rtol=1e-9)


def test_an_unknown_instruction_set_is_named(monkeypatch):
    monkeypatch.setattr(cpu, "instruction_set", "mmx")
    with pytest.raises(ValueError, match="IOFM_CPU_ISA is 'mmx'"):
        assert_accurate(CPU, CASES["odd-sizes"], torch.float32)


@pytest.mark.parametrize("table_rows", [0, 3])
@pytest.mark.parametrize("dropout", [0, 0.2])
def test_a_batch_too_large_to_keep_every_pair_score(table_rows, dropout):
    case = Case(1500, 39, 2, 1, absent=0.1, dropout=dropout, table_rows=table_rows)
    inputs = inputs_on(CPU, replace(case, batch=30), torch.float64)
    for name in ("grad_scores", *(["index"] if table_rows else ["embeddings", "mask"])):
        inputs[name] = torch.cat([inputs[name]] * 50)
    torch.testing.assert_close(*(evaluate(case, inputs, name) for name in ("cpu", "reference")))


# From 64 columns on, backward's tables hold 16-bit integers.
COARSE = {
    "coarse": Case(40, 4, 64, 72),
    "coarse-small": Case(20, 4, 128, 70, std=0.01),
    "coarse-common-mean": Case(20, 4, 70, 66, mean=1.0, std=0.1, absent=0.2),
}


@pytest.mark.parametrize("name", COARSE)
def test_wide_rows_in_bfloat16(target, name):
    assert_accurate(target, COARSE[name], torch.bfloat16)


# Nearly every slot is live, so these go as panels; the last two pad their batch.
PANELS = [
    Case(64, 6, 16, 16),
    Case(93, 7, 11, 13, absent=0.02, dropout=0.3),
    Case(61, 5, 70, 90, absent=0.01, dropout=0.3, shared_dropout=True, table_rows=10**4),
]


@pytest.mark.parametrize("case", PANELS, ids=str)
def test_panels(target, case):
    assert_accurate(target, case, torch.float32)


@pytest.mark.parametrize("name", INPUTS[1:])
def test_a_nan_parameter_reaches_a_panels_scores(target, name):
    inputs = inputs_on(target, PANELS[0])
    inputs[name].view(-1)[0] = torch.nan
    assert evaluate(PANELS[0], inputs, "cpu")["scores"].isnan().all()


def test_nothing_leaks_from_a_panels_dead_slots(target):
    case = PANELS[1]
    inputs = inputs_on(target, case)
    inputs["mask"][4, 1:] = False
    expected = evaluate(case, inputs, "cpu")
    inputs["embeddings"][~inputs["mask"]] = torch.nan
    inputs["embeddings"][4] = inputs["grad_scores"][4] = torch.nan
    assert_identical(evaluate(case, inputs, "cpu"), expected)


def test_dead_pairs_stay_clear_of_a_live_nan(target):
    case = Case(64, 4, 16, 8, absent=1e-9)
    inputs = inputs_on(target, case)
    inputs["mask"][0, 3], inputs["embeddings"][0, 0] = False, torch.nan
    results, dead = evaluate(case, inputs, "cpu"), [2, 4, 5]
    assert not results["attention"][0, dead].any()
    assert results["grad_input_aware"][dead].isfinite().all()
    assert results["grad_output_aware"][dead].isfinite().all()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_value_of_zero_hides_an_index_past_the_table(backend):
    case = Case(6, 4, 5, 3, table_rows=5, values=True)
    inputs = inputs_on(CPU, case)
    inputs["index"][0, 0], inputs["values"][0, 0] = 99, 0
    assert all(result.isfinite().all() for result in evaluate(case, inputs, backend).values())


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_fields_that_are_the_same_in_every_row(target, dropout):
    case = Case(200, 6, 48, 64, absent=0.2, dropout=dropout, table_rows=90)
    inputs = inputs_on(target, case, torch.float64)
    inputs["index"][:, [0, 2, 3]] = torch.tensor([7, 8, 7])
    inputs["index"][:, 5] = -1
    torch.testing.assert_close(*(evaluate(case, inputs, name) for name in ("cpu", "reference")))


@pytest.mark.parametrize("batch", [5, 93, 1000])
def test_equal_rows_get_equal_scores(target, batch):
    inputs = inputs_on(target, Case(1, 7, 24, 13))
    rows = inputs["embeddings"].expand(batch, -1, -1)
    assert len(interaction(rows, *(inputs[name] for name in INPUTS[1:])).unique()) == 1


@pytest.mark.parametrize("mean", [0.0, 0.1])
def test_sums_stay_accurate_when_all_items_share_a_bucket(mean):
    assert_accurate(CPU, Case(2000, 12, 16, 16, mean=mean, std=0.01), torch.float32)


def test_sparse_table_gradients_accumulate():
    table = torch.randn(5000, 128, requires_grad=True)
    network = torch.randn(4, 128), torch.randn(4), torch.randn(4)

    def scores(index):
        return table_interaction(table, index, None, None, *network, backend="cpu", sparse=True)

    def gradient(index):
        return torch.autograd.grad(scores(index).sum(), table)[0]

    first, second = torch.randint(5000, (2, 1000, 3))
    expected = gradient(first).to_dense() + 2 * gradient(second).to_dense()
    for index in (first, second, second):
        scores(index).sum().backward()
    torch.testing.assert_close(table.grad.to_dense(), expected, atol=1e-4, rtol=1e-4)


def test_the_module_refuses_a_short_state():
    tensors = [torch.ones(shape) for shape in ((20, 3, 4), (3, 4), (3, 4), (5, 4), (5,), (5,))]
    problem = Problem(*tensors, None, None, None, None, 1.0, 0.0, False)
    outputs = launch.forward(problem, cpu, False, True)
    with pytest.raises(ValueError, match="state"):
        cpu.forward(problem, outputs._replace(state=outputs.state[:-1]))
    with pytest.raises(ValueError, match="state"):
        cpu.backward(problem, outputs.state[:-1], outputs.scores)
