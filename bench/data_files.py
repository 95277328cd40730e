"""Where the benchmarks look for a data set's files, under their published names or plainer ones."""

from pathlib import Path


def find_file(folder: Path, part: str) -> Path | None:
    """The libFM file of "train", "validation" or "test". A lone log counts as "train"."""
    logs = ("train.txt", "train.tsv", "*.csv") if part == "train" else ()
    files = (file for pattern in (f"*{part}.libfm", *logs) for file in sorted(folder.glob(pattern)))
    return next(files, None)
