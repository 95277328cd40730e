"""Every model and every call on generated data, small and large, and how they scale. No peers.

python bench/calls.py
"""

import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import parts
import torch
import workloads
from harness import Work
from parts import Bench

import iofm_ext
from iofm_ext import models
from iofm_ext.data import EncodeSettings, Rows, prepare, synthetic
from iofm_ext.training import TrainSettings, fit, predict_scores

SMALL, LARGE = 1000, 50_000  # rows


def _classifier(model: str = "iofm", **options: Any) -> Any:
    return iofm_ext.Classifier(model=model, epochs=1, random_state=0, **options)


def steps(bench: Bench) -> None:
    """each model's training step and scoring, on 10 fields of ids at batches of 32 and 4096"""
    log = workloads.generated_log(bench.size(100_000, 100), 10, 16 * bench.size(4096))
    for name in models.MODELS:
        for batch in (bench.size(32), bench.size(4096)):
            with bench.case(f"{name}, batch {batch}") as row:
                batches = log.batches(batch)
                trained, scoring = (models.build(name, log.field_dims) for _ in range(2))
                step = workloads.training_step(trained, batches, TrainSettings())
                score = partial(predict_scores, scoring.eval(), Rows(batches[0].ids.int()))
                row["seconds"] = bench.time({"step": step, "score": score})


def read(bench: Bench) -> None:
    """reading each kind of source: while learning its encoding, and with a known one"""
    for rows in (bench.size(SMALL, 100), bench.size(4 * LARGE, 200)):
        frame, labels = workloads.generated_frame(rows)
        frame["click"] = labels
        csv, parquet, libfm = (bench.scratch / f"log.{end}" for end in ("csv", "parquet", "libfm"))
        frame.to_csv(csv, index=False)
        frame.to_parquet(parquet)
        log = workloads.generated_log(5000, 10, rows)
        features = log.ids + 5000 * torch.arange(10)
        lines = (" ".join(f"{number}:1" for number in line) for line in features.tolist())
        libfm.write_text("".join(f"{y} {line}\n" for y, line in zip(labels, lines, strict=True)))
        for kind, source in {
            "frame": frame,
            "csv": csv,
            "parquet": parquet,
            "libfm": libfm,
        }.items():
            with bench.case(f"{kind}, {rows} rows") as row:
                settings = EncodeSettings(label=None if kind == "libfm" else "click")
                learn = partial(prepare, source, settings, hold_out=0)
                encode = partial(learn()[0].encode, source)
                row["seconds"] = bench.time({"learn": learn, "encode": encode})


