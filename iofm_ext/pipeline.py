"""From raw data and options to a trained `Predictor`, for the command line and the estimators."""

from __future__ import annotations

import json
import os
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from iofm_ext import defaults, models, presets
from iofm_ext.data import Encoder, EncodeSettings, Reading, Rows, open_source, prepare
from iofm_ext.models.options import checked
from iofm_ext.ops.backends import resolve
from iofm_ext.options import layered, section, stated
from iofm_ext.predictor import Predictor
from iofm_ext.stages import Stages, model_keyword, model_options, train_settings
from iofm_ext.training import (
    choose_device,
    distributed,
)
from iofm_ext.training.sources import Source
from iofm_ext.training.storage import PathLike


def train(
    data: Any,
    options: Mapping[str, Any] | None = None,
    *,
    valid: Any = None,
    from_fm: Predictor | None = None,
    continue_from: Predictor | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    progress: bool = False,
) -> Predictor:
    """Encode `data` and train a model on it.

    `options` are the fields of `Options`, and task, label, weight, group and seed. `from_fm` is a
    trained FM to start from, and `continue_from` a model to train further; neither is changed.
    The checkpoints outlive the call: `checkpoint_files` names them.
    """
    given = _plain(stated(options or {}))
    parent = continue_from or from_fm
    task = given.get("task") if parent is None else parent.task
    chosen = layered(presets.load(given["preset"], task) if "preset" in given else {}, given)
    chosen = _inherited(chosen, given, from_fm, continue_from)
    _check_early(chosen)
    reading = Reading(**section(chosen, "reading"))
    source = open_source(data, reading=reading)
    valid = None if valid is None else open_source(valid, reading=reading)
    job = {name: chosen[name] for name in ("task", "label", "weight", "group") if name in chosen}
    settings = EncodeSettings() if parent is None else parent.encoder.settings
    estimate = source.estimate_rows()

    settings = replace(settings, **job, **section(chosen, "encoding"))
    files = [None] * 4 if checkpoint is None else checkpoint_files(checkpoint)
    progress = progress and distributed.is_writer()

    # Beside the checkpoint if there is one: the system's temporary folder may live in memory.
    folder = tempfile.gettempdir() if checkpoint is None else Path(checkpoint).parent
    cache = folder if chosen.get("cache", estimate > defaults.CACHE_ABOVE_ROWS) else None

    def encoded(hold_out: float) -> tuple[Encoder, Source, Rows | None]:
        grow = None if parent is None else parent.encoder
        return prepare(source, settings, valid, hold_out, chosen.get("seed", 0), cache, grow)

    stages = Stages(*encoded(chosen.get("hold_out", defaults.hold_out(estimate))), resume, progress)
    if not resume and distributed.is_writer():  # a later --resume must not find another run's
        for file in filter(None, files):
            file.unlink(missing_ok=True)
    stages.say(stages.encoder.schema())
    predictor = stages.train(chosen, from_fm, continue_from, *files[:2])
    if valid is None and _worth_refitting(stages, chosen):
        stages.say("training again with the held-out rows, for as many epochs as were best")
        stages = Stages(*encoded(0.0), resume, progress, earlier=stages.histories)
        refitted = stages.train(chosen, from_fm, continue_from, *files[2:])
        predictor = replace(refitted, history=predictor.history)
    _warn_of_unused(given, predictor.name)
    return replace(predictor, options=given)


def checkpoint_files(checkpoint: PathLike) -> list[Path]:
    """Those of the model and of its FM, and the same two for the refit."""
    return [Path(f"{checkpoint}{stage}") for stage in ("", "-fm", "-refit", "-refit-fm")]


def _worth_refitting(stages: Stages, chosen: dict[str, Any]) -> bool:
    if (
        stages.valid is None
        or chosen.get("calibrate")
        or stages.histories[-1].stopped == "diverged"
    ):
        return False
    return bool(chosen.get("refit", len(stages.rows) <= defaults.REFIT_UP_TO_ROWS))


def _inherited(
    chosen: dict[str, Any],
    given: dict[str, Any],
    from_fm: Predictor | None,
    continue_from: Predictor | None,
) -> dict[str, Any]:
    """The options, with those that an earlier model fixes."""
    parent = continue_from or from_fm
    if parent is None:
        return chosen
    if from_fm is not None and continue_from is not None:
        raise ValueError("a run either starts from an FM or continues a model, not both")
    config = parent.model.config()
    settings = parent.encoder.settings
    fixed = {option: getattr(settings, option) for option in ("task", *section(given, "encoding"))}
    if from_fm is not None:
        if from_fm.name != "fm":
            raise ValueError(f"the model to start from is {from_fm.name}, not fm")
        fixed["embed_dim"] = config["embed_dim"]
    else:
        fixed["model"] = parent.name
        for option in section(given, "model").keys() - {"backend"}:
            if model_keyword(option) in config:
                fixed[option] = config[model_keyword(option)]
    for option, value in fixed.items():
        if given.get(option, value) != value:
            raise ValueError(f"{option} is {given[option]!r}, but the earlier model's is {value!r}")
    kept = {k: v for k, v in parent.options.items() if k in ("negative_rate", "calibrate")}
    return layered(kept, chosen, fixed)


def _check_early(chosen: dict[str, Any]) -> None:
    """Refuse bad options before a big file has been read."""
    models.option_names(chosen.get("model", "iofm"))
    checked(**model_options(chosen))
    device = choose_device(train_settings(chosen).device)
    if chosen.get("backend", "auto") != "auto":
        resolve(chosen["backend"], device, torch.float32)
    if not 0 <= chosen.get("hold_out", 0) < 1:
        raise ValueError(f"hold_out must be at least 0 and below 1, not {chosen['hold_out']}")
    rate = chosen.get("negative_rate", 1)
    if not 0 < rate <= 1:
        raise ValueError(f"negative_rate must be above 0 and at most 1, not {rate}")
    if chosen.get("task", "binary") != "binary" and rate != 1:
        raise ValueError("negative_rate is for the binary task")
    if chosen.get("task") == "ranking" and chosen.get("calibrate"):
        raise ValueError("calibrate would not change a ranking")
    pretrain = chosen.get("pretrain", False)
    if not isinstance(pretrain, bool | dict):
        raise TypeError(f"pretrain must be True, False or the FM's options, not {pretrain!r}")
    if isinstance(pretrain, dict):
        _check_early(stated(pretrain, "pretrain") | {"task": chosen.get("task", "binary")})


def _warn_of_unused(given: dict[str, Any], name: str) -> None:
    """Not an error, so that one word switches the model, on a command line or in a grid search."""
    takes = [*models.option_names(name), "backend"]
    unused = [option for option in section(given, "model") if model_keyword(option) not in takes]
    if unused and distributed.is_writer():
        warnings.warn(f"{name} has no use for {', '.join(unused)}", stacklevel=3)


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    """As JSON holds them: parameter searches hand in numpy's numbers, and users paths."""

    def convert(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.generic | np.ndarray) else os.fspath(value)

    return json.loads(json.dumps(options, default=convert))
