"""Text files. The suffix says how one is compressed, and the user how it is encoded."""

import bz2
import gzip
import io
import lzma
import os
import zipfile
import zlib
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

from iofm_ext.data.limits import MAX_LINE_BYTES

_HEAD_BYTES = 2**16
_CHUNK_BYTES = 2**20
_USUAL_COMPRESSION = 4


def _open_zip(path: str) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
        if len(names) != 1:
            raise ValueError(f"{path} holds {len(names)} files, not one: unpack it")
        return archive.open(names[0])


def _open_zstd(path: str) -> Any:
    import pyarrow as pa

    return pa.input_stream(path, compression="zstd")


_UNPACKERS: dict[str, Callable[[str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zip,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}
_DAMAGE = (EOFError, OSError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


class TextFile:
    def __init__(self, path: str, encoding: str | None = None) -> None:
        self.path, self._encoding = path, encoding or "UTF-8"
        stem, last = os.path.splitext(path.lower())
        self._packing = last if last in _UNPACKERS else None
        self.suffix = os.path.splitext(stem)[1] if self._packing else last

    def chunks(self, size: int | None = None) -> Generator[str, None, None]:
        """Runs of whole lines, with no byte-order mark and every line end as a line feed."""
        path, size = self.path, size or _CHUNK_BYTES
        try:
            raw = _UNPACKERS[self._packing](path) if self._packing else open(path, "rb")  # noqa: SIM115
            with io.TextIOWrapper(raw, self._encoding) as file:
                while text := file.read(size):
                    rest = file.readline(MAX_LINE_BYTES)
                    if len(text) - text.rfind("\n") + len(rest) > MAX_LINE_BYTES:
                        raise ValueError(
                            f"{path} has a line of more than {MAX_LINE_BYTES:,} characters"
                        )
                    yield (text + rest).removeprefix("\ufeff")
        except UnicodeError:
            raise ValueError(
                f"{path} is not {self._encoding} text: set encoding to its own, such as cp1252 or "
                f"utf-16. If it is compressed, end its name with one of {', '.join(_UNPACKERS)}"
            ) from None
        except _DAMAGE as error:
            if not self._packing or getattr(error, "errno", None):
                raise
            raise ValueError(f"{path} is a damaged {self._packing} file: {error}") from None

    def head(self, size: int = _HEAD_BYTES) -> str:
        with closing(self.chunks(size)) as chunks:
            return next(chunks, "")

    def estimate_lines(self) -> int:
        head = self.head(_CHUNK_BYTES)
        lines = head.count("\n") + (not head.endswith("\n"))
        if len(head) < _CHUNK_BYTES - 1:
            return lines
        size = os.path.getsize(self.path) * (_USUAL_COMPRESSION if self._packing else 1)
        return max(size * lines // len(head), lines)
