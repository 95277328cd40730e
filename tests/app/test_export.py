"""`iofm export`: plain onnxruntime gives the scores of `predict`, from raw cells."""

import json
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from app_support import QUICK, iofm, log, predict, refusal, train, written

from iofm_ext import Classifier, Regressor
from iofm_ext.data.cells.dates import calendar_parts
from iofm_ext.data.cells.numbers import Normalised
from iofm_ext.data.encode.coders import Coder
from iofm_ext.data.spelling import ROUNDED_BELOW, rounded
from iofm_ext.graph import CellGraph
from iofm_ext.graph.builder import model_of
from iofm_ext.models import Model

FIXTURES = Path(__file__).parent / "fixtures"
STATED = {"hashed": "hash", "serial": "hash", "size": "value", "price": "bins"}
STATED |= {"age": "knots", "item": "category", "seen": "history:item"}


def every_kind(rows=400, seed=0):
    random = np.random.default_rng(seed)

    def pick(*cells):
        return [cells[n] for n in random.integers(len(cells), size=rows)]

    def gaps(cells):
        return pd.Series(cells).mask(random.random(rows) < 0.1)

    items = random.integers(20 + 10 * seed, size=(rows, 3))
    return pd.DataFrame(
        {
            "score": pick("mobile", "écran", "NA", "", f"new{seed}"),
            "tags": [["a", "b", "c", f"d{seed}"][n:] for n in random.integers(5, size=rows)],
            "hashed": gaps([f"{n:x} 東" for n in random.integers(2**40, size=rows)]),
            "serial": 2**60 + random.integers(50, size=rows),
            "count": gaps(random.geometric(0.02, rows)),
            "code": pick("007", "7", "8", "1.10", "1.1"),
            "price": gaps(random.lognormal(size=rows).round(2)),
            "age": [pick("?", "")[0] if n < 20 else str(n) for n in random.uniform(10, 70, rows)],
            "height": gaps(random.normal(size=rows)),
            "size": gaps(random.normal(5, 2, rows)),
            "when": gaps(pd.to_datetime(random.integers(-(10**8), 2 * 10**9, rows), unit="s")),
            "hour": 14102100 + 100 * items[:, 1] % 900 + items[:, 2] % 24,
            "item": items[:, 0],
            "seen": [row[: row[0] % 4].tolist() for row in items],
            "vector": list(random.normal(size=(rows, 3))),
            "member": pick(True, False),
        }
    )


def feed_of(frame, session):
    """What a caller makes of a frame, given only the file's metadata."""
    feed = {}
    for name, given in json.loads(session.get_modelmeta().custom_metadata_map["inputs"]).items():
        cells = frame[name]
        if given["holds"].startswith("date") and cells.dtype.kind not in "if":
            cells = (pd.to_datetime(cells) - pd.Timestamp(0)).dt.total_seconds()
        if given["shape"][1:]:
            cells = pd.DataFrame([dict(enumerate(cell)) for cell in cells], dtype=object)
        cells = cells.astype(object).where(cells.notna(), given["missing"]).to_numpy()
        feed[name] = cells.astype({"string": str, "float": np.float32}.get(given["type"], float))
    return feed


def served(frame, path):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, feed_of(frame, session))[0]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "m.onnx"
    options = {"columns": STATED, "hash_buckets": 50, "init_std": 0.3, "shrink": False}
    fitted = Classifier(**QUICK, **options).fit(every_kind(), np.arange(400) % 3 == 0)
    fitted.export(path)
    return fitted, path


@pytest.mark.parametrize("rows", [slice(0, 300), slice(7, 8)])
def test_every_kind_of_column_scores_as_in_predict(exported, rows):
    fitted, path = exported
    new = every_kind(seed=1)[rows]
    assert served(new, path) == pytest.approx(fitted.predict_proba(new)[:, 1], abs=1e-5)


def test_the_file_is_standard_and_names_its_inputs(exported):
    model = onnx.load(exported[1])
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {"", "ai.onnx.ml"}
    assert [output.name for output in model.graph.output] == ["score_", "raw_score"]
    assert [file.name for file in exported[1].parent.iterdir()] == ["m.onnx"]
    inputs = onnxruntime.InferenceSession(exported[1]).get_inputs()
    assert [given.name for given in inputs] == list(every_kind())
    texts = [given.name for given in inputs if given.type == "tensor(string)"]
    assert texts == ["score", "tags", "hashed", "serial", "code", "age", "member"]


