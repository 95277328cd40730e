"""scikit-learn estimators over the jobs that the command line uses."""

from __future__ import annotations

import functools
import operator
import os
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, make_dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import column_or_1d

from iofm_ext import job
from iofm_ext.data import Reading, UnknownTally, open_source
from iofm_ext.data.log import as_integers
from iofm_ext.data.read.frames import Frame, as_series
from iofm_ext.models import Model
from iofm_ext.options import OPTIONS, ReadingOptions, RoleOptions, declared_in
from iofm_ext.trained import Predictor, Ranking, model_file, pictures
from iofm_ext.trained.explain import Explanation, explain
from iofm_ext.trained.export import export_onnx
from iofm_ext.trained.recommending import RecommendingPredictor
from iofm_ext.training import History, metrics
from iofm_ext.training.access import Readers
from iofm_ext.training.loop import OnCheck
from iofm_ext.training.metrics import Floats
from iofm_ext.training.retrieval import SHORTLIST
from iofm_ext.training.storage import PathLike
from iofm_ext.training.top_metrics import TOP

_PARAMETERS = [name for name, option in OPTIONS.items() if option.parameter]
_NO_CHANCE = 10  # labels beside the commonest; with fewer, a feature may equal them
_READING = list(declared_in(ReadingOptions))
_reading_of = operator.attrgetter(*_READING)


# scikit-learn reads the parameters from the constructor's signature, so it is made of the options.
_Parameters: Any = make_dataclass(
    "_Parameters",
    [(name, Any, field(default=None, kw_only=name != "model")) for name in _PARAMETERS],
    eq=False,
    repr=False,
)


@functools.lru_cache(16)
def _reading(values: tuple[Any, ...]) -> Reading:
    return Reading(**dict(zip(_READING, values, strict=True)))


