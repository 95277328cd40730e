"""The arguments of the interaction, their checks, and what a kernel must implement."""

import math
from numbers import Real
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

MAX_FIELDS = 256
MAX_WIDTH = 1024  # of the embedding (k) and of the attention layer (t)
DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def pair_count(fields: int) -> int:
    return fields * (fields - 1) // 2


def pair_fields(fields: int, device: torch.device) -> Tensor:
    """[2, l]: the two fields of each pair."""
    if fields < 2:  # the ONNX exporter fails on an empty `triu_indices`
        return torch.zeros(2, 0, dtype=torch.int64, device=device)
    return torch.triu_indices(fields, fields, 1, device=device)


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


class Problem(NamedTuple):
    embeddings: Tensor  # [B, m, k], or the table [N, k] when there is an index
    input_aware: Tensor  # [l, k]
    output_aware: Tensor  # [l, k]
    weight: Tensor  # [t, k]
    bias: Tensor  # [t]
    projection: Tensor  # [t]
    mask: Tensor | None  # bool [B, m], dense form only
    index: Tensor | None  # type: ignore[assignment]  # int64 [B, m]; negative is absent
    values: Tensor | None  # [B, m], table form only; 0 is absent
    seed: Tensor | None  # int64 [1]; None for no dropout
    temperature: float
    dropout: float
    shared_dropout: bool

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """B, m, k and t."""
        shape = self.embeddings.shape
        slots = shape if self.index is None else self.index.shape
        return slots[0], slots[1], shape[-1], self.weight.shape[0]


TENSOR_FIELDS = 10  # the leading ones of a Problem


class Outputs(NamedTuple):
    """Uninitialised tensors for a kernel to fill. Those that nobody asked for are None."""

    scores: Tensor  # y [B]
    attention: Any  # a [B, l] in the accumulation dtype; 0 at dead pairs
    pair_scores: Any  # s, likewise
    state: Any  # uint8 [Kernel.state_bytes], in the kernel's own layout

    def without_none(self) -> "Outputs":
        """With an empty tensor in place of each None."""
        return Outputs._make(self.scores.new_empty(0) if x is None else x for x in self)


class Gradients(NamedTuple):
    """In the problem's dtype or its accumulation dtype."""

    embeddings: Tensor  # [B, m, k]; in the table form, of the row that each slot read
    input_aware: Tensor
    output_aware: Tensor
    weight: Tensor
    bias: Tensor
    projection: Tensor
    # A kernel that has summed repeated table rows itself returns `embeddings` as [n, k]
    # and names their rows here.
    rows: Tensor | None = None


class Kernel(Protocol):
    """A backend module. Problems arrive checked, contiguous and aligned, with B >= 1 and m >= 2."""

    def why_unavailable(self, device: torch.device, dtype: torch.dtype) -> str | None: ...

    def state_bytes(self, problem: Problem) -> int:
        """Also called on fake tensors, so it does plain arithmetic on a symbolic B."""

    def forward(self, problem: Problem, outputs: Outputs) -> None: ...

    def backward(self, problem: Problem, state: Tensor, grad_scores: Tensor) -> Gradients: ...


class GpuKernel(Kernel, Protocol):
    def forward_part(self, problem: Problem, scores: Tensor) -> Tensor:
        """`scores` over only the first pairs, as many as I and O have rows.

        Returns what joins it to other parts, [2, B]: the highest z, which is finite even without a
        live pair, and the sum of exp(z - highest).
        """


def check_dimensions(name: str, tensor: Tensor, layout: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.ndim != layout.count(",") + 1:
        raise ValueError(f"{name} must have shape {layout}, not {list(tensor.shape)}")


def check_tensor(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must have dtype {dtype}, not {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the embeddings are on {device}")


def check_source(embeddings: Tensor, index: Tensor | None) -> None:
    """The arguments from which B, m and k are read. `check` relies on them."""
    if index is None:
        check_dimensions("embeddings", embeddings, "[B, m, k]")
    else:
        check_dimensions("table", embeddings, "[N, k]")
        check_dimensions("index", index, "[B, m]")


def check_option_types(problem: Problem) -> None:
    """A tensor is refused too: the kernels would give it no gradient."""
    for name, value in (("temperature", problem.temperature), ("dropout", problem.dropout)):
        if not isinstance(value, (float, Real)):  # the first is quicker
            raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if problem.shared_dropout not in (False, True):
        raise TypeError(f"shared_dropout must be True or False, not {problem.shared_dropout!r}")


def check_index(problem: Problem, values_dtype: torch.dtype) -> None:
    """What a gather from the table relies on."""
    table, index, values = problem.embeddings, problem.index, problem.values
    assert index is not None
    check_tensor("index", index, index.shape, torch.int64, table.device)
    if table.shape[0] == 0:
        raise ValueError("table must have at least one row")
    if values is not None:
        check_tensor("values", values, index.shape, values_dtype, table.device)


def check(problem: Problem, for_kernel: bool = False) -> None:
    """Raises an error that names the first argument that does not fit."""
    check_dimensions("weight", problem.weight, "[t, k]")
    dtype, device = problem.embeddings.dtype, problem.embeddings.device
    if dtype not in DTYPES:
        raise TypeError(f"embeddings must be float32, float64, bfloat16 or float16, not {dtype}")
    batch, fields, embed, hidden = problem.sizes
    if embed == 0 or hidden == 0:
        raise ValueError(f"embeddings and weight must not be empty, but k={embed} and t={hidden}")
    per_pair = (pair_count(fields), embed)
    check_tensor("input_aware", problem.input_aware, per_pair, dtype, device)
    check_tensor("output_aware", problem.output_aware, per_pair, dtype, device)
    check_tensor("weight", problem.weight, (hidden, embed), dtype, device)
    check_tensor("bias", problem.bias, (hidden,), dtype, device)
    check_tensor("projection", problem.projection, (hidden,), dtype, device)
    if problem.index is not None:
        check_index(problem, dtype)
    if problem.mask is not None:
        check_tensor("mask", problem.mask, (batch, fields), torch.bool, device)
    if problem.seed is not None:
        check_tensor("seed", problem.seed, (1,), torch.int64, device)
    if not 0 < problem.temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, not {problem.temperature}")
    if not 0 <= problem.dropout < 1:
        raise ValueError(f"dropout must be at least 0 and less than 1, not {problem.dropout}")
    if for_kernel and (fields > MAX_FIELDS or embed > MAX_WIDTH or hidden > MAX_WIDTH):
        raise ValueError(
            f"the kernels take up to {MAX_FIELDS} fields, and embedding and attention sizes up to "
            f"{MAX_WIDTH}; embeddings and weight give m={fields}, k={embed} and t={hidden}"
        )
