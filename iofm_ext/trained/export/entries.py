"""`SparseFeatures.encode` as a graph, whose inputs are the entries of libFM or libffm lines."""

from collections.abc import Sequence

import numpy as np

from iofm_ext.data.encode.sparse import SparseFeatures
from iofm_ext.data.limits import MAX_INDEX
from iofm_ext.graph import CellGraph, Value
from iofm_ext.graph.tables import Steps, stepped


def embedded(
    graph: CellGraph, features: SparseFeatures, tables: Sequence[np.ndarray]
) -> tuple[Value, list[Value]]:
    """Each field's highest id, -1 where it is absent, and its embedding in each table."""
    stated = graph.input("fields", np.int64, "libffm", "n") if features.layout == "libffm" else None
    keys = indexes = graph.input("indexes", np.int64, "libFM", "n")
    values = graph.input("values", np.float32, "libFM", "n")
    if stated is not None:
        keys = stated * (MAX_INDEX + 1) + indexes
    places = {key: place for place, key in enumerate(features.keys.tolist())}
    place = graph.lookup(keys, places, len(places))
    ids = graph.constant(np.pad(features.id_of, (0, 1)), np.int64).take(place)
    given = indexes >= 0
    if features.scaled:
        scales = graph.constant(
            np.pad(features.scales, (0, 1), constant_values=1), np.float32
        ).take(place)
        known = (values * scales).op("Clip", -features.value_bound, features.value_bound)
        values = known.where(ids > 0, values.op("Clip", -1, 1))
    values = values.where(given, 0)
    if features.fieldless:
        embeddings = [graph.constant(table).take(ids) * values.unsqueeze(2) for table in tables]
        return ids.unless(values.equals(0), -1), embeddings

    count = len(features.fields)
    if stated is not None:
        numbers = features.field_numbers.tolist()
        fields = graph.lookup(stated, dict(zip(numbers, range(count), strict=True)), -1)
    else:
        fields = _inferred(features, indexes, given & place.equals(len(places)), given)
    firsts = np.cumsum([0, *(field.size for field in features.fields[:-1])])
    rows = ids + graph.constant(firsts).take(fields)
    weights = _one_hot(fields, count) * values.unsqueeze(1)
    embeddings = [weights @ graph.constant(table).take(rows) for table in tables]
    return ids.unsqueeze(1).unless(weights.equals(0), -1).highest(2).reshape(-1, count), embeddings


def _one_hot(fields: Value, count: int) -> Value:
    """[batch, n] -> float32 [batch, count, n]."""
    return fields.unsqueeze(1).equals(np.arange(count)[:, None]).to(np.float32)


def _inferred(features: SparseFeatures, indexes: Value, unseen: Value, given: Value) -> Value:
    """The field of the nearest lower index, unless a row's unseen ones fill its free fields."""
    count, changes = len(features.fields), np.flatnonzero(np.diff(features.field_of)) + 1
    starts = np.append(-np.inf, features.keys[changes])
    steps = Steps(starts, features.field_of[np.append(0, changes)], 0)
    nearest = stepped(indexes.to(np.float64).reshape(-1, 1), [steps]).to(np.int64)
    nearest = nearest.shaped_as(indexes)
    free = _one_hot(nearest.where(given & ~unseen, -1), count).sum(2, keep=True).equals(0)
    nth_free, nth_unseen = (x.to(np.int64).op("CumSum", 1) for x in (free, unseen))
    fits = nth_free.take(-1, 1).equals(unseen.to(np.int64).sum(1, keep=True))
    filled = (nth_free < nth_unseen.unsqueeze(1)).to(np.int64).sum(1)
    fields = filled.where(unseen & fits, nearest)
    if not features.guarded:
        return fields
    room = free.to(np.float32) * features.takes_unseen[:, None].astype(np.float32)
    return fields.unless(unseen & (_one_hot(fields, count) * room).sum(1).equals(0), -1)
