"""Earlier rows keep their say, however the later ones arrive."""

import copy
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from app_support import QUICK_FLAGS, interrupted, iofm, log, predict, train, written

import iofm_ext
from iofm_ext import Classifier, Regressor
from iofm_ext.data import Rows
from iofm_ext.models import LR
from iofm_ext.training import TrainSettings
from iofm_ext.training.evidence import measure

FRESH = log(4000, seed=99)


def loss(model):
    return model.evaluate(FRESH)["logloss"]


@pytest.fixture(scope="module")
def good():
    return Classifier(refit=False).fit(log(12_000), "click")


@pytest.mark.parametrize("kept_evidence", [True, False], ids=["format 2", "format 1"])
def test_a_trickle_does_no_harm(good, kept_evidence, tmp_path):
    good.save(tmp_path / "m")
    model = iofm_ext.load(tmp_path / "m")
    if not kept_evidence:
        model.predictor_.evidence = None
    for seed in range(1, 7):
        model.partial_fit(log(100, seed), "click")
    assert loss(model) < loss(good) + 0.003


def test_a_trickle_fits_no_noise_among_many_fields():
    rng = np.random.default_rng(0)
    ids = rng.zipf(1.5, (9000, 20)) % 200
    rows = pd.DataFrame(ids).astype(str).map("v{}".format).rename(columns=str)
    clicks = rng.random(len(rows)) < np.where(ids[:, 0] == 1, 0.35, 0.08)
    model = Classifier(refit=False, shrink=False).fit(rows[:3000], clicks[:3000])
    before = model.evaluate(rows[6000:], clicks[6000:])["logloss"]
    for start in range(3000, 6000, 200):
        model.partial_fit(rows[start : start + 200], clicks[start : start + 200])
    assert model.evaluate(rows[6000:], clicks[6000:])["logloss"] < before + 0.003


def test_one_odd_row_moves_little(good):
    model = copy.deepcopy(good).partial_fit(FRESH[:1].assign(click=1 - FRESH.click[0]), "click")
    assert np.abs(model.predict_proba(FRESH) - good.predict_proba(FRESH)).mean() < 0.01


def test_a_further_day_adds_to_what_the_model_knows(good):
    day = log(6000, seed=1)
    anchored, free = (
        copy.deepcopy(good).set_params(**options).partial_fit(day, "click")
        for options in ({}, {"earlier_weight": 0})
    )
    assert loss(anchored) < min(loss(good), loss(free)) - 0.005


def test_new_ids_are_learned_and_absent_ones_are_kept():
    def shops(names, prices):
        return pd.DataFrame({"shop": names * 500, "price": prices * 500})

    model = Regressor("fm", refit=False, epochs=20).fit(shops(["a", "b"], [1.0, 9.0]), "price")
    model.partial_fit(shops(["c", "d"], [3.0, 7.0]), "price")
    assert model.predict({"shop": list("abcd")}) == pytest.approx([1, 9, 3, 7], abs=0.7)


def test_a_trickle_keeps_the_calibration():
    model = Classifier(calibrate=True, epochs=2).fit(log(1000), "click")
    line = model.predictor_.output
    assert line.scale != 1 and model.partial_fit(log(50, 1), "click").predictor_.output == line


@pytest.mark.parametrize("rows", [200, 40_000], ids=["all", "a sample"])
def test_a_linear_weights_curvature_follows_the_weight_of_its_rows(rows):
    ids = torch.arange(rows, dtype=torch.int32)[:, None] % 200
    weights = 1.0 + ids[:, 0] % 2
    source = Rows(ids, labels=torch.zeros(rows), weights=weights)
    settings = replace(TrainSettings(), unknown_rate=0)
    found = measure(LR([201]).eval(), source, settings, rows).curvatures["linear.weight"]
    expected = torch.tensor([0.25, 0.5]) * rows / 200
    assert torch.allclose(found[:200].view(-1, 2).mean(0), expected, rtol=0.1) and found[200] == 0


def test_an_interrupted_continuation_resumes_exactly(tmp_path):
    clicks = written(log(), tmp_path / "log.csv")
    earlier = train(clicks, tmp_path / "earlier", "--no-shrink")
    command = ["train", clicks, "--continue-from", earlier, *QUICK_FLAGS, "--out"]
    assert interrupted(*command, tmp_path / "resumed").status == 130
    iofm(*command, tmp_path / "resumed", "--resume")
    iofm(*command, tmp_path / "unbroken")
    assert (predict(tmp_path / "resumed", clicks) == predict(tmp_path / "unbroken", clicks)).all()


