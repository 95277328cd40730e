"""The AVX-512 loops on any processor, through avx512_stand_in.cpp."""

import functools
import importlib.util
import sysconfig
from pathlib import Path

import pytest
import torch
from emulation import CSRC, FLAGS, cached, needs_emulator
from matrix import CASES, Target, assert_accurate, inputs_on
from test_cpu_kernel import COARSE
from test_model_kernels import assert_every_width

from iofm_ext.ops import cpu, native
from iofm_ext.ops.verify import INPUTS, Case, evaluate
from iofm_ext.version import __version__

pytestmark = needs_emulator

SOURCE = Path(__file__).with_name("avx512_stand_in.cpp")
CPU = Target("cpu")
DENSE = {name: case for name, case in CASES.items() if not case.table_rows} | {
    "panel": Case(64, 6, 16, 16),
    "odd-panel": Case(45, 4, 11, 13, absent=0.02, dropout=0.3),
    **COARSE,
}


@functools.cache
def stand_in(bfloat16):
    name = "_iofm_stand_in" + "_bfloat16" * bfloat16
    pybind11 = pytest.importorskip("pybind11")
    includes = (CSRC, pybind11.get_include(), sysconfig.get_path("include"))
    command = ["g++", *FLAGS, "-shared", "-Wno-psabi", *(f"-I{folder}" for folder in includes)]
    command += [f'-DIOFM_VERSION="{__version__}"', f"-D_iofm_cpu={name}", str(SOURCE)]
    command += ["-DIOFM_AVX512_BF16"] * bfloat16
    sources = [SOURCE, *sorted(CSRC.glob("*.h")), *sorted(CSRC.glob("cpu/**/*.*"))]
    key = repr(command).encode() + b"".join(path.read_bytes() for path in sources)
    spec = importlib.util.spec_from_file_location(name, cached(f"{name}.so", key, command))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def route(monkeypatch):
    def route(bfloat16):
        monkeypatch.setattr(cpu, "_module", stand_in(bfloat16))
        monkeypatch.setattr(native, "load", lambda _: stand_in(bfloat16))
        monkeypatch.setattr(cpu, "instruction_set", "avx512")

    return route


@pytest.mark.parametrize("name", CASES)
def test_float32_outputs_and_gradients(route, name):
    route(bfloat16=False)
    assert_accurate(CPU, CASES[name], torch.float32)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("slots", [(), (3,)], ids=["single", "multi-valued"])
@pytest.mark.parametrize("name", ["fm", "nfm", "ffm"])
def test_the_models_sums(route, name, slots, dtype):
    route(bfloat16=False)
    assert_every_width(name, dtype, slots)


@pytest.mark.parametrize("products", [True, False], ids=["amd", "intel"])
@pytest.mark.parametrize("name", DENSE)
def test_bfloat16_outputs_and_gradients(route, name, products):
    route(bfloat16=products)
    assert_accurate(CPU, DENSE[name], torch.bfloat16)


@pytest.mark.parametrize("name", INPUTS)
def test_a_live_nan_reaches_the_score_and_the_gradients(route, name):
    route(bfloat16=True)
    case = Case(3, 3, 64, 70)
    inputs = inputs_on(CPU, case, torch.bfloat16)
    inputs[name].view(-1)[0] = torch.nan
    results = evaluate(case, inputs, "cpu")
    assert results["scores"][0].isnan() and results["grad_weight"].isnan().any()
