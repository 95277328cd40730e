import csv
import datetime
import gzip
import random
import re

import numpy as np
import pandas as pd
import pytest
from data_helpers import assert_same_rows, fitted, names, shop_log, write, write_csv

from iofm_ext.data import Reading, Rows, open_source, synthetic
from iofm_ext.data.read import text as text_files
from iofm_ext.data.read.source import Request

LOG = shop_log()


@pytest.fixture(scope="module")
def clean():
    return fitted(LOG, label="click")


def assert_reads_as_clean(path, clean):
    encoder, rows = clean
    assert_same_rows(encoder.encode(path, labelled=True), rows)
    assert_same_rows(fitted(path, label="click")[1], rows)


TEXT_CHANGES = {
    "as it is": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 40),
    "blank rows": lambda text: text.replace("\n", "\n\n  \n,,,,,,\n", 5) + "\n,,,,,,\n",
    "title": lambda text: "Clicks, by day\n\nclick\n" + text,
    "padded title": lambda text: "Report,,,,,,\n,,,,,,\n" + text,
    "title of several lines": lambda text: '\n"Clicks\n\nby day",,,,,,\n' + text,
    "sep line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "spaces": lambda text: text.replace(",", " , "),
    "padded quotes": lambda text: text.replace(",phone,", ',   "phone"  ,'),
    "single quotes": lambda text: re.sub(r"[^,\n]+", r"'\g<0>'", text),
    "tabs": lambda text: text.replace(",", "\t"),
    "closing separator": lambda text: text.replace("\n", ",\n"),
    "header case": lambda text: text.replace("user_id,device", "User ID,DEVICE"),
    "true and false": lambda text: text.replace("yes", "TRUE").replace("no", "False"),
    "decomposed accent": lambda text: text.replace("é", "e\u0301"),
    "unnamed index": lambda text: "".join(
        f"{n or ''},{line}" for n, line in enumerate(text.splitlines(True))
    ),
    "row names": lambda text: "".join(
        f"{n},{line}" if n else line for n, line in enumerate(text.splitlines(True))
    ),
}


@pytest.mark.parametrize("change", TEXT_CHANGES)
def test_files_as_people_save_them(tmp_path, clean, change):
    text = write_csv(tmp_path / "log.csv", LOG).read_text(encoding="utf-8")
    assert_reads_as_clean(write(tmp_path / "log.csv", TEXT_CHANGES[change](text)), clean)


def dated(pattern):
    return lambda day: datetime.date.fromisoformat(day).strftime(pattern)


@pytest.mark.parametrize(
    ("column", "respell"),
    [
        ("price", "{:,.2f}".format),
        ("price", lambda x: f"(${-x})" if x < 0 else f"${x}"),
        ("price", "{:E}".format),
        ("price", lambda x: f"{x:.0%}"),
        ("user_id", float),
        *[("day", dated(p)) for p in ("%d.%m.%Y", "%d-%b-%Y", "%B %d, %Y")],
        *[("day", dated(p)) for p in ("%d.%m.%y", "%d.%m.%y 0:00", "%Y%m%dT000000Z")],
        ("price", lambda x: f"{x:,.2f}".replace(",", "\u2019")),
        ("day", dated("%Y-%m-%dT05:30:00+05:30")),
        ("genres", lambda cell: str(cell.split("|")) if cell else "[]"),
        ("click", lambda word: word[0].upper()),
    ],
)
def test_other_spellings_of_cells(tmp_path, clean, column, respell):
    log = {**LOG, column: list(map(respell, LOG[column]))}
    path = write_csv(tmp_path / "log.csv", log, delimiter=";", quoting=csv.QUOTE_NONNUMERIC)
    assert_reads_as_clean(path, clean)


