"""Every Triton kernel goes through Triton's real binder, compiler and launcher.

The stand-in driver runs nothing. Its grids are right because they are those with which the
interpreter, given the same calls, finds the CPU's results.
"""

import json
import os
import subprocess
import sys

import pytest
import torch
from emulation import H100, ROOT, needs_emulator

from pretend.calls import CALLS
from pretend.run import environment

triton = pytest.importorskip("triton")
pytestmark = [needs_emulator, pytest.mark.skipif(torch.cuda.is_available(), reason="has a GPU")]
PROBE = ["_nothing", [1, 1, 1]]  # once in a process


@pytest.fixture(scope="module")
def survey():
    """From another process: Triton cannot compile in one that has its interpreter on."""
    variables = environment(H100.architecture, driver=True)
    variables["PYTHONPATH"] += os.pathsep + os.pathsep.join(sys.path)
    command = [sys.executable, "-m", "pretend.launch_survey"]
    return json.loads(subprocess.check_output(command, env=variables, cwd=ROOT))


@pytest.fixture(scope="module")
def launches(survey):
    return [launch for launches in survey["launches"].values() for launch in launches]


def proven_grids(device, call):
    with device.log() as log:
        results = call("cuda")
    torch.testing.assert_close([x.cpu() for x in results], call("cpu"), rtol=1e-4, atol=1e-4)
    return [[work.name, list(work.grid)] for work in log if work.kind == "triton"]


def test_every_kernel_is_launched(survey):
    assert survey["never launched"] == [], "add to calls.py a public call that reaches these"
    assert any(name.startswith("iofm_ext.optim") for name in survey["never launched by the op"])


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
def test_the_driver_gets_the_grids_that_give_the_right_results(survey, pretending, call):
    received = [[launch["name"], launch["grid"]] for launch in survey["launches"][call.__name__]]
    proven = proven_grids(pretending(H100.architecture), call)
    assert proven.pop(0) == PROBE
    assert proven and proven == [launch for launch in received if launch != PROBE]


def test_blocks_have_the_threads_and_the_shared_memory_of_their_kernels(launches):
    for launch in launches:
        assert launch["threads"] == 32 * launch["compiled"]["warps"], launch
        assert launch["shared_bytes"] == launch["compiled"]["shared"] <= H100.shared_bytes, launch


def test_arguments_arrive_as_they_were_given(launches):
    for launch in launches:
        expected = [
            pytest.approx(x, nan_ok=True) if isinstance(x, float) else x for x in launch["given"]
        ]
        assert launch["arguments"] == expected, launch


def test_a_launch_arrives_whole_on_its_stream(survey):
    (launch,), (*addresses, stream) = survey["launches"]["tuples"], survey["tuples"]
    assert (launch["grid"], launch["threads"], launch["stream"]) == ([2, 3, 4], 64, stream)
    assert launch["arguments"] == [*addresses, torch.tensor(0.1).item()]


def test_no_kernel_spills_registers(launches):
    assert {launch["name"] for launch in launches if launch["compiled"]["spilled"]} == set()


def test_an_argument_called_params_is_caught(survey):
    assert "dict" in survey["params"]


def test_a_grid_beyond_the_cards_limits_is_caught(survey):
    assert "invalid argument" in survey["tall grid"]


@pytest.mark.parametrize("call", CALLS[:2], ids=lambda call: call.__name__)
def test_a_grid_that_is_one_short_is_caught(pretending, call, monkeypatch):
    kernels = triton.runtime.KernelInterface
    on_grid = kernels.__getitem__
    monkeypatch.setattr(
        kernels, "__getitem__", lambda self, grid: on_grid(self, (max(grid[0] - 1, 1), *grid[1:]))
    )
    with pytest.raises(AssertionError, match="not close"):
        proven_grids(pretending(), call)
