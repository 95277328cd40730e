"""The tables and sweeps that accuracy.py builds: presets, changes to them, published figures."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from iofm_ext import presets

# Published figures are shown only beside data of the published size.
PUBLISHED_ROWS = {"frappe": 288_609, "ml-tags": 2_006_859, "criteo": 45_840_617}
SEEDS = (0, 1, 2)


@dataclass(frozen=True)
class Row:
    label: str
    options: dict[str, Any] = field(default_factory=dict)
    published: tuple[float | None, ...] | None = None  # one for each of the table's metrics
    candidates: tuple[dict[str, Any], ...] = ({},)  # further changes; validation picks one
    seeds: tuple[int, ...] = (0,)
    preset: str | None = None  # in place of the table's
    pretraining: bool = False  # the preset's FM stage alone
    x: float | None = None  # its place in a sweep


@dataclass(frozen=True)
class Table:
    title: str
    data: str
    preset: str
    metrics: tuple[str, ...]  # the first picks among candidates
    rows: list[Row]
    axis: str | None = None  # the option that a sweep varies


def grid(**axes: list[Any]) -> tuple[dict[str, Any], ...]:
    return tuple(dict(zip(axes, point, strict=True)) for point in product(*axes.values()))


# The paper's Tables II and III, as (Frappe, MovieLens).
_PAPER_RMSE = {
    "FM": (0.3340, 0.4666),
    "DeepFM": (0.3311, 0.4642),
    "NFM": (0.3125, 0.4536),
    "AFM": (0.3117, 0.4314),
    "IFM": (0.3108, 0.4210),
    "IOFM": (0.3075, 0.4133),
    "IOFM-NF": (0.3110, 0.4137),
    "IOFM-NS": (0.3091, 0.4144),
}
# What a baseline changes in the paper's preset.
_PAPER_OPTIONS: dict[str, dict[str, Any]] = {
    "DeepFM": {"hidden": [100], "batch_norm": True, "mlp_dropout": 0.5},
    "NFM": {"hidden": [256], "batch_norm": True, "mlp_dropout": 0.5},
    "AFM": {"temperature": 1.0},
}


def _paper_tables(data: str, preset: str, column: int, seeds: tuple[int, ...]) -> dict[str, Table]:
    def candidates(label: str) -> tuple[dict[str, Any], ...]:
        """The preset was published for IOFM, so each rival may try other settings too."""
        l2 = presets.load(preset)["attention_l2"]
        rates = grid(learning_rate=[0.01, 0.05])
        attention = grid(temperature=[10.0, 1.0], attention_l2=[l2, l2 / 10])
        if label.startswith("IOFM") and data != "frappe":  # the only data with a whole recipe
            return attention
        return {
            "DeepFM": rates,
            "NFM": rates,
            "AFM": (*grid(attention_l2=[l2, l2 / 10]), {"learning_rate": 0.1}),
            "IFM": attention,
        }.get(label, ({},))

    def row(label: str, x: float | None = None, **changes: Any) -> Row:
        if label == "FM":
            stage = {"pretrain": changes} if changes else {}
            found = Row(label, stage, pretraining=True, x=x)
        else:
            options = {"model": label.lower(), **_PAPER_OPTIONS.get(label, {}), **changes}
            found = Row(label, options, candidates=candidates(label) if x is None else ({},), x=x)
        if x is not None or label not in _PAPER_RMSE:
            return found
        published = (_PAPER_RMSE[label][column],)
        return replace(found, published=published, seeds=seeds if label in ("FM", "IOFM") else (0,))

    def table(title: str, rows: list[Row], axis: str | None = None) -> Table:
        return Table(title, data, preset, ("rmse",), rows, axis)

    def sweep(option: str, values: list[float], labels: tuple[str, ...], **fixed: float) -> Table:
        rows = [row(label, x, **{**fixed, option: x}) for label in labels for x in values]
        return table(f"Validation error against {option}", rows, option)

    # As in the paper's figures, each lambda is swept with the other one off.
    off = {"attention_l2": 0.0, "aware_l2": 0.0, "factor_l2": 0.0}
    tables = {
        "table2": table(
            "Table II", [row(n) for n in ("FM", "DeepFM", "NFM", "AFM", "IFM", "IOFM")]
        ),
        "table3": table("Table III", [row(n) for n in ("IOFM", "IOFM-NF", "IOFM-NS")]),
        "ablation": table("I and O alone", [row(n) for n in ("IOFM", "IOFM-I", "IOFM-O")]),
        "dropout": sweep("dropout", [0.0, 0.2, 0.4, 0.6, 0.8], ("FM", "AFM", "IOFM"), **off),
        "lambda1": sweep("attention_l2", [0.0, 1e-4, 1e-3, 1e-2, 1e-1], ("IOFM",), **off),
        "lambda2": sweep("aware_l2", [0.0, 1e-8, 1e-7, 1e-6, 1e-5], ("IOFM",), **off),
        "rank": sweep("rank_dim", [4, 8, 16, 32, 64, 128], ("IOFM",)),
    }
    return {f"{data}-{name}": table for name, table in tables.items()}


# The nine models of the DeepFM paper and our two, with (AUC, logloss) as published for Criteo
# there, and for Frappe at k=10 on the BARS leaderboard.
_CLICK_MODELS: list[tuple[str, str, Any, Any]] = [
    ("LR", "lr", (0.7686, 0.47762), (0.9356, None)),
    ("FM", "fm", (0.7892, 0.46077), (0.9671, None)),
    ("FNN", "fnn", (0.7963, 0.45738), None),
    ("IPNN", "ipnn", (0.7972, 0.45323), (0.9841, None)),
    ("OPNN", "opnn", (0.7982, 0.45256), None),
    ("PNN*", "pnn", (0.7987, 0.45214), None),
    ("LR & DNN", "widedeep", (0.7981, 0.46772), (0.9841, None)),
    ("FM & DNN", "fm-dnn", (0.7850, 0.45382), None),
    ("DeepFM", "deepfm", (0.8007, 0.45083), (0.9842, 0.1482)),
    ("IOFM", "iofm", None, None),
    ("DeepIOFM", "deepiofm", None, None),
]
_FRAPPE_MLP = {"hidden": [128, 128], "batch_norm": True, "mlp_dropout": 0.2}
_FRAPPE_DECAYS = grid(table_decay=[1e-4, 3e-4])
# Left to the trainer, the batch size follows the number of rows, so a sample works too.
_CRITEO = {"batch_size": None, "hidden": [128, 128], "epochs": 20, "patience": 2}


def _click_row(label: str, model: str, published: Any, candidates: Any, **options: Any) -> Row:
    options |= {"model": model, "pretrain": model == "fnn"}
    return Row(label, options, published, candidates)


def _frappe_row(label: str, model: str, k: int, published: Any = None) -> Row:
    return _click_row(label, model, published, _FRAPPE_DECAYS, embed_dim=k, **_FRAPPE_MLP)


TABLES = {
    "frappe-best": Table(
        "Beside the best on the BARS leaderboard",
        "frappe",
        "best-frappe",
        ("auc", "logloss"),
        [
            Row("IOFM, k=64", published=(0.9861, 0.1311), seeds=SEEDS),
            replace(_frappe_row("IOFM, k=10", "iofm", 10), seeds=SEEDS),
        ],
    ),
    "frappe-paper": Table(
        "The paper's recipe",
        "frappe",
        "paper-frappe",
        ("rmse",),
        [Row("IOFM", published=(0.3075,), seeds=SEEDS)],
    ),
    "frappe-rmse": Table(
        "RMSE with other sizes and training tricks",
        "frappe",
        "rmse-frappe",
        ("rmse",),
        [Row(f"IOFM, k={k}", {"embed_dim": k}, seeds=SEEDS) for k in (512, 1024)],
    ),
    "frappe-slides": Table(
        "The DeepFM paper's models at k=10, beside the BARS leaderboard",
        "frappe",
        "best-frappe",
        ("auc", "logloss"),
        [_frappe_row(label, model, 10, bars) for label, model, _, bars in _CLICK_MODELS],
    ),
    "frappe-k64": Table(
        "Other models with the settings of best-frappe",
        "frappe",
        "best-frappe",
        ("auc", "logloss"),
        [
            _frappe_row(name, name.lower(), 64)
            for name in ("FM", "AFM", "IFM", "DeepFM", "IOFM", "DeepIOFM")
        ],
    ),
    "criteo-slides": Table(
        "The DeepFM paper's models",
        "criteo",
        "criteo",
        ("auc", "logloss"),
        [
            _click_row(label, model, published, grid(table_decay=[1e-5, 1e-3, 1e-2]), **_CRITEO)
            for label, model, published, _ in _CLICK_MODELS
        ],
    ),
    **_paper_tables("frappe", "paper-frappe", 0, SEEDS),
    **_paper_tables("ml-tags", "paper-movielens", 1, (0,)),
}
