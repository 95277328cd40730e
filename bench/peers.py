"""Whole jobs beside torchfm, DeepCTR-Torch and pandas, on the CPU, with the same threads.

pip install ".[bench]"
python bench/peers.py --data DATA
"""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import parts
import peer_models
import workloads
from parts import Bench
from sklearn.preprocessing import OrdinalEncoder

import iofm_ext
from iofm_ext import IOFM, models
from iofm_ext.data import EncodeSettings, Rows, prepare, synthetic
from iofm_ext.training import TrainSettings, predict_scores

ADAGRAD = TrainSettings(optimizer="adagrad")
ADAM_WITH_L2 = TrainSettings(optimizer="adam", learning_rate=1e-3, table_decay=1e-6)

# Our options, and torchfm's arguments for the same model.
SAME_MODELS: dict[str, tuple[dict[str, Any], tuple[Any, ...]]] = {
    "fm": ({"embed_dim": 16}, (16,)),
    "ffm": ({"embed_dim": 4}, (4,)),
    "nfm": ({"embed_dim": 16, "hidden": [64], "batch_norm": True}, (16, [64], (0.0, 0.0))),
    "deepfm": ({"embed_dim": 16, "hidden": [256, 128], "batch_norm": True}, (16, [256, 128], 0.0)),
}


def step(bench: Bench) -> None:
    """a training step of IOFM on real ids, beside the peers' AFM"""
    for name in ("frappe", "ml-tags", "criteo"):
        _, batch, *sizes = workloads.DATA_SETS[name]
        with bench.case(name, batch=bench.size(batch), k=sizes[0], t=sizes[1]) as row:
            log = workloads.real_log(bench.options.data, name)
            batches = log.batches(row["batch"])
            ours = {
                label: workloads.training_step(
                    IOFM(log.field_dims, row["k"], row["t"], dropout=rate), batches, ADAGRAD
                )
                for label, rate in (("iofm", 0.0), ("iofm with dropout", 0.2))
            }
            theirs = {
                peer: peer_models.training_step(model, batches, ADAGRAD)
                for peer, model in peer_models.afms(log.field_dims, *sizes).items()
            }
            row |= bench.compare(ours, theirs)


def score(bench: Bench) -> None:
    """scoring Frappe's encoded test set at k = t = 256, beside the peers' AFM"""
    with bench.case("frappe") as row:
        log = workloads.real_log(bench.options.data, "frappe", "test")
        ids = log.ids[: bench.size(len(log.ids))]
        ours = partial(predict_scores, IOFM(log.field_dims, 256, 256).eval(), Rows(ids.int()))
        theirs = peer_models.afms(log.field_dims, 256, 256)
        row["rows"] = len(ids)
        row |= bench.compare(
            {"iofm": ours}, {peer: peer_models.scoring(afm, ids) for peer, afm in theirs.items()}
        )


def million(bench: Bench) -> None:
    """a step of FM, FFM, NFM and DeepFM with a table of a million rows, beside torchfm's"""
    sizes = {"table_rows": bench.size(1_000_000, 100), "fields": 22, "batch": bench.size(2048)}
    log = workloads.generated_log(sizes["table_rows"], sizes["fields"], 128 * sizes["batch"])
    batches = log.batches(sizes["batch"])
    for name, (options, arguments) in SAME_MODELS.items():
        for settings in (ADAGRAD, ADAM_WITH_L2):
            with bench.case(f"{name}, {settings.optimizer}", **sizes, **options) as row:
                model = models.build(name, log.field_dims, **options)
                peer = peer_models.torchfm(name, log.field_dims, *arguments)
                warm_up = len(batches) if settings.table_decay else 0
                row |= bench.compare(
                    {"ours": workloads.training_step(model, batches, settings, warm_up)},
                    {"torchfm": peer_models.training_step(peer, batches, settings)},
                )


def one_row(bench: Bench) -> None:
    """one raw row through a loaded model, beside DeepCTR-Torch's predict on an encoded row"""
    with bench.case("ten fields", k=16, t=16) as row:
        frame, labels = workloads.generated_frame(bench.size(20_000, 200))
        fitted = iofm_ext.Classifier(embed_dim=16, attention_dim=16, epochs=1, random_state=0)
        fitted.fit(frame, labels).save(bench.scratch / "model")
        predict = iofm_ext.load(bench.scratch / "model").predict_proba
        peer = peer_models.deepctr_afm(frame.nunique().tolist(), 16, 16)
        encoded = {column: np.zeros(1, np.int64) for column in frame}
        ours = {
            "from a dict": partial(predict, frame.iloc[0].to_dict()),
            "from a frame": partial(predict, frame.iloc[:1]),
        }
        row |= bench.compare(ours, {"deepctr-torch": partial(peer.predict, encoded)})


def encode(bench: Bench) -> None:
    """reading and encoding a million Criteo-like rows, beside pandas with OrdinalEncoder"""

    def ours(path: Path) -> object:
        return prepare(path, EncodeSettings(), hold_out=0)

    def theirs(path: Path) -> object:
        frame = pd.read_csv(path, sep="\t", header=None)
        encoder = OrdinalEncoder(dtype=np.int32, encoded_missing_value=-1)
        return encoder.fit_transform(frame.iloc[:, 1:]), frame[0].to_numpy()

    with bench.case("criteo-like", rows=bench.size(1_000_000, 200)) as row:
        path = bench.scratch / "log.tsv"
        for rows in (200, row["rows"]):  # the first round takes the imports
            synthetic.write_criteo_like(path, rows)
            rivals = {"ours": partial(ours, path)}, {"pandas": partial(theirs, path)}
            row |= bench.compare(*rivals, once=True)


def main(argv: Sequence[str] | None = None) -> int:
    every_part = [step, score, million, one_row, encode]
    return parts.run("peers", __doc__, every_part, [step, score], argv)


if __name__ == "__main__":
    sys.exit(main())
