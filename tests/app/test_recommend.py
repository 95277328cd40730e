"""Recommending from a log of positives."""

import io
import json
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from app_support import iofm, refusal, written
from sklearn.base import clone
from sklearn.metrics import ndcg_score, recall_score

import iofm_ext
from iofm_ext import Classifier, Recommender, job
from iofm_ext.training.checkpoint import Checkpoint
from iofm_ext.training.softmax import SampledSoftmax, inclusion
from iofm_ext.training.towers import RECOMMENDING

QUICK = {"epochs": 6, "embed_dim": 8, "batch_size": 128, "learning_rate": 0.05, "refit": False}
BRIEF = QUICK | {"epochs": 1}
FLAGS = ["--task", "recommend", "--user", "user", "--item", "item", "--epochs", 1, "--quiet"]
ITEMS = pd.DataFrame({"item": range(84), "genre": [f"g{n % 4}" for n in range(84)]})


def plays(users=range(100), each=10, seed=0, start=0):
    """Users keep to the genre `user % 4`. Items below 40 are for the day; 80 to 83 never occur."""
    random = np.random.default_rng(seed)
    rows = [
        (user, 4 * n + user % 4, start + step, "day" if n < 10 else "night")
        for user in users
        for step, n in enumerate(random.permutation(20)[:each])
    ]
    return pd.DataFrame(rows, columns=["user", "item", "time", "light"])


LOG = plays(each=12)
PAST, LATER = LOG[LOG["time"] < 10], LOG[LOG["time"] >= 10]


@pytest.fixture(scope="module", params=["fm", "iofm"])
def model(request):
    return Recommender(request.param, time="time", negatives=32, **QUICK).fit(PAST, items=ITEMS)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("recommender") / "model"
    model.save(path)
    return path


def best(model, *users, **how):
    return pd.DataFrame(model.recommend(*users, **how))


def pairs(frame):
    return set(zip(frame["user"], frame["item"], strict=True))


def table(*words):
    return pd.read_csv(io.StringIO(iofm(*words).out), dtype=str, keep_default_na=False)


def decided(log, items=None, **options):
    roles = {"task": "recommend", "user": "user", "item": "item"}
    return job.decide(log, roles | options, items=items)


def test_it_learns_taste_and_leaves_out_all_that_was_seen(model):
    found = best(model, range(100), top=5)
    assert list(found) == ["user", "rank", "item", "score"]
    assert found["user"].tolist() == np.repeat(range(100), 5).tolist()
    assert (found["item"] % 4 == found["user"] % 4).mean() > 0.95
    assert not pairs(found) & pairs(PAST)  # nor the rows that were held out
    assert pairs(best(model, range(100), include_seen=True)) & pairs(PAST)
    metrics = model.evaluate(LATER)
    assert metrics["ndcg"] > 3 * metrics["popularity_ndcg"] and model.history_.monitor == "ndcg"


@pytest.mark.parametrize("user", [3, "stranger"])
def test_context_steers_known_and_new_users(model, user):
    day, night = (best(model, {"user": user, "light": x}, top=4)["item"] for x in ("day", "night"))
    assert (day < 40).mean() > 0.7 and (night >= 40).mean() > 0.7


def test_a_new_user_gets_what_is_popular():
    log = pd.concat([PAST, pd.DataFrame({"user": range(100), "item": 500})])[["user", "item"]]
    assert best(Recommender(**QUICK).fit(log), "stranger")["item"][0] == 500


def test_a_new_item_is_recommended_by_its_features(model):
    found = best(model, range(8), top=1, allowed=[80, 81, 82, 83])
    assert found["item"].tolist() == [80, 81, 82, 83] * 2


