import os
import signal
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from planted import assert_same_weights, new_model, planted_rows, quick
from processes import run_ranks, torchrun

import iofm_ext
from iofm_ext.cli import main
from iofm_ext.data.synthetic import write_click_log
from iofm_ext.training import checkpoint, distributed, fit, storage

CASES = {
    "dense": quick(sparse=False),
    "sparse": quick(sparse=True, table_decay=0.01, average_epochs=1, unknown_rate=0.05),
    "ranking": quick(task="ranking", optimizer="adagrad", initial_accumulator=0.1, sparse=True),
}


def train(settings, model=None, **options):
    """Batches of 57 and 58 rows, so that shares are uneven, with weights and absent fields."""
    rows = replace(planted_rows(403), weights=torch.arange(403.0) % 4)
    rows.ids[::7, 2] = -1
    model = model or new_model("iofm", attention_l2=0.01).double()
    history = fit(model, rows, planted_rows(101, seed=1), settings, **options)
    return model.state_dict(), [{"loss": c.train_loss, **c.metrics} for c in history.checks]


def save_result(folder, name, result):
    storage.save(folder / f"{name}{distributed.rank()}", "result", 1, *result)


def load_result(folder, name):
    return storage.load(folder / name, "result", 1)


def all_cases(folder):
    with distributed.launched("cpu"):
        for name, settings in CASES.items():
            save_result(folder, name, train(settings))
        with pytest.raises(ValueError, match="different data, models or settings"):
            train(quick(seed=distributed.rank()))
        with pytest.raises(ValueError, match="cannot be shared among 2 processes"):
            train(quick(batch_size=1))
        own = folder / f"checkpoint{distributed.rank()}"
        train(quick(epochs=1), checkpoint=own)
        assert own.exists() == distributed.is_writer()
        with pytest.raises(ValueError, match="different checkpoints"):
            train(quick(epochs=1), checkpoint=own, resume=True)


def test_two_processes_match_one(tmp_path):
    assert run_ranks(2, all_cases, tmp_path) == [0, 0]
    for name, settings in CASES.items():
        weights, checks = train(settings)
        first, second = (load_result(tmp_path, f"{name}{rank}") for rank in range(2))
        assert_same_weights(first[0], second[0])
        assert_same_weights(first[0], weights, 1e-6)
        assert first[1] == second[1] == [pytest.approx(check) for check in checks]


def train_on_gpu(sparse):
    settings = replace(CASES["ranking"], task="binary", device="cuda", sparse=sparse)
    return train(replace(settings, table_decay=0.01), new_model("iofm"))


def gpu_job(folder):
    """NCCL wants a card for each process. With one card, gloo carries the same messages."""
    cards = torch.cuda.device_count()
    torch.cuda.set_device(int(os.environ["RANK"]) % cards)
    torch.distributed.init_process_group("nccl" if cards > 1 else "gloo")
    for sparse in (False, True):
        save_result(folder, f"{sparse}", train_on_gpu(sparse))
    torch.distributed.destroy_process_group()


@pytest.mark.gpu
def test_two_processes_on_gpus_match_one(tmp_path):
    assert run_ranks(2, gpu_job, tmp_path) == [0, 0]
    for sparse in (False, True):
        first, second = (load_result(tmp_path, f"{sparse}{rank}")[0] for rank in range(2))
        assert_same_weights(first, second)
        alone = {name: tensor.cpu() for name, tensor in train_on_gpu(sparse)[0].items()}
        assert_same_weights(first, alone, 1e-4)


