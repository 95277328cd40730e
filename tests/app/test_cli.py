import csv
import io
import json
import os
import subprocess
import sys
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
from app_support import (
    QUICK_FLAGS,
    attempt,
    interrupted,
    iofm,
    log,
    predict,
    refusal,
    train,
    written,
)
from sklearn.metrics import log_loss, roc_auc_score

import iofm_ext
from iofm_ext import job, models, presets
from iofm_ext.data import EncodeSettings, Reading
from iofm_ext.options import OPTIONS
from iofm_ext.trained import Predictor, model_file
from iofm_ext.training import TrainSettings
from iofm_ext.training.checkpoint import Checkpoint


def test_evaluate_measures_the_scores_of_predict(saved, clicks, tmp_path):
    iofm("predict", saved, clicks, "--out", tmp_path / "scores.csv")
    scores, labels = pd.read_csv(tmp_path / "scores.csv")["score"], log()["click"]
    found = json.loads(iofm("evaluate", saved, clicks, "--json").out)
    assert found["auc"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-5)
    assert found["logloss"] == pytest.approx(log_loss(labels, scores))
    assert found["rmse"] == pytest.approx(np.sqrt(((scores - labels) ** 2).mean()))
    assert "logloss" in iofm("evaluate", saved, clicks).out


def test_an_undefined_metric_is_null(saved, tmp_path):
    file = written(log().query("click == 0"), tmp_path / "negatives.csv")
    assert json.loads(iofm("evaluate", saved, file, "--json").out)["auc"] is None


def test_the_command_line_and_the_estimator_train_the_same_model(saved, clicks, classifier):
    assert predict(saved, clicks) == pytest.approx(classifier.predict_proba(log())[:, 1], abs=1e-7)


@pytest.mark.parametrize("name", models.MODELS)
def test_every_model_trains_and_is_saved_with_its_scores(name, clicks, tmp_path):
    options = {"model": name, "label": "click", "epochs": 1, "batch_size": 128}
    trained = Predictor.of(job.run(job.decide(clicks, options)))
    iofm(
        "train",
        clicks,
        "--model",
        name,
        "--epochs",
        1,
        "--batch-size",
        128,
        "--out",
        tmp_path / "m",
    )
    assert np.array_equal(model_file.load(tmp_path / "m").decide(clicks), trained.decide(clicks))
    assert name in OPTIONS["model"].help


def libfm(path, negative):
    random = np.random.default_rng(0)
    users, items = random.integers(0, 8, 300), random.integers(8, 16, 300)
    rows = zip(np.where((users + items) % 2, 1, negative), users, items, strict=True)
    path.write_text("".join(f"{label} {user}:1 {item}:1\n" for label, user, item in rows))
    return path


def test_labels_of_minus_one_and_of_zero_give_the_same_classifier(tmp_path):
    scores = []
    for negative in (-1, 0):
        file = libfm(tmp_path / f"{negative}.libfm", negative)
        iofm("train", file, "--valid", file, "--out", tmp_path / "m", *QUICK_FLAGS)
        scores.append(predict(tmp_path / "m", file))
    assert np.array_equal(*scores)


def test_rows_without_fields_get_a_model_that_takes_them(tmp_path):
    random, file = np.random.default_rng(0), tmp_path / "words.libsvm"
    rows = [sorted(random.choice(40, random.integers(2, 9), replace=False)) for _ in range(200)]
    file.write_text("".join(f"{r[0] % 2} {' '.join(f'{i}:1' for i in r)}\n" for r in rows))
    iofm("train", file, "--out", tmp_path / "m", *QUICK_FLAGS)
    assert len(predict(tmp_path / "m", file)) == 200
    assert "slot 1" in iofm("explain", tmp_path / "m", file).out
    assert "fields" in refusal("train", file, "--model", "iofm", "--out", tmp_path / "m", "--quiet")


