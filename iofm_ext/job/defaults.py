"""The defaults that follow the data: those of the options that are declared `by_data`.

bench/tables.py and bench/sweep.py measure the outcome.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from iofm_ext import models
from iofm_ext.job.plan import Plan
from iofm_ext.job.result import TrainedModel
from iofm_ext.models.aware import MAX_OUTPUT_GAIN
from iofm_ext.ops.problem import pair_count

CACHE_ABOVE_ROWS = 1_500_000
_REFIT_UP_TO_ROWS = 100_000  # beyond, a tenth more rows adds too little for twice the time
_TRICKLE, _FEW = 2_000, 5_000  # observations
_MOST_HELD_OUT_ROWS = 200_000
_MOST_ATTENDED_FIELDS = 256
_SHORT_LOG_ROWS, _LONG_LOG_ROWS, _BIG_LOG_ROWS = 50_000, 500_000, 2_000_000
_MANY_IDS, _MANY_FIELDS = 100, 4
_PLAIN_SUMS = ("lr", "fm", "ffm")  # nothing but their tables sets the size of a score
_PAIRS_IN_A_RUN = 4e8
_MOST_IDS = 100_000_000


@dataclass(frozen=True)
class Size:
    """What the defaults depend on."""

    task: str
    rows: int  # sets the work: batches, epochs and patience
    observations: float  # what the rows are worth, given their weights; sets sizes and penalties
    fields: int  # in rows without fields, the usual number of features
    features: int
    fieldless: bool
    validated: bool
    apart: bool = False  # whether only the held-out rows show the latest time, or some groups' ids


def for_reading(
    model: Any, rows: int, observations: float, continued: TrainedModel | None
) -> dict[str, Any]:
    """Those that are needed to encode the rows, from an estimate of their number."""
    hold_out = 0.2 if observations < _FEW else min(0.1, _MOST_HELD_OUT_ROWS / observations)
    # So few rows cannot pull the model far, and stopping early on part of them would follow noise.
    if continued and _is_trusted(continued) and _is_trickle(observations, continued):
        hold_out = 0
    min_count = None
    if observations >= 2 * rows:  # where a row counts many, an id that is in one row is not rare
        min_count = 1
    elif rows >= _LONG_LOG_ROWS:  # FFM would spend a vector for each field on an id
        min_count = 20 if model == "ffm" else 5
    return {"hold_out": hold_out, "cache": rows > CACHE_ABOVE_ROWS, "min_count": min_count}


def for_reading_format1(rows: int) -> dict[str, Any]:
    """A checkpoint does not name these."""
    return {"hold_out": for_reading(None, rows, rows, None)["hold_out"], "min_count": None}


def keeps_single_ids(plan: Plan, size: Size, dims: list[int]) -> bool:
    """Among many fields of ids, two rows that share a rare one tend to be alike, and the crosses
    weigh that rightly. Among few, one row for all the rare values learns more."""
    many_ids = sum(dim > _MANY_IDS for dim in dims) >= _MANY_FIELDS
    blended = can_cross(size, None) and crosses(plan, size, None)
    return plan.min_count is None and many_ids and size.rows < _SHORT_LOG_ROWS and blended


def for_reading_a_log(rows: int, continued: TrainedModel | None) -> dict[str, Any]:
    """Users and items are never hashed."""
    trickle = continued is not None and _is_trickle(rows, continued)
    return {"hold_out": 0 if trickle else 0.1, "max_categories": _MOST_IDS}


def model_name(size: Size) -> str:
    if size.task == "recommend":
        return "fm"
    return "fm" if size.fieldless or size.fields > _MOST_ATTENDED_FIELDS else "iofm"


def _is_trickle(observations: float, continued: TrainedModel) -> bool:
    return observations <= min(_TRICKLE, continued.observations)


def _is_trusted(continued: TrainedModel) -> bool:
    """A few new rows cannot take back the trust that earlier ones have earned."""
    return continued.output.unshrunk is None or continued.observations > _FEW


def shrinks(plan: Plan, continued: TrainedModel | None) -> bool:
    trusted = continued is not None and _is_trusted(continued)
    return (
        plan.hold_out > 0
        and plan.task in ("binary", "regression")
        and not (plan.calibrate or trusted)
    )


def can_cross(size: Size, continued: TrainedModel | None) -> bool:
    return not size.fieldless and (continued.crosses is not None if continued else size.validated)


def crosses(plan: Plan, size: Size, continued: TrainedModel | None) -> bool:
    """Someone who names another model wants that one alone."""
    usual = plan.model in ("iofm", "deepiofm") or not {"model", "preset"} & plan.stated.keys()
    return continued is not None or (
        usual and plan.task in ("binary", "regression") and size.rows <= _REFIT_UP_TO_ROWS
    )


def for_training(model: Any, size: Size, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """To go with the options that are `chosen`. A model passes over those that it does not take."""
    if size.task == "recommend":
        return _for_recommending(size)
    rows, seen, deep = size.rows, size.observations, "hidden" in models.option_names(model)
    batch_size = min(max(2 ** round(math.log2(2 * math.sqrt(rows))), 32), 4096)
    learning_rate = 0.003 if deep or rows > _BIG_LOG_ROWS else 0.01
    if plain := model in _PLAIN_SUMS:  # a step's cost is then the optimizer's, whatever the batch
        larger = min(max(2 ** int(math.log2(rows / 48)), batch_size), 16_384) / batch_size
        batch_size, learning_rate = int(larger * batch_size), learning_rate * larger**0.5
    steps = math.ceil(rows / batch_size)  # in an epoch
    width = 32 if _is_roomy(size) else 16
    # Many fields on few rows overfit most, and there some fields can stand in for others.
    crowded = size.fields >= 30 and seen <= 100_000 and size.task == "binary"
    decay = (0.3 if crowded else 0.13) / math.sqrt(seen)
    if plain:  # the fewer the fields, the more each says; an FFM's vector meets only one
        decay *= min(max(size.fields / 28, 0.3), 0.55 if model == "ffm" else 1) ** 2
    tiny = seen < 1_000
    if tiny:
        decay = 0.01
    # Where the classes separate, the loss falls for ever, and early stopping never comes.
    pairs_an_epoch = rows * size.fields ** (1 if size.fieldless else 2) / 2
    most_epochs = int(min(max(_PAIRS_IN_A_RUN / pairs_an_epoch, 12), max(100, 1000 / steps)))
    usual = {
        "refit": rows <= _REFIT_UP_TO_ROWS or size.apart,
        "pretrain": model == "fnn",
        "embed_dim": 8 if model == "ffm" else width,
        "attention_dim": width,
        "field_dropout": 0.1 if crowded else 0.0,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "aware_rate": 1.0,
        "table_decay": 30 / max(seen, 300) if size.task == "regression" else decay,
        # On so few rows, I and O would otherwise grow to undo the tables' decay.
        "weight_decay": 0.01 if tiny else 0.0,
        # Over much of a short run, the average would lag behind weights that still improve.
        "average_epochs": min(1.0, 500 / steps, chosen.get("epochs", math.inf) / 5),
        "checks_per_epoch": None,
        "patience": min(max(250 / steps, 1 if rows > _BIG_LOG_ROWS else 2), 25),
        "epochs": most_epochs if size.validated else max(4, min(300 // steps, 100)),
    }
    if {"attention_dim", "rank"} <= set(models.option_names(model)):  # it has I and O
        return usual | _for_many_pairs(size, steps, learning_rate, chosen)
    return usual


def _is_roomy(size: Size) -> bool:
    return size.observations >= 20_000 and size.fields <= 16 and size.features <= 1_000_000


def _for_many_pairs(
    size: Size, steps: int, usual_rate: float, chosen: Mapping[str, Any]
) -> dict[str, Any]:
    """O starts no larger than MAX_OUTPUT_GAIN, so among many pairs the telling ones must grow far.
    Tables that learn as fast as usual meanwhile fit noise. Short logs gain nothing from this."""
    growth = min(pair_count(size.fields) / MAX_OUTPUT_GAIN, 15)
    if growth <= 1 or size.rows < _SHORT_LOG_ROWS or chosen.get("aware_rate") == 1:
        return {}
    rate = min(usual_rate, max(0.01 / growth**0.5, 0.003))
    return {
        "learning_rate": rate,
        "aware_rate": min(max(0.01 * growth / chosen.get("learning_rate", rate), 1), 100),
        # Scoring so many pairs costs half as much as training on them.
        "checks_per_epoch": min(max(math.ceil(steps / 250), 2), 8),
        **({} if _is_roomy(size) else {"attention_dim": 8}),
    }


def _for_recommending(size: Size) -> dict[str, Any]:
    """bench/recommend.py measures the outcome."""
    batch_size = min(max(2 ** round(math.log2(4 * math.sqrt(size.rows))), 32), 4096)
    steps = math.ceil(size.rows / batch_size)
    # In rows for each id. Much more than an id has would leave a sparse log only its popular items.
    prior = min(max(2 * size.observations / size.features, 3), 18)
    return {
        "refit": size.rows <= _REFIT_UP_TO_ROWS or size.apart,
        "embed_dim": 64,
        "field_dropout": 0.3,
        "batch_size": batch_size,
        "learning_rate": 0.007,
        "table_decay": min(prior / size.observations, 0.0036),
        "weight_decay": 0.02,  # or I and O grow to undo the tables' decay
        "average_epochs": min(1.0, 500 / steps),
        "checks_per_epoch": min(math.ceil(steps / 500), 8),
        "patience": min(max(250 / steps, 1 if size.rows > _BIG_LOG_ROWS else 3), 25),
        "epochs": max(30, min(1000 // steps, 100))
        if size.validated
        else max(8, min(600 // steps, 50)),
        # A step's histories touch much of a small table.
        "sparse": size.features > 64 * batch_size,
    }


def for_training_further(model: Any, size: Size, continued: TrainedModel) -> dict[str, Any]:
    """The decay pulls towards the earlier weights, and follows that of all the rows at once."""
    total = size.observations + continued.observations
    at_once = for_training(model, replace(size, observations=total), {"aware_rate": 1})
    steps = math.ceil(size.rows / at_once["batch_size"])
    # Where early stopping has few rows or none, only a firm pull keeps pairs from fitting noise.
    # Held-out groups do not show how the known groups' pairs fare either.
    guarded = size.validated and not (
        size.task == "ranking" or _is_trickle(size.observations, continued)
    )
    pull, earlier_weight, rate = (0.5, 1, 2) if guarded else (4, 4, 1)
    return at_once | {
        "table_decay": pull * at_once["table_decay"] * total / size.observations,
        "earlier_weight": earlier_weight,
        "weight_decay": 0.0,
        "learning_rate": rate * at_once["learning_rate"],
        "average_epochs": max(at_once["average_epochs"], 32 / steps),
        "patience": min(at_once["patience"], max(100 / steps, 2)),
        "epochs": at_once["epochs"] if size.validated else max(2, min(100 // steps, 12)),
    }