@dataclass(eq=False, repr=False, kw_only=True)
class Estimator(_Parameters, BaseEstimator):
    """What the estimators share. The parameters are the options of docs/options.md.

    None leaves one to the preset, and then to the defaults for the data at hand.

    `X` is a pandas or polars frame, a dict of columns, one row as a dict, a list of such rows,
    an array, a sparse matrix, or the path or glob of files. `y`, `sample_weight` and `groups` are
    arrays, or names of columns in `X`.
    """

    random_state: Any = 0
    verbose: bool = False

    _task: ClassVar[str]

    if TYPE_CHECKING:

        def __init__(self, model: str | type[Model] | None = None, **options: Any) -> None: ...

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        valid: Any = None,
        from_fm: Estimator | None = None,
        on_check: OnCheck | None = None,
    ) -> Self:
        """Train from scratch, or from the embeddings of the fitted FM estimator `from_fm`.

        `valid` is `(X, y[, sample_weight[, groups]])`, or data with the named columns. Without it,
        some rows are held out. `on_check` sees each check of `history_`; True stops the run.
        """
        start = None if from_fm is None else from_fm._fitted()
        return self._train(X, (y, sample_weight, groups), valid, on_check, from_fm=start)

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        valid: Any = None,
        on_check: OnCheck | None = None,
    ) -> Self:
        """Train further on newer rows, whose new values join the vocabulary."""
        targets, earlier = (y, sample_weight, groups), self._earlier(X)
        return self._train(X, targets, valid, on_check, continue_from=earlier)

    def predict(self, X: Any) -> Any:
        predictor = self._fitted()
        return predictor.finish(predictor.decide(self._rows(X)))

    def evaluate(
        self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None
    ) -> dict[str, float]:
        """The task's metrics by name. Without `y`, the label's column is the one of training."""
        names, source = self._labelled(X, (y, sample_weight, groups))
        return self._fitted().evaluate(source, **names)

    def explain(self, X: Any) -> Explanation:
        """Each row's raw score as a sum of named terms."""
        predictor = self._fitted()
        return explain(predictor, predictor.encoder.encode(self._rows(X)))

    def rank(self, context: Any, candidates: Any, top: int | None = None) -> Ranking:
        """The positions and scores of the best `candidates` beside one row of `context`."""
        return self._fitted().rank(self._source(context), self._source(candidates), top)

    def unknown_shares(self, X: Any) -> dict[str, float]:
        """For each field, the share of the values in `X` that are scored as unknown."""
        predictor = self._fitted()
        tally = UnknownTally(predictor.encoder)
        for rows in predictor.encode(self._rows(X)):
            tally.add(rows)
        return tally.shares()

    def plot_history(self, path: PathLike | None = None) -> Any:
        """The learning curves as a matplotlib figure, also saved if a path is given."""
        return pictures.learning_curves(self.history_, path)

    def save(self, path: PathLike) -> None:
        model_file.save(self._fitted(), path)

    def export(self, path: PathLike, encoded: bool = False) -> float:
        """Write ONNX that takes raw columns, or if `encoded` ids; returns onnxruntime's error."""
        return export_onnx(self._fitted(), path, encoded)

    @property
    def model_(self) -> Model:
        return self._fitted().model

    @property
    def history_(self) -> History:
        return self._fitted().history

    @property
    def plan_(self) -> job.Plan:
        return self._fitted().plan

    @property
    def schema_(self) -> str:
        return self._fitted().encoder.schema()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.categorical = inputs.string = inputs.sparse = inputs.allow_nan = True
        tags.target_tags.required = True
        return tags

    def _fitted(self) -> Predictor:
        if not hasattr(self, "predictor_"):
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet: call fit first")
        return self.predictor_

    def _earlier(self, X: Any) -> Predictor | None:
        if earlier := getattr(self, "predictor_", None):
            self._rows(X)  # refuses an array of another width
        return earlier

    def _source(self, X: Any, y: Any = None, weights: Any = None, groups: Any = None) -> Any:
        if isinstance(X, np.ndarray) and (X.ndim != 2 or not X.shape[1] or X.dtype.kind == "c"):
            check_array(X, dtype=None, ensure_all_finite=False)  # refuses it, in the usual words
        return open_source(X, y, weights, groups, _reading(_reading_of(self)))

    def _rows(self, X: Any) -> Any:
        """The source of rows for the fitted model. An array's columns have only their number."""
        source, most = self._source(X), len(self._fitted().encoder.layout)
        if isinstance(X, np.ndarray) and most and not self.n_features_in_ <= X.shape[1] <= most:
            raise ValueError(
                f"X has {X.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input"
            )
        return source

    def _labelled(self, X: Any, targets: tuple[Any, ...]) -> tuple[dict[str, Any], Any]:
        """The targets that are names of columns, and a source that holds those that are arrays."""
        roles = zip(declared_in(RoleOptions), targets, strict=False)
        names = {role: target for role, target in roles if isinstance(target, str)}
        arrays = [None if isinstance(target, str) else _vector(target) for target in targets]
        return names, self._source(X, *arrays)

    def _apart(self, X: Any, y: Any) -> tuple[Any, Any]:
        """X and y such that no feature holds the labels, as one does in fit(frame, frame.click)."""
        if isinstance(y, str | None) or not isinstance(frame := self._source(X), Frame):
            return X, y
        equal = frame.columns_equal_to(as_series(y := _vector(y), "the labels"))
        if isinstance(own := getattr(y, "name", None), str) and own in equal:
            return frame, own
        leaks = [name for name in equal if name not in (self.get_params()["columns"] or ())]
        if leaks and len(y) - max(Counter(np.asarray(y)).values(), default=0) >= _NO_CHANCE:
            for name in leaks:
                warnings.warn(f"column {name!r} holds the labels, so it is not used", stacklevel=4)
                frame = frame.without(name)
        return frame, y

    def _options(self) -> dict[str, Any]:
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        options = {name: getattr(self, name) for name in _PARAMETERS}
        return options | {"task": self._task, "seed": seed}

    def _train(
        self,
        X: Any,
        targets: tuple[Any, ...],
        valid: Any,
        on_check: OnCheck | None,
        classes: list[Any] | None = None,
        **start: Any,
    ) -> Self:
        if targets[0] is None and isinstance(X, np.ndarray) and self._task != "recommend":
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        features, label = self._apart(X, targets[0])
        names, source = self._labelled(features, (label, *targets[1:]))
        readers = Readers.of(X, valid[0] if isinstance(valid, tuple) else None)
        if isinstance(valid, tuple):
            valid = self._labelled(valid[0], valid[1:])[1]
        options = self._options() | names | {"classes": classes}
        decided = job.decide(source, options, valid=valid, readers=readers, **start)
        self._adopt(Predictor.of(job.run(decided, progress=self.verbose, on_check=on_check)))
        return self

    def _adopt(self, predictor: Predictor) -> None:
        self.predictor_ = predictor
        encoder, plan = predictor.encoder, predictor.plan
        roles = {plan.label, plan.weight} - set(encoder.columns)
        names = [name for name in encoder.layout if name and name not in roles]
        self.n_features_in_ = getattr(encoder, "matrix_width", None) or len(names)
        self.feature_names_in_ = np.array(names, dtype=object)


