"""The one place where a run is decided. It reads the data, and writes nothing."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from iofm_ext import models, presets
from iofm_ext.data import open_source
from iofm_ext.job import defaults
from iofm_ext.job.dataset import Dataset, Split
from iofm_ext.job.log_dataset import LogDataset
from iofm_ext.job.plan import KEYWORDS, Plan
from iofm_ext.job.result import TrainedModel
from iofm_ext.job.resuming import Checkpoints
from iofm_ext.job.splitting import split_log, split_rows
from iofm_ext.ops.backends import resolve
from iofm_ext.options import (
    ANEW,
    FIXED,
    OPTIONS,
    ModelOptions,
    TrainSettings,
    declared_in,
    layered,
    stated,
    within,
)
from iofm_ext.training import choose_device, distributed
from iofm_ext.training.access import Readers
from iofm_ext.training.storage import PathLike


@dataclass(frozen=True)
class Job:
    """A plan, and what it is to be run on."""

    plan: Plan
    dataset: Dataset | LogDataset
    split: Split
    from_fm: TrainedModel | None
    continue_from: TrainedModel | None
    readers: Readers
    checkpoints: Checkpoints


def decide(
    data: Any,
    options: Mapping[str, Any] | None = None,
    *,
    valid: Any = None,
    items: Any = None,
    from_fm: TrainedModel | None = None,
    continue_from: TrainedModel | None = None,
    cache_folder: PathLike | None = None,
    readers: Readers = Readers(),  # noqa: B008
    checkpoint: PathLike | None = None,
    resume: bool = False,
) -> Job:
    """Merge `options`, their preset, an earlier model and the defaults for `data` into a plan.

    `from_fm` is a trained FM to start from, and `continue_from` a model to train further; neither
    is changed. `readers` are those of any files that `data` no longer names, as an open source.
    `items` is a table of the items to recommend, with their features. `checkpoint` is the stem
    of the run's `checkpoint_files`; with `resume`, it goes on from them, with their defaults.
    """
    given, earlier = stated(options or {}), continue_from or from_fm
    chosen = _chosen(given, from_fm, continue_from)
    draft = _checked(Plan(**chosen, stated=given))  # before a big file is read
    readers &= Readers.of(data, valid, items) & (earlier.readers if earlier else Readers())
    checkpoints = Checkpoints.at(checkpoint, resume)
    opened = Dataset(
        open_source(data, reading=draft.reading),
        None if valid is None else open_source(valid, reading=draft.reading),
        earlier.encoder if earlier else None,
        cache_folder or tempfile.gettempdir(),
        checkpoints.format == 1,
    )
    dataset: Dataset | LogDataset
    if draft.task == "recommend":
        draft, dataset, split, size = split_log(draft, chosen, opened, items, continue_from)
    elif items is not None:
        raise ValueError(f"items does not apply to {draft.task}")
    else:
        draft, dataset, split, size = split_rows(draft, chosen, opened, continue_from)

    suggested = (
        defaults.for_training_further(draft.model, size, continue_from)
        if continue_from
        else defaults.for_training(draft.model, size, chosen)
    )
    suggested |= checkpoints.defaults("")
    plan = replace(draft, **{k: v for k, v in suggested.items() if k not in chosen})
    if (
        plan.calibrate
        and not size.validated
        and not (continue_from and continue_from.plan.calibrate)
    ):
        raise ValueError("calibrate needs validation rows, and there are none")
    plan = replace(
        plan,
        monitor=plan.monitored,
        # A calibration belongs to the weights that it was measured on.
        refit=plan.refit and plan.hold_out > 0 and not plan.calibrate,
        pretrain=False if earlier else plan.pretrain,
        shrink=size.validated and chosen.get("shrink", defaults.shrinks(plan, continue_from)),
        crosses=defaults.can_cross(size, continue_from)
        and chosen.get("crosses", defaults.crosses(plan, size, continue_from)),
    )
    if plan.pretrain is not False:
        plan = replace(plan, fm=_fm_plan(plan, chosen, size, checkpoints))
    _warn_of_unused(plan)
    return Job(plan, dataset, split, from_fm, continue_from, readers, checkpoints)


def _chosen(
    given: dict[str, Any], from_fm: TrainedModel | None, continue_from: TrainedModel | None
) -> dict[str, Any]:
    """All that is not left to the defaults."""
    if from_fm and continue_from:
        raise ValueError("a run either starts from an FM or continues a model, not both")
    if from_fm and from_fm.plan.model != "fm":
        raise ValueError(f"the model to start from is {from_fm.plan.model_name}, not fm")
    if from_fm and "recommend" in (from_fm.plan.task, given.get("task")):
        raise ValueError("from_fm does not apply to recommend; a recommender can be continued")
    kept: dict[str, Any] = {}
    fixed: dict[str, Any] = {}
    if earlier := continue_from or from_fm:
        for name, option in OPTIONS.items():
            value = getattr(earlier.plan, name)
            unused = name in KEYWORDS and value is None
            own = from_fm and name in declared_in(ModelOptions) and name != "embed_dim"
            if not (option.further is ANEW or unused or own):
                (fixed if option.further is FIXED else kept)[name] = value
    for name, value in fixed.items():
        if given.get(name, value) != value and (given[name] or value):
            raise ValueError(f"{name} is {given[name]!r}, but the earlier model's is {value!r}")
    task = (given | fixed).get("task")
    preset = presets.load(given["preset"], task) if "preset" in given else {}
    return layered(kept, preset, given) | fixed


def _checked(draft: Plan) -> Plan:
    """What the options' own ranges cannot tell."""
    models.option_names(draft.model)
    device = choose_device(draft.device)
    if draft.backend != "auto":
        resolve(draft.backend, device, torch.float32)
    if isinstance(draft.pretrain, dict):
        own = within(draft.pretrain, ModelOptions, TrainSettings)
        if shared := sorted(draft.pretrain.keys() - own.keys()):
            raise ValueError(f"pretrain cannot set {', '.join(shared)} for the FM alone")
        replace(draft, **own)
    if draft.task == "recommend":
        _check_recommender(draft)
    return draft


def _check_recommender(draft: Plan) -> None:
    if draft.user is None or draft.item is None:
        raise ValueError("to recommend, name the columns of the user and of the item")
    if distributed.world_size() > 1:
        raise ValueError("the recommend task trains in one process")
    if draft.dropout or draft.batch_norm or draft.model_options:
        raise ValueError("dropout, batch_norm and model_options do not apply to recommend")


def _fm_plan(
    plan: Plan, chosen: dict[str, Any], size: defaults.Size, checkpoints: Checkpoints
) -> Plan:
    """The FM trains as the model will, but for what `pretrain` itself sets."""
    own = plan.pretrain if isinstance(plan.pretrain, dict) else {}
    given = layered(within(chosen, TrainSettings), within(own, ModelOptions, TrainSettings))
    options = layered(
        defaults.for_training("fm", size, given) | checkpoints.defaults("-fm"),
        given,
        {"model": "fm", "task": plan.task, "embed_dim": plan.embed_dim, "refit": plan.refit},
    )
    return Plan(**options)


def _warn_of_unused(plan: Plan) -> None:
    """Not an error, so that one word switches the model, on a command line or in a grid search."""
    takes = models.option_names(plan.model)
    unused = [name for name in plan.stated if name in KEYWORDS and KEYWORDS[name] not in takes]
    if unused and distributed.is_writer():
        warnings.warn(f"{plan.model_name} has no use for {', '.join(unused)}", stacklevel=3)
