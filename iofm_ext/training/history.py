"""What a run has seen so far, and what that says about stopping."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from iofm_ext.training.metrics import HIGHER_IS_BETTER


@dataclass(frozen=True)
class Check:
    """One look at the model. There is one at the end of each epoch, and often more between."""

    step: int
    epoch: float  # epochs done, so 0.5 is halfway through the first
    train_loss: float  # mean since the previous check, without penalties
    metrics: dict[str, float]  # those defined on the validation rows; empty without any
    learning_rate: float
    seconds: float  # since the run began, validation included


@dataclass
class History:
    monitor: str | None  # None without validation rows: the latest check is then the best
    checks: list[Check] = field(default_factory=list)
    best_index: int | None = None
    stopped: str | None = None  # "epochs", "patience", "callback" or "diverged"; None until then
    final: dict[str, float] | None = None  # validation metrics with the crosses and calibration

    @property
    def best(self) -> Check:
        """The check whose weights the model holds after `fit`."""
        if self.best_index is None:
            raise ValueError("the run has not reached its first check")
        return self.checks[self.best_index]

    def add(self, check: Check) -> bool:
        """Record a check, and say whether it is the best so far."""
        improved = self.best_index is None or self._cost(check) < self._cost(self.best)
        if improved:
            self.best_index = len(self.checks)
        self.checks.append(check)
        return improved

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> History:
        return cls(**{**document, "checks": [Check(**check) for check in document["checks"]]})

    def _cost(self, check: Check) -> float:
        if self.monitor is None:
            return -check.step
        value = check.metrics.get(self.monitor, math.nan)
        return -value if self.monitor in HIGHER_IS_BETTER else value
