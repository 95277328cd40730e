"""One long multi-valued cell must not make every row as costly as its own."""

import pytest
import torch
from data_helpers import assert_same_rows, fitted

from iofm_ext.data import Rows, fitting
from iofm_ext.data import encoder as encoder_module
from iofm_ext.data.encode import table as table_features
from iofm_ext.models import FM
from iofm_ext.training import TrainSettings, predict_scores
from iofm_ext.training.batches import Feed

ROWS, LONG = 3000, 500


def tagged_log():
    tags = [f"t{n % 7}|t{n % 11}" for n in range(ROWS)]
    tags[1234] = "|".join(f"t{n}" for n in range(LONG))
    return {
        "visits": [n % 13 for n in range(ROWS)],
        "tags": tags,
        "y": [n % 2 for n in range(ROWS)],
    }


@pytest.fixture(scope="module")
def whole():
    return fitted(tagged_log())


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(table_features, "_MOST_LIST_SLOTS", 100 * LONG)


def test_only_its_own_block_is_padded(whole, small_blocks):
    encoder, rows = whole
    parts = list(encoder.stream(tagged_log(), labelled=True))
    assert [len(part) for part in parts if max(part.widths) > 2] == [100]
    assert_same_rows(Rows.concat(parts), rows)

    log = tagged_log()
    log["visits"][2500] = float("inf")
    with pytest.raises(ValueError, match="row 2501, column 'visits'"):
        encoder.encode(log)


def test_training_rows_move_to_disk(whole, small_blocks, monkeypatch):
    monkeypatch.setattr(fitting, "_MOST_SLOTS_IN_MEMORY", 1000 * LONG)
    _, stored = fitted(tagged_log())
    assert not isinstance(stored, Rows)
    assert_same_rows(stored.read(0, ROWS), whole[1])


def test_too_much_padding_in_memory_is_refused(whole, small_blocks, monkeypatch):
    monkeypatch.setattr(encoder_module, "MAX_PADDED_SLOTS", 1000 * LONG)
    with pytest.raises(ValueError, match="a cell of 'tags' has 500 values"):
        whole[0].encode(tagged_log())


def test_only_its_own_batch_is_padded(whole):
    feed = Feed(whole[1], TrainSettings(batch_size=100), torch.device("cpu"))
    batches = feed.batches()
    widths = sorted(next(batches).ids.shape[2] for _ in range(feed.steps_per_epoch))
    batches.close()
    assert widths == [2] * 29 + [LONG]


def test_pieces_score_as_the_whole(whole):
    encoder, rows = whole
    assert sum(len(piece) for piece in rows.pieces() if max(piece.widths) > 2) < ROWS / 2
    model = FM(encoder.field_dims, embed_dim=2, init_std=1.0).eval()
    torch.testing.assert_close(predict_scores(model, rows), model(*rows.inputs()).detach())
