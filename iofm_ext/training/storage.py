"""Atomic writes, and the checksummed safetensors container behind model files and checkpoints."""

import glob
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO

import safetensors
import safetensors.torch
import torch

from iofm_ext.training.access import Readers

PathLike = str | os.PathLike[str]

FORMAT = 2  # of model files and checkpoints alike

# The stamp is the only safetensors metadata, so it comes first in the file. Its digest covers
# every other byte. The JSON document is a byte tensor, because the header's size is limited.
_STAMP = re.compile(rb'"iofm_ext":"([a-z]+) (\d+) sha256=([0-9a-f]{64})"')
_STAMP_WITHIN = 256
_DOCUMENT = "__json__"
_PARTIAL = ".partial"
_EVERYONE = Readers()


def is_stream(path: PathLike) -> bool:
    """Whether it is a pipe, a device or an open descriptor, which must not be replaced."""
    return _descriptor(path) is not None or (os.path.exists(path) and not os.path.isfile(path))


def open_stream(path: PathLike, mode: str, **text: Any) -> IO[Any]:
    """Opening /dev/stdout by name would start a redirected file afresh."""
    descriptor = _descriptor(path)
    return open(path if descriptor is None else os.dup(descriptor), mode, **text)


def _descriptor(path: PathLike) -> int | None:
    name = os.path.abspath(path)
    if found := re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", name):
        return int(found[1])
    if os.path.islink(name) and os.path.exists(name):  # as /dev/stdout is; a loop does not exist
        return _descriptor(os.path.join(os.path.dirname(name), os.readlink(name)))
    return None


@contextmanager
def atomic_path(path: PathLike, readers: Readers = _EVERYONE) -> Iterator[Path]:
    """Yield a scratch path to write, which replaces `path` only if the block ends normally.

    A stream is sent its contents instead.
    """
    if is_stream(path):
        with open_stream(path, "wb") as stream, tempfile.TemporaryDirectory() as folder:
            yield (scratch := Path(folder, Path(path).name))
            with open(scratch, "rb") as written:
                shutil.copyfileobj(written, stream)
        return
    target = Path(path).resolve()
    try:
        folder = tempfile.mkdtemp(_PARTIAL, f".{target.name}.", target.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        scratch = Path(folder, target.name)
        scratch.touch()
        mode = (target if target.exists() else scratch).stat().st_mode
        yield scratch
        _flush(scratch, os.O_RDWR)
        scratch.chmod(readers.narrowed(mode, scratch.stat().st_gid, target))
        os.replace(scratch, target)
        if os.name == "posix":
            _flush(target.parent, os.O_RDONLY)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_partial_writes(path: PathLike) -> None:
    """Delete the scratch files that a killed writer of `path` left behind."""
    target = Path(path).resolve()
    for folder in target.parent.glob(f".{glob.escape(target.name)}.{'[!.]' * 8}{_PARTIAL}"):
        shutil.rmtree(folder, ignore_errors=True)


def save(
    path: PathLike,
    kind: str,
    version: int,
    tensors: Mapping[str, torch.Tensor],
    document: Any,
    readers: Readers = _EVERYONE,
) -> None:
    """Write tensors and a JSON document atomically. `kind` is one lower-case word."""
    contents = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = bytearray(json.dumps(document).encode())
    contents[_DOCUMENT] = torch.frombuffer(text, dtype=torch.uint8)
    metadata = {"iofm_ext": f"{kind} {version} sha256={'0' * 64}"}
    with atomic_path(path, readers) as scratch:
        try:
            safetensors.torch.save_file(contents, scratch, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        with open(scratch, "r+b") as file:
            stamp = _find_stamp(file, path, kind)
            digest = _digest(file, stamp)
            file.seek(stamp.start(3))
            file.write(digest)


def load(path: PathLike, kind: str, version: int) -> tuple[dict[str, torch.Tensor], Any]:
    """Read what `save` wrote, onto the CPU. `version` is the newest that the caller understands."""
    with open(path, "rb") as file:
        stamp = _find_stamp(file, path, kind)
        if _digest(file, stamp) != stamp[3]:
            raise ValueError(f"{path} is damaged: its checksum does not match")
    if stamp[1].decode() != kind:
        raise ValueError(f"{path} is a {stamp[1].decode()} file, not a {kind} file")
    if int(stamp[2]) > version:
        raise ValueError(
            f"{path} has a newer format ({int(stamp[2])}) than this iofm_ext reads ({version}): "
            "upgrade iofm_ext"
        )
    # Copies, because safetensors maps the file, which someone may later overwrite in place.
    tensors = {name: mapped.clone() for name, mapped in safetensors.torch.load_file(path).items()}
    return tensors, json.loads(tensors.pop(_DOCUMENT).numpy().tobytes())


def version_of(path: PathLike, kind: str) -> int:
    with open(path, "rb") as file:
        return int(_find_stamp(file, path, kind)[2])


def _find_stamp(file: BinaryIO, path: PathLike, kind: str) -> re.Match[bytes]:
    stamp = _STAMP.search(file.read(_STAMP_WITHIN))
    if stamp is None:
        raise ValueError(f"{path} is not an iofm_ext {kind} file, or it is damaged")
    return stamp


def _digest(file: BinaryIO, stamp: re.Match[bytes]) -> bytes:
    digest = hashlib.sha256(stamp.string[: stamp.start(3)])
    file.seek(stamp.end(3))
    while block := file.read(1 << 20):
        digest.update(block)
    return digest.hexdigest().encode()


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
