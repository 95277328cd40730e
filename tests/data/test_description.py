"""The JSON of `iofm export --encoded` is enough: this encoder follows only its rules."""

import bisect
import csv
import json
import math
import re
import unicodedata
import zlib
from datetime import datetime

import numpy as np
import pytest

from iofm_ext.data import EncodeSettings, prepare

TRUTHS = {"yes": 1, "true": 1, "no": 0, "false": 0}


def sense_of(cell, missing_words):
    text = unicodedata.normalize("NFKC", str(cell)).strip()
    if re.fullmatch(r"-?\d+\.?\d*", text):
        number = float(text)
        return float(np.float32(number)) if abs(number) < 2**20 else number
    return "" if text in missing_words else TRUTHS.get(text.lower(), text)


def id_of(cell, field, format, missing_words):
    def compared(cell):
        sense = sense_of(cell, missing_words)
        if isinstance(sense, str) and len(values) <= 256:
            word = sense.lower().removesuffix(".")
            return {"y": 1, "t": 1, "n": 0, "f": 0}.get(word, word)
        return sense

    values, sense = field["values"], sense_of(cell, missing_words)
    key = unicodedata.normalize("NFC", cell).strip()
    if format["type"] == "number":
        key = "" if key in missing_words else key.removesuffix(".0" * format["whole"])
    elif format["type"] != "text":
        key = sense
    if key in values:
        return field["first_value_id"] + values.index(key)
    alike = [n for n, v in enumerate(values + field["twins"]) if compared(v) == compared(cell)]
    if field["lenient"] and len(alike) == 1:
        return field["first_value_id"] + alike[0]
    if key == "" or (sense == "" and not alike and field["lenient"] and not field["buckets"]):
        return -1
    hashed_first = field["kind"] == "number" and field["buckets"]
    if not isinstance(sense, str) and field["edges"] is not None and not hashed_first:
        return 1 + bisect.bisect_right(field["edges"], sense)
    if field["buckets"]:
        return field["first_bucket_id"] + zlib.crc32(str(key).encode()) % field["buckets"]
    return 0


def slots_of(cell, field, missing_words):
    """(id, value) for each slot in use."""
    kind, format, number = field["kind"], field["format"], sense_of(cell, missing_words)
    if kind in ("multi", "history"):
        items = [*cell.split(format["separator"]), ""]
        *ids, gap = (id_of(item, field, format["item"], missing_words) for item in items)
        ids = [id for id in ids if id not in (-1, gap)]
        return [(id, len(ids) ** -0.5) for id in ids]
    if kind in ("value", "vector"):
        numbers = [] if number == "" else np.ravel(json.loads(cell))
        scaled = [(x - field["mean"][i]) / field["deviation"][i] for i, x in enumerate(numbers)]
        return list(enumerate(np.clip(scaled, -100, 100) / math.sqrt(len(field["mean"])), 1))
    if kind == "knots" and not isinstance(number, str):
        i, share = divmod(np.interp(number, field["knots"], range(len(field["knots"]))), 1)
        return [(i + 1, 1 - share), (i + 2, share)][: 1 + (share > 0)]
    if kind == "date" and cell:
        moment, part = datetime.fromisoformat(cell), field["part"]
        cell = str(moment.isoweekday() if part == "weekday" else getattr(moment, part))
        if [moment.year, moment.month] > field["latest"] and int(cell) not in field["values"]:
            cell = str(dict(zip(["year", "month"], field["latest"], strict=True)).get(part, cell))
    return [(id, 1) for id in [id_of(cell, field, format, missing_words)] if id != -1]


def table(path, seed):
    random, new = np.random.default_rng(seed), seed > 0

    def pick(known, others=()):
        return str(random.choice([*known, *(others if new else ())]))

    def cells():
        yield "device", pick(["mobile", "écran", "NA"], ["Mobile", " mobile", "", "tv"])
        yield "member", pick(["yes", "no"], ["True", "N", "null"])
        yield "code", pick(["007", "7", "08"], ["07", "8", "9", ""])
        yield "count", pick([random.geometric(0.02), "", "?"], ["3.0", "NA"])
        yield "price", pick([round(random.lognormal(), 1)] * 5, [""])
        yield "age", pick([random.uniform(10 - seed, 70)] * 9 + ["?"], [""])
        yield "size", pick([random.normal(5, 2)], [""])
        yield "hashed", pick([random.integers(999), "東京", ""])
        yield "user", f"u{random.integers(400)}"
        yield "when", pick([np.datetime64(int(random.integers(2e9)), "s")] * 5 + [""])
        yield "tags", "|".join(pick("abc", ["z", "NA"]) for _ in range(random.integers(4)))
        yield "vector", pick([str(random.normal(size=3).tolist())] * 5 + [""])
        yield "click", pick("01")

    rows = [dict(cells()) for _ in range(300)]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
    return rows


@pytest.mark.parametrize("seed", [0, 1])
def test_its_rules_give_the_encoders_ids_and_values(tmp_path, seed):
    stated = {"hashed": "hash", "price": "bins", "age": "knots", "size": "value"}
    table(tmp_path / "train.csv", 0)
    settings = EncodeSettings("click", columns=stated, max_categories=60)
    encoder = prepare(tmp_path / "train.csv", settings, hold_out=0)[0]
    description = json.loads(json.dumps(encoder.describe(), allow_nan=False))
    rows = table(tmp_path / "rows.csv", seed)
    ids, values = (part.numpy() for part in encoder.encode(tmp_path / "rows.csv").inputs())
    assert len({field["kind"] for field in description["fields"]}) == 9
    for n, row in enumerate(rows):
        for f, field in enumerate(description["fields"]):
            slots = slots_of(row[field["column"]], field, description["missing_words"])
            expected = np.column_stack([ids[n, f], values[n, f]])[ids[n, f] >= 0]
            assert np.ravel(slots) == pytest.approx(expected.ravel(), abs=1e-5), field["name"]
