"""The same rows, compressed, in other formats and in folders."""

import bz2
import csv
import gzip
import io
import lzma
import random
import tracemalloc
import zipfile

import pandas as pd
import pyarrow as pa
import pytest
from data_helpers import assert_same_rows, fitted, names, shop_log, write

from iofm_ext.data import Reading, open_source
from iofm_ext.data.read import text as text_files
from iofm_ext.data.read.source import Request

FRAME = pd.DataFrame(shop_log())
TEXT = FRAME.to_csv(index=False)
LINES = FRAME.to_json(orient="records", lines=True)


def zipped(data, count=1):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(count):
            archive.writestr(f"log{number}.csv", data)
        archive.writestr("__MACOSX/._log0.csv", "")
    return buffer.getvalue()


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zip": zipped,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.fixture(scope="module")
def clean():
    return fitted(FRAME)[1]


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_files(tmp_path, clean, suffix):
    for name, text in (("log.csv", TEXT), ("log.jsonl", LINES), ("log", LINES)):
        path = tmp_path / f"{name}.{suffix}"
        path.write_bytes(packed := PACKERS[suffix](text.encode()))
        assert_same_rows(fitted(path)[1], clean)
    for damaged in (packed[: len(packed) // 2], TEXT.encode()):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            fitted(path)


@pytest.mark.parametrize("suffix", ["gz", "zst"])
def test_a_line_past_the_limit_is_refused_before_it_is_unpacked(tmp_path, suffix):
    path = tmp_path / f"log.jsonl.{suffix}"
    path.write_bytes(PACKERS[suffix](b"a" * 2**20) * 1000)
    tracemalloc.start()
    with pytest.raises(ValueError, match="a line of more than"):
        fitted(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25


@pytest.mark.parametrize(("item", "cause"), [(7, "more than 1,024"), (0.5, "limit is 4,096")])
def test_a_parquet_list_past_the_limit_is_refused(tmp_path, item, cause):
    pd.DataFrame({"a.b": [[item] * 50_000] * 2, "y": [0, 1]}).to_parquet(tmp_path / "log.parquet")
    with pytest.raises(ValueError, match=cause):
        fitted(tmp_path / "log.parquet")


def test_a_zip_of_several_files_is_refused(tmp_path):
    (tmp_path / "log.zip").write_bytes(zipped(TEXT, 2))
    with pytest.raises(ValueError, match="holds 2 files"):
        fitted(tmp_path / "log.zip")


@pytest.mark.parametrize("separator", ["::", "\x01"])
def test_other_separators(tmp_path, clean, separator):
    assert_same_rows(fitted(write(tmp_path / "log.dat", TEXT.replace(",", separator)))[1], clean)
    text = '1::2001: A "Space", Odyssey::5\n0::"Up"::3\n'.replace("::", separator)
    assert names(*fitted(write(tmp_path / "log.dat", text))) == ['2001: A "Space", Odyssey', "Up"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_stated_encoding(tmp_path, clean, encoding):
    (path := tmp_path / "log.csv").write_bytes(TEXT.encode(encoding))
    assert_same_rows(fitted(open_source(path, reading=Reading(encoding=encoding)))[1], clean)
    with pytest.raises(ValueError, match="not UTF-8 text: set encoding"):
        fitted(path)
    with pytest.raises(ValueError, match="no text encoding"):
        Reading(encoding="klingon")


def test_json_lines_stay_as_they_were_written(tmp_path):
    text = '{"a": "2024-01-01", "y": 0}\n\n{"a": 18446744073709551617, "y": 1, "late": true}\n'
    encoder, rows = fitted(write(tmp_path / "log.jsonl", text), columns={"a": "category"})
    assert names(encoder, rows) == ["2024-01-01", str(2**64 + 1)] and "late" in encoder.columns
    for line in ('{"a": 1', "[1]", "[" * 100_000):
        with pytest.raises(ValueError, match=r"line 4: .* not a whole JSON object"):
            fitted(write(tmp_path / "log.jsonl", text + line))


@pytest.mark.parametrize("text", ["", "\n", "{}\n"])
def test_json_lines_without_cells(tmp_path, text):
    with pytest.raises(ValueError, match=r"log\.jsonl is empty"):
        fitted(write(tmp_path / "log.jsonl", text))


def test_a_folder_as_spark_writes_it(tmp_path):
    folder = tmp_path / "run=3" / "log"
    folder.mkdir(parents=True)
    frame = FRAME.assign(device=FRAME["device"].replace("tablet", None).replace("phone", "a/b"))
    frame.to_parquet(folder, partition_cols=["device"])
    for junk, text in (("_SUCCESS", ""), (".part-0.crc", "crc"), ("part-9.csv", "")):
        write(folder / junk, text)
    encoder, _ = fitted(frame)
    for data in (folder, folder / "*", folder / "*" / "*.parquet"):
        assert sorted(fitted(data)[0].columns) == sorted(encoder.columns)
        assert encoder.encode(data).ids.unique(dim=0).equal(encoder.encode(frame).ids.unique(dim=0))
    one = encoder.encode(folder / "device=a%2Fb")
    assert set(names(encoder, one, 1)) == {"a/b"}


@pytest.mark.parametrize(
    "line", ["1 |user a |item b price:1.5", "-1 2.0 'tag| a b", "0 | price:.2", "|u a |i b"]
)
def test_vowpal_wabbit_lines_are_refused_by_name(tmp_path, line):
    with pytest.raises(ValueError, match="Vowpal Wabbit"):
        fitted(write(tmp_path / "log.txt", f"{line}\n" * 5))
    assert len(fitted(write(tmp_path / "log.txt", "1 | a | 3\n0 | b | 4\n"))[1]) == 2


@pytest.mark.parametrize("separator", ",\t")
def test_fuzz_of_cells_cut_by_chunks(tmp_path, monkeypatch, separator):
    rng, path = random.Random(0), tmp_path / "log.csv"
    for _ in range(40):
        monkeypatch.setattr(text_files, "_CHUNK_BYTES", rng.randint(1, 60))
        cells = [
            f"<{''.join(rng.choices(['a', chr(34), chr(10), ' ', 'é'], k=4))}>" for _ in range(12)
        ]
        with open(path, "w", newline="", encoding="utf-8") as file:
            rows = [["a", "b", "c", "d"], *([n, cell, "x", cell] for n, cell in enumerate(cells))]
            csv.writer(file, delimiter=separator).writerows(rows)
        (block,) = open_source(path).blocks(Request(["a"], kept=["b", "d"]))
        assert block.kept["b"].to_pylist() == block.kept["d"].to_pylist() == cells


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
@pytest.mark.parametrize("item, cause", [("i7", "1,024 values"), ("0.5", "4,096 numbers")])
def test_long_cells_are_refused_before_the_file_is_read(tmp_path, monkeypatch, name, item, cause):
    monkeypatch.setattr("iofm_ext.data.read.text._CHUNK_BYTES", 1)
    line = "{0},{1}\n" if name == "log.csv" else '{{"x": "{0}", "y": {1}}}\n'
    lines = [line.format(f"{item} " * 4100 + f"{item}{n}", n % 2) for n in range(70)]
    path = write(tmp_path / name, "x,y\n" * (name == "log.csv") + "".join(lines) + "1,2,3,4\n")
    with pytest.raises(ValueError, match=cause):
        fitted(path)
