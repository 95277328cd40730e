"""One job in a process of its own, for bench/jobs.py. It imports only what the job needs.

    python bench/job_process.py REPORT iofm ARGUMENT...
    python bench/job_process.py REPORT xlearn train|predict MODEL ROWS MODEL_FILE PARAMETERS|SCORES

REPORT gets the peak memory as JSON and, for `iofm train`, the CPU seconds of each phase.
"""

import atexit
import gc
import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


def peak_bytes() -> int:
    """getrusage would count the parent's peak too."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def run_xlearn(action: str, name: str, rows: str, model_file: str, last: str) -> None:
    sys.modules["sklearn"] = sys.modules["numpy"] = None  # type: ignore[assignment]
    import xlearn  # which would spend a second on importing those for its estimators

    model = getattr(xlearn, f"create_{'linear' if name == 'lr' else name}")()
    if action == "predict":
        model.setTest(rows)
        model.predict(model_file, last)
        return
    model.setTrain(rows)
    model.setQuiet()
    model.disableEarlyStop()
    model.fit({"task": "binary", "log": f"{model_file}.log", **json.loads(last)}, model_file)


def time_phases(report: dict[str, Any]) -> None:
    """Wraps the functions that `iofm train` spends its time in."""
    gc.disable()  # as the command does while it imports
    import iofm_ext.cli.train  # noqa: F401
    from iofm_ext import job
    from iofm_ext.data.read.opening import Files
    from iofm_ext.training import run, storage

    phases = report["phases"] = defaultdict(float, {"start-up": time.process_time()})
    report["start_up_bytes"] = peak_bytes()

    def wrap(owner: Any, name: str, *signs: tuple[str, int]) -> None:
        work: Callable[..., Any] = getattr(owner, name)

        def timed(*arguments: Any, **keywords: Any) -> Any:
            began = time.process_time()
            result = work(*arguments, **keywords)
            for phase, sign in signs:
                phases[phase] += sign * (time.process_time() - began)
            return result

        setattr(owner, name, timed)

    def parsed(*arguments: Any, read: Any = Files._read) -> Iterator[Any]:
        """On a thread of its own, while `decide` encodes."""
        began = time.thread_time()
        for block in read(*arguments):
            spent = time.thread_time() - began
            phases["parsing"] += spent
            phases["encoding"] -= spent
            yield block
            began = time.thread_time()

    Files._read = parsed  # type: ignore[assignment,method-assign]
    wrap(job, "decide", ("encoding", 1))
    wrap(run.Run, "run_leg", ("steps", 1))
    wrap(run.Run, "_check", ("validation", 1), ("steps", -1))
    wrap(storage, "save", ("saving", 1))


def main() -> None:
    path, tool, *arguments = sys.argv[1:]
    report: dict[str, Any] = {}
    atexit.register(lambda: Path(path).write_text(json.dumps({**report, "peak": peak_bytes()})))
    if tool == "xlearn":
        return run_xlearn(*arguments)
    if arguments[0] == "train":
        time_phases(report)
    from iofm_ext import cli

    sys.argv = [tool, *arguments]
    sys.exit(cli.main())


if __name__ == "__main__":
    main()
