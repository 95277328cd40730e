"""Functions given by a table: of keys, or of ranges of numbers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from iofm_ext.graph.builder import Value, tensor

_BRANCH_IF_LESS = 1


def looked_up(cells: Value, keys: Any, values: np.ndarray, default: float) -> Value:
    return cells.op(
        "LabelEncoder",
        dtype=values.dtype.type,
        keys_tensor=tensor(np.asarray(keys, cells.dtype)),
        values_tensor=tensor(values),
        default_tensor=tensor(np.array([default], values.dtype)),
    )


def lookup(cells: Value, ids: dict[Any, int], default: int) -> Value:
    return looked_up(cells, list(ids), np.array(list(ids.values()), np.int64), default)


class Steps(NamedTuple):
    """results[i] from starts[i] up to the next start. The first start is -inf."""

    starts: np.ndarray
    results: np.ndarray
    if_nan: float


def stepped(numbers: Value, functions: Sequence[Steps]) -> Value:
    """float64 [batch, n], with a function for each column.

    A balanced tree is ONNX's only binary search, and one node holds the trees of all columns.
    """
    splits: list[float] = []
    features: list[int] = []
    below: list[tuple[int, bool]] = []  # a node's or a leaf's number, and whether it is a leaf
    above: list[tuple[int, bool]] = []
    weights: list[float] = []
    targets: list[int] = []

    def grow(column: int, starts: list[float], results: list[float]) -> tuple[int, bool]:
        if not starts:
            weights.append(results[0])
            targets.append(column)
            return len(weights) - 1, True
        node, middle = len(splits), len(starts) // 2
        splits.append(starts[middle])
        features.append(column)
        below.append((0, False))
        above.append((0, False))
        below[node] = grow(column, starts[:middle], results[: middle + 1])
        above[node] = grow(column, starts[middle + 1 :], results[middle + 1 :])
        return node, False

    # NaN goes left at every node, and so to the leaf below -inf.
    roots = [
        grow(column, starts.tolist(), [if_nan, *results.tolist()])[0]
        for column, (starts, results, if_nan) in enumerate(functions)
    ]
    return numbers.op(
        "TreeEnsemble",
        n_targets=len(functions),
        tree_roots=roots,
        nodes_splits=tensor(np.array(splits, np.float64)),
        nodes_featureids=features,
        nodes_modes=tensor(np.full(len(splits), _BRANCH_IF_LESS, np.uint8)),
        nodes_missing_value_tracks_true=[1] * len(splits),
        nodes_truenodeids=[number for number, _ in below],
        nodes_trueleafs=[int(is_leaf) for _, is_leaf in below],
        nodes_falsenodeids=[number for number, _ in above],
        nodes_falseleafs=[int(is_leaf) for _, is_leaf in above],
        leaf_targetids=targets,
        leaf_weights=tensor(np.array(weights, np.float64)),
    )
