"""Every option, declared once: its type, default, range and help, and whether it is inherited.

The flags, the estimators' parameters, the presets' keys, the checks, the plan's fields and
docs/options.md all come from here. Nothing heavy is imported, so that `iofm --help` is quick.
"""

# ruff: noqa: RUF009 (the calls in the defaults are all `dataclasses.field`)

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from typing import Any

from iofm_ext.ranges import (
    ABOVE_ZERO,
    BELOW_ONE,
    LABEL,
    PAIRS,
    PATH,
    POSITIVE,
    SHARE,
    SIZE,
    SIZES,
    STRENGTH,
    SWITCH,
    TEXT,
    Range,
    one_of,
    whole,
)

# The metrics that can choose a task's best weights; the first is the default.
MONITORS = {
    "binary": ("logloss", "auc", "rmse", "group_auc"),
    "regression": ("rmse", "group_auc"),
    "ranking": ("group_auc",),
    "recommend": ("ndcg", "recall", "hit_rate"),
}
_LABELLED, _RECOMMEND = ("binary", "regression", "ranking"), ("recommend",)
LEARNING_RATES = {"adam": 0.003, "adagrad": 0.05}


class Further(Enum):
    """What training further does with the earlier model's value."""

    ANEW = "chosen anew"
    KEPT = "kept unless given"
    FIXED = "fixed"


ANEW, KEPT, FIXED = Further


@dataclass(frozen=True)
class Option:
    default: Any
    range: Range
    help: str
    further: Further = ANEW
    by_data: bool = False  # job/defaults.py chooses it; `default` serves the layers below a plan
    tasks: tuple[str, ...] = tuple(MONITORS)  # those in which it may differ from its default
    parameter: bool = True  # False where an estimator has it from its class or the call of `fit`
    flag: bool = True  # False if only Python can give it
    flags: tuple[str, ...] = ()  # beside the one made of its name
    keyword: str | None = None  # the models' name for it, if that is another


def option(default: Any, range: Range, help: str, further: Further = ANEW, **more: Any) -> Any:
    return field(
        default=default, metadata={"option": Option(default, range, help, further, **more)}
    )


@dataclass(frozen=True)
class Section:
    """Options that one layer reads. An instance holds only checked, plain values."""

    def __post_init__(self) -> None:
        for name, declared in declared_in(type(self)).items():
            value = getattr(self, name)
            if value is not None or declared.default is not None:
                object.__setattr__(self, name, declared.range.check(name, value))

    def values(self, section: type["Section"]) -> dict[str, Any]:
        """Those of a section's options that are not None."""
        pairs = ((name, getattr(self, name)) for name in declared_in(section))
        return {name: value for name, value in pairs if value is not None}


def declared_in(section: type[Section]) -> dict[str, Option]:
    return {f.name: f.metadata["option"] for f in fields(section) if "option" in f.metadata}


_MODEL = Range("a name, or a subclass of Model", (str, type))
_PRETRAIN = Range(
    "true, false or the FM's options",
    (bool, Mapping),
    lambda value: value if isinstance(value, bool) else stated(value, "pretrain"),
    parse=json.loads,
)
_CLASSES = Range("two labels", list, accepts=lambda labels: len(set(labels)) == len(labels) == 2)
_COUNT = whole(1, bits=30)
_SEPARATOR = replace(TEXT, parse=lambda text: text.replace(r"\t", "\t"))


@dataclass(frozen=True)
class RunOptions(Section):
    preset: str | None = option(None, PATH, "a preset's name, or a JSON file of options")
    hold_out: float = option(
        0.1, BELOW_ONE, "share of rows kept for validation if none are given", by_data=True
    )
    refit: bool = option(False, SWITCH, "then train again on all rows", by_data=True)
    pretrain: bool | dict[str, Any] = option(
        False, _PRETRAIN, "train an FM first, and start from it", by_data=True, tasks=_LABELLED
    )
    negative_rate: float = option(
        1.0, ABOVE_ZERO, "share of the negatives that down-sampling kept", KEPT, tasks=("binary",)
    )
    calibrate: bool = option(
        False,
        SWITCH,
        "fit a straight line through the scores on the validation rows",
        KEPT,
        tasks=("binary", "regression"),
    )
    shrink: bool = option(
        False,
        SWITCH,
        "pull scores towards the mean label until held-out rows show that they do no harm",
        by_data=True,
        tasks=("binary", "regression"),
    )
    crosses: bool = option(
        False,
        SWITCH,
        "blend in a linear model on crosses of fields, as far as held-out rows favour it",
        by_data=True,
        tasks=("binary", "regression"),
    )
    earlier_weight: float = option(
        1.0, STRENGTH, "the say of the earlier rows when training further", by_data=True
    )
    standardize: bool = option(True, SWITCH, "train a regression on standardised labels", KEPT)
    cache: bool = option(False, SWITCH, "keep encoded rows on disk", by_data=True, tasks=_LABELLED)


