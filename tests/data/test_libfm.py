import copy
import gzip
import random

import numpy as np
import pytest
import scipy.sparse
from data_helpers import assert_same_rows, fitted, names, write

from iofm_ext.data import Encoder, EncodeSettings, UnknownTally, open_source, prepare
from iofm_ext.data.read import libfm
from iofm_ext.data.read import text as text_files

CLEAN = "1 0:1 3:1 7:1\n-1 1:1 4:1 7:1\n1 2:1 3:1 8:1\n-1 0:1 4:1 8:1\n"


@pytest.fixture
def file(tmp_path):
    return lambda text, name="rows.libfm": write(tmp_path / name, text)


def test_fields_and_ids(file):
    encoder, rows = fitted(file(CLEAN))
    assert encoder.field_dims == [4, 3, 3]
    assert rows.ids.tolist() == [[1, 1, 1], [2, 2, 1], [3, 1, 2], [1, 2, 2]]
    assert rows.labels.tolist() == [1, 0, 1, 0]
    assert rows.values is None
    assert names(encoder, rows, 1) == ["3", "4", "3", "4"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("-1", "0"),
        CLEAN.replace("\n1 ", "\n+1.0 "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "# made by hand\n\n" + CLEAN.replace("\n", " # why\n  \n").replace(" ", "\t"),
        CLEAN.replace(":1", ":1.0e0").strip(),
        CLEAN.replace("0:1 3:1 7:1", "7:1 0:1 3:1"),
    ],
)
def test_other_spellings_give_the_same_rows(file, text):
    encoder, clean = fitted(file(CLEAN))
    assert_same_rows(fitted(file(text, "rows.txt"))[1], clean)
    assert_same_rows(encoder.encode(file(text), labelled=True), clean)


def test_gzip_and_damaged_gzip(file, tmp_path):
    packed = tmp_path / "rows.gz"
    packed.write_bytes(gzip.compress(CLEAN.encode()))
    assert_same_rows(fitted(packed)[1], fitted(file(CLEAN))[1])
    packed.write_bytes(packed.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"damaged \.gz"):
        fitted(packed)


def test_interleaved_indexes_keep_their_positions(file):
    encoder, rows = fitted(file("1 0:1 1:1 2:1\n-1 3:1 1:1 4:1\n1 5:1 6:1 2:1\n"))
    assert [names(encoder, rows, field) for field in range(3)] == [
        ["0", "3", "5"],
        ["1", "1", "6"],
        ["2", "4", "2"],
    ]


def test_ranges_allow_missing_fields(file):
    encoder, rows = fitted(file(CLEAN + "1 1:1 8:1\n-1\n"))
    assert encoder.field_dims == [4, 3, 3]
    assert rows.ids[-2:].tolist() == [[2, -1, 2], [-1, -1, -1]]


def test_unseen_features_are_unknown_in_the_right_field(file):
    encoder, _ = fitted(file(CLEAN))
    rows = encoder.encode(file("99:1 3:1 7:1\n3:1 7:1 99:1\n0:1 5:1\n"))
    assert rows.ids.tolist() == [[0, 1, 1], [0, 1, 1], [1, 0, -1]]
    tally = UnknownTally(encoder)
    tally.add(rows)
    assert list(tally.shares().values()) == pytest.approx([2 / 3, 1 / 3, 0])


def test_rows_without_fields(file):
    rng = random.Random(0)
    bags = [sorted(rng.sample(range(40), rng.randint(1, 5))) for _ in range(200)]
    text = "".join(f"{n % 2} {' '.join(f'{i}:1' for i in bag)}\n" for n, bag in enumerate(bags))
    encoder, rows = fitted(file(text))
    assert encoder.fieldless and encoder.field_dims == [41]
    assert [[id - 1 for id in row if id >= 0] for row in rows.inputs()[0].tolist()] == bags


def test_group_file(file):
    groups = str(file("0\n0\n0\n5\n5\n5\n", "groups"))
    encoder, rows = fitted(file("1 0:1 3:.5 4:.5\n0 1:1 4:1\n"), field_groups=groups)
    assert encoder.field_names == ["field0", "field5"] and encoder.multi_valued
    assert rows.inputs()[0].tolist() == [[[1, -1], [1, 2]], [[2, -1], [2, -1]]]
    assert encoder.encode(file("2:1\n")).ids.tolist() == [[0, -1]]
    with pytest.raises(ValueError, match="groups for 6 features"):
        fitted(file("1 6:1\n0 1:1\n"), field_groups=groups)


