"""The file from which an interrupted run continues."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from iofm_ext.options import MONITORS, TrainSettings, declared_in
from iofm_ext.training import distributed, storage

_KIND = "checkpoint"
_SECONDS_BETWEEN = 30.0
_WORK_PER_WRITE = 20  # Writing takes at most one part in this many of a run's time.

# The settings that decide the result. The device is not among them: a run may move.
DECIDING = [name for name in declared_in(TrainSettings) if name not in ("device", "cuda_graph")]

Sections = Mapping[str, Mapping[str, Tensor]]


def origin(path: Path) -> tuple[dict[str, Any], int]:
    """A checkpoint's identity, and the format that its run began with."""
    document = _load(path)[1]
    return document["identity"], document["first_format"]


def _load(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors, document = storage.load(path, _KIND, storage.FORMAT)
    # An option that is newer than the file had its default then.
    saved = document["identity"]
    saved |= {name: getattr(TrainSettings, name) for name in DECIDING if name not in saved}
    return tensors, {"first_format": storage.version_of(path, _KIND)} | document


class Checkpoint:
    """A run's state on disk. `identity` is the JSON that a resumed run must share with it."""

    def __init__(self, path: storage.PathLike, identity: dict[str, Any]) -> None:
        self._path = Path(path)
        self._identity = json.loads(json.dumps(identity))
        self._first_format = storage.FORMAT
        self._written_at = time.monotonic()
        self._write_seconds: float | None = None
        if distributed.is_writer():
            storage.remove_partial_writes(path)

    def is_due(self, at_check: bool) -> bool:
        """The first comes at once, so that a folder that cannot be written fails the run early."""
        if self._write_seconds is None:
            return True
        wait = max(_WORK_PER_WRITE * self._write_seconds, 0.0 if at_check else _SECONDS_BETWEEN)
        return time.monotonic() - self._written_at >= wait

    def write(self, sections: Sections, progress: dict[str, Any]) -> None:
        began = time.monotonic()
        tensors = {
            f"{section}/{name}": tensor
            for section, named in sections.items()
            for name, tensor in named.items()
        }
        document = {
            "identity": self._identity,
            "first_format": self._first_format,
            "progress": progress,
        }
        storage.save(self._path, _KIND, storage.FORMAT, tensors, document)
        self._written_at = time.monotonic()
        self._write_seconds = self._written_at - began

    def read(self) -> tuple[Sections, dict[str, Any]] | None:
        """What `write` was given, or None if there is no checkpoint."""
        tensors: dict[str, Tensor] = {}
        document = None
        if self._path.exists():
            tensors, document = _load(self._path)
        if not distributed.all_agree(document):
            raise ValueError(
                f"the processes see different checkpoints at {self._path}: "
                "copy the first host's to the others, or use a shared folder"
            )
        if document is None:
            return None
        self._check_identity(document["identity"])
        self._first_format = document["first_format"]
        sections: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            section, name = key.split("/", 1)
            sections.setdefault(section, {})[name] = tensor
        return sections, document["progress"]

    def _check_identity(self, saved: dict[str, Any]) -> None:
        if saved.get("task") in MONITORS and not saved.get("monitor"):  # as format 1 has it
            saved["monitor"] = MONITORS[saved["task"]][0]
        changes = [
            f"{name} was {saved.get(name)!r:.60}, now {self._identity.get(name)!r:.60}"
            for name in {**saved, **self._identity}
            if saved.get(name) != self._identity.get(name)
        ]
        if changes:
            raise ValueError(
                f"{self._path} is the checkpoint of a run with other data or settings "
                f"({'; '.join(changes[:3])}): leave out resume to start afresh"
            )
