"""Predictors from raw values, each with only its own imports.

As a script, it loads one, scores a row, and prints its CPU seconds and peak resident bytes.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Predict = Callable[[list[list[Any]]], Any]  # rows of text and floats -> probabilities


def onnx(folder: Path, names: list[str]) -> Predict:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    inputs = [
        (given.name, names.index(given.name), object if "string" in given.type else float)
        for given in session.get_inputs()
    ]

    def predict(rows: list[list[Any]]) -> Any:
        columns = list(zip(*rows, strict=True))
        return session.run(["score"], {n: np.array(columns[at], t) for n, at, t in inputs})[0]

    return predict


def torch(folder: Path, names: list[str]) -> Predict:
    import iofm_ext

    model: Any = iofm_ext.load(folder / "model", device="cpu")
    return lambda rows: model.predict_proba(
        dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
    )[:, 1]


def catboost(folder: Path, names: list[str]) -> Predict:
    from catboost import CatBoostClassifier

    model = CatBoostClassifier().load_model(folder / "catboost")
    return lambda rows: model.predict_proba(rows, thread_count=1)[:, 1]


def lightgbm(folder: Path, names: list[str]) -> Predict:
    """Text becomes codes through dicts, which is many times quicker than through a frame."""
    from lightgbm import Booster

    model = Booster(model_file=folder / "lightgbm")
    codes = json.loads((folder / "codes.json").read_text())
    return lambda rows: model.predict(coded(rows, codes), num_threads=1)


def coded(rows: list[list[Any]], codes: list[dict[str, int] | None]) -> np.ndarray:
    return np.array(
        [[c.get(x, np.nan) if c else x for x, c in zip(row, codes, strict=True)] for row in rows]
    )


PREDICTORS = {load.__name__: load for load in (onnx, torch, catboost, lightgbm)}

if __name__ == "__main__":
    names, row = json.loads(sys.argv[3])
    PREDICTORS[sys.argv[1]](Path(sys.argv[2]), names)([row])
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(
        json.dumps({"start_cpu_seconds": time.process_time(), "resident_bytes": 1024 * int(peak)})
    )