def test_empty_lists_need_no_padding(exported):
    fitted, path = exported
    new = every_kind(3).assign(tags=[[]] * 3, seen=[[]] * 3)
    assert served(new, path) == pytest.approx(fitted.predict_proba(new)[:, 1], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "cell"),
    [("price", np.inf), ("size", -np.inf), ("age", "1,5"), ("age", "12 kg"), ("hour", 14133100)],
)
def test_a_cell_that_cannot_be_read_gives_its_row_nan(exported, name, cell):
    new = every_kind(3)
    new.loc[1, name] = cell
    assert np.isnan(served(new, exported[1])).tolist() == [False, True, False]


@pytest.mark.parametrize("name", ["lr", "ffm", "afm", "pnn", "fm-dnn"])
def test_other_models_keep_the_digits_of_large_labels(name, tmp_path):
    rows = log()
    labels = 1e9 + rows.pop("click")
    fitted = Regressor(name, epochs=1, shrink=False).fit(rows, labels)
    fitted.export(tmp_path / "m")
    assert served(rows, tmp_path / "m") == pytest.approx(fitted.predict(rows), abs=1e-5, rel=0)


def test_a_vocabulary_that_filled_up_hashes_new_values(tmp_path):
    def day(first):
        ids = first + np.arange(200) % 8
        return written({"user": ids, "click": ids % 2}, tmp_path / f"{first}.csv")

    train(day(0), tmp_path / "old", "--max-categories", 10, "--hash-buckets", 7)
    model = train(day(8), tmp_path / "m", "--continue-from", tmp_path / "old")
    iofm("export", model)
    assert len(set(found := served(pd.read_csv(day(12)), f"{model}.onnx"))) > 1
    assert found == pytest.approx(predict(model, day(12)), abs=1e-5)


@pytest.mark.parametrize("name", ["format-1", "format-1/continued", "format-1/regression"])
def test_format_1(name, tmp_path):
    model = FIXTURES / f"{name}.model"
    file = FIXTURES / ("format-1/rows.csv" if "/" in name else "format-1.csv")
    iofm("export", model, "--out", tmp_path / "m")
    session = onnxruntime.InferenceSession(tmp_path / "m")
    rows = pd.read_csv(
        file, dtype={i.name: str for i in session.get_inputs() if "string" in i.type}
    )
    for column in (given.name for given in session.get_inputs() if given.shape[1:]):
        rows[column] = rows[column].fillna("").str.split("|")
    assert served(rows, tmp_path / "m") == pytest.approx(predict(model, file), abs=1e-5)


@pytest.mark.parametrize(
    ("line", "model"),
    [("{a}:1 {b}:1 {c}:1", "iofm"), ("0:{a}:{v} 2:{b}:1 2:{c}:1", "ffm"), ("{any}", "afm")],
)
def test_libfm_lines(line, model, tmp_path):
    def lines(seed):
        random = np.random.default_rng(seed)
        for a, b, c in random.integers(8 + 2 * seed, size=(200, 3)):
            some = " ".join(f"{n}:2" for n in random.choice(40 + seed, 1 + a % 4, replace=False))
            yield line.format(a=a, b=10 + b, c=20 + c, v=b / 2, any=some)

    for seed in (0, 1):
        text = "".join(f"{n % 2} {entries}\n" for n, entries in enumerate(lines(seed)))
        (tmp_path / f"{seed}.libfm").write_text(text)
    iofm("train", tmp_path / "0.libfm", "--model", model, "--out", tmp_path / "m", "--no-shrink")
    iofm("export", tmp_path / "m")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    found = []
    for entries in lines(1):
        parts = np.array([entry.split(":") for entry in entries.split()], float).T[:, None]
        arrays = [*parts[:-1].astype(np.int64), parts[-1].astype(np.float32)]
        names = [given.name for given in session.get_inputs()]
        found += session.run(["score"], dict(zip(names, arrays, strict=True)))
    expected = predict(tmp_path / "m", tmp_path / "1.libfm")
    assert np.concatenate(found) == pytest.approx(expected, abs=1e-5)


def test_a_column_that_has_no_way_is_named(tmp_path):
    days = pd.date_range("2024-01-01", periods=100)
    file = written({"day": days, "click": np.arange(100) % 2}, tmp_path / "rows.csv")
    complaint = refusal("export", train(file, tmp_path / "m", "--max-categories", 3))
    assert "'day'" in complaint and "--encoded" in complaint
    assert not (tmp_path / "m.onnx").exists()


