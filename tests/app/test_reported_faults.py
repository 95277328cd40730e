"""Faults that users of similar packages have reported, each from the raw file to the scores."""

import csv
import errno
import io
import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
from app_support import QUICK, QUICK_FLAGS, attempt, iofm, log, predict, refusal, train, written

import iofm_ext
from iofm_ext import Classifier
from iofm_ext.trained import Predictor, model_file
from iofm_ext.training import storage

FIXTURES = Path(__file__).parent / "fixtures"


def coin_flips(**columns):
    """200 rows in which the first column's first value always clicks, and its second never."""
    return pd.DataFrame({**columns, "click": [1, 0]}).loc[[0, 1] * 100]


def test_a_new_value_uses_the_unknown_row_and_is_reported(tmp_path):
    file = written(coin_flips(letter=["a", "b"]), tmp_path / "train.csv")
    model = train(file, tmp_path / "m", "--epochs", 20)
    new = written({"letter": ["a", "b", "c", "d"]}, tmp_path / "new.csv")
    a, b, c, d = predict(model, new)
    assert b < c == d < a
    assert "letter 50%" in iofm("predict", model, new).err


def test_no_score_depends_on_padding_or_on_other_rows(tmp_path):
    genres = np.random.default_rng(0).choice(["A|B", "", "A", "B|C|D"], 600)
    model = train(written(log().assign(genres=genres), tmp_path / "train.csv"), tmp_path / "m")
    rows = log(4).assign(genres=["A|B", "", "A|B|C|D", "C"])
    together = predict(model, written(rows, tmp_path / "all.csv"))
    alone = [predict(model, written(rows[n : n + 1], tmp_path / "one.csv"))[0] for n in range(4)]
    assert together == pytest.approx(alone, abs=1e-6)
    explanation = iofm_ext.load(model).explain(rows)
    assert any("genres" in term.fields for term in explanation.terms(0))
    assert not any("genres" in term.fields for term in explanation.terms(1))


@pytest.mark.parametrize(("column", "cell"), [("price", "inf"), ("click", ""), ("click", "2")])
def test_a_bad_cell_is_named_by_column_and_row(column, cell, tmp_path):
    frame = log().astype(str)
    frame.loc[40, column] = cell
    message = refusal("train", written(frame, tmp_path / "bad.csv"), "--out", tmp_path / "m")
    assert column in message and ("row 41" in message or "line 42" in message)


def test_ids_are_told_apart_by_value_not_by_float32_or_spelling(tmp_path):
    file = written(coin_flips(big=[16777216, 16777217], small=[12, 12]), tmp_path / "train.csv")
    model = train(file, tmp_path / "m", "--epochs", 20)
    (tmp_path / "new.csv").write_text("big,small\n16777216,12\n16777217,12\n16777216,12.0\n")
    first, second, respelt = predict(model, tmp_path / "new.csv")
    assert first == respelt > 0.5 > second


