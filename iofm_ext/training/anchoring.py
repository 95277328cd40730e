"""Training further, with the earlier rows standing in as a pull towards the earlier weights.

The loss gains sum((prior + curvature) (w - w0)^2) / 2. With w = w0 + reach d, where
reach^2 = prior / (prior + curvature), that is plain decay on d, which the optimizers apply to
untouched rows at no cost. A step in d also moves a well-known id less than a new one.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from iofm_ext.models import Model
from iofm_ext.training.evidence import Evidence
from iofm_ext.training.optimizing import optimizer_for, paces
from iofm_ext.training.settings import TrainSettings

_LINEAR_PRIOR = 0.3  # or the embeddings would take up what the linear weights are kept from


class _Anchor(NamedTuple):
    weight: Tensor  # the model's own
    start: Tensor
    reach: Tensor  # [first size, 1, ...]
    shift: Tensor  # d

    def move(self, rows: Tensor | None = None) -> None:
        if rows is None:
            torch.addcmul(self.start, self.reach, self.shift, out=self.weight.data)
        else:
            start, reach, shift = (each.index_select(0, rows) for each in self[1:])
            self.weight.data.index_copy_(0, rows, start.addcmul_(reach, shift))

    def pass_gradient(self) -> None:
        gradient = self.weight.grad
        if gradient is not None and gradient.is_sparse:
            gradient._values().mul_(self.reach.index_select(0, gradient._indices()[0]))
        elif gradient is not None:
            gradient = gradient * self.reach
        self.shift.grad = gradient


class Anchored:
    """Takes the optimizer's place. The prior is `table_decay`, beside rows of `total_weight`."""

    lags = True

    def __init__(
        self, model: Model, evidence: Evidence, settings: TrainSettings, total_weight: float
    ) -> None:
        sparse = {table.weight for table in model.tables() if table.sparse}
        linear = {table.weight for table in model.tables() if table.embedding_dim == 1}
        self._anchors: list[_Anchor] = []
        groups, pace = [], paces(model, settings)
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                decay = settings.table_decay * (_LINEAR_PRIOR if weight in linear else 1)
                reach = (1 + evidence.curvatures[name] / (decay * total_weight)).rsqrt().to(weight)
                reach = reach.view(weight.shape[:1] + (1,) * (weight.dim() - 1))
                shift = torch.zeros_like(weight)
                self._anchors.append(_Anchor(weight, weight.detach().clone(), reach, shift))
                groups.append({"params": [shift], "weight_decay": decay, "pace": pace[weight]})
        self._by_row = [anchor for anchor in self._anchors if anchor.weight in sparse]
        self._whole = [anchor for anchor in self._anchors if anchor.weight not in sparse]
        self._optimizer = optimizer_for(groups, settings)
        self.set_lr, self.param_groups = self._optimizer.set_lr, self._optimizer.param_groups

    def catch_up(self, rows: Tensor | None = None) -> None:
        self._optimizer.catch_up(rows)
        for anchor in self._by_row:
            anchor.move(None if rows is None else rows.flatten())

    def step(self) -> None:
        for anchor in self._anchors:
            anchor.pass_gradient()
        self._optimizer.step()
        for anchor in self._whole:
            anchor.move()

    def state_dict(self) -> dict[str, Any]:
        saved = self._optimizer.state_dict()
        states = saved["state"].items()
        return saved | {"state": {n: s | {"shift": self._anchors[n].shift} for n, s in states}}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for number, state in saved["state"].items():
            self._anchors[number].shift.copy_(state.pop("shift"))
        self._optimizer.load_state_dict(saved)
