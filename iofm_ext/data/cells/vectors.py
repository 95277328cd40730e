"""Cells that hold a fixed number of numbers, such as the embedding of a text."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from iofm_ext.data.read.blocks import Column
from iofm_ext.data.spelling import MISSING, SEQUENCES, meaning

_PUNCTUATION = str.maketrans("[](){},;|^", " " * 10)


def numbers_in(cell: Any) -> np.ndarray | None:
    """The numbers of a list, or of text that prints one; None if it holds anything else."""
    if isinstance(cell, str):
        cell = cell.translate(_PUNCTUATION).replace("null", "nan").split()
    try:
        numbers = np.asarray(cell, np.float64)
    except (TypeError, ValueError, OverflowError):
        return None
    return numbers if numbers.ndim == 1 else None


@dataclass(frozen=True)
class Vector:
    length: int

    def matrix(self, column: Column) -> np.ndarray:
        """float32 [values, length], NaN where a cell or one of its numbers is missing."""
        shape, matrix = (len(column.values), self.length), np.empty(0)
        with np.errstate(over="ignore"):
            if not any(isinstance(cell, str) for cell in column.values):
                with suppress(TypeError, ValueError, OverflowError):  # a cell is missing, or wrong
                    matrix = np.array(column.values, np.float32)
            if matrix.shape != shape:
                matrix = np.empty(shape, np.float32)
                for position in range(len(matrix)):
                    matrix[position] = self._numbers(column, position)
        if (infinite := np.isinf(matrix).any(1)).any():
            raise column.error(int(infinite.argmax()), "holds a number too large for float32")
        return matrix

    def _numbers(self, column: Column, position: int) -> np.ndarray | float:
        numbers = numbers_in(cell := column.values[position])
        if numbers is not None and len(numbers) == self.length:
            return numbers
        if len(cell) if isinstance(cell, SEQUENCES) else meaning(cell) not in (MISSING, "[]"):
            raise column.error(position, f"is not a vector of {self.length} numbers")
        return np.nan
