"""Who may read the files that a model came from, and so the files that hold its vocabulary."""

from __future__ import annotations

import glob
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


def named_files(data: Any) -> Iterator[Path]:
    """The files of a path, a glob, a folder or a list of those. Data in memory has none."""
    if isinstance(data, list | tuple) and data and isinstance(data[0], str | os.PathLike):
        for each in data:
            yield from named_files(each)
    elif isinstance(data, str | os.PathLike):
        pattern = os.fspath(data)
        found = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
        for path in map(Path, found):
            yield from filter(Path.is_file, path.rglob("*") if path.is_dir() else [path])


@dataclass(frozen=True)
class Readers:
    """Those beside the owner."""

    everyone: bool = True
    group: int | None = None  # if not everyone

    @classmethod
    def of(cls, *data: Any) -> Readers:
        """Those who can read all the files that `data` names."""
        readers = cls()
        for status in (path.stat() for each in data for path in named_files(each)):
            group = status.st_gid if status.st_mode & stat.S_IRGRP else None
            readers &= cls(bool(status.st_mode & stat.S_IROTH), group)
        return readers

    def __and__(self, other: Readers) -> Readers:
        if self.everyone or other.everyone:
            return other if self.everyone else self
        return self if self == other else Readers(False)

    def narrowed(self, mode: int, group: int) -> int:
        """The mode of a file of that group, without the rights of anybody else."""
        if self.everyone:
            return mode
        return mode & ~stat.S_IRWXO & ~(0 if group == self.group else stat.S_IRWXG)
