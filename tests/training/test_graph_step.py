"""What a CUDA graph needs of the step."""

import gc
import warnings
from dataclasses import replace

import pytest
import torch
from matrix import Target, inputs_on
from planted import assert_same_weights, new_model, planted_rows, quick

from iofm_ext.ops.verify import Case, evaluate
from iofm_ext.training import fit
from iofm_ext.training.batches import Batch
from iofm_ext.training.optimizing import build_optimizer
from iofm_ext.training.step import GraphedStep, Step


def step_and_batch(model, settings, device):
    rows = planted_rows(8).to(device)
    labels = rows.labels[::2] if settings.task == "ranking" else rows.labels
    model.to(device).train()
    step = Step(model, build_optimizer(model, settings), settings, 8)
    return step, Batch(rows.ids, None, labels, torch.ones_like(labels))


def test_each_shape_gets_a_graph_and_each_call_is_one_step(gpu):
    total, collecting = torch.zeros(1, device="cuda"), []

    def step(batch):
        collecting.append(gc.isenabled() and torch.cuda.is_current_stream_capturing())
        total.mul_(2).add_((batch.ids * batch.labels).sum())

    graphed, expected = GraphedStep(step), 0
    for number in range(12):
        ids = torch.full((2 + number % 2,), number, device="cuda")
        graphed(Batch(ids.short(), None, torch.ones_like(ids).double(), None))
        expected = 2 * expected + number * len(ids)
    assert total.item() == expected
    assert collecting == [False] * 8 and gc.isenabled()  # three warm-ups and a capture, twice


@pytest.mark.parametrize("sparse", [False, True])
def test_a_step_on_a_gpu_never_synchronises(gpu, sparse):
    model = new_model("iofm", dropout=0.2, field_dropout=0.1, sparse=sparse)
    step, batch = step_and_batch(model, quick(table_decay=0.01), "cuda")
    step(batch)
    step(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step.loss_sum.isfinite()


@pytest.mark.gpu
@pytest.mark.parametrize("sparse", [False, True])
def test_graphs_train_as_eager_steps_do(sparse):
    settings = quick(device="cuda", sparse=sparse, epochs=4, table_decay=0.01, average_epochs=1)
    settings = replace(settings, optimizer="adagrad", initial_accumulator=0.1, plateau_factor=0.5)
    models = [new_model("iofm"), new_model("iofm")]
    for model, graph in zip(models, [True, False], strict=True):
        fit(model, planted_rows(1001), planted_rows(99), replace(settings, cuda_graph=graph))
    assert_same_weights(*models, 1e-4)


def test_each_replay_draws_a_new_dropout_mask(gpu):
    model = new_model("iofm", dropout=0.5, init_std=1.0)
    step, batch = step_and_batch(model, quick(learning_rate=1e-30), "cuda")
    graphed, losses = GraphedStep(step), []
    for _ in range(10):
        step.loss_sum.zero_()
        graphed(batch)
        losses.append(step.loss_sum.item())
    assert len(set(losses)) == 10


@pytest.mark.gpu
@pytest.mark.parametrize("sparse", [False, True])
def test_training_repeats_bit_for_bit(sparse):
    settings = quick(device="cuda", sparse=sparse, batch_size=2048, table_decay=0.01)
    models = [new_model("iofm", embed_dim=80, dropout=0.1) for _ in range(2)]
    for model in models:
        fit(model, planted_rows(20_000), None, settings)
    assert_same_weights(*models)


def test_a_step_leaves_torchs_settings_alone(gpu, monkeypatch):
    monkeypatch.setattr(torch._C, "_set_deterministic_algorithms", None)
    step, batch = step_and_batch(new_model("iofm"), quick(), "cuda")
    inputs = inputs_on(Target("auto", "cuda"), case := Case(5, 3, 4, 4, table_rows=4))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        step(batch)
        assert evaluate(case, inputs, "auto")["grad_embeddings"].any()
