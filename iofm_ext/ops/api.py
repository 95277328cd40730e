"""The interaction as users call it, on embeddings or on a table with an index."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from iofm_ext.ops.backends import resolve
from iofm_ext.ops.dropout import draw_seed
from iofm_ext.ops.function import fused_interaction
from iofm_ext.ops.problem import (
    Problem,
    accumulation_dtype,
    check,
    check_index,
    check_option_types,
    check_source,
    pair_count,
)
from iofm_ext.ops.reference import gather, reference
from iofm_ext.ops.shared_fields import gains_from_sharing, score_sharing


def interaction(
    embeddings: Tensor,
    input_aware: Tensor | None,
    output_aware: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor,
    temperature: float = 10.0,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    backend: str = "auto",
    *,
    shared_dropout: bool = False,
    return_pairs: bool = False,
    shared_fields: Sequence[int] = (),
) -> Any:
    """The attention-weighted sum over all pairs of fields, y [B].

    For each pair p = (i, j) of present fields, in `torch.triu_indices(m, m, 1)` order:

        P = e_i * e_j
        z = projection . relu(weight @ (P * input_aware[p]) + bias) / temperature
        a = softmax of z over the pairs
        s = sum(dropout(P * output_aware[p]))
        y = sum over pairs of a s

    Args:
        embeddings: [B, m, k].
        input_aware, output_aware: [l, k] with l = m(m-1)/2; None stands for ones.
        weight, bias, projection: the attention network, [t, k], [t] and [t].
        mask: bool [B, m], True where a field is present.
        dropout: the share of elements dropped; pass 0 outside training.
        backend: "auto", "cuda", "triton", "cpu" or "reference".
        shared_dropout: one dropout mask for all of a sample's pairs, as in AFM.
        return_pairs: return (y, a, s), with a and s [B, l], detached, and 0 at absent pairs.
        shared_fields: fields that you know to be alike in all samples. Under `no_grad`, a GPU
            scores the pairs among them once, where that is quicker.
    """
    check_source(embeddings, None)
    problem = Problem(
        embeddings, input_aware, output_aware, weight, bias, projection,  # type: ignore[arg-type]
        mask, None, None, None, temperature, dropout, shared_dropout,
    )  # fmt: skip
    problem = _completed(problem)
    if len(shared_fields) and not return_pairs and gains_from_sharing(problem, shared_fields):
        resolved = resolve(backend, embeddings.device, embeddings.dtype)
        if resolved != "reference":
            return score_sharing(problem, shared_fields, resolved)
    return _run(problem, backend, False, return_pairs)


def table_interaction(
    table: Tensor,
    index: Tensor,
    input_aware: Tensor | None,
    output_aware: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor,
    temperature: float = 10.0,
    values: Tensor | None = None,
    dropout: float = 0.0,
    backend: str = "auto",
    *,
    sparse: bool = False,
    shared_dropout: bool = False,
    return_pairs: bool = False,
) -> Any:
    """`interaction` of `table[index] * values`, with the rows read inside the kernel.

    Args:
        table: [N, k].
        index: int64 [B, m]. A negative entry is an absent field; one of N or more reads
            nothing and makes its pairs NaN.
        values: [B, m]; a field whose value is 0 is absent.
        sparse: give the table a sparse gradient.
    """
    if index is None:
        raise TypeError("index must be a tensor, not None")
    check_source(table, index)
    problem = Problem(
        table, input_aware, output_aware, weight, bias, projection,  # type: ignore[arg-type]
        None, index, values, None, temperature, dropout, shared_dropout,
    )  # fmt: skip
    return _run(_completed(problem), backend, sparse, return_pairs)


def _completed(problem: Problem) -> Problem:
    """With ones for a missing I or O, and a seed if there is dropout."""
    check_option_types(problem)
    input_aware, output_aware = problem.input_aware, problem.output_aware
    if input_aware is None or output_aware is None:
        embeddings = problem.embeddings
        fields = (embeddings if problem.index is None else problem.index).shape[1]
        ones = embeddings.new_ones(pair_count(fields), embeddings.shape[-1])
        problem = problem._replace(
            input_aware=ones if input_aware is None else input_aware,
            output_aware=ones if output_aware is None else output_aware,
        )
    if problem.dropout > 0:
        problem = problem._replace(seed=draw_seed(problem.embeddings.device))
    return problem


def _gathered(problem: Problem, sparse: bool) -> Problem:
    if problem.index is None:
        return problem
    embeddings, mask = gather(problem.embeddings, problem.index, problem.values, sparse)
    return problem._replace(embeddings=embeddings, mask=mask, index=None, values=None)


def _lowered(tensor: Any, dtype: torch.dtype) -> Any:
    """Autocast's rule: floating-point tensors but float64 ones take its dtype."""
    eligible = isinstance(tensor, Tensor) and tensor.is_floating_point()
    return tensor.to(dtype) if eligible and tensor.dtype != torch.float64 else tensor


def _kernel_reads_table(problem: Problem) -> bool:
    table, values = problem.embeddings, problem.values
    if getattr(values, "requires_grad", False):
        return False
    return not (table.is_cpu and table.element_size() == 2)  # it would widen the whole table


def _is_autocast(tensor: Tensor) -> bool:
    if tensor.is_cpu:  # asking a device for its type is slow
        return torch.is_autocast_enabled("cpu")
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def _run(problem: Problem, backend: str, sparse: bool, return_pairs: bool) -> Any:
    device = problem.embeddings.device
    if _is_autocast(problem.embeddings):
        dtype = torch.get_autocast_dtype(device.type)
        if problem.index is not None:
            check_index(problem, getattr(problem.values, "dtype", dtype))  # any will do
        problem = Problem(*[_lowered(field, dtype) for field in _gathered(problem, sparse)])
        with torch.autocast(device.type, enabled=False):
            return _run(problem, backend, sparse, return_pairs)

    dtype = problem.embeddings.dtype
    if torch.compiler.is_dynamo_compiling():
        from iofm_ext.ops import compiling

        resolved = compiling.resolve(backend, device, dtype)
    else:
        resolved = resolve(backend, device, dtype)
    if resolved == "reference":
        check(problem)
        scores, *pairs = reference(_gathered(problem, sparse))
        if return_pairs:
            return scores, *[part.detach().to(accumulation_dtype(dtype)) for part in pairs]
        return scores

    if problem.index is not None and not _kernel_reads_table(problem):
        check(problem)
        problem = _gathered(problem, sparse)
    outputs = fused_interaction(problem, backend, resolved, sparse, return_pairs)
    return outputs[:3] if return_pairs else outputs[0]
