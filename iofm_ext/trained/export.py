"""ONNX export in standard ops, checked against onnxruntime. It needs the `onnx` extra."""

import copy
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from iofm_ext.extras import require
from iofm_ext.trained.predictor import Predictor
from iofm_ext.training.storage import PathLike, atomic_path

_OPSET = 18
_MOST_BYTES = 2**31 - 2**24  # protobuf's limit on one file, less room for the graph


class _Graph(nn.Module):
    """Encoded rows -> the score that users get, and the raw score."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.model = copy.deepcopy(predictor.model).cpu()
        self.model.use_backend("reference")
        self.output, self.binary = predictor.output, predictor.task == "binary"

    def forward(self, ids: Tensor, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        raw = self.model(ids, values) * self.output.scale + self.output.shift
        if self.binary:
            return raw.sigmoid(), raw
        return raw.clone() if self.output.bounds is None else raw.clamp(*self.output.bounds), raw


def encoding_path(path: PathLike) -> Path:
    """Where the description of the encoding goes."""
    return Path(f"{path}.json")


def export_onnx(predictor: Predictor, path: PathLike) -> float:
    """Write the graph and its encoding. Returns onnxruntime's largest error in the raw score."""
    if predictor.task == "recommend":
        raise ValueError("a recommender cannot be exported: a graph would lack users' histories")
    runtime = require("onnxruntime", "onnx")
    require("onnxscript", "onnx")
    size = sum(tensor.nbytes for tensor in predictor.model.state_dict().values())
    if size > _MOST_BYTES:
        raise ValueError(f"the weights take {size / 2**30:.1f} GiB, but an ONNX file holds 2 GiB")

    example = _random_inputs(predictor, rows=7, width=5)
    axes = _free_axes(predictor)
    with _quiet_exporter():
        program: Any = torch.onnx.export(
            _Graph(predictor).eval(),
            tuple(example.values()),
            input_names=list(example),
            output_names=["score", "raw_score"],
            dynamic_shapes=dict.fromkeys(example, axes),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    graph = program.model_proto.SerializeToString()
    session = runtime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    error = max(_check(predictor, session, rows, width) for rows, width in ((1, 2), (64, 3)))
    description = {
        "task": predictor.task,
        "inputs": {given.name: given.shape for given in session.get_inputs()},
        **predictor.encoder.describe(),
    }
    with (
        atomic_path(path, predictor.readers) as graph_file,
        atomic_path(encoding_path(path), predictor.readers) as encoding_file,
    ):
        graph_file.write_bytes(graph)
        encoding_file.write_text(json.dumps(description), encoding="utf-8")
    return error


def _free_axes(predictor: Predictor) -> dict[int, Any]:
    axes = {0: torch.export.Dim("batch")}
    if predictor.encoder.fieldless or predictor.encoder.multi_valued:
        axes[1 if predictor.encoder.fieldless else 2] = torch.export.Dim.AUTO
    return axes


def _random_inputs(predictor: Predictor, rows: int, width: int) -> dict[str, Tensor]:
    """Ids from all over each field, some of them absent."""
    encoder, generator = predictor.encoder, torch.Generator().manual_seed(rows)
    dims = torch.tensor(encoder.field_dims)
    if encoder.fieldless:
        dims = dims.expand(width)
    elif encoder.multi_valued:
        dims = dims[:, None].expand(-1, width)
    ids, presence, values = torch.rand(3, rows, *dims.shape, generator=generator)
    ids = torch.where(presence < 0.1, -1, (ids.double() * dims).long())
    return {"ids": ids, "values": values} if encoder.has_values else {"ids": ids}


def _check(predictor: Predictor, session: Any, rows: int, width: int) -> float:
    inputs = _random_inputs(predictor, rows, width)
    model, output = predictor.model, predictor.output
    with torch.no_grad():
        scores = model(*(tensor.to(model.bias.device) for tensor in inputs.values()))
    ours = scores.cpu().double().numpy() * output.scale + output.shift
    (theirs,) = session.run(["raw_score"], {name: t.numpy() for name, t in inputs.items()})
    error = float(np.abs(theirs - ours).max())
    if not error <= 1e-4 * (output.scale + np.abs(ours).max()):
        raise RuntimeError(f"onnxruntime's scores differ by {error:.3g}, so nothing was written")
    return error


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter's remarks are about its own internals; the result is checked instead."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
