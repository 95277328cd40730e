"""Arrow arrays as the values and codes of a column."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from iofm_ext.data.limits import MAX_VECTOR_LENGTH
from iofm_ext.data.read.blocks import Cells, factorised


def arrow_cells(array: pa.Array | pa.ChunkedArray) -> Cells:
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if pa.types.is_dictionary(array.type):
        values = array.dictionary
        if pa.types.is_string_view(values.type):  # as polars has them; Arrow cannot take from it
            values = values.cast(pa.large_string())
        array = values.take(array.indices)
    if isinstance(array, pa.ExtensionArray):  # such as a UUID, or a tensor that holds a vector
        if isinstance(array, pa.UuidArray):
            return factorised(array.to_pylist())
        array = array.storage
    if isinstance(array, (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)):
        if (pc.max(pc.list_value_length(array)).as_py() or 0) > MAX_VECTOR_LENGTH:
            array = pc.list_slice(array, 0, MAX_VECTOR_LENGTH + 1)  # enough to be refused
        if pa.types.is_floating(array.type.value_type):  # no object for each number
            return list(array.to_numpy(zero_copy_only=False)), None
    if pa.types.is_nested(array.type) or pa.types.is_null(array.type):
        return array.to_pylist(), None
    if pa.types.is_timestamp(array.type):  # in UTC, and without a Python object for each
        array = array.cast(pa.timestamp("s"), safe=False).cast(pa.string())
    if pa.types.is_duration(array.type):
        per_second = 1000.0 ** ["s", "ms", "us", "ns"].index(array.type.unit)
        counts = array.cast(pa.int64()).cast(pa.float64(), safe=False).fill_null(float("nan"))
        return factorised(np.divide(np.from_dlpack(counts), per_second))
    if pa.types.is_floating(array.type):
        array = array.cast(pa.float64()).fill_null(float("nan"))
        return factorised(np.from_dlpack(array))
    encoded = array.dictionary_encode(null_encoding="encode")
    # Unlike to_numpy, DLPack does not import pandas.
    return encoded.dictionary.to_pylist(), np.from_dlpack(encoded.indices)