@pytest.mark.parametrize(
    ("column", "respell", "setting"),
    [
        ("price", lambda x: str(x).replace(".", ","), {"decimal": ","}),
        ("price", lambda x: f"{x:,.2f}".translate(str.maketrans(",.", ".,")), {"decimal": ","}),
        (
            "price",
            lambda x: f"{x:,.2f} €".translate(str.maketrans(",.-", "\u00a0,\u2212")),
            {"decimal": ","},
        ),
        ("day", dated("%d/%m/%Y"), {"day_first": True}),
        ("day", dated("%m/%d/%y"), {"day_first": False}),
    ],
)
def test_training_finds_a_convention_and_scoring_must_be_told_of_another(
    tmp_path, clean, column, respell, setting
):
    log = {**LOG, column: list(map(respell, LOG[column]))}
    path = write_csv(tmp_path / "log.csv", log, delimiter=";")
    encoder, rows = fitted(path, label="click")
    assert_same_rows(rows, clean[1])
    assert_same_rows(encoder.encode(LOG, labelled=True), rows)
    with pytest.raises(ValueError, match=f"row .*, column '{column}'.*set {min(setting)}"):
        clean[0].encode(path)
    assert_same_rows(clean[0].encode(open_source(path, reading=Reading(**setting)), True), rows)


def test_gzip_globs_and_odd_paths(tmp_path, clean):
    folder = tmp_path / "it's [a] *folder"
    folder.mkdir()
    packed = folder / "log.CSV.gz"
    packed.write_bytes(gzip.compress(write_csv(tmp_path / "log", LOG).read_bytes()))
    assert_reads_as_clean(packed, clean)

    frame = pd.DataFrame(LOG)
    frame[:50].to_csv(tmp_path / "part1.csv", index=False)
    frame[50:].iloc[:, ::-1].to_parquet(tmp_path / "part2.parquet")
    assert_same_rows(clean[0].encode(tmp_path / "part*", labelled=True), clean[1])
    assert fitted(tmp_path / "part*", label="click")[0].field_dims == clean[0].field_dims


def test_headerless_file_scores_with_or_without_its_label(tmp_path):
    synthetic.write_criteo_like(tmp_path / "day.txt", 300)
    encoder, rows = fitted(tmp_path / "day.txt")
    assert len(rows) == 300 and encoder.settings.label == "column0"
    lines = (tmp_path / "day.txt").read_text().splitlines(True)
    bare = write(tmp_path / "bare.txt", "".join(line.partition("\t")[2] for line in lines))
    assert encoder.encode(bare).ids.equal(rows.ids)
    assert encoder.encode(pd.read_csv(bare, sep="\t", header=None, dtype=str)).ids.equal(rows.ids)
    with pytest.raises(ValueError, match="2 unnamed columns, but the model expects 39 or 40"):
        encoder.encode(write(bare, "1\t2\n"))


def test_quotes(tmp_path):
    titles = ['say "hi", twice', "two\nlines", "plain"]
    encoder, rows = fitted(write_csv(tmp_path / "a.csv", {"title": titles, "y": [0, 1, 1]}))
    assert names(encoder, rows) == titles
    encoder, rows = fitted(write(tmp_path / "a.tsv", 'title\ty\n"Al" live\t0\n"open\t1\nx\t1\n'))
    assert names(encoder, rows) == ['"Al" live', '"open', "x"]


def test_names_stay_out_of_queries(tmp_path):
    log = {'a"; DROP TABLE x; --': ["=1+1", "$x^$"], "y": [0, 1]}
    pd.DataFrame(log).to_parquet(tmp_path / "a.parquet")
    for path in (tmp_path / "a.parquet", write_csv(tmp_path / "a.csv", log)):
        encoder, rows = fitted(path)
        assert encoder.field_names == list(log)[:1] and names(encoder, rows) == ["=1+1", "$x^$"]


