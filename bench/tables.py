"""The defaults beside CatBoost, LightGBM and a linear model, on real tables split 80/20.

    python bench/tables.py --data FOLDER [--tables bank criteo] [--models iofm fm] [--seeds 3]

A table whose file is not in the folder is left out; scikit-learn's bundled ones need none.
Classifiers are measured by test AUC, and regressors by test R^2. The linear model's strength of
regularisation is cross-validated; the trees have their libraries' defaults.

lme4/, mlmRev/ and nycflights13/ hold those R packages' tables as CSV, and hospital/ the UCI table
of diabetes in 130 US hospitals (Strack et al. 2014).
"""

import argparse
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
import pandas as pd
import torch
from sklearn import datasets, linear_model, metrics, preprocessing
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

import iofm_ext

Table = tuple[pd.DataFrame, pd.Series]


def _csv(file: str, label: Any, folder: Path, **reading: Any) -> Table:
    frame = pd.read_csv(folder / file, **reading)
    labels = frame.pop(label)
    return frame.rename(columns=str).reset_index(drop=True), labels.reset_index(drop=True)


def _bundled(name: str, positive: list[int] | None, folder: Path) -> Table:
    frame, labels = getattr(datasets, f"load_{name}")(return_X_y=True, as_frame=True)
    return frame, labels if positive is None else labels.isin(positive)


def _above(file: str, label: str, least: float, folder: Path, **reading: Any) -> Table:
    frame, amounts = _csv(file, label, folder, index_col=False, **reading)
    return frame, amounts >= least


def _readmitted(folder: Path) -> Table:
    frame, outcomes = _csv("hospital/diabetic_data.csv", "readmitted", folder, nrows=30_000)
    return frame.drop(columns="encounter_id"), outcomes != "NO"


_FLIGHT = ["day", "hour", "carrier", "flight", "tailnum", "origin", "dest", "distance", "arr_delay"]
_ANSWER = ["Anger", "Gender", "item", "id", "btype", "situ", "mode", "r2"]
_EXAM = ["lea", "school", "gender", "age", "gcsescore", "score"]
_PUPIL = ["id", "sch", "tch", "gr", "cltype", "exp", "ses", "sx", "eth", "birthq", "math"]
TABLES: dict[str, Callable[[Path], Table]] = {
    "bank": partial(_csv, "bank/bank.csv", "y", sep=";"),
    "criteo": partial(_csv, "criteo/train.tsv", 0, sep="\t", header=None),
    "avazu": partial(_csv, "avazu/indexed.csv", "click"),
    "amazon": partial(_csv, "amazon/train.csv", "ACTION"),
    "coupon": partial(_csv, "coupon/coupon.csv", "Y", sep=";"),
    "adult": partial(_csv, "adult/adult.csv", "income"),
    "hospital": _readmitted,
    # These five had no part in choosing the defaults.
    "lectures": partial(_above, "lme4/InstEval.csv", "y", 4, usecols=lambda c: c != "rownames"),
    "answers": partial(_csv, "lme4/VerbAgg.csv", "r2", usecols=_ANSWER),
    "flights": partial(
        _above, "nycflights13/flights.csv", "arr_delay", 15, usecols=_FLIGHT, nrows=27_004
    ),  # January's
    "chemistry": partial(_above, "mlmRev/Chem97.csv", "score", 8, usecols=_EXAM),
    "pupils": partial(_above, "mlmRev/star.csv", "math", 560, usecols=_PUPIL),
}
FURTHER_TABLES: dict[str, Callable[[Path], Table]] = {
    "ratings": partial(_csv, "movielens/ratings.csv", "rating"),
    "liked": partial(_above, "movielens/ratings.csv", "rating", 4),
    "cancer": partial(_bundled, "breast_cancer", [1]),
    "digits-odd": partial(_bundled, "digits", [1, 3, 5, 7, 9]),
    "wine": partial(_bundled, "wine", [1]),
    "iris": partial(_bundled, "iris", [1]),
    "diabetes": partial(_bundled, "diabetes", None),
}
# The columns of numbers that the rivals are told are ids. iofm_ext is told nothing.
IDS = re.compile(
    r"C1|C1[4-9]|C2[01]|RESOURCE|MGR_ID|ROLE_.*|s|d|dept|flight|lea|school|sch|tch|.*(id|Id|_nbr)"
)


