"""A run's checkpoints, and what those of an interrupted one say that it had decided."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from iofm_ext.job.plan import KEYWORDS
from iofm_ext.options import OPTIONS
from iofm_ext.training import checkpoint, storage

STAGES = ("", "-fm", "-refit", "-refit-fm")


def checkpoint_files(stem: storage.PathLike) -> list[Path]:
    """Those of the model and of its FM, and the same two for the refit."""
    return [Path(f"{stem}{stage}") for stage in STAGES]


@dataclass(frozen=True)
class Checkpoints:
    """The release that began a run may have had other defaults than this one."""

    files: dict[str, Path] = field(default_factory=dict)  # by stage
    resume: bool = False
    identities: dict[str, dict[str, Any]] = field(default_factory=dict)  # by stage
    format: int = storage.FORMAT

    @classmethod
    def at(cls, stem: storage.PathLike | None, resume: bool) -> Checkpoints:
        files = {} if stem is None else dict(zip(STAGES, checkpoint_files(stem), strict=True))
        found = {
            s: checkpoint.origin(file) for s, file in files.items() if resume and file.exists()
        }
        oldest = min((format for _, format in found.values()), default=storage.FORMAT)
        return cls(
            files, resume, {stage: identity for stage, (identity, _) in found.items()}, oldest
        )

    def defaults(self, stage: str) -> dict[str, Any]:
        """The values of the options that follow the data."""
        saved = self.identities.get(stage, {})
        names = [name for name, option in OPTIONS.items() if option.by_data and name != "model"]
        keys = {name: f"model {KEYWORDS[name]}" if name in KEYWORDS else name for name in names}
        return {name: saved[key] for name, key in keys.items() if key in saved}
