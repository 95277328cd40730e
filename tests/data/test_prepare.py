import random

import numpy as np
import pytest
import torch
from data_helpers import assert_same_rows, fitted, shop_log, write_csv

from iofm_ext.data import EncodeSettings, RowCache, Rows, hold_out, prepare, synthetic
from iofm_ext.data.read.source import Request


def test_held_out_rows_are_unseen_seeded_and_stratified():
    log = {"x": [f"v{n}" for n in range(200)], "y": [1] * 20 + [0] * 180}
    settings = EncodeSettings(columns={"x": "category"}, min_count=1)
    encoder, train, valid = prepare(log, settings)
    assert (len(train), len(valid), valid.labels.sum()) == (180, 20, 2)
    assert encoder.field_dims == [181] and (valid.ids == 0).all() and (train.ids > 0).all()
    assert prepare(log, settings)[0].describe() == encoder.describe()
    assert prepare(log, settings, seed=1)[0].describe() != encoder.describe()


def test_what_is_held_out(monkeypatch):
    assert prepare(shop_log(20))[2] is None
    _, train, valid = prepare(shop_log(), valid=shop_log(7))
    assert (len(train), len(valid)) == (120, 7)
    monkeypatch.setattr(hold_out, "MOST_HELD_OUT", 20)
    assert len(prepare(shop_log(1000))[2]) == 20


def test_a_column_may_start_late(monkeypatch):
    monkeypatch.setattr(Request, "block_rows", lambda self, width: 40)
    log = {"x": [None] * 80 + [0.5, 1.5] * 20, "z": ["a"] * 120, "y": [0] * 100 + [1] * 20}
    encoder, rows = fitted(log)
    assert encoder.fields[0].kind == "bins" and rows.labels.sum() == 20


def test_the_cache_holds_the_same_rows_as_memory(tmp_path):
    logs = [{**shop_log(), "genres": ["A|B", "B"] * 60}, shop_log(seed=1), shop_log(seed=2)]
    paths = [write_csv(tmp_path / f"{n}.csv", log) for n, log in enumerate(logs)]
    settings = EncodeSettings(group="user_id")
    _, train, valid = prepare(paths, settings)
    _, cache, cached_valid = prepare(paths, settings, cache=tmp_path / "cache")
    assert len(cache) == len(train)
    assert_same_rows(cached_valid, valid)
    rng = random.Random(0)
    for _ in range(30):
        start, stop = sorted(rng.choices(range(len(train) + 1), k=2))
        assert_same_rows(cache.read(start, stop), train.take(slice(start, stop)))
    with pytest.raises(IndexError):
        cache.read(0, len(cache) + 1)
    assert not list((tmp_path / "cache").iterdir())


def test_rows_with_and_without_values_join(tmp_path):
    ones = Rows(torch.tensor([[1, -1]], dtype=torch.int32))
    wide = Rows(torch.tensor([[1, 2, 3]], dtype=torch.int32), torch.full((1, 3), 0.5), (2, 1))
    cache = RowCache(tmp_path)
    cache.append(ones)
    cache.append(wide)
    ids, values = cache.read(0, 2).inputs()
    assert ids.tolist() == [[[1, -1], [-1, -1]], [[1, 2], [3, -1]]]
    assert values.tolist() == [[[1, 0], [0, 0]], [[0.5, 0.5], [0.5, 0]]]
    with pytest.raises(ValueError, match="labels must be"):
        Rows(ones.ids, labels=torch.zeros(2))


def test_the_generated_log_has_its_planted_interaction(tmp_path):
    log = synthetic.click_log(4000)
    match = (log["genre"] == "games") & (log["device"] == "tablet")
    assert log["click"][match].mean() > log["click"][log["genre"] == "games"].mean() + 0.2
    synthetic.write_click_log(tmp_path / "log.csv", 4000)
    assert_same_rows(fitted(tmp_path / "log.csv")[1], fitted(log)[1])
    assert not np.array_equal(synthetic.click_log(4000, seed=1)["user"], log["user"])


@pytest.mark.parametrize("first", [0, 1])
def test_growing_on_the_same_data_holds_out_the_same_rows(first):
    log = {"x": list(range(50)) * 4, "y": [first] * 70 + [1 - first] * 130}
    encoder, _, valid = prepare(log)
    assert_same_rows(prepare(log, encoder=encoder)[2], valid)
