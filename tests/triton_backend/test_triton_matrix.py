"""The Triton kernels against the reference: on a GPU if there is one, else in the interpreter."""

import pytest
import torch
from matrix import CASES, SMALL, Matrix, Target, assert_accurate, dtype_name, inputs_on

from iofm_ext.ops.verify import Case, evaluate

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from iofm_ext.ops import triton as backend  # noqa: E402
from iofm_ext.ops.triton import launch, runtime, state  # noqa: E402
from iofm_ext.ops.triton.runtime import Card  # noqa: E402
from iofm_ext.ops.triton.tiles import TILINGS, choose_tiling  # noqa: E402

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
EVERYTHING = {"table_rows": 50, "absent": 0.1, "dropout": 0.2}
ROUNDING_CASES = ("odd-sizes", "small-embeddings", "common-mean", "table-values-dropout")
# Each crosses its tiling's edges in B, and in k and t where the kernels loop over those.
TILING_CASES = {
    "narrow-16": (Case(70, 4, 16, 9, **EVERYTHING), Card(8, 80)),
    "narrow-32": (Case(70, 2, 12, 30, **EVERYTHING), Card(1, 80)),
    "flat": (Case(70, 2, 80, 8, **EVERYTHING), Card(2, 80)),
    "medium": (Case(70, 2, 48, 70, **EVERYTHING), Card(4, 80)),
    "wide": (Case(130, 2, 48, 130, **EVERYTHING), Card(1, 80)),
    "wide-sm90": (Case(130, 2, 80, 130, **EVERYTHING), Card(1, 90)),
}


@pytest.fixture
def target(device):
    return Target("triton", device, DTYPES, simulated=device == "cpu")


class TestTriton(Matrix):
    @pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
    @pytest.mark.parametrize("name", CASES)
    def test_outputs_and_gradients(self, target, name, dtype):
        if target.simulated and dtype != torch.float32 and name not in ROUNDING_CASES:
            pytest.skip("too slow to simulate")
        assert_accurate(target, CASES[name], dtype)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=dtype_name)
@pytest.mark.parametrize("name", TILINGS)
def test_every_tiling(target, monkeypatch, name, dtype):
    case, card = TILING_CASES[name]
    assert choose_tiling((case.batch, case.fields, case.embed, case.hidden), card) is TILINGS[name]
    monkeypatch.setattr(launch, "card", lambda device: card)
    monkeypatch.setattr(launch, "choose_tiling", lambda *_: TILINGS[name])
    assert_accurate(target, case, dtype)


@pytest.mark.parametrize("case", [CASES["narrow-common-mean"], CASES["table-values-dropout"]])
def test_backward_can_compute_s_again(target, monkeypatch, case):
    for module in (state, launch):
        monkeypatch.setattr(module, "rescores", lambda problem: True)  # as with many more fields
    assert_accurate(target, case, torch.float32)
    Matrix().test_a_lone_pair_gives_the_attention_no_gradient(target, case.dropout)


@pytest.mark.parametrize("processors", [0, 1], ids=["one-program", "split"])
def test_the_softmax_over_many_pairs(target, monkeypatch, processors):
    monkeypatch.setattr(launch, "card", lambda device: Card(processors, 90))
    assert_accurate(target, Case(3, 10, 4, 4, absent=0.2, mean=1.0, std=0.1), torch.float32)


@pytest.mark.parametrize("case", [SMALL, Case(6, 3, 20, 20)], ids=["resident", "streamed"])
def test_tf32_is_used_only_when_allowed(target, request, case):
    inputs = inputs_on(target, case)
    exact = evaluate(case, inputs, "triton")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    rough = evaluate(case, inputs, "triton")
    assert not torch.equal(rough["attention"], exact["attention"])
    for name, result in rough.items():
        assert (result - exact[name]).abs().max() <= 2**-9 * exact[name].abs().max(), name
    # The NaN that a GPU makes has every bit set, which careless rounding turns into a zero.
    inputs["input_aware"].view(torch.int32)[0, 0] = 0x7FFFFFFF
    assert evaluate(case, inputs, "triton")["scores"].isnan().all()


def test_float64_is_refused(target):
    with pytest.raises(RuntimeError, match="not float64"):
        evaluate(SMALL, inputs_on(target, SMALL, torch.float64), "triton")


@pytest.mark.parametrize(
    ("capability", "version", "usable"),
    [(90, "3.6.0", True), (100, "3.8.0", False), (100, "3.10.0", True)],
)
def test_cards_that_triton_gets_wrong_are_refused(monkeypatch, capability, version, usable):
    monkeypatch.setattr(runtime, "why_not_on", lambda device: None)
    monkeypatch.setattr(runtime, "card", lambda device: Card(1, capability))
    monkeypatch.setattr(triton, "__version__", version)
    assert (backend.why_unavailable(torch.device("cuda", 0), torch.float32) is None) == usable


def test_too_many_rows_are_refused(target, monkeypatch):
    monkeypatch.setattr(launch, "MAX_ROWS", 100)
    with pytest.raises(ValueError, match=r"up to 100 table rows.*B=40 and m=4"):
        evaluate(CASES["table"], inputs_on(target, CASES["table"]), "triton")


@triton.jit
def _copy(source, copies, step):
    offsets = tl.program_id(0) * step + tl.arange(0, 4)
    tl.store(copies + offsets, tl.load(source + offsets))


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests the checks on the interpreter")
@pytest.mark.parametrize(("step", "fault"), [(5, "out of bounds"), (3, "race")])
def test_planted_faults_are_caught(device, step, fault):
    with pytest.raises(Exception, match=fault):
        _copy[(2,)](torch.ones(8), torch.ones(8), step)
