import json
import re
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from planted import assert_same_weights, new_model, planted_rows, quick

from iofm_ext.data.rows import Rows
from iofm_ext.models import FM
from iofm_ext.training import History, TrainSettings, fit, metrics, predict_scores
from iofm_ext.training.averaging import WeightAverage
from iofm_ext.training.objective import Objective
from iofm_ext.training.run import Run

TASKS = ["binary", "regression", "ranking"]


def overfit(**changes):
    """A run on labels so noisy that validation soon gets worse."""
    train, valid = planted_rows(500, noise=3), planted_rows(60, seed=1, noise=3)
    model = new_model()
    return model, valid, fit(model, train, valid, quick(epochs=50, **changes))


@pytest.mark.parametrize("optimizer", ["adam", "adagrad"])
@pytest.mark.parametrize("task", TASKS)
def test_learns_the_planted_interaction(task, optimizer):
    settings = quick(task=task, optimizer=optimizer, epochs=4, learning_rate=0.1)
    history = fit(new_model(), planted_rows(1500, task), planted_rows(300, task, 1), settings)
    assert history.best.metrics["group_auc"] > (0.7 if task == "regression" else 0.95)
    assert history.checks[-1].train_loss < history.checks[0].train_loss / 2


@pytest.mark.parametrize(("monitor", "pick"), [("logloss", min), ("auc", max)])
@pytest.mark.parametrize("average_epochs", [0, 0.5])
def test_stops_early_with_the_best_weights(monitor, pick, average_epochs):
    model, valid, history = overfit(monitor=monitor, patience=2, average_epochs=average_epochs)
    assert history.stopped == "patience" and not model.training
    assert history.checks[-1].epoch == pytest.approx(history.best.epoch + 2)
    found = metrics.summarize("binary", valid.labels, predict_scores(model, valid))
    assert found[monitor] == pick(check.metrics[monitor] for check in history.checks)
    assert History.from_json(json.loads(json.dumps(history.to_json()))) == history


def test_checks_within_an_epoch_only_where_that_is_cheap():
    for valid_rows, checks in [(50, 8), (3000, 1)]:
        history = fit(new_model(), planted_rows(6400), planted_rows(valid_rows), quick(epochs=1))
        assert len(history.checks) == checks


def test_a_plateau_cuts_the_rate_down_to_its_floor():
    *_, history = overfit(patience=5, plateau_factor=0.1, min_learning_rate=0.001)
    rates = sorted({check.learning_rate for check in history.checks})
    assert rates == pytest.approx([0.001, 0.005, 0.05])


def test_without_validation_every_epoch_runs():
    history = fit(new_model(), planted_rows(100), None, quick(epochs=7, patience=1))
    assert (history.stopped, history.best.epoch, history.best.metrics) == ("epochs", 7, {})


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_weight_two_is_the_row_given_twice(task):
    rows, weights = planted_rows(60, task), torch.arange(60) % 3
    weighted = replace(rows, weights=weights.float())
    repeated = rows.take(torch.arange(60).repeat_interleave(weights))
    models = [new_model().double(), new_model().double()]
    one, other = (
        fit(model, data, data, quick(task=task, epochs=5)).best
        for model, data in zip(models, [weighted, repeated], strict=True)
    )
    assert one.train_loss == pytest.approx(other.train_loss)
    assert one.metrics == pytest.approx(other.metrics)
    assert_same_weights(*models, 1e-6)


def test_steps_equal_a_plain_torch_loop():
    rows = planted_rows(50)
    options = {"hidden": [8], "batch_norm": False, "mlp_dropout": 0.0, "dropout": 0.0}
    ours, theirs = (new_model("deepiofm", **options).double() for _ in range(2))
    for model in (ours, theirs):
        torch.nn.init.constant_(model.bias, 0.1)
        model.penalty = lambda model=model: model.bias.square().sum()
    decays = {"table_decay": 0.01, "weight_decay": 0.1}
    fit(ours, rows, None, quick(epochs=3, sparse=False, label_smoothing=0.2, **decays))

    tables = {table.weight for table in theirs.tables()}
    optimizer = torch.optim.Adam(
        [
            {"params": [p], "weight_decay": 0.01 if p in tables else 0.1 * (p.dim() > 1)}
            for p in theirs.parameters()
        ],
        lr=0.05,
    )
    targets = rows.labels.double() * 0.8 + 0.1
    for _ in range(3):
        optimizer.zero_grad()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(theirs(rows.ids), targets)
        (loss + theirs.penalty()).backward()
        optimizer.step()
    assert_same_weights(ours, theirs, 1e-5)


