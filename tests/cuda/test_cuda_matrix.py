"""The shared matrix and each path through the planner, on a GPU and on emulated cards."""

import pytest
import torch
from emulation import H100, RTX_3090, T4, emulate, needs_emulator, plans
from matrix import Matrix, Target, assert_accurate, dtype_name, inputs_on

from iofm_ext import interaction, table_interaction
from iofm_ext.ops import cuda
from iofm_ext.ops.backends import why_unavailable
from iofm_ext.ops.problem import DTYPES, Problem
from iofm_ext.ops.verify import INPUTS, Case, error_ratios, evaluate

# With few multiprocessors a block takes several tiles; with many, a tile's pairs are split.
EMULATED_CARDS = [
    T4._replace(multiprocessors=1),
    RTX_3090._replace(multiprocessors=1, order="reversed"),
    H100._replace(order="shuffled"),
]
PATH_CASES = {
    "two-words": Case(20, 8, 24, 50, dropout=0.2),
    "many-passes": Case(70, 4, 20, 270, absent=0.1),
    "streamed-rows": Case(18, 6, 330, 100, table_rows=30, values=True, dropout=0.1),
    "four-share-slices": Case(18, 3, 120, 8, dropout=0.1),
    "two-share-slices": Case(5, 4, 90, 20, table_rows=9, values=True),
    "four-share-units": Case(3, 3, 200, 250),
    "tiles-in-a-row": Case(150, 5, 100, 12, absent=0.2),
    "sixteen-warps": Case(17, 35, 8, 24, absent=0.1),
    "whole-rounds": Case(3, 16, 6, 9),
    "two-fields-a-pair": Case(2, 36, 52, 6, table_rows=40, values=True),
    "two-turns": Case(18, 33, 16, 5, table_rows=50, values=True, dropout=0.1),
    "fields-in-global": Case(17, 50, 3, 12),
    "fields-in-global-wide": Case(2, 38, 2, 70),
}


class CudaMatrix(Matrix):
    @pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
    @pytest.mark.parametrize("name", PATH_CASES)
    def test_planner_paths(self, target, name, dtype):
        assert_accurate(target, PATH_CASES[name], dtype)

    def test_pairs_are_returned_without_saved_state(self, target):
        case = PATH_CASES["whole-rounds"]
        inputs = inputs_on(target, case)
        tensors = [inputs[name] for name in INPUTS]
        outputs = interaction(*tensors, case.temperature, backend="cuda", return_pairs=True)
        expected = evaluate(case, inputs, "cuda")
        for name, output in zip(("scores", "attention", "pair_scores"), outputs, strict=True):
            assert torch.equal(output, expected[name]), name

    def test_a_unit_at_exactly_zero_is_off(self, target):
        case = Case(4, 3, 8, 8)
        inputs = inputs_on(target, case)
        inputs["weight"][:2] = 0
        inputs["bias"][:2] = torch.tensor([0.0, -0.0])
        assert not evaluate(case, inputs, "cuda")["grad_weight"][:2].any()

    def test_float16_values_apply_before_products_can_underflow(self, target):
        inputs = inputs_on(target, Case(5, 4, 16, 8, table_rows=9), torch.float16)
        table, *parameters = (inputs[name] for name in INPUTS)
        values = torch.full_like(inputs["index"], 4096, dtype=torch.float16)
        scaled = table_interaction(
            table / 4096, inputs["index"], *parameters, values=values, backend="cuda"
        )
        dense = interaction((table / 4096 * 4096)[inputs["index"]], *parameters, backend="cuda")
        assert torch.equal(scaled, dense)

    @pytest.mark.parametrize("hidden", [9, 24, 50, 130])
    def test_tf32_only_where_torch_allows_it(self, target, hidden, tf32):
        case = Case(17, 4, 24, hidden)
        inputs = inputs_on(target, case)
        inputs["bias"] += 8 * inputs["bias"].sign()  # rounding to TF32 flips no ReLU
        inputs["input_aware"] /= 2
        exact = evaluate(case, inputs, "cuda")
        tf32(True)
        rounded = evaluate(case, inputs, "cuda")
        for name, truth in exact.items():
            scale = max(truth.abs().max(), 1)
            assert (rounded[name] - truth).abs().max() < 5e-3 * scale, name
        assert torch.equal(rounded["scores"], exact["scores"]) != self.tensor_cores


