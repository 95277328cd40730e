"""A whole job on a generated click log: train and score on the GPU, then the same on the CPU.

It uses `iofm train` and `iofm predict` or, without DuckDB, the estimator on rows in memory.
The exit status is 1 if the two models differ in AUC by more than chance would.
"""

import argparse
import importlib.util
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import iofm_ext
from iofm_ext import cli
from iofm_ext.data.synthetic import click_log, write_click_log
from iofm_ext.training.metrics import Floats, auc

MOST_AUC_GAP = 0.01


def by_command(device: str, rows: int, epochs: int, folder: Path) -> Floats:
    train, test, model, scores = (str(folder / name) for name in ("a.csv", "b.csv", "m", "s.csv"))
    write_click_log(train, rows, seed=0)
    write_click_log(test, rows, seed=1)
    for command in (
        ["train", train, "--label=click", f"--epochs={epochs}", "--quiet", "--out", model],
        ["predict", model, test, "--out", scores],
    ):
        if cli.main([*command, "--device", device]):
            sys.exit(1)
    return np.loadtxt(scores, skiprows=1)


def by_estimator(device: str, rows: int, epochs: int, folder: Path) -> Floats:
    classifier = iofm_ext.Classifier(device=device, epochs=epochs)
    classifier.fit(click_log(rows, seed=0), "click").save(folder / "m")
    return iofm_ext.load(folder / "m", device).predict_proba(click_log(rows, seed=1))[:, 1]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args(arguments)
    job = by_command if importlib.util.find_spec("duckdb") else by_estimator
    clicks, found = click_log(options.rows, seed=1)["click"], []
    for device in ("cuda", "cpu"):
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            found.append(auc(clicks, job(device, options.rows, options.epochs, Path(folder))))
        print(f"{job.__name__} on {device}: AUC {found[-1]:.4f}, {time.monotonic() - began:.1f} s")
    return int(not abs(found[0] - found[1]) <= MOST_AUC_GAP)


if __name__ == "__main__":
    sys.exit(main())
