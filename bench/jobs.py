"""Whole jobs beside xLearn, from a text file to a model file, each in a new process. Linux only.

    python bench/jobs.py [--rows 1000000] [--threads 1] [--data DATA] [--cases fm ffm race]

A case trains both tools for the same epochs at the same k, with no validation and otherwise with
their defaults, and scores a test file. `race` asks how soon IOFM reaches xLearn's best test AUC.
xLearn may live in another Python: give that as --xlearn-python.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import harness
import numpy as np
from job_files import log_file
from sklearn.metrics import roc_auc_score

PROCESS = Path(__file__).with_name("job_process.py")
TEST_ROWS = 100_000
XLEARN_EPOCHS = (3, 5, 8)  # tried in the race until its test AUC falls
OUR_EPOCHS = (0.5, 0.6, 0.75, 1, 2, 4)  # tried until ours passes the best of those


@dataclass(frozen=True)
class Case:
    model: str
    embed_dim: int | None
    source: str  # a form of job_files.py, or a folder of DATA
    epochs: float = 5


CASES = {
    "fm": Case("fm", 16, "libsvm"),
    "ffm": Case("ffm", 4, "libffm"),
    "lr": Case("lr", None, "libsvm"),
    "fm-values": Case("fm", 16, "values"),
    "ffm-values": Case("ffm", 4, "values"),
    "fm-csv": Case("fm", 16, "csv"),
    "fm-frappe": Case("fm", 16, "frappe"),
    "fm-ml-tags": Case("fm", 16, "ml-tags"),
}
REAL = ("frappe", "ml-tags")


@dataclass(frozen=True)
class Bench:
    folder: Path
    rows: int
    data: Path | None
    threads: int
    xlearn_python: str

    def files(self, source: str) -> tuple[Path, Path]:
        """Training and test rows, in our folder: xLearn leaves a cache beside what it reads."""
        if source not in REAL:
            test_rows = min(TEST_ROWS, self.rows)
            train = log_file(self.folder, source, self.rows, seed=0)
            return train, log_file(self.folder, source, test_rows, seed=1)
        assert self.data is not None
        links = []
        for name in ("train", "test"):
            links.append(self.folder / f"{source}-{name}.libfm")
            links[-1].unlink(missing_ok=True)
            links[-1].symlink_to((self.data / source / f"{name}.libfm").resolve())
        return links[0], links[1]

    def process(self, tool: str, *arguments: object) -> dict[str, Any]:
        for cache in self.folder.glob("*.bin"):
            cache.unlink()
        report = self.folder / "report.json"
        python = self.xlearn_python if tool == "xlearn" else sys.executable
        before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        done = subprocess.run(
            [python, *map(str, (PROCESS, report, tool, *arguments))],
            # Without USER, xLearn aborts.
            env={"USER": "bench", **os.environ, "OMP_NUM_THREADS": str(self.threads)},
            capture_output=True,
            text=True,
        )
        seconds, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
        if done.returncode:
            raise RuntimeError(f"{tool} failed: {(done.stdout + done.stderr)[-400:]}")
        cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        return {"seconds": seconds, "cpu_seconds": cpu, **json.loads(report.read_text())}

    def job(self, tool: str, case: Case, flags: str = "") -> dict[str, Any]:
        """Trains, then scores the test rows."""
        train, test = self.files(case.source)
        model, scores = self.folder / f"{tool}.model", self.folder / "scores.csv"
        if tool == "xlearn":
            given = {"epoch": case.epochs, "k": case.embed_dim or 4, "nthread": self.threads}
            trained = self.process(tool, "train", case.model, train, model, json.dumps(given))
            scored = self.process(tool, "predict", case.model, test, model, scores)
        else:
            options = ["--model", case.model, "--epochs", case.epochs, "--device", "cpu"]
            options += ["--embed-dim", case.embed_dim] if case.embed_dim else []
            options += ["--hold-out", 0] if case.model != "iofm" else []
            trained = self.process(tool, "train", train, "--out", model, *options, *flags.split())
            scored = self.process(tool, "predict", model, test, "--out", scores, "--device", "cpu")
        with test.open() as lines:
            labels = [float(line[:8].replace(",", " ").split()[0]) > 0 for line in lines]
        auc = roc_auc_score(labels, np.loadtxt(scores, skiprows=int(tool != "xlearn")))
        return {**trained, "epochs": case.epochs, "flags": flags, "auc": auc, "scoring": scored}

    def compare(self, case: Case, repeats: int, variants: Sequence[str]) -> list[dict[str, Any]]:
        """For each of our sets of flags. The jobs take turns, and each one's median run counts."""
        jobs = [("xlearn", ""), *(("iofm", flags) for flags in variants)]
        rounds = [[self.job(tool, case, flags) for tool, flags in jobs] for _ in range(repeats)]
        theirs, *ours = map(self._median, zip(*rounds, strict=True))
        return [self._ratios(job, theirs) for job in ours]

    def race(self) -> dict[str, Any]:
        """IOFM has its defaults, but is cut short. Both read the same file.

        FFM is xLearn's best model on this log, by far.
        """
        tried: list[dict[str, Any]] = []
        for epochs in XLEARN_EPOCHS:
            tried.append(self.job("xlearn", replace(CASES["ffm"], epochs=epochs)))
            if tried[-1]["auc"] < max(job["auc"] for job in tried):
                break
        theirs = max(tried, key=lambda job: job["auc"])
        for part in OUR_EPOCHS:
            ours = self.job("iofm", Case("iofm", None, "libffm", part))
            if ours["auc"] >= theirs["auc"]:
                break
        return self._ratios(ours, theirs) | {"reached": ours["auc"] >= theirs["auc"]}

    @property
    def _clock(self) -> str:
        """On one core, CPU time leaves out what other programs take."""
        return "cpu_seconds" if self.threads == 1 else "seconds"

    def _median(self, jobs: Sequence[dict[str, Any]]) -> dict[str, Any]:
        middle = statistics.median_low(job[self._clock] for job in jobs)
        return next(job for job in jobs if job[self._clock] == middle)

    def _ratios(self, ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
        return {
            "speedup": theirs[self._clock] / ours[self._clock],
            "scoring_speedup": theirs["scoring"][self._clock] / ours["scoring"][self._clock],
            "memory_share": (ours["peak"] - ours["start_up_bytes"]) / theirs["peak"],
            "ours": ours,
            "xlearn": theirs,
        }


def describe(row: dict[str, Any]) -> str:
    ours, theirs = row["ours"], row["xlearn"]
    phases = ", ".join(f"{name} {seconds:.2f}" for name, seconds in ours["phases"].items())
    return (
        f"{row['case']} {ours['flags']}: {row['speedup']:.2f}x as fast, "
        f"scoring {row['scoring_speedup']:.2f}x, {row['memory_share']:.2f}x the memory, "
        f"AUC {ours['auc']:.4f} against {theirs['auc']:.4f}"
        f"\n  CPU seconds: {theirs['cpu_seconds']:.2f} for xLearn and {ours['cpu_seconds']:.2f} "
        f"for us ({phases})"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    cores = sorted(os.sched_getaffinity(0))
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "race"], default=[*CASES, "race"])
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the generated log")
    parser.add_argument("--threads", type=int, default=len(cores))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--data", type=Path, help="the real data sets; without, they are left out")
    parser.add_argument("--folder", type=Path, help="keeps the generated files for the next run")
    parser.add_argument("--xlearn-python", default=sys.executable)
    parser.add_argument(
        "--flags", action="append", help="a set of flags for `iofm train`, as --flags='--sparse'"
    )
    parser.add_argument("--out", type=Path, help="the results file")
    arguments = parser.parse_args(argv)

    results = harness.Results(f"jobs-{arguments.threads}t", path=arguments.out)
    os.sched_setaffinity(0, cores[: arguments.threads])  # xLearn scores on every core that it finds
    try:
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            settings = arguments.rows, arguments.data, arguments.threads, arguments.xlearn_python
            bench = Bench(arguments.folder or Path(scratch), *settings)
            for name in arguments.cases:
                case = CASES.get(name)
                if case and case.source in REAL and not arguments.data:
                    continue
                variants = arguments.flags or [""]
                for row in (
                    bench.compare(case, arguments.repeats, variants) if case else [bench.race()]
                ):
                    results.add(case=name, **row)
                    print(describe(results.rows[-1]), flush=True)
    finally:
        os.sched_setaffinity(0, cores)
    results.finish(generated_rows=arguments.rows)


if __name__ == "__main__":
    main()
