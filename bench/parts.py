"""The command line and result rows of the whole-job benchmarks, each of which has named parts."""

import argparse
import statistics
import tempfile
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import harness
import torch
from harness import Work

Row = dict[str, Any]


@dataclass
class Bench:
    """What a part is given."""

    part: str
    results: harness.Results
    options: argparse.Namespace
    scratch: Path

    def size(self, full: int, least: int = 8) -> int:
        return max(full // self.options.shrink, min(least, full))

    @contextmanager
    def case(self, name: str, **details: Any) -> Iterator[Row]:
        """One row of results. A case that fails is recorded, and the run goes on."""
        torch.manual_seed(0)
        with self.results.row(part=self.part, case=name, **details) as row:
            yield row
            print(_describe(row), flush=True)

    def time(self, works: Mapping[str, Work], once: bool = False) -> dict[str, float]:
        """Seconds a call. `once` is for work that takes seconds: warm it up on a small input."""
        if not once:
            seconds = self.options.seconds
            return harness.time_rivals(works, seconds=seconds, min_rounds=3 if seconds else 1)
        return {name: timeit.timeit(work, number=1) for name, work in works.items()}

    def compare(
        self, ours: Mapping[str, Work], theirs: Mapping[str, Work], once: bool = False
    ) -> Row:
        """The speed-up is that of our first entry over the fastest of theirs."""
        seconds = self.time({**ours, **theirs}, once)
        fastest = min(seconds[name] for name in theirs)
        return {"seconds": seconds, "speedup": fastest / seconds[next(iter(ours))]}

    def growth(self, works: Mapping[str, Work], once: bool = False) -> Row:
        """How many times longer the second of two works takes."""
        seconds = self.time(works, once)
        first, second = seconds.values()
        return {"seconds": seconds, "growth": second / first}


Part = Callable[[Bench], None]


def run(
    name: str,
    description: str | None,
    parts: Sequence[Part],
    need_data: Sequence[Part],
    argv: Sequence[str] | None,
) -> int:
    """Run the parts that the command line names; the exit status is 1 if a case failed."""
    known = {part.__name__: part for part in parts}
    listing = "\n".join(f"  {key}: {part.__doc__}" for key, part in known.items())
    parser = argparse.ArgumentParser(
        description=f"{description}\nparts:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--parts", nargs="+", choices=known, help="default: all that can run")
    parser.add_argument("--data", type=Path, help="holds frappe/, ml-tags/, criteo/ and avazu/")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=0.5, help="spent on each comparison")
    parser.add_argument("--shrink", type=int, default=1, help="divides all sizes, for a trial")
    parser.add_argument("--out", type=Path, help="default: a file in bench/results/")
    options = parser.parse_args(argv)

    blocked = [] if options.data else [part.__name__ for part in need_data]
    chosen = options.parts or [key for key in known if key not in blocked]
    if blocked and not options.parts:
        print(f"left out for want of --data: {', '.join(blocked)}")
    elif set(blocked) & set(chosen):
        parser.error(f"these parts need --data: {', '.join(blocked)}")
    torch.set_num_threads(options.threads)
    # A partial or shrunken run must not replace the results of a whole one.
    words = [name, *(chosen if len(chosen) < len(known) else [])]
    words += ["trial"] if options.shrink > 1 else [f"{options.threads}t"]
    results = harness.Results("-".join(words), path=options.out)
    for key in chosen:
        with tempfile.TemporaryDirectory() as scratch:
            known[key](Bench(key, results, options, Path(scratch)))

    speedups: dict[str, list[float]] = {}
    for row in results.rows:
        if "speedup" in row:
            speedups.setdefault(row["part"], []).append(row["speedup"])
    means = {key: statistics.geometric_mean(values) for key, values in speedups.items()}
    results.finish(geometric_mean_speedup=means)
    print(f"wrote {results.path}")
    return int(any("error" in row for row in results.rows))


def _describe(row: Row) -> str:
    figures = [
        f"{name} {1e3 * seconds:,.3f} ms" for name, seconds in row.get("seconds", {}).items()
    ]
    figures += [f"{key} {value:.4g}" for key, value in row.items() if isinstance(value, float)]
    return f"{row['part']}: {row['case']}: {', '.join(figures)}"
