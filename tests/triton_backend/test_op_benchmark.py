"""bench/op.py at toy sizes, so that its first minute on a GPU is not lost to a typo."""

import json
from unittest import mock

import harness
import op
import op_rivals
import pytest
import step_rivals
import torch

from iofm_ext import IOFM
from iofm_ext.ops.backends import KERNELS, why_unavailable

CPU = torch.device("cpu")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the benchmark on the toy shape, and returns its exit status and its results."""
    measure_peaks = op.measure_peaks
    monkeypatch.setattr(
        op, "measure_peaks", lambda name, device, *_: measure_peaks(name, device, 16, 0)
    )

    def run(options):
        path = tmp_path / "op.json"
        toy = f"--device cpu --shapes toy --compiler eager --seconds 0 {options}"
        return op.main([*toy.split(), "--out", str(path)]), json.loads(path.read_text())

    yield run
    op.use_precision("float32")


@pytest.mark.parametrize("form", op_rivals.FORMS)
def test_rivals_compute_the_same_function(form):
    arguments = op_rivals.draw_arguments((7, 4, 5, 3), torch.float64, CPU)
    for call in op_rivals.PASSES.values():
        expected = call(op_rivals.fused("reference"), arguments)()
        torch.testing.assert_close(call(op_rivals.eager(form, 4, CPU), arguments)(), expected)


@pytest.mark.parametrize("form", op_rivals.FORMS)
def test_the_plain_model_is_iofm(form):
    dims = step_rivals.field_dims(4, 20)
    plain = step_rivals.PlainIOFM(dims, 5, 3, op_rivals.eager(form, 4, CPU))
    ours = IOFM(dims, 5, 3, step_rivals.RANK, init_std=1.0)
    *attention, factor, input_basis, output_basis = ours.interaction.parameters()
    plain.others = torch.nn.ParameterList([factor, input_basis, output_basis, *attention])
    plain.embedding, plain.linear = ours.tables()
    ids = step_rivals.draw_batch(50, dims, CPU).ids
    torch.testing.assert_close(plain(ids), ours(ids), rtol=1e-4, atol=1e-4)


def test_every_part_runs_and_is_plotted(run, tmp_path):
    status, results = run(f"--parts {' '.join(op.PARTS)} --precisions tf32 bfloat16")
    assert status == 0 and results["complete"]
    assert {row["part"] for row in results["rows"]} == set(op.PARTS)
    assert results["machine"]["versions"]["torch"] == torch.__version__
    for row in results["rows"]:
        if row["part"] != "check":
            ours = row["seconds"].pop("cpu")
            assert row["speedup"] == {"cpu": min(row["seconds"].values()) / ours}
    assert len(results["summary"]["speedups"]) == 5  # the step has no bfloat16
    pytest.importorskip("matplotlib")
    import plot_op

    plot_op.main([str(tmp_path / "op.json")])
    assert (tmp_path / "op.png").read_bytes().startswith(b"\x89PNG")


def test_a_failing_rival_costs_only_its_own_figures(run, monkeypatch):
    monkeypatch.setitem(op_rivals.FORMS, "by-pair", mock.Mock(side_effect=MemoryError("full")))
    status, results = run(f"--parts forward --kernels {' '.join(KERNELS)}")
    *left_out, row = results["rows"]
    usable = {kernel for kernel in KERNELS if not why_unavailable(kernel, CPU, torch.float32)}
    assert {row["kernel"] for row in left_out} == set(KERNELS) - usable
    assert status == 1 and row["failures"] == {"eager by-pair": "MemoryError: full"}
    assert set(row["speedup"]) == usable


def test_a_kernel_whose_check_hangs_is_not_timed(run, monkeypatch):
    monkeypatch.setattr(op, "CHECK_TIMEOUT", 0)
    status, results = run("--parts check forward")
    check, timed = results["rows"]
    assert status == 1 and "TimeoutError" in check["error"]
    assert "cpu" not in timed["seconds"]


def test_a_run_that_is_cut_short_keeps_its_rows(run, monkeypatch):
    monkeypatch.setattr(op.Benchmark, "time_op", mock.Mock(side_effect=KeyboardInterrupt))
    status, results = run("--parts step forward")
    assert status == 1 and not results["complete"]
    assert [row["part"] for row in results["rows"]] == ["step"]


def test_peak_memory_sees_what_is_freed_before_the_end():
    peak = harness.peak_memory(lambda: len(b"x" * 20_000_000))
    if peak is None:
        pytest.skip("needs Linux with glibc")
    assert 19e6 < peak < 25e6
