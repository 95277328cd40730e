"""Every tiling that the dispatcher can choose compiles for real cards. No GPU is needed.

IOFM_COMPILE_ALL=1 checks every shape in every precision on every target.
"""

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
# Between them, these take every tile, precision, form and target.
CALLS = [
    *("90/*/float32/dense", "90/criteo/float32/table", "90/movielens/float32/masked/forward"),
    *("90/frappe-4k/bfloat16/dense", "90/movielens/bfloat16/dense/forward"),
    *("90/frappe/float16/dense/forward", "80/criteo/bfloat16/dense/forward", "80/avazu/tf32/dense"),
    *("86/frappe-4k/float32/dense", "86/frappe-4k/bfloat16/dense/forward"),
]


@pytest.fixture(scope="module")
def variants():
    script = Path(__file__).with_name("offline_compiler.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, script, *(["*"] if os.environ.get("IOFM_COMPILE_ALL") else CALLS)]
    return json.loads(subprocess.check_output(command, env=environment))


def test_every_tile_was_compiled(variants):
    kernels = (PRODUCT_KERNELS[0], *PRODUCT_KERNELS)  # forward has two tiles
    tiles = {each for tiling in TILINGS.values() for each in zip(kernels, tiling[:4], strict=True)}
    assert tiles == {
        (variant["kernel"], tuple(variant["options"][name] for name in TILE_OPTIONS))
        for variant in variants
        if variant["kernel"] in PRODUCT_KERNELS
    }


def test_every_variant_fits_shared_memory(variants):
    assert [each for each in variants if each["shared_bytes"] > SHARED_BYTES[each["target"]]] == []


def test_benchmark_shapes_spill_no_registers(variants):
    used = [each for each in variants if any(call["form"] != "table" for call in each["calls"])]
    assert {call["shape"] for variant in used for call in variant["calls"]} == set(FIVE_SHAPES)
    assert [variant for variant in used if variant["local_bytes"]] == []


def test_products_run_on_tensor_cores(variants):
    assert all(
        variant["tensor_cores"] == (variant["kernel"] in PRODUCT_KERNELS) for variant in variants
    )


def test_hot_loops_load_vectors_and_divide_no_index(variants):
    read = [variant for variant in variants if "product_loop" in variant]
    assert len(read) >= len(FIVE_SHAPES) * len(PRODUCT_KERNELS)
    for variant in read:
        loop = variant["product_loop"]
        # A reciprocal stands behind every division. Where W stays on chip, forward's loop is over
        # the pairs, so it holds the softmax's: one for each of a thread's four samples.
        softmax = variant["kernel"] == "score_samples" and variant["options"]["RESIDENT"]
        assert loop.get("MUFU.RCP", 0) == (4 if softmax else 0), variant
        if variant["kernel"] != "embedding_gradients":  # whose inner loop may read only a small W
            assert any(opcode.startswith("LDG") and ".128" in opcode for opcode in loop), variant


def test_no_product_stays_in_flight_across_a_loop(variants):
    """Triton 3.6 would let the next turn overwrite the registers that it reads."""
    assert [variant for variant in variants if variant["products_in_flight"]] == []
