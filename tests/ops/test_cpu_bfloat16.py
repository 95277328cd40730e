"""The AVX512-BF16 loops on any processor, through avx512_stand_in.cpp."""

import importlib.util
import sysconfig
from pathlib import Path

import pytest
import torch
from emulation import CSRC, FLAGS, cached, needs_emulator
from matrix import CASES, Target, assert_accurate, inputs_on

from iofm_ext.ops import cpu
from iofm_ext.ops.verify import INPUTS, Case, evaluate
from iofm_ext.version import __version__

pytestmark = needs_emulator

SOURCE = Path(__file__).with_name("avx512_stand_in.cpp")
CPU = Target("cpu")
DENSE = {name: case for name, case in CASES.items() if not case.table_rows} | {
    "panel": Case(64, 6, 16, 16),
    "odd-panel": Case(45, 4, 11, 13, absent=0.02, dropout=0.3),
    # From 64 columns on, backward's tables hold 16-bit integers.
    "coarse": Case(40, 4, 64, 72),
    "coarse-small": Case(20, 4, 128, 70, std=0.01),
    "coarse-common-mean": Case(20, 4, 70, 66, mean=1.0, std=0.1, absent=0.2),
}


@pytest.fixture(scope="module")
def stand_in():
    pybind11 = pytest.importorskip("pybind11")
    includes = (CSRC, pybind11.get_include(), sysconfig.get_path("include"))
    command = ["g++", *FLAGS, "-shared", "-Wno-psabi", *(f"-I{folder}" for folder in includes)]
    command += [f'-DIOFM_VERSION="{__version__}"', "-D_iofm_cpu=_iofm_stand_in", str(SOURCE)]
    sources = [SOURCE, *sorted(CSRC.glob("*.h")), *sorted(CSRC.glob("cpu/*.*"))]
    key = repr(command).encode() + b"".join(path.read_bytes() for path in sources)
    spec = importlib.util.spec_from_file_location("_iofm_stand_in", cached("op.so", key, command))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(autouse=True)
def routed(stand_in, monkeypatch):
    monkeypatch.setattr(cpu, "_module", stand_in)
    monkeypatch.setattr(cpu, "instruction_set", "avx512")


@pytest.mark.parametrize("name", DENSE)
def test_outputs_and_gradients(name):
    assert_accurate(CPU, DENSE[name], torch.bfloat16)


@pytest.mark.parametrize("name", INPUTS)
def test_a_live_nan_reaches_the_score_and_the_gradients(name):
    case = Case(3, 3, 64, 70)
    inputs = inputs_on(CPU, case, torch.bfloat16)
    inputs[name].view(-1)[0] = torch.nan
    results = evaluate(case, inputs, "cpu")
    assert results["scores"][0].isnan() and results["grad_weight"].isnan().any()
