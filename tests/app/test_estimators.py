import json

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import polars
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from app_support import QUICK, iofm, log
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import iofm_ext
from iofm_ext import Classifier, Regressor, models

LOG = log()
X, Y = LOG.drop(columns="click"), LOG["click"]


def test_the_defaults_learn_what_a_linear_model_cannot():
    train, test = log(6000), log(2000, seed=1)
    found = [Classifier(name).fit(train, "click").evaluate(test)["auc"] for name in (None, "lr")]
    assert found[0] > found[1] + 0.1


def test_clone_grid_search_and_pipeline():
    estimator = Classifier("fm", **QUICK, columns={"price": "bins"})
    assert clone(estimator).get_params() == estimator.get_params()
    with pytest.raises(NotFittedError):
        estimator.predict(X)
    grid = {"embed_dim": np.array([2, 3])}
    search = GridSearchCV(estimator, grid, cv=2, scoring="roc_auc", error_score="raise").fit(X, Y)
    assert search.best_estimator_.model_.config()["embed_dim"] == search.best_params_["embed_dim"]
    numbers = np.random.default_rng(0).normal(size=(300, 2))
    chain = make_pipeline(StandardScaler(), Classifier(epochs=10))
    assert chain.fit(numbers, numbers[:, 0] > 0).score(numbers, numbers[:, 0] > 0) > 0.9


@pytest.mark.parametrize("classes", [[False, True], [-1, 1], ["no", "yes"], ["churn", "stay"]])
def test_classes_keep_their_values(classes, classifier, tmp_path):
    Classifier(**QUICK).fit(X, np.array(classes)[Y]).save(tmp_path / "m")
    loaded = iofm_ext.load(tmp_path / "m")
    assert loaded.classes_.tolist() == classes and loaded.classes_.dtype == np.array(classes).dtype
    chances = loaded.predict_proba(X)
    assert np.array_equal(chances, classifier.predict_proba(X))
    assert np.array_equal(loaded.predict(X), loaded.classes_[chances.argmax(1)])
    assert np.allclose(chances.sum(1), 1)


def test_rows_score_alike_in_every_form(classifier, clicks, tmp_path):
    expected = classifier.decision_function(X)
    X.to_parquet(tmp_path / "x.parquet")
    forms = (polars.from_pandas(X), X.to_dict("list"), X.to_dict("records"), tmp_path / "x.parquet")
    for form in (*forms, clicks):
        assert np.array_equal(classifier.decision_function(form), expected)
    assert classifier.decision_function(X.iloc[0].to_dict()) == pytest.approx(expected[:1], 1e-5)
    assert classifier.predict_proba(X[:0]).shape == (0, 2)


def test_a_sparse_matrix():
    matrix = scipy.sparse.random(300, 20, 0.3, "csr", random_state=0)
    labels = matrix[:, 0].toarray()[:, 0] > 0
    assert Classifier(epochs=30).fit(matrix, labels).evaluate(matrix, labels)["auc"] > 0.9


def test_the_seed_decides_the_model_and_torchs_random_state_is_left_alone(classifier, tmp_path):
    before = torch.get_rng_state()
    Classifier(**QUICK, random_state=1).fit(X, Y).save(tmp_path / "m")
    other = iofm_ext.load(tmp_path / "m")
    assert torch.equal(before, torch.get_rng_state())
    assert not np.array_equal(other.predict_proba(X), classifier.predict_proba(X))
    assert np.array_equal(other.predict_proba(X), clone(other).fit(X, Y).predict_proba(X))


def test_the_held_out_rows_of_a_small_table_are_trained_on_in_the_end():
    rows = {"user": [f"u{n // 2}" for n in range(200)]}, [0, 1] * 100
    shares = [
        Classifier(**QUICK, min_count=2, refit=refit).fit(*rows).unknown_shares(rows[0])["user"]
        for refit in (False, None)
    ]
    assert shares[0] > 0 == shares[1]


