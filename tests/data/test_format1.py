"""The fixtures hold encoders that release 0.1.0 fitted, and what it made of some files.

Never rebuild them.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from data_helpers import write

from iofm_ext.data import Encoder, EncodeSettings, migrate_encoder, prepare


def opened(name):
    saved = json.loads((Path(__file__).parent / "fixtures" / f"format-1-{name}.json").read_text())
    arrays = {name: np.array(*array) for name, array in saved.get("arrays", {}).items()}
    if "coders" in saved:
        arrays["coders"] = np.frombuffer(json.dumps(saved["coders"]).encode(), np.uint8)
    return Encoder.from_state(*migrate_encoder(saved["header"], arrays)), saved["files"]


@pytest.mark.parametrize("name", ["table", "libfm"])
def test_rows_are_encoded_as_they_were(tmp_path, name):
    encoder, files = opened(name)
    for file in files:
        path = write(tmp_path / "rows.txt", file.pop("text"))
        for each in (encoder, Encoder.from_state(*encoder.state())):
            found = each.encode(path, labelled=True).tensors()
            assert found.keys() == file.keys()
            for key, tensor in found.items():
                torch.testing.assert_close(tensor, torch.tensor(file[key], dtype=tensor.dtype))


def test_it_keeps_its_classes_and_its_merged_values_when_it_grows(tmp_path):
    encoder, files = opened("table")
    path = write(tmp_path / "rows.csv", files[0]["text"])
    grown = prepare([path] * 3, encoder=encoder, hold_out=0)[0]
    assert grown.classes == ["click", "no_click"] and sum(grown.field_dims) > sum(
        encoder.field_dims
    )
    assert len(grown.encode_part({"code": ["007", "7", 7.0]})[0].ids[:, 0].unique()) == 1


def test_rows_for_a_checkpoint_are_encoded_as_their_first_blocks_decided(tmp_path):
    """The expected values are those of 0.1.0."""
    files = [tmp_path / f"land={land}" / "rows.csv" for land in "ab"]
    for later, file in enumerate(files):
        file.parent.mkdir()
        lines = (
            f"{n % 3 if later else ''},{n / 7 if later else n % 5},{5e6 + 300 * (n + later)}"
            for n in range(20)
        )
        file.write_text("\n".join(["late,drifts,label", *lines]))
    encoder = prepare(files, EncodeSettings(task="regression"), hold_out=0, format1=True)[0]
    assert [(field.name, field.kind, field.size) for field in encoder.fields] == [
        ("late", "number", 4),
        ("drifts", "bins", 5),
    ]
    assert encoder.label_origin == 5_002_850
