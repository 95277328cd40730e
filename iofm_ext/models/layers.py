"""Layers that several models share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from iofm_ext.models.tables import check_fits

_HAS_WIDE_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_CONVOLUTION_IMAGES = 16  # with fewer, torch does not hand a 1x1 convolution to oneDNN
_CONVOLUTION_ROWS = 512
_CONVOLUTION_WEIGHTS = 128 * 128


def upper_triangle(square: Tensor, offset: int = 1) -> Tensor:
    """[B, m, m] -> [B, pairs], in `torch.triu_indices` order."""
    size = square.shape[1]
    places = torch.triu_indices(size, size, offset, device=square.device)
    return square.flatten(1).index_select(1, places[0] * size + places[1])


def inner_products(embeddings: Tensor, scale: Tensor | None = None) -> Tensor:
    """[B, m, k] -> [B, pairs]: sum(e_i * e_j * scale), with no [B, pairs, k] tensor."""
    left = embeddings if scale is None else embeddings * scale
    return upper_triangle(left @ embeddings.transpose(1, 2))


class BatchNorm(nn.BatchNorm1d):
    """Batch norm that takes its running statistics for a batch of one, which has no variance."""

    def forward(self, input: Tensor) -> Tensor:
        if self.training and input.shape[0] > 1:
            return super().forward(input)
        return F.batch_norm(
            input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )

    def affine_map(self) -> tuple[Tensor, Tensor]:
        """The scale and shift that it applies in eval mode."""
        assert self.running_mean is not None and self.running_var is not None
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return scale, self.bias - scale * self.running_mean


class BiInteraction(nn.Module):
    """Batch norm and dropout on the pooled vector of FM and NFM (He and Chua 2017)."""

    def __init__(self, embed_dim: int, batch_norm: bool, dropout: float) -> None:
        super().__init__()
        # TensorFlow's eps. Torch's blows the small first sums up, and FM then learns slowly.
        self.norm = BatchNorm(embed_dim, eps=1e-3) if batch_norm else None
        self.dropout = dropout

    def forward(self, pooled: Tensor) -> Tensor:
        if self.norm is not None:
            pooled = self.norm(pooled)
        return F.dropout(pooled, self.dropout) if self.dropout and self.training else pooled


class Linear(nn.Linear):
    """Runs large float32 products on a CPU as 1x1 convolutions.

    Torch gives those to oneDNN, and `F.linear` to MKL, which is half as fast on AMD's AVX-512.
    """

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not self._gains(input):
            return F.linear(input, self.weight, self.bias)
        images = input.reshape(_CONVOLUTION_IMAGES, -1, 1, self.in_features).permute(0, 3, 1, 2)
        filters = self.weight.view(-1, 1, 1, self.in_features).permute(0, 3, 1, 2)
        return F.conv2d(images, filters, self.bias).permute(0, 2, 3, 1).flatten(0, 2)

    def _gains(self, input: Tensor) -> bool:
        rows = input.shape[0]
        return (
            rows >= _CONVOLUTION_ROWS
            and rows % _CONVOLUTION_IMAGES == 0
            and self.weight.numel() >= _CONVOLUTION_WEIGHTS
            and input.is_cpu
            and input.dtype == torch.float32
            and _HAS_WIDE_ONEDNN
            and not torch.jit.is_tracing()
        )


class MLP(nn.Sequential):
    """[B, inputs] -> [B]. The last layer has no bias: the model's w0 is that."""

    def __init__(
        self, inputs: int, hidden: Sequence[int], batch_norm: bool, dropout: float
    ) -> None:
        shapes = list(zip([inputs, *hidden], hidden, strict=False))
        check_fits(f"hidden={list(hidden)} on {inputs:,} inputs", sum(a * b for a, b in shapes))
        layers: list[nn.Module] = []
        for fan_in, fan_out in shapes:
            layers.append(Linear(fan_in, fan_out))
            if batch_norm:
                layers.append(BatchNorm(fan_out))
            layers.append(nn.ReLU())
            if dropout:
                layers.append(nn.Dropout(dropout))
        super().__init__(*layers, nn.Linear(hidden[-1], 1, bias=False))

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(1)).squeeze(1)
