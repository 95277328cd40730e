"""What the tests of the command line and the estimators share."""

import contextlib
import io
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd

from iofm_ext.cli import main
from iofm_ext.data.synthetic import click_log
from iofm_ext.training.checkpoint import Checkpoint

QUICK = {"epochs": 2, "embed_dim": 4, "batch_size": 128}
QUICK_FLAGS = ["--epochs", 2, "--embed-dim", 4, "--batch-size", 128, "--quiet"]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def attempt(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(word) for word in words])
        except SystemExit as exit:
            status = exit.code
    return Outcome(status, out.getvalue(), err.getvalue())


def iofm(*words):
    outcome = attempt(*words)
    assert outcome.status == 0, outcome.err
    return outcome


def refusal(*words):
    """The one line with which a command fails."""
    outcome = attempt(*words)
    assert outcome.status != 0
    assert len(outcome.err.splitlines()) == 1, outcome.err
    return outcome.err


def interrupted(*words, writes=1):
    """A command that gets Ctrl-C once it has written so many checkpoints."""
    write, left = Checkpoint.write, iter(range(writes - 1, -1, -1))

    def write_and_count(*arguments):
        write(*arguments)
        if not next(left):
            raise KeyboardInterrupt

    with mock.patch.object(Checkpoint, "write", write_and_count):
        return attempt(*words)


def train(file, out, *flags, label="click"):
    iofm("train", file, "--label", label, "--out", out, *QUICK_FLAGS, *flags)
    return out


def predict(model, file):
    header, *lines = iofm("predict", model, file).out.splitlines()
    assert header == "score"
    return np.array(lines, dtype=float)


def log(rows=600, seed=0):
    return pd.DataFrame(click_log(rows, seed))


def written(frame, path):
    pd.DataFrame(frame).to_csv(path, index=False)
    return path
