"""The commands and the estimators give on a GPU what they give on the CPU."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from app_support import interrupted, iofm, log, refusal, written

import iofm_ext
from iofm_ext import Classifier, Ranker, Recommender, Regressor
from iofm_ext.models import MODELS
from iofm_ext.training.step import Step

# Five steps: three to warm up, and two replays.
TINY = {"epochs": 1, "batch_size": 16, "embed_dim": 4, "min_count": 1}
# Under batch norm, a bias's gradient is only rounding, which Adam would scale up to whole steps.
ADAGRAD = {"optimizer": "adagrad", "initial_accumulator": 0.1, "learning_rate": 0.1}
COLUMNS = ["item", "genre", "device", "click"]
ROWS, VALID = log(80)[COLUMNS], log(20, seed=1)[COLUMNS]

pytestmark = pytest.mark.filterwarnings("ignore:.* has no use for")


@pytest.fixture
def replays(gpu, monkeypatch):
    """The graph of each replay."""
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: graphs.append(g) or replay(g))
    return graphs


@pytest.fixture
def command(tmp_path):
    """The words of `iofm train`."""
    rows, valid = written(ROWS, tmp_path / "rows.csv"), written(VALID, tmp_path / "valid.csv")
    return ["train", rows, "--valid", valid, "--label", "click", "--quiet", *flags(TINY)]


def flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def options_of(model):
    return {"model": model, **(ADAGRAD if model == "nfm" else {})}


def table(*words):
    return pd.read_csv(io.StringIO(iofm(*words).out))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=5e-5)


@pytest.mark.parametrize("name", MODELS)
def test_commands_with_dense_tables(replays, name, command, tmp_path):
    def results(device):
        model, on = tmp_path / device, ["--device", device]
        iofm(*command, *flags(options_of(name)), "--no-sparse", "--out", model, *on)
        terms = table("explain", model, tmp_path / "valid.csv", "--top", 0, *on)
        return (
            table("predict", model, tmp_path / "valid.csv", *on)["score"],
            terms.sort_values(["row", "term", "field", "other_field"])["contribution"],
        )

    for found, expected in zip(results("auto"), results("cpu"), strict=True):
        assert_close(found, expected)
    assert len(replays) >= 2


@pytest.mark.parametrize("name", MODELS)
def test_estimators_with_sparse_tables(replays, name, tmp_path):
    options = TINY | options_of(name) | {"sparse": True, "pretrain": False}
    on_gpu, on_cpu = (
        Classifier(**options, device=device).fit(ROWS, "click", valid=VALID)
        for device in ("cuda", "cpu")
    )
    assert on_gpu.model_.bias.is_cuda and len(replays) >= 2
    assert_close(*(each.history_.best.metrics["logloss"] for each in (on_gpu, on_cpu)))
    on_gpu.save(tmp_path / "model")
    loaded = iofm_ext.load(tmp_path / "model", device="cpu")
    assert loaded.model_.bias.is_cpu
    context, candidates = VALID[["device"]][:1], VALID[["item", "genre"]]
    for estimator in (on_gpu, loaded):
        assert_close(estimator.predict_proba(VALID), on_cpu.predict_proba(VALID))
        assert_close(estimator.explain(VALID).score, on_cpu.decision_function(VALID))
        ranking = estimator.rank(context, candidates, top=5)
        assert_close(ranking.scores, on_cpu.rank(context, candidates, top=5).scores)


def with_lists_and_values(rows):
    tags = [[f"t{n % 5}" for n in range(row, row + row % 4)] for row in range(len(rows))]
    return rows.assign(tags=tags, price=np.linspace(0, 2, len(rows)), weight=1 + rows.index % 3)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Regressor, {**ADAGRAD, "sparse": True, "aware_rate": 3}),
        (Ranker, {"aware_l2": 0.01, "sparse": False, "aware_rate": 5}),
        (Classifier, {**ADAGRAD, "model": "deepfm", "batch_norm": True, "cache": True}),
        (Classifier, {"backend": "reference", "label_smoothing": 0.1, "calibrate": True}),
    ],
    ids=["regression", "ranking", "batch norm from disk", "reference"],
)
def test_other_tasks_on_rows_with_lists_values_and_weights(replays, kind, options):
    rows, valid = with_lists_and_values(ROWS), with_lists_and_values(VALID)
    targets = {"sample_weight": "weight", "groups": "device" if kind is Ranker else None}

    def scores(device):
        estimator = kind(**TINY, **options, columns={"price": "value"}, device=device)
        return estimator.fit(rows, "click", valid=valid, **targets).explain(valid).score

    assert_close(scores("cuda"), scores("cpu"))
    assert len(replays) >= 2


@pytest.mark.parametrize("sparse", [False, True])
def test_training_further(replays, sparse):
    def scores(device):
        model = Classifier("fm", **TINY, sparse=sparse, device="cpu").fit(VALID, "click")
        model.set_params(device=device).partial_fit(ROWS, "click", valid=VALID)
        return model.decision_function(VALID)

    assert_close(scores("cuda"), scores("cpu"))
    assert len(replays) >= 2


@pytest.mark.parametrize(("then", "flag"), [("cuda", "--dropout=0.3"), ("cpu", "--model=lr")])
def test_resume_gives_the_unbroken_model(gpu, then, flag, command, tmp_path):
    command += ["--epochs", 2, "--checks-per-epoch", 1, "--sparse", flag, "--out"]
    written(ROWS[:40], tmp_path / "valid.csv")  # so that the second epoch is the one that is kept
    assert interrupted(*command, tmp_path / "resumed").status == 130
    assert (tmp_path / "resumed.checkpoint").exists()
    iofm(*command, tmp_path / "resumed", "--resume", "--device", then)
    iofm(*command, tmp_path / "unbroken")
    models = (tmp_path / name for name in ("resumed", "unbroken"))
    assert_close(*(table("predict", model, tmp_path / "valid.csv") for model in models))


def test_a_card_that_is_not_the_current_one(pretending):
    device = pretending(90, 86)
    fitted = Classifier(**TINY, device="cuda:1").fit(ROWS, "click", valid=VALID)
    expected = Classifier(**TINY, device="cpu").fit(ROWS, "click", valid=VALID)
    assert_close(fitted.predict_proba(VALID), expected.predict_proba(VALID))
    assert fitted.model_.bias.device.index == 1 and torch.cuda.current_device() == 0
    (graph,) = device.graphs
    assert {"cuda", "triton"} <= {work.kind for work in graph.log}


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda batch: batch._replace(labels=batch.labels.cpu()), "cpu"),
        (lambda batch: (batch.labels[0].item(), batch)[1], "stream is capturing"),
    ],
    ids=["a tensor left on the host", "an item() in the step"],
)
def test_planted_faults_stop_the_job(pretending, fault, complaint, command, tmp_path, monkeypatch):
    pretending()
    step = Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda self, batch: step(self, fault(batch)))
    command += ["--model", "lr", "--out", tmp_path / "model"]
    iofm(*command, "--device", "cpu")
    assert complaint in refusal(*command)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("model", ["fm", "iofm"])
def test_recommending(replays, model, sparse, tmp_path):
    rows = pd.DataFrame({"user": np.arange(96) // 6, "item": np.arange(96) * 7 % 20})
    items = {"item": np.arange(20), "genre": ["a", "b"] * 10}
    options = TINY | {"negatives": 8, "history_length": 3, "sparse": sparse, "device": "cuda"}
    on_gpu = Recommender(**options | {"model": model}).fit(
        rows, items, valid=rows.assign(user=rows["user"] + 1)
    )
    assert on_gpu.model_.bias.is_cuda and len(replays) >= 2
    on_gpu.save(tmp_path / "model")
    on_cpu = iofm_ext.load(tmp_path / "model", device="cpu")
    found, expected = (each.recommend([0, 99], allowed=range(15)) for each in (on_gpu, on_cpu))
    assert_close(found["score"], expected["score"])
    assert_close(on_gpu.explain(found).score, expected["score"])
