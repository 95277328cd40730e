"""What an encoder can still learn from later logs."""

import numpy as np
import pandas as pd
import pytest
from data_helpers import assert_same_rows, fitted, write

from iofm_ext.data import Encoder, EncodeSettings, prepare


def grown(encoder, data):
    return prepare(data, hold_out=0, encoder=encoder)[:2]


@pytest.mark.parametrize("spell", ["ad{}".format, int, "{}|z".format])
def test_a_full_vocabulary_gains_buckets_at_its_end(spell):
    def day(first):
        return {"x": [spell(first + n % 4) for n in range(40)], "y": [0, 1] * 20}

    encoder, monday = fitted(day(0), max_categories=6, hash_buckets=1000)
    second, tuesday = grown(encoder, day(10))
    third, wednesday = grown(Encoder.from_state(*second.state()), day(20))
    assert second.field_dims == third.field_dims == [1 + 6 + 1000]
    assert_same_rows(third.encode(day(0), labelled=True), monday)
    assert_same_rows(third.encode(day(10), labelled=True), tuesday)
    ids = {id for rows in (monday, tuesday, wednesday) for id in rows.ids[:, 0].tolist()}
    assert len(ids - {0}) == 12
    last, start = int(wednesday.ids[0, 0]), third.describe()["fields"][0]["first_bucket_id"]
    assert third.feature_name(0, last) == f"(bucket {last - start})"


@pytest.mark.parametrize(
    "first, parts",
    [
        ("2024-03-04", ["weekday"]),
        ("2024-03-04 09:30", ["weekday", "hour"]),
        (24030400, ["weekday", "hour"]),
        ("09:30", ["hour"]),
    ],
)
def test_one_moment_leaves_room_for_the_next(first, parts):
    encoder, _ = fitted({"hour": [first] * 10, "y": [0, 1] * 5})
    assert encoder.field_names == [f"hour.{part}" for part in parts]
    week = pd.date_range("2024-03-05", periods=7 * 24, freq="h")
    _, rows = grown(encoder, {"hour": week, "y": np.arange(len(week)) % 2})
    sizes = [len(ids.unique()) for ids in rows.ids.T]
    assert rows.ids.min() > 0 and sizes == [{"weekday": 7, "hour": 24}[part] for part in parts]


def test_new_columns_are_named(tmp_path, recwarn):
    log = {"x": ["a", "b"] * 60, "row": range(120), "y": [0, 1] * 60}
    encoder, _ = fitted(log)
    prepare({**log, "w": [1] * 120}, EncodeSettings(weight="w"), encoder=encoder)
    grown(encoder, {"X": log["x"], "y": log["y"]})
    assert not recwarn
    with pytest.warns(UserWarning, match="not used: 'slot'"):
        grown(encoder, {**log, "slot": log["x"]})
    encoder, _ = fitted(write(tmp_path / "a.ffm", "0 0:1:1\n1 0:2:1\n"))
    with pytest.warns(UserWarning, match="not used: 'field3'"):
        grown(encoder, write(tmp_path / "b.ffm", "0 0:1:1 3:5:1\n"))