def test_ranking(clicks, tmp_path):
    model = train(clicks, tmp_path / "m", "--task", "ranking", "--group", "genre")
    assert 0 < json.loads(iofm("evaluate", model, clicks, "--json").out)["group_auc"] < 1
    assert isinstance(iofm_ext.load(model), iofm_ext.Ranker)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--label", "clck"], "clck"),
        (["--model", "svm"], "svm"),
        (["--preset", "nothing"], "paper-frappe"),
        (["--epochs", "0"], "epochs"),
        (["--epochs", "many"], "many"),
        (["--temperature", "0"], "temperature"),
        (["--backend", "fast"], "fast"),
        (["--backend", "cuda", "--device", "cpu"], "cuda"),
        (["--negative-rate", "2"], "negative_rate"),
        (["--column", "price=money"], "money"),
        (["--pretrain-set", "epoch=3"], "did you mean 'epochs'"),
        (["--valid", "nowhere.csv"], "nowhere.csv"),
        (["--task", "ranking"], "group"),
    ],
)
def test_a_bad_option_is_one_line_and_leaves_the_earlier_model(flags, cause, clicks, tmp_path):
    (tmp_path / "m").write_text("earlier")
    assert cause in refusal("train", clicks, "--out", tmp_path / "m", "--quiet", *flags)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_a_broken_line_is_named(tmp_path):
    (tmp_path / "a.libfm").write_text("0 1:1 5:1\n1 3:1 7:\n")
    message = refusal("train", tmp_path / "a.libfm", "--out", tmp_path / "m")
    assert "a.libfm" in message and "line 2" in message


def test_no_command_overwrites_an_input(saved, tmp_path):
    file, link = written(log(), tmp_path / "log.csv"), tmp_path / "link"
    link.symlink_to(file)
    before = file.read_bytes(), saved.read_bytes()
    for words in (
        ["train", file, "--out", file],
        ["train", tmp_path / "*.csv", "--out", link],
        ["train", file, "--continue-from", saved, "--out", saved],
        ["predict", saved, file, "--out", file],
        ["predict", saved, file, "--out", saved],
        ["explain", saved, file, "--heatmap", link],
        ["export", saved, "--out", saved],
    ):
        assert "is an input" in refusal(*words)
    assert (file.read_bytes(), saved.read_bytes()) == before
    assert "no folder" in refusal("train", file, "--out", tmp_path / "missing" / "m")


def test_the_disk_cache_is_the_default_for_big_logs_and_is_removed(clicks, tmp_path, monkeypatch):
    seen, fit = [], job.stages.Fitting

    def spy(objective):
        seen.append(type(objective.rows).__name__)
        return fit(objective)

    monkeypatch.setattr(job.stages, "Fitting", spy)
    monkeypatch.setattr(job.defaults, "CACHE_ABOVE_ROWS", 100)
    train(clicks, tmp_path / "disk")
    train(clicks, tmp_path / "memory", "--no-cache")
    assert seen == ["RowCache", "RowCache", "Rows", "Rows"]  # each is refitted
    assert sorted(os.listdir(tmp_path)) == ["disk", "memory"]


@pytest.mark.parametrize(
    "writes", [1, 4, 6], ids=["in pre-training", "in the main stage", "in the refit"]
)
def test_resume_after_ctrl_c_gives_the_unbroken_model(writes, clicks, tmp_path, monkeypatch):
    flags = ["--pretrain", "--dropout", 0.1]
    command = ["train", clicks, "--out", tmp_path / "m", *QUICK_FLAGS, *flags]
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "is_due", lambda *_: True)
        outcome = interrupted(*command, writes=writes)
    assert outcome.status == 130 and "--resume" in outcome.err
    assert not (tmp_path / "m").exists()
    assert "other data or settings" in refusal(*command, "--resume", "--seed", 5)
    if writes > 1:
        assert "the model to start from" in refusal(*command, "--resume", "--no-pretrain")
    iofm(*command, "--resume")
    assert os.listdir(tmp_path) == ["m"]
    unbroken = train(clicks, tmp_path / "unbroken", "--resume", *flags)
    assert np.array_equal(predict(tmp_path / "m", clicks), predict(unbroken, clicks))


