"""Drawing on a device without touching the caller's random numbers."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def own_draws(device: torch.device) -> Iterator[None]:
    """Makes the device current. Leaves the random state and the current GPU as they were."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.cuda.device(gpus[0] if gpus else -1):
        yield


def seed_draws(seed: int, device: torch.device) -> None:
    """Within `own_draws`."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
