import os
import random
import signal
import sys
from dataclasses import replace

import pytest
import torch
from planted import Interrupt, assert_same_weights, new_model, planted_rows, quick
from processes import run_alone

from iofm_ext.training import checkpoint, fit, predict_scores, storage
from iofm_ext.training.step import Step

# Everything that has state: lazy decay, an average, rate cuts at two paces, and unknown ids.
STATEFUL = quick(
    epochs=6,
    batch_size=16,
    patience=0,
    sparse=True,
    table_decay=0.001,
    average_epochs=0.5,
    aware_rate=3,
    plateau_factor=0.5,
    plateau_patience=0.2,
    unknown_rate=0.02,
)


@pytest.fixture(autouse=True)
def checkpoint_at_every_check(monkeypatch):
    monkeypatch.setattr(checkpoint, "_WORK_PER_WRITE", 0)


def train(path, settings=STATEFUL, rows=300, dropout=0.2, **options):
    model = new_model("deepiofm", hidden=[8], batch_norm=True, dropout=dropout)
    data = planted_rows(rows, noise=2), planted_rows(40, seed=1, noise=2)
    history = fit(model, *data, settings, path, **options)
    return model, replace(history, checks=[replace(c, seconds=0) for c in history.checks])


@pytest.mark.parametrize(("task", "optimizer"), [("binary", "adam"), ("ranking", "adagrad")])
def test_resuming_after_ctrl_c_repeats_the_unbroken_run(tmp_path, task, optimizer):
    settings, path = replace(STATEFUL, task=task, optimizer=optimizer), tmp_path / "c"
    unbroken, history = train(None, settings)
    assert history.checks[-1].learning_rate < settings.learning_rate
    for checks in (1, len(history.checks) // 2):
        with pytest.raises(KeyboardInterrupt):
            train(path, settings, resume=True, on_check=Interrupt(checks))
    seen = []
    resumed, resumed_history = train(path, settings, resume=True, on_check=seen.append)
    assert len(seen) == len(history.checks) - 1 - len(history.checks) // 2
    assert resumed_history == history
    assert_same_weights(resumed, unbroken)

    finished, _ = train(path, settings, resume=True, on_check=Interrupt(1))
    assert_same_weights(finished, unbroken)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rows": 301}, "training data"),
        ({"dropout": 0.1}, "dropout was 0.2, now 0.1"),
        ({"settings": replace(STATEFUL, seed=1)}, "seed was 0, now 1"),
        ({"identity": {"min_count": 3}}, "min_count"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(tmp_path, change, named):
    path = tmp_path / "c"
    with pytest.raises(KeyboardInterrupt):
        train(path, on_check=Interrupt(1))
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"other data or settings.*{named}"):
        train(path, resume=True, **change)
    assert path.read_bytes() == before
    with pytest.raises(KeyboardInterrupt):
        train(path, on_check=Interrupt(1), **change)
    assert path.read_bytes() != before


def die_after(calls, in_a_write):
    """Kill this process some Python calls from now, counting all or only those in a write."""

    def count(frame, event, argument):
        nonlocal calls
        calls -= not in_a_write or frame.f_code.co_name in ("atomic_path", "_digest", "_flush")
        if calls < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(count)


def job(folder, steps=None, calls=0, in_a_write=False):
    checkpoint._WORK_PER_WRITE = checkpoint._SECONDS_BETWEEN = 0
    real_step = Step.__call__

    def step(self, batch):
        nonlocal steps
        steps -= 1
        if steps == 0:
            die_after(calls, in_a_write)
        real_step(self, batch)

    if steps is not None:
        Step.__call__ = step
    settings = replace(STATEFUL, epochs=8, checks_per_epoch=2)
    model, history = train(folder / "c", settings, rows=1200, resume=True)
    scores = {"scores": predict_scores(model, planted_rows(100, seed=2))}
    storage.save(folder / "m", "model", 1, scores, history.to_json())


def test_killed_at_twenty_moments_ends_as_the_unbroken_run(tmp_path):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    unbroken.mkdir()
    broken.mkdir()
    assert run_alone(job, unbroken) == 0
    moments, resumed_at, half_written = random.Random(0), set(), 0
    for kill in range(20):
        in_a_write = kill % 3 == 0
        steps, calls = moments.randint(1, 45), moments.randrange(30 if in_a_write else 600)
        assert run_alone(job, broken, steps, calls, in_a_write) == -signal.SIGKILL
        half_written += any(broken.glob(".*.partial"))
        if (broken / "c").exists():
            resumed_at.add(
                storage.load(broken / "c", "checkpoint", storage.FORMAT)[1]["progress"]["step"]
            )
    assert half_written >= 3 and len(resumed_at) >= 5
    assert run_alone(job, broken) == 0
    assert sorted(os.listdir(broken)) == ["c", "m"]
    ends = [storage.load(folder / "m", "model", 1) for folder in (unbroken, broken)]
    assert torch.equal(ends[0][0]["scores"], ends[1][0]["scores"])
    assert ends[0][1] == ends[1][1]
