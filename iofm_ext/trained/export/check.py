"""A graph's scores beside the model's own, on rows made to find a difference."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from iofm_ext.data import Rows
from iofm_ext.data.encode.table import TableFeatures
from iofm_ext.trained.export import probes
from iofm_ext.trained.export.encoded_graph import random_inputs
from iofm_ext.trained.predictor import Predictor

_TOLERANCE = 1e-4  # of the scores' size: float32 sums in another order differ by up to a tenth
_ROWS_A_RUN = 64


def session_of(graph: bytes) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])


def on_ids(predictor: Predictor, session: Any) -> float:
    encoder, output, errors = predictor.encoder, predictor.output, []
    for rows, width in ((1, 2), (64, 3)):
        inputs = random_inputs(encoder, rows, width)
        flat = {name: tensor.flatten(1) for name, tensor in inputs.items()}
        widths = (flat["ids"].shape[1] // len(encoder.fields),) * len(encoder.fields)
        given = Rows(flat["ids"].int(), flat.get("values"), widths, fieldless=encoder.fieldless)
        ours = predictor.raw_scores(given)
        theirs = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})[1]
        errors.append(_error(theirs, ours, output.scale + np.abs(ours).max(), ""))
    return max(errors)


def on_cells(predictor: Predictor, session: Any) -> float:
    features, output = predictor.encoder.features, predictor.output
    if isinstance(features, TableFeatures):
        texts = {given.name for given in session.get_inputs() if given.type == "tensor(string)"}
        table, feed = probes.table(features, texts)
        ours = predictor.decide(table)
    else:
        lines, feed = probes.entries(features)
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "rows.libfm")).write_text(lines)
            ours = predictor.decide(file)
    runs = np.split(np.arange(len(ours)), range(1, len(ours), _ROWS_A_RUN))
    found = [session.run(None, {name: a[rows] for name, a in feed.items()}) for rows in runs]
    scores, raw = np.concatenate(found, 1)
    size, advice = output.scale + np.abs(ours - output.shift).max(), ": try --encoded"
    _error(scores, predictor.finish(ours), max(size, float(predictor.task == "binary")), advice)
    return _error(raw, ours, size + (predictor.task == "binary") * abs(output.shift), advice)


def _error(theirs: np.ndarray, ours: np.ndarray, size: float, advice: str) -> float:
    error = float(np.abs(theirs - ours).max())
    if not error <= _TOLERANCE * size:
        raise RuntimeError(
            f"onnxruntime's scores differ by {error:.3g}, so nothing was written{advice}"
        )
    return error
