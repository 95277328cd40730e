import datetime
import subprocess
import sys
import uuid
import zlib

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from data_helpers import assert_same_rows, fitted, names, shop_log, write_csv

from iofm_ext.data import Encoder, EncodeSettings, UnknownTally, open_source, prepare


def one_column(cells, **settings):
    return fitted({"x": cells, "y": np.arange(len(cells)) % 2}, **settings)


def test_schema_is_inferred_shown_and_overridden():
    log = {**shop_log(), "row": [f"r{n}" for n in range(120)], "empty": [None] * 120}
    encoder, _ = fitted(log)
    kinds = ["category", "category", "knots", "date", "date", "date", "multi", "category"]
    assert [field.kind for field in encoder.fields] == kinds
    shown = [line.split()[:2] for line in encoder.schema().splitlines()]
    assert ["day.weekday", "date"] in shown and ["row", "ignore"] in shown

    stated = {"User ID": "hash", "price": "value", "day": "ignore", "genres": "category"}
    encoder, rows = fitted(log, columns=stated, hash_buckets=7)
    assert [f.kind for f in encoder.fields] == ["hash", "category", "value", "category", "category"]
    assert encoder.field_dims[0] == 8
    assert rows.values[:, 2].mean().item() == pytest.approx(0, abs=1e-6)
    assert rows.values[:, 2].std(correction=0).item() == pytest.approx(1)
    with pytest.raises(ValueError, match="no column 'cost'"):
        fitted(log, columns={"cost": "bins"})
    with pytest.raises(ValueError, match="kind of column 'price'"):
        fitted(log, columns={"price": "float"})


def test_rare_and_new_values_share_the_unknown_row():
    encoder, rows = one_column(["a", "b", "a", "b", "rare"], min_count=2)
    assert names(encoder, rows) == ["a", "b", "a", "b", "(unknown)"]
    scored = encoder.encode({"x": ["c", "a", None, "B"]})
    assert names(encoder, scored) == ["(unknown)", "a", "(absent)", "b"]
    tally = UnknownTally(encoder)
    tally.add(scored)
    assert tally.shares() == {"x": 1 / 3}


def test_case_tells_ids_apart():
    encoder, rows = one_column(["aB", "Ab"])
    assert names(encoder, rows) == ["aB", "Ab"]
    assert encoder.encode({"x": "ab"}).ids.item() == 0


def test_frequent_missing_cells_have_their_own_row():
    encoder, rows = one_column(["a", None, "", " ", float("nan")])
    assert names(encoder, rows) == ["a"] + ["(missing)"] * 4
    assert names(encoder, encoder.encode({"x": "n/a"})) == ["(missing)"]


@pytest.mark.parametrize("first", [2**24, 2**53, 2**64])
def test_neighbouring_ids_stay_apart(tmp_path, first):
    ids = [first, first + 1] * 20
    encoder, rows = one_column(ids)
    assert names(encoder, rows) == list(map(str, ids))
    path = write_csv(tmp_path / "a.csv", {"x": [f"{id}.0" for id in ids]})
    assert encoder.encode(path).ids.equal(rows.ids)
    assert encoder.encode(pd.DataFrame({"x": ids, "z": 0.5})[1:2]).ids.equal(rows.ids[1:2])


def test_hashes_that_look_like_numbers_are_not_errors():
    encoder, rows = one_column(["12e45678", "1234abcd", "00123456", "deadbeef", "INF"])
    assert len(set(rows.ids[:, 0].tolist())) == 5
    assert "00123456" in names(encoder, rows)


@pytest.mark.parametrize("word", ["n/a", "?", "unknown", "#DIV/0!"])
def test_a_word_does_not_turn_numbers_into_categories(word):
    encoder, _ = one_column([word, *np.linspace(0.5, 99, 200).round(2).astype(str)])
    assert encoder.fields[0].kind == "knots"
    with pytest.raises(ValueError, match="row 1, column 'x': '12 kg'"):
        encoder.encode({"x": "12 kg"})


