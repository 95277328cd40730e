"""Encoders of format 1, which stored and hashed normalised keys, and had no formats."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from iofm_ext.data.cells.dates import day_first_of
from iofm_ext.data.cells.sample import samples_of
from iofm_ext.data.encode.features import State, packed
from iofm_ext.data.encode.vocabulary import FEW_VALUES
from iofm_ext.data.read.blocks import Block
from iofm_ext.data.spelling import MISSING, Key, loose_key


def migrate_encoder(document: dict[str, Any], arrays: dict[str, np.ndarray]) -> State:
    """From the two parts of an `Encoder.state()` of format 1 to those of format 2."""
    if document["input"] != "table":
        return document, arrays
    coders = [_migrated(coder) for coder in json.loads(arrays["coders"].tobytes())]
    return {**document, "features": {"guesses": True}}, {"coders": packed(coders)}


def _migrated(coder: dict[str, Any]) -> dict[str, Any]:
    facts = coder["facts"]
    format = {"type": "normalised", "whole": facts.pop("whole", False)}
    if coder["kind"] == "date":
        format = {"type": "date", "day_first": facts.pop("day_first", None)}
        facts["numeric"] = list(coder["vocabularies"]) != ["hour"]  # any but a time alone may be
    elif coder["kind"] == "multi":
        item = {"type": "normalised", "decimal": "."}
        format = {"type": "items", "separator": facts.pop("separator"), "item": item}
    elif coder["kind"] == "value":
        facts.update(mean=[facts["mean"]], deviation=[facts["deviation"]])
    for vocabulary in coder["vocabularies"].values():
        del vocabulary["numeric"]
        vocabulary["lenient"] = was_lenient(vocabulary["values"], vocabulary["buckets"])
    return {**coder, "format": format}


def was_lenient(values: list[Key], buckets: int) -> bool:
    keys, few = {*values, MISSING}, len(values) <= FEW_VALUES and not buckets
    return few and len(set(map(loose_key, keys))) == len(keys)


def guess_spellings(block: Block, dates: list[str]) -> None:
    """Such a model takes decimal marks, and the order of dates, from the rows that it scores."""
    reading = block.place.reading
    for name in dates:
        if (column := block.columns.get(name)) and reading.day_first is None:
            shown = replace(reading, day_first=day_first_of(column.cells))
            column.place = replace(column.place, reading=shown)
    if reading.separator is not None:
        for name, sample in samples_of([block])[0].items():
            place = block.columns[name].place
            shown = replace(place.reading, decimal=sample.shown)
            block.columns[name].place = replace(place, reading=shown)
