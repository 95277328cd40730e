"""`iofm predict`."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

from iofm_ext.cli.files import OTHER_FORMATS, as_cell, check_outputs, text_output
from iofm_ext.cli.scoring import open_inputs, report_class, report_unknown
from iofm_ext.training.metrics import Floats
from iofm_ext.training.storage import atomic_path

Scored = Iterator[tuple[dict[str, Any], Floats]]  # the kept columns as Arrow arrays, and the scores


def run(arguments: Namespace) -> None:
    out, names = arguments.out, list(dict.fromkeys(arguments.keep))
    if "score" in names:
        raise ValueError("cannot keep a column called 'score' beside the scores")
    suffix = os.path.splitext(out or "")[1].lower()
    if suffix in OTHER_FORMATS:
        raise ValueError(f"cannot write {suffix} files: end the name with .csv, .tsv or .parquet")
    check_outputs([out], [arguments.model, *arguments.files])
    predictor, source, tally = open_inputs(arguments)

    def scored() -> Scored:
        for rows, kept in predictor.encoder.stream_with(source, names):
            tally.add(rows)
            yield kept, predictor.finish(predictor.raw_scores(rows))

    if suffix in (".parquet", ".pq"):
        _write_parquet(out, names, scored())
    else:
        # Nine digits hold a float32. A regression's labels may lie far from 0, and need all.
        number = "%r" if predictor.task == "regression" else "%.9g"
        _write_csv(out, names, scored(), number, "\t" if suffix == ".tsv" else ",")
    report_class(predictor)
    report_unknown(tally)


def _write_csv(path: str | None, names: list[str], blocks: Scored, number: str, mark: str) -> None:
    line = f"%s{mark}" * len(names) + number + "\n"
    # Held back, so that a file that cannot be read prints nothing.
    header = mark.join([*map(as_cell, names), "score\n"])
    with text_output(path) as file:
        for kept, scores in blocks:
            columns = [map(as_cell, kept[name].to_pylist()) for name in names]
            file.write(
                header + "".join(map(line.__mod__, zip(*columns, scores.tolist(), strict=True)))
            )
            header = ""
        file.write(header)


def _write_parquet(path: str, names: list[str], blocks: Scored) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    with atomic_path(path) as scratch, open(scratch, "wb") as file, ExitStack() as stack:

        def opened(types: list[Any]) -> Any:
            kinds = [pa.string() if pa.types.is_null(kind) else kind for kind in types]
            schema = pa.schema([*zip(names, kinds, strict=True), ("score", pa.float64())])
            return stack.enter_context(parquet.ParquetWriter(file, schema))

        writer = None
        for kept, scores in blocks:
            writer = writer or opened([kept[name].type for name in names])
            kinds = zip(names, writer.schema.types, strict=False)
            cells = {name: _cast(name, kept[name], kind) for name, kind in kinds}
            writer.write_table(pa.table(cells | {"score": scores}))
        if writer is None:
            opened([pa.string()] * len(names))


def _cast(name: str, cells: Any, kind: Any) -> Any:
    import pyarrow as pa

    texts = (pa.string(), pa.large_string())
    if cells.type not in texts or kind in texts:  # or 007 would become the number 7
        with suppress(pa.ArrowException):
            return cells.cast(kind)
    other = "text" if cells.type in texts else cells.type
    raise ValueError(f"column {name!r} is {kind} in some rows and {other} in others: write CSV")