def test_predict_keeps_the_order_in_memory_that_does_not_grow(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("iofm_ext.data.read.source.Request.block_rows", lambda *_: 2048)
    few = written(log(1000, seed=3), tmp_path / "few.csv")
    header, body = few.read_text().split("\n", 1)
    (tmp_path / "many.csv").write_text(f"{header}\n{body * 130}")
    held, finish = [], Predictor.finish

    def measuring(predictor, raw):
        held.append(tracemalloc.get_traced_memory()[0])
        return finish(predictor, raw)

    monkeypatch.setattr(Predictor, "finish", measuring)
    tracemalloc.start()
    iofm("predict", saved, tmp_path / "many.csv", "--out", tmp_path / "scores.csv")
    tracemalloc.stop()
    assert len(held) > 60
    assert min(held[-10:]) - max(held[:10]) < 100_000  # under a byte for each row between
    scores = pd.read_csv(tmp_path / "scores.csv")["score"].to_numpy().reshape(130, 1000)
    assert np.allclose(scores, predict(saved, few), atol=1e-6)


def test_columns_are_found_by_name(saved, clicks, tmp_path):
    moved = log().iloc[:, ::-1].drop(columns="click").assign(note="extra")
    assert np.array_equal(predict(saved, written(moved, tmp_path / "a")), predict(saved, clicks))
    lacking = written(log().drop(columns="device"), tmp_path / "b")
    assert "'device'" in refusal("predict", saved, lacking, "--out", tmp_path / "scores.csv")
    assert not (tmp_path / "scores.csv").exists()


def test_weight_two_is_the_row_given_twice(saved, tmp_path):
    weighted = log().assign(w=np.arange(600) % 2 + 1)
    repeated = weighted.loc[weighted.index.repeat(weighted["w"])].assign(w=1)
    files = [
        written(weighted, tmp_path / "weighted.csv"),
        written(repeated, tmp_path / "twice.csv"),
    ]
    found = [json.loads(iofm("evaluate", saved, f, "--weight", "w", "--json").out) for f in files]
    assert found[0] == pytest.approx(found[1])
    assert "'wt'" in refusal("evaluate", saved, files[0], "--weight", "wt")

    whole_batches = {"batch_size": 1000, "hold_out": 0, "unknown_rate": 0, "table_decay": 0}
    steady = {"dropout": 0, "field_dropout": 0, "learning_rate": 0.01, "min_count": 1}
    losses = []
    for frame in (weighted, repeated):
        model = Classifier("fm", **QUICK | whole_batches | steady)
        model.fit(frame[["genre", "device"]], frame["click"], frame["w"])
        losses.append([check.train_loss for check in model.history_.checks])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_a_file_of_format_one_keeps_its_scores_in_a_new_process():
    """The fixture was trained on generated rows when the format was new. Never rebuild it."""
    rows = FIXTURES / "format-1.csv"
    command = [sys.executable, "-m", "iofm_ext", "predict", FIXTURES / "format-1.model", rows]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    scores = pd.read_csv(io.StringIO(printed))["score"]
    assert scores.tolist() == pytest.approx(pd.read_csv(rows)["expected"].tolist(), abs=1e-6)


def test_a_model_file_is_plain_safetensors_and_names_no_backend(clicks, tmp_path):
    model = train(clicks, tmp_path / "m", "--backend", "reference", "--device", "cpu")
    assert "weights/embedding.weight" in safetensors.torch.load_file(model)
    assert model_file.load(model).model.config()["backend"] == "auto"
    assert iofm_ext.load(model).get_params()["device"] == "auto"


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: b"user,click\n",
    ],
    ids=["empty", "cut short", "one bit", "a table"],
)
def test_a_damaged_model_file_is_refused(damage, saved, clicks, tmp_path):
    (tmp_path / "m").write_bytes(damage(saved.read_bytes()))
    assert "damaged" in refusal("predict", tmp_path / "m", clicks)


def test_a_model_file_from_a_newer_release_is_refused(saved, clicks, tmp_path):
    tensors, document = storage.load(saved, model_file.KIND, storage.FORMAT)
    storage.save(tmp_path / "m", model_file.KIND, storage.FORMAT + 1, tensors, document)
    assert "newer format" in refusal("predict", tmp_path / "m", clicks)
    document["plan"]["options"]["model"] = "future"
    storage.save(tmp_path / "m", model_file.KIND, storage.FORMAT, tensors, document)
    assert "future" in refusal("predict", tmp_path / "m", clicks)


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_model(fault, saved, clicks, tmp_path, monkeypatch):
    model, save_file = tmp_path / "m", safetensors.torch.save_file
    model.write_bytes(saved.read_bytes())

    def failing(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if path.name == model.name:
            os.truncate(path, 100)
            raise fault

    monkeypatch.setattr(safetensors.torch, "save_file", failing)
    command = ["train", clicks, "--out", model, "--seed", 1, *QUICK_FLAGS]
    refusal(*command)
    assert model.read_bytes() == saved.read_bytes()
    monkeypatch.undo()
    assert "resuming" in attempt(*(w for w in command if w != "--quiet"), "--resume").err
    assert os.listdir(tmp_path) == ["m"]


def test_names_that_look_like_formulas_stay_text(tmp_path):
    frame = coin_flips(**{"$x^$": ["=1+1", "$x^$"], "=A1": ["@b", "+c"]})
    model = train(written(frame, tmp_path / "train.csv"), tmp_path / "m")
    outputs = ["--out", tmp_path / "terms.csv", "--heatmap", tmp_path / "map.svg"]
    iofm("explain", model, tmp_path / "train.csv", *outputs)
    with open(tmp_path / "terms.csv", newline="") as file:
        cells = {cell for line in csv.reader(file) for cell in line[2:6]}
    assert {"'=1+1", "'=A1", "'@b", "'+c", "$x^$"} <= cells
    assert not any(cell.startswith(("=", "@", "+")) for cell in cells)
    assert "$x^$" in (tmp_path / "map.svg").read_text()
