"""Scoring raw values on one thread: the ONNX file beside torch, CatBoost and LightGBM.

    python bench/serving.py --data FOLDER [--tables bank criteo]

Each model has its defaults, and is trained on the first 4,000 rows of a shuffled table. A call gets
Python lists of text and floats. Start-up is a new process, up to its first score. All times are
CPU time.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import harness
import serving_predictors
import torch
from catboost import CatBoostClassifier
from lightgbm import Dataset, train
from tables import TABLES

import iofm_ext

_TRAINING_ROWS = 4_000
_BATCH = 1_000


def save_models(names: list[str], rows: list[list[Any]], labels: Any, folder: Path) -> None:
    columns = [list(column) for column in zip(*rows, strict=True)]
    ours = iofm_ext.Classifier(random_state=0).fit(dict(zip(names, columns, strict=True)), labels)
    ours.save(folder / "model")
    ours.export(folder / "model.onnx")
    texts = [n for n, cell in enumerate(rows[0]) if isinstance(cell, str)]
    trees = CatBoostClassifier(
        cat_features=texts, verbose=False, allow_writing_files=False, thread_count=1
    )
    trees.fit(rows, labels).save_model(str(folder / "catboost"))
    codes = [
        {text: code for code, text in enumerate(dict.fromkeys(column))} if n in texts else None
        for n, column in enumerate(columns)
    ]
    (folder / "codes.json").write_text(json.dumps(codes))
    data = Dataset(serving_predictors.coded(rows, codes), labels, categorical_feature=texts)
    train({"objective": "binary", "verbose": -1, "num_threads": 1}, data).save_model(
        folder / "lightgbm"
    )


def measure(names: list[str], rows: list[list[Any]], folder: Path) -> dict[str, dict[str, float]]:
    found = {}
    for name in serving_predictors.PREDICTORS:
        command = [sys.executable, serving_predictors.__file__, name, str(folder)]
        command.append(json.dumps([names, rows[0]]))
        starts = [json.loads(subprocess.check_output(command)) for _ in range(2)]
        found[name] = starts[-1]  # the first may compile its imports
    predictors = {name: load(folder, names) for name, load in serving_predictors.PREDICTORS.items()}
    for key, some in (("row_seconds", rows[:1]), ("batch_seconds", rows)):
        calls = {name: partial(predict, some) for name, predict in predictors.items()}
        for name, seconds in harness.time_rivals(calls, seconds=4, clock=time.process_time).items():
            found[name][key] = seconds
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=["bank", "avazu", "criteo"])
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    results = harness.Results("serving")
    for table in arguments.tables:
        frame, labels = TABLES[table](arguments.data)
        frame = frame.sample(frac=1, random_state=0)
        labels = (labels == labels.max())[frame.index].to_numpy(int)[:_TRAINING_ROWS]
        numbers = frame.select_dtypes("number").astype(float)
        frame = frame.drop(columns=numbers.columns).fillna("").join(numbers)
        names, rows = list(frame), frame.to_numpy(object).tolist()
        with results.row(table=table) as row, tempfile.TemporaryDirectory() as folder:
            save_models(names, rows[:_TRAINING_ROWS], labels, Path(folder))
            row |= measure(names, rows[-_BATCH:], Path(folder))
            for name in serving_predictors.PREDICTORS:
                print(table, name, *(f"{key} {n:.3g}" for key, n in row[name].items()), flush=True)
    results.finish()


if __name__ == "__main__":
    main()
