"""Our optimizers beside torch's on the CPU: time a step, and accuracy with sparse gradients.

python bench/optimizers.py --data DATA
"""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import parts
import torch
import workloads
from harness import Work
from parts import Bench
from torch import Tensor

from iofm_ext import models, optim
from iofm_ext.training import metrics

# model options, learning rate, L2 on the tables
RECIPES: dict[str, tuple[dict[str, Any], float, float]] = {
    "fm": ({}, 0.01, 1e-5),
    "deepfm": ({"hidden": [64], "batch_norm": True, "init_std": 1e-4}, 0.001, 0.05),
}


def _stepping(kind: Any, table_rows: int, batches: Sequence[Tensor], **settings: Any) -> Work:
    table = (0.01 * torch.randn(table_rows, 16)).requires_grad_()
    optimizer = kind([table], **settings)
    values = 1e-4 * torch.randn(len(batches[0]), 16)
    feed = itertools.cycle(batches)

    def step() -> None:
        rows = next(feed)[None]
        table.grad = torch.sparse_coo_tensor(rows, values, table.shape, check_invariants=False)
        if settings.get("fused"):
            table.grad = table.grad.to_dense()
        optimizer.step()

    if isinstance(optimizer, optim.RowOptimizer):
        for _ in batches:  # until rare rows have long gaps to catch up on
            step()
    return step


def speed(bench: Bench) -> None:
    """a step on 2048 x 22 ids with k = 16, by table size"""
    batch = bench.size(2048)
    for table_rows in (bench.size(10**power, 100) for power in (5, 6, 7)):
        log = workloads.generated_log(table_rows, 22, 256 * batch)
        dims = torch.tensor(log.field_dims)
        inputs = int(dims.sum()), (log.ids + dims.cumsum(0) - dims).view(256, -1).unbind()
        with bench.case(f"Adagrad, {table_rows:,} rows") as row:
            row |= bench.compare(
                {"ours": _stepping(optim.Adagrad, *inputs)},
                {"torch, sparse": _stepping(torch.optim.Adagrad, *inputs)},
            )
        with bench.case(f"Adam with L2, {table_rows:,} rows") as row:
            # SparseAdam has no L2 term and leaves idle rows alone, so it is shown but not compared.
            ours = _stepping(optim.Adam, *inputs, weight_decay=1e-6)
            row |= bench.compare(
                {"ours": ours, "SparseAdam, no L2": _stepping(torch.optim.SparseAdam, *inputs)},
                {
                    "torch, dense": _stepping(
                        torch.optim.Adam, *inputs, weight_decay=1e-6, fused=True
                    )
                },
            )


def accuracy(bench: Bench) -> None:
    """Frappe's validation AUC and logloss after 6 epochs of Adam with L2 on the whole table"""
    modes = ("torch, dense", "sparse, rows caught up before forward", "sparse")
    for (name, (options, rate, decay)), mode in itertools.product(RECIPES.items(), modes):
        with bench.case(f"{name}, {mode}", learning_rate=rate, table_decay=decay) as row:
            train = workloads.real_log(bench.options.data, "frappe")
            valid = workloads.real_log(bench.options.data, "frappe", "validation")
            sparse = mode != modes[0]
            model = models.build(name, train.field_dims, sparse=sparse, **options)
            tables = [table.weight for table in model.tables()]
            others = [param for param in model.parameters() if param not in set(tables)]
            groups: Any = [{"params": tables, "weight_decay": decay}, {"params": others}]
            optimizer: Any = (optim if sparse else torch.optim).Adam(groups, rate)
            for _ in range(6):
                for ids, _, labels, _ in train.batches(1024, bench.size(256)):
                    if mode == modes[1]:
                        optimizer.catch_up(model.table_rows(ids))
                    optimizer.zero_grad()
                    torch.binary_cross_entropy_with_logits(model(ids), labels).mean().backward()
                    optimizer.step()
            if sparse:
                optimizer.catch_up()
            scores = model.eval()(valid.ids).detach().numpy()
            found = metrics.summarize("binary", valid.labels.numpy(), scores)
            row |= {metric: found[metric] for metric in ("auc", "logloss")}


def main(argv: Sequence[str] | None = None) -> int:
    return parts.run("optimizers", __doc__, [speed, accuracy], [accuracy], argv)


if __name__ == "__main__":
    sys.exit(main())
