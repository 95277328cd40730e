"""The fused op beside eager PyTorch and torch.compile, on a GPU if there is one, else on the CPU.

    python bench/op.py                   # the five shapes; writes one file under bench/results/
    python bench/op.py --shapes awkward
    python bench/plot_op.py bench/results/FILE

Parts, in the order in which they run:
    check               each kernel against the float64 reference, in a process of its own
    step                a whole IOFM training step beside plain PyTorch (by default only on a GPU)
    forward+backward    time, share of the measured roofline, and peak memory
    forward             as forward+backward, without gradients

On a GPU every rival is replayed from a CUDA graph. The exit status is 1 if anything failed.
"""

import argparse
import itertools
import multiprocessing
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import op_rivals
import torch
from harness import Results, Work, describe_error, graphed, peak_memory, time_rivals
from op_accuracy import worst_error
from op_roofline import PRECISIONS, Peaks, measure_peaks, roofline_seconds, use_precision
from op_shapes import AWKWARD_SHAPES, FIVE_SHAPES, SHAPES
from step_rivals import iofm_step, plain_step

from iofm_ext.ops.backends import KERNELS, why_unavailable

PARTS = ("check", "step", "forward+backward", "forward")
SHAPE_SETS = {"five": list(FIVE_SHAPES), "awkward": list(AWKWARD_SHAPES)}
CHECK_TIMEOUT = 90  # seconds; after them a check counts as crashed or hung

Row = dict[str, Any]


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--shapes", nargs="+", choices=[*SHAPE_SETS, *SHAPES], default=["five"])
    add("--parts", nargs="+", choices=PARTS)
    add("--kernels", nargs="+", choices=KERNELS, help="default: those of the device")
    add("--precisions", nargs="+", choices=PRECISIONS, help="default: all on a GPU, else float32")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--compiler", default="inductor", help="torch.compile's backend")
    add("--seconds", type=float, default=1.0, help="of timing for each row (default 1)")
    add("--minutes", type=float, default=7.5, help="start no row after this long (default 7.5)")
    add("--out", type=Path, help="the results file, or its folder")
    options = parser.parse_args(arguments)
    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    options.device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    # Runs on other shapes or thread counts get files of their own.
    options.name = "-".join(
        ["op", *options.shapes, *([] if on_gpu else [f"threads{options.threads}"])]
    )
    options.shapes = [name for given in options.shapes for name in SHAPE_SETS.get(given, [given])]
    options.parts = options.parts or [part for part in PARTS if on_gpu or part != "step"]
    options.kernels = options.kernels or (["cuda", "triton"] if on_gpu else ["cpu"])
    options.precisions = options.precisions or (list(PRECISIONS) if on_gpu else ["float32"])
    return options


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device = options, options.device
        self.deadline = time.monotonic() + 60 * options.minutes
        self.results = Results(options.name, self.device, options.out)
        self.kernels: list[str] = []  # those that run without crashing
        self.peaks: dict[str, Peaks] = {}

    def run(self) -> None:
        for kernel in self.options.kernels:
            if reason := why_unavailable(kernel, self.device, torch.float32):
                print(f"{kernel} is left out: {reason}", file=sys.stderr)
                self.results.add(part="check", kernel=kernel, unavailable=reason)
            elif "check" not in self.options.parts or self.survives_checks(kernel):
                self.kernels.append(kernel)
        for part in PARTS[1:]:
            for precision, name in self.cells() if part in self.options.parts else ():
                if part == "step" and precision == "bfloat16":
                    continue  # the trainer keeps to float32
                labels = {"part": part, "precision": precision, "shape": name}
                with self.results.row(**labels, sizes=SHAPES[name]) as row:
                    (self.time_step if part == "step" else self.time_op)(row)
                    print(describe_row(row), flush=True)

    def cells(self) -> Iterator[tuple[str, str]]:
        for cell in itertools.product(self.options.precisions, self.options.shapes):
            if time.monotonic() > self.deadline:
                raise TimeoutError(f"--minutes {self.options.minutes:g} ran out")
            yield cell

    def survives_checks(self, kernel: str) -> bool:
        """A bad memory access ends a process's use of the GPU, so a kernel first runs elsewhere."""
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            for precision, name in self.cells():
                labels = {"kernel": kernel, "precision": precision, "shape": name}
                with self.results.row(part="check", **labels) as row:
                    job = pool.apply_async(
                        worst_error, (kernel, SHAPES[name], precision, self.device)
                    )
                    ratio = min(job.get(CHECK_TIMEOUT), sys.float_info.max)  # JSON has no infinity
                    row.update(error_ratio=ratio, accurate=ratio <= 1)
                    verdict = "passed" if ratio <= 1 else "FAILED"
                    print(f"check {kernel} {precision} {name}: {verdict}, error ratio {ratio:.2g}")
                if "error" in row:
                    return False
        return True

    def race(self, row: Row, builders: Mapping[str, Callable[[], Work]], memory: bool) -> None:
        """Times the rivals that can be built; the others' errors go into the row."""
        rivals = {}
        for name, build in builders.items():
            try:
                work = build()
                work()
                if memory:
                    row.setdefault("peak_bytes", {})[name] = peak_memory(work, self.device)
                rivals[name] = graphed(work, self.device)
            except Exception as error:
                row.setdefault("failures", {})[name] = describe_error(error)
        row["seconds"] = time_rivals(rivals, self.device, self.options.seconds)
        row["speedup"] = self.gains(row["seconds"])
        if memory:
            row["memory_saving"] = self.gains(row.get("peak_bytes", {}))

    def gains(self, costs: dict[str, float | None]) -> dict[str, float]:
        """For each kernel, the lowest cost of any PyTorch rival over its own."""
        rivals = [cost for name, cost in costs.items() if cost and name not in KERNELS]
        return {
            name: min(rivals) / cost
            for name, cost in costs.items()
            if name in KERNELS and cost and rivals
        }

    def time_op(self, row: Row) -> None:
        part, precision, shape = row["part"], row["precision"], row["sizes"]
        if precision not in self.peaks:
            size = 4096 if self.device.type == "cuda" else 1536
            self.peaks[precision] = measure_peaks(
                precision, self.device, size, self.options.seconds
            )
        arguments = op_rivals.draw_arguments(shape, use_precision(precision), self.device)
        torch.compiler.reset()  # or it would stop compiling after a few shapes
        ops = {kernel: op_rivals.fused(kernel) for kernel in self.kernels}
        for form in op_rivals.FORMS:
            eager = ops[f"eager {form}"] = op_rivals.eager(form, shape[1], self.device)
            if form in op_rivals.COMPILED_FORMS[part]:
                ops[f"compiled {form}"] = torch.compile(
                    eager, fullgraph=True, dynamic=False, backend=self.options.compiler
                )
        call = op_rivals.PASSES[part]
        self.race(row, {name: partial(call, op, arguments) for name, op in ops.items()}, True)
        floor = roofline_seconds(shape, precision, part != "forward", self.peaks[precision])
        row["roofline_share"] = {name: floor / seconds for name, seconds in row["seconds"].items()}

    def time_step(self, row: Row) -> None:
        shape = row["sizes"]
        use_precision(row["precision"])
        builders = {name: partial(iofm_step, name, shape, self.device) for name in self.kernels}
        for form in op_rivals.FORMS:
            builders[f"plain {form}"] = partial(plain_step, form, shape, self.device)
        self.race(row, builders, False)
        row["rows_per_second"] = {name: shape[0] / each for name, each in row["seconds"].items()}