@pytest.mark.parametrize("name", RECOMMENDING)
def test_scores_are_the_whole_models_and_explain_adds_up_to_them(name):
    items = ITEMS.assign(tags=[f"t{n % 3}|u{n % 5}" for n in range(84)])
    options = BRIEF | {"time": "time", "columns": {"tags": "multi"}}
    model = Recommender(name, **options).fit(PAST, items=items)
    for user in ({"user": "stranger"}, {"user": 5, "light": "day"}):
        found = best(model, user, top=1000, include_seen=True)
        assert len(found) == len(ITEMS) and found["score"].is_monotonic_decreasing
        rows = found[["item"]].assign(**user)
        explanation = model.explain(rows)
        np.testing.assert_allclose(explanation.score, found["score"], atol=1e-4)
        np.testing.assert_allclose(model.predict(rows), found["score"], atol=1e-4)
    terms = {term.fields: term for term in explanation.terms(0)}
    assert (terms["genre", "(history)"].attention is None) == (name == "fm")
    assert explanation.strengths().shape == (6, 6)
    whole = model.model_(*explanation.rows.inputs()).detach().numpy()
    whole += model.predictor_.catalogue.prior[explanation.rows.ids[:, 1]]
    assert np.ptp(whole - found["score"]) < 1e-4


@pytest.mark.parametrize("name", ["iofm", "iofm-i", "ifm", "afm"])
def test_the_first_stage_is_the_model_with_even_attention(name):
    made = decided(PAST, items=ITEMS, model=name, init_std=0.3, embed_dim=8, field_dropout=0)
    (encoder, rows, _, positives), plan = made.split, made.plan
    model = plan.build(encoder)
    torch.nn.init.zeros_(model.interaction.projection)
    softmax = SampledSoftmax(model, encoder, rows, positives, plan)
    draw = softmax.draw(next(softmax.feed(plan).batches()))
    first, whole = softmax.margins_by_stage(draw)
    torch.testing.assert_close(whole, first, atol=1e-4, rtol=0)


def test_a_shortlist_is_rescored_and_its_recall_is_reported():
    model = Recommender("iofm", temperature=0.1, **BRIEF).fit(PAST[["user", "item"]])
    later = LATER[["user", "item"]]
    exact, short = (best(model, range(100), top=3, shortlist=size) for size in (84, 3))
    np.testing.assert_allclose(model.predict(short[["user", "item"]]), short["score"], atol=1e-4)
    recall = len(pairs(exact) & pairs(short)) / len(exact)
    assert 0.2 < recall < 1 and not pairs(short) & pairs(PAST)
    assert model.evaluate(later, 3, shortlist=3)["first_stage_recall"] == pytest.approx(recall)
    assert model.evaluate(later, 3)["first_stage_recall"] == 1
    assert len(best(model, 0, top=20, shortlist=3)) == 20


def test_metrics_agree_with_scikit_learn(model):
    # With repeated rows, items that were seen, and two that the catalogue lacks.
    lacking = pd.DataFrame({"user": [0, 0], "item": [84, 85]})
    later = pd.concat([LATER, LATER[:30], PAST[:30], lacking])[["user", "item"]]
    found, truth, scores = best(model, range(100), top=84), *np.zeros((2, 100, 86))
    scores[found["user"], found["item"]] = 100 - found["rank"]
    truth[tuple(np.array(list(pairs(later) - pairs(PAST))).T)] = 1
    metrics = model.evaluate(later, top=3)
    assert metrics["ndcg"] == pytest.approx(ndcg_score(truth, scores, k=3))
    assert metrics["recall"] == pytest.approx(recall_score(truth, scores >= 97, average="samples"))
    assert metrics["hit_rate"] == pytest.approx((truth * (scores >= 97)).any(1).mean())
    assert (metrics["top"], metrics["lists"]) == (3, 100)


def drawn_histories(log, **options):
    """Each row's history, as the training step draws it."""
    made = decided(log, hold_out=0, field_dropout=0, unknown_rate=0, **options)
    (encoder, rows, _, positives), plan = made.split, made.plan
    model = plan.build(encoder)
    softmax = SampledSoftmax(model, encoder, rows, positives, plan)
    batch = next(softmax.feed(plan).batches())._replace(ids=torch.arange(len(log))[:, None])
    slots, values = (part[:, 1:] for part in softmax.draw(batch).queries)
    ids = slots - model.fields.offsets[1]
    return [
        [int(encoder.feature_name(1, id)) for id in line[used > 0].tolist()]
        for line, used in zip(ids, values, strict=True)
    ]


