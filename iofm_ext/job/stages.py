"""Running a plan: the FM if it has one, the model, its crosses, and all again for the refit."""

from __future__ import annotations

import math
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from iofm_ext.job.dataset import Split
from iofm_ext.job.decide import Job
from iofm_ext.job.outliers import warn_of_lost_class
from iofm_ext.job.output import (
    Output,
    as_trained,
    calibrated,
    fresh_shift,
    held_out_metrics,
    label_scale,
    level_bias,
    shrunk,
    trust,
)
from iofm_ext.job.plan import Plan
from iofm_ext.job.recency import half_life
from iofm_ext.job.result import TrainedModel
from iofm_ext.models import Model
from iofm_ext.training import History, distributed, predict_scores
from iofm_ext.training.crosses.cells import Crosses
from iofm_ext.training.evidence import Evidence, measure, measure_softmax
from iofm_ext.training.loop import Fitting, OnCheck
from iofm_ext.training.metrics import Floats
from iofm_ext.training.objective import LogObjective, Objective
from iofm_ext.training.softmax import SampledSoftmax
from iofm_ext.training.sources import checksum_of, read

if TYPE_CHECKING:
    from iofm_ext.job.blending import Blending


def run(job: Job, progress: bool = False, on_check: OnCheck | None = None) -> TrainedModel:
    """Train as the plan says. The checkpoints outlive the call: `checkpoint_files` names them.

    `on_check` sees the checks of the history that is returned, so not those of the FM or the refit.
    """
    progress = progress and distributed.is_writer()
    checkpoints = job.checkpoints
    first = _Pass(job, job.plan, job.split, progress)  # the last that can refuse the run
    if not checkpoints.resume and distributed.is_writer():
        for file in checkpoints.files.values():  # a later --resume must not find another run's
            file.unlink(missing_ok=True)
    first.say(job.split.encoder.schema())
    history, fm_history = first.train("", on_check)
    plan, last = job.plan.describing(first.model), first
    scores, valid = None, job.split.valid
    if valid is not None and plan.task in ("binary", "regression"):
        scores = predict_scores(first.model, valid).double().numpy()
    crosses = first.crosses(scores)
    if crosses and scores is not None and valid is not None:
        scores = crosses.blended(scores, valid)
    output, kept = _corrected(job, first, scores)
    if scores is not None:
        history.final = held_out_metrics(plan, scores, output, job.split)
        if crosses:
            first.say(f"crosses bring {plan.monitor} to {history.final[plan.monitored]:.4f}")

    if plan.refit and history.stopped not in ("diverged", "callback"):
        first.say("training again with the held-out rows, for as many epochs as were best")
        again = _for_refit(plan, history, checkpoints.defaults("-refit"))
        if plan.fm and fm_history:
            again = replace(
                again, fm=_for_refit(plan.fm, fm_history, checkpoints.defaults("-refit-fm"))
            )
        last = _Pass(job, again, job.dataset.whole(plan), progress)
        last.train("-refit")
        output = replace(last.output, fresh_shift=output.fresh_shift)
        crosses = crosses and last.crosses(None, crosses)
    if kept < 1:
        first.say(f"validation shows little signal: scores keep {kept:.0%} of their spread")
        output = shrunk(plan, output, last.mean_label, kept)

    # Keeping a share r of the negatives multiplies every row's odds by 1 / r.
    output = replace(output, shift=output.shift + output.fresh_shift + math.log(plan.negative_rate))
    encoder = last.split.encoder
    if encoder.classes:
        first.say(f"scores are the probability of the class {encoder.classes[1]!r}")
    # Without a refit too, users have seen the items that were held out.
    whole = job.dataset.whole(plan) if plan.task == "recommend" and last is first else last.split
    catalogue = None
    if whole.positives:
        known = job.continue_from and job.continue_from.catalogue
        events = half_life(first.model, job.split, plan, known.half_life if known else None)
        catalogue = replace(whole.positives.catalogue, half_life=events)
        if events:
            first.say(f"items go out of fashion: popularity fades by half in {events:,} rows")
    return TrainedModel(
        plan, last.model, encoder, output, history, job.readers, last.evidence(), catalogue, crosses
    )


