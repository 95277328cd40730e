"""What one graphed training step asks of a GPU, for each model, with dense and sparse tables.

    python bench/launches.py                                  # on a card, from the profiler
    python tests/pretend/run.py --driver bench/launches.py    # without one, counted

A launch is a kernel, a copy or a clearing of memory. With a card the step is also timed. Without
one, each launch is given the bytes of all its tensors, so a gather counts its whole table.
"""

import argparse
import itertools
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import Results, Work, time_rivals
from op_shapes import DEFAULT_SHAPE, SHAPES, Shape
from step_rivals import field_dims, our_step

from iofm_ext import models
from iofm_ext.training.step import GraphedStep

GPU = torch.device("cuda", 0)
LARGEST_FIELD = {"dense": 4000, "sparse": 1_000_000}  # each where the trainer would choose it
# The launches behind those of torch's ops that take several, from ATen's and CUB's source. A sort
# of 32-bit keys numbers them, clears two arrays, counts and sums digits, then takes four passes
# that each clear an array.
SEVERAL = {
    "aten.sort.stable": 13,
    "aten.native_batch_norm.default": 3,
    "aten.native_batch_norm_backward.default": 2,
}

Row = dict[str, Any]


def graphed_step(name: str, tables: str, shape: Shape) -> Work:
    rows, fields, embed, hidden = shape
    sizes = {"embed_dim": 8 if name == "ffm" else embed, "attention_dim": hidden}
    options = {key: size for key, size in sizes.items() if key in models.option_names(name)}
    dims = field_dims(fields, LARGEST_FIELD[tables])
    step, batch = our_step(
        models.build(name, dims, sparse=tables == "sparse", **options), rows, GPU
    )
    work = partial(GraphedStep(step), batch)
    for _ in range(4):  # the warm-up and the capture
        work()
    return work


def profiled(work: Work) -> Row:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    return {
        "launches": len(names),
        "copies": sum(name.startswith("Memcpy") for name in names),
        "microseconds": 1e6 * time_rivals({"step": work}, GPU, seconds=0)["step"],
    }


def counted(work: Work, pretend_device: Any) -> Row:
    with pretend_device.log() as log:
        work()
    kinds: Counter[str] = Counter()
    for item in log:
        kinds[item.kind] += SEVERAL.get(item.name, 1)
    megabytes = sum(item.bytes for item in log) / 1e6
    return {"launches": kinds.total(), "copies": kinds["copy"], "megabytes": megabytes}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=list(models.MODELS))
    parser.add_argument("--shape", choices=SHAPES, help=f"default: {DEFAULT_SHAPE}")
    parser.add_argument("--out", type=Path, help="the results file, or its folder")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU: run this through tests/pretend/run.py --driver")
    pretend_device = getattr(sys.modules.get("pretend"), "current", None)
    results, shape = Results("launches", GPU, options.out), SHAPES.get(options.shape, DEFAULT_SHAPE)
    for name, tables in itertools.product(options.models, LARGEST_FIELD):
        with results.row(model=name, tables=tables, sizes=shape) as row:
            work = graphed_step(name, tables, shape)
            found = profiled(work) if pretend_device is None else counted(work, pretend_device)
            row |= found
            print(f"{name:<10}{tables:<8}", *(f"{n:6.0f} {unit}" for unit, n in found.items()))
    results.finish(source="profiler" if pretend_device is None else "counted without a card")
    print(f"wrote {results.path}")
    return int(any("error" in row for row in results.rows))


if __name__ == "__main__":
    sys.exit(main())
