"""Checks on the paths that a command will write, and text output."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from iofm_ext.training.access import named_files
from iofm_ext.training.storage import PathLike, atomic_path, is_stream, open_stream

OTHER_FORMATS = (".gz", ".bz2", ".xz", ".zst", ".zip", ".json", ".jsonl", ".xlsx", ".feather")
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')  # a spreadsheet may part cells at ; and tabs too
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")


def check_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[PathLike | None]) -> None:
    """Before any work: refuse an output that is an input, another output, or cannot be written."""
    read = [path for given in inputs for path in named_files(given)]
    taken = set()
    for output in (path for path in outputs if path is not None):
        target = Path(output).resolve()
        if target.is_dir():
            raise ValueError(f"cannot write {output}: it is a folder")
        if target.exists() and any(map(target.samefile, read)):
            raise ValueError(f"{output} is an input, and would be overwritten: choose another name")
        if is_stream(output):
            continue
        if not target.parent.is_dir():
            raise ValueError(f"cannot write {output}: there is no folder {target.parent}")
        if not os.access(target.parent, os.W_OK):
            raise ValueError(f"cannot write {output}: {target.parent} is read-only")
        if target in taken:
            raise ValueError(f"{output} is named for two outputs")
        taken.add(target)


@contextmanager
def text_output(path: PathLike | None) -> Iterator[IO[str]]:
    """A file that appears only once it is whole, or a stream such as standard output."""
    if path is None or path == "-":
        yield sys.stdout
    elif is_stream(path):
        with open_stream(path, "w", encoding="utf-8", newline="") as file:
            yield file
    else:
        with atomic_path(path) as scratch, open(scratch, "w", encoding="utf-8", newline="") as file:
            yield file


def as_cell(value: Any) -> str:
    text = "" if value is None else str(value)
    if text.isalnum():
        return text
    text = as_text(text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def as_text(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the user's text as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
