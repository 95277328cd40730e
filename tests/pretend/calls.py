"""Public calls that reach every Triton kernel between them. Each returns its results."""

import torch
from planted import new_model, planted_rows, quick

from iofm_ext import interaction, optim
from iofm_ext.ops.verify import INPUTS, Case, draw_inputs, evaluate
from iofm_ext.training import fit, predict_scores


def _backend(device):
    return "triton" if device == "cuda" else "auto"


def op(device):
    results = []
    for case in (Case(70, 3, 8, 8, absent=0.2), Case(70, 3, 8, 8, table_rows=9, values=True)):
        inputs = {name: x.to(device) for name, x in draw_inputs(case, torch.float32).items()}
        results += evaluate(case, inputs, _backend(device)).values()
        if not case.table_rows:
            results.append(interaction(*map(inputs.get, INPUTS), backend=_backend(device)))
    return results


def optimizers(device):
    """The widest rows and the narrowest, and a layer of more than one block."""
    results = []
    for kind, width in ((optim.Adam, 256), (optim.Adagrad, 1)):
        torch.manual_seed(0)
        table, layer = (
            torch.randn(size).to(device).requires_grad_() for size in ((9, width), 2500)
        )
        optimizer = kind([table, layer], weight_decay=0.1)
        for rows in ([1] * 9 + [7], [2, 2]):
            gradient = torch.tensor([rows]), torch.randn(len(rows), width), table.shape
            table.grad = torch.sparse_coo_tensor(*gradient, check_invariants=False).to(device)
            layer.grad = torch.randn(2500).to(device)
            optimizer.step()
        optimizer.catch_up(torch.tensor([1, 3], device=device))
        results.append(table.detach().clone())
        optimizer.catch_up()
        results += [table.detach(), layer.detach()]
    return results


def training(device):
    """Four steps, of which the last is a replay."""
    results = []
    for task, sparse in (("binary", False), ("regression", True)):
        model, rows = new_model("iofm", backend=_backend(device)), planted_rows(64, task)
        fit(
            model,
            rows,
            None,
            quick(task=task, sparse=sparse, epochs=1, batch_size=16, device=device),
        )
        results.append(predict_scores(model, rows))
    return results


CALLS = (op, optimizers, training)