GOOD = "a,n,y\n" + "p,1,0\nq,2,1\n" * 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("a,n,y\n", "no rows"),
        (GOOD + "p,1\n", "row 7: there are fewer cells"),
        (GOOD + "p,1,0,\n", "row 7: there are more cells"),
        (GOOD + 'p,1,"0\nq,2,1\nq,2,1\n', "row 7: a quote is not closed"),
        (GOOD + '"p,1,0\nq",2,1\n', "row 7: a quote is not closed"),
        (GOOD + GOOD, "row 7: this row repeats the header"),
        (GOOD + "Total,9,3\n", "row 7: this looks like a row of totals"),
        (GOOD.replace("\n", "\n,kg,flag\n", 1), "units"),
        (GOOD + "p,inf,0\n", "row 7, column 'n': 'inf' is infinite"),
        (GOOD + "p,1,\n", "row 7, column 'y': the value is missing"),
        (GOOD + "p,1,2\n", "row 7, column 'y': '2' is a third class.*regression"),
        (GOOD + 'p,"1,234",1\n', "row 7, column 'n'.*set decimal"),
        ("n;y\n1;0\n22;1\n333;0\n4.444;1\n", "column 'n': '4.444'.*set decimal"),
        ("d,y\n01/02/2024,0\n03/04/2024,1\n", "row 1, column 'd'.*set day_first"),
        (GOOD.replace("n", "a", 1), "more than one column called 'a'"),
        (GOOD.replace("y", "z"), "say which column"),
        (",".join(map("c{}".format, range(5000))) + "\n", "the limit is 4,096"),
        (",".join(map("c{}".format, range(1100))) + ",y\n" + "1," * 1100 + "1\n", "limit is 1,024"),
        ("g,y\na|b,0\n" + "a|" * 2000 + ",1\n", "row 2, column 'g'.*more than 1,024 values"),
    ],
    ids=lambda text: text[-24:],
)
def test_bad_files_name_the_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        fitted(write(tmp_path / "log.csv", text))


def test_unreadable_files(tmp_path):
    path = tmp_path / "log.csv"
    for before in ("", "p,1,0\n" * 60_000):  # within the first lines, and far below them
        path.write_bytes((GOOD + before + "é,1,0\n").encode("latin-1"))
        with pytest.raises(ValueError, match="not UTF-8"):
            fitted(path)
    with pytest.raises(ValueError, match="cannot read"):
        fitted(write(tmp_path / "log.parquet", "PAR1 and no more"))
    with pytest.raises(FileNotFoundError):
        fitted(tmp_path / "none*.csv")


def test_options_settle_what_is_ambiguous(tmp_path):
    path = write(tmp_path / "log.csv", "d;n;y\n01/02/2024;1,234;0\n01/03/2024;2,5e0;1\n")
    encoder, rows = fitted(open_source(path, reading=Reading(decimal=",", day_first=True)))
    assert names(encoder, rows, encoder.field_names.index("d.month")) == ["2", "3"]
    assert encoder.encode({"d": "2024-02-01", "n": 1.234}).ids.equal(rows.ids[:1])


def test_streaming_is_lazy_and_in_order(tmp_path, clean, monkeypatch):
    monkeypatch.setattr(Request, "block_rows", lambda self, width: 16)
    path = write_csv(tmp_path / "log.csv", LOG)
    parts = list(clean[0].stream(path, labelled=True))
    assert len(parts) == 8
    assert_same_rows(Rows.concat(parts), clean[1])

    monkeypatch.setattr(text_files, "_CHUNK_BYTES", 1000)
    stream = clean[0].stream(write(path, path.read_text(encoding="utf-8") + "broken,row\n"))
    assert len(next(stream)) == 16
    with pytest.raises(ValueError, match="row 121"):
        list(stream)


def test_fuzz_gives_rows_or_a_message(tmp_path):
    rng = random.Random(0)
    text = write_csv(tmp_path / "log.csv", shop_log(6)).read_text(encoding="utf-8")
    read = 0
    for _ in range(120):
        letters = list(text)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(letters))
            letters[at : at + rng.choice([0, 1, 30])] = rng.choice(',;\t"\n\r|-. 9\0\x01é')
        try:
            _, rows = fitted(write(tmp_path / "log.csv", "".join(letters)), label="click")
        except ValueError as error:
            assert "log.csv" in str(error) or "label" in str(error) or "no rows" in str(error)
        else:
            read += 1
            assert 2 <= len(rows) <= 6
    assert read > 5