@dataclass(frozen=True)
class ReadingOptions(Section):
    format: str | None = option(None, TEXT, "csv, parquet, jsonl or libfm")
    separator: str | None = option(None, _SEPARATOR, "the character between cells")
    header: bool | None = option(None, SWITCH, "whether a line names the columns")
    decimal: str | None = option(None, TEXT, "the decimal mark, . or ,")
    day_first: bool | None = option(None, SWITCH, "whether 01/02/2024 is the first of February")
    encoding: str | None = option(None, TEXT, "that of text files, if not UTF-8, such as cp1252")


@dataclass(frozen=True)
class RoleOptions(Section):
    label: str | None = option(
        None, TEXT, "the column to predict", KEPT, parameter=False, tasks=_LABELLED
    )
    weight: str | None = option(None, TEXT, "the column of row weights", KEPT, parameter=False)
    group: str | None = option(
        None, TEXT, "the column of groups, such as the user", KEPT, parameter=False, tasks=_LABELLED
    )
    time: str | None = option(None, TEXT, "the column of times; the latest rows validate", KEPT)
    user: str | None = option(
        None, TEXT, "the column of users to recommend to", KEPT, parameter=False, tasks=_RECOMMEND
    )
    item: str | None = option(
        None, TEXT, "the column of items to recommend", KEPT, parameter=False, tasks=_RECOMMEND
    )


@dataclass(frozen=True)
class EncodingOptions(Section):
    positive: Any = option(None, LABEL, "the label of the positive class", FIXED)
    classes: list[Any] | None = option(
        None, _CLASSES, "both labels, from `partial_fit`", parameter=False, flag=False
    )
    columns: dict[str, str] | None = option(
        None,
        PAIRS,
        "a column's kind: category, hash, number, bins, knots, value, date, multi, vector, "
        "history:COLUMN or ignore",
        FIXED,
        flags=("--column",),
    )
    min_count: int | None = option(None, _COUNT, "rarer categories share the unknown row", FIXED)
    single_ids: bool = option(
        False, SWITCH, "in columns of ids, the default min_count is 1", FIXED, by_data=True
    )
    max_categories: int = option(500_000, _COUNT, "columns with more are hashed", FIXED)
    hash_buckets: int = option(65_536, _COUNT, "table rows for a hashed column", FIXED)
    bins: int | None = option(None, _COUNT, "the most bins for a column of numbers", FIXED)
    field_groups: str | None = option(
        None, PATH, "libFM's group file: the field of each index", FIXED
    )


@dataclass(frozen=True)
class ModelOptions(Section):
    """None leaves an option to the model's constructor. In a plan, the model has no use for it."""

    model: Any = option(
        "iofm",
        _MODEL,
        "iofm, iofm-i, iofm-o, iofm-nf, iofm-ns, deepiofm, afm, ifm, lr, fm, ffm, nfm, deepfm, "
        "fnn, ipnn, opnn, pnn, widedeep or fm-dnn",
        FIXED,
        by_data=True,
    )
    model_options: dict[str, Any] | None = option(
        None, PAIRS, "further arguments of your own model's constructor", FIXED, flag=False
    )
    embed_dim: int | None = option(None, SIZE, "embedding size, k", FIXED, by_data=True)
    attention_dim: int | None = option(None, SIZE, "attention size, t", FIXED, by_data=True)
    rank_dim: int | None = option(  # on an estimator, `rank` is a method
        None, SIZE, "rank of I and O, d", FIXED, flags=("--rank",), keyword="rank"
    )
    temperature: float | None = option(None, POSITIVE, "softmax temperature, tau", FIXED)
    hidden: list[int] | None = option(None, SIZES, "the MLP's layer sizes, such as 256,128", FIXED)
    batch_norm: bool | None = option(None, SWITCH, "batch normalisation", FIXED)
    dropout: float | None = option(None, BELOW_ONE, "dropout on the pair products", FIXED)
    mlp_dropout: float | None = option(None, BELOW_ONE, "dropout in the MLP", FIXED)
    field_dropout: float | None = option(
        None, BELOW_ONE, "dropout of whole fields", FIXED, by_data=True
    )
    attention_l2: float | None = option(None, STRENGTH, "L2 on the attention's W", FIXED)
    aware_l2: float | None = option(None, STRENGTH, "L2 on I and O", FIXED)
    factor_l2: float | None = option(None, STRENGTH, "L2 on the factors of I and O", FIXED)
    init: str | None = option(None, one_of("fm", "normal"), "how I and O start", FIXED)
    init_std: float | None = option(None, POSITIVE, "deviation of the first embeddings", FIXED)
    backend: str = option("auto", TEXT, "auto, cuda, triton, cpu or reference")