class Classifier(ClassifierMixin, Estimator):
    """Two classes, such as click and no click. See `Estimator` for what the methods take."""

    _task = "binary"

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        groups: Any = None,
        valid: Any = None,
        on_check: OnCheck | None = None,
        classes: Any = None,
    ) -> Any:
        """As in `Estimator`. With both `classes` named, the first rows may have only one."""
        if classes is not None and len(classes := np.unique(list(classes)).tolist()) != 2:
            raise ValueError(f"Only binary classification is supported, not classes={classes}")
        targets, earlier = (y, sample_weight, groups), self._earlier(X)
        return self._train(X, targets, valid, on_check, classes, continue_from=earlier)

    def decision_function(self, X: Any) -> Floats:
        """The log-odds of `classes_[1]`."""
        return self._fitted().decide(self._rows(X)) * self._sign

    def predict_proba(self, X: Any) -> Floats:
        """[n, 2], in the order of `classes_`."""
        return metrics.sigmoid(self.decision_function(X)[:, None] * _SIGNS)

    def predict(self, X: Any) -> Any:
        positive = self.decision_function(X) > 0
        return self.classes_[positive.astype(np.intp)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _adopt(self, predictor: Predictor) -> None:
        super()._adopt(predictor)
        classes = np.array(predictor.encoder.classes)  # the positive one is last
        order = classes.argsort()  # scikit-learn's scorers take them to be sorted
        self.classes_, self.positive_class_ = classes[order], classes[1]
        self._sign = 1.0 if order[1] == 1 else -1.0


class Regressor(RegressorMixin, Estimator):
    """Numbers of any scale. Predictions stay within the range of the training labels."""

    _task = "regression"


class Ranker(Estimator):
    """Orders the rows within each of `groups`, such as a user's, with a pairwise loss."""

    _task = "ranking"

    def score(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None) -> float:
        """The AUC within groups."""
        return self.evaluate(X, y, sample_weight, groups)["group_auc"]


@dataclass(eq=False, repr=False, kw_only=True)
class Recommender(Estimator):
    """Learns from a log of positives which items each user will take next.

    `user`, `item`, `time` and `weight` name columns of the log. Its other columns are context.
    """

    user: str = "user"
    item: str = "item"
    weight: str | None = None

    _task = "recommend"

    def fit(  # type: ignore[override]
        self, log: Any, items: Any = None, valid: Any = None, on_check: OnCheck | None = None
    ) -> Self:
        """`items` is a table with the item's column and its features. `valid` is a later log."""
        return self._train(log, (None,), valid, on_check, items=items)

    def partial_fit(  # type: ignore[override]
        self, log: Any, items: Any = None, valid: Any = None, on_check: OnCheck | None = None
    ) -> Self:
        """Train further on a newer log, whose users and items join the catalogue."""
        earlier = self._earlier(log)
        return self._train(log, (None,), valid, on_check, items=items, continue_from=earlier)

    def recommend(
        self,
        users: Any,
        top: int = TOP,
        include_seen: bool = False,
        allowed: Any = None,
        shortlist: int = SHORTLIST,
    ) -> dict[str, np.ndarray]:
        """Columns named as the user's, "rank", as the item's, and "score", in the users' order.

        `users` is an id, a list of ids, or a table with their column and any context. `allowed`
        is a list or a table of the items to choose from. A file is given as a `Path`.
        An attentional model scores the `shortlist` items that a dot product finds best.
        """
        predictor = self._recommending()
        names = [str(predictor.plan.user), "rank", str(predictor.plan.item), "score"]
        if len(set(names)) < len(names):
            raise ValueError("the columns of the user and the item cannot be called rank or score")
        allowed = None if allowed is None else self._table(allowed, names[2])
        users = self._table(users, names[0])
        parts = list(predictor.recommend(users, top, include_seen, allowed, None, shortlist))
        columns = list(map(np.concatenate, zip(*parts, strict=True))) or [np.empty(0)] * len(names)
        if all(issubclass(kind, Integral) for kind in set(map(type, columns[0]))):
            columns[0] = as_integers(columns[0].tolist())
        return dict(zip(names, columns, strict=True))

    def evaluate(  # type: ignore[override]
        self, log: Any, top: int = TOP, include_seen: bool = False, shortlist: int = SHORTLIST
    ) -> dict[str, float]:
        """NDCG, recall and hit rate at `top` on a later log, and the same for popularity."""
        return self._recommending().evaluate(self._source(log), None, top, include_seen, shortlist)

    def score(self, log: Any, y: None = None) -> float:
        """NDCG at 10."""
        return self.evaluate(log)["ndcg"]

    def _recommending(self) -> RecommendingPredictor:
        predictor = self._fitted()
        assert isinstance(predictor, RecommendingPredictor)
        return predictor

    def _table(self, given: Any, name: str) -> Any:
        """Ids alone become a table with that column."""
        if isinstance(given, str | Integral):
            given = [given]
        if isinstance(given, set | frozenset | range):
            given = list(given)
        if isinstance(given, list | tuple):
            is_table = bool(given) and isinstance(given[0], Mapping | os.PathLike)
        else:
            is_table = len(getattr(given, "shape", ())) != 1
        return self._source(given if is_table else {name: as_series(given, f"the {name}s")})

    def _labelled(self, X: Any, targets: tuple[Any, ...]) -> tuple[dict[str, Any], Any]:
        return {"user": self.user, "item": self.item, "weight": self.weight}, self._source(X)


_SIGNS = np.array([-1.0, 1.0])
_BY_TASK = {kind._task: kind for kind in (Classifier, Regressor, Ranker, Recommender)}


def load(
    path: PathLike, device: str = "auto", backend: str = "auto", model: type[Model] | None = None
) -> Any:
    """The fitted `Classifier`, `Regressor`, `Ranker` or `Recommender` that a model file holds.

    `model` is the class, if it was trained with one of your own.
    """
    predictor = model_file.load(path, model).to(device, backend)
    plan = predictor.plan
    # How its training files were laid out, and where it ran, say nothing about what comes next.
    parameters = {k: v for k, v in plan.stated.items() if k in _PARAMETERS and k not in _READING}
    parameters |= {"model": plan.model, "device": device, "backend": backend}
    if plan.task == "recommend":
        parameters |= {"user": plan.user, "item": plan.item, "weight": plan.weight}
    estimator = _BY_TASK[plan.task](**parameters, random_state=plan.seed)
    estimator._adopt(predictor)
    return estimator


def _vector(target: Any) -> Any:
    """A one-column table as a vector, with scikit-learn's usual warning."""
    return column_or_1d(target, warn=True) if len(getattr(target, "shape", ())) == 2 else target