def nccl_job():
    from iofm_ext.training.replica import replicated

    torch.distributed.init_process_group("nccl")
    ids = planted_rows(9).ids.cuda()
    alone, model = (new_model("iofm", sparse=True).cuda() for _ in range(2))
    for forward in (alone, replica := replicated(model)):
        forward(ids).sum().backward()
    for found, expected in zip(replica.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(found.grad.to_dense(), expected.grad.to_dense())
    assert model.embedding.weight.grad._nnz() == len(model.table_rows(ids).unique())
    torch.distributed.destroy_process_group()


@pytest.mark.gpu
def test_nccl_carries_only_the_touched_rows():
    assert run_ranks(1, nccl_job) == [0]


def profiled_job():
    with distributed.launched("cpu"), torch.profiler.profile() as profile:
        train(replace(CASES["sparse"], epochs=1))
    used = {event.name for event in profile.events() if event.name.startswith("gloo:")}
    assert used == {"gloo:all_gather", "gloo:all_reduce", "gloo:broadcast"}


def test_training_avoids_the_sparse_all_reduce_that_can_crash_gloo():
    assert run_ranks(2, profiled_job) == [0, 0]


def noisy_job(folder, name, dying_rank=None):
    def die(check):
        if distributed.rank() == dying_rank and check.epoch == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    checkpoint._WORK_PER_WRITE = 0
    model = new_model("deepiofm", hidden=[8], batch_norm=True, dropout=0.2, field_dropout=0.1)
    settings = replace(CASES["sparse"], epochs=4, patience=0)
    try:
        with distributed.launched("cpu"):
            result = train(settings, model, checkpoint=folder / name, resume=True, on_check=die)
            save_result(folder, name, result)
    except ConnectionError as error:
        (folder / "message").write_text(str(error))


@pytest.mark.parametrize("dying_rank", [0, 1])
def test_a_dead_rank_ends_the_job_and_resuming_repeats_the_unbroken_run(tmp_path, dying_rank):
    codes = run_ranks(2, noisy_job, tmp_path, "broken", dying_rank)
    assert (codes[dying_rank], codes[1 - dying_rank]) == (-signal.SIGKILL, 0)
    assert "lost contact" in (tmp_path / "message").read_text()
    for name in ("broken", "unbroken"):
        assert run_ranks(2, noisy_job, tmp_path, name) == [0, 0]
    resumed, unbroken = load_result(tmp_path, "broken0"), load_result(tmp_path, "unbroken1")
    assert_same_weights(resumed[0], unbroken[0])
    assert resumed[1] == unbroken[1]


def test_torchrun_trains_the_model_that_one_process_would(tmp_path):
    write_click_log(log := tmp_path / "log.csv", 1501)
    command = ["train", str(log), "--label=click", "--epochs=2", "--device=cpu", "--out"]
    printed = torchrun("-m", "iofm_ext", *command, tmp_path / "two").stderr
    assert printed.count("saved ") == printed.count("kept epoch") == 1
    assert main([*command, str(tmp_path / "one")]) == 0
    assert sorted(os.listdir(tmp_path)) == ["log.csv", "one", "two"]
    one, two = (iofm_ext.load(tmp_path / name).predict_proba(log) for name in ("one", "two"))
    assert two == pytest.approx(one, abs=1e-3)


TRAIN_AND_LEAVE = """
import sys, weakref, torch
from iofm_ext.cli import main
from iofm_ext.training import distributed

with distributed.launched("cpu"):
    group = weakref.ref(torch.distributed.group.WORLD)
    assert main(sys.argv[1:]) == 0
print("kept" if group() else "freed")
"""


def test_the_group_and_its_threads_end_before_the_interpreter_does(tmp_path):
    """Under the real launcher, because the order of imports decides it."""
    write_click_log(log := tmp_path / "log.csv", 300)
    (script := tmp_path / "job.py").write_text(TRAIN_AND_LEAVE)
    command = ["train", log, "--label=click", "--epochs=1", "--device=cpu", "--out", tmp_path / "m"]
    assert torchrun(script, *command).stdout.count("freed") == 2


def test_torchrec_shards_the_tables_under_the_interaction_layer():
    if find_spec("torchrec") is None:
        pytest.skip("needs torchrec")
    lines = torchrun(Path(__file__).parents[2] / "examples" / "torchrec_sharded.py").stdout
    assert "process 0 holds 2 of 4 tables" in lines and "process 1 holds 2 of 4 tables" in lines
    assert float(lines.split("test AUC")[1].split()[0]) > 0.75
