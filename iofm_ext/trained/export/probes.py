"""Rows of known, unknown and missing values and bin edges, as `predict` and a graph take them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from iofm_ext.data.cells.numbers import Number
from iofm_ext.data.encode.coders import Coder, ListCoder
from iofm_ext.data.encode.moments import DateCoder
from iofm_ext.data.encode.quantities import ValueCoder, VectorCoder
from iofm_ext.data.encode.sparse import SparseFeatures
from iofm_ext.data.encode.table import TableFeatures
from iofm_ext.data.encode.vocabulary import Vocabulary
from iofm_ext.data.limits import MAX_INDEX
from iofm_ext.data.spelling import meaning

Feed = dict[str, np.ndarray]

_ROWS = 1024
_KNOWN = 200  # values of a vocabulary
_EDGES = 100
_ITEMS = 3  # in a list
_UNKNOWN_WORDS = ("never seen", "größer 東京 🙂", "NA")


def table(features: TableFeatures, texts: set[str]) -> tuple[dict[str, list[Any]], Feed]:
    """`texts` names the columns that the graph takes as strings."""
    random, cells, feed = np.random.default_rng(0), {}, {}
    for name, coder in features.coders.items():
        cells[name], feed[name] = _column(coder, name in texts, random)
    return cells, feed


def _column(coder: Coder, as_text: bool, random: np.random.Generator) -> tuple[Any, np.ndarray]:
    if isinstance(coder, ValueCoder):
        mean, deviation = coder.facts["mean"], coder.facts["deviation"]
        numbers = mean + deviation * random.standard_t(2, (_ROWS, len(mean)))
        numbers[random.random(numbers.shape) < 0.1] = np.nan
        numbers = numbers.astype(np.float32) if isinstance(coder, VectorCoder) else numbers[:, 0]
        return numbers.tolist(), numbers
    if isinstance(coder, DateCoder):
        years = coder.vocabularies["year"].values if "year" in coder.vocabularies else []
        year = random.choice([2004, 2100, *(y for y in years if y and int(y) > 2001)], _ROWS)
        moments = (year - 1970).astype("datetime64[Y]") + random.integers(
            366 * 86_400, size=_ROWS
        ).astype("timedelta64[s]")
        moments[::10] = np.datetime64("NaT", "s")
        return moments, (moments - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    pool = np.array(_cells(coder.vocabularies[""], coder.facts.get("knots", []), as_text), object)
    shape = (_ROWS, _ITEMS) if isinstance(coder, ListCoder) else (_ROWS,)
    picks = random.permutation(np.resize(np.arange(len(pool)), np.prod(shape))).reshape(shape)
    picks[0] = 0  # a row with nothing in it
    sent = (
        np.array(["" if c is None else str(c) for c in pool], object)
        if as_text
        else pool.astype(float)
    )
    return pool[picks].tolist(), sent[picks]


def _cells(vocabulary: Vocabulary, knots: list[float], as_text: bool) -> list[Any]:
    """The first is missing."""
    known = _spread([*vocabulary.values, *vocabulary.spelt.values()], _KNOWN)
    words = [*map(str, known), *_UNKNOWN_WORDS] if as_text else []
    if not isinstance(format := vocabulary.format, Number):
        return [None, *words]
    if vocabulary.buckets:
        return [None, *words, 0, -3, 987_654_321]
    edges = np.array(_spread([*knots[:1], *(vocabulary.edges or ())], _EDGES), np.float64)
    near = [edges * (1 + step) for step in (0, 2e-8, -2e-8, 2e-7, -2e-7)]
    numbers = [0.0, -1e15, 1e15, *np.concatenate([*near, (edges[1:] + edges[:-1]) / 2]).tolist()]
    if as_text:  # whole numbers as training spelt them
        return [None, *words, *(int(n) if n.is_integer() else n for n in numbers if abs(n) < 2**53)]
    return [None, *numbers, *(meaning(key, format.decimal) for key in known if key != "")]


def _spread(items: Sequence[Any], most: int) -> list[Any]:
    return [items[n] for n in np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)]


def entries(features: SparseFeatures) -> tuple[str, Feed]:
    """Lines with an entry for each field, of which some are unseen, left out or doubled."""
    random, count = np.random.default_rng(0), len(features.fields)
    by_field = [features.keys[features.field_of == field] for field in range(count)]
    by_field += by_field[:1] * (7 if features.fieldless else 1)
    keys = np.column_stack([random.choice(own, _ROWS // 4) for own in by_field])
    fields, indexes = np.divmod(keys, MAX_INDEX + 1)
    beyond = min(int(indexes.max()) + 1, MAX_INDEX - 9) + random.integers(9, size=keys.shape)
    indexes = np.where(random.random(keys.shape) < 0.1, beyond, indexes)
    indexes[random.random(keys.shape) < [*[0.05] * (len(by_field) - 1), 0.9]] = -1
    indexes[:, 0] = np.where(indexes.max(1) < 0, beyond[:, 0], indexes[:, 0])
    values = random.choice(np.array([1, 1, 0.5, -2], np.float32), keys.shape)
    feed: Feed = {"indexes": indexes, "values": values}
    if features.layout == "libffm":
        feed = {"fields": fields, **feed}
    lines = [
        " ".join(":".join(map(str, entry)) for entry in zip(*row, strict=True) if entry[-2] >= 0)
        for row in zip(*feed.values(), strict=True)
    ]
    return "".join(f"0 {line}\n" for line in lines), feed
