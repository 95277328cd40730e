"""A whole job on a generated click log: `iofm train` and `predict` on the GPU, then on the CPU.

The exit status is 1 if the two models differ in AUC by more than chance would.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from iofm_ext import cli
from iofm_ext.data.synthetic import click_log, write_click_log
from iofm_ext.training.metrics import Floats, auc

MOST_AUC_GAP = 0.01


def job(device: str, rows: int, epochs: int, folder: Path) -> Floats:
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


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args(arguments)
    clicks, found = click_log(options.rows, seed=1)["click"], []
    for device in ("cuda", "cpu"):
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            found.append(auc(clicks, job(device, options.rows, options.epochs, Path(folder))))
        print(f"{device}: AUC {found[-1]:.4f}, {time.monotonic() - began:.1f} s")
    return int(not abs(found[0] - found[1]) <= MOST_AUC_GAP)


if __name__ == "__main__":
    sys.exit(main())
