"""The graph whose inputs are the raw columns."""

import json
from collections.abc import Sequence

import numpy as np
import onnx

from iofm_ext.data.encode.table import TableFeatures
from iofm_ext.data.spelling import ROUNDED_BELOW
from iofm_ext.graph import CellGraph, FieldValues, Value
from iofm_ext.graph.builder import model_of
from iofm_ext.graph.tables import looked_up
from iofm_ext.models import Model
from iofm_ext.trained.export import entries, network
from iofm_ext.trained.predictor import Predictor

_ASKS = (
    "Text is trimmed, in Unicode's NFC, and spelt as in training. A number in a string is plain, "
    "as in -1234.5. Lists are padded with missing values. A row with a cell that cannot be read, "
    "such as an infinity, scores NaN."
)


def build(predictor: Predictor) -> onnx.ModelProto:
    graph, model, features = CellGraph(ROUNDED_BELOW), predictor.model, predictor.encoder.features
    tables = [table.weight.detach().float().cpu().numpy() for table in model.tables()]
    if isinstance(features, TableFeatures):
        ids, embeddings = _embedded(graph, _fields(graph, features), model, tables)
    else:
        ids, embeddings = entries.embedded(graph, features, tables)

    output, raw = predictor.output, network.scores(model, ids >= 0, embeddings)
    if crosses := predictor.crosses:
        keys = ids @ crosses.factors + crosses.offsets
        share = float(crosses.share)
        weights = looked_up(keys, crosses.keys, crosses.weights * np.float32(share), 0)
        raw = raw * (1 - share) + weights.sum(1)
    if predictor.task == "regression":  # labels may need more digits than float32 has
        raw = raw.to(np.float64)
    raw = score = graph.checked(raw * output.scale + output.shift)
    if predictor.task == "binary":
        score = raw.op("Sigmoid")
    elif output.bounds is not None:
        score = raw.op("Clip", *output.bounds)
    metadata = {
        "inputs": json.dumps(graph.inputs),
        "asks": _ASKS,
        "task": predictor.task,
        "positive": json.dumps(predictor.positive),
    }
    return model_of(graph.finished({"score": score, "raw_score": raw}), metadata)


def _fields(graph: CellGraph, features: TableFeatures) -> list[FieldValues]:
    fields = []
    for name, coder in features.coders.items():
        try:
            fields += coder.emit(graph)
        except NotImplementedError as reason:
            raise ValueError(
                f"column {name!r} cannot be encoded in ONNX's standard ops, because {reason}: "
                "export with --encoded, and encode the rows yourself"
            ) from None
    return fields


def _embedded(
    graph: CellGraph, fields: Sequence[FieldValues], model: Model, tables: Sequence[np.ndarray]
) -> tuple[Value, list[Value]]:
    """Each field's highest id, -1 where it is absent, and its embedding in each table."""
    starts, owners = np.unique([start for start, _ in model.fields.spans], return_inverse=True)
    # Zeros before each field's rows, so that an absent id needs no node of its own.
    padded = [graph.constant(np.insert(table, starts, 0, axis=0)) for table in tables]
    firsts = starts[owners] + owners + 1
    single = [n for n, field in enumerate(fields) if field.values is None]
    order, groups = list(single), []
    if single:
        groups.append(_single(graph, [fields[n] for n in single], firsts[single], padded))
    for n, (ids, values, _) in enumerate(fields):
        if values is not None:
            rows, weights = ids + int(firsts[n]), values.unsqueeze(1)
            highest = ids.unless(values.equals(0), -1).highest(1)
            groups.append([highest, *(weights @ table.take(rows) for table in padded)])
            order.append(n)
    joined = [graph.concat(parts, 1) for parts in zip(*groups, strict=True)]
    if order != sorted(order):
        joined = [value.take(np.argsort(order), 1) for value in joined]
    return joined[0], joined[1:]


def _single(
    graph: CellGraph, fields: Sequence[FieldValues], firsts: np.ndarray, tables: Sequence[Value]
) -> list[Value]:
    """The same for all fields that have one id, at once."""
    ids = graph.stack([field.ids for field in fields])
    rows = ids + firsts
    embeddings = [table.take(rows) for table in tables]
    if shares := {n: f.next_share for n, f in enumerate(fields) if f.next_share is not None}:
        places = np.eye(len(fields), dtype=np.float32)[list(shares)]
        share = graph.stack(list(shares.values())) @ places
        ids = ids + (share > 0).to(np.int64)
        next_rows, share = ids + firsts, share.unsqueeze(2)
        embeddings = [
            own + (table.take(next_rows) - own) * share
            for table, own in zip(tables, embeddings, strict=True)
        ]
    return [ids, *embeddings]
