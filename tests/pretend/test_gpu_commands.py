"""What someone with a card runs first: the doctor, the launch count and the ten-minute check."""

import json
import subprocess
import sys

import gpu_check
import launches
import torch
from app_support import attempt
from emulation import ROOT

from iofm_ext.cli import doctor
from pretend.run import environment


def test_the_doctor_notices_a_wrong_step(pretending, monkeypatch):
    pretending(75)  # no Triton, whose interpreter is slow
    monkeypatch.setattr(doctor, "_DTYPES", ())
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    outcome = attempt("doctor")
    verdicts = [line.split() for line in outcome.out.splitlines() if " on cuda:0: " in line]
    assert outcome.status == 1
    assert {(tables, way): verdict for tables, way, _, _, verdict, *_ in verdicts[1:]} == {
        (tables, way): "ok," if way == "eager" else "FAILED:"
        for tables in ("dense", "sparse")
        for way in ("eager", "graphed")
    }


def test_the_default_step_takes_at_most_35_launches(pretending, tmp_path):
    """With the stand-in driver, which runs the real sizes at once."""
    pretending()
    command = [sys.executable, launches.__file__, "--models", "iofm", "--out", tmp_path / "counts"]
    subprocess.run(command, env=environment(90, driver=True), check=True)
    rows = json.loads((tmp_path / "counts").read_text())["rows"]
    assert [(row["tables"], 10 < row["launches"] <= 35) for row in rows] == [
        ("dense", True),
        ("sparse", True),
    ]


def test_one_parts_failure_hides_no_other(pretending, monkeypatch, tmp_path):
    pretending()
    look = f"import glob; print(open(glob.glob('{tmp_path}/*.json')[0]).read().count('outcome'))"
    parts = {
        "crashes": gpu_check.Part(0.5, ["python", "-c", "import os; os.abort()"]),
        "hangs": gpu_check.Part(0.5, ["python", "-c", "import time; time.sleep(600)"]),
        "is missing": gpu_check.Part(0, ["no-such-program"]),
        "reads the results so far": gpu_check.Part(60, ["python", "-c", look]),
    }
    monkeypatch.setattr(gpu_check, "list_parts", lambda *_: parts)
    assert gpu_check.main(["--folder", str(tmp_path)]) == 1
    rows = json.loads(next(tmp_path.iterdir()).read_text())["rows"]
    assert [row["outcome"] for row in rows] == ["failed", "out of time", "not run", "passed"]
    assert rows[-1]["output"] == ["3"]


def test_a_rehearsal_of_the_whole_check(pretending, tmp_path):
    pretending()
    parts = [name for name in gpu_check.list_parts(tmp_path, True) if not name.endswith("check")]
    command = [sys.executable, gpu_check.__file__, "--rehearse", "--minutes", "60"]
    command += ["--folder", tmp_path, "--parts", *parts]
    done = subprocess.run(command, env=environment(90), cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {file.name.split("-")[0] for file in tmp_path.iterdir()} == {"gpu", "op", "launches"}
