"""The bytes that both GPU backends allocate on a pretend H100, at full size. No kernel runs."""

import harness
import pytest
import torch
from matrix import Target, inputs_on
from op_shapes import FIVE_SHAPES

from iofm_ext import interaction
from iofm_ext.ops.verify import INPUTS, Case

PYTORCH_BYTES = 825e6  # the least that bench/op.py has measured for the Criteo shape in float32


@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_criteo_takes_a_twentieth_of_pytorchs_memory(pretending, monkeypatch, backend):
    gpu = pretending(90)
    monkeypatch.setattr(gpu, "driver", backend == "cuda")  # the emulator then skips its launches
    monkeypatch.setattr("iofm_ext.ops.triton.launch.launch", lambda *_, **__: None)
    batch, fields, embed, hidden = FIVE_SHAPES["criteo"]
    inputs = inputs_on(Target(backend, "cuda"), Case(1, fields, embed, hidden))
    inputs["embeddings"] = inputs["embeddings"].repeat(batch, 1, 1)
    leaves = [inputs[name].requires_grad_() for name in INPUTS]

    def peak_bytes(work):
        return harness.peak_memory(work, leaves[0].device)

    def train():
        scores = interaction(*leaves, backend=backend)
        return torch.autograd.grad(scores, leaves, torch.ones_like(scores))

    a_number_a_pair = 4 * batch * len(inputs["input_aware"])
    peak = peak_bytes(train)
    print(f"{backend}: {peak / 1e6:.1f} MB")
    assert 2 * a_number_a_pair + leaves[0].nbytes < peak <= PYTORCH_BYTES / 20
    with torch.no_grad():  # at most a softmax for each sample of each program
        assert peak_bytes(lambda: interaction(*leaves, backend=backend)) < a_number_a_pair / 3
