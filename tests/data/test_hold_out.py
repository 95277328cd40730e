"""The held-out rows fit the data. Each row's weight is its number, which shows where it went."""

import numpy as np
import pandas as pd
import pytest
from data_helpers import write, write_csv

from iofm_ext.data import EncodeSettings, hold_out, prepare
from iofm_ext.data.read.source import Request

ROWS = np.arange(1000)


def held(log, seed=0, cache=None, encoder=None, format1=False, **settings):
    log = {"x": ["a", "b"] * 500, "y": ROWS % 3 == 0, "n": ROWS, **log}
    settings = EncodeSettings(weight="n", **settings)
    valid = prepare(log, settings, seed=seed, cache=cache, encoder=encoder, format1=format1)[2]
    return np.isin(ROWS, valid.weights.numpy())


@pytest.fixture(params=[3, 1000])
def any_blocks(request, monkeypatch):
    monkeypatch.setattr(Request, "block_rows", lambda self, width: request.param)


@pytest.mark.parametrize("common, rare", [(0, 1), (1, -1), (1, 2), ("no", "yes")])
@pytest.mark.parametrize("at", [(0, 999), (998, 999)])
def test_a_class_of_two_rows_is_on_both_sides(any_blocks, common, rare, at):
    found = held({"y": [rare if n in at else common for n in ROWS]})
    assert found.sum() == 101 and found[list(at)].sum() == 1


def test_many_small_files(tmp_path):
    for n in range(40):
        write_csv(tmp_path / f"{n}.csv", {"x": "abab", "y": [0, 0, 0, int(n % 4 == 0)]})
    _, train, valid = prepare(tmp_path, EncodeSettings(label="y"))
    assert (len(train), len(valid), valid.labels.sum()) == (144, 16, 1)


def test_groups_stay_whole(any_blocks):
    groups = np.where(ROWS < 400, -1, ROWS % 60)  # one is far too large to hold out
    found = held({"g": groups}, group="g")
    assert found.sum() == 100 and not set(groups[found]) & set(groups[~found])
    assert (held({"g": groups}, 1, group="g") != found).any()


@pytest.mark.parametrize("seed", range(5))
def test_a_class_of_two_groups_is_on_both_sides(seed):
    found = held({"g": ROWS // 5, "y": np.isin(ROWS, (7, 8, 900))}, seed, group="g")
    assert found[7] == found[8] != found[900] and np.ptp(found.reshape(-1, 5) * 1, 1).max() == 0


def test_too_few_groups_are_split():
    assert held({"g": ROWS % 2}, group="g").reshape(-1, 2).sum(0).min() > 30


def test_libsvms_queries_stay_whole(tmp_path):
    path = write(tmp_path / "a.svm", "".join(f"{n % 2} qid:{n // 4} 1:1\n" for n in range(200)))
    _, train, valid = prepare(path, cache=tmp_path)
    assert len(valid) == 20 and len(valid.groups.unique()) == 5 and len(train) == 180


@pytest.mark.parametrize(
    "spell",
    [
        lambda moments: moments,
        lambda moments: moments.strftime("%d/%m/%Y %H:%M"),
        lambda moments: moments.strftime("%y%m%d%H").astype(int),
        lambda moments: (moments - moments.min()).total_seconds() / 7,
    ],
)
@pytest.mark.parametrize("cached", [False, True])
def test_the_latest_rows_in_any_order_and_spelling(tmp_path, monkeypatch, spell, cached):
    monkeypatch.setattr(Request, "block_rows", lambda self, width: 150)
    monkeypatch.setattr(hold_out, "MOST_HELD_OUT", 100)
    hours = np.random.default_rng(0).permutation(1000)
    log = {"hour": spell(pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h"))}
    assert (held(log, cache=tmp_path if cached else None, time="hour") == (hours >= 900)).all()


def test_a_day_stays_whole_unless_it_is_most_of_the_rows():
    assert (held({"t": ROWS // 250}, time="t") == (ROWS >= 750)).all()
    found = held({"t": (ROWS >= 200) * 1}, time="t")
    assert found.sum() == 100 and not found[:200].any()
    assert held({"t": ROWS * 0}, time="t").sum() == 100


def test_the_boundary_moves_for_a_rare_class():
    for rare, first in [((5, 700), 700), ((950, 980), 951), ((5, 10), 900), ((700,), 900)]:
        assert (held({"t": ROWS, "y": np.isin(ROWS, rare)}, time="t") == (first <= ROWS)).all()


def test_rows_without_a_time_train():
    found = held({"t": np.where(ROWS < 950, ROWS, np.nan)}, time="t")
    assert (found == ((ROWS >= 850) & (ROWS < 950))).all()
    for name, cause in [("x", "'x' holds no dates or numbers"), ("typo", "no column 'typo'")]:
        with pytest.raises(ValueError, match=cause):
            held({}, time=name)


def test_a_time_may_be_named_when_growing():
    log = {"x": ["a"] * 1000, "y": ROWS % 2, "n": ROWS, "t": -ROWS}
    encoder = prepare(log, EncodeSettings(weight="n"))[0]
    assert (held(log, encoder=encoder, time="t") == (ROWS < 100)).all()


def test_large_blocks_are_drawn_as_checkpoints_of_format_one_had_them(monkeypatch):
    monkeypatch.setattr(Request, "block_rows", lambda self, width: 500)
    labels, random, expected = ROWS % 3 == 0, np.random.default_rng(0), []
    for block in ROWS.reshape(2, -1):
        for rows in (block[(labels[block] == labels[block[0]]) == same] for same in (True, False)):
            expected += random.choice(rows, round(len(rows) / 10), replace=False).tolist()
    assert np.flatnonzero(held({}, format1=True)).tolist() == sorted(expected)
