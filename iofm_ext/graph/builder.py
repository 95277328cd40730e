"""ONNX nodes written as expressions. Only those that an output needs reach the file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partialmethod
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 20
_ML_OPSET = 5
_ML_OPS = ("LabelEncoder", "TreeEnsemble")
_PREDICATES = ("Equal", "Less", "Greater", "GreaterOrEqual", "IsNaN", "IsInf", "RegexFullMatch")
OWN = "\t"  # starts the graph's own names, and no column's: those are trimmed


def tensor(array: Any, name: str = "") -> onnx.TensorProto:
    """Text may be given as bytes."""
    array = np.asarray(array)
    if array.dtype.kind not in "OU":
        return numpy_helper.from_array(array, name)
    texts = (t if isinstance(t, bytes) else t.encode(errors="surrogatepass") for t in array.flat)
    return onnx.TensorProto(
        name=name, dims=array.shape, data_type=onnx.TensorProto.STRING, string_data=texts
    )


@dataclass(eq=False)
class Source:
    """What makes some values."""

    needs: Sequence[Value] = ()
    nodes: Sequence[onnx.NodeProto] = ()
    constants: Sequence[onnx.TensorProto] = ()


@dataclass(eq=False)
class Value:
    """A tensor in a graph. Text has the dtype `object`."""

    graph: Graph
    name: str
    dtype: Any
    wide: bool = False  # [batch, n] rather than [batch]
    source: Source = field(default_factory=Source)

    def op(self, kind: str, *others: Any, **attributes: Any) -> Value:
        return self.graph.op(kind, self, *others, **attributes)

    def _with(self, kind: str, other: Any) -> Value:
        return self.op(kind, other)

    __add__ = partialmethod(_with, "Add")
    __sub__ = partialmethod(_with, "Sub")
    __mul__ = partialmethod(_with, "Mul")
    __truediv__ = partialmethod(_with, "Div")
    __matmul__ = partialmethod(_with, "MatMul")
    __lt__ = partialmethod(_with, "Less")
    __gt__ = partialmethod(_with, "Greater")
    __ge__ = partialmethod(_with, "GreaterOrEqual")
    __and__ = partialmethod(_with, "And")
    __or__ = partialmethod(_with, "Or")
    equals = partialmethod(_with, "Equal")

    def __invert__(self) -> Value:
        return self.op("Not")

    def __floordiv__(self, divisor: Value | float) -> Value:
        return (self / divisor).op("Floor")

    def __mod__(self, divisor: float) -> Value:
        return self - self // divisor * divisor

    @property
    def is_text(self) -> bool:
        return self.dtype is object

    def to(self, dtype: Any) -> Value:
        return self if dtype is self.dtype else self.op("Cast", to=_code(dtype), dtype=dtype)

    def where(self, condition: Value, other: Any) -> Value:
        """Itself where the condition holds, as in torch."""
        return self.graph.op("Where", condition, self, other, dtype=self.dtype)

    def unless(self, condition: Value, other: Any) -> Value:
        return self.graph.op("Where", condition, other, self, dtype=self.dtype)

    def reshape(self, *shape: int) -> Value:
        return self.op("Reshape", np.array(shape))

    def shaped_as(self, other: Value) -> Value:
        return self.op("Reshape", other.op("Shape", dtype=np.int64), allowzero=1)

    def unsqueeze(self, axis: int) -> Value:
        return self.op("Unsqueeze", np.array([axis]))

    def widened(self) -> Value:
        """[batch] as [batch, 1]."""
        return replace(self.unsqueeze(1), wide=True)

    def sum(self, axis: int, keep: bool = False) -> Value:
        return self.op("ReduceSum", np.array([axis]), keepdims=int(keep))

    def highest(self, axis: int) -> Value:
        """Of ids, along an axis that stays; -1 if there are none."""
        return self.op("ReduceMax", np.array([axis])).op("Max", -1)

    def take(self, index: Any, axis: int = 0) -> Value:
        return self.op("Gather", index if isinstance(index, Value) else np.array(index), axis=axis)

    def matches(self, pattern: str) -> Value:
        return self.op("RegexFullMatch", pattern=pattern)

    def info(self, shape: Sequence[int | str | None]) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.name, _code(self.dtype), shape)


class Graph:
    def __init__(self) -> None:
        self._numbers = count()

    def value(self, dtype: Any, wide: bool = False) -> Value:
        """One that nothing makes yet."""
        return Value(self, f"{OWN}{next(self._numbers)}", dtype, wide)

    def constant(self, array: Any, dtype: Any = None) -> Value:
        array = np.asarray(array, dtype)
        value = self.value(object if array.dtype.kind in "OU" else array.dtype.type)
        value.source = Source(constants=[tensor(array, value.name)])
        return value

    def op(self, kind: str, *inputs: Any, dtype: Any = None, **attributes: Any) -> Value:
        """The result has the first input's type unless told, and Python's scalars take it too."""
        dtype = dtype or inputs[0].dtype
        given = [
            x if isinstance(x, Value) else self.constant(x, getattr(x, "dtype", dtype))
            for x in inputs
        ]
        result = self.value(np.bool_ if kind in _PREDICATES else dtype, any(x.wide for x in given))
        self.make([result], kind, given, **attributes)
        return result

    def make(
        self, outputs: Sequence[Value], kind: str, inputs: Sequence[Value], **attributes: Any
    ) -> None:
        names = [value.name for value in inputs], [value.name for value in outputs]
        domain = "ai.onnx.ml" if kind in _ML_OPS else None
        source = Source(inputs, [helper.make_node(kind, *names, domain=domain, **attributes)])
        for output in outputs:
            output.source = source

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        return values[0] if len(values) == 1 else self.op("Concat", *values, axis=axis)

    def stack(self, columns: Sequence[Value]) -> Value:
        """[batch, n], in three nodes however many there are."""
        if len(columns) == 1:
            return columns[0].unsqueeze(1)
        return self.concat(columns, 0).reshape(len(columns), -1).op("Transpose")

    def inline(self, other: onnx.GraphProto, inputs: Sequence[Value], dtype: Any) -> Value:
        """The first output of another graph."""
        other = onnx.compose.add_prefix_graph(other, self.value(dtype).name + "/")
        ties = [
            helper.make_node("Identity", [ours.name], [theirs.name])
            for ours, theirs in zip(inputs, other.input, strict=True)
        ]
        source = Source(inputs, [*ties, *other.node], other.initializer)
        return Value(self, other.output[0].name, dtype, source=source)

    def proto(
        self, inputs: Sequence[onnx.ValueInfoProto], outputs: dict[Value, Sequence[Any]]
    ) -> onnx.GraphProto:
        """`outputs` gives each one's shape."""
        seen: set[Source] = set()

        def in_order(values: Sequence[Value]) -> Iterator[Source]:
            for source in (value.source for value in values):
                if source not in seen:
                    seen.add(source)
                    yield from in_order(source.needs)
                    yield source

        sources = list(in_order(list(outputs)))
        return helper.make_graph(
            [node for source in sources for node in source.nodes],
            "iofm",
            inputs,
            [value.info(shape) for value, shape in outputs.items()],
            [constant for source in sources for constant in source.constants],
        )


def model_of(graph: onnx.GraphProto, metadata: dict[str, str]) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid("ai.onnx.ml", _ML_OPSET)]
    model = helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="iofm_ext")
    helper.set_model_props(model, metadata)
    return model


def _code(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