def test_a_line_end_in_a_cell_far_down_the_file(tmp_path):
    count = 140_000  # so that some rows are handed over before that cell is met
    text = "x,note,y\n" + "".join(f"{n % 7},{'-' * 9},{n % 2}\n" for n in range(count))
    encoder, _ = fitted({"x": range(7), "y": [0, 1, 0, 1, 0, 1, 0]})
    rows = encoder.encode(write(tmp_path / "log.csv", text + '3,"two\nlines",1\n'))
    assert rows.ids[:, 0].tolist() == [n % 7 + 1 for n in range(count)] + [4]


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        ('"p,1,0\n' + "q,2,1\n" * 30_000, "(row 60007|line 60008): .*quote"),
        ("p" * 2**22 + ",1,0\n", "a line of more than"),
    ],
    ids=["quote", "line"],
)
def test_the_end_of_a_long_file_is_never_dropped(tmp_path, end, cause):
    with pytest.raises(ValueError, match=cause):
        fitted(write(tmp_path / "log.csv", GOOD + "p,1,0\n" * 60_000 + end))


@pytest.mark.parametrize("rows", ['p,"5 disk\nq,"3 disk\n', 'p,"open\nq,x\nq,shut"\n'])
def test_stray_quotes_in_an_unused_column_swallow_no_row(tmp_path, rows):
    encoder, _ = fitted({"a": ["p", "q"], "y": [0, 1]})
    with pytest.raises(ValueError, match="row 4: a quote is not closed"):
        encoder.encode(write(tmp_path / "new.csv", "a,note\n" + "p,x\n" * 3 + rows))


def test_quotes_far_down_a_tsv_file_stay_text(tmp_path):
    text = "title\ty\n" + "plain\t0\n" * 40_000 + '"Al" live\t1\n' * 2
    encoder, rows = fitted(write(tmp_path / "a.tsv", text))
    assert names(encoder, rows.take(slice(-1, None))) == ['"Al" live']


def test_a_gzip_file_that_is_cut_short(tmp_path):
    path = tmp_path / "log.csv.gz"
    path.write_bytes(gzip.compress((GOOD + "p,1,0\n" * 300_000).encode())[:-20])
    with pytest.raises(ValueError, match=r"damaged \.gz"):
        fitted(path)


def test_an_empty_row_never_shifts_scores_unnoticed(tmp_path):
    encoder, _ = fitted(write(tmp_path / "log.csv", GOOD))

    def count(rows):
        return len(encoder.encode(write(tmp_path / "new.csv", "a,n\n" + rows)))

    with pytest.raises(ValueError, match="row 2: every cell is empty"):
        count("p,\n,\n,2\n")
    alone, _ = fitted({"a": ["p", "q"], "y": [0, 1]})
    assert len(alone.encode(write(tmp_path / "one.csv", '\na\np\n""\nq\n\n'))) == 3
    with pytest.raises(ValueError, match="row 2: every cell is empty"):
        alone.encode(write(tmp_path / "one.csv", "a\np\n\nq\n"))
    for gap in (",", ",,"):
        with pytest.raises(ValueError, match="row 2: every cell is empty"):
            count(f"p,1\n{gap}\nq,2\n")
    assert count("p,\nNA,\n\n,2\n,\n,\n") == 3
    with pytest.raises(ValueError, match=r"new\.csv, row 4: every cell is empty"):
        encoder.encode([tmp_path / "new.csv", tmp_path / "log.csv"])


