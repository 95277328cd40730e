"""The op under autocast, torch.compile, torch.export and autograd's corners."""

import functools
import warnings

import pytest
import torch
from matrix import SMALL, Target, inputs_on
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from iofm_ext import interaction, table_interaction
from iofm_ext.ops import backends
from iofm_ext.ops.dropout import keep_mask
from iofm_ext.ops.verify import INPUTS, Case

GPU = [pytest.param(Target(name, "cuda"), marks=pytest.mark.gpu) for name in ("cuda", "triton")]
MASKED = Case(9, 4, 6, 5, absent=0.2)


@pytest.fixture(params=[Target("cpu"), *GPU], ids=lambda target: target.backend)
def target(request):
    backend, device = request.param.backend, torch.device(request.param.device)
    if device.type == "cuda" and (
        reason := backends.why_unavailable(backend, device, torch.float32)
    ):
        pytest.skip(reason)
    return request.param


def leaves(inputs):
    return [inputs[name].requires_grad_() for name in INPUTS]


def with_gradients(function, tensors):
    scores = function(*tensors)
    return scores, torch.autograd.grad(scores.square().sum(), tensors)


@pytest.fixture
def filled_memory():
    """Padding in the saved state is never written, and opcheck compares it."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("case", [MASKED, Case(9, 4, 6, 5, table_rows=7, values=True)], ids=str)
def test_opcheck(target, case, filled_memory):
    inputs = inputs_on(target, case)
    seed = torch.tensor([7], device=target.device)
    rest = (*map(inputs.get, ("mask", "index", "values")), seed, 2.0, 0.2, False, target.backend)
    torch.library.opcheck(torch.ops.iofm.forward, (*leaves(inputs), *rest, False, True, True))
    problem = (*(inputs[name].detach() for name in INPUTS), *rest, False)
    state = torch.ops.iofm.forward(*problem, False, True)[3]
    torch.library.opcheck(torch.ops.iofm.backward, (*problem, state, inputs["grad_scores"]))


def test_compiles_whole_for_any_batch(target):
    def scores(embeddings, *parameters):
        return interaction(embeddings, *parameters, mask=embeddings[..., 0] > -1)

    compiled = torch.compile(scores, fullgraph=True, dynamic=True)
    for batch in (9, 40):
        tensors = leaves(inputs_on(target, Case(batch, 4, 6, 5)))
        torch.testing.assert_close(*(with_gradients(f, tensors) for f in (compiled, scores)))


def test_compiled_calls_draw_their_own_dropout(target):
    def twice(*tensors):
        return [interaction(*tensors, dropout=0.5, backend=target.backend) for _ in range(2)]

    compiled = torch.compile(twice, fullgraph=True, backend="aot_eager")
    tensors = leaves(inputs_on(target, SMALL))
    draws = [*compiled(*tensors), *compiled(*tensors)]
    assert len({tuple(draw.tolist()) for draw in draws}) == 4


class Scores(torch.nn.Module):
    def forward(self, *tensors):
        return interaction(*tensors)


@pytest.mark.parametrize("grad", [True, False])
def test_an_exported_graph_has_gradients_and_checks(target, grad):
    tensors = leaves(inputs_on(target, SMALL))
    with torch.set_grad_enabled(grad):
        exported = torch.export.export(Scores(), tuple(tensors)).module()
    assert "iofm.forward" in exported.code
    torch.testing.assert_close(with_gradients(exported, tensors), with_gradients(Scores(), tensors))
    with pytest.raises((TypeError, RuntimeError, AssertionError), match="dtype"):
        exported(*tensors[:5], tensors[5].double())


def test_tracing_records_the_op(target):
    tensors = [tensor.detach() for tensor in leaves(inputs_on(target, SMALL))]
    traced = make_fx(lambda *x: interaction(*x))(*tensors)
    doubled = [2 * tensor for tensor in tensors]
    torch.testing.assert_close(traced(*doubled), interaction(*doubled))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(target, dtype):
    inputs = inputs_on(target, Case(9, 4, 6, 5, table_rows=7))
    table, *parameters = tensors = leaves(inputs)
    index, backend = inputs["index"], target.backend
    with torch.autocast(target.device, dtype):
        dense = interaction(table[index], *parameters, backend=backend)
        tabled = table_interaction(table, index, *parameters, backend=backend)
    lowered = [tensor.to(dtype) for tensor in (table[index], *parameters)]
    expected = interaction(*lowered, backend=backend)
    torch.testing.assert_close((dense, tabled), (expected, expected))
    gradients = torch.autograd.grad(dense.sum(), tensors)
    assert all(gradient.dtype == torch.float32 and gradient.any() for gradient in gradients)


def test_autocast_names_a_bad_index():
    inputs = inputs_on(Target("cpu"), Case(9, 4, 6, 5, table_rows=7))
    table, *parameters = leaves(inputs)
    with torch.autocast("cpu"), pytest.raises(TypeError, match="index must have dtype"):
        table_interaction(table, inputs["index"].float(), *parameters)


def test_a_second_derivative_raises(target):
    tensors = leaves(inputs_on(target, SMALL))
    scores = interaction(*tensors, backend=target.backend).sum()
    (gradient,) = torch.autograd.grad(scores, tensors[0], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (gradient.square().sum() + scores).backward()


def test_a_tangent_raises(target):
    first, *others = (inputs_on(target, SMALL)[name] for name in INPUTS)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        interaction(forward_ad.make_dual(first, first), *others, backend=target.backend)
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(lambda x: interaction(x, *others), (first,), (first,))


def test_changing_an_input_before_backward_raises(target):
    tensors = leaves(inputs_on(target, SMALL))
    scores = interaction(*tensors, backend=target.backend)
    tensors[3].detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        scores.sum().backward()


def test_values_get_a_gradient(target):
    inputs = inputs_on(target, Case(9, 4, 6, 5, table_rows=7, values=True))
    table, *parameters = (inputs[name] for name in INPUTS)

    def by(backend):
        def scores(x):
            return table_interaction(table, inputs["index"], *parameters, values=x, backend=backend)

        return with_gradients(scores, [inputs["values"].requires_grad_()])

    torch.testing.assert_close(by(target.backend), by("reference"))


def test_auto_warns_once_when_only_the_reference_is_left(monkeypatch):
    monkeypatch.setattr(backends, "why_unavailable", lambda *_: "run pip install")
    for name in ("_best_backend", "_warn_of_plain_pytorch"):
        monkeypatch.setattr(backends, name, functools.cache(getattr(backends, name).__wrapped__))
    tensors = leaves(inputs_on(Target("cpu"), SMALL))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        interaction(*tensors), interaction(*tensors)
    assert ["run pip install" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(RuntimeError, match="run pip install"):
        interaction(*tensors, backend="cpu")


def test_dropout_bits_are_fair_and_unrelated():
    kept = keep_mask(torch.tensor([12345678901234]), 0.3, 200, 50, 64).double()
    other_seed = keep_mask(torch.tensor([12345678901235 + 2**32]), 0.3, 200, 50, 64).double()
    assert kept.mean() == pytest.approx(0.7, abs=0.003)
    for neighbour in (other_seed, *(kept.roll(1, axis) for axis in range(3))):
        assert (kept * neighbour).mean() == pytest.approx(0.49, abs=0.003)


def test_func_grad_gives_autograds_gradients(target):
    tensors = leaves(inputs_on(target, SMALL))

    def loss(*inputs):
        return interaction(*inputs, backend=target.backend).square().sum()

    found = torch.func.grad(loss, tuple(range(len(tensors))))(*tensors)
    torch.testing.assert_close(found, torch.autograd.grad(loss(*tensors), tensors))
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.func.grad(lambda x: torch.func.grad(loss)(x, *tensors[1:]).sum())(tensors[0])
