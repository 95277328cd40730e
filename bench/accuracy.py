"""Rebuilds the papers' accuracy tables, and continues where it was stopped.

    python bench/accuracy.py DATA [TABLE ...]

DATA holds a folder for each data set; docs/figures.md has the layout. accuracy_tables.py defines
the tables, and accuracy_report.py prints and plots the results.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import random
import time
import zlib
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import harness
from accuracy_tables import PUBLISHED_ROWS, TABLES, Row, Table
from data_files import find_file

from iofm_ext import job, models, presets
from iofm_ext.job.plan import KEYWORDS
from iofm_ext.options import layered
from iofm_ext.trained import Predictor, model_file
from iofm_ext.training.settings import choose_device
from iofm_ext.training.storage import atomic_path

RESULTS = harness.RESULTS_FOLDER / "accuracy.json"
_PARTS = ("train", "validation", "test")

Json = dict[str, Any]


@dataclass(frozen=True)
class Data:
    train: Path
    validation: Path
    test: Path
    rows: int
    checksum: str


def find_data(folder: Path, work: Path) -> Data | None:
    """The folder's three libFM files, or a seeded 8:1:1 split of its one headerless log."""
    files = [file for part in _PARTS if (file := find_file(folder, part))]
    if len(files) < len(_PARTS):
        files = [file for file in files if file.suffix in (".txt", ".tsv")]
    if not files:
        return None
    rows = crc = 0
    for file in files:
        with file.open("rb") as lines:
            for line in lines:
                rows, crc = rows + 1, zlib.crc32(line, crc)
    train, validation, test = files if files[1:] else _split(files[0], work / f"{crc:08x}")
    return Data(train, validation, test, rows, f"{crc:08x}")


def _split(log: Path, stem: Path) -> list[Path]:
    paths = [stem.with_suffix(f".{part}.tsv") for part in _PARTS]
    if not all(path.exists() for path in paths):
        with ExitStack() as stack:
            scratch = [stack.enter_context(atomic_path(path)) for path in paths]
            train, *others = [stack.enter_context(path.open("wb")) for path in scratch]
            targets, draw = [train] * 8 + others, random.Random(0)
            for line in stack.enter_context(log.open("rb")):
                draw.choice(targets).write(line)
    return paths


def _used(options: Json) -> Json:
    """Without the options that the model ignores, so that equal runs are recognised."""
    takes = models.option_names(options["model"])
    return {k: v for k, v in options.items() if k not in KEYWORDS or KEYWORDS[k] in takes}


def _fm_stage(options: Json) -> Json | None:
    """The pre-training as a run of its own, which many models can then share."""
    if not options.get("pretrain"):
        return None
    shared = {k: v for k, v in options.items() if k not in KEYWORDS or k == "embed_dim"}
    own = options["pretrain"] if isinstance(options["pretrain"], dict) else {}
    return {**shared, **own, "model": "fm", "pretrain": False}


def _key(data: Data, options: Json) -> str:
    return hashlib.sha256(
        json.dumps([data.checksum, options], sort_keys=True).encode()
    ).hexdigest()[:12]