def test_knots_mix_into_the_number_itself():
    encoder, _ = one_column([*np.linspace(0.5, 9.5, 200), "?", "?", "?"])
    knots = torch.tensor([0.0, *encoder.describe()["fields"][0]["knots"]])
    numbers = [-3.0, 0.5, 1.25, 5.0, knots[2].item(), 9.4, 70.0]
    rows = encoder.encode({"x": numbers})
    mixed = (knots[rows.ids.clamp(min=0)] * rows.values).sum(1)
    assert mixed.tolist() == pytest.approx(np.clip(numbers, 0.5, 9.5))
    assert rows.values.sum(1).tolist() == pytest.approx([1] * len(numbers))
    others = encoder.encode({"x": ["?", "new", None]})
    assert names(encoder, others) == ["?", "(unknown)", "(absent)"]
    assert others.values.tolist() == [[1, 0], [1, 0], [0, 0]] and (others.ids[:, 1] == -1).all()


def test_integers_are_told_apart_as_quantities_and_ids():
    rng = np.random.default_rng(0)
    seconds, user = rng.integers(1000, size=(2, 8000))
    user = user // 4
    logit = (seconds - 500) / 200 + rng.normal(size=250)[user] + user / 200
    log = {"seconds": seconds, "buyer": user, "y": rng.logistic(size=8000) < logit}
    encoder, _ = fitted(log)
    assert [(field.kind, field.size) for field in encoder.fields] == [("bins", 21), ("number", 251)]
    rows = encoder.encode({"seconds": [999, 5000], "buyer": [7, 5000]})
    assert rows.ids[0, 0] == rows.ids[1, 0] and names(encoder, rows, 1) == ["7", "(unknown)"]


def test_numbers_whose_counts_tell_more_than_their_size_are_ids():
    rng = np.random.default_rng(0)
    visits = rng.integers(1, 4, 3000)
    patient = np.sort(rng.choice(10**6, 3000, replace=False)).repeat(visits)
    returns = np.append(patient[1:] == patient[:-1], False)
    later = rng.random(len(patient)) < patient / 4e6
    assert fitted({"patient": patient, "y": returns | later})[0].fields[0].kind == "number"
    assert fitted({"patient": patient, "y": later})[0].fields[0].kind == "bins"


def test_rare_integers_fall_into_trained_bins():
    encoder, rows = one_column([7] * 300 + list(range(100, 400)))
    assert set(rows.ids[:, 0].tolist()) == set(range(1, encoder.field_dims[0]))
    low, high = encoder.encode({"x": [8, 1000]}).ids[:, 0]
    assert (low, high) == (rows.ids[300, 0], rows.ids[-1, 0])


def test_a_huge_column_keeps_its_head_and_hashes_its_tail():
    cells = ["top"] * 50 + [f"v{n // 2}" for n in range(400)]
    encoder, rows = one_column(cells, max_categories=10, hash_buckets=16)
    assert encoder.field_dims == [1 + 16 + 10] and names(encoder, rows)[0] == "top"
    assert encoder.encode({"x": "new"}).ids.item() == 1 + zlib.crc32(b"new") % 16


def test_multi_valued_cells():
    encoder, rows = one_column(["A|B", "", "B", "B| A |C"])
    assert rows.inputs()[0][:, 0].tolist() == [[2, 1, -1], [-1] * 3, [1, -1, -1], [1, 2, 3]]
    assert rows.values[0].tolist() == pytest.approx([0.5**0.5, 0.5**0.5, 0])
    alone = encoder.encode({"x": [["A", "B"]]})
    assert alone.ids.equal(rows.ids[:1, :2]) and alone.values.equal(rows.values[:1, :2])
    assert encoder.encode({"x": [None]}).ids.tolist() == [[-1]]
    assert one_column(["a;b", "b", "a;b;c", "c;a"])[0].multi_valued
    assert not one_column(["Paris, France", "Lyon, France", "Nice, France"])[0].multi_valued
    assert one_column(["a b", "b"], columns={"x": "multi: "})[0].field_dims == [3]


