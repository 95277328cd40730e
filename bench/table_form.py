"""What the op's table form gains and costs on the CPU, forward plus backward.

python bench/table_form.py --data DATA
"""

import sys
from collections.abc import Sequence
from typing import Any

import parts
import torch
import workloads
from harness import Work
from op_shapes import FIVE_SHAPES
from parts import Bench
from torch import Tensor

from iofm_ext import interaction, table_interaction
from iofm_ext.ops.problem import pair_count

SHAPES = {name: FIVE_SHAPES[name] for name in ("frappe", "movielens", "avazu", "criteo")}


def op_call(index: Tensor, k: int, t: int, form: str = "table", dropout: float = 0.0) -> Work:
    """The forms: "table"; "gathered", a sparse embedding before the dense op; "dense", that op."""
    pairs = pair_count(index.shape[1])
    table = (0.1 * torch.randn(int(index.max()) + 1, k)).requires_grad_()
    shapes = [(pairs, k), (pairs, k), (t, k), (t,), (t,)]
    weights: Any = [torch.randn(shape, requires_grad=True) for shape in shapes]
    source = table[index].detach().requires_grad_() if form == "dense" else table
    options: Any = {"dropout": dropout}
    upstream = torch.randn(len(index))

    def call() -> object:
        if form == "table":
            scores = table_interaction(table, index, *weights, **options, sparse=True)
        elif form == "gathered":
            embeddings = torch.nn.functional.embedding(index, table, sparse=True)
            scores = interaction(embeddings, *weights, **options)
        else:
            scores = interaction(source, *weights, **options)
        return torch.autograd.grad(scores, [source, *weights], upstream)

    return call


def distinct_rows(batch: int, fields: int) -> Tensor:
    return torch.randperm(batch * fields).view(batch, fields)


def absent(bench: Bench) -> None:
    """each field absent from a random half of the rows, beside none absent; nothing repeats"""
    for name, (batch, fields, k, t) in SHAPES.items():
        with bench.case(name, batch=bench.size(batch)) as row:
            index = distinct_rows(row["batch"], fields)
            half = index.masked_fill(torch.rand(index.shape) < 0.5, -1)
            row |= bench.compare(
                {"half absent": op_call(half, k, t)}, {"none absent": op_call(index, k, t)}
            )


def no_repeats(bench: Bench) -> None:
    """no id twice in a batch, beside a gather and the dense op; that op alone is timed too"""
    for name, (batch, fields, k, t) in SHAPES.items():
        with bench.case(name, batch=bench.size(batch)) as row:
            index = distinct_rows(row["batch"], fields)
            ours = {form: op_call(index, k, t, form) for form in ("table", "dense")}
            row |= bench.compare(ours, {"gathered": op_call(index, k, t, "gathered")})


def real(bench: Bench) -> None:
    """batches of real ids, with and without dropout, beside a gather and the dense op"""
    for name, (_, _, k, t) in workloads.DATA_SETS.items():
        for batch, dropout in ((128, 0.0), (4096, 0.0), (4096, 0.2)):
            with bench.case(f"{name}, batch {bench.size(batch)}, dropout {dropout}") as row:
                log = workloads.real_log(bench.options.data, name)
                dims = torch.tensor(log.field_dims)
                index = log.batches(bench.size(batch), 1)[0].ids + dims.cumsum(0) - dims
                first, second = torch.triu_indices(len(dims), len(dims), 1)
                pairs = index[:, first] * dims.sum() + index[:, second]
                row["pairs_per_distinct_pair"] = pairs.numel() / len(pairs.unique())
                row |= bench.compare(
                    {"table": op_call(index, k, t, "table", dropout)},
                    {"gathered": op_call(index, k, t, "gathered", dropout)},
                )


def main(argv: Sequence[str] | None = None) -> int:
    return parts.run("table-form", __doc__, [absent, no_repeats, real], [real], argv)


if __name__ == "__main__":
    sys.exit(main())