def test_a_graph_that_scores_otherwise_is_not_written(saved, tmp_path, monkeypatch):
    emit = Coder.emit

    def without_unknowns(coder, graph):
        return [graph.field(ids.unless(ids.equals(0), 1)) for ids, *_ in emit(coder, graph)]

    monkeypatch.setattr(Coder, "emit", without_unknowns)
    assert "nothing was written" in refusal("export", saved, "--out", tmp_path / "m")
    assert not list(tmp_path.iterdir())


def run(build, cells):
    """What `build(graph, input)` makes of some cells."""
    graph = CellGraph(ROUNDED_BELOW)
    outputs = build(graph, graph.input("x", object if cells.dtype == object else np.float64, ""))
    graph.checked(graph.constant(0.0))
    model = model_of(graph.finished(outputs), {})
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": cells})


def test_the_hash_is_crc32_of_any_text():
    texts = ["", "a", "ab", "ab\0", "\x7f\x01", "ÿ東🙂\U0010ffff", "x" * 300, "ab"]
    (found,) = run(
        lambda graph, x: {"y": graph.bucket(x, x.equals(x), 2**32)}, np.array(texts, object)
    )
    assert found.tolist() == [zlib.crc32(text.encode()) for text in texts]


def test_calendar_parts_of_seconds_milliseconds_and_digits():
    seconds = np.append(np.arange(-4e9, 5e9, 86_399), [np.nan, 253_402_300_799])
    expected = calendar_parts(np.append(seconds, [1.7e9, 1_709_164_800]))
    names = ["year", "month", "day", "weekday", "hour"]
    numbers = np.append(seconds, [1.7e12, 20240229])
    found = run(lambda g, x: g.calendar_parts(x, None, numeric=False), numbers)
    np.testing.assert_array_equal(found, [expected[name] for name in names])


def test_dates_that_training_saw_as_numbers_are_read_as_in_predict(tmp_path):
    random = np.random.default_rng(0)
    seconds = random.integers(10**8, 17 * 10**8, 300)
    moments = pd.to_datetime(seconds, unit="s")
    rows = pd.DataFrame(
        {
            "days": 25_569 + seconds // 86_400,
            "fractions": 25_569 + seconds // 3600 / 24,
            "minutes": moments.strftime("%Y%m%d%H%M").astype(int),
            "seconds": moments.strftime("%Y%m%d%H%M%S").astype(int),
            "milliseconds": seconds // 10 * 1000,
            "nanoseconds": seconds * 10**9,
        }
    )
    options = {"columns": dict.fromkeys(rows, "date"), "init_std": 0.3, "shrink": False}
    fitted = Classifier("fm", **QUICK, **options).fit(rows, np.arange(300) % 3 == 0)
    fitted.export(tmp_path / "m")
    assert served(rows, tmp_path / "m") == pytest.approx(fitted.predict_proba(rows)[:, 1], abs=1e-5)
    assert np.isnan(served(rows[:1].assign(minutes=202402310930), tmp_path / "m")).all()


@pytest.mark.parametrize("extra", [0, 3000])
def test_numbers_meet_edges_and_values_as_float32(extra):
    edges = rounded(np.array([-(2.0**20), -0.3, 0, 0.1, 1 + 2**-23, 2**20, 1e7 + 0.1]))
    known = {key: 100 + n for n, key in enumerate([0.25, 7, *range(5000, 5000 + extra)])}
    points = np.array([*edges, 0.25, 7])
    halves = (
        points + [[np.spacing(points.astype(np.float32)) * n / 4] for n in range(-4, 5)]
    ).ravel()
    numbers = np.concatenate([halves, np.nextafter(halves, np.inf), np.nextafter(halves, -np.inf)])
    (found,) = run(lambda g, x: {"y": g.number_ids(x, known, edges.tolist(), -1)}, numbers)
    expected = [known.get(x, 1 + (edges <= x).sum()) for x in rounded(numbers).tolist()]
    assert found.tolist() == expected