def test_no_later_row_reaches_a_history():
    log = plays(range(6))[["user", "item", "time"]].sample(frac=1, random_state=0)
    log["time"] //= 2  # a row of the same moment is not earlier
    for row, history in zip(log.itertuples(), drawn_histories(log, time="time"), strict=True):
        earlier = log[(log["user"] == row.user) & (log["time"] < row.time)].set_index("item")
        assert sorted(history) == sorted(earlier.index)
        assert earlier["time"][history].is_monotonic_decreasing


def test_without_times_a_history_never_holds_its_own_item():
    log = pd.concat([plays(range(6))[["user", "item"]]] * 2)
    for row, history in zip(log.itertuples(), drawn_histories(log), strict=True):
        assert sorted(history) == sorted(set(log["item"][log["user"] == row.user]) - {row.item})


def test_validation_holds_out_the_latest_items_of_each_user():
    encoder, _, valid, positives = decided(PAST, time="time", hold_out=0.2).split
    held = {tuple(int(encoder.feature_name(n, ids[n])) for n in (0, 1)) for ids in valid.ids}
    assert held == pairs(PAST[PAST["time"] >= 8]) and positives.catalogue.times.max() == 7


def test_chances_of_negatives_add_up_and_none_passes_one():
    np.testing.assert_allclose(inclusion(np.array([1.0, 100, 2, 1]), 2), [0.25, 1, 0.5, 0.25])
    np.testing.assert_allclose(inclusion(np.array([1.0, 100, 2]), 3), 1)


def test_play_counts_weigh_rows():
    log = PAST[["user", "item"]].assign(plays=np.where(PAST["item"] < 40, 1000, 1))
    found = best(Recommender(weight="plays", **QUICK).fit(log), range(100), top=2)
    assert (found["item"] < 40).mean() > 0.9


def test_a_saved_or_copied_model_recommends_the_same(model, saved):
    for other in (iofm_ext.load(saved), pickle.loads(pickle.dumps(model))):
        pd.testing.assert_frame_equal(best(other, [7, 1, 7]), best(model, [7, 1, 7]))
    assert clone(iofm_ext.load(saved)).get_params()["time"] == "time"


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", ["fm", "iofm"])
def test_a_seed_decides_the_run(name, sparse):
    options = BRIEF | {"model": name, "refit": True, "sparse": sparse}
    one, other = (best(Recommender(**options).fit(PAST[["user", "item"]]), 0) for _ in range(2))
    pd.testing.assert_frame_equal(one, other)


def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, monkeypatch):
    options = QUICK | {"epochs": 2, "task": "recommend", "user": "user", "item": "item"}
    made = partial(job.decide, PAST, options, checkpoint=tmp_path / "checkpoint")
    monkeypatch.setattr(Checkpoint, "is_due", lambda *_: True)

    def interrupt(check):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        job.run(made(), on_check=interrupt)
    checks = []
    resumed = job.run(made(resume=True), on_check=checks.append)
    assert [check.epoch for check in checks] == [2]
    assert resumed.history.checks[-1].train_loss == job.run(made()).history.checks[-1].train_loss


def test_a_newer_log_must_have_the_same_roles(saved):
    with pytest.raises(ValueError, match="earlier model's user is 'user', not 'light'"):
        iofm_ext.load(saved).set_params(user="light").partial_fit(LATER)
    with pytest.raises(ValueError, match="earlier log had no times"):
        Recommender(**BRIEF).fit(PAST).set_params(time="time").partial_fit(LATER)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_newer_log_trains_further(saved, sparse):
    newer = pd.concat([LATER, plays(range(100, 108), start=20)])
    newer.loc[newer["time"] == 29, "item"] = 900
    with pytest.warns(UserWarning, match="no features, such as '900'"):
        model = iofm_ext.load(saved).set_params(epochs=2, sparse=sparse).partial_fit(newer)
    found = best(model, range(108), top=4)
    assert (found["item"] % 4 == found["user"] % 4).mean() > 0.9
    assert not pairs(found) & (pairs(PAST) | pairs(newer))
    assert len(best(model, 0, allowed=[900])) == 1
    assert best(model, 1, top=1, allowed=[80, 81, 82])["item"][0] == 81  # features are kept


