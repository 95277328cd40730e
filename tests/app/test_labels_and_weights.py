import numpy as np
import pandas as pd
import pytest
import torch
from app_support import QUICK, log
from sklearn.metrics import get_scorer, log_loss

import iofm_ext
from iofm_ext import Classifier, job
from iofm_ext.data import Rows
from iofm_ext.job.weights import thinned, weigh
from iofm_ext.training import metrics


def clicks(rows, seed=0):
    truth, random = np.random.default_rng(7), np.random.default_rng(seed)
    users, items = truth.normal(size=(2, 12, 2))
    user, item = random.integers(12, size=(2, rows))
    odds = (users[user] * items[item]).sum(1) - 1
    frame = pd.DataFrame({"user": user, "item": item}).map("v{}".format)
    return frame.assign(click=(odds + random.logistic(size=rows) > 0).astype(int)), odds


def test_columns_follow_sorted_classes_whichever_is_positive(classifier, tmp_path):
    rows = log()
    y = rows.pop("click").map({1: "fraud", 0: "ok"})
    Classifier(**QUICK, positive="fraud").fit(rows, y).save(tmp_path / "m")
    model = iofm_ext.load(tmp_path / "m")
    assert (model.classes_.tolist(), model.positive_class_) == (["fraud", "ok"], "fraud")
    assert model.predict_proba(rows) == pytest.approx(classifier.predict_proba(rows)[:, ::-1])
    assert np.array_equal(model.predict(rows) == "fraud", classifier.predict(rows) == 1)
    found = model.evaluate(rows, y)
    assert get_scorer("roc_auc")(model, rows, y) == pytest.approx(found["auc"])
    assert get_scorer("neg_log_loss")(model, rows, y) == pytest.approx(-found["logloss"])


def test_a_rate_is_measured_as_the_rows_that_it_stands_for():
    rates, scores, shown = np.array([0.25, 0.5, 0, 1]), np.array([-1, 0.3, -2, 0.1]), [4, 2, 3, 1]
    labels = [1, 0, 0, 0, 1, 0, 0, 0, 0, 1]
    for metric in (metrics.auc, metrics.logloss):
        assert metric(rates, scores, shown) == pytest.approx(metric(labels, scores.repeat(shown)))


@pytest.mark.parametrize("scaled", [False, True], ids=["counts", "counts scaled to a mean of 1"])
def test_an_aggregated_log_trains_to_near_the_truth(scaled):
    counted, (test, odds) = clicks(60_000)[0].value_counts().reset_index(), clicks(5000, 1)
    counts = counted.pop("count")
    model = Classifier().fit(counted, "click", counts / counts.mean() if scaled else counts)
    assert model.plan_.count_unit and model.plan_.table_decay < 0.005
    loss = log_loss(test["click"], model.predict_proba(test))
    assert loss < metrics.logloss(test["click"], odds) + 0.01


@pytest.mark.parametrize("kind", ["even", "class", "survey"])
def test_weights_that_count_nothing_do_not_pass_for_more_data(kind):
    rows = clicks(400)[0]
    weights = {
        "even": np.full(400, 1000),
        "class": 1 + 99 * rows["click"],
        "survey": np.random.default_rng(0).integers(1, 10**5, 400),
    }[kind]
    plan = job.decide(rows.assign(w=weights), {"weight": "w"}).plan
    assert plan.count_unit is None and plan.table_decay == job.decide(rows).plan.table_decay


@pytest.mark.parametrize("kind", ["class", "balanced", "recency", "daily"])
def test_weighted_rows_without_duplicates_are_no_counts(kind):
    rows = clicks(600)[0].drop_duplicates()
    age = np.linspace(6, 0, len(rows))
    weights = {
        "class": 1 + 9 * rows["click"],
        "balanced": np.where(rows["click"], 1.5, 0.75),
        "recency": 0.5**age,
        "daily": 0.9 ** age.round(),
    }[kind]
    assert job.decide(rows.assign(w=weights), {"weight": "w"}).plan.count_unit is None


def test_a_regression_on_rates_holds_out_clicks_of_its_own():
    rows = clicks(5000)[0].groupby(["user", "item"])["click"].agg(y="mean", w="size")
    split = job.decide(rows.reset_index(), {"weight": "w", "task": "regression"}).split
    held = split.valid.labels * split.valid.weights
    assert split.valid.weights.sum() < 1500 and torch.allclose(held, held.round(), atol=1e-3)


@pytest.mark.parametrize("base", [0, -4], ids=["even", "rare"])
def test_rates_without_counts_are_worth_more_than_a_row_each(base):
    random = np.random.default_rng(0)
    user, item = np.divmod(np.arange(400), 20)
    odds = base + random.normal(0, 0.5, 20)[user] + random.normal(0, 0.5, 20)[item]
    rates = random.binomial(2000, metrics.sigmoid(odds)) / 2000
    rows = pd.DataFrame({"user": user, "item": item}).map("v{}".format)
    found = Classifier("fm", epochs=30).fit(rows, rates).decision_function(rows)
    assert np.std(found - odds) < 0.5 * np.std(odds)


def test_rates_are_split_into_clicks_and_misses():
    ids = torch.arange(1, 51, dtype=torch.int32)[:, None]
    rows = Rows(ids, labels=torch.arange(50) / 200, weights=torch.full((50,), 200.0))
    assert weigh(rows).observations == 10_000
    ((train, valid),) = thinned(rows, 1.0, 0.2, True, seed=0)
    assert torch.equal(train.weights + valid.weights, rows.weights)
    both = train.weights * train.labels + valid.weights * valid.labels
    torch.testing.assert_close(both, torch.arange(50.0))
    assert float(valid.weights.sum()) == pytest.approx(2000, rel=0.1)
    assert not torch.allclose(train.labels, valid.labels)


def test_a_few_giant_weights_do_not_flatten_the_model():
    random = np.random.default_rng(0)
    shop, weights = random.integers(100, size=6000), np.ceil(random.pareto(1.2, 4000))
    rows = pd.DataFrame({"shop": shop, "price": random.normal(size=6000)})
    sales, weights[:2] = np.sin(shop) + rows["price"] + random.normal(0, 0.5, 6000), [3e3, 5e3]
    model = iofm_ext.Regressor().fit(rows[:4000], sales[:4000], weights)
    assert model.plan_.observations > 500 and model.score(rows[4000:], sales[4000:]) > 0.7


def test_heavy_weights_on_rare_positives_are_not_tempered():
    bought = np.arange(10_000) % 150 == 0
    values = np.where(bought, np.random.default_rng(0).lognormal(4, 1, len(bought)), 1)
    rows = Rows(
        torch.arange(len(bought))[:, None],
        labels=torch.tensor(bought).float(),
        weights=torch.tensor(values),
    )
    assert weigh(rows).ceiling is None
