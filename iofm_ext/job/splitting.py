"""The part of `decide` that reads the rows: how they are encoded and held out, and their size."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from iofm_ext.data import open_source
from iofm_ext.data.log import read_log
from iofm_ext.job import defaults
from iofm_ext.job.copies import has_copies
from iofm_ext.job.dataset import Dataset, Split
from iofm_ext.job.log_dataset import LogDataset
from iofm_ext.job.outliers import label_limits
from iofm_ext.job.plan import Plan
from iofm_ext.job.result import TrainedModel
from iofm_ext.job.weights import rate_worth, weigh
from iofm_ext.options import (
    RoleOptions,
    declared_in,
    layered,
    within,
)
from iofm_ext.training.sources import read, sample
from iofm_ext.training.towers import RECOMMENDING

_SAMPLED_ROWS = 1_000


def split_rows(
    draft: Plan, chosen: dict[str, Any], dataset: Dataset, continued: TrainedModel | None
) -> tuple[Plan, Dataset, Split, defaults.Size]:
    """Settle how the rows are stored and held out, encode them so, and measure them."""
    estimate = dataset.source.estimate_rows()

    def settled(observations: float, **more: Any) -> Plan:
        suggested = defaults.for_reading(draft.model, estimate, observations, continued)
        if dataset.format1:
            suggested |= defaults.for_reading_format1(estimate)
        options = layered(suggested, chosen, more)
        if dataset.valid is not None:
            options["hold_out"] = 0
        return replace(draft, **options)

    plan = settled(estimate)
    split = dataset.split(plan)
    if not len(split.rows):
        raise ValueError("there are no training rows")
    for role, name in within(plan.stated, RoleOptions).items():
        if role != "time" and getattr(read(split.rows, 0, 1), f"{role}s") is None:
            raise ValueError(f"the training data has no column {name!r} for the {role}")

    if (cleaned := _cleaned(dataset, plan, split, continued)) is not dataset:
        dataset, split = cleaned, cleaned.split(plan)
    held = [split.valid] if plan.hold_out and split.valid is not None else []
    weighing = weigh(split.rows, *held)
    observations = weighing.observations * len(split.rows) / sum(map(len, [split.rows, *held]))
    # Only the encoded rows show that they are counts.
    if weighing.unit and plan.task != "ranking" and not (dataset.format1 or dataset.merged):
        plan = settled(weighing.observations, count_unit=weighing.unit)
        split = dataset.split(plan)
        observations = weighing.observations * (1 - plan.hold_out)
    elif plan.task == "binary":
        observations *= rate_worth(split.rows)

    plan, size = _measured(plan, chosen, split, observations)
    free = chosen.get("crosses", True) and not ("single_ids" in chosen or dataset.format1)
    if free and defaults.keeps_single_ids(plan, size, split.encoder.field_dims):
        plan = replace(plan, single_ids=True)
        split = dataset.split(plan)
        plan, size = _measured(plan, chosen, split, observations)
    tempered = weighing.ceiling and held and not dataset.format1
    if tempered and split.valid and split.valid.weights is not None:
        weights = split.valid.weights.clamp(max=weighing.ceiling)
        split = split._replace(valid=replace(split.valid, weights=weights))
    apart = bool(plan.time) or plan.group in split.encoder.columns
    return plan, dataset, split, replace(size, apart=apart)


def _cleaned(dataset: Dataset, plan: Plan, split: Split, continued: TrainedModel | None) -> Dataset:
    """Without wild labels, and without copies that a random hold-out would put on both sides."""
    if dataset.format1:
        return dataset
    if plan.task == "regression" and plan.standardize:
        bounds = continued.output.bounds if continued else None
        if limits := label_limits(split, bool(plan.hold_out), bounds):
            dataset = replace(dataset, label_limits=limits)
    if plan.hold_out and not (plan.time or plan.group) and has_copies(split.rows):
        dataset = dataset.without_copies(plan)
    return dataset


def split_log(
    draft: Plan, chosen: dict[str, Any], opened: Dataset, items: Any, continued: TrainedModel | None
) -> tuple[Plan, LogDataset, Split, defaults.Size]:
    """As `split_rows`, for a log of positives."""
    if chosen.get("model", "fm") not in RECOMMENDING:
        raise ValueError(
            f"the recommend task takes the models {', '.join(RECOMMENDING)}, not "
            f"{draft.model_name}: it searches a catalogue by their dot products"
        )
    options = layered(defaults.for_reading_a_log(opened.source.estimate_rows(), continued), chosen)
    plan = replace(draft, **options)
    table = None if items is None else open_source(items, reading=plan.reading)
    earlier = (
        (continued.encoder, continued.catalogue) if continued and continued.catalogue else None
    )
    log = read_log(opened.source, table, plan.encode_settings, earlier)
    dataset = LogDataset(log, opened.valid)
    split = dataset.split(plan)
    weights = read(split.rows, 0, len(split.rows)).tensors()["weights"].double()
    if not weights.any():
        raise ValueError("every training row has a weight of zero")
    observations = float(weights.sum() ** 2 / weights.square().sum())
    plan = plan if opened.valid is None else replace(plan, hold_out=0)
    plan, size = _measured(plan, chosen, split, observations)
    return plan, dataset, split, replace(size, apart=len(log.rows) > 1.02 * size.rows)


def _measured(
    plan: Plan, chosen: dict[str, Any], split: Split, observations: float
) -> tuple[Plan, defaults.Size]:
    """The plan with its model and with what the split has shown, and the split's size."""
    encoder, validated = split.encoder, split.valid is not None
    roles = {role: getattr(encoder.settings, role) for role in declared_in(RoleOptions)}
    hold_out = plan.hold_out if validated else 0
    plan = replace(plan, **roles, hold_out=hold_out, observations=observations)
    dims = encoder.field_dims[:-1] if split.positives else encoder.field_dims  # less the history
    fields = len(dims)
    if encoder.fieldless:
        some = sample(split.rows, _SAMPLED_ROWS)
        fields = max(round(some.used_slots / len(some)), 1)
    size = defaults.Size(
        plan.task, len(split.rows), observations, fields, sum(dims), encoder.fieldless, validated
    )
    return replace(plan, model=chosen.get("model") or defaults.model_name(size)), size
