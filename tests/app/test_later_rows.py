"""Logs in order of time, and batches that do not show everything."""

import numpy as np
import pytest
from app_support import QUICK, log, train, written

import iofm_ext
from iofm_ext import Classifier
from iofm_ext.job import defaults


@pytest.mark.parametrize("role", ["time", "group"])
def test_the_final_model_knows_the_held_out_ids_at_any_size(role, monkeypatch, tmp_path):
    monkeypatch.setattr(defaults, "_REFIT_UP_TO_ROWS", 10)
    rows = log().assign(step=np.arange(600) // 20)
    path = written(rows, tmp_path / "log.csv")
    model = iofm_ext.load(train(path, tmp_path / "m", f"--{role}", "step"))
    assert model.plan_.hold_out and model.unknown_shares(rows)["step"] == 0


def test_time_is_a_parameter_and_is_kept():
    rows = log().assign(step=np.arange(600))
    model = Classifier(time="step", **QUICK).fit(rows, "click")
    assert model.set_params(time=None).partial_fit(rows, "click").plan_.time == "step"
    assert model.evaluate(rows.drop(columns="step"))["auc"] > 0.5


@pytest.mark.parametrize("classes", [[0, 1], [1, -1], ["skip", "buy"], [False, True]])
@pytest.mark.parametrize("first", [0, 1])
def test_a_first_batch_of_one_class(classes, first, tmp_path):
    X = {"x": ["a", "b"] * 100}
    model = Classifier(epochs=10, batch_size=32, embed_dim=4, learning_rate=0.1)
    model.partial_fit({"x": X["x"][:40]}, [classes[first]] * 40, classes=classes)
    assert model.classes_.tolist() == sorted(classes) and set(model.predict(X)) == {classes[first]}
    model.save(tmp_path / "m")
    model = iofm_ext.load(tmp_path / "m").partial_fit(X, classes * 100, classes=classes)
    assert model.predict(X).tolist() == classes * 100
