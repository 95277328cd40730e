"""One epoch on generated Criteo-like logs: time, peak memory, and the rate from disk and memory.

    python bench/scale.py [--rows 2000000 20000000] [--folder SCRATCH]

Each size runs the job behind `iofm train`, with its defaults, in a fresh process. That process then
loads the same encoded rows into memory and repeats the epoch. 20 million rows need about 12 GB of
disk, and the repeat needs about 10 GB of memory.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import harness

from iofm_ext import job
from iofm_ext.data.synthetic import write_criteo_like
from iofm_ext.training import choose_device, fit
from iofm_ext.training.sources import read


def measure(log: Path) -> dict[str, Any]:
    options = {"label": "0", "epochs": 1, "cache": True}
    began = time.perf_counter()
    decided = job.decide(
        log, options, cache_folder=log.parent, checkpoint=log.with_name("checkpoint")
    )
    predictor = job.run(decided)
    job_seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    from_disk = predictor.history.checks[-1].seconds

    model, settings, (_, cache, valid, _) = predictor.model, predictor.plan, decided.split
    fresh = type(model)(model.field_dims, **model.config())
    history = fit(fresh, read(cache, 0, len(cache)), valid, settings, log.with_name("again"))
    from_memory = history.checks[-1].seconds
    return {
        "table_rows": sum(model.field_dims),
        "valid_auc": predictor.history.best.metrics["auc"],
        "job_seconds": job_seconds,
        "epoch_seconds": from_disk,
        "epoch_seconds_in_memory": from_memory,
        "share_of_in_memory_rate": from_memory / from_disk,
        "peak_resident_bytes": peak if sys.platform == "darwin" else peak * 1024,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000_000, 20_000_000])
    parser.add_argument("--folder", default=".", help="where the log and its cache go for a while")
    parser.add_argument("--out", type=Path, help="the results file")
    arguments = parser.parse_args()

    results = harness.Results("scale", choose_device(), arguments.out)
    for rows in arguments.rows:
        with (
            results.row(rows=rows) as row,
            tempfile.TemporaryDirectory(dir=arguments.folder) as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            log = Path(folder, "log.tsv")
            write_criteo_like(log, rows)
            row.update(process.submit(measure, log).result())
            print(row, flush=True)
    results.finish()


if __name__ == "__main__":
    main()
