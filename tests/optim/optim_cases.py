"""Gradients and backends that the optimizer tests share."""

import importlib

import pytest
import torch

from iofm_ext.optim import optimizers

NAMES = ["Adagrad", "Adam"]
# Without a card, Triton's interpreter runs it.
FUSED_GPU = pytest.param("fused_gpu", marks=[pytest.mark.gpu] if torch.cuda.is_available() else [])


def use_backend(monkeypatch, name):
    """Send every parameter to one backend, and return the device to test it on."""
    if name == "fused_gpu":
        interpreted = pytest.importorskip("triton.runtime.interpreter").InterpretedFunction
        from quick_interpreter import quick_calls

        monkeypatch.setattr(interpreted, "run", quick_calls()(interpreted.run))
    backend = importlib.import_module(f"iofm_ext.optim.{name}")
    monkeypatch.setattr(optimizers, "_backend_for", lambda param: backend)
    return "cuda" if name == "fused_gpu" and torch.cuda.is_available() else "cpu"


def sparse_gradient(param, rows, values=None, scale=1.0):
    """Uncoalesced, as nn.Embedding gives it."""
    rows = torch.as_tensor(rows, dtype=torch.long)
    if values is None:
        values = scale * torch.randn(len(rows), *param.shape[1:])
    return torch.sparse_coo_tensor(
        rows[None].to(param.device), values.to(param), param.shape, check_invariants=False
    )


def skewed_rows(table_rows, count):
    """A few rows come up all the time and most are rare, as in real logs."""
    return (table_rows ** torch.rand(count)).long() - 1


def parameter(values, device="cpu", dtype=None):
    return values.detach().to(device, dtype, copy=True).requires_grad_()
