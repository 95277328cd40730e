import json
import random

import accuracy
import accuracy_report
import accuracy_tables
import pytest
from accuracy_tables import Row, Table, grid

from iofm_ext import job, models, presets
from iofm_ext.options import layered, stated
from iofm_ext.trained import Predictor

TOY = {"embed_dim": 4, "attention_dim": 4, "epochs": 2, "pretrain": {"epochs": 1}}


@pytest.fixture
def folder(tmp_path):
    draw = random.Random(0)
    (tmp_path / "frappe").mkdir()
    for part in ("train", "validation", "test"):
        pairs = [(draw.randrange(6), draw.randrange(6, 12)) for _ in range(300)]
        lines = "".join(f"{(a + b) % 2 * 2 - 1} {a}:1 {b}:1 {12 + a % 3}:1\n" for a, b in pairs)
        (tmp_path / "frappe" / f"frappe.{part}.libfm").write_text(lines)
    return tmp_path


def build(folder, monkeypatch, rows, axis=None):
    table = Table("Toy", "frappe", "paper-frappe", ("rmse",), rows, axis)
    monkeypatch.setitem(accuracy_tables.TABLES, "toy", table)
    results = folder / "results.json"
    accuracy.main([str(folder), "toy", "--results", str(results), "--work", str(folder / "work")])
    return json.loads(results.read_bytes())


def test_a_run_on_a_shared_fm_equals_the_preset_in_one_call(folder, monkeypatch):
    results = build(folder, monkeypatch, [Row("IOFM", TOY, published=(0.3,))])
    (row,) = results["tables"]["toy"]["rows"]
    data = accuracy.find_data(folder / "frappe", folder)
    decided = job.decide(data.train, {"preset": "paper-frappe", **TOY}, valid=data.validation)
    whole = Predictor.of(job.run(decided))
    recorded = results["runs"][row["runs"][0]]["test"]["rmse"]
    assert recorded == pytest.approx(whole.evaluate(data.test)["rmse"], abs=1e-6)
    assert row["published"] is None  # these are not the published rows


def test_validation_picks_the_candidate_and_a_second_call_trains_nothing(folder, monkeypatch):
    rows = [Row("IOFM", TOY, candidates=grid(learning_rate=[1e-9, 0.1]), seeds=(0, 1))]
    results = build(folder, monkeypatch, rows)
    chosen = [results["runs"][key] for key in results["tables"]["toy"]["rows"][0]["runs"]]
    assert [(run["options"]["learning_rate"], run["options"]["seed"]) for run in chosen] == [
        (0.1, 0),
        (0.1, 1),
    ]
    monkeypatch.delattr(job, "run")
    assert build(folder, monkeypatch, rows) == results

    table = accuracy_report.markdown(results["tables"]["toy"], results["runs"])
    assert all(f"{run['test']['rmse']:.4f}" in table for run in chosen)


def test_a_sweep_is_plotted(folder, monkeypatch):
    rows = [Row("IOFM", {**TOY, "rank_dim": d}, x=d) for d in (1, 2)]
    accuracy_report.plot(build(folder, monkeypatch, rows, "rank_dim"), folder / "sweep.png")
    assert (folder / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_one_log_is_split_without_losing_a_row(tmp_path):
    lines = [f"{row % 2}\t{row}" for row in range(1000)]
    (tmp_path / "train.txt").write_text("\n".join(lines) + "\n")
    data = accuracy.find_data(tmp_path, tmp_path)
    parts = [path.read_text().splitlines() for path in (data.train, data.validation, data.test)]
    assert sorted(line for part in parts for line in part) == sorted(lines)
    assert [len(part) for part in parts] == pytest.approx([800, 100, 100], abs=40)


def test_every_table_names_real_presets_options_and_models():
    for table in accuracy_tables.TABLES.values():
        for row in table.rows:
            for change in row.candidates:
                options = layered(presets.load(row.preset or table.preset), row.options, change)
                assert stated(options)["model"] in models.MODELS
