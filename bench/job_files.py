"""One generated Criteo-like log, written in each of the forms that xLearn reads."""

import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from iofm_ext.data.synthetic import CRITEO_CARDINALITIES, CRITEO_COUNTS, write_criteo_like

HASHED_IDS = 2**18
FORMS = {
    "tsv": "the raw log, which only we can read",
    "libsvm": "no fields; counts are bucketed, ids hashed, and empty cells left out",
    "libffm": "the same with fields",
    "values": "libffm in which each count is one feature with a real value",
    "csv": "the counts alone, as xLearn's CSV holds nothing but numbers",
}


def log_file(folder: Path, form: str, rows: int, seed: int) -> Path:
    """Written if `folder` does not hold it yet."""
    path = folder / f"log-{rows}-{seed}.{form}"
    if path.exists():
        return path
    partial = folder / f"{path.name}.partial"
    if form == "tsv":
        write_criteo_like(partial, rows, seed)
    else:
        with partial.open("w") as file:
            for batch in _batches(log_file(folder, "tsv", rows, seed)):
                file.writelines(f"{line}\n" for line in _lines(batch.columns, form).to_pylist())
    return partial.replace(path)


def _batches(path: Path) -> csv.CSVStreamingReader:
    types = [pa.int64()] * (1 + CRITEO_COUNTS) + [pa.string()] * len(CRITEO_CARDINALITIES)
    named = {str(number): kind for number, kind in enumerate(types)}
    return csv.open_csv(
        path,
        csv.ReadOptions(column_names=list(named), block_size=1 << 24),
        csv.ParseOptions(delimiter="\t"),
        csv.ConvertOptions(column_types=named, strings_can_be_null=True),
    )


def _lines(columns: list[pa.Array], form: str) -> pa.Array:
    label, *features = columns
    if form == "csv":
        features, separator = [count.fill_null(0) for count in features[:CRITEO_COUNTS]], ","
    else:
        separator = " "
    cells = [_cells(column, field, form) for field, column in enumerate(features)]
    return pc.binary_join_element_wise(
        label.cast(pa.string()), *cells, separator, null_handling="skip"
    )


def _cells(column: pa.Array, field: int, form: str) -> pa.Array:
    coded = column.dictionary_encode()
    texts = [_cell(value, field, form) for value in coded.dictionary.to_pylist()]
    return pa.array(texts, pa.string()).take(coded.indices)


def _cell(value: int | str, field: int, form: str) -> str:
    if isinstance(value, int):
        size = np.log1p(value)
        if form in ("csv", "values"):
            return f"{size / 10:.4f}" if form == "csv" else f"{field}:{field}:{size / 10:.4f}"
        value = int(size**2)
    entry = f"{zlib.crc32(f'{field} {value}'.encode()) % HASHED_IDS}:1"
    return entry if form == "libsvm" else f"{field}:{entry}"