class Study:
    """Every finished run, and the tables made of them, in one file."""

    def __init__(self, path: Path, work: Path) -> None:
        self.path, self.work = path, work
        self.content: Json = json.loads(path.read_bytes()) if path.exists() else {}
        self.runs: Json = self.content.setdefault("runs", {})

    def build(self, name: str, table: Table, data: Data, train: bool) -> None:
        """Tabulate the finished runs, then make the missing ones if `train`."""
        same_data = data.rows == PUBLISHED_ROWS[table.data]
        rows: list[Json] = [
            {"label": row.label, "x": row.x, "published": row.published if same_data else None}
            | self._runs_of(table, row, data, train=False)
            for row in table.rows
        ]
        self.content.setdefault("tables", {})[name] = {
            "title": table.title,
            "data": {"name": table.data, "rows": data.rows, "published_size": same_data},
            "metrics": table.metrics,
            "axis": table.axis,
            "rows": rows,
        }
        self._save()
        for row, found in zip(table.rows, rows, strict=True):
            found |= self._runs_of(table, row, data, train)
        self._save()

    def _runs_of(self, table: Table, row: Row, data: Data, train: bool) -> Json:
        """The first seed tries every candidate; the validation set picks one for all seeds."""
        base = layered(presets.load(row.preset or table.preset), row.options)
        if row.pretraining:
            base = _fm_stage(base) or base
        candidates = [layered(base, change) for change in row.candidates]
        tried = [self.run(data, options | {"seed": row.seeds[0]}, train) for options in candidates]
        found = {"tried": [key for key in tried if key], "runs": []}
        if all(tried):
            metric = table.metrics[0]
            scores = [self.runs[key]["validation"][metric] for key in tried if key]
            best = candidates[scores.index(max(scores) if metric == "auc" else min(scores))]
            runs = [self.run(data, best | {"seed": seed}, train) for seed in row.seeds]
            found["runs"] = [key for key in runs if key]
        return found

    def run(self, data: Data, options: Json, train: bool) -> str | None:
        """The key of the run with these options, or None if it is missing and stays so."""
        options = _used(options)
        key = _key(data, options)
        if key not in self.runs and train:
            self._trained(data, options)
        return key if key in self.runs else None

    def _trained(self, data: Data, options: Json) -> Predictor:
        key = _key(data, options)
        saved, checkpoint = self.work / f"{key}.iofm", self.work / f"{key}.checkpoint"
        if key in self.runs and saved.exists():
            return model_file.load(saved)
        stage = _fm_stage(options)
        fm = None if stage is None else self._trained(data, _used(stage))
        start = time.process_time()
        decided = job.decide(
            data.train,
            options,
            valid=data.validation,
            from_fm=fm,
            checkpoint=checkpoint,
            resume=True,
        )
        predictor = Predictor.of(job.run(decided))
        seconds = time.process_time() - start
        if options["model"] == "fm":
            model_file.save(predictor, saved)
        self.runs[key] = _record(predictor, data, options)
        self._save()
        checkpoint.unlink(missing_ok=True)
        validation = self.runs[key]["validation"]
        print(f"{key} {options['model']}: {seconds:.0f} CPU s, validation {validation}", flush=True)
        return predictor

    def _save(self) -> None:
        self.content["machine"] = harness.describe_machine(choose_device())
        # One line a run keeps the file short and its diffs readable.
        runs = ",\n".join(f'  "{key}": {json.dumps(run)}' for key, run in self.runs.items())
        tables = self.content.get("tables", {}).items()
        listed = ",\n".join(f'  "{name}": {json.dumps(table)}' for name, table in tables)
        machine = json.dumps(self.content["machine"])
        text = f'{{"machine": {machine},\n"tables": {{\n{listed}\n}},\n"runs": {{\n{runs}\n}}}}\n'
        with atomic_path(self.path) as scratch:
            scratch.write_text(text)


def _record(predictor: Predictor, data: Data, options: Json) -> Json:
    def metrics(path: Path) -> dict[str, float]:
        found = predictor.evaluate(path)
        return {name: round(found[name], 6) for name in ("auc", "logloss", "rmse") if name in found}

    weights = {name: tensor.numel() for name, tensor in predictor.model.named_parameters()}
    return {
        "validation": metrics(data.validation),
        "test": metrics(data.test),
        "best_epoch": predictor.history.best.epoch,
        "epochs": predictor.history.checks[-1].epoch,
        "parameters": sum(weights.values()),
        "aware_parameters": sum(size for name, size in weights.items() if ".aware." in name),
        "data": data.checksum,
        "options": options,
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of data sets")
    parser.add_argument("tables", nargs="*", help=f"default: all of {', '.join(TABLES)}")
    parser.add_argument(
        "--results", type=Path, default=RESULTS, help="name a new file to rerun all"
    )
    parser.add_argument(
        "--work", type=Path, default=Path("build/accuracy"), help="checkpoints, FMs"
    )
    parser.add_argument("--no-train", action="store_true", help="only tabulate finished runs")
    args = parser.parse_args(arguments)
    if unknown := [name for name in args.tables if name not in TABLES]:
        parser.error(f"there is no table {unknown[0]}; the tables are {', '.join(TABLES)}")
    for folder in (args.work, args.results.parent):
        folder.mkdir(parents=True, exist_ok=True)
    names = args.tables or list(TABLES)
    wanted = {TABLES[name].data for name in names}
    found = {name: find_data(args.data / name, args.work) for name in wanted}
    if not any(found.values()):
        parser.error(f"{args.data} has no data in a folder named {' or '.join(sorted(wanted))}")
    study = Study(args.results, args.work)
    for name in names:
        data = found[TABLES[name].data]
        if data is None:
            print(f"{name}: skipped, as {args.data / TABLES[name].data} has no data")
        else:
            study.build(name, TABLES[name], data, train=not args.no_train)


if __name__ == "__main__":
    main()