def test_validation_rows_can_be_given():
    newer = log(200, seed=1)
    valid = newer.drop(columns="click"), newer["click"]
    fitted = Classifier(**QUICK).fit(X, Y, valid=valid)
    assert fitted.history_.final == pytest.approx(fitted.evaluate(*valid))


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1e12, 0), (1, 1.7e9), (-3, 5)])
def test_regression_is_the_same_at_any_scale(scale, shift):
    labels = (X["genre"] == "news") + 0.5 * np.log(X["price"])
    plain = Regressor("lr", epochs=5).fit(X, labels)
    moved = Regressor("lr", epochs=5).fit(X, labels * scale + shift)
    assert (moved.predict(X) - shift) / scale == pytest.approx(plain.predict(X), abs=1e-2)
    errors = moved.predict(X) - (labels * scale + shift)
    found = moved.evaluate(X, labels * scale + shift)
    assert found["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)
    assert plain.score(X, labels) > 0.5


def test_a_constant_label_is_predicted():
    assert (Regressor(**QUICK).fit(X, np.full(len(X), 7.5)).predict(X) == 7.5).all()


def test_the_correction_for_down_sampled_negatives():
    full = log(4000)[["genre", "device", "click"]]
    sampled = full[(full["click"] == 1) | (np.arange(len(full)) % 4 == 0)]
    found = [
        Classifier("fm", negative_rate=rate).fit(sampled, "click").evaluate(full)["calibration"]
        for rate in (1.0, 0.25)
    ]
    assert found[0] > 1.5 and found[1] == pytest.approx(1, abs=0.1)


def test_calibration_fits_the_validation_rows():
    valid = log(500, seed=2)
    calibrated = Classifier(**QUICK, calibrate=True).fit(LOG, "click", valid=valid)
    assert calibrated.evaluate(valid)["calibration"] == pytest.approx(1, abs=0.01)
    plain, calibrated = (
        Regressor(**QUICK, calibrate=flag).fit(LOG, "price", valid=valid).evaluate(valid)["rmse"]
        for flag in (False, True)
    )
    assert calibrated < 0.95 * plain


def test_partial_fit_learns_new_values_and_remembers_the_old():
    def rows(liked, disliked):
        return {"item": [liked, disliked] * 200}, [1, 0] * 200

    fitted = Classifier("fm", epochs=20).partial_fit(*rows("a", "b"), classes=[0, 1])
    fitted.partial_fit(*rows("c", "d"))
    assert fitted.unknown_shares({"item": list("abcde")}) == {"item": 0.2}
    a, b, c, d = fitted.predict_proba({"item": list("abcd")})[:, 1]
    assert min(a, c) > 0.7 and max(b, d) < 0.3


def test_an_option_that_the_model_lacks_is_pointed_out():
    with pytest.warns(UserWarning, match="lr has no use for embed_dim"):
        Classifier("lr", **QUICK).fit(X, Y)


@pytest.mark.parametrize("name", models.MODELS)
def test_explanations_add_up_to_the_raw_score(name):
    fitted = Classifier(name, epochs=1, batch_size=128, negative_rate=0.5).fit(X, Y)
    explanation, raw = fitted.explain(X[:5]), fitted.decision_function(X[:5])
    assert explanation.score == pytest.approx(raw, abs=1e-5)
    for top in (None, 2):
        total = sum(term.contribution for term in explanation.terms(3, top))
        assert total == pytest.approx(raw[3], abs=1e-5)
    if explanation.attention is not None:
        assert explanation.attention.sum(1) == pytest.approx(1)


def test_terms_are_named_and_drawn(classifier, tmp_path):
    explanation = classifier.explain(X)
    genre, device = X.loc[0, ["genre", "device"]]
    term = next(t for t in explanation.terms(0) if t.name == f"genre={genre} x device={device}")
    pair = explanation.pair_fields.index(("genre", "device"))
    assert term.contribution == explanation.pairs[0, pair]
    assert term.attention == explanation.attention[0, pair]
    explanation.plot(tmp_path / "map.png")
    classifier.plot_history(tmp_path / "curves.png")
    assert [file.read_bytes()[1:4] for file in tmp_path.iterdir()] == [b"PNG", b"PNG"]


def with_tags(frame):
    return frame.assign(tags=np.resize(["a|b", "", "c", "a|c|d"], len(frame)))


@pytest.mark.parametrize("varying", [["item", "genre", "price"], ["item", "tags"]])
def test_rank_gives_the_scores_of_the_joined_rows(varying):
    rows = with_tags(X)
    fitted = Classifier(**QUICK, columns={"price": "value"}).fit(rows, Y)
    context, candidates = rows.drop(columns=varying).iloc[0].to_dict(), rows[varying][:50]
    joined = fitted.predict_proba(candidates.assign(**context))[:, 1]
    indices, scores = fitted.rank(context, candidates, top=7)
    assert scores == pytest.approx(np.sort(joined)[::-1][:7], abs=1e-6)
    assert scores == pytest.approx(joined[indices], abs=1e-6)
    assert np.array_equal(fitted.rank(rows[:1], candidates, top=7).indices, indices)
    assert len(fitted.rank(context, candidates[:0]).indices) == 0
    thrice = pd.concat([candidates] * 3)  # ties, and enough rows to share the context
    every = fitted.rank(context, thrice)
    assert every.scores == pytest.approx(np.tile(joined, 3)[every.indices], abs=1e-6)
    for top in (0, 1, 4, 149, 200):
        assert np.array_equal(fitted.rank(context, thrice, top).indices, every.indices[:top])
    with pytest.raises(ValueError, match="'item'"):
        fitted.rank(context, candidates.drop(columns="item"))
    with pytest.raises(ValueError, match="one row"):
        fitted.rank(pd.DataFrame([context] * 2), candidates)


@pytest.mark.parametrize(("kind", "name"), [(Classifier, "iofm"), (Regressor, "deepfm")])
def test_onnx_gives_the_same_scores_at_any_batch_size(kind, name, tmp_path):
    rows = with_tags(X) if kind is Classifier else X
    fitted = kind(name, **QUICK).fit(rows, Y)
    fitted.save(tmp_path / "m")
    iofm("export", tmp_path / "m", "--encoded")
    assert {node.domain for node in onnx.load(tmp_path / "m.onnx").graph.node} == {""}
    encoding = json.loads((tmp_path / "m.onnx.json").read_text())
    assert [field["name"] for field in encoding["fields"]] == list(rows)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for some in (rows[:1], rows[:33]):
        ids, values = fitted.predictor_.encoder.encode(some).inputs()
        shape = (len(ids), ids.shape[1], -1)[: len(encoding["inputs"]["ids"])]
        feed = {"ids": ids.long(), "values": torch.ones(ids.shape) if values is None else values}
        feed = {name: feed[name].reshape(shape).numpy() for name in encoding["inputs"]}
        expected = fitted.predict_proba(some)[:, 1] if kind is Classifier else fitted.predict(some)
        assert session.run(["score"], feed)[0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("form", ["array", "bool", "dict", "arrow"])
def test_the_labels_own_column_is_found_without_its_name(form):
    table = {"dict": LOG.to_dict("list"), "arrow": pa.table(LOG)}.get(form, LOG)
    labels = {"array": LOG["click"].to_numpy(), "bool": list(LOG["click"] > 0)}
    with pytest.warns(UserWarning, match="column 'click' holds the labels"):
        fitted = Classifier(**QUICK).fit(table, labels.get(form, table["click"]))
    assert list(fitted.feature_names_in_) == list(X)
    assert (fitted.predict(LOG).dtype == bool) == (form == "bool")


@pytest.mark.parametrize("frame", [LOG, polars.from_pandas(LOG)], ids=["pandas", "polars"])
def test_the_labels_own_column_is_no_feature(frame):
    fitted = Classifier(**QUICK).fit(frame, frame["click"])
    assert np.array_equal(fitted.predict_proba(X), Classifier(**QUICK).fit(X, Y).predict_proba(X))
