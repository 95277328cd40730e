"""Building ONNX graphs that read raw cells. It imports onnx, so only an export imports it."""

from iofm_ext.graph.builder import Value
from iofm_ext.graph.cells import CellGraph, FieldValues

__all__ = ["CellGraph", "FieldValues", "Value"]