@pytest.fixture
def tf32():
    before = torch.get_float32_matmul_precision()
    yield lambda allowed: torch.set_float32_matmul_precision("high" if allowed else "highest")
    torch.set_float32_matmul_precision(before)


@pytest.mark.gpu
class TestOnGpu(CudaMatrix):
    @pytest.fixture
    def target(self):
        if reason := why_unavailable("cuda", torch.device("cuda", 0), torch.float32):
            pytest.skip(reason)
        self.tensor_cores = torch.cuda.get_device_capability() >= (8, 0)
        return Target("cuda", "cuda")


@pytest.mark.emulated
@needs_emulator
class TestEmulated(CudaMatrix):
    @pytest.fixture(params=EMULATED_CARDS, ids=str)
    def target(self, request):
        self.tensor_cores = request.param.architecture >= 80
        with emulate(request.param):
            yield Target("cuda", simulated=True)


@pytest.mark.emulated
@needs_emulator
class TestEmulatedOnce:
    @pytest.mark.parametrize(
        "case", [Case(1, 256, 2, 2), Case(2, 2, 1024, 1024), Case(17, 10, 256, 256)], ids=str
    )
    def test_the_largest_sizes(self, case):
        with emulate(H100):
            assert_accurate(Target("cuda"), case, torch.float32)

    def test_two_turns_with_several_tiles_and_a_block_without_a_neighbour(self):
        card, shape = H100._replace(multiprocessors=3, order="shuffled"), (70, 33, 16, 20)
        with emulate(card) as module:
            plan = plans(module, card, torch.float32, shape)[1]
            assert (plan["turns"], plan["block_tiles"]) == (2, 2)
            assert_accurate(Target("cuda"), Case(*shape, absent=0.1), torch.float32)

    def test_the_cases_reach_every_path(self):
        with emulate(H100) as module:
            both = [
                plans(module, card, dtype, (case.batch, case.fields, case.embed, case.hidden))
                for card in EMULATED_CARDS
                for dtype in DTYPES
                for case in PATH_CASES.values()
            ]
        forward, backward = zip(*both, strict=True)
        for chosen, widths in ((forward, {16, 32, 64}), (backward, {16, 32, 64, 256})):
            assert {plan["warp_units"] for plan in chosen} == widths
            assert any(plan["splits"] > 1 for plan in chosen)
            assert any(plan["passes"] > 1 for plan in chosen)
        for narrow in (False, True):
            kind = [
                plan for plan in forward if (plan["math"] and plan["warp_units"] < 64) == narrow
            ]
            assert {plan["sharers"] for plan in kind} == {1, 2, 4}
        assert {plan["one_slice"] for plan in forward if plan["step_rounds"] > 1} == {False, True}
        assert any(plan["warps"] < 8 for plan in forward)
        streamed = [plan for plan in forward if plan["row_steps"] > 1]
        ways = {(plan["all_fields"], plan["embeddings_stay"]) for plan in streamed}
        assert ways == {(False, False), (True, False), (True, True)}
        assert {plan["fields_in_shared"] for plan in backward} == {False, True}
        rescoring = [plan for plan in backward if plan["rescores"]]
        assert {plan["fields_in_shared"] for plan in rescoring} == {False, True}
        assert {plan["turns"] for plan in rescoring} == {1, 2}
        assert any(plan["warps"] == 16 for plan in backward)
        assert {plan["passes"] > 1 for plan in backward if plan["block_tiles"] > 1} == {False, True}

    def test_an_old_card_is_refused_with_the_reason(self):
        refusal = pytest.raises(RuntimeError, match=r"no kernel image.*capability 7\.5")
        with emulate(T4._replace(architecture=70)), refusal:
            error_ratios(Case(1, 2, 1, 1), "cuda", "cpu", torch.float32)

    def test_a_table_past_the_limit_is_refused(self):
        case = Case(1, 2, 1, 1, table_rows=1)
        inputs = inputs_on(Target("cuda"), case)
        inputs["embeddings"] = inputs["embeddings"].expand(2**31, 1)
        tensors = [inputs[name] for name in INPUTS]
        problem = Problem(*tensors, None, inputs["index"], None, None, 1.0, 0.0, False)
        with emulate(H100), pytest.raises(ValueError, match="up to 2147483647 rows"):
            cuda.forward(problem, [])
