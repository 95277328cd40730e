"""The one way in: any supported input as a `Source`."""

import glob
import os
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any
from urllib.parse import unquote

from iofm_ext.data.read.blocks import Block, Column, Place
from iofm_ext.data.read.frames import Frame, SparseMatrix, as_series, cells_of, library_of
from iofm_ext.data.read.libfm import LibfmFile, looks_like_libfm
from iofm_ext.data.read.source import Request, Source, ahead
from iofm_ext.data.read.text import TextFile
from iofm_ext.data.settings import Reading

_FORMATS = {
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".libfm", ".libsvm", ".svm", ".libffm", ".ffm"), "libfm"),
    ".vw": "vw",
}
# A label, perhaps a weight and a tag, then a namespace or several features after a bar.
_VOWPAL_WABBIT = re.compile(r"(?:(?:[-+.\d]+ ){1,3}[^\s|]*)?\|(?:\S+ | \S+ (?=[^|\s])| \S+:).*")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def open_source(
    data: Any,
    labels: Any = None,
    weights: Any = None,
    groups: Any = None,
    reading: Reading = Reading(),  # noqa: B008
) -> Source:
    """Rows from a file, a folder, a glob, a list of those, a pandas or polars frame, an Arrow
    table, a dict of columns, one row as a dict, a list of dicts, a 2-D array or a sparse matrix.

    `labels`, `weights` and `groups` hold a value for each row, where the data has no such column.
    """
    source: Source
    if isinstance(data, Source):
        source = data
    elif _is_path(data):
        source = Files([data], reading)
    elif isinstance(data, (list, tuple)) and data and all(map(_is_path, data)):
        source = Files(data, reading)
    elif library_of(data.__class__) == "scipy":
        source = SparseMatrix(data)
    else:
        source = Frame(data, reading)
    if labels is None and weights is None and groups is None:
        return source
    given = {"label": labels, "weight": weights, "group": groups}
    return WithRoles(source, {role: cells for role, cells in given.items() if cells is not None})


def _is_path(data: Any) -> bool:
    return isinstance(data, (str, os.PathLike))


def _files_of(pattern: str) -> list[str]:
    """The files that a path, a folder or a glob stands for, in sorted order."""
    if os.path.isfile(pattern):
        return [pattern]
    if os.path.isdir(pattern):
        found = [os.path.join(pattern, name) for name in os.listdir(pattern)]
    elif os.path.exists(pattern):
        raise ValueError(
            f"{pattern} is a pipe or a device, which cannot be read twice: save it as a file"
        )
    else:
        found = glob.glob(pattern, recursive=True)
    named = os.path.basename(pattern).startswith(("_", ".")) and not os.path.isdir(pattern)
    inside = (_files_of(path) for path in sorted(found) if named or _holds_data(path))
    if not (paths := list(dict.fromkeys(path for paths in inside for path in paths))):
        raise FileNotFoundError(
            f"there is no file {'with data in ' * os.path.isdir(pattern)}{pattern}"
        )
    return paths


def _holds_data(path: str) -> bool:
    """Unlike the _SUCCESS, .crc and empty files that Spark leaves beside its parts."""
    name = os.path.basename(path)
    if os.path.isdir(path):
        return ("=" in name or not name.startswith(("_", "."))) and bool(os.listdir(path))
    return not name.startswith(("_", ".")) and os.path.getsize(path) > 0


def partition_cells(path: str) -> dict[str, str]:
    """The cells that folders such as land=de give to every row below them."""
    folders = (name.partition("=") for name in os.path.dirname(path).split(os.sep))
    return {unquote(k): unquote(v).replace(_HIVE_NULL, "") for k, equals, v in folders if equals}


def _format_of(file: TextFile) -> str:
    if file.suffix in _FORMATS:
        return _FORMATS[file.suffix]
    with open(file.path, "rb") as raw:
        if raw.read(4) == b"PAR1":
            return "parquet"
    head = file.head()
    lines = [line for line in head.split("\n", 20)[:20] if line]
    if lines and all(map(_VOWPAL_WABBIT.fullmatch, lines)):
        return "vw"
    return "libfm" if looks_like_libfm(head) else "jsonl" if head.startswith('{"') else "csv"


def _open_file(path: str, reading: Reading, varied: set[str], peers: list[Source]) -> Source:
    file = TextFile(path, reading.encoding)
    format = reading.format or _format_of(file)
    if format == "vw":
        raise ValueError(
            f"{path} holds Vowpal Wabbit lines, which are not supported: save the rows as a table, "
            "or as libffm with a field for each namespace"
        )
    if format == "libfm":
        return LibfmFile(file)

    from iofm_ext.data.read import delimited, table_files  # which import Arrow

    kinds = {"parquet": table_files.ParquetFile, "jsonl": table_files.JsonLinesFile}
    kind: Any = kinds.get(format, delimited.DelimitedFile)
    return kind(file, reading, partition_cells(path), varied, peers)


class Files(Source):
    """Files one after another. Each may have its own format, and its own order of columns."""

    def __init__(self, patterns: Sequence[Any], reading: Reading) -> None:
        paths = [path for pattern in patterns for path in _files_of(os.fspath(pattern))]
        partitions = list(map(partition_cells, paths))
        varied = {
            k for cells in partitions for k in cells if partitions[0].get(k, cells[k]) != cells[k]
        }
        self._files: list[Source] = []
        self._files += (_open_file(path, reading, varied, self._files) for path in paths)

    def estimate_rows(self) -> int:
        return sum(file.estimate_rows() for file in self._files)

    def glance(self) -> Block | None:
        return next(self._files[0].blocks(Request(glance=True)), None)

    def blocks(self, request: Request) -> Iterator[Block]:
        return ahead(self._read(request))

    def _read(self, request: Request) -> Generator[Block, None, None]:
        roles: set[str] = set()
        for file in self._files:
            for block in islice(file.blocks(request), 1 if request.heads else None):
                roles = roles or set(block.roles)
                if roles != set(block.roles):
                    raise ValueError(
                        f"{block.place.origin}: only some rows have a weight or a group"
                    )
                if request.columns is None and block.entries is None:  # the first file sets them
                    request = replace(
                        request,
                        columns=list(block.columns),
                        roles=block.role_names,
                        layouts=[block.layout],
                        named=block.named,
                    )
                yield block


class WithRoles(Source):
    """A source with labels, weights or groups beside it."""

    def __init__(self, source: Source, roles: dict[str, Any]) -> None:
        self._source = source
        self._roles = {role: as_series(cells, f"the {role}s") for role, cells in roles.items()}

    def estimate_rows(self) -> int:
        return len(next(iter(self._roles.values())))

    def glance(self) -> Block | None:
        return self._source.glance()

    def blocks(self, request: Request) -> Iterator[Block]:
        inner = {role: name for role, name in request.roles.items() if role not in self._roles}
        start = 0
        for block in self._source.blocks(replace(request, roles=inner, heads=False)):
            stop = start + block.size
            for role, series in self._roles.items():
                if len(series) < stop:
                    raise ValueError(f"there are {len(series):,} {role}s, but more rows")
                name = getattr(series, "name", None)
                name = name if isinstance(name, str) and name not in block.layout else None
                place = Place(block.place.origin, block.place.first_row, block.place.lines)
                block.roles[role] = Column(name or role, *cells_of(series, start, stop), place)
                block.role_names[role] = name
            start = stop
            yield block
        for role, series in self._roles.items():
            if len(series) != start:
                raise ValueError(f"there are {len(series):,} {role}s, but {start:,} rows")
