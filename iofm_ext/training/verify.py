"""Measures training on a device against the same on the CPU, for `iofm doctor`."""

import copy
from dataclasses import replace

import torch
from torch.nn.utils import parameters_to_vector

from iofm_ext.data.rows import Rows
from iofm_ext.models import IOFM
from iofm_ext.training.loop import fit
from iofm_ext.training.settings import TrainSettings

# Adam magnifies rounding where a gradient is nearly 0; a wrong step gives over 0.1.
TOLERANCE = 1e-2
_FIELD_DIMS = (3, 9, 60)
_BATCH, _STEPS = 32, 6  # of which a graph replays the last three


def weight_error(device: torch.device, sparse: bool, graphed: bool) -> float:
    """The distance from the CPU's weights after a few steps, over the distance that those moved."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        start = IOFM(_FIELD_DIMS, init_std=0.1)
        ids = torch.stack([torch.randint(-1, size, (_BATCH * _STEPS,)) for size in _FIELD_DIMS], 1)
    rows = Rows(ids.int(), labels=(ids[:, :2].sum(1) % 2).float())
    settings = TrainSettings(
        epochs=1, batch_size=_BATCH, table_decay=0.01, sparse=sparse, cuda_graph=graphed
    )
    models = [copy.deepcopy(start) for _ in range(2)]
    for model, where in zip(models, (str(device), "cpu"), strict=True):
        fit(model, rows, None, replace(settings, device=where))
    found, expected, first = (
        parameters_to_vector(model.parameters()).detach().cpu() for model in (*models, start)
    )
    # The loop sets w0, which comes first, to the base rate before it takes a step.
    return float((found - expected).norm() / (expected - first)[1:].norm())
