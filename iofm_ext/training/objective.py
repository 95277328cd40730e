"""What a run minimises: its batches, its step, its validation, and the pull of earlier rows."""

import torch

from iofm_ext.models import Model
from iofm_ext.optim import Adagrad, Adam
from iofm_ext.training.anchoring import Anchored
from iofm_ext.training.batches import Batch, Feed
from iofm_ext.training.evidence import Evidence
from iofm_ext.training.optimizing import build_optimizer
from iofm_ext.training.scoring import Validation
from iofm_ext.training.settings import TrainSettings, choose_device
from iofm_ext.training.softmax import SampledSoftmax
from iofm_ext.training.sources import Source, checksum_of, survey
from iofm_ext.training.step import Step, Updater
from iofm_ext.training.top_metrics import TopValidation


class Objective:
    """The task's loss on labelled rows. `held_by` stands in for those of an earlier run."""

    def __init__(
        self,
        model: Model,
        rows: Source,
        valid: Source | None,
        settings: TrainSettings,
        held_by: Evidence | None = None,
        label_scale: float = 1.0,
    ) -> None:
        self.model, self.rows, self.settings, self.held_by = model, rows, settings, held_by
        self.seen = survey(rows, settings.task, "training")
        checksum = None if valid is None else survey(valid, settings.task, "validation").checksum
        self.checksums = {"training data": self.seen.checksum, "validation data": checksum}
        self.validation = None if valid is None else self._validation(valid, label_scale)
        self.feed = self._feed()
        self.batch_weight = self.feed.rows_per_step * self.seen.mean_weight

    def optimizer(self) -> Adagrad | Adam | Anchored:
        if self.held_by and self.settings.table_decay:
            total_weight = self.batch_weight * self.feed.steps_per_epoch
            return Anchored(self.model, self.held_by, self.settings, total_weight)
        return build_optimizer(self.model, self.settings)

    def step(self, optimizer: Updater) -> Step:
        return Step(self.model, optimizer, self.settings, self.batch_weight)

    def _feed(self) -> Feed:
        return Feed(self.rows, self.settings, choose_device(self.settings.device))

    def _validation(self, valid: Source, label_scale: float) -> Validation | TopValidation | None:
        validation = Validation(valid, self.settings.task, self.seen.label_range, label_scale)
        validation.require(self.settings.monitored)
        return validation


class LogObjective(Objective):
    """The softmax of a log of positives."""

    def __init__(
        self,
        softmax: SampledSoftmax,
        valid: Source | None,
        settings: TrainSettings,
        held_by: Evidence | None,
    ) -> None:
        self._softmax = softmax
        super().__init__(softmax.model, softmax.rows, valid, settings, held_by)
        tensors = map(torch.from_numpy, softmax.catalogue.state()[1].values())
        self.checksums["item features and histories"] = f"{checksum_of(tensors):08x}"

    def step(self, optimizer: Updater) -> Step:
        return _SoftmaxStep(self._softmax, optimizer, self.settings, self.batch_weight)

    def _feed(self) -> Feed:
        return self._softmax.feed(self.settings)

    def _validation(self, valid: Source, label_scale: float) -> TopValidation | None:
        return self._softmax.validation


class _SoftmaxStep(Step):
    def __init__(
        self, softmax: SampledSoftmax, optimizer: Updater, settings: TrainSettings, weight: float
    ) -> None:
        super().__init__(softmax.model, optimizer, settings, weight)
        self._softmax = softmax

    def __call__(self, batch: Batch) -> None:
        draw = self._softmax.draw(batch)
        if self._lags:
            self._optimizer.catch_up(self._softmax.table_rows(draw))
        self._descend(self._softmax.margins(draw), batch)
