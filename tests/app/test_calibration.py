"""By default, predicted positives are as many as fresh rows will show."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from iofm_ext import Classifier


def visits(rows, bias, seed):
    """The columns, and each row's chance of a positive."""
    effects = np.random.default_rng(0).normal(0, 0.7, (4, 300))
    ids = np.random.default_rng(seed).zipf(1.3, (rows, 4)) % 300
    own = effects[range(4), ids]
    frame = pd.DataFrame(ids, columns=list("abcd")).map("v{}".format)
    return frame, expit(bias + own.sum(1) + own[:, 0] * own[:, 1])


@pytest.mark.parametrize("model", ["iofm", "fm", "deepfm"])
@pytest.mark.parametrize("bias", [-1, -5.5], ids=["common", "rare"])
def test_predicted_positives_are_within_a_twentieth_or_the_noise(model, bias):
    frame, chances = visits(12_000, bias, seed=1)
    labels = np.random.default_rng(2).random(len(frame)) < chances
    fresh, truth = visits(20_000, bias, seed=3)
    predicted = Classifier(model).fit(frame, labels).predict_proba(fresh)[:, 1]
    luck = labels.sum() / chances.sum()  # of the training rows, which no model can know of
    assert predicted.sum() / truth.sum() / luck == pytest.approx(1, abs=0.05)