def describe_row(row: Row) -> str:
    lines = [f"{row['part']} {row['precision']} {row['shape']}"]
    for name, seconds in row["seconds"].items():
        line = f"  {name:<20}{seconds * 1e3:12.3f} ms"
        if (peak := row.get("peak_bytes", {}).get(name)) is not None:
            line += f"{peak / 1e6:10.1f} MB{row['roofline_share'][name]:7.0%} of the roofline"
        if "rows_per_second" in row:
            line += f"{row['rows_per_second'][name]:14,.0f} rows/s"
        lines.append(line + (f"{row['speedup'][name]:8.2f}x" if name in row["speedup"] else ""))
    lines += [f"  {name} FAILED: {error}" for name, error in row.get("failures", {}).items()]
    return "\n".join(lines)


def mean_speedups(rows: list[Row]) -> list[Row]:
    """The geometric mean over the shapes, for each part, precision and kernel."""
    groups: dict[tuple[str, str, str], dict[str, float]] = defaultdict(dict)
    for row in rows:
        for kernel, speedup in row.get("speedup", {}).items():
            groups[row["part"], row["precision"], kernel][row["shape"]] = speedup
    return [
        {
            **dict(zip(("part", "precision", "kernel"), key, strict=True)),
            "shapes": list(speedups),
            "geometric_mean": statistics.geometric_mean(speedups.values()),
            "lowest": min(speedups.values()),
        }
        for key, speedups in groups.items()
    ]


def main(arguments: list[str] | None = None) -> int:
    options = parse_options(arguments)
    torch.set_num_threads(options.threads)
    # Or the compiler reuses code that it wrote for another vector width, which corrupts the heap.
    tag = f"{torch.backends.cpu.get_cpu_capability()}-{options.threads}"
    torch.compiler.config.cache_key_tag = tag
    benchmark, complete = Benchmark(options), True
    try:
        benchmark.run()
    except (TimeoutError, KeyboardInterrupt) as reason:
        print(f"cut short: {describe_error(reason)}", file=sys.stderr)
        complete = False
    rows, means = benchmark.results.rows, mean_speedups(benchmark.results.rows)
    peaks = {precision: peak._asdict() for precision, peak in benchmark.peaks.items()}
    benchmark.results.finish(complete, speedups=means, peaks=peaks, compiler=options.compiler)
    line = "{part} {precision} {kernel}: {geometric_mean:.2f}x in the mean, at least {lowest:.2f}x"
    print(*(line.format(**mean) for mean in means), f"wrote {benchmark.results.path}", sep="\n")
    failed = any(
        "error" in row or "failures" in row or row.get("accurate") is False for row in rows
    )
    return int(failed or not complete or not benchmark.kernels)


if __name__ == "__main__":
    sys.exit(main())