def test_table_decay_reaches_rows_that_no_batch_holds():
    rows, model = planted_rows(300), new_model()
    rows.ids[:, 2].clamp_(max=100)
    before = model.embedding.weight[-50:].norm().item()
    fit(model, rows, None, quick(sparse=True, table_decay=0.1, batch_size=8, learning_rate=0.01))
    assert model.embedding.weight[-50:].norm() < before / 2
    assert not model.embedding.sparse


def test_the_seed_alone_decides_and_the_callers_state_is_kept():
    def trained(seed, outside):
        model = new_model("nfm", dropout=0.3)
        state = torch.manual_seed(outside).get_state()
        fit(model, planted_rows(200), None, quick(seed=seed))
        assert torch.equal(torch.get_rng_state(), state)
        return predict_scores(model, planted_rows(20))

    assert torch.equal(trained(0, 1), trained(0, 2))
    assert not torch.equal(trained(0, 1), trained(1, 1))


@pytest.mark.parametrize(("count", "batch_size"), [(65, 64), (3, 2), (1, 64)])
def test_a_left_over_row_trains_and_scores_under_batch_norm(count, batch_size):
    rows, model = planted_rows(count), new_model("nfm", batch_norm=True)
    fit(model, rows, rows, quick(batch_size=batch_size))
    scores = predict_scores(model.train(), rows, batch_size)
    assert model.training
    torch.testing.assert_close(scores, model.eval()(rows.ids))


def test_ranks_rows_with_values_and_wide_fields():
    rows = planted_rows(1000, "ranking")
    ids = torch.cat([rows.ids, torch.full_like(rows.ids[:, :1], -1)], 1)
    rows = Rows(ids, torch.ones(1000, 4), (1, 1, 2), rows.labels, groups=rows.groups)
    history = fit(new_model(), rows, rows, quick(task="ranking", epochs=3))
    assert history.best.metrics["group_auc"] > 0.95


def test_rmse_is_clipped_and_in_the_callers_units():
    train, valid = planted_rows(200), planted_rows(50, "regression", noise=2)
    model = new_model(init_std=2.0)
    history = fit(model, train, valid, quick(task="regression"), label_scale=10)
    expected = 10 * metrics.rmse(valid.labels, predict_scores(model, valid).clamp(0, 1))
    assert history.best.metrics["rmse"] == pytest.approx(expected)


def test_divergence_keeps_the_last_good_weights():
    model, good = new_model(), {}

    def spoil(check):
        good.update({name: t.clone() for name, t in model.state_dict().items()})
        if check.epoch == 2:
            model.embedding.weight.data[0] = torch.inf

    with pytest.warns(RuntimeWarning, match="stopped being finite.*epoch 2.00 were kept"):
        history = fit(model, planted_rows(200), None, quick(epochs=5), on_check=spoil)
    assert history.stopped == "diverged"
    assert_same_weights(model, good)


def test_divergence_before_any_check_is_an_error():
    model = new_model()
    with pytest.raises(ValueError, match="stopped being finite"):
        fit(model, planted_rows(500), None, quick(learning_rate=1e30))
    assert torch.equal(model.embedding.weight, new_model().embedding.weight)


def test_the_average_is_exponential_and_forgets_the_untrained_weights():
    layer = torch.nn.Linear(1, 1)
    average, steps = WeightAverage(layer, 10.0, shortest_interval=3), np.arange(1, 13)
    for step in steps[2::3].tolist():
        torch.nn.init.constant_(layer.bias, step)
        average.sample(step)
    expected = np.average(np.ceil(steps / 3) * 3, weights=np.exp(steps / 10))
    with average.swapped_in():
        assert layer.bias.item() == pytest.approx(expected)
    assert layer.bias.item() == 12