def test_the_commands_write_ids_as_they_were_written(tmp_path):
    names = {0: "007", 1: "7", 2: "=1+1", 3: "a,b"}
    log = pd.DataFrame({"user": ["01", "01", "1", "1", "all", "all", "all", "all", "all"]})
    log["item"] = [names[n] for n in (0, 1, 2, 3, 0, 1, 2, 3, 3)]
    model, users = tmp_path / "model", pd.DataFrame({"user": ["1", "all", "01", "new"]})
    iofm("train", written(log, tmp_path / "log.csv"), *FLAGS, "--out", model)
    found = table("recommend", model, written(users, tmp_path / "users.csv"), "--top", 99)
    assert list(found) == ["user", "rank", "item", "score"]
    assert found.groupby("user")["item"].agg(set).to_dict() == {
        "1": {"007", "7"},
        "01": {"'=1+1", "a,b"},
        "new": {"007", "7", "'=1+1", "a,b"},
    }


def test_the_commands_agree_with_python(model, saved, tmp_path):
    users, out = written({"user": [4, 9]}, tmp_path / "users.csv"), tmp_path / "best.csv"
    allowed = written({"item": [0, 1, 80, 81, 999]}, tmp_path / "allowed.csv")
    with pytest.warns(match="1 of the allowed items"):
        expected = best(model, users, allowed=allowed, include_seen=True)
    written({"item": [0, 1, 80, 81]}, allowed)
    iofm("recommend", saved, users, "--include-seen", "--allowed", allowed, "--out", out)
    pd.testing.assert_frame_equal(pd.read_csv(out, dtype={"user": str}), expected)
    np.testing.assert_allclose(
        table("predict", saved, out)["score"].astype(float), expected["score"], atol=1e-4
    )
    terms = table("explain", saved, out).astype({"row": int, "contribution": float})
    np.testing.assert_allclose(
        terms.groupby("row")["contribution"].sum(), expected["score"], atol=1e-4
    )
    later = written(LATER, tmp_path / "later.csv")
    assert json.loads(iofm("evaluate", saved, later, "--json", "--top", 5).out) == model.evaluate(
        LATER, 5
    )
    assert "(history)" in iofm("info", saved).out
    iofm(
        "train",
        later,
        "--continue-from",
        saved,
        "--items",
        written(ITEMS, allowed),
        "--epochs",
        1,
        "--out",
        tmp_path / "further",
    )
    assert not pairs(best(iofm_ext.load(tmp_path / "further"), range(100))) & pairs(LOG)


def test_an_item_that_the_table_lacks_has_no_features():
    with pytest.warns(UserWarning, match="40 of the log's 80 items have no features"):
        model = Recommender(**BRIEF).fit(PAST.merge(ITEMS), items=ITEMS[40:])
    assert len(catalogue_of(model)) == 84


@pytest.mark.parametrize(
    ("log", "items", "flags", "complaint"),
    [
        (
            PAST,
            pd.concat([ITEMS, ITEMS[5:6]]),
            [],
            "row 85, column 'item': the item '5' is listed twice",
        ),
        (
            PAST,
            ITEMS.replace({"item": {2: None}}),
            [],
            "row 3, column 'item': the value is missing",
        ),
        (PAST, ITEMS[["genre"]], [], "has no column 'item' for the item"),
        (PAST.replace({"user": {0: None}}), None, [], "row 1, column 'user': the value is missing"),
        (PAST.replace({"time": {1: None}}), None, ["--time", "time"], "row 2, column 'time'"),
        (PAST, None, ["--user", "item"], "must be different columns"),
        (PAST, None, ["--model", "deepiofm"], "iofm-ns, not deepiofm"),
        (PAST, None, ["--label", "light"], "label does not apply to recommend"),
        (PAST, None, ["--max-categories", 50], "more ids than max_categories"),
        (PAST[:0], None, [], "no rows"),
    ],
)
def test_bad_training_input_is_refused(log, items, flags, complaint, tmp_path):
    if items is not None:
        flags = ["--items", written(items, tmp_path / "items.csv")]
    log = written(log, tmp_path / "log.csv")
    assert complaint in refusal("train", log, *FLAGS, *flags, "--out", tmp_path / "model")