def test_libffm_with_missing_and_repeated_fields(file):
    encoder, rows = fitted(file("1 0:5:0.5 2:5:1 2:6:0.25\n0 2:6:1\n"))
    assert rows.widths == (1, 2)
    assert rows.ids.tolist() == [[1, 1, 2], [-1, 2, -1]]
    assert rows.values.tolist() == [[0.5, 1, 0.25], [0, 1, 0]]
    assert encoder.encode(file("0:9:1 1:5:1 7:5:1\n")).ids.tolist() == [[0, -1]]
    with pytest.raises(ValueError, match="this is libFM"):
        encoder.encode(file(CLEAN))


def test_values_are_scaled_and_survive_saving(file):
    path = file("1 0:2000 1:0.002\n0 0:-4000 1:0.0005\n" * 10)
    encoder, rows = fitted(path)
    assert rows.values[:2].tolist() == [pytest.approx([0.5, 1]), pytest.approx([-1, 0.25])]
    assert_same_rows(Encoder.from_state(*encoder.state()).encode(path, labelled=True), rows)


@pytest.mark.parametrize("at", [0, 500, 999])
def test_an_outlier_leaves_the_other_values_their_size(at):
    values = np.random.default_rng(0).normal(size=(1000, 1))
    values[at] = 1e9
    scaled = fitted(open_source(scipy.sparse.csr_array(values), np.arange(1000) % 2))[1].values
    assert scaled[at] == 32 and 0.2 < scaled.abs().median() < 0.5


def test_a_long_tail_is_no_outlier_whether_or_not_zeros_are_written(file):
    amounts = np.exp(np.random.default_rng(0).normal(3, 2, 2000)).round(1) * (np.arange(2000) > 999)
    lines = [f"{n % 2} 0:1 1:{amount}\n" for n, amount in enumerate(amounts)]
    rows = fitted(file("".join(lines)))[1]
    assert_same_rows(fitted(file("".join(lines).replace(" 1:0.0\n", "\n")))[1], rows)
    assert np.corrcoef(rows.values[:, 1], amounts)[0, 1] > 0.9999


def test_a_row_of_a_sparse_array_is_one_row():
    matrix = scipy.sparse.csr_array(np.eye(3))
    encoder, rows = fitted(open_source(matrix, [0, 1, 0]))
    assert encoder.encode(matrix[1]).ids.tolist() == rows.ids[1:2].tolist()


def test_a_new_feature_is_not_taken_for_a_known_one(file):
    encoder, _ = fitted(file("1 0:1 5:0.5\n0 1:1 5:1\n"))
    rows = encoder.encode(file("0:1 9:1\n0:1 3:1 5:1\n3:1 5:1\n"))
    assert rows.ids.tolist() == [[1, -1], [1, 1], [0, 1]]


def test_qid_gives_groups(file):
    _, rows = fitted(file("2 qid:7 0:1\n0 qid:7 1:1\n1 qid:9 0:1\n"), task="ranking")
    assert rows.groups[0] == rows.groups[1] != rows.groups[2]


def test_growth_keeps_old_ids(file):
    old, before = fitted(file(CLEAN))
    grown, rows, _ = prepare(file("1 50:1 3:1 7:1\n", "new"), encoder=old)
    assert (old.field_dims, grown.field_dims) == ([4, 3, 3], [5, 3, 3])
    assert rows.ids.tolist() == [[4, 1, 1]]
    assert_same_rows(grown.encode(file(CLEAN), labelled=True), before)


def test_sparse_matrix_equals_its_file(file):
    matrix = np.zeros((4, 9))
    for row, indexes in enumerate([(0, 3, 7), (1, 4, 7), (2, 3, 8), (0, 4, 8)]):
        matrix[row, indexes] = 1
    source = open_source(scipy.sparse.coo_matrix(matrix), labels=[1, 0, 1, 0])
    assert_same_rows(fitted(source)[1], fitted(file(CLEAN))[1])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 3:1 7:", "'7:' lacks a number"),
        ("1 :1", "lacks a number"),
        ("1 3:1 7", "'7' is not index:value"),
        ("1 0:3:1", "is not index:value"),
        ("1 a:1", "not a finite number"),
        ("1 3:nan", "not a finite number"),
        ("1 3:1_0", "not a number"),
        ("1 3:1e39", "too large"),
        ("1 -3:1", "whole index"),
        ("1 3.5:1", "whole index"),
        ("1 1000000000000:1", "past the limit"),
        ("3:1 7:1", "where the label should be"),
        ("0 3:1", "third class"),
        ("1" + " 3:1" * 20_000, "at most 16,384 features"),
    ],
    ids=lambda text: text[:20],
)
def test_broken_lines_are_named(file, line, cause, monkeypatch):
    monkeypatch.setattr(text_files, "_CHUNK_BYTES", 80)
    with pytest.raises(ValueError, match=rf"rows\.libfm, line 10\b.*{cause}"):
        fitted(file(f"{CLEAN * 2}\n{line}\n{CLEAN}".replace("\n\n", "\n# note\n")))


