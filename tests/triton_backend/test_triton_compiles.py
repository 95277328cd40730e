"""Every tiling that the dispatcher can choose compiles for real cards. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from op_shapes import FIVE_SHAPES

pytest.importorskip("triton")

from iofm_ext.ops.triton.tiles import TILINGS

# The most that one block may have, from the CUDA programming guide's compute capabilities.
SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
PRODUCT_KERNELS = ("score_samples", "embedding_gradients", "parameter_partials")
TILE_OPTIONS = ("SAMPLES", "COLUMNS", "UNITS", "num_warps", "num_stages", "maxnreg")


@pytest.fixture(scope="module", params=SHARED_BYTES, ids="sm_{}".format)
def arch(request):
    return request.param


@pytest.fixture(scope="module")
def variants(arch):
    script = Path(__file__).with_name("offline_compiler.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, script, str(arch)]
    return json.loads(subprocess.check_output(command, env=environment))


def test_every_tile_was_compiled_in_every_precision(arch, variants):
    tiles = [
        (variant["kernel"], *(variant["options"].get(name) for name in TILE_OPTIONS))
        for variant in variants
    ]
    for name, tiling in TILINGS.items():
        if name != ("wide" if arch == 90 else "wide-sm90"):
            forward = {
                ("score_samples", *tiling.forward),
                ("score_samples", *tiling.forward_16_bit),
            }
            # The four precisions, and float32 in two more forms.
            assert sum(tile in forward for tile in tiles) == 6, name
            assert tiles.count(("embedding_gradients", *tiling.embeddings)) == 6, name
            assert tiles.count(("parameter_partials", *tiling.parameters)) == 6, name


def test_every_variant_fits_shared_memory(arch, variants):
    assert [variant for variant in variants if variant["shared_bytes"] > SHARED_BYTES[arch]] == []


def test_benchmark_shapes_spill_no_registers(variants):
    used = [variant for variant in variants if variant["benchmarks"]]
    assert {name for variant in used for name, _ in variant["benchmarks"]} == set(FIVE_SHAPES)
    assert [variant for variant in used if variant["local_bytes"]] == []


def test_products_run_on_tensor_cores(variants):
    assert all(
        variant["tensor_cores"] == (variant["kernel"] in PRODUCT_KERNELS) for variant in variants
    )


def test_hot_loops_load_vectors_and_never_divide(variants):
    read = [variant for variant in variants if "product_loop" in variant]
    assert len(read) == len(FIVE_SHAPES) * len(PRODUCT_KERNELS)
    for variant in read:
        loop = variant["product_loop"]
        assert "MUFU.RCP" not in loop, variant  # the reciprocal behind a division, of integers too
        if variant["kernel"] != "embedding_gradients":  # whose inner loop may read only a small W
            assert any(opcode.startswith("LDG") and ".128" in opcode for opcode in loop), variant


def test_no_product_stays_in_flight_across_a_loop(variants):
    """Triton 3.6 would let the next turn overwrite the registers that it reads."""
    assert [variant for variant in variants if variant["products_in_flight"]] == []
