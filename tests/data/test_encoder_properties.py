import json
import math
import random
import unicodedata
from itertools import compress

import numpy as np
import pandas as pd
import polars as pl
import pytest
from data_helpers import assert_same_rows, fitted, names, write_csv
from hypothesis import given, settings
from hypothesis import strategies as st

from iofm_ext.data import Encoder, Rows
from iofm_ext.data.cells.dates import is_date
from iofm_ext.data.spelling import all_normalised, normalised, rounded

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
WORDS = st.text("abcXYZ019 ,.-+e/:é\"'\n", max_size=8)


@seeded
@given(st.lists(st.floats() | st.integers(-(2**25), 2**25).map(float)))
def test_a_float_has_one_key_as_a_scalar_an_array_and_text(numbers):
    keys = [normalised(number) for number in numbers]
    assert [normalised(repr(number)) for number in numbers] == keys
    finite = np.isfinite(numbers)
    assert rounded(np.array(numbers))[finite].tolist() == list(compress(keys, finite))


@seeded
@given(st.floats(-1e5, 1e5, width=32))
def test_float32_matches_its_text(number):
    assert normalised(np.float32(number)) == normalised(str(np.float32(number)))


CODES = st.sampled_from(
    ["007", "7", "1.10", "1.1", "NA", "", "0e1", "0e2", "$5", "€5", "yes", "1", "Y", "null"]
)


@settings(seeded, max_examples=80)
@given(
    st.lists(WORDS | CODES | st.integers(-(2**70), 2**70), max_size=30),
    st.sampled_from([{}, {"x": "category"}]),
)
def test_distinct_codes_never_share_an_id(codes, stated):
    cells = [*codes, "p", "q", "r", "s"] * 2 + ["p", "q", "r", "s"] * 10
    log = {"x": cells, "y": np.arange(len(cells)) % 2}
    encoder, rows = fitted(log, columns=stated)
    header, arrays = encoder.state()
    loaded = Encoder.from_state(json.loads(json.dumps(header)), arrays)
    assert_same_rows(loaded.encode(log, labelled=True), rows)
    if not encoder.multi_valued:
        texts = [unicodedata.normalize("NFC", str(cell).strip()) for cell in cells]
        assert names(loaded, rows) == [text or "(missing)" for text in texts]


@settings(seeded, max_examples=60)
@given(st.sets(st.from_regex(r"0{0,2}[17](\.[15]0?)?", fullmatch=True), min_size=2))
def test_few_numbers_are_codes(codes):
    cells = sorted(codes) * 20
    _, rows = fitted({"x": cells, "y": np.arange(len(cells)) // len(codes) % 2})
    assert len(rows.ids.unique()) == len(codes)


def test_fuzz_of_cells():
    rng = random.Random(0)
    pieces = [*"0123456789,.-+ ()$e:/T", "2024", "12", "Jan", "pm", "Z", "\u00a0", "٣", "²", "inf"]
    texts = ["".join(rng.choices(pieces, k=rng.randint(0, 9))) for _ in range(10_000)]
    for decimal in (None, ","):
        keys = [normalised(text, decimal) for text in texts]
        assert all_normalised(texts, decimal) == keys
        assert all(isinstance(key, str) or math.isfinite(key) for key in keys)
        assert [normalised(str(key)) for key in keys] == keys
    assert 0 < sum(map(is_date, texts)) < 1000


@pytest.mark.parametrize("kind", [None, "number", "bins", "value", "date", "multi", "vector"])
def test_fuzz_of_columns_gives_rows_or_a_message(kind):
    rng = random.Random(0)
    pieces = [*"0123456789,.-+ [](){}'|^;e:/", "2024", "12", "1,234", "inf", "NA", "1e999", "٣"]
    for _ in range(60):
        pattern = rng.choices(pieces, k=rng.randint(1, 7))
        cells = [
            "".join(rng.choice(pieces) if rng.random() < 0.2 else p for p in pattern)
            for _ in range(12)
        ]
        try:
            encoder, rows = fitted(
                {"x": cells, "z": [1] * 12, "y": [0, 1] * 6}, columns={"x": kind} if kind else {}
            )
        except ValueError as error:
            assert "column 'x'" in str(error)
        else:
            assert (rows.ids.numpy() < np.repeat(encoder.field_dims, rows.widths)).all()
            assert rows.values is None or rows.values.isfinite().all()


def random_log(rng, rows):
    def gappy(draw):
        return [None if rng.random() < 0.1 else draw() for _ in range(rows)]

    return {
        "id": gappy(lambda: int(rng.paretovariate(0.7))),
        "word": gappy(lambda: rng.choice(["a", "b c", 'q"', "é", "12", "x,y"])),
        "amount": gappy(lambda: round(rng.gauss(0, 9), 1)),
        "flag": gappy(lambda: rng.random() < 0.5),
        "day": gappy(lambda: f"2024-0{rng.randint(1, 9)}-1{rng.randint(0, 9)}"),
        "tags": gappy(lambda: "|".join(rng.sample("pqrs", rng.randint(1, 3)))),
        "vector": gappy(lambda: [rng.randint(-99, 99) / 8 for _ in range(3)]),
        "y": [rng.randrange(2) for _ in range(rows)],
    }


@pytest.mark.parametrize(("seed", "size"), list(enumerate([20, 33, 150, 400, 5000])))
def test_every_route_gives_the_same_rows(tmp_path, seed, size):
    log = random_log(random.Random(seed), size)
    encoder, rows = fitted(log)
    plain = pd.DataFrame(log)
    typed = plain.astype(
        {"id": "Int64", "word": "category", "amount": "float32", "flag": "boolean"}
    )
    typed["day"] = pd.to_datetime(typed["day"])
    typed["tags"] = [cell and cell.split("|") for cell in log["tags"]]
    typed.to_parquet(tmp_path / "log.parquet")
    text = write_csv(tmp_path / "log.csv", log)
    polars = pl.read_parquet(tmp_path / "log.parquet")
    records = [dict(zip(log, row, strict=True)) for row in zip(*log.values(), strict=True)]
    lines = tmp_path / "log.jsonl"  # without nulls, as Spark writes it
    present = ({k: cell for k, cell in row.items() if cell is not None} for row in records)
    lines.write_text("".join(json.dumps(row) + "\n" for row in present))
    assert_same_rows(encoder.encode(lines, labelled=True), rows)
    for route in (plain, typed, text, pd.read_csv(text), tmp_path / "log.parquet", polars, records):
        assert_same_rows(encoder.encode(route, labelled=True), rows)
        assert_same_rows(fitted(route)[1], rows)

    for n in range(12):
        for one in (records[n], plain[n : n + 1], typed[n : n + 1], typed.iloc[n], polars[n]):
            alone = encoder.encode(one, labelled=True).widened(rows.widths)
            assert_same_rows(alone, rows.take(slice(n, n + 1)))
    assert_same_rows(
        Rows.concat([encoder.encode(typed[a:b], True) for a, b in ((0, 7), (7, size))]), rows
    )
