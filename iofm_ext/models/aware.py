"""The ways to parameterise I and O, which is all that tells IOFM, AFM and IFM apart."""

import math

import torch
from torch import Tensor, nn

from iofm_ext.models.tables import check_fits
from iofm_ext.ops.backends import fuses_on_gpu
from iofm_ext.ops.problem import pair_count, pair_fields

Matrices = tuple[Tensor | None, Tensor | None]

# Under init="fm", I and O start near constants, give or take SPREAD of them.
INPUT_GAIN = 10.0  # offsets the default temperature
MAX_OUTPUT_GAIN = 50.0  # beyond it, tables of many fields overfit within an epoch
SPREAD = 0.3


def _output_gain(pairs: int) -> float:
    """Attention averages the pairs that FM sums, so O starts near their number."""
    return min(max(pairs, 1), MAX_OUTPUT_GAIN)


def _around(mean: float, init: str, *shape: int) -> nn.Parameter:
    noise = torch.randn(shape)
    return nn.Parameter(noise if init == "normal" else mean * (1 + SPREAD * noise))


def _factor(gain: float, init: str, rank: int, size: int) -> Tensor:
    """[rank, size]. Under "fm", A^T B of two such factors lies around the product of the gains."""
    factor = torch.randn(rank, size)
    if init == "fm":
        factor *= math.sqrt(SPREAD / math.sqrt(rank))
        factor[0] = 1.0
        factor *= gain
    return factor


class Factorized(nn.Module):
    """I = T Ibar and O = T Obar (IOFM), either alone, or each with a T of its own (IOFM-NS)."""

    def __init__(self, pairs: int, embed_dim: int, rank: int, variant: str, init: str) -> None:
        super().__init__()

        def pair_factor() -> nn.Parameter:
            return nn.Parameter(_factor(1.0, init, rank, pairs).T.contiguous())

        def basis(gain: float) -> nn.Parameter:
            return nn.Parameter(_factor(gain, init, rank, embed_dim))

        self.pair_factor = pair_factor()
        self.output_pair_factor = pair_factor() if variant == "ns" else None
        self.input_basis = basis(INPUT_GAIN) if variant != "o" else None
        self.output_basis = basis(_output_gain(pairs)) if variant != "i" else None

    def forward(self, num_fields: int) -> Matrices:
        shared, own = self.pair_factor, self.output_pair_factor
        input_basis, output_basis = self.input_basis, self.output_basis
        both = input_basis is not None and output_basis is not None and own is None
        if both and fuses_on_gpu(shared, input_basis, output_basis):  # type: ignore[arg-type]
            from iofm_ext.ops.triton.step.products import Products  # which imports Triton

            return Products.apply(shared, input_basis, output_basis)
        return (
            None if input_basis is None else shared @ input_basis,
            None if output_basis is None else (shared if own is None else own) @ output_basis,
        )


class Free(nn.Module):
    """I and O as they are (IOFM-NF)."""

    def __init__(self, pairs: int, embed_dim: int, init: str) -> None:
        super().__init__()
        self.input_aware = _around(INPUT_GAIN, init, pairs, embed_dim)
        self.output_aware = _around(_output_gain(pairs), init, pairs, embed_dim)

    def forward(self, num_fields: int) -> Matrices:
        return self.input_aware, self.output_aware


class OneVector(nn.Module):
    """No I, and the same O for every pair: AFM's projection p."""

    def __init__(self, pairs: int, embed_dim: int, init: str) -> None:
        super().__init__()
        self.vector = _around(_output_gain(pairs), init, embed_dim)

    def forward(self, num_fields: int) -> Matrices:
        return None, self.vector.expand(pair_count(num_fields), -1)


class FieldProducts(nn.Module):
    """No I, and O = (U_i * U_j) D: IFM's field aspect."""

    def __init__(self, num_fields: int, embed_dim: int, rank: int, init: str) -> None:
        super().__init__()
        gain = _output_gain(pair_count(num_fields))
        self.field_factor = nn.Parameter(_factor(1.0, init, rank, num_fields).T.contiguous())
        self.output_basis = nn.Parameter(_factor(gain, init, rank, embed_dim))

    def forward(self, num_fields: int) -> Matrices:
        factor = self.field_factor
        places = pair_fields(num_fields, factor.device)
        products = factor.index_select(0, places[0]) * factor.index_select(0, places[1])
        return None, products @ self.output_basis


def io_matrices(num_fields: int, embed_dim: int, rank: int, variant: str, init: str) -> nn.Module:
    """I and O of IOFM or of one of its ablations."""
    pairs = pair_count(num_fields)
    numbers = 2 * (pairs * embed_dim + rank * (pairs + embed_dim))
    check_fits(f"I and O for {num_fields:,} fields at rank {rank:,}", numbers)
    if variant == "nf":
        return Free(pairs, embed_dim, init)
    return Factorized(pairs, embed_dim, rank, variant, init)
