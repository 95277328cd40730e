"""Named sets of options. Each is a JSON file in this folder."""

import json
import os
from pathlib import Path
from typing import Any

from iofm_ext.options import MONITORS, OPTIONS, stated

_FOLDER = Path(__file__).parent
_TASK_OPTIONS = ["monitor", *(name for name, o in OPTIONS.items() if o.tasks != tuple(MONITORS))]


def names() -> list[str]:
    return sorted(file.stem for file in _FOLDER.glob("*.json"))


def locate(preset: str | os.PathLike[str]) -> Path:
    """The file of a built-in preset, or of the user's own."""
    path = _FOLDER / f"{preset}.json" if preset in names() else Path(preset)
    if not path.is_file():
        raise ValueError(
            f"there is no preset {str(preset)!r}: name one of {', '.join(names())}, or a JSON file"
        )
    return path


def load(preset: str | os.PathLike[str], task: str | None = None) -> dict[str, Any]:
    """A preset's options. For another `task` than its own, without those that depend on it."""
    try:
        options = json.loads(locate(preset).read_bytes())
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"preset {preset} is not JSON: {error}") from None
    if not isinstance(options, dict) or "preset" in options:
        raise ValueError(f"preset {preset} must be one JSON object of options, without `preset`")
    options.pop("description", None)
    if task is not None and options.get("task", task) != task:
        options = {name: value for name, value in options.items() if name not in _TASK_OPTIONS}
    return stated(options, f"preset {preset}")
