"""What an optimizer hands to its backends."""

from typing import NamedTuple, Protocol

from torch import Tensor

# Missed steps are replayed in stretches of 1, 1, 2, 4, ... steps; the last takes all that is left.
MAX_STRETCHES = 16


class Rule(NamedTuple):
    """The settings of one parameter group. Adagrad ignores the betas."""

    adam: bool
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


class Target(NamedTuple):
    """A parameter and its state."""

    param: Tensor
    mean: Tensor | None  # like param: Adam's running mean of the gradient
    squares: Tensor  # like param: the running mean (Adam) or sum (Adagrad) of its square
    clock: Tensor  # float64 [2]: the steps taken, and the sum of their learning rates
    row_clock: Tensor | None  # float64 [rows, 2]: `clock` when each row was last brought up to date


class Update(NamedTuple):
    """One step of the parameters of one group."""

    rule: Rule
    # float64 [3]: 1 and the learning rate, which advance each clock; and a 0 that a backend may
    # count in, if it leaves it 0
    tick: Tensor
    targets: list[Target]
    grads: list[Tensor]


class Backend(Protocol):
    """The functions of `native`, `fused_gpu` and `reference`."""

    def step(self, updates: list[Update]) -> None:
        """Take a step and advance each clock. All tensors are on one device."""

    def catch_up(self, rule: Rule, targets: list[Target], rows: Tensor | None) -> None:
        """Replay the missed steps of `rows` (int64 [n]; those outside are skipped) or of all."""
