"""A run in progress: steps, the checks between them, and the state that a checkpoint holds."""

import bisect
import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
from torch import Tensor

from iofm_ext.training import distributed
from iofm_ext.training.averaging import WeightAverage
from iofm_ext.training.batches import Batch, Feed
from iofm_ext.training.checkpoint import Sections
from iofm_ext.training.history import Check, History
from iofm_ext.training.objective import Objective
from iofm_ext.training.optimizing import group_rate
from iofm_ext.training.randomness import seed_draws
from iofm_ext.training.step import GraphedStep

# The host looks at the loss, and may write a checkpoint, only after a leg of this many steps.
LEG_STEPS = 32
_MOST_CHECKS_PER_EPOCH = 8


class Run:
    """`sweep_steps` is how many steps cost about as much as one pass over all the weights."""

    def __init__(self, objective: Objective, sweep_steps: int) -> None:
        model, settings, validation = objective.model, objective.settings, objective.validation
        self._model, self._validation, self._settings = model, validation, settings
        self._device = next(model.parameters()).device
        self._epoch_steps = objective.feed.steps_per_epoch
        self._last_step = max(round(settings.epochs * self._epoch_steps), 1)
        self._batch_weight = objective.batch_weight
        self._check_steps = self._plan_checks(objective.feed, sweep_steps)

        self._optimizer = objective.optimizer()
        self._step = objective.step(self._optimizer)
        self._take_step: Callable[[Batch], None] = self._step
        if settings.cuda_graph and self._device.type == "cuda" and distributed.world_size() == 1:
            self._take_step = GraphedStep(self._step)
        self._average = None
        if settings.average_epochs:
            time_constant = settings.average_epochs * self._epoch_steps
            self._average = WeightAverage(model, time_constant, sweep_steps)

        self.step = 0
        self.history = History(None if validation is None else settings.monitored)
        self._best = {name: t.to("cpu", copy=True) for name, t in model.state_dict().items()}
        self._learning_rate = settings.first_learning_rate
        self._cut_at = 0
        self._loss_since_check = 0.0
        self._began = time.monotonic()

    def run_leg(self, batches: Iterator[Batch]) -> Check | None:
        """Take some steps, and return the check that follows them if one is due."""
        done = self.step % self._epoch_steps
        to_check = self._check_steps[bisect.bisect_right(self._check_steps, done)] - done
        to_check = min(to_check, self._last_step - self.step)
        steps = min(LEG_STEPS, to_check)
        self._seed_dropout()
        for batch in itertools.islice(batches, steps):
            self._take_step(batch)
            self.step += 1
            if self._average is not None and self.step % self._average.interval == 0:
                self._optimizer.catch_up()
                self._average.sample(self.step)
        self._loss_since_check += float(distributed.add_up(self._step.loss_sum))
        self._step.loss_sum.zero_()
        if not math.isfinite(self._loss_since_check):
            self.history.stopped = "diverged"
            return None
        return self._check() if steps == to_check else None

    def restore_best(self) -> None:
        self._model.load_state_dict(self._best)

    def state(self) -> tuple[Sections, dict[str, Any]]:
        """Reading it changes nothing, so the moments of checkpoints have no effect on a run."""
        progress = {
            "step": self.step,
            "history": self.history.to_json(),
            "learning_rate": self._learning_rate,
            "cut_at": self._cut_at,
            "loss_since_check": self._loss_since_check,
            "seconds": time.monotonic() - self._began,
            "averaged_at": 0 if self._average is None else self._average.sampled_at,
        }
        sections = {"best": self._best}
        if self.history.stopped is None:
            sections["model"] = self._model.state_dict()
            sections["average"] = {} if self._average is None else self._average.tensors
            for index, named in self._optimizer.state_dict()["state"].items():
                sections[f"optimizer.{index}"] = named
        return sections, progress

    def load(self, sections: Sections, progress: dict[str, Any]) -> None:
        self.step, self.history = progress["step"], History.from_json(progress["history"])
        self._best = dict(sections["best"])
        if self.history.stopped is not None:
            return
        self._cut_at = progress["cut_at"]
        self._loss_since_check = progress["loss_since_check"]
        self._began -= progress["seconds"]
        self._model.load_state_dict(sections["model"])
        if self._average is not None:
            self._average.sampled_at = progress["averaged_at"]
            for name, tensor in self._average.tensors.items():
                tensor.copy_(sections["average"][name])
        self._set_rate(progress["learning_rate"])
        state = {
            int(section.removeprefix("optimizer.")): named
            for section, named in sections.items()
            if section.startswith("optimizer.")
        }
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": state})

    def _plan_checks(self, feed: Feed, sweep_steps: int) -> list[int]:
        """The steps of an epoch after which to check."""
        checks = self._settings.checks_per_epoch
        if checks is None and self._validation is not None:
            # Scoring a row costs a fraction of training on one, so checks stay a small share.
            cheap_gap = 1.5 * len(self._validation) / feed.rows_per_step + 4 * sweep_steps
            checks = min(int(self._epoch_steps / cheap_gap), _MOST_CHECKS_PER_EPOCH)
        checks = min(checks or 1, self._epoch_steps)
        return [self._epoch_steps * number // checks for number in range(1, checks + 1)]

    def _seed_dropout(self) -> None:
        """The random state follows from the step, so a checkpoint holds that of every process."""
        entropy = [self._settings.seed, self.step, distributed.rank(), 2]
        seed_draws(int(np.random.SeedSequence(entropy).generate_state(1)[0]), self._device)

    def _check(self) -> Check | None:
        self._optimizer.catch_up()
        if self._average is not None and self._average.sampled_at < self.step:
            self._average.sample(self.step)
        with nullcontext() if self._average is None else self._average.swapped_in():
            distributed.copy_from_writer(self._model.buffers())  # batch norm's statistics differ
            weights = self._model.state_dict()
            metrics = {} if self._validation is None else self._validation.measure(self._model)
            if metrics is None or not all(map(_is_finite, weights.values())):
                self.history.stopped = "diverged"
                return None
            steps = self.step - (self.history.checks[-1].step if self.history.checks else 0)
            check = Check(
                step=self.step,
                epoch=self.step / self._epoch_steps,
                train_loss=self._loss_since_check / (steps * self._batch_weight),
                metrics=metrics,
                learning_rate=self._learning_rate,
                seconds=time.monotonic() - self._began,
            )
            self._loss_since_check = 0.0
            if self.history.add(check):
                for name, tensor in weights.items():
                    self._best[name].copy_(tensor)
        self._react()
        return check

    def _react(self) -> None:
        """Stop, or cut the learning rate, if the time since the best check calls for it."""
        settings, best = self._settings, self.history.best.step
        stale = (self.step - best) / self._epoch_steps
        stale_at_this_rate = (self.step - max(best, self._cut_at)) / self._epoch_steps
        if self.step == self._last_step:
            self.history.stopped = "epochs"
        elif 0 < settings.patience <= stale:
            self.history.stopped = "patience"
        elif (
            stale
            and settings.plateau_factor < 1
            and stale_at_this_rate >= settings.plateau_patience
        ):
            self._cut_at = self.step
            floor = min(settings.min_learning_rate, self._learning_rate)
            self._set_rate(max(self._learning_rate * settings.plateau_factor, floor))

    def _set_rate(self, rate: float) -> None:
        self._learning_rate = rate
        self._optimizer.set_lr([group_rate(group, rate) for group in self._optimizer.param_groups])


def _is_finite(tensor: Tensor) -> bool:
    """One pass and no temporary the size of a table; a NaN reaches both extremes."""
    return not tensor.numel() or all(map(math.isfinite, tensor.aminmax()))
