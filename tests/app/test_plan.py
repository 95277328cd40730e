"""A run is decided once, is stored with the model, and touches nothing if it is refused."""

import math
import os
import shutil
import stat
import subprocess
import sys
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import numpy as np
import options_page
import pandas as pd
import pytest
import sweep
from app_support import QUICK, QUICK_FLAGS, interrupted, iofm, log, predict, refusal, train, written
from scipy.special import logit

import iofm_ext
from iofm_ext import Classifier, Regressor, job, presets
from iofm_ext.cli.arguments import build_parser
from iofm_ext.job.resuming import Checkpoints
from iofm_ext.options import OPTIONS
from iofm_ext.trained import model_file
from iofm_ext.training import storage
from iofm_ext.training.access import Readers

OLD = Path(__file__).parent / "fixtures" / "format-1"  # written by 0.1.0; never rebuild it


def test_flags_parameters_and_the_manual_follow_the_declarations():
    flags = vars(build_parser().parse_args(["train", "a", "--out", "m"]))
    assert {name for name, option in OPTIONS.items() if option.flag} <= flags.keys()
    parameters = {name for name, option in OPTIONS.items() if option.parameter}
    assert Classifier().get_params().keys() == parameters | {"random_state", "verbose"}
    assert options_page.PAGE.read_text() == options_page.text(), "run bench/options_page.py"


def test_every_stage_of_the_refit_has_the_validated_plan(monkeypatch):
    plans, fitting = [], job.stages.Fitting

    def spy(objective):
        plans.append(replace(objective.settings, epochs=1, fm=None).to_json()["options"])
        return fitting(objective)

    monkeypatch.setattr(job.stages, "Fitting", spy)
    fitted = Classifier(epochs=1, pretrain=True).fit(log(1100), "click")  # 880 rows, then 1,100
    main, fm, refit, refit_fm = plans
    assert fm == refit_fm and fm["model"] == "fm"
    assert all(refit[name] == value for name, value in main.items() if value is not None)
    assert refit["table_decay"] == fitted.plan_.table_decay == 0.01


def test_the_model_file_holds_the_plan(classifier, tmp_path):
    classifier.save(tmp_path / "m")
    plan = iofm_ext.load(tmp_path / "m").plan_
    assert plan == classifier.plan_ and storage.version_of(tmp_path / "m", "model") == 2
    assert (plan.embed_dim, plan.temperature, plan.hidden, plan.label) == (4, 10, None, "click")
    with pytest.raises(FrozenInstanceError):
        plan.epochs = 1


@pytest.mark.parametrize(
    ("task", "signal", "rows"),
    [("binary", False, 200), ("regression", False, 200), ("binary", True, 1100)],
)
def test_a_default_model_is_no_worse_than_a_constant(task, signal, rows):
    assert sweep.excess(task, signal, rows, seed=0)[0] < (0 if signal else sweep.LIMITS[task])


def test_shrinking_keeps_the_order_and_is_undone_for_training_further():
    rows, noise = log(200).drop(columns="click"), np.random.default_rng(0).normal(size=200)
    quick = {"epochs": 8, "learning_rate": 0.05, "refit": False, "checks_per_epoch": 1}
    plain, shrunk = (Regressor("fm", **quick, shrink=s).fit(rows, noise) for s in (False, None))
    assert shrunk.predict(rows).std() < 0.9 * plain.predict(rows).std()
    assert np.corrcoef(shrunk.predict(rows), plain.predict(rows))[0, 1] > 0.999
    further = [m.set_params(shrink=False).partial_fit(rows, noise) for m in (plain, shrunk)]
    assert further[0].predict(rows) == pytest.approx(further[1].predict(rows), abs=1e-5)


def test_the_negative_rate_outlives_continuations(clicks, tmp_path):
    (tmp_path / "p.json").write_text('{"negative_rate": 0.2}')
    model = train(clicks, tmp_path / "0", "--preset", tmp_path / "p.json", "--no-shrink")
    for day in "123":
        model = train(clicks, tmp_path / day, "--continue-from", model, "--no-refit")
    output = model_file.load(model).output
    assert output.shift - output.fresh_shift == pytest.approx(math.log(0.2))


@pytest.mark.parametrize("name", ["continued", "regression"])
def test_a_model_of_format_one_scores_as_it_did_and_is_saved_anew(name, tmp_path):
    expected = pd.read_csv(OLD / "scores.csv")[name].to_numpy()
    old = iofm_ext.load(OLD / f"{name}.model")
    assert "learning_rate" in old.plan_.unrecorded and old.plan_.embed_dim == 2
    assert old.plan_.negative_rate == pytest.approx(0.25 if name == "continued" else 1)
    old.save(tmp_path / "m")
    for model in (OLD / f"{name}.model", tmp_path / "m"):
        assert predict(model, OLD / "rows.csv")[:12] == pytest.approx(expected, abs=1e-6)
    assert iofm_ext.load(tmp_path / "m").plan_ == old.plan_
    iofm("train", OLD / "rows.csv", "--continue-from", tmp_path / "m", "--out", tmp_path / "n")


