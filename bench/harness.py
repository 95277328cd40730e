"""What every benchmark shares: fair timing, peak memory, and a results file that names the machine.

For example:
    results = Results("op", device)
    with results.row(shape="criteo") as row:  # saved on exit; an error is recorded, not raised
        row["seconds"] = time_rivals({"ours": ours, "theirs": theirs}, device)
"""

from __future__ import annotations

import ctypes
import gc
import json
import math
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

Work = Callable[[], object]

RESULTS_FOLDER = Path(__file__).parent / "results"
CPU = torch.device("cpu")
_PACKAGES = (
    "iofm_ext",
    "triton",
    "numpy",
    "pyarrow",
    "torchfm",
    "deepctr-torch",
    "onnxruntime",
    "catboost",
    "lightgbm",
)
_SHORTEST_TURN = 0.01  # seconds; far above the clock's resolution and a GPU synchronisation


def _seconds_per_call(
    work: Work, calls: int, device: torch.device, clock: Callable[[], float]
) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = clock()
    for _ in range(calls):
        work()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return (clock() - start) / calls


def time_rivals(
    rivals: Mapping[str, Work],
    device: torch.device = CPU,
    seconds: float = 1.0,
    min_rounds: int = 3,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Each rival's median seconds a call, after a warm-up call.

    The rivals take turns, for about `seconds` in all, so that a change of clock speed or a noisy
    neighbour hits them alike.
    """
    calls = {}
    for name, work in rivals.items():
        once = _seconds_per_call(work, 1, device, clock)
        if once < 1.0:  # a first call also pays for lazy set-up, which only a long one hides
            once = _seconds_per_call(work, 1, device, clock)
        calls[name] = math.ceil(_SHORTEST_TURN / max(once, 1e-7))
    turns: dict[str, list[float]] = {name: [] for name in rivals}
    rounds, deadline = 0, time.perf_counter() + seconds
    while rivals and (rounds < min_rounds or time.perf_counter() < deadline):
        for name, work in rivals.items():
            turns[name].append(_seconds_per_call(work, calls[name], device, clock))
        rounds += 1
    return {name: statistics.median(times) for name, times in turns.items()}


def graphed(work: Work, device: torch.device) -> Work:
    """On a GPU, a replay of `work` from a CUDA graph, which leaves out Python; on a CPU, `work`."""
    if device.type != "cuda":
        return work
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):  # compiling and cuBLAS's set-up cannot be captured
        for _ in range(3):
            work()
    torch.cuda.current_stream(device).wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        work()

    def replay(_keeps_the_inputs_alive: Work = work) -> None:
        graph.replay()

    return replay


def _resident_bytes(key: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split(f"{key}:")[1].split()[0])


def peak_memory(work: Work, device: torch.device = CPU) -> int | None:
    """The most bytes that a call of `work` holds at once, its results included. Warm it up first.

    On a CPU this is the growth of the resident set, which sees a kernel's own `malloc` as well as
    torch's tensors. That needs Linux with glibc; elsewhere the answer is None.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    if platform.libc_ver()[0] != "glibc":
        return None
    ctypes.CDLL(None).malloc_trim(0)  # or `work` would reuse freed pages that are still resident
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _resident_bytes("VmRSS")
    result = work()
    peak = _resident_bytes("VmHWM")
    del result
    return max(peak - before, 0)


def _hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def describe_machine(device: torch.device = CPU) -> dict[str, Any]:
    """The hardware and the versions that a figure depends on."""
    # PyPI's metadata for torch leaves out the build, such as +cu130.
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in _PACKAGES:
        for installed in metadata.distributions(name=package):
            versions.setdefault(package, installed.version)
    machine: dict[str, Any] = {
        "device": device.type,
        "hardware": _hardware_name(device),
        "instruction_set": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        machine["instruction_set"] = f"sm_{card.major}{card.minor}"
        machine["multiprocessors"] = card.multi_processor_count
        machine["memory_bytes"] = card.total_memory
        machine["versions"]["cuda"] = torch.version.cuda
    return machine


def describe_error(error: BaseException) -> str:
    """One line for a results file."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"


class Results:
    """One JSON file, replaced atomically after every row, so that it is whole however a run ends.

    It holds `benchmark`, `command`, `date`, `machine`, `rows`, `summary`, and `complete`, which
    stays false until `finish`. In a folder, results/ by default, it is
    <benchmark>-<hardware>.json.
    """

    def __init__(self, benchmark: str, device: torch.device = CPU, path: Path | None = None):
        machine = describe_machine(device)
        hardware = re.sub(r"[^a-z0-9]+", "-", machine["hardware"].lower()).strip("-")
        path = path or RESULTS_FOLDER
        self.path = path / f"{benchmark}-{hardware}.json" if path.is_dir() else path
        self.rows: list[dict[str, Any]] = []
        self._content: dict[str, Any] = {
            "benchmark": benchmark,
            "command": " ".join(["python", f"bench/{Path(sys.argv[0]).name}", *sys.argv[1:]]),
            "date": datetime.now(UTC).date().isoformat(),
            "machine": machine,
            "complete": False,
            "summary": {},
            "rows": self.rows,
        }

    def add(self, **row: Any) -> None:
        """Appends a row and saves."""
        self.rows.append(row)
        self._save()

    @contextmanager
    def row(self, **labels: Any) -> Iterator[dict[str, Any]]:
        """A row to fill in. An error inside the block goes under "error", and the run goes on."""
        row = dict(labels)
        try:
            yield row
        except Exception as error:
            row["error"] = describe_error(error)
            print(f"failed: {labels}: {row['error']}", file=sys.stderr)
        self.add(**row)

    def finish(self, complete: bool = True, **summary: Any) -> None:
        """Saves the summary; `complete` is false for a run that was cut short."""
        self._content.update(complete=complete, summary=summary)
        self._save()

    def _save(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_name(self.path.name + ".partial")
        partial.write_text(json.dumps(self._content, indent=1) + "\n")
        partial.replace(self.path)
