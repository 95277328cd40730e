"""Validation rows tell the truth, though the training rows were copied or down-sampled."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from iofm_ext import Classifier
from iofm_ext.data import prepare
from iofm_ext.job.copies import copy_counts, has_copies

EFFECTS = np.random.default_rng(0).normal(0, 1.2, 50)


def views(rows, seed, bias=-2):
    random = np.random.default_rng(seed)
    sizes = {"ad": 50, "user": 300, "device": 3, "site": 8}
    frame = pd.DataFrame({name: random.integers(n, size=rows) for name, n in sizes.items()})
    return frame.assign(click=random.random(rows) < expit(EFFECTS[frame["ad"]] + bias))


@pytest.mark.parametrize("copied", [900, 3000])
def test_copies_do_not_flatter_the_validation(copied):
    once, fresh = views(3000, 1), views(10_000, 2)
    model = Classifier().fit(pd.concat([once, once[:copied]]))
    found = model.evaluate(fresh)
    assert found["logloss"] < Classifier().fit(once).evaluate(fresh)["logloss"] + 0.005
    assert model.history_.final["auc"] < found["auc"] + 0.06


def test_one_row_with_very_many_copies_does_not_outweigh_the_rest():
    rows = views(3000, 1)
    weights = copy_counts(
        prepare(pd.concat([rows, rows[:600], rows.loc[[7] * 600]]), hold_out=0)[1]
    )
    assert weights.sum() == 4200 and 2 <= weights.max() <= 8


def test_a_class_with_many_copies_is_merged_beside_an_overlap():
    rows = views(3000, 1, bias=-4)
    copied = pd.concat([rows, rows[:600], *[rows[rows["click"]]] * 15])
    assert np.count_nonzero(copy_counts(prepare(copied, hold_out=0)[1])) <= len(rows)


def test_oversampled_positives_are_copies():
    rows = views(3000, 1)
    assert has_copies(prepare(pd.concat([rows, *[rows[rows["click"]]] * 4]))[1])


@pytest.mark.parametrize("label", ["click", "parity"])
def test_rows_that_meet_by_chance_are_no_copies(label):
    rows = views(3000, 1)[["ad", "device", "site", "click"]]
    if label == "parity":
        rows["click"] = (rows["ad"] + rows["device"] + rows["site"]) % 2
    assert not has_copies(prepare(rows)[1])


def test_a_visitor_who_comes_back_makes_no_copies():
    rows = views(3000, 1)
    again = rows.assign(
        click=np.random.default_rng(3).random(3000) < expit(EFFECTS[rows["ad"]] - 2)
    )
    assert not has_copies(prepare(pd.concat([rows, again]))[1])


@pytest.mark.parametrize("sampled", [False, True])
def test_validation_rows_may_have_all_their_negatives(sampled):
    def thinned(rows):
        return rows[rows["click"] | (rows.index % 10 == 0)]

    train, valid, fresh = (views(20_000, seed, bias=-4) for seed in range(3))
    model = Classifier("lr", negative_rate=0.1, calibrate=True)
    model.fit(thinned(train), valid=thinned(valid) if sampled else valid)
    assert model.evaluate(fresh)["calibration"] == pytest.approx(1, abs=0.15)
