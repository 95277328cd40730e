"""The graph whose inputs are ids and values."""

from typing import Any

import onnx
import torch
from torch import Tensor, nn

from iofm_ext.data import Encoder
from iofm_ext.trained.export.tracing import plain_copy, traced
from iofm_ext.trained.predictor import Predictor
from iofm_ext.training.crosses.cells import Crosses

_OPSET = 18


class _Scores(nn.Module):
    """Encoded rows -> the score that users get, and the raw score."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.model = plain_copy(predictor.model)
        self.output, self.binary = predictor.output, predictor.task == "binary"
        self.crosses = predictor.crosses

    def forward(self, ids: Tensor, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        raw = self.model(ids, values)
        if self.crosses:
            live = ids if values is None else ids.masked_fill(values == 0, -1)
            raw = raw + float(self.crosses.share) * (_crossed(self.crosses, live) - raw)
        raw = raw * self.output.scale + self.output.shift
        if self.binary:
            return raw.sigmoid(), raw
        return raw.clone() if self.output.bounds is None else raw.clamp(*self.output.bounds), raw


def _crossed(crosses: Crosses, ids: Tensor) -> Tensor:
    """`Crosses.scores`. The default domain has no search, so this one halves the cells itself."""
    arrays = crosses.factors, crosses.offsets, crosses.keys, crosses.weights
    factors, offsets, keys, weights = map(torch.tensor, arrays)
    wanted = ids.reshape(ids.shape[0], len(factors), -1).amax(2) @ factors + offsets
    places = torch.zeros_like(wanted)
    for bit in reversed(range(len(keys).bit_length())):
        further = (places + 2**bit).clamp(max=len(keys) - 1)
        places = torch.where(keys[further] <= wanted, further, places)
    return torch.where(keys[places] == wanted, weights[places], 0).sum(1)


def build(predictor: Predictor) -> onnx.ModelProto:
    encoder = predictor.encoder
    example = random_inputs(encoder, rows=7, width=5)
    axes: dict[int, Any] = {0: torch.export.Dim("batch")}
    if encoder.fieldless or encoder.multi_valued:
        axes[1 if encoder.fieldless else 2] = torch.export.Dim.AUTO
    names = {"input_names": list(example), "output_names": ["score", "raw_score"]}
    return traced(_Scores(predictor), list(example.values()), axes, opset_version=_OPSET, **names)


def random_inputs(encoder: Encoder, rows: int, width: int) -> dict[str, Tensor]:
    """Ids from all over each field, some of them absent."""
    generator = torch.Generator().manual_seed(rows)
    dims = torch.tensor(encoder.field_dims)
    if encoder.fieldless:
        dims = dims.expand(width)
    elif encoder.multi_valued:
        dims = dims[:, None].expand(-1, width)
    ids, presence, values = torch.rand(3, rows, *dims.shape, generator=generator)
    ids = torch.where(presence < 0.1, -1, (ids.double() * dims).long())
    return {"ids": ids, "values": values} if encoder.has_values else {"ids": ids}
