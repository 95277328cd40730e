"""The heat map and the learning curves. They need the `plot` extra, and no display."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from iofm_ext.extras import require
from iofm_ext.training import History
from iofm_ext.training.metrics import Floats
from iofm_ext.training.storage import PathLike, atomic_path

_LONGEST_NAME = 32
_MOST_FIELDS = 60


def check_format(path: PathLike) -> None:
    """Refuse, before any work, a picture that could not be drawn."""
    known = require("matplotlib.backend_bases", "plot").FigureCanvasBase.get_supported_filetypes()
    if _format(path) not in known:
        raise ValueError(f"cannot draw {path}: its suffix must be one of {', '.join(known)}")


def _format(path: PathLike) -> str:
    return Path(path).suffix[1:].lower() or "png"


@contextmanager
def _figure(width: float, height: float, path: PathLike | None) -> Iterator[Any]:
    figure = require("matplotlib.figure", "plot").Figure((width, height), layout="constrained")
    yield figure
    if path is not None:
        with atomic_path(path) as scratch:
            figure.savefig(scratch, format=_format(path), dpi=150)


def heat_map(fields: Sequence[str], strengths: Floats, path: PathLike | None = None) -> Any:
    """Pairs below, fields alone in a strip above. Of very many fields, the strongest are drawn."""
    shown = np.sort(np.argsort(-strengths.sum(1), kind="stable")[:_MOST_FIELDS])
    names = [_shortened(fields[place]) for place in shown]
    table = strengths[np.ix_(shown, shown)]
    side = 3.5 + 0.22 * len(names)
    with _figure(side + 1.2, side + 0.5, path) as figure:
        strip, grid = figure.subplots(2, sharex=True, height_ratios=[1, len(names)])
        pairs = np.ma.masked_array(table, np.eye(len(names), dtype=bool))
        # Each has its own colours: a field alone often outweighs every single pair.
        for axes, cells, rows, colours in (
            (strip, table.diagonal()[None], ["alone"], "Oranges"),
            (grid, pairs, names, "Blues"),
        ):
            image = axes.imshow(cells, cmap=colours, vmin=0, aspect="auto")
            figure.colorbar(image, ax=axes, aspect=1.5 * len(rows))
            # Names are the user's text, never TeX.
            axes.set_yticks(range(len(rows)), rows, parse_math=False, usetex=False)
        grid.set_xticks(range(len(names)), names, rotation=90, parse_math=False, usetex=False)
        subset = f" ({len(names)} of {len(fields)} fields)" if len(names) < len(fields) else ""
        strip.set_title(f"Standard deviation in the raw score{subset}", fontsize="medium")
    return figure


def learning_curves(history: History, path: PathLike | None = None) -> Any:
    """The training loss and the main validation metrics, with the kept weights marked."""
    curves = {"training loss": [check.train_loss for check in history.checks]}
    for name in history.best.metrics:
        if name in (history.monitor, "auc", "logloss"):
            curves[f"validation {name}"] = [check.metrics[name] for check in history.checks]
    epochs = [check.epoch for check in history.checks]
    with _figure(3.6 * len(curves), 3, path) as figure:
        panels = figure.subplots(1, len(curves), squeeze=False)[0]
        for axes, (title, values) in zip(panels, curves.items(), strict=True):
            axes.plot(epochs, values, marker=".")
            axes.axvline(history.best.epoch, color="grey", linestyle=":", label="weights kept")
            axes.set(title=title, xlabel="epoch")
        panels[0].legend()
    return figure


def _shortened(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "..."