def test_bad_use_is_refused(saved, tmp_path):
    past = written(PAST, tmp_path / "past.csv")
    assert "no column 'user'" in refusal("recommend", saved, written(ITEMS, tmp_path / "items.csv"))
    assert "top must be" in refusal("recommend", saved, past, "--top", 0)
    assert "shortlist must be" in refusal("recommend", saved, past, "--shortlist", 0)
    assert "new to its user" in refusal("evaluate", saved, past)
    assert "cannot be exported" in refusal("export", saved, "--out", tmp_path / "graph")
    with pytest.raises(ValueError, match=r"only one class.*--task recommend"):
        Classifier().fit(PAST, np.ones(len(PAST)))


def catalogue_of(model):
    return model.recommend(["stranger"], top=999)["item"].tolist()


def test_a_retyped_table_of_items_finds_the_logs_items():
    padded = PAST.assign(item=PAST["item"].map("{:04}".format))
    model = Recommender(**BRIEF).fit(padded, items=ITEMS)
    assert len(catalogue_of(model)) == len(ITEMS)
    terms = model.explain({"user": [0], "item": ["0007"]}).terms(0)
    assert any("genre" in term.fields for term in terms)


def test_two_spellings_in_the_table_of_items_are_two_items():
    items = pd.concat([ITEMS.astype(str), pd.DataFrame({"item": ["007"], "genre": ["g1"]})])
    assert len(catalogue_of(Recommender(**BRIEF).fit(PAST, items=items))) == len(ITEMS) + 1


def test_ids_of_64_bits_come_back_whole():
    hashes = np.random.default_rng(0).integers(2**64, size=100, dtype=np.uint64)
    log = pd.DataFrame({"user": hashes[PAST["user"]], "item": PAST["item"] + 2**62})
    found = Recommender(**BRIEF).fit(log).recommend(hashes, top=1)
    assert found["user"].tolist() == hashes.tolist()
    assert found["item"].dtype == np.int64 and np.isin(found["item"], log["item"]).all()


@pytest.mark.parametrize(
    "changed",
    [(PAST, ITEMS.assign(genre=np.roll(ITEMS["genre"], 1))), (PAST.assign(time=0), ITEMS)],
    ids=["features", "times"],
)
def test_resuming_refuses_other_features_or_times(tmp_path, changed):
    def run(log, items):
        options = BRIEF | {"task": "recommend", "user": "user", "item": "item", "time": "time"}
        options["hold_out"] = 0
        job.run(job.decide(log, options, items=items, checkpoint=tmp_path / "c", resume=True))

    run(PAST, ITEMS)
    with pytest.raises(ValueError, match="item features and histories"):
        run(*changed)


def test_items_that_have_gone_out_of_fashion_are_not_recommended(tmp_path):
    random, time = np.random.default_rng(0), np.arange(6000)
    items = (time / 12 - random.exponential(15, len(time))).astype(int)
    news = pd.DataFrame(
        {"user": random.integers(1000, size=len(time)), "item": items, "time": time}
    )
    Recommender(time="time", **BRIEF).fit(news[:5800]).save(tmp_path / "model")
    model = iofm_ext.load(tmp_path / "model")
    assert (best(model, range(50))["item"] > 400).mean() > 0.9
    assert (best(model.partial_fit(news[5800:]), range(50))["item"] > 400).mean() > 0.9