def _for_refit(plan: Plan, history: History, begun: dict[str, Any]) -> Plan:
    return replace(replace(plan, epochs=history.best.epoch), **begun)


def _corrected(job: Job, first: _Pass, scores: Floats | None) -> tuple[Output, float]:
    """From the held-out rows' scores: the line, and the share of its spread to keep."""
    plan, split, earlier = job.plan, job.split, job.continue_from
    output, mean_label = first.output, first.mean_label
    if plan.calibrate and scores is not None:
        output = calibrated(scores, output, split)
    elif plan.calibrate and earlier:  # a trickle keeps the earlier line
        shift = earlier.output.shift - math.log(earlier.plan.negative_rate)
        output = replace(output, scale=earlier.output.scale, shift=shift)
    elif earlier:
        output = replace(output, fresh_shift=earlier.output.fresh_shift)
    kept = (
        trust(plan, scores, output, split, mean_label)
        if plan.shrink and scores is not None
        else 1.0
    )
    if earlier:  # more rows take no trust away, whatever a few held-out ones say
        return output, max(kept, earlier.output.kept)
    if _keeps_the_rate(plan) and scores is not None and plan.hold_out and not plan.time:
        shift = fresh_shift(scores, shrunk(plan, output, mean_label, kept), split, mean_label)
        output = replace(output, fresh_shift=shift)
    return output, kept


def _keeps_the_rate(plan: Plan) -> bool:
    """Whether the predicted positives are to be as many as the training rows had."""
    return plan.task == "binary" and not (plan.calibrate or plan.label_smoothing)


def _resampling_shift(plan: Plan, earlier: TrainedModel) -> float:
    """What an earlier network's scores lack on rows that kept another share of the negatives."""
    odds = earlier.plan.negative_rate / plan.negative_rate
    return math.log(odds) * earlier.output.kept / earlier.output.scale


