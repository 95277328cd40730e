"""Crosses learn what sums over pairs cannot, and the model stays one that explains and ranks."""

import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import OneHotEncoder

import iofm_ext
from iofm_ext import Classifier, Regressor
from iofm_ext.training.crosses import solving
from iofm_ext.training.crosses.search import search
from iofm_ext.training.crosses.solving import Labelled, Problem, untrained

QUICK = {"epochs": 3, "embed_dim": 4}
MOODS = np.random.default_rng(0).normal(0, 2, (5, 5, 5, 5))  # of the person whom a to d name


def people(rows, seed):
    """The columns, and each row's log-odds."""
    ids = np.random.default_rng(seed).integers(5, size=(rows, 6))
    frame = pd.DataFrame(ids, columns=list("abcdef")).map("v{}".format)
    return frame, MOODS[*ids.T[:4]]


def clicks(rows, seed):
    frame, moods = people(rows, seed)
    return frame, np.random.default_rng([seed, 1]).random(rows) < expit(moods)


def labelled(ids, labels, weights=None):
    weights = np.ones(len(ids)) if weights is None else weights
    return Labelled(ids, labels.astype(float), weights, np.ones(len(ids)), False)


FRESH = clicks(3000, 99)


@pytest.fixture(scope="module")
def crossed():
    return Classifier(**QUICK).fit(*clicks(6000, 1))


def test_a_cross_of_four_fields_is_learned(crossed):
    alone = Classifier(**QUICK, crosses=False).fit(*clicks(6000, 1))
    assert alone.predictor_.crosses is None
    assert crossed.evaluate(*FRESH)["auc"] > max(0.8, alone.evaluate(*FRESH)["auc"] + 0.1)


def test_a_regression_learns_it_too():
    frame, moods = people(4000, 1)
    fresh, truth = people(1000, 2)
    assert Regressor(**QUICK).fit(frame, 100 + 10 * moods).score(fresh, 100 + 10 * truth) > 0.9


def test_another_model_stays_itself_unless_asked():
    assert not Classifier("fm", **QUICK).fit(*clicks(6000, 1)).plan_.crosses
    asked = Classifier("lr", epochs=3, crosses=True).fit(*clicks(6000, 1))
    assert asked.evaluate(*FRESH)["auc"] > 0.8
    assert np.allclose(asked.explain(FRESH[0]).score, asked.decision_function(FRESH[0]), atol=1e-5)


def test_terms_add_up_with_absent_and_unknown_values(crossed):
    rows = FRESH[0][:3].copy()
    rows.loc[1, "a"], rows.loc[2, "b"] = None, "new"
    explanation = crossed.explain(rows)
    totals = [sum(term.contribution for term in explanation.terms(row)) for row in range(3)]
    assert totals == pytest.approx(crossed.decision_function(rows), abs=1e-5)
    strengths = crossed.explain(FRESH[0]).strengths()
    assert strengths[0, 1] > 3 * strengths[4, 5]


def test_ranking_and_the_file_give_the_same_scores(crossed, tmp_path):
    context, candidates = FRESH[0][:1][["a", "b"]], FRESH[0][:200].drop(columns=["a", "b"])
    scores = crossed.predict_proba(candidates.assign(**context.iloc[0]))[:, 1]
    crossed.save(tmp_path / "m")
    ranking = iofm_ext.load(tmp_path / "m").rank(context, candidates)
    assert ranking.scores == pytest.approx(scores[ranking.indices], abs=1e-6)


def test_days_one_by_one_come_near_all_at_once(crossed):
    days = [clicks(6000, 1), *(clicks(1500, seed) for seed in range(2, 6))]
    model = copy.deepcopy(crossed)
    for day in days[1:]:
        model.partial_fit(*day)
    frames, labels = zip(*days, strict=True)
    at_once = Classifier(**QUICK).fit(pd.concat(frames), np.concatenate(labels))
    first, further, best = (m.evaluate(*FRESH)["logloss"] for m in (crossed, model, at_once))
    assert further < first - 0.005 and further < best + 0.01


@pytest.mark.parametrize("options", [{}, {"crosses": False}, {"calibrate": True}])
def test_a_day_with_another_negative_rate_keeps_the_level(options):
    model = Classifier(**QUICK, **options).fit(*clicks(6000, 1))
    before = model.evaluate(*FRESH)["calibration"]
    frame, labels = clicks(1000, 2)
    kept = labels | (np.arange(1000) % 5 == 0)
    model.set_params(negative_rate=0.2).partial_fit(frame[kept], labels[kept])
    assert model.evaluate(*FRESH)["calibration"] == pytest.approx(before, abs=0.08)


