"""Kept columns, `iofm info`, and the kinds of column that reach into the model."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from app_support import QUICK, iofm, log, predict, refusal, train, written

import iofm_ext
from iofm_ext import Classifier, models

IDS = ["007", "=1+1", "-5", "-1.5e3", 'a,"b"\nc', "", "@x", "NA"]


def test_kept_text_is_as_written_and_no_formula(saved, tmp_path):
    rows = written(log(8).assign(**{"=id": IDS}), tmp_path / "rows.csv")
    outcome = iofm("predict", saved, rows, "--keep", "=id", "--keep", "user")
    header, *lines = csv.reader(io.StringIO(outcome.out))
    assert header == ["'=id", "user", "score"] and "class 1" in outcome.err
    assert [line[0] for line in lines] == ["007", "'=1+1", *IDS[2:6], "'@x", "NA"]
    assert [float(line[2]) for line in lines] == predict(saved, rows).tolist()

    iofm("predict", saved, rows, "--keep", "=id", "--out", tmp_path / "scores.parquet")
    found = pd.read_parquet(tmp_path / "scores.parquet")
    assert found["=id"].tolist() == IDS
    assert found["score"].tolist() == pytest.approx(predict(saved, rows))
    assert "'typo'" in refusal("predict", saved, rows, "--keep", "typo")
    assert "'score'" in refusal("predict", saved, rows, "--keep", "score")


def test_the_output_is_what_its_suffix_says(saved, tmp_path):
    rows, out = written(log(8), tmp_path / "rows.csv"), tmp_path / "scores.tsv"
    iofm("predict", saved, rows, "--keep", "user", "--out", out)
    assert pd.read_csv(out, sep="\t")["user"].tolist() == log(8)["user"].tolist()
    assert ".gz" in refusal("predict", saved, rows, "--out", tmp_path / "scores.csv.gz")


def test_kept_columns_keep_their_types(saved, tmp_path):
    rows, out = tmp_path / "rows.parquet", tmp_path / "scores.parquet"
    frame = log(3).assign(
        n=pd.array([2**60 + 1, None, -3]), at=pd.Timestamp("2024-01-01 1:02:03.5")
    )
    frame.to_parquet(rows)
    iofm("predict", saved, rows, "--keep", "n", "--keep", "at", "--out", out)
    found = pd.read_parquet(out, dtype_backend="numpy_nullable")
    pd.testing.assert_frame_equal(found[["n", "at"]], frame[["n", "at"]])
    text = written(log(1).assign(n="007"), tmp_path / "rows.csv")
    assert "text in others" in refusal("predict", saved, rows, text, "--keep", "n", "--out", out)
    iofm("predict", saved, written(log(1)[:0], text), "--keep", "user", "--out", out)
    assert pd.read_parquet(out).shape == (0, 2)


def test_a_stated_encoding_and_info(tmp_path):
    log().assign(town="Orléans", row=range(600)).to_csv(
        tmp_path / "a.csv", index=False, encoding="cp1252"
    )
    model = train(tmp_path / "a.csv", tmp_path / "m", "--encoding", "cp1252")
    assert "encoding" in refusal("predict", model, tmp_path / "a.csv")
    facts = json.loads(iofm("info", model, "--json").out)
    columns = {column["name"]: column for column in facts["columns"]}
    assert (columns["price"]["kind"], columns["price"]["format"]["decimal"]) == ("knots", ".")
    assert columns["row"]["kind"] == "ignore" and facts["plan"]["embed_dim"] == 4
    assert facts["metrics"] == iofm_ext.load(model).history_.final
    assert facts["size"]["bytes"] == model.stat().st_size
    shown = iofm("info", model).out
    assert all(words in shown for words in ("Orléans", "decimal '.'", "embed_dim", "auc", "bytes"))


def history_log(rows, seed, items=30):
    rng = np.random.default_rng(seed)
    seen, item = rng.integers(items, size=(rows, 2)), rng.integers(items, size=rows)
    click = (seen % 2 == item[:, None] % 2).all(1)
    return pd.DataFrame(
        {"seen": [f"i{a} i{b}" for a, b in seen], "item": [f"i{n}" for n in item], "click": click}
    )


def test_a_history_trains_saves_and_grows_on_the_item_table(tmp_path):
    model = Classifier(columns={"seen": "history:item"}, refit=False).fit(
        history_log(3000, 0), "click"
    )
    assert model.model_.embedding.num_embeddings == 31
    model.save(tmp_path / "m")
    loaded, test = iofm_ext.load(tmp_path / "m"), history_log(500, 1)
    assert loaded.evaluate(test)["auc"] > 0.9
    assert np.array_equal(loaded.predict_proba(test), model.predict_proba(test))
    loaded.set_params(epochs=1).partial_fit(history_log(500, 2, items=33), "click")
    assert loaded.model_.embedding.num_embeddings == 34 and loaded.evaluate(test)["auc"] > 0.85


@pytest.mark.parametrize("name", models.MODELS)
def test_shared_rows_score_as_copied_ones(name):
    shared, apart = models.build(name, [4, 3, 4], table_of=[2, 1, 2]), models.build(name, [4, 3, 4])
    for parameter in shared.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    tables = {f"{name}.weight" for name in shared.named_tables()}
    weights = shared.state_dict().items()
    apart.load_state_dict({k: torch.cat([w[3:], w]) if k in tables else w for k, w in weights})
    ids = torch.tensor([[3, 2, 3], [0, -1, 1]])
    torch.testing.assert_close(shared.eval()(ids), apart.eval()(ids))
    torch.testing.assert_close(shared.grown([6, 5, 6])(ids), apart(ids))
    with pytest.raises(ValueError, match="table_of"):
        models.build(name, [4, 3, 4], table_of=[1, 1, 2])


def test_a_vector_is_learned_by_position_and_explained():
    vectors = np.random.default_rng(0).normal(size=(1500, 6))
    rows, y = pd.DataFrame({"text": list(vectors), "shop": "a"}), vectors[:, 0] > vectors[:, 1]
    model = Classifier("fm", **QUICK | {"epochs": 6}).fit(rows[:1200], y[:1200])
    assert model.evaluate(rows[1200:], y[1200:])["auc"] > 0.95
    assert any(term.fields == ("text",) for term in model.explain(rows[:1]).terms(0))


def test_a_kept_column_whose_type_drifts_is_named(saved, tmp_path):
    for name, cell in (("a", 4), ("b", 4.5)):
        log(9).assign(qty=cell).to_parquet(tmp_path / f"{name}.pq")
    flags = ["--keep", "qty", "--out", tmp_path / "scores.parquet"]
    assert "'qty' is int64 in some" in refusal("predict", saved, tmp_path / "*.pq", *flags)


def test_a_long_vector_is_learnt_from_few_rows():
    random = np.random.default_rng(0)
    vectors = random.normal(size=(1500, 64))
    labels = vectors @ random.normal(size=64) / 4 + random.normal(size=1500)
    model = iofm_ext.Regressor().fit({"text": vectors[:700]}, labels[:700])
    assert model.score({"text": vectors[700:]}, labels[700:]) > 0.6
