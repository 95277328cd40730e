"""An exponential moving average of a model's weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

_MOST_SAMPLES, _FEWEST_SAMPLES = 32, 6  # in a time constant
_WEIGHTS_PER_STEP = 2**16  # reading so many is a small share of even the cheapest step


class WeightAverage:
    """Averages samples of the weights and batch norm's statistics, taken `interval` steps apart.

    A sample reads whole tables. The caller's `shortest_interval` grows with them, so the cost for
    each step does not.
    """

    def __init__(self, model: nn.Module, time_constant: float, shortest_interval: int) -> None:
        self._time_constant = time_constant
        state = model.state_dict(keep_vars=True)
        self._live = {name: tensor for name, tensor in state.items() if tensor.is_floating_point()}
        self.tensors = {name: tensor.detach().clone() for name, tensor in self._live.items()}
        self.sampled_at = 0
        cheap = sum(tensor.numel() for tensor in self.tensors.values()) / _WEIGHTS_PER_STEP
        wanted = min(max(cheap, time_constant / _MOST_SAMPLES), time_constant / _FEWEST_SAMPLES)
        self.interval = max(shortest_interval, int(wanted), 1)

    @torch.no_grad()
    def sample(self, step: int) -> None:
        """Fold in the live weights as those of every step since the last sample."""
        # Over the mass of all steps so far, so that the untrained weights have no share.
        since, total = (step - self.sampled_at) / self._time_constant, step / self._time_constant
        for name, average in self.tensors.items():
            average.lerp_(self._live[name], math.expm1(-since) / math.expm1(-total))
        self.sampled_at = step

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Give the model the average for a while. No memory moves, so CUDA graphs stay valid."""
        own = {name: tensor.data for name, tensor in self._live.items()}
        try:
            for name, tensor in self._live.items():
                tensor.data = self.tensors[name]
            yield
        finally:
            for name, tensor in self._live.items():
                tensor.data = own[name]