def test_every_form_of_a_moment_has_the_same_fields():
    start = datetime.datetime(2023, 12, 30, 22)
    moments = [start + datetime.timedelta(hours=25 * n) for n in range(70)]
    encoder, rows = one_column(moments)
    assert [names(encoder, rows, f)[0] for f in range(5)] == ["2023", "12", "30", "6", "22"]
    utc = pd.Series(moments).dt.tz_localize("UTC")
    seconds = np.array(moments, "datetime64[s]").astype(int)
    forms = [
        np.array(moments, "datetime64[ns]"),
        utc.dt.tz_convert("Etc/GMT+5"),
        utc.dt.tz_convert("Etc/GMT+5").astype(str),
        pa.array(utc.dt.tz_convert("Etc/GMT+5")),
        [moment.strftime("%b %d, %Y %I:%M %p") for moment in moments],
        seconds,
        seconds * 1000,
        seconds / 86_400 + 25_569 + 0.001,
    ]
    for form in forms:
        assert encoder.encode({"x": form}).ids.equal(rows.ids)
    assert fitted({"timestamp": seconds, "y": seconds // 3600 % 2})[1].ids.equal(rows.ids)
    with pytest.raises(ValueError, match="'2024-02-30' is not a date"):
        encoder.encode({"x": "2024-02-30"})


def test_columns_in_another_order_extra_or_missing():
    log = shop_log()
    encoder, rows = fitted(log)
    assert encoder.encode({"extra": range(120), **dict(reversed(log.items()))}).ids.equal(rows.ids)
    del log["price"]
    with pytest.raises(ValueError, match="no column 'price'"):
        encoder.encode(log)
    part, given = encoder.encode_part(log)
    assert given == [name != "price" for name in encoder.field_names]
    assert (part.ids[:, 2] == -1).all() and part.ids[:, :2].equal(rows.ids[:, :2])


def test_no_rows_encode_to_no_rows():
    encoder, _ = fitted(shop_log())
    assert encoder.encode(pd.DataFrame(shop_log())[:0]).ids.shape == (0, len(encoder.fields))


@pytest.mark.parametrize(
    ("labels", "positive", "classes", "coded"),
    [
        (["yes", "no"], None, ["no", "yes"], [1, 0]),
        ([True, False], None, [False, True], [1, 0]),
        (np.array([-1, 1]), None, [-1, 1], [0, 1]),
        (pd.Series(["spam", "ham"]), None, ["ham", "spam"], [1, 0]),
        (pl.Series(["churn", "stay"]), "churn", ["stay", "churn"], [1, 0]),
    ],
)
def test_classes(labels, positive, classes, coded):
    encoder, rows = fitted(open_source([[1], [2]], labels), positive=positive)
    assert (encoder.classes, rows.labels.tolist()) == (classes, coded)


def test_labels_far_from_zero_survive_float32():
    encoder, rows = fitted({"x": [1, 2], "y": [1.7e9 + 1, 1.7e9 + 5]}, task="regression")
    assert (rows.labels.double() + encoder.label_origin).tolist() == [1.7e9 + 1, 1.7e9 + 5]


def test_weights_and_groups_as_columns_or_arrays():
    log = {"user": ["a", "b", "a"], "w": [1, 2, 0.5], "y": [0, 1, 1]}
    encoder, rows = fitted(log, weight="w", group="user")
    assert encoder.field_names == ["user"] and rows.weights.tolist() == log["w"]
    assert rows.groups[0] == rows.groups[2] != rows.groups[1]
    source = open_source({"user": log["user"]}, log["y"], log["w"], log["user"])
    assert_same_rows(fitted(source)[1], rows)
    assert encoder.encode({"user": "a", "y": 1}, labelled=True).weights is None


@pytest.mark.parametrize(
    ("arrays", "task", "cause"),
    [
        ({"labels": [1, 1]}, "binary", "only one class"),
        ({"labels": [0, 1, 1]}, "binary", "3 labels, but 2 rows"),
        ({"labels": [0]}, "binary", "1 labels, but more rows"),
        ({"labels": [0, np.inf]}, "regression", "row 2, column 'label': inf is infinite"),
        ({"labels": [0, "high"]}, "regression", "row 2.*not a number"),
        ({"labels": [0, 1], "weights": [1, -1]}, "binary", "row 2, column 'weight'"),
        ({"labels": [0, 1], "groups": [None, 1]}, "ranking", "row 1, column 'group'"),
    ],
)
def test_bad_targets(arrays, task, cause):
    with pytest.raises(ValueError, match=cause):
        fitted(open_source([[1], [2]], **arrays), task=task)


def test_growth_appends_ids_and_leaves_the_original_alone():
    log = shop_log()
    old, rows = fitted(log)
    dims = old.field_dims
    newer = {**log, "device": ["watch"] * 120, "genres": ["A|D"] * 120, "click": ["no"] * 120}
    grown, _, _ = prepare(newer, EncodeSettings(), encoder=old)
    assert old.field_dims == dims
    assert np.subtract(grown.field_dims, dims).tolist() == [0, 1, 0, 0, 0, 0, 1, 0]
    assert grown.feature_name(1, dims[1]) == "watch"
    assert_same_rows(grown.encode(log, labelled=True), rows)


def test_a_damaged_state_is_refused():
    header, arrays = fitted(shop_log())[0].state()
    with pytest.raises(ValueError, match="damaged"):
        Encoder.from_state(header, {})
    with pytest.raises(ValueError, match="damaged"):
        Encoder.from_state({**header, "settings": {"novelty": 1}}, arrays)


def test_libfm_and_dicts_need_no_table_library(tmp_path):
    (tmp_path / "a.libfm").write_text("1 0:1\n0 1:1\n")
    code = (
        "import sys; from iofm_ext.data import prepare; prepare(sys.argv[1]);"
        "prepare({'x': [1, 2], 'y': [0, 1]});"
        "print({'pyarrow', 'pandas', 'scipy'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "a.libfm"], text=True)
    assert output.strip() == "set()"


def test_durations_are_seconds():
    durations = pd.Series(pd.to_timedelta(np.arange(40) % 4, "min"))
    encoder, rows = one_column(durations)
    assert names(encoder, rows)[:3] == ["0", "60", "120"]
    assert encoder.encode({"x": durations[1]}).ids.equal(rows.ids[1:2])


def test_a_frame_of_one_row_is_encoded_as_within_a_longer_one():
    n = np.arange(300)
    gaps = n % 7 == 0
    days = pd.Timestamp("2024-03-01 23:30") + pd.to_timedelta(n % 40, "D")
    frame = pd.DataFrame(
        {
            "id": 2**60 + n % 5,
            "small": (n % 4).astype(np.uint8),
            "single": np.where(gaps, np.nan, n % 3 / 10).astype(np.float32),
            "flag": n % 2 == 0,
            "nullable": pd.Series(n % 6, dtype="Int64").mask(gaps),
            "maybe": pd.Series(n % 3 == 0, dtype="boolean").mask(gaps),
            "category": pd.Series(n % 3).map("c{}".format).mask(gaps).astype("category"),
            "day": pd.Series(days).mask(gaps),
            "zoned": days.tz_localize("Asia/Tokyo"),
            "wait": pd.Series(pd.to_timedelta(n % 4, "h")).mask(gaps),
            "tags": [["a", "b", "c"][: 1 + i % 3] for i in n],
            "label": n // 3 % 2,
        }
    )
    encoder, _, _ = prepare(frame, EncodeSettings(), hold_out=0)
    together = encoder.encode(frame)
    for row in range(15):
        alone = encoder.encode(frame.iloc[row : row + 1]).widened(together.widths)
        assert alone.ids.tolist() == together.ids[row : row + 1].tolist()


@pytest.mark.parametrize("rows", [20, 5000])
def test_objects_in_a_polars_column_go_by_their_text(rows):
    ids = [uuid.UUID(int=n % 7) for n in range(rows)]
    frame = pl.DataFrame({"x": pl.Series(ids, dtype=pl.Object), "y": [0, 1] * (rows // 2)})
    assert names(*fitted(frame)) == list(map(str, ids))
