"""A whole training step: the trainer's own, and IOFM as a user would write it in plain PyTorch."""

from functools import partial

import op_rivals
import torch
from harness import Work
from op_shapes import Shape
from torch import Tensor, nn
from torch.nn import functional as F

from iofm_ext import models
from iofm_ext.ops.problem import pair_count
from iofm_ext.training import TrainSettings
from iofm_ext.training.batches import Batch
from iofm_ext.training.optimizing import build_optimizer
from iofm_ext.training.step import Step

RANK = 16
TABLE_DECAY = 1e-4


def field_dims(fields: int, largest: int = 4000) -> list[int]:
    """From two ids to `largest`, as in real logs."""
    return [round(2 * (largest / 2) ** (field / (fields - 1))) for field in range(fields)]


def draw_batch(rows: int, dims: list[int], device: torch.device) -> Batch:
    """Ids under Zipf's law, so that a few table rows collect most of the gradients."""
    torch.manual_seed(0)
    ids = (torch.tensor(dims) + 1.0) ** torch.rand(rows, len(dims), dtype=torch.float64) - 1
    return Batch(ids.int().to(device), None, torch.randint(2, (rows,)).float().to(device), None)


class PlainIOFM(nn.Module):
    def __init__(self, dims: list[int], embed: int, hidden: int, op: op_rivals.Op) -> None:
        super().__init__()
        self.op = op
        self.register_buffer("offsets", torch.tensor([0, *dims[:-1]]).cumsum(0))
        self.embedding, self.linear = nn.Embedding(sum(dims), embed), nn.Embedding(sum(dims), 1)
        nn.init.normal_(self.embedding.weight, std=0.01)
        nn.init.zeros_(self.linear.weight)
        sizes = [(pair_count(len(dims)), RANK), (RANK, embed), (RANK, embed), (hidden, embed)]
        drawn = [*map(torch.randn, sizes), torch.randn(hidden), torch.randn(hidden)]
        self.others = nn.ParameterList(0.3 * each for each in drawn)
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, ids: Tensor) -> Tensor:
        rows = ids + self.get_buffer("offsets")
        pair_factor, input_basis, output_basis, *attention = self.others
        aware = pair_factor @ input_basis, pair_factor @ output_basis
        pairs = self.op(self.embedding(rows), *aware, *attention)
        return self.bias + self.linear(rows).sum((1, 2)) + pairs


def plain_step(form: str, shape: Shape, device: torch.device) -> Work:
    """With torch's fused Adam, and no check of the ids."""
    rows, fields, embed, hidden = shape
    dims = field_dims(fields)
    batch = draw_batch(rows, dims, device)
    model = PlainIOFM(dims, embed, hidden, op_rivals.eager(form, fields, device)).to(device)
    optimizer = torch.optim.Adam(
        model.parameters(), weight_decay=TABLE_DECAY, fused=True, capturable=device.type == "cuda"
    )

    def step() -> None:
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(model(batch.ids), batch.labels).backward()
        optimizer.step()

    return step


def our_step(model: models.Model, rows: int, device: torch.device) -> tuple[Step, Batch]:
    settings = TrainSettings(table_decay=TABLE_DECAY)
    optimizer = build_optimizer(model.to(device), settings)
    return Step(model, optimizer, settings, rows), draw_batch(rows, model.field_dims, device)


def iofm_step(backend: str, shape: Shape, device: torch.device) -> Work:
    rows, fields, embed, hidden = shape
    sparse = device.type == "cpu"
    model = models.IOFM(field_dims(fields), embed, hidden, RANK, sparse=sparse, backend=backend)
    step, batch = our_step(model, rows, device)
    return partial(step, batch)
