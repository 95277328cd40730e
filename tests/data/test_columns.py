"""Each column gets one format and one kind, and keeps them."""

import json
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from data_helpers import assert_same_rows, fitted, names, write, write_csv

from iofm_ext.data import Encoder, EncodeSettings, open_source, prepare


def one_column(cells, name="x", **settings):
    labels = np.random.default_rng(1).integers(2, size=len(cells))
    labels[:2] = 0, 1
    return fitted({name: cells, "other": ["a"] * len(cells), "y": labels}, **settings)


def ids(encoder, cells):
    return encoder.encode_part({encoder.columns[0]: cells})[0].ids[:, 0].tolist()


@pytest.mark.parametrize("kind", ["category", "hash", None])
@pytest.mark.parametrize(
    "codes", [["007", "7", "8"], ["1.10", "1.1", "1.2"], ["NA", "", "DE"], ["$5", "€5"]]
)
def test_codes_that_say_the_same_stay_apart(codes, kind):
    _, rows = one_column(codes * 20, columns={"x": kind} if kind else {})
    assert len(rows.ids[:, 0].unique()) == len(codes)


def test_among_whole_numbers_a_gap_changes_nothing():
    encoder, rows = one_column(["7", "7.0", "NA", "", "8"] * 4)
    assert names(encoder, rows)[:4] == ["7", "7", "(missing)", "(missing)"]


def test_a_new_value_finds_the_one_known_value_that_says_the_same():
    encoder, rows = one_column(["007", "NA", "mobile", "01", "1.0", "tv", "pc"] * 5)
    known = rows.ids[:, 0].tolist()
    assert ids(encoder, [7, None, "Mobile", 1]) == [*known[:3], 0]
    grown = prepare(
        {"x": [7, None, "new"] * 4, "other": ["a"] * 12, "y": [0, 1] * 6}, encoder=encoder
    )[0]
    assert grown.field_dims[0] == encoder.field_dims[0] + 1


def test_a_rare_value_was_seen_and_takes_no_other_id():
    encoder, rows = one_column(["007", "a", "b", "c"] * 5 + ["7"], min_count=2)
    assert rows.ids[-1, 0] == 0
    assert ids(Encoder.from_state(*encoder.state()), ["7", "07", "007"]) == [0, 0, 1]


@pytest.mark.parametrize("cache", [False, True])
def test_the_sample_covers_every_file(tmp_path, cache):
    days = [{"tags": ["a", "b"], "n": ["1.500", "2"]}, {"tags": ["a|b", "b|c"], "n": ["1,5", "3"]}]
    for day, log in enumerate(days):
        write_csv(tmp_path / f"{day}.csv", {**log, "y": [0, 1]}, delimiter=";")
    encoder = prepare(tmp_path / "*.csv", cache=tmp_path / "cache" if cache else None)[0]
    formats = encoder.formats()
    assert (formats["tags"]["separator"], formats["n"]["decimal"]) == ("|", ",")


def test_a_stored_order_of_dates_holds():
    encoder, _ = one_column(["13/01/2024", "01/02/2024", "02/02/2024"])
    assert ids(encoder, ["01/02/2024"]) == ids(encoder, ["2024-02-01"])
    with pytest.raises(ValueError, match=r"row 2, column 'x'.*set day_first"):
        ids(encoder, ["01/02/2024", "01/13/2024"])


@pytest.mark.parametrize("separator", [" ", "^", ",", "\x02"])
@pytest.mark.parametrize(
    ("first", "lengths"), [(1000, [3]), (100, [3]), (1, [1, 2, 5]), (100, [2, 6])]
)
def test_lists_of_ids(separator, first, lengths):
    rng = np.random.default_rng(0)
    lists = [rng.integers(first, first + 40, rng.choice(lengths)).tolist() for _ in range(200)]
    encoder, rows = one_column([separator.join(map(str, items)) for items in lists])
    assert (encoder.fields[0].kind, encoder.field_dims[0]) == ("multi", 41)
    assert_same_rows(one_column(lists)[1], rows)


@pytest.mark.parametrize(
    ("spell", "kind"),
    [
        (lambda n: f"{n * 7919:,}", "number"),
        (lambda n: f"{n * 7919:,}".replace(",", " "), "number"),
        (lambda n: f"{n},{n % 97}", "knots"),
        (lambda n: f"030 {1000 + n} {7000 - n}", "category"),
        (lambda n: f"Film {n} of the year" if n % 2 else f"Title{n}", "category"),
        (lambda n: " ".join(w for b, w in enumerate("abcdefgh") if n >> b & 1), "multi"),
    ],
)
def test_other_uses_of_spaces_and_commas(spell, kind):
    assert one_column([spell(n) for n in range(1, 200)] * 2)[0].fields[0].kind == kind


