"""Prints, as JSON, what the stand-in driver receives from calls.py. Run it with run.py --driver."""

import ast
import functools
import importlib
import json
import re
import subprocess
import tempfile
from pathlib import Path

import torch
import triton
import triton.language as tl
from op_shapes import FIVE_SHAPES
from triton.runtime.jit import JITFunction, KernelInterface

import iofm_ext
import pretend
from iofm_ext.ops.problem import pair_count
from pretend.calls import CALLS


def wide_op(device):
    """Too slow to interpret, and its tiles need more than the default 48 KB of shared memory."""
    batch, fields, embed, hidden = FIVE_SHAPES["frappe"]
    aware = (pair_count(fields), embed)
    shapes = [(batch, fields, embed), aware, aware, (hidden, embed), (hidden,), (hidden,)]
    tensors = [torch.zeros(shape, device=device, requires_grad=True) for shape in shapes]
    iofm_ext.interaction(*tensors, dropout=0.1, backend="triton").sum().backward()


@functools.cache
def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
    stack, local = re.search(r"STACK:(\d+).* LOCAL:(\d+)", usage).groups()
    metadata, spilled = compiled.metadata, int(stack) + int(local)
    return {"warps": metadata.num_warps, "shared": metadata.shared, "spilled": spilled}


def describe(launch):
    return launch._asdict() | {"compiled": resources(launch.compiled)}


def unwrapped(value):
    """The JITFunction under any autotuner or heuristics; None for anything else."""
    while isinstance(value, KernelInterface) and not isinstance(value, JITFunction):
        value = value.fn
    return value if isinstance(value, JITFunction) else None


def package_functions():
    """The name of each @triton.jit function in the package, by the function that it wraps."""
    root, found = Path(iofm_ext.__file__).parent, {}
    for file in root.rglob("*.py"):
        if "triton" in file.read_text():
            parts = file.relative_to(root.parent).with_suffix("").parts
            module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
            for function in filter(None, map(unwrapped, vars(module).values())):
                found[function.fn] = f"{function.fn.__module__}.{function.__name__}"
    return {function: name for function, name in found.items() if name.startswith("iofm_ext.")}


def reach(function, reached):
    """Adds the function, and all that it calls."""

    def value_of(node):
        if isinstance(node, ast.Attribute):
            return getattr(value_of(node.value), node.attr, None)
        return function.fn.__globals__.get(node.id) if isinstance(node, ast.Name) else None

    if function.fn not in reached:
        reached.add(function.fn)
        for called in filter(None, (unwrapped(value_of(n)) for n in ast.walk(function.parse()))):
            reach(called, reached)


def never_launched(log):
    reached = set()
    for work in log:
        reach(work.launch.compiled.src.fn, reached)
    return sorted(name for function, name in package_functions().items() if function not in reached)


@triton.jit
def fill(tensors, value):
    for number in tl.static_range(len(tensors)):
        tl.store(tensors[number], value)


@triton.jit
def with_a_reserved_name(params):
    tl.store(params, 0)


def tuples(device):
    x = torch.zeros(8, device=device)
    with torch.cuda.stream(torch.cuda.Stream()):
        fill[(2, 3, 4)]((x, x[4:]), 0.1, num_warps=2)
        return [x.data_ptr(), x.data_ptr() + 16, torch.cuda.current_stream().cuda_stream]


def complaint(launch):
    try:
        launch(torch.zeros(8, device="cuda"))
    except Exception as error:
        return str(error)


def survey():
    logs, results = {}, {}
    for call in (*CALLS, wide_op, tuples):
        with pretend.current.log() as log:
            results[call.__name__] = call("cuda")
        logs[call.__name__] = [work for work in log if work.kind == "triton"]
    return {
        "launches": {name: [describe(work.launch) for work in log] for name, log in logs.items()},
        "tuples": results["tuples"],
        "never launched": never_launched(work for log in logs.values() for work in log),
        "never launched by the op": never_launched(logs["op"]),
        "params": complaint(lambda x: with_a_reserved_name[(1,)](x)),
        "tall grid": complaint(lambda x: fill[(1, 2**16)]((x, x), 0.1, num_warps=2)),
    }


if __name__ == "__main__":
    print(json.dumps(survey()))