def test_pretraining_in_one_command_equals_starting_from_a_saved_fm(clicks, tmp_path):
    def scores(name, *flags):
        return predict(train(clicks, tmp_path / name, "--valid", clicks, *flags), clicks)

    fm = train(clicks, tmp_path / "fm", "--valid", clicks, "--model", "fm")
    in_two = scores("two", "--from-fm", fm)
    assert np.array_equal(in_two, scores("one", "--pretrain"))
    assert not np.array_equal(in_two, scores("plain"))
    command = ["train", clicks, "--out", tmp_path / "m", "--from-fm"]
    assert "not fm" in refusal(*command, tmp_path / "one")
    assert "embed_dim is 8" in refusal(*command, fm, "--embed-dim", 8)


def test_training_further_grows_the_vocabulary(saved, tmp_path):
    newer = written(log(seed=1).assign(device="watch"), tmp_path / "newer.csv")
    assert "device 100%" in iofm("predict", saved, newer).err
    further = train(newer, tmp_path / "m", "--continue-from", saved)
    assert "device" not in iofm("predict", further, newer).err
    command = ["train", newer, "--out", further, "--continue-from", saved]
    for flags in (["--model", "fm"], ["--task", "regression"], ["--column", "user=ignore"]):
        assert "the earlier model's" in refusal(*command, *flags)


@pytest.mark.parametrize("name", presets.names())
def test_a_preset_runs_and_flags_override_it(name, clicks, tmp_path):
    preset = presets.load(name)
    flags = ["--pretrain-set", "epochs=1"] if preset.get("pretrain") else []
    trained = model_file.load(train(clicks, tmp_path / "m", "--preset", name, *flags))
    assert trained.plan.model == preset["model"]
    assert trained.model.config()["embed_dim"] == 4
    assert trained.model.config()["dropout"] == preset["dropout"]


def test_a_preset_serves_another_task_too(clicks, tmp_path):
    flags = ["--preset", "best-frappe", "--task", "regression"]
    assert model_file.load(train(clicks, tmp_path / "m", *flags)).history.monitor == "rmse"
    assert model_file.load(train(clicks, tmp_path / "m", *flags[:2])).history.monitor == "auc"


def test_a_preset_of_ones_own_serves_another_model_too(clicks, tmp_path):
    (tmp_path / "mine.json").write_text('{"model": "iofm", "rank_dim": 3, "dropout": 0.25}')
    flags = ["--preset", tmp_path / "mine.json"]
    assert model_file.load(train(clicks, tmp_path / "m", *flags)).model.config()["rank"] == 3
    fm = model_file.load(train(clicks, tmp_path / "m", *flags, "--model", "fm"))
    assert (fm.plan.model, fm.model.config()["dropout"]) == ("fm", 0.25)


def test_every_setting_of_the_layers_below_is_an_option():
    layers = (TrainSettings, EncodeSettings, Reading)
    assert {field.name for layer in layers for field in fields(layer)} <= OPTIONS.keys()


def test_explain_lists_terms_that_add_up_to_each_score(saved, tmp_path):
    file = written(log(20), tmp_path / "few.csv")
    for top in (0, 3):
        table = list(csv.DictReader(io.StringIO(iofm("explain", saved, file, "--top", top).out)))
        rows = [int(line["row"]) - 1 for line in table]
        sums = np.bincount(rows, [float(line["contribution"]) for line in table])
        assert 1 / (1 + np.exp(-sums)) == pytest.approx(predict(saved, file), abs=1e-6)
    assert len(table) == 20 * (1 + 3 + 1)


def test_demo_says_that_its_log_is_generated(tmp_path):
    assert "generated" in iofm("demo", "--rows", 300, "--out", tmp_path / "demo").out
    assert len(predict(tmp_path / "demo" / "demo.model", tmp_path / "demo" / "test.csv")) == 75
    assert "exists" in refusal("demo", "--out", tmp_path / "demo")


def test_doctor_checks_the_kernels(monkeypatch):
    report = iofm("doctor").out
    assert all(word in report for word in ("cuda", "triton", "reference", "float32  on cpu: ok"))
    monkeypatch.setattr("iofm_ext.cli.doctor.error_ratios", lambda *_: {"grad_weight": 7.0})
    outcome = attempt("doctor")
    assert outcome.status == 1 and "FAILED: grad_weight" in outcome.out


def test_help_loads_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "iofm_ext", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--resume" in done.stdout and "torch" not in done.stderr