def test_blocks_do_not_change_the_result(file, monkeypatch):
    path = file(CLEAN * 5 + "1 1:1\n")
    whole = fitted(path)[1]
    monkeypatch.setattr(libfm, "_MOST_SLOTS", 6)
    assert_same_rows(prepare(path, EncodeSettings(), hold_out=0)[1], whole)


def plain_parse(text):
    """The format, one word at a time. Raises ValueError where the text is not libFM."""
    labels, entries = [], []
    for line in text.split("\n"):
        if words := line.partition("#")[0].split():
            labels.append(float(words[0]))
            entries.append([tuple(map(float, word.split(":"))) for word in words[1:]])
    flat = [entry for row in entries for entry in row]
    if {len(entry) for entry in flat} not in (set(), {2}, {3}) or "_" in text.partition("#")[0]:
        raise ValueError
    indexes = [number for entry in flat for number in entry[:-1]]
    if not all(0 <= index < 2**32 and index % 1 == 0 for index in indexes):
        raise ValueError
    if not (np.isfinite(labels).all() and all(abs(entry[-1]) < 3.4e38 for entry in flat)):
        raise ValueError
    return labels, entries


def test_fuzz_against_a_plain_parser():
    rng = random.Random(0)
    accepted = 0
    for _ in range(3000):
        text = list(rng.choice([CLEAN, "1 0:12:0.5 1:345:-2e-3\n0.5 1:7:1\n"]))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text[at : at + rng.randint(0, 2)] = rng.choice([*"0189:: \t\n.-+e#xé", "", "99999"])
        text = "".join(text)
        try:
            labels, entries = plain_parse(text)
        except ValueError:
            with pytest.raises(ValueError, match=r"f, line \d"):
                libfm.parse(text, "f")
            continue
        block, accepted = libfm.parse(text, "f"), accepted + 1
        assert block.roles["label"].values == labels
        assert block.entries.lengths.tolist() == list(map(len, entries))
        assert block.entries.indexes.tolist() == [entry[-2] for row in entries for entry in row]
        values = [entry[-1] for row in entries for entry in row]
        found = np.ones(len(values)) if block.entries.values is None else block.entries.values
        assert found.tolist() == np.float32(values).tolist()
    assert 300 < accepted < 2700


def test_values_are_rounded_as_python_rounds_them():
    rng = random.Random(0)
    forms = ("%.3f", "%.14f", "%.16g", "%r", "%e", "%.0f")
    texts = [rng.choice(forms) % (rng.gauss() * 10 ** rng.randint(-6, 12)) for _ in range(2000)]
    block = libfm.parse(" ".join(["1", *(f"4294967295:{text}" for text in texts)]), "f")
    assert block.entries.values.tolist() == np.float32(list(map(float, texts))).tolist()
    assert set(block.entries.indexes.tolist()) == {2**32 - 1}


def test_a_matrix_too_wide_for_an_index_is_refused():
    matrix = scipy.sparse.csr_matrix(([1, 1], [0, 2**32], [0, 1, 2]), (2, 2**32 + 1))
    with pytest.raises(ValueError, match="at most 4,294,967,296 columns"):
        fitted(open_source(matrix, [0, 1]))


def test_a_fitted_encoder_can_be_copied_after_use(file):
    encoder, rows = fitted(file(CLEAN))
    assert_same_rows(copy.deepcopy(encoder).encode(file(CLEAN), labelled=True), rows)


def test_long_query_ids_stay_apart(file):
    lines = (f"{n % 2} qid:{2**60 + n // 2} {n % 3}:1\n" for n in range(80))
    assert len(fitted(file("".join(lines)))[1].groups.unique()) == 40


def test_a_matrix_must_have_its_width_and_may_be_dense():
    matrix, labels = scipy.sparse.random(60, 9, 0.3, format="csr", random_state=0), [0, 1] * 30
    for given, other in ((matrix, matrix.toarray()), (matrix.toarray(), matrix)):
        encoder = Encoder.from_state(*fitted(open_source(given, labels))[0].state())
        assert_same_rows(encoder.encode(other), encoder.encode(given))
        for narrow in (matrix[:, :8], matrix[:, :8].toarray()):
            with pytest.raises(ValueError, match=r"has 8 .*expect\w+ 9"):
                encoder.encode(narrow)