@pytest.mark.parametrize("flag", ["--model=fm", "--pretrain"])
def test_a_resumed_run_keeps_the_defaults_that_it_began_with(flag, clicks, tmp_path, monkeypatch):
    command = ["train", clicks, "--label", "click", "--epochs", 2, flag, "--out"]
    assert interrupted(*command, tmp_path / "m").status == 130
    usual = job.defaults.for_training
    monkeypatch.setattr(job.defaults, "for_training", lambda *a: usual(*a) | {"table_decay": 0.5})
    assert "batch_size was" in refusal(
        *command, tmp_path / "m", "--resume", "--batch-size=7", "--quiet"
    )
    iofm(*command, tmp_path / "m", "--resume")
    plan = iofm_ext.load(tmp_path / "m").plan_
    assert (plan.fm or plan).table_decay == 0.01


@pytest.mark.parametrize(("epochs", "window"), [(1, 0.2), (10, 1.0)])
def test_a_short_run_averages_only_its_last_weights(epochs, window, clicks):
    assert job.decide(clicks, {"label": "click", "epochs": epochs}).plan.average_epochs == window


def test_a_checkpoint_of_format_one_resumes_or_is_left(tmp_path):
    checkpoint = Path(shutil.copy(OLD / "interrupted.checkpoint", tmp_path / "m.checkpoint"))
    flags = ["--embed-dim=2", "--attention-dim=2", "--rank=2", "--no-refit", "--no-shrink"]
    flags.append("--no-crosses")
    command = ["train", OLD / "rows.csv", "--out", tmp_path / "m", "--resume", *flags]
    assert "epochs was 3, now 4" in refusal(*command, "--epochs", 4, "--quiet")
    assert checkpoint.read_bytes() == (OLD / "interrupted.checkpoint").read_bytes()
    assert "resuming" in iofm(*command, "--epochs", 3).err
    expected = pd.read_csv(OLD / "scores.csv")["interrupted"].to_numpy()
    # The weights are the same, and the bias is then set by the rate of positives.
    assert np.ptp(logit(predict(tmp_path / "m", OLD / "rows.csv")[:12]) - logit(expected)) < 1e-3


def test_an_option_that_is_newer_than_a_checkpoint_does_not_follow_the_data():
    assert Checkpoints.at(OLD / "kinds.checkpoint", resume=True).defaults("")["aware_rate"] == 1


def test_the_telling_pair_among_many_is_found_in_one_epoch():
    rng = np.random.default_rng(0)
    ids = rng.integers(40, size=(70_000, 30))
    clicks = rng.logistic(size=len(ids)) < (ids[:, :2] % 2 * 2 - 1).prod(1)
    rows = pd.DataFrame(ids.astype(str)).add_prefix("f").radd("id")
    ours, plain = (
        Classifier(epochs=1, crosses=False, refit=False, **options).fit(rows, clicks)
        for options in ({}, {"aware_rate": 1})
    )
    assert ours.history_.final["auc"] > 0.7 > plain.history_.final["auc"]


@pytest.mark.parametrize("preset", presets.names())
def test_a_preset_keeps_one_learning_rate(preset):
    assert presets.load(preset, None)["aware_rate"] == 1