def estimators(bench: Bench) -> None:
    """fit (one epoch), predict, explain, rank, save and load for each model, on a frame of text"""
    path = bench.scratch / "model"
    for rows in (bench.size(SMALL, 100), bench.size(LARGE, 200)):
        frame, labels = workloads.generated_frame(rows)
        _classifier().fit(frame[:100], labels[:100])  # takes the imports
        context, candidates = frame.iloc[0, 2:].to_dict(), frame.iloc[:, :2]
        for name in models.MODELS:
            with bench.case(f"{name}, {rows} rows", explained_rows=rows // 10) as row:
                model = _classifier(name)
                calls: dict[str, Work] = {
                    "fit": partial(model.fit, frame, labels),
                    "predict": partial(model.predict_proba, frame),
                    "explain": partial(model.explain, frame[: rows // 10]),
                    "rank": partial(model.rank, context, candidates, top=10),
                    "save": partial(model.save, path),
                    "load": partial(iofm_ext.load, path),
                }
                row["seconds"] = bench.time(calls, once=True)


def rank(bench: Bench) -> None:
    """1,000 raw candidates with 8 of 10 fields fixed, k = t = 64, beside the reference backend"""
    frame, labels = workloads.generated_frame(bench.size(20_000, 200))
    candidates = frame.iloc[: bench.size(1000), :2]
    context = frame.iloc[0, 2:].to_dict()
    joined = candidates.assign(**context)
    ours, plain = (_classifier(embed_dim=64, attention_dim=64).fit(frame, labels) for _ in range(2))
    plain.predictor_.to("cpu", "reference")
    encoded = plain.predictor_.encoder.encode(joined)
    rivals = {
        "raw": partial(plain.predict_proba, joined),
        "already encoded": partial(predict_scores, plain.predictor_.model, encoded),
    }
    for form, reference in rivals.items():
        with bench.case(f"joined rows {form}", candidates=len(candidates)) as row:
            ranking = partial(ours.rank, context, candidates, top=10)
            row |= bench.compare({"rank": ranking}, {"reference": reference})


def devices(bench: Bench) -> None:
    """raw rows on a GPU, if there is one, beside the reference there and the kernel on the CPU"""
    if not torch.cuda.is_available():
        return
    frame, labels = workloads.generated_frame(bench.size(10 * LARGE, 200))
    trained = _classifier(embed_dim=64, attention_dim=64).fit(frame[:LARGE], labels[:LARGE])
    trained.save(path := bench.scratch / "model")
    places = {"gpu": ("cuda", "auto"), "reference": ("cuda", "reference"), "cpu": ("cpu", "cpu")}
    loaded = {name: iofm_ext.load(path, *place) for name, place in places.items()}
    context = frame.iloc[0, 2:].to_dict()
    for rows in (1, SMALL, len(frame)):
        calls: dict[str, tuple[Any, ...]] = {
            "predict_proba": (frame[:rows],),
            "explain": (frame[:rows],),
            "rank": (context, frame.iloc[:rows, :2]),
        }
        for call, arguments in calls.items():
            with bench.case(f"{call}, {rows} rows") as row:
                works = {k: partial(getattr(m, call), *arguments) for k, m in loaded.items()}
                row["seconds"] = bench.time(works)


def start_up(bench: Bench) -> None:
    """whole commands on a file of 1,000 rows, and Python's import of torch for comparison"""
    log, model = bench.scratch / "log.csv", bench.scratch / "model"
    synthetic.write_click_log(log, bench.size(SMALL, 100))
    iofm = ["-m", "iofm_ext"]
    commands: dict[str, list[Any]] = {
        "import torch": ["-c", "import torch"],
        "from iofm_ext import IOFM": ["-c", "from iofm_ext import IOFM"],
        "iofm --help": [*iofm, "--help"],
        "iofm train": [*iofm, "train", log, "--label", "click", "--epochs", "1", "--out", model],
        "iofm predict": [*iofm, "predict", model, log],
        "iofm evaluate": [*iofm, "evaluate", model, log],
        "iofm explain": [*iofm, "explain", model, log],
    }
    for name, arguments in commands.items():
        with bench.case(name) as row:
            run = partial(
                subprocess.run, [sys.executable, *arguments], capture_output=True, check=True
            )
            row["seconds"] = bench.time({"process": run}, once=True)


def more_rows(bench: Bench) -> None:
    """ten times the rows of a Criteo-like file: encoding, an epoch of IOFM, and scoring"""
    works: dict[str, dict[str, Work]] = {"read and encode": {}, "an epoch": {}, "score": {}}
    settings = TrainSettings(epochs=1, batch_size=bench.size(4096), device="cpu")
    for rows in (bench.size(30_000, 50), bench.size(300_000, 500)):
        path = bench.scratch / f"{rows}.tsv"
        synthetic.write_criteo_like(path, rows)
        encode = partial(prepare, path, EncodeSettings(), hold_out=0)
        encoder, train, _ = encode()
        model = models.build("iofm", encoder.field_dims)
        calls: tuple[Work, ...] = (
            encode,
            partial(fit, model, train, None, settings),
            partial(predict_scores, model, train),
        )
        for by_size, call in zip(works.values(), calls, strict=True):
            by_size[f"{rows} rows"] = call
    for name, by_size in works.items():
        with bench.case(name) as row:
            next(iter(by_size.values()))()
            row |= bench.growth(by_size, once=True)


def larger_table(bench: Bench) -> None:
    """a step of IOFM and of FM with a table of one million rows, then of ten million"""
    batch = bench.size(2048)
    logs = [workloads.generated_log(bench.size(n, 100), 22, 256 * batch) for n in (10**6, 10**7)]
    for name in ("iofm", "fm"):
        for settings in (TrainSettings(optimizer="adagrad"), TrainSettings(table_decay=1e-6)):
            with bench.case(f"{name}, {settings.optimizer}", batch=batch, fields=22) as row:
                works = {}
                for label, log in zip(("one million", "ten million"), logs, strict=True):
                    model, batches = models.build(name, log.field_dims), log.batches(batch)
                    warm_up = bench.size(len(batches), 2) if settings.table_decay else 0
                    works[label] = workloads.training_step(model, batches, settings, warm_up)
                row |= bench.growth(works)


def main(argv: Sequence[str] | None = None) -> int:
    every_part = [steps, read, estimators, rank, devices, start_up, more_rows, larger_table]
    return parts.run("calls", __doc__, every_part, [], argv)


if __name__ == "__main__":
    sys.exit(main())