def test_a_history_has_the_ids_of_its_item_column():
    log = {"seen": ["b c", "", "c a new", "c"], "item": ["a", "b", "a", ""], "y": [0, 1, 0, 1]}
    encoder, rows = fitted(log, columns={"seen": "history:Item"})
    assert encoder.table_of == [1, 1] and encoder.field_dims == [6, 6]
    held = [[encoder.feature_name(1, id) for id in row if id >= 0] for row in rows.ids.tolist()]
    assert held == [["b", "c", "a"], ["b"], ["c", "a", "new", "a"], ["c", "(missing)"]]
    grown, again, _ = prepare({**log, "seen": ["b c", "", "c a new", "d"]}, encoder=encoder)
    assert grown.field_dims == [7, 7] and again.ids[:3].equal(rows.ids[:3])
    with pytest.raises(ValueError, match="must be a category"):
        fitted(log, columns={"seen": "history:item", "item": "bins"})


def test_a_vector_keeps_its_positions_in_every_form():
    matrix = np.random.default_rng(0).normal(3, 2, (50, 4)).astype(np.float32)
    encoder, rows = one_column(matrix)
    assert rows.ids[:, :4].unique(dim=0).tolist() == [[1, 2, 3, 4]]
    expected = (matrix - matrix.mean(0)) / matrix.std(0) / 2
    torch.testing.assert_close(rows.values[:, :4], torch.from_numpy(expected))
    lists = matrix.tolist()
    for form in (lists, list(map(json.dumps, lists)), [" ".join(map(str, v)) for v in lists]):
        assert_same_rows(one_column(form)[1], rows)
    assert ids(encoder, [None, [], "NA", lists[0]]) == [-1, -1, -1, 1]
    for cell, cause in (([1.0, 2.0], "not a vector of 4"), ([1e99] * 4, "too large")):
        with pytest.raises(ValueError, match=f"row 2, column 'x'.*{cause}"):
            ids(encoder, [lists[0], cell])
    with pytest.raises(ValueError, match="limit is 4,096"):
        one_column(np.full((2, 5000), 0.5))


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("hour", "%y%m%d%H"),
        ("time", "%Y%m%d%H"),
        ("dt", "%Y%m%d"),
        ("eventDay", "%Y%m%d"),
        ("date", "%y%m%d"),
    ],
)
@pytest.mark.parametrize("start", ["2014-10-21", "2020-10-05"])
def test_digits_are_times_where_name_and_values_agree(name, pattern, start):
    moments = pd.date_range(start, periods=24, freq="5h" if "H" in pattern else "D")
    digits = moments.strftime(pattern).astype(int).to_numpy()
    assert_same_rows(one_column(digits, name)[1], one_column(moments)[1])
    assert one_column(digits, "shelf")[0].fields[0].kind != "date"
    assert one_column(digits % 10**8 + 70, name)[0].fields[0].kind != "date"


def test_whole_numbers_that_never_repeat():
    cents = np.random.default_rng(0).integers(10**8, size=500)
    assert one_column(cents, "cents")[0].fields[0].kind == "knots"
    for name, cells in (("orderId", cents), ("row", np.arange(500)), ("key", cents << 36)):
        assert one_column(cells, name)[0].columns == ["other"]


def test_an_id_is_not_binned_though_the_label_follows_it():
    rng = np.random.default_rng(0)
    popularity = rng.pareto(1, 600) + 0.05
    cells = rng.choice(600, 30_000, p=popularity.clip(0, 30) / popularity.clip(0, 30).sum())
    labels = rng.random(30_000) < cells / 600
    assert fitted({"act": cells, "y": labels})[0].fields[0].kind == "number"
    encoder, _ = fitted({"artistID": cells, "y": labels})
    assert encoder.fields[0].kind == "category" and ids(encoder, [600]) == [0]


@pytest.mark.parametrize(
    "classes",
    [
        [0, 1],
        [-1.0, 1.0],
        [False, True],
        ["no", "yes"],
        ["no_click", "click"],
        ["not clicked", "click"],
        ["NoClick", "Clicked"],
        ["unpaid", "paid"],
        ["nonfraud", "fraud"],
        ["north", "south"],
    ],
)
def test_classes_from_a_file_have_their_type_and_order(tmp_path, classes):
    for labels in (classes, classes[::-1]):
        encoder, _ = fitted(write_csv(tmp_path / "log.csv", {"x": ["a", "b"], "y": labels}))
        assert repr(encoder.classes) == repr(classes)
    assert fitted({"x": ["a", "b"], "y": ["1", "0"]})[0].classes == ["0", "1"]