class _Pass:
    """A plan's models on one split of the rows: built and checked at once, and trained later."""

    def __init__(self, job: Job, plan: Plan, split: Split, progress: bool) -> None:
        self.split, self._plan, self._job, self._progress = split, plan, job, progress
        earlier, dims = job.continue_from or job.from_fm, split.encoder.field_dims
        self.output = label_scale(plan, split, earlier.output if earlier else None)
        self._start = _checksum(earlier.model) if earlier else None
        with plan.seeded():
            grown = _grown(earlier, dims) if earlier else None
        self._observations = plan.observations * len(split.rows) / len(job.split.rows)
        self._earlier: Evidence | None = None
        self._earlier_crosses: Crosses | None = None
        self._softmax: SampledSoftmax | None = None
        if grown is not None and job.continue_from:
            self.model = grown
            self.model.use_backend(plan.backend)
            self.model.bias.detach().add_(_resampling_shift(plan, job.continue_from))
            self._earlier = self._earlier_evidence(job.continue_from)
        else:
            self.model = plan.build(split.encoder)
            if grown is not None:
                self.model.start_from(grown)
        if split.positives:
            rows = read(split.rows, 0, len(split.rows))
            self._softmax = SampledSoftmax(self.model, split.encoder, rows, split.positives, plan)
        self._main = self._fitting(plan, self.model)
        self._fm = self._fitting(plan.fm, plan.fm.build(split.encoder)) if plan.fm else None

    @property
    def mean_label(self) -> float:
        """Of the training rows, on the users' scale."""
        return self._main.objective.seen.mean_label * self.output.scale + self.output.shift

    def train(self, stage: str, on_check: OnCheck | None = None) -> tuple[History, History | None]:
        fm_history = None
        if self._earlier and self._plan.task == "binary" and not stage:
            warn_of_lost_class(self.model, self.split, self._main.objective.seen.label_range)
        if self._fm is not None:
            fm_history = self._run("fm", self._fm, f"{stage}-fm", None)
            self._start = _checksum(self._fm.model)
            self._level(self._fm)
            self.model.start_from(self._fm.model)
            self._fm = None
        if self._plan.crosses and (earlier := self._job.continue_from) and earlier.crosses:
            crosses = earlier.crosses.shifted(_resampling_shift(self._plan, earlier))
            self._earlier_crosses = self._blending().reweighed(
                crosses, earlier.observations, self.model
            )
        history = self._run(self._plan.model_name, self._main, stage, on_check)
        self._level(self._main)
        return history, fm_history

    def crosses(self, scores: Floats | None, first: Crosses | None = None) -> Crosses | None:
        """From the network's `scores` of held-out rows, or like the `first` pass's."""
        if self._earlier_crosses:
            return self._blending().continued(self._earlier_crosses)
        if first:
            return self._blending().refitted(first, self._job.split.encoder)
        return (
            self._blending().chosen(scores) if self._plan.crosses and scores is not None else None
        )

    def _blending(self) -> Blending:
        from iofm_ext.job.blending import Blending  # which imports SciPy

        return Blending(self._plan, self.split, self.output, self._observations)

    def evidence(self) -> Evidence:
        """Of all the rows that the model has been trained on."""
        own = self._measured()
        return self._earlier.plus(own) if self._earlier else own

    def _measured(self) -> Evidence:
        if self._softmax:
            return measure_softmax(self.model, self._softmax, self._plan, self._observations)
        return measure(self.model, self.split.rows, self._plan, self._observations)

    def _earlier_evidence(self, earlier: TrainedModel) -> Evidence:
        known = earlier.evidence or self._measured().assumed_of(
            self.model, earlier.model, earlier.observations
        )
        return known.grown(earlier.model, self.model).faded_by(self._observations)

    def say(self, text: str) -> None:
        if self._progress:
            print(text, file=sys.stderr, flush=True)

    def _fitting(self, plan: Plan, model: Model) -> Fitting:
        held_by = self._earlier and self._earlier.times(plan.earlier_weight)
        if self._softmax:
            return Fitting(LogObjective(self._softmax, self.split.valid, plan, held_by))
        split, output = self.split, self.output
        rows = as_trained(split.rows, plan, split, output)
        valid = None if split.valid is None else as_trained(split.valid, plan, split, output)
        return Fitting(Objective(model, rows, valid, plan, held_by, output.scale))

    def _run(self, name: str, fitting: Fitting, stage: str, on_check: OnCheck | None) -> History:
        size = sum(parameter.numel() for parameter in fitting.model.parameters())
        self.say(
            f"training {name} ({size:,} parameters) on {len(self.split.rows):,} rows, "
            f"with {len(self.split.valid or ()):,} for validation"
        )
        identity = {"the model to start from": self._start}
        file, resume = self._job.checkpoints.files.get(stage), self._job.checkpoints.resume
        return fitting.run(file, resume, self._progress, identity, on_check)

    def _level(self, fitting: Fitting) -> None:
        if _keeps_the_rate(self._plan) and not self._earlier and fitting.model.bias.requires_grad:
            level_bias(fitting.model, self.split.rows, fitting.objective.seen.mean_label)


def _grown(earlier: TrainedModel, dims: list[int]) -> Model:
    model = earlier.model.grown(dims)
    for field, (first, size) in zip(earlier.encoder.fields, model.fields.spans, strict=True):
        for table in model.tables() if field.stand_in else ():
            rows = table.weight.detach()[first : first + size]
            rows[field.size :] = rows[field.stand_in]
    return model


def _checksum(model: Model) -> str:
    return f"{checksum_of(model.state_dict().values()):08x}"
