"""bench/jobs.py at a toy size, beside a stand-in for xLearn."""

import json
import sys

import job_files
import jobs
import pytest

from iofm_ext.data import prepare

STAND_IN = """
from unittest.mock import Mock

def create_fm():
    model = Mock()
    model.predict = lambda _, scores: open(scores, "w").writelines(
        line[0] + "\\n" for line in open(model.setTest.call_args[0][0])
    )
    return model
"""


@pytest.mark.parametrize("form", ["libsvm", "libffm", "values"])
def test_every_form_holds_the_same_rows(tmp_path, form):
    raw = job_files.log_file(tmp_path, "tsv", 50, seed=0).read_text().splitlines()
    encoder, rows, _ = prepare(job_files.log_file(tmp_path, form, 50, seed=0), hold_out=0)
    assert rows.labels.tolist() == [int(line[0]) for line in raw]
    assert len(encoder.fields) == (1 if form == "libsvm" else 39)
    assert encoder.has_values == (form == "values")


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
def test_a_case(tmp_path, monkeypatch):
    (tmp_path / "xlearn.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{jobs.PROCESS.parent.parent}")
    monkeypatch.chdir(tmp_path)
    jobs.main(["--cases=fm", "--rows=100", "--repeats=1", "--threads=1", "--out=results.json"])
    (row,) = json.loads((tmp_path / "results.json").read_text())["rows"]
    ours, theirs = row["ours"], row["xlearn"]
    assert theirs["auc"] == 1 and 0 < ours["auc"] < 1
    assert row["speedup"] == theirs["cpu_seconds"] / ours["cpu_seconds"]
    assert len(ours["phases"]) == 6 and min(ours["phases"].values()) > 0
    assert sum(ours["phases"].values()) < ours["cpu_seconds"]