def test_the_search_finds_the_planted_cross_and_none_in_noise():
    ids = np.random.default_rng(0).integers(5, size=(8000, 8))
    chance = np.random.default_rng(1).random(len(ids))
    assert search(labelled(ids, chance < expit(MOODS[*ids.T[2:6]])), [*range(8)])[0] == (2, 3, 4, 5)
    assert search(labelled(ids, chance < 0.2), [*range(8)]) == []


def test_the_weights_are_those_of_logistic_regression():
    random = np.random.default_rng(0)
    ids, weights = random.integers(6, size=(500, 2)), random.uniform(0.5, 2, 500)
    rows = labelled(ids, random.random(500) < expit(ids[:, 0] - ids[:, 1] * ids[:, 0] / 3), weights)
    start = untrained({(): 1e4, (0,): 0.5, (0, 1): 0.5}, rows)
    cells = OneHotEncoder().fit_transform(np.c_[ids[:, 0], ids @ [6, 1]])
    theirs = LogisticRegression(tol=1e-8).fit(cells * 0.5**0.5, rows.labels, weights)
    ours = Problem(start, rows).solve(start.priors).scores(ids)
    assert ours == pytest.approx(theirs.decision_function(cells * 0.5**0.5), abs=0.03)


def test_a_field_without_signal_gets_a_small_prior():
    random = np.random.default_rng(0)
    ids = random.integers(40, size=(8000, 2))
    rows = labelled(ids, random.random(8000) < expit(random.normal(0, 1, 40)[ids[:, 0]]))
    start = untrained({(): 1.0, (0,): 0.1, (1,): 0.1}, rows)
    _, telling, idle = Problem(start, rows).fitted_priors(start.priors)
    assert 0.5 < telling < 2 and idle < 0.02


def test_rare_numbers_follow_the_trend_of_the_others():
    random = np.random.default_rng(0)
    numbers, ids = random.permutation(500).astype(float), random.integers(500, size=(1000, 1))
    truth = (numbers[ids[:, 0]] - 250) / 125
    rows = labelled(ids, random.random(1000) < expit(truth))
    start, numbers[0] = untrained({(): 1.0, (0,): 0.05}, rows), np.nan
    plain, trended = (
        np.abs(
            Problem(start, rows, magnitudes=given).solve(start.priors).scores(ids) - truth
        ).mean()
        for given in (None, {0: numbers})
    )
    assert trended < plain / 3


@pytest.mark.parametrize(
    ("fields", "options", "kept"),
    [
        (4, {}, True),
        (3, {}, False),
        (4, {"crosses": False}, False),
        (4, {"min_count": 2}, False),
        (3, {"single_ids": True}, True),
    ],
)
def test_a_value_seen_once_has_an_id_among_many_fields_of_ids(fields, options, kept):
    ids = np.random.default_rng(0).integers(300, size=(1000, fields))
    frame = pd.DataFrame(ids).map("v{}".format).rename(columns=str)
    frame.loc[0, "0"] = "once"
    model = Classifier(epochs=1, embed_dim=2, **options).fit(frame, ids[:, 1] % 2)
    assert (model.predictor_.encoder.encode(frame[:1]).ids[0, 0] > 0) == kept


def test_new_numbers_still_find_bins_among_many_fields_of_ids():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.integers(300, size=(4000, 4))).map("v{}".format).rename(columns=str)
    amount = frame["amount"] = np.minimum(random.zipf(1.25, 4000), 10**7)
    logits = 0.4 * (np.log1p(amount) - 4) + 2 * (amount < 60) * (2 * (amount % 2) - 1)
    model = Classifier(epochs=1, embed_dim=2).fit(frame, random.random(4000) < expit(logits))
    encoder = model.predictor_.encoder
    assert model.plan_.single_ids and encoder.fields[4].kind == "number"
    assert encoder.encode(frame[:1].assign(amount=7_654_321)).ids[0, 4] > 0


def test_the_cells_with_the_fewest_rows_are_forgotten_first(monkeypatch):
    monkeypatch.setattr(solving, "_MOST_CELLS", 3)
    ids = np.repeat(np.arange(4), [30, 2, 20, 2])[:, None]
    rows = labelled(ids, np.arange(len(ids)) % 2)
    start = untrained({(): 1.0, (0,): 1.0}, rows)
    found = Problem(start, rows).solve(start.priors)
    kept = replace(found, weights=np.ones(3, np.float32)).parts(np.arange(4)[:, None])
    assert kept.tolist() == [[1, 1], [1, 0], [1, 1], [1, 0]]


def test_validation_rows_count_whatever_the_unit_of_their_weights():
    rows, valid = clicks(3000, 1), clicks(600, 2)
    plain, scaled = (
        Classifier(**QUICK).fit(*rows, weights, valid=valid).predictor_.crosses.share
        for weights in (None, np.full(3000, 1e4))
    )
    assert plain > 0.6 and scaled == pytest.approx(plain, abs=0.02)
