"""All that is worth running on a GPU in ten minutes, the most telling part first.

    python bench/gpu_check.py

It needs the `test` extra's pytest, and no network or data. Each part has a process and a time limit
of its own, so one failure hides no other. The results file under bench/results/ is rewritten after
each part; the benchmarks write their own files beside it. The exit status is 1 unless all passed.
"""

import argparse
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from harness import RESULTS_FOLDER, Results

ROOT = Path(__file__).parents[1]
KEPT_LINES = 30  # of a part's output
GRACE = 5  # seconds for an interrupted part to say how far it came
CUDA_TESTS = "tests/cuda/test_cuda_matrix.py"
STEP_TESTS = "tests/triton_backend/test_step_kernels.py"


class Part(NamedTuple):
    seconds: float  # its limit, to which earlier parts add what they leave of theirs
    command: list[str]  # "python" stands for this one


def list_parts(folder: Path, rehearsal: bool) -> dict[str, Part]:
    """A rehearsal runs the same commands at sizes that the pretend device can bear."""

    def sized(words: str, small: str) -> list[str]:
        return [*words.split(), *(small.split() if rehearsal else [])]

    def sanitizer(tool: str, kernels: str, tests: str, selection: str) -> list[str]:
        words = f"--tool {tool} --error-exitcode 1 {kernels} {pytest} {tests}"
        return ["compute-sanitizer", *words.split(), "-k", selection]

    workers = min((os.cpu_count() or 1), 12) if importlib.util.find_spec("xdist") else 0
    pytest = "python -m pytest -q -m gpu --disable-warnings -p no:benchmark"
    # Those folders have no GPU test, and import more than pytest.
    tests = f"{pytest} --tb=short --ignore tests/app --ignore tests/data"
    tests += f" -n {workers}" if workers else ""
    out = ["--out", str(folder)]
    op = "python bench/op.py --precisions float32 --parts forward+backward step --seconds 0.3"
    ours, paths = "--kernel-name kns=iofm", "planner_paths and float32"
    return {
        "doctor": Part(90, ["python", "-m", "iofm_ext", "doctor"]),
        "job": Part(50, sized("python bench/gpu_job.py", "--rows 100 --epochs 2")),
        "tests": Part(170, sized(tests, "-n 0 -k odd-sizes-float32")),
        "op and step": Part(160, sized(op, "--shapes toy --seconds 0") + out),
        "launches": Part(40, sized("python bench/launches.py", "--models lr --shape toy") + out),
        "memcheck": Part(
            50,
            sanitizer(
                "memcheck",
                "--kernel-name-exclude kns=_ZN2at",  # torch's own
                f"{CUDA_TESTS} {STEP_TESTS}",
                f"({paths}) or step_kernels",
            ),
        ),
        "racecheck": Part(25, sanitizer("racecheck", ours, CUDA_TESTS, paths)),
        "synccheck": Part(15, sanitizer("synccheck", ours, CUDA_TESTS, paths)),
    }


def run_part(command: list[str], seconds: float) -> dict[str, Any]:
    words = [sys.executable if word == "python" else word for word in command]
    if not shutil.which(words[0]):
        return {"outcome": "not run", "output": [f"{words[0]} is not on PATH"]}
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    if words[0] == "compute-sanitizer":  # so that each tensor has bounds of its own
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            words, stdout=log, stderr=log, cwd=ROOT, env=environment, start_new_session=True
        )
        try:
            outcome = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
        finally:
            with suppress(ProcessLookupError):  # its workers too, which would hold the card
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        text = log.read().decode(errors="replace").replace(f"{ROOT}{os.sep}", "")
    return {"outcome": outcome, "output": text.splitlines()[-KEPT_LINES:]}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=list_parts(RESULTS_FOLDER, False))
    parser.add_argument("--minutes", type=float, default=10, help="scales the limits (default 10)")
    parser.add_argument("--folder", type=Path, default=RESULTS_FOLDER, help="for the results")
    parser.add_argument("--rehearse", action="store_true", help="small sizes, for a pretend GPU")
    options = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    options.folder.mkdir(parents=True, exist_ok=True)
    parts = list_parts(options.folder.resolve(), options.rehearse)
    results = Results("gpu-check", torch.device("cuda", 0), options.folder)
    deadline = time.monotonic()
    for name in options.parts or parts:
        began = time.monotonic()
        deadline += parts[name].seconds * options.minutes / 10
        found = run_part(parts[name].command, deadline - began)
        seconds = round(time.monotonic() - began, 1)
        results.add(part=name, seconds=seconds, **found)
        shown = found["output"] if found["outcome"] != "passed" else []
        print(f"{name}: {found['outcome']} ({seconds:.0f} s)", *shown, sep="\n  ", flush=True)
    results.finish(outcomes={row["part"]: row["outcome"] for row in results.rows})
    print(f"wrote {results.path}")
    return int(any(row["outcome"] != "passed" for row in results.rows))


if __name__ == "__main__":
    sys.exit(main())
