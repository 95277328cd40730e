"""CPU time and peak memory of reading and encoding each format and each kind of column.

Every case runs in a new process, at two sizes. Memory is what it adds to the imports.
"""

import argparse
import bz2
import lzma
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from iofm_ext.data import EncodeSettings, prepare, synthetic


def _csv(frame: pd.DataFrame, separator: str = ",") -> bytes:
    return frame.to_csv(index=False).replace(",", separator).encode()


def _zip(frame: pd.DataFrame, path: Path) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("log.csv", _csv(frame))


def _with(draw: Callable[[np.random.Generator, int], Any], name: str = "x") -> Any:
    def write(frame: pd.DataFrame, path: Path) -> None:
        frame = frame.assign(**{name: draw(np.random.default_rng(0), len(frame))})
        (frame.to_parquet if path.suffix == ".parquet" else frame.to_csv)(path, index=False)

    return write


def _histories(rng: np.random.Generator, rows: int) -> list[str]:
    return [
        " ".join(map("i{}".format, ids)) for ids in rng.integers(5000, size=(rows, 10)).tolist()
    ]


def _vectors(rng: np.random.Generator, rows: int) -> np.ndarray:
    return rng.normal(size=(rows, 16)).round(4)


CASES: dict[str, Callable[[pd.DataFrame, Path], Any]] = {
    "log.csv": lambda frame, path: path.write_bytes(_csv(frame)),
    "log.csv.bz2": lambda frame, path: path.write_bytes(bz2.compress(_csv(frame), 1)),
    "log.csv.xz": lambda frame, path: path.write_bytes(lzma.compress(_csv(frame), preset=0)),
    "log.csv.zip": _zip,
    "log.csv.zst": lambda frame, path: path.write_bytes(pa.compress(_csv(frame), "zstd", True)),
    "log.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "colons.dat": lambda frame, path: path.write_bytes(_csv(frame, "::")),
    "hive.txt": lambda frame, path: path.write_bytes(_csv(frame, "\x01")),
    "partitioned": lambda frame, path: frame.to_parquet(path, partition_cols=["device"]),
    "history.csv": _with(_histories),
    "vectors.parquet": _with(lambda rng, rows: list(_vectors(rng, rows).astype(np.float32))),
    "vectors.csv": _with(lambda rng, rows: _vectors(rng, rows).tolist()),
    "hours.csv": _with(lambda rng, rows: 14102100 + rng.integers(24, size=rows), "hour"),
    "amounts.csv": _with(lambda rng, rows: [f"{x:.2f} EUR" for x in rng.lognormal(4, 1, rows)]),
    "cents.csv": _with(lambda rng, rows: rng.integers(10**10, size=rows)),
}


def measure(path: str) -> None:
    def peak() -> int:  # unlike ru_maxrss, this does not start from the parent's
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    before, began = peak(), time.process_time()
    prepare(path, EncodeSettings(columns={"x": "history:item"} if "history" in path else {}))
    print(f"{time.process_time() - began:.2f} s, {(peak() - before) / 1024:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure)
    frames = [pd.DataFrame(synthetic.click_log(rows)) for rows in options.rows]
    for case in options.cases:
        found = []
        for frame in frames:
            with tempfile.TemporaryDirectory() as folder:
                CASES[case](frame, path := Path(folder, case))
                command = [sys.executable, __file__, "--measure", str(path)]
                found.append(subprocess.check_output(command, text=True).strip())
        print(f"| {case} | {' | '.join(found)} |", flush=True)


if __name__ == "__main__":
    main()