def test_both_graphs_blend_in_the_crosses(tmp_path):
    random = np.random.default_rng(0)
    rows = pd.DataFrame({name: random.choice(list("abcd"), 2000) for name in "xyz"})
    rows["size"] = random.normal(size=2000)
    labels = (rows.x == rows.y) ^ (rows.z == "a")
    fitted = Classifier(**QUICK, crosses=True).fit(rows, labels)
    assert fitted.predictor_.crosses.share > 0.1
    fitted.export(tmp_path / "raw")
    assert served(rows, tmp_path / "raw") == pytest.approx(
        fitted.predict_proba(rows)[:, 1], abs=1e-5
    )
    assert fitted.export(tmp_path / "encoded", encoded=True) < 1e-4


def test_format_1_hashes_a_number_however_it_is_spelt(tmp_path):
    rows = pd.DataFrame({"id": [f"u{n}" for n in range(200)], "shop": list("ab") * 100})
    options = {"columns": {"id": "hash"}, "init_std": 0.3, "shrink": False}
    fitted = Classifier(**QUICK, **options).fit(rows, np.arange(200) % 3 == 0)
    coder = fitted.predictor_.encoder.features.coders["id"]
    coder.format = coder.vocabularies[""].format = Normalised()  # as the migration leaves it
    fitted.export(tmp_path / "m")
    ids = ["007", "7.0", "7e0", "yes", "NA", "u1", "12e45678", str(2**60 + 1), "1.5"]
    new = pd.DataFrame({"id": ids, "shop": "a"})
    *found, fraction = served(new, tmp_path / "m")
    assert found == pytest.approx(fitted.predict_proba(new)[:-1, 1], abs=1e-6)
    assert np.isnan(fraction)


def test_a_model_of_the_users_own_class(tmp_path):
    class Squares(Model):
        def __init__(self, field_dims, **common):
            super().__init__(field_dims, **common)
            self._add_tables(embedding=4, linear=1)

        def _score(self, features):
            vectors = features.embed(self.embedding)
            return self._linear_score(features) + vectors.sum(1).square().sum(1)

    rows = log()
    fitted = Classifier(Squares, epochs=1, shrink=False).fit(rows, "click")
    fitted.export(tmp_path / "m")
    assert served(rows, tmp_path / "m") == pytest.approx(fitted.predict_proba(rows)[:, 1], abs=1e-5)


@pytest.mark.parametrize("name", ["iofm", "ifm", "pnn"])
def test_a_table_of_one_column_has_both_graphs(name, tmp_path):
    rows = pd.DataFrame({"shop": list("abcd") * 50})
    fitted = Classifier(name, **QUICK, shrink=False).fit(rows, rows.shop == "a")
    fitted.export(tmp_path / "m")
    assert served(rows, tmp_path / "m") == pytest.approx(fitted.predict_proba(rows)[:, 1], abs=1e-5)
    assert fitted.export(tmp_path / "encoded", encoded=True) < 1e-5


def test_the_manuals_server_takes_nulls(tmp_path):
    rows = every_kind()[["score", "tags", "price", "code", "vector", "member"]]
    fitted = Classifier(**QUICK, init_std=0.3, shrink=False).fit(rows, np.arange(400) % 3 == 0)
    fitted.export(tmp_path / "clicks.model.onnx")
    (first,) = json.loads(rows[:1].to_json(orient="records"))
    sent = [first, *(first | {name: None} for name in first)]
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text(encoding="utf-8")
    printed = subprocess.check_output(
        [sys.executable, "-c", page.split("```py\n")[1].split("```")[0]],
        input="".join(f"{json.dumps(row)}\n" for row in sent).encode(),
        cwd=tmp_path,
    )
    expected = fitted.predict_proba(sent)[:, 1]
    assert list(map(float, printed.split())) == pytest.approx(expected, abs=1e-5)


def test_units_and_a_month_that_has_only_begun(tmp_path):
    moments = pd.date_range("2023-11-01", "2024-01-09", freq="3h")
    rows = pd.DataFrame({"at": moments, "price": np.arange(len(moments)) / 4})
    spelt = rows.assign(price=rows["price"].map("{:.2f} EUR".format))
    known = spelt[spelt["at"] < "2024-01-02"]
    fitted = Classifier("fm", **QUICK, init_std=0.3, shrink=False)
    fitted.fit(known, np.arange(len(known)) % 3 == 0).export(tmp_path / "m")
    expected = fitted.predict_proba(spelt)[:, 1]
    assert served(rows, tmp_path / "m") == pytest.approx(expected, abs=1e-5)