def test_a_checkpoint_of_format_one_resumes_with_its_own_encoding(tmp_path):
    """A new run would treat most columns, the groups and the positive class otherwise."""
    for file in OLD.glob("kinds.checkpoint*"):
        shutil.copy(file, tmp_path)
    rows, out = OLD / "kinds.csv", tmp_path / "kinds"
    flags = "--label label --group user_id --embed-dim=2 --attention-dim=2 --rank=2 --pretrain"
    command = ["train", rows, "--out", out, *flags.split(), "--epochs=3", "--resume"]
    command += ["--no-shrink", "--no-crosses"]
    assert interrupted(*command).status == 130
    assert storage.version_of(f"{out}.checkpoint-refit", "checkpoint") == storage.FORMAT
    assert iofm(*command).err.count("resuming") == 4
    expected = pd.read_csv(OLD / "scores.csv")["kinds"].to_numpy()
    assert np.ptp(logit(predict(out, rows)[:12]) - logit(expected)) < 1e-3
    assert "yes" in model_file.load(out).encoder.schema()  # though its key is 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--embed-dim", 10**9], "GiB"),
        (["--pretrain", "--attention-dim", 10**12], "GiB"),
        (["--embed-dim", 1025], "1024"),
        (["--pretrain", "--attention-dim", 1025], "1024"),
        (["--pretrain-set", "monitor=group_auc"], "group"),
        (["--pretrain-set", "hold_out=0.5"], "for the FM alone"),
        (["--calibrate", "--hold-out", 0], "validation"),
        (["--task", "ranking", "--group", "click"], "different labels"),
        (["--task", "regression", "--negative-rate", 0.5], "negative_rate"),
        (["--curves", "curves.doc"], "suffix"),
        (["--continue-from", None, "--weight", "typo"], "typo"),
        (["--continue-from", None, "--group", "typo"], "typo"),
        (["--continue-from", None, "--dropout", 0.5], "the earlier model's"),
    ],
)
def test_a_refused_command_touches_no_file(flags, cause, clicks, saved, tmp_path):
    files = [tmp_path / "m", *job.checkpoint_files(tmp_path / "m.checkpoint")]
    for file in files:
        file.write_text("earlier")
    flags = [saved if flag is None else flag for flag in flags]
    assert cause in refusal("train", clicks, "--out", tmp_path / "m", "--quiet", *flags)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"] * len(files)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_a_model_is_no_more_readable_than_its_data(mode, clicks, tmp_path):
    file = written(log(100), tmp_path / "log.csv")
    file.chmod(mode)
    (tmp_path / "a").touch()
    (tmp_path / "a").chmod(0o644)
    train(tmp_path / "*.csv", tmp_path / "a", "--no-refit")
    train(clicks, tmp_path / "b", "--no-refit", "--continue-from", tmp_path / "a")
    Classifier(**QUICK, refit=False).fit(log(100), "click", valid=file).save(tmp_path / "c")
    iofm_ext.load(tmp_path / "a").save(tmp_path / "d")
    modes = [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in "abcd"]
    assert modes[0] == mode and not any(found & ~mode & 0o044 for found in modes)


@pytest.mark.parametrize(("closed", "mode"), [(0o700, 0o600), (0o750, 0o640), (0o711, 0o644)])
def test_a_model_that_leaves_a_closed_folder_is_closed(closed, mode, tmp_path):
    (folder := tmp_path / "logs").mkdir()
    folder.chmod(closed)
    written(log(100), folder / "log.csv").chmod(0o644)
    model = Classifier(**QUICK, refit=False).fit(folder / "log.csv")
    for file, expected in ((folder / "m", 0o644), (tmp_path / "m", mode)):
        file.touch()
        file.chmod(0o644)
        model.save(file)
        assert stat.S_IMODE(file.stat().st_mode) == expected


def test_another_group_gets_no_rights():
    seven, eight = (Readers(frozenset({(Path("/log"), group)})) for group in (7, 8))
    assert eight.narrowed(0o664, 8, Path("/m")) == 0o660
    assert (seven & eight).narrowed(0o664, 8, Path("/m")) == 0o600


def test_outputs_go_into_an_open_descriptor(saved, clicks, tmp_path):
    with open(tmp_path / "all", "w") as file:
        print("before", file=file, flush=True)
        (tmp_path / "link").symlink_to(f"/dev/fd/{file.fileno()}")  # as /dev/stdout is
        iofm("predict", saved, clicks, "--out", tmp_path / "link")
        print("after", file=file)
    lines = (tmp_path / "all").read_text().splitlines()
    assert (lines[:2], lines[-1], len(lines)) == (["before", "score"], "after", 603)
    with open(tmp_path / "m", "wb") as file:
        train(clicks, f"/dev/fd/{file.fileno()}")
    assert np.array_equal(predict(tmp_path / "m", clicks), predict(saved, clicks))


def test_train_and_predict_name_the_positive_class(tmp_path):
    file = written(log(100).replace({"click": {1: "fraud", 0: "ok"}}), tmp_path / "log.csv")
    flags = [*QUICK_FLAGS[:-1], "--positive", "fraud"]
    assert "class 'fraud'" in iofm("train", file, "--out", tmp_path / "m", *flags).err
    assert "class 'fraud'" in iofm("predict", tmp_path / "m", file).err


_FORKING = """
import multiprocessing, sys, torch, iofm_ext
torch.set_num_threads(2)
model = iofm_ext.load(sys.argv[1])
def score():
    assert torch.ones(10**6).sum() and len(model.predict(sys.argv[2])) == 600
score()
child = multiprocessing.get_context("fork").Process(target=score, daemon=True)
child.start()
child.join(60)
sys.exit(child.exitcode != 0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_scores(saved, clicks):
    subprocess.run([sys.executable, "-c", _FORKING, saved, clicks], check=True)