@dataclass(frozen=True)
class TrainSettings(Section):
    """Everything that decides what the loop computes. None leaves the choice to `fit`."""

    task: str = option("binary", one_of(*MONITORS), "what to learn", FIXED, parameter=False)
    epochs: float = option(100, POSITIVE, "the most passes over the rows", by_data=True)
    batch_size: int | None = option(None, SIZE, "rows in a step, over all processes", by_data=True)
    optimizer: str = option("adam", one_of(*LEARNING_RATES), "the update rule")
    learning_rate: float | None = option(None, POSITIVE, "the first learning rate", by_data=True)
    aware_rate: float = option(
        1.0, POSITIVE, "multiplies the learning rate of I and O", by_data=True
    )
    initial_accumulator: float = option(0.0, STRENGTH, "Adagrad's first sum of squares")
    label_smoothing: float = option(
        0.0,
        SHARE,
        "moves labels 0 and 1 towards each other, by half of this each",
        tasks=("binary", "ranking"),
    )
    negatives: int = option(
        512, SIZE, "items drawn in each step as every row's rivals", KEPT, tasks=_RECOMMEND
    )
    history_length: int = option(
        50, whole(1, bits=10), "the most items in a user's history", FIXED, tasks=_RECOMMEND
    )
    unknown_rate: float = option(0.005, SHARE, "share of ids that train the unknown rows")
    weight_decay: float = option(0.0, STRENGTH, "L2 on weight matrices but tables", by_data=True)
    table_decay: float = option(0.0, STRENGTH, "L2 on every row of the tables", by_data=True)
    monitor: str | None = option(None, TEXT, "the validation metric that picks the best weights")
    checks_per_epoch: int | None = option(
        None, SIZE, "validations in an epoch, up to 8 unless given", by_data=True
    )
    patience: float = option(
        3.0, STRENGTH, "epochs without gain that end the run; 0 is never", by_data=True
    )
    plateau_factor: float = option(1.0, ABOVE_ZERO, "multiplies the rate on a plateau")
    plateau_patience: float = option(1.0, STRENGTH, "epochs without gain that are a plateau")
    min_learning_rate: float = option(0.0, STRENGTH, "no plateau takes the rate below this")
    average_epochs: float = option(
        0.0, STRENGTH, "time constant of weight averaging; 0 is off", by_data=True
    )
    sparse: bool | None = option(None, SWITCH, "sparse table gradients; else where faster")
    seed: int = option(
        0, whole(0), "decides the hold-out, first weights, order and dropout", parameter=False
    )
    device: str = option("auto", TEXT, "auto, cpu, cuda or cuda:N")
    cuda_graph: bool = option(True, SWITCH, "replay steps on a GPU from a CUDA graph")

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of(*MONITORS[self.task]).check(f"monitor for the {self.task} task", self.monitored)
        for name, declared in declared_in(type(self)).items():
            if self.task not in declared.tasks and getattr(self, name) != declared.default:
                raise ValueError(f"{name} does not apply to {self.task}")

    @property
    def monitored(self) -> str:
        return self.monitor or MONITORS[self.task][0]

    @property
    def first_learning_rate(self) -> float:
        return self.learning_rate or LEARNING_RATES[self.optimizer]

    def batch_size_for(self, rows: int) -> int:
        """The batch size; left open, the power of two that makes 100 to 200 steps an epoch."""
        return self.batch_size or min(max(32, 1 << (rows // 200).bit_length()), 4096)


SECTIONS: dict[str, type[Section]] = {
    "roles": RoleOptions,
    "run": RunOptions,
    "reading": ReadingOptions,
    "encoding": EncodingOptions,
    "model": ModelOptions,
    "training": TrainSettings,
}
OPTIONS = {name: o for section in SECTIONS.values() for name, o in declared_in(section).items()}


def within(options: Mapping[str, Any], *sections: type[Section]) -> dict[str, Any]:
    """Those of `options` that are in these sections, and are set."""
    names = (name for section in sections for name in declared_in(section))
    return {name: options[name] for name in names if options.get(name) is not None}


def stated(options: Mapping[str, Any], where: str = "options") -> dict[str, Any]:
    """The options that are set, checked; or an error that names the first bad one."""
    for name in options:
        if name not in OPTIONS:
            close = difflib.get_close_matches(str(name), OPTIONS, 1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"{where}: there is no option {name!r}{hint}")
    return {k: OPTIONS[k].range.check(k, v) for k, v in options.items() if v is not None}


def layered(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win. Mappings, such as `pretrain` and `columns`, are merged key by key."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            earlier = merged.get(name)
            if isinstance(earlier, Mapping) and (isinstance(value, Mapping) or value is True):
                value = {**earlier, **({} if value is True else value)}
            merged[name] = value
    return merged