@pytest.mark.parametrize("rates", [[1, 0.25, 0], [0.75, 0.25, 0.5]])
def test_labels_between_0_and_1_are_rates(rates):
    encoder, rows = fitted({"x": list("abc"), "y": rates})
    assert (encoder.classes, rows.labels.tolist()) == ([0, 1], rates)
    assert (1 - fitted({"x": list("abc"), "y": rates}, positive=0)[1].labels).tolist() == rates
    with pytest.raises(ValueError, match="regression"):
        fitted({"x": list("abcd"), "y": [*rates, 1.5]})


@pytest.mark.parametrize(
    ("centre", "step"), [(0.5, 1e-9), (5e4, 1e-4), (1e15, 1), (0, 1e-30), (-3e30, 1e20)]
)
def test_regression_labels_keep_their_precision(tmp_path, centre, step):
    labels = centre + step * np.arange(50.0)
    log = {"x": ["a"] * 50, "y": labels.tolist()}
    for data in (log, write_csv(tmp_path / "log.csv", log)):
        encoder, rows = fitted(data, task="regression")
        found = rows.labels.double().numpy() + encoder.label_origin
        assert np.abs(found - labels).max() < 1e-4 * step


def test_a_feature_is_not_taken_for_a_role_of_its_name(tmp_path):
    log = {"weight": [3, 4], "group": ["a", "b"], "label": [1, 0]}
    encoder, _ = fitted(open_source(log, [0, 1], pd.Series([1, 2], name="weight"), [5, 5]))
    rows = encoder.encode(open_source(log, [0, 1]), labelled=True)
    assert encoder.columns == list(log) and rows.weights is None and rows.groups is None
    with pytest.raises(ValueError, match="which column"):
        encoder.encode(write_csv(tmp_path / "log.csv", log), labelled=True)


def test_a_mistyped_role_is_refused_when_growing(tmp_path):
    path = write(tmp_path / "log.csv", "x,y\na,0\nb,1\n")
    with pytest.raises(ValueError, match="no column 'typo'"):
        prepare(path, EncodeSettings(weight="typo"), encoder=fitted(path)[0])


def test_recboles_tokens_are_ids():
    cells = np.random.default_rng(0).integers(900, size=1500)
    assert one_column(cells, "user_id:token")[0].fields[0].kind == "category"


@pytest.mark.parametrize("right", [True, False])
def test_intervals_are_categories(right):
    cells = pd.cut(np.random.default_rng(0).normal(size=300), 3, right=right)
    encoder, rows = one_column(cells)
    assert names(encoder, rows) == list(map(str, cells))
    assert_same_rows(one_column(list(map(str, cells)))[1], rows)


def test_arrows_newer_types():
    codes = np.arange(60) % 3
    uuids, words = [uuid.UUID(int=7**n) for n in (40, 41, 42)], ["a", "b", "c"]
    vectors = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
    viewed = pa.DictionaryArray.from_arrays(codes, pa.array(words, pa.string_view()))
    for typed, plain in [
        (pa.array([uuids[n].bytes for n in codes], pa.uuid()), [str(uuids[n]) for n in codes]),
        (viewed, [words[n] for n in codes]),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(vectors), vectors),
    ]:
        assert_same_rows(one_column(typed)[1], one_column(plain)[1])


@pytest.mark.parametrize(
    "spelt",
    [
        lambda n: f"{n // 3600:02}:{n // 60 % 60:02}:{n % 60:02}",
        lambda n: f"{n // 60}:{n % 60:02}",
        lambda n: f"{n:,}.00\xa0EUR".translate(str.maketrans(",.", ".,")),
        lambda n: f"{n},00 zł",
        lambda n: f"R$ {n:,}.00",
        lambda n: f"CHF {n}.00",
        lambda n: f"{n}ms",
        lambda n: f"{n} day{'s' * (n != 77)}",
        lambda n: f"{n} km/h",
    ],
)
def test_numbers_with_a_unit_and_durations_are_quantities(spelt):
    numbers, labels = list(range(5, 3000, 5)), np.arange(599) % 2
    encoder, rows = fitted(open_source({"x": ["", *map(spelt, numbers[1:])]}, labels))
    plain = fitted(open_source({"x": [None, *numbers[1:]]}, labels), columns={"x": "knots"})[1]
    assert_same_rows(rows, plain)
    saved = Encoder.from_state(*encoder.state())
    assert_same_rows(saved.encode({"x": [spelt(77)]}), encoder.encode({"x": [77]}))
    with pytest.raises(ValueError, match="'12 USD' is not a plain number"):
        saved.encode({"x": ["12 USD"]})


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([f"{n // 60}:{n % 60:02}" for n in range(90, 490)], "knots"),
        ([f"{n // 60}:{n % 60:02}" for n in range(0, 1200, 3)], "date"),
        ([f"{n // 60:02}:{n % 60:02}" for n in range(400)], "date"),
    ],
    ids=["songs", "times of day", "a night shift"],
)
def test_short_durations_are_no_times_of_day(cells, kind):
    assert fitted(open_source({"x": cells}, np.arange(400) % 2))[0].fields[0].kind == kind


