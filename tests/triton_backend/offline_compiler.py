"""Compiles the Triton kernels for a card that is not there. Run it without TRITON_INTERPRET.

    PYTHONPATH=bench python tests/triton_backend/offline_compiler.py '90/criteo/*' '86/*/dense'

prints a JSON list with one entry for each variant. A pattern picks calls by their names,
target/shape/precision/form, or with /forward only that pass. Without any, all are compiled.
The launches come from the real dispatcher and go through Triton's own argument specialisation,
so these are the variants that a card would compile.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from fnmatch import fnmatch
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from op_shapes import FIVE_SHAPES
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from iofm_ext.ops.problem import Outputs, Problem, pair_count
from iofm_ext.ops.triton import launch, state_bytes
from iofm_ext.ops.triton.runtime import Card

PROCESSORS = 132
TARGETS = (80, 86, 90)
PRECISIONS = {
    "float32": torch.float32,
    "tf32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}
# float32 is also compiled as the models call it, and with all that a call can add.
FORMS = [*((name, "dense") for name in PRECISIONS), ("float32", "masked"), ("float32", "table")]


def pretend_card(arch):
    card = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(card)


def compiled_launches(shape, precision, arch, form="dense", backward=True):
    """The kernel and the options of each launch of a call, on tensors without memory."""
    batch, fields, embed, hidden = shape
    pairs, found = pair_count(fields), []

    def empty(*sizes, dtype=PRECISIONS[precision]):
        return torch.empty(sizes, dtype=dtype, device="meta")

    def compile_only(kernel, *arguments, grid, warmup, **options):
        found.append((run(kernel, *arguments, grid=grid, warmup=True, **options), options))

    table = form == "table"
    problem = Problem(
        empty(1, embed) if table else empty(batch, fields, embed),
        *(empty(pairs, embed), empty(pairs, embed), empty(hidden, embed)),
        *(empty(hidden), empty(hidden)),
        mask=empty(batch, fields, dtype=torch.bool) if form == "masked" else None,
        index=empty(batch, fields, dtype=torch.int64) if table else None,
        values=empty(batch, fields) if table else None,
        seed=empty(1, dtype=torch.int64) if table else None,
        temperature=1,
        dropout=0.5 if table else 0,
        shared_dropout=False,
    )
    state, run = empty(state_bytes(problem), dtype=torch.uint8), JITFunction.run
    stand_ins = {
        "card": lambda _: Card(PROCESSORS, arch),
        "tf32_allowed": lambda: precision == "tf32",
    }
    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.multiple(launch, **stand_ins),
    ):
        launch.forward(problem, Outputs(empty(batch), None, None, state))
        if backward:
            launch.backward(problem, state, empty(batch))
    return found


def cuobjdump(compiled, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, cubin.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)


def product_loop(compiled):
    """How often each SASS instruction occurs in the innermost loop that holds a product."""
    lines = re.findall(r"/\*(\w+)\*/ +(?:@\S+ )?(\S+)(.*);", cuobjdump(compiled, "--dump-sass"))
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in lines]
    loops = [
        [opcode for address, opcode, _ in code if int(operands.split()[-1], 16) <= address <= end]
        for end, branch, operands in code
        if branch == "BRA"
    ]
    return Counter(min((loop for loop in loops if "MMA" in "".join(loop)), key=len))


def describe(compiled):
    usage = cuobjdump(compiled, "--dump-resource-usage")
    resources = {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", usage)}
    return {
        "kernel": compiled.name,
        "shared_bytes": compiled.metadata.shared,
        "registers": resources["REG"],
        "local_bytes": resources["STACK"] + resources["LOCAL"],
        "tensor_cores": bool(re.search(r"\bmma\.sync|\bwgmma\.mma_async", compiled.asm["ptx"])),
        "products_in_flight": bool(re.search(r"wgmma\.wait_group\S* +[1-9]", compiled.asm["ptx"])),
        "calls": [],
    }


def survey(patterns):
    variants = {}
    for arch, name, (precision, form) in itertools.product(TARGETS, FIVE_SHAPES, FORMS):
        call = f"{arch}/{name}/{precision}/{form}"
        whole = any(fnmatch(call, each) for each in patterns)
        if not whole and f"{call}/forward" not in patterns:
            continue
        pretend_card(arch)
        for compiled, options in compiled_launches(FIVE_SHAPES[name], precision, arch, form, whole):
            if compiled.hash not in variants:
                variants[compiled.hash] = describe(compiled) | {"target": arch, "options": options}
            variant = variants[compiled.hash]
            variant["calls"].append({"shape": name, "precision": precision, "form": form})
            if (precision, form) == ("float32", "dense") and variant["tensor_cores"]:
                variant["product_loop"] = product_loop(compiled)
    return list(variants.values())


if __name__ == "__main__":
    print(json.dumps(survey(sys.argv[1:] or ["*"])))