@pytest.mark.parametrize(
    "cell",
    [
        lambda n: ["a,b", "c d", "it's"][:n],
        lambda n: tuple("xyz"[:n]),
        lambda n: set("xyz"[:n]),
        lambda n: np.array(["x", "c d", "z"])[:n],
        lambda n: np.array([1, 20, 300])[:n],
        lambda n: list(np.array([1, 20, 300])[:n]),
        lambda n: pd.Timedelta(hours=17.5 * n - 20, milliseconds=500),
    ],
    ids=["list", "tuple", "set", "text array", "number array", "numpy scalars", "duration"],
)
def test_a_frame_encodes_as_the_files_that_pandas_saves(tmp_path, cell):
    frame = pd.DataFrame({"x": [cell(n % 4) for n in range(40)], "y": [0, 1] * 20})
    encoder, rows = fitted(frame)
    frame.to_csv(tmp_path / "log.csv", index=False)
    frame.to_parquet(tmp_path / "log.parquet")
    for path in tmp_path.iterdir():
        assert_same_rows(encoder.encode(path, labelled=True), rows)


def test_a_thousands_point_is_never_taken_for_a_decimal_one(tmp_path):
    _, rows = fitted({"n": [*range(600), 1234, 2500.5], "y": [0, 1] * 301}, columns={"n": "bins"})
    head = "n;y\n" + "".join(f"{n};{n % 2}\n" for n in range(600))
    path = write(tmp_path / "log.csv", head + "1.234;0\n2.500,5;1\n")
    encoder, found = fitted(path, columns={"n": "bins"})
    assert_same_rows(found, rows)
    assert encoder.encode(write(path, "n;y\n1.234;0\n")).ids.equal(rows.ids[600:601])
    with pytest.raises(ValueError, match=r"row 601, column 'n': '1\.234' may have"):
        fitted(write(path, head + "1.234;0\n"))

    whole, _ = fitted({"n": range(0, 3000, 100), "y": [0, 1] * 15}, columns={"n": "bins"})
    with pytest.raises(ValueError, match=r"row 1, column 'n': '1\.234' may have"):
        whole.encode(write(path, "n;y\n1.234;0\n"))


def test_moments_as_numbers_keep_their_hour():
    moments = pd.date_range("2024-01-01", periods=48, freq="h")
    encoder, rows = fitted({"time": moments.astype(str), "y": [0, 1] * 24})
    days = (moments - pd.Timestamp("1899-12-30")) / pd.Timedelta("1D")
    for cells in (days, [f"{day:.5f}" for day in days], moments.strftime("%Y%m%d%H%M%S")):
        assert encoder.encode({"time": list(cells)}).ids.equal(rows.ids)


def test_the_schema_names_the_positive_class():
    encoder, _ = fitted({"a": ["p", "q"], "y": ["click", "skip"]})
    assert encoder.schema().splitlines()[-1].split() == ["y", "label", "positive:", "skip"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_key_may_be_missing_from_a_whole_file_of_json_lines(tmp_path, order):
    parts = ['{"Dev": "a", "y": 0}\n' * 3, '{"dev": "b", "promo": "p", "y": 1}\n' * 3][::order]
    files = [write(tmp_path / f"{n}.json", text) for n, text in enumerate(parts)]
    encoder, rows = fitted(files)
    assert_same_rows(rows, fitted(write(tmp_path / "whole.json", "".join(parts).lower()))[1])
    assert_same_rows(encoder.encode(files, labelled=True), rows)


def test_json_lines_to_score_may_lack_a_key_that_training_often_lacked(tmp_path):
    plain, promoted = '{"dev": "a", "y": 0}\n', '{"dev": "b", "promo": "p", "y": 1}\n'
    encoder, rows = fitted(write(tmp_path / "train.json", plain * 3 + promoted * 3))
    with pytest.warns(UserWarning, match="has 'promo': taken as missing"):
        found = encoder.encode(write(tmp_path / "few.json", plain))
    assert found.ids.tolist() == rows.ids[:1].tolist()
    with pytest.raises(ValueError, match="has no column 'dev'"):
        encoder.encode(write(tmp_path / "other.json", '{"promo": "p"}\n'))


def test_a_column_that_the_first_file_lacks_is_named(tmp_path):
    files = [write(tmp_path / "1.csv", "a,y\nx,0\n"), write(tmp_path / "2.csv", "a,b,y\nz,p,1\n")]
    with pytest.warns(UserWarning, match="not used: 'b'. The first file"):
        fitted(files)