@pytest.mark.parametrize("days", [10, 45, 70])
def test_the_day_of_the_month_is_a_field_once_it_recurs(days):
    moments = pd.date_range("2024-01-01", periods=4 * days, freq="6h")
    encoder, _ = fitted(open_source({"at": moments}, np.arange(4 * days) % 2))
    assert ("at.day" in encoder.field_names) == (days > 62)


def test_minutes_do_not_pass_for_milliseconds():
    encoder, _ = fitted(open_source({"x": [f"{n}ms" for n in range(400)]}, np.arange(400) % 2))
    with pytest.raises(ValueError, match="'5m' is not a plain number"):
        encoder.encode({"x": ["5m"]})


@pytest.mark.parametrize(
    "pattern",
    [
        "u{}",
        "SKU {}",
        "ICD {}.5",
        "1000{}A",
        "v1.{}",
        "{}.jpg",
        "{} Main St",
        "{}@x.de",
        "1.1.{} r.",
    ],
)
def test_ids_that_hold_a_number_stay_ids(pattern):
    cells = [pattern.format(n % 300) for n in range(900)]
    assert fitted(open_source({"x": cells}, np.arange(900) % 2))[0].fields[0].kind == "category"


@pytest.mark.parametrize(
    ("start", "stop", "months"),
    [
        ("2024-01-01", "2024-02-01 05:00", None),
        ("2023-11-01", "2024-01-02", [11, 12]),
        ("2024-01-01", "2024-02-09", [1, 2]),
    ],
)
def test_a_month_that_has_only_begun_gets_no_id(start, stop, months):
    moments = pd.date_range(start, stop, freq="h")
    encoder, rows = fitted(open_source({"at": moments}, np.arange(len(moments)) % 2))
    fields = {field["part"]: field["values"] for field in encoder.describe()["fields"]}
    assert "year" not in fields and sorted(fields.get("month", ())) == (months or [])
    assert (rows.ids > 0).all()


@pytest.mark.parametrize(
    ("start", "expected"), [("2023-10-01", ["2024", "3"]), ("2023-06-01", ["2024", "7"])]
)
def test_a_month_to_come_is_like_the_last_unless_it_is_known(start, expected):
    moments = pd.date_range(start, "2024-03-20")
    encoder = fitted(open_source({"at": moments}, np.arange(len(moments)) % 2))[0]
    rows = encoder.encode({"at": ["2025-07-05"]})
    assert names(encoder, rows, 0) + names(encoder, rows, 1) == expected


def test_monthly_dates_keep_their_last_month():
    moments = pd.date_range("2024-01-01", periods=3, freq="MS").repeat(9)
    encoder = fitted(open_source({"at": moments}, np.arange(27) % 2))[0]
    assert encoder.fields[encoder.field_names.index("at.month")].size == 4


def test_dates_with_a_gap_in_an_arrow_backed_frame():
    days = pd.Series([*pd.date_range("2024-01-01", periods=50), None])
    encoder, rows = fitted(open_source({"at": days}, np.arange(51) % 2))
    backed = pd.DataFrame({"at": days.dt.date.astype(pd.ArrowDtype(pa.date32()))})
    assert torch.equal(encoder.encode(backed).ids, rows.ids)


@pytest.mark.parametrize("missing", ["", " ", "NA", " NA"])
def test_spaces_and_words_change_no_other_number(missing):
    plain = [f"{n * 0.37 - 5:.2f}" for n in range(200)]
    encoder = one_column(plain, columns={"x": "bins"})[0]
    spaced = [*(f" {cell} " for cell in plain), "1e1", missing]
    assert ids(encoder, spaced) == [*ids(encoder, plain), *ids(encoder, ["10", None])]
