"""The graph that coders write to: raw columns in, ids and values out."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from iofm_ext.graph.builder import OWN, Graph, Value
from iofm_ext.graph.calendar import calendar_parts
from iofm_ext.graph.crc import crc32
from iofm_ext.graph.tables import Steps, lookup, stepped

Build = Callable[[Value, list[Any]], Value]  # [batch, n] and each column's argument -> [batch, n]

_MOST_STEPS = 2_000  # more keys load far quicker as a hash table
# Only what a cast can read without overflow, which would fail the whole batch.
_PLAIN = r"[-+]?((\d{1,40}\.?\d{0,40}|\.\d{1,40})([eE][-+]?0*(1?\d?\d|2[0-5]\d))?|\d{1,8}e0*2\d\d)"
_MISSING = {"string": "", "double": "NaN", "float": "NaN", "int64": -1}
_TYPES = {object: "string", np.float64: "double", np.float32: "float", np.int64: "int64"}


class FieldValues(NamedTuple):
    """A field's ids [batch], or its ids and values [batch, n]."""

    ids: Value
    values: Value | None = None
    next_share: Value | None = None  # of single ids: the weight that goes to the id after each


class CellGraph(Graph):
    """Numbers below `rounded_below` count as the nearest float32."""

    field = FieldValues
    lookup = staticmethod(lookup)

    def __init__(self, rounded_below: float) -> None:
        super().__init__()
        self._rounded_below = rounded_below
        self.inputs: dict[str, dict[str, Any]] = {}  # what the file's metadata says of each
        self._infos: list[Any] = []
        self._waiting: dict[Build, list[tuple[Value, Any, Value]]] = defaultdict(list)
        self._refusals: list[Value] = []

    def input(self, name: str, dtype: Any, holds: str, width: int | str | None = None) -> Value:
        if not name or name.startswith(OWN):
            raise NotImplementedError("an input cannot have that name")
        value = Value(self, name, dtype, wide=width is not None)
        shape: list[int | str] = ["batch"] if width is None else ["batch", width]
        kind = _TYPES[dtype]
        self.inputs[name] = {
            "type": kind,
            "shape": shape,
            "missing": _MISSING[kind],
            "holds": holds,
        }
        self._infos.append(value.info(shape))
        return value

    def refuse(self, wrong: Value) -> None:
        """Rows with a cell that cannot be read score NaN, since a graph cannot raise an error."""
        self._refusals.append(wrong.to(np.float32).sum(1) > 0 if wrong.wide else wrong)

    def together(self, build: Build, cells: Value, argument: Any, dtype: Any) -> Value:
        """`build` runs once for all single columns, since one row's time goes by the node."""
        if cells.wide:
            return build(cells.reshape(-1, 1), [argument]).shaped_as(cells)
        result = self.value(dtype)
        self._waiting[build].append((cells, argument, result))
        return result

    def rounded(self, numbers: Value) -> Value:
        small = numbers.op("Abs") < self._rounded_below
        return numbers.unless(small, numbers.to(np.float32).to(np.float64))

    def parsed(self, texts: Value) -> Value:
        """NaN unless a text is a plain number."""
        return texts.where(texts.matches(_PLAIN), "NaN").to(np.float64)

    def without_point_zero(self, texts: Value) -> Value:
        """7.0 as 7."""
        pieces = [self.value(object), self.value(np.int64)]
        self.make(pieces, "StringSplit", [texts.op("StringConcat", ".")], delimiter=".", maxsplit=1)
        return texts.unless(texts.matches(r"-?\d+\.0"), pieces[0].take(0, -1))

    def number_ids(
        self, numbers: Value, known: dict[Any, int], edges: list[float] | None, if_nan: int
    ) -> Value:
        """The id of a `known` number; else of its bin, from 1; else 0."""
        if len(known) > _MOST_STEPS:  # their ids are above the bins'
            found = lookup(self.rounded(numbers), known, -1)
            return found.op("Max", self.number_ids(numbers, {}, edges, if_nan))
        points = np.array(list(known), np.float64)
        starts = np.unique([-np.inf, *(edges or ()), *points, *np.nextafter(points, np.inf)])
        bins = np.searchsorted(edges or [], starts, "right") + (edges is not None)
        ids = np.array(list(map(known.get, starts.tolist(), bins.tolist())))
        steps = Steps(self._lowest_to_reach(starts), ids, if_nan)
        if numbers.wide:
            self.refuse(numbers.op("IsInf"))
        return self.together(_ids if numbers.wide else self._finite_ids, numbers, steps, np.int64)

    def _finite_ids(self, numbers: Value, functions: list[Steps]) -> Value:
        self._refusals.append(numbers.op("IsInf").op("ReduceMax", np.array([1]), keepdims=0))
        return _ids(numbers, functions)

    def _lowest_to_reach(self, bounds: np.ndarray) -> np.ndarray:
        """The lowest numbers that reach them once rounded, which spares the graph the rounding."""
        small = (-self._rounded_below < bounds) & (bounds <= self._rounded_below)
        near = np.where(small, bounds, 0).astype(np.float32)
        above = np.where(near < bounds, np.nextafter(near, np.inf), near)
        middle = (above.astype(np.float64) + np.nextafter(above, -np.inf)) / 2
        lowest = np.where(middle.astype(np.float32) == above, middle, np.nextafter(middle, np.inf))
        return np.where(small, lowest, bounds)

    def share_between(self, numbers: Value, knots: Sequence[float]) -> Value:
        """How far each number is on the way from one knot to the next; 0 outside them."""
        return self.together(self._shares, numbers, knots, np.float32)

    def _shares(self, numbers: Value, knots: list[Sequence[float]]) -> Value:
        most = max(2, *map(len, knots))
        even = np.array([[*own, *[own[-1]] * (most - len(own))] for own in knots], np.float64)
        low, high, numbers = even[:, :-1], even[:, 1:], self.rounded(numbers).unsqueeze(2)
        shares = ((numbers - low) / (high - low)).where((numbers >= low) & (numbers < high), 0)
        return shares.sum(2).to(np.float32)

    def bucket(self, texts: Value, wanted: Value, buckets: int) -> Value:
        """CRC-32 modulo `buckets`, where it is `wanted`."""
        return self.together(_sums, texts.where(wanted, ""), None, np.int64).op("Mod", buckets)

    def calendar_parts(self, numbers: Value, digits: str | None, numeric: bool) -> dict[str, Value]:
        parts, wrong = calendar_parts(numbers, digits, numeric)
        self.refuse(wrong)
        return parts

    def checked(self, scores: Value) -> Value:
        """NaN in the refused rows. No column may be added after this."""
        for build, calls in self._waiting.items():
            cells, arguments, results = zip(*calls, strict=True)
            found = build(self.stack(cells), list(arguments))
            flat = (found.op("Transpose") if len(calls) > 1 else found).reshape(-1)
            self.make(results, "Split", [flat], num_outputs=len(results))
        for wrong in self._refusals:
            scores = scores.unless(wrong, np.nan)
        return scores

    def finished(self, outputs: dict[str, Value]) -> Any:
        """An output whose name a column has gets an underscore after it."""
        named: dict[Value, Sequence[str]] = {}
        for name, value in outputs.items():
            while name in self.inputs:
                name += "_"
            self.make([output := Value(self, name, value.dtype)], "Identity", [value])
            named[output] = ["batch"]
        return self.proto(self._infos, named)


def _ids(numbers: Value, functions: list[Steps]) -> Value:
    return stepped(numbers, functions).to(np.int64)


def _sums(texts: Value, _: list[None]) -> Value:
    return crc32(texts)
