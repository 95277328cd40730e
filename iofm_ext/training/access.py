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
    """Those who get past every lock. A lock is a file or folder that is closed to some users,
    with the group that it lets in beside its owner, if any."""

    locks: frozenset[tuple[Path, int | None]] = frozenset()

    @classmethod
    def of(cls, *data: Any) -> Readers:
        """Those who can read all the files that `data` names."""
        files = {path.resolve() for each in data for path in named_files(each)}
        folders = {folder for file in files for folder in file.parents}
        locks = set()
        for paths, by_group, by_others in (
            (files, stat.S_IRGRP, stat.S_IROTH),
            (folders, stat.S_IXGRP, stat.S_IXOTH),
        ):
            for path in paths:
                if not (status := path.stat()).st_mode & by_others:
                    locks.add((path, status.st_gid if status.st_mode & by_group else None))
        return cls(frozenset(locks))

    def __and__(self, other: Readers) -> Readers:
        return Readers(self.locks | other.locks)

    def narrowed(self, mode: int, group: int, file: Path) -> int:
        """A mode for a `file` of that group which lets nobody else in. A folder that it shares
        with the data protects both."""
        for path, admitted in self.locks:
            if path not in file.parents:
                mode &= ~stat.S_IRWXO & ~(0 if group == admitted else stat.S_IRWXG)
        return mode