def rivals_on(frame: pd.DataFrame, binary: bool) -> dict[str, Any]:
    import catboost
    import lightgbm

    quantities = frame.select_dtypes("number")
    numbers = [c for c in quantities if not IDS.fullmatch(c) and frame[c].nunique() > 2]
    categories = [name for name in frame if name not in numbers]
    one_hot = preprocessing.OneHotEncoder(handle_unknown="ignore")
    scaled = make_pipeline(SimpleImputer(), preprocessing.StandardScaler())
    binned = make_pipeline(
        SimpleImputer(), preprocessing.KBinsDiscretizer(10, quantile_method="averaged_inverted_cdf")
    )
    strengths = np.logspace(-2, 2, 9)
    linear: Any = partial(linear_model.RidgeCV, strengths, cv=3)
    if binary:
        linear = partial(
            linear_model.LogisticRegressionCV, alphas=1 / strengths, cv=3, scoring="neg_log_loss"
        )

    def on_columns(for_numbers: Any) -> Any:
        columns = make_column_transformer((one_hot, categories), (for_numbers, numbers))
        return make_pipeline(columns, linear())

    def on_ids(dtype: str, model: Any) -> Any:
        def typed(rows: pd.DataFrame) -> pd.DataFrame:
            return rows.assign(**{c: rows[c].map(str).astype(dtype) for c in categories})

        return make_pipeline(preprocessing.FunctionTransformer(typed), model)

    kind, threads = "Classifier" if binary else "Regressor", torch.get_num_threads()
    return {
        "linear": on_columns(scaled),
        "linear on bins": on_columns(binned),
        "lightgbm": on_ids(
            "category", getattr(lightgbm, f"LGBM{kind}")(n_jobs=threads, verbose=-1)
        ),
        "catboost": on_ids(
            "object",
            getattr(catboost, f"CatBoost{kind}")(
                cat_features=categories,
                thread_count=threads,
                silent=True,
                allow_writing_files=False,
            ),
        ),
    }


def trial(model: Any, table: Table, seed: int) -> tuple[float, float]:
    """The test metric, and the CPU seconds of the fit."""
    binary = table[1].nunique() == 2
    train, test, labels, truth = train_test_split(
        *table, test_size=0.2, random_state=seed, stratify=table[1] if binary else None
    )
    began = time.process_time()
    model.fit(train, labels)
    seconds = time.process_time() - began
    if binary:
        return float(metrics.roc_auc_score(truth, model.predict_proba(test)[:, 1])), seconds
    return float(metrics.r2_score(truth, model.predict(test))), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument(
        "--tables", nargs="+", choices=TABLES | FURTHER_TABLES, default=list(TABLES)
    )
    parser.add_argument("--models", nargs="+", default=["iofm"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    whole = arguments.tables == list(TABLES)
    results = harness.Results("-".join(["tables", *([] if whole else arguments.tables)]))
    for name in arguments.tables:
        try:
            table = (TABLES | FURTHER_TABLES)[name](arguments.data)
        except FileNotFoundError as error:
            print(f"{name}: left out, no {error.filename}")
            continue
        binary = table[1].nunique() == 2
        ours = iofm_ext.Classifier if binary else iofm_ext.Regressor
        rivals = rivals_on(table[0], binary) | {model: ours(model) for model in arguments.models}
        metric, seeds = "auc" if binary else "r2", range(arguments.seeds)
        for rival, model in rivals.items():
            with results.row(table=name, rows=len(table[0]), model=rival, metric=metric) as row:
                trials = np.array([trial(model, table, seed) for seed in seeds])
                row["by_seed"] = trials[:, 0].tolist()
                mean, seconds = row["mean"], row["cpu_seconds"] = trials.mean(0).tolist()
                print(f"{name:<11} {rival:<15} {metric} {mean:.4f} {seconds:6.1f} s", flush=True)
    results.finish()


if __name__ == "__main__":
    main()