@pytest.mark.parametrize(("weights", "interval"), [(10, 3), (10 * 2**16, 10), (2**21, 16)])
def test_a_large_model_is_sampled_less_often_but_still_averaged(weights, interval):
    layer = torch.nn.Linear(weights, 1, bias=False, device="meta")
    assert WeightAverage(layer, 96.0, shortest_interval=1).interval == interval


def test_averaging_reads_a_larger_table_less_often(monkeypatch):
    def weights_read(table_rows):
        sizes = []
        monkeypatch.setattr(WeightAverage, "sample", lambda *_: sizes.append(table_rows))
        settings = quick(epochs=1, batch_size=16, average_epochs=0.1)
        fit(FM([12, 10, table_rows], embed_dim=2), planted_rows(3200), None, settings)
        return sum(sizes[:-1])

    assert 0 < weights_read(4000) < 1.2 * weights_read(400)


def test_progress_is_one_line_an_epoch_on_standard_error(capsys):
    fit(new_model(), planted_rows(640), planted_rows(50), quick(), progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert [line[:7] for line in err.splitlines()] == ["epoch 1", "epoch 2", "kept ep"]


def test_a_terminal_gets_a_bar_for_each_epoch(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    fit(new_model(), planted_rows(640), None, quick(), progress=True)
    assert set(re.findall(r"epoch (\d): .*?/10", capsys.readouterr().err)) == {"1", "2"}


def test_a_model_whose_training_cannot_fit_is_refused(monkeypatch):
    model = new_model()
    twice = 2 * sum(parameter.nbytes for parameter in model.parameters())
    monkeypatch.setattr("iofm_ext.models.tables._memory_bytes", lambda device: twice)
    with pytest.raises(ValueError, match=r"optimizer state.*would need"):
        fit(model, planted_rows(10), None, quick())


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"labels": None}, {}, "no labels"),
        ({"labels": torch.tensor([0.0, 1, -1])}, {}, "row 3 has a label outside 0 to 1"),
        ({"labels": torch.tensor([0, torch.nan, 1])}, {"task": "regression"}, "row 2 .* finite"),
        ({"weights": torch.tensor([-1.0, 1, 1])}, {}, "row 1 has a weight that is negative"),
        ({"weights": torch.zeros(3)}, {}, "weight of zero"),
        ({"groups": None}, {"task": "ranking"}, "needs a group"),
        ({"groups": torch.arange(3)}, {"task": "ranking"}, "within one group"),
        ({"labels": torch.ones(3)}, {"monitor": "auc"}, "different labels"),
        ({}, {"device": "cuda:99"}, "torch sees"),
        ({}, {"device": "gpu"}, "device must be"),
    ],
)
def test_unusable_rows_are_refused(changes, settings, message):
    rows = replace(planted_rows(3), **changes)
    with pytest.raises(ValueError, match=message):
        fit(new_model(), rows, rows, quick(**settings))


def test_ranking_without_a_single_pair_is_refused():
    rows = replace(planted_rows(9), groups=torch.arange(9))
    with pytest.raises(ValueError, match="within one group"):
        fit(new_model(), rows, None, quick(task="ranking"))


@pytest.mark.parametrize(
    "bad",
    [
        {"task": "multiclass"},
        {"epochs": 0},
        {"batch_size": 1.5},
        {"learning_rate": 0},
        {"table_decay": float("nan")},
        {"plateau_factor": 2},
        {"monitor": "accuracy"},
        {"seed": None},
    ],
)
def test_bad_settings_are_named(bad):
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        TrainSettings(**bad)


@pytest.mark.parametrize("cuts", [0, 1])
def test_aware_rate_multiplies_the_steps_of_i_and_o_alone(cuts):
    model = new_model("iofm")
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    objective = Objective(model, planted_rows(64), None, quick(aware_rate=7))
    run = Run(objective, sweep_steps=1)
    if cuts:
        sections, progress = run.state()
        run.load(sections, progress | {"learning_rate": 0.025})
    with closing(objective.feed.batches()) as batches:
        run.run_leg(batches)
    for name, weight in model.named_parameters():  # Adam's first step is as long as its rate
        rate = 0.05 / 2**cuts * (7 if ".aware." in name else 1)
        assert (weight - before[name]).abs().max().item() == pytest.approx(rate, rel=0.1), name