@pytest.mark.parametrize(
    ("first", "complaint"),
    [(np.nan, "not used: 'x'"), (0, "'x' is of little use"), (-np.arange(600) / 7, "little use")],
    ids=["empty", "zero", "lower"],
)
def test_a_column_that_cannot_be_learnt_any_more_is_named(first, complaint):
    model = Classifier("lr", epochs=1).fit(log().assign(x=first), "click")
    with warnings.catch_warnings(action="error"):
        model.partial_fit(log(seed=2).assign(x=first), "click")
    with pytest.warns(UserWarning, match=complaint):
        model.partial_fit(log(seed=1).assign(x=np.arange(600) + 0.5), "click")


def test_a_day_without_clicks_is_pointed_out():
    model = Classifier(epochs=1).fit(log(), "click")
    with warnings.catch_warnings(action="error"):
        model.partial_fit(log(seed=1)[:10].assign(click=0), "click")
    with pytest.warns(UserWarning, match="every row has the label 0"):
        model.partial_fit(log(seed=2).assign(click=0), "click")


def test_training_further_refuses_the_numbers_that_scoring_does():
    prices, labels = np.arange(600) / 7, np.arange(600) % 2
    model = Classifier(epochs=1).fit({"price": prices}, labels)
    with pytest.raises(ValueError, match="USD' is not a plain number"):
        model.partial_fit({"price": [f"{price:.2f} USD" for price in prices]}, labels)


def test_a_wild_label_has_no_say_in_a_columns_kind():
    area = np.random.default_rng(0).integers(30, 900, 3000)
    with pytest.warns(UserWarning, match="far from all others"):
        model = Regressor(epochs=1).fit({"area": area}, area * (1 + 999 * (np.arange(3000) == 5)))
    assert model.predictor_.encoder.fields[0].kind == "bins"


def test_one_wild_label_does_not_undo_a_regression():
    def sales(rows, seed):
        random = np.random.default_rng(seed)
        shop = random.integers(30, size=rows)
        return {"shop": shop}, np.sin(shop) + random.normal(0, 0.3, rows)

    model, (rows, labels) = Regressor().fit(*sales(3000, 0)), sales(500, 1)
    before, labels[:2] = model.score(*sales(2000, 2)), 9999
    with pytest.warns(UserWarning, match="2 of the labels, such as 9999"):
        assert model.partial_fit(rows, labels).score(*sales(2000, 2)) > before - 0.01
    with pytest.warns(UserWarning, match="such as -9999"):
        assert Regressor().fit(rows, -labels).score(rows, -sales(500, 1)[1]) > before - 0.05


def test_labels_that_have_all_moved_are_no_outliers():
    rows, labels = {"shop": np.arange(600) % 9}, np.arange(600) % 9 + np.arange(600) / 600
    with warnings.catch_warnings(action="error"):
        model = Regressor(epochs=1).fit(rows, labels).partial_fit(rows, 100 * labels)
    assert model.predictor_.output.bounds[1] == pytest.approx(100 * labels.max())


def test_a_new_month_starts_as_the_last_one_and_is_then_learnt():
    def sales(start, stop, rows):
        random = np.random.default_rng(rows)
        days = pd.DatetimeIndex(random.choice(pd.date_range(start, stop), rows))
        return {"day": days}, np.array([0, 0, 0, 9, 9, 5])[days.month] + random.normal(size=rows)

    model = Regressor("fm").fit(*sales("2024-01-01", "2024-03-31", 2000))
    days = {"day": ["2024-03-05", "2024-04-05", "2024-05-05"]}
    assert model.predict(days) == pytest.approx([9, 9, 9], abs=0.6)
    model.partial_fit(*sales("2024-04-01", "2024-04-01", 9))
    assert model.predict(days) == pytest.approx([9, 9, 9], abs=0.6)
    for rows in range(500, 505):
        model.partial_fit(*sales("2024-04-01", "2024-05-31", rows))
    assert model.predict(days) == pytest.approx([9, 9, 5], abs=0.8)


def test_a_rare_segment_is_no_outlier():
    plans = np.arange(20_000) % 800 == 0
    labels = 5000 * plans + np.random.default_rng(0).normal(size=len(plans))
    with warnings.catch_warnings(action="error"):
        model = Regressor("lr", epochs=1).fit({"plan": plans}, labels)
    assert model.predictor_.output.bounds[1] > 5000
