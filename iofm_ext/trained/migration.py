"""Model files of format 1, which 0.1.0 wrote, as format 2 holds them."""

import math
from typing import Any

import numpy as np

from iofm_ext.data import migrate_encoder
from iofm_ext.job.plan import KEYWORDS
from iofm_ext.options import OPTIONS

Contents = tuple[dict[str, Any], dict[str, np.ndarray]]  # the document, and the encoder's arrays


def from_format_1(document: dict[str, Any], arrays: dict[str, np.ndarray]) -> Contents:
    plan = {"options": _options(document), "stated": document["options"]}
    encoder, arrays = migrate_encoder(document["encoder"], arrays)
    return document | {"plan": plan, "encoder": encoder}, arrays


def _options(document: dict[str, Any]) -> dict[str, Any]:
    """All that the file tells of its run. It did not record the defaults that training took."""
    settings = {k: v for k, v in document["encoder"]["settings"].items() if k in OPTIONS}
    network = {name: document["config"].get(keyword) for name, keyword in KEYWORDS.items()}
    options = (
        document["options"] | settings | network | {"model": document["model"], "shrink": False}
    )
    if options["task"] == "binary":  # what a preset or an earlier model set shows only here
        scale, shift = document["output"]["scale"], document["output"]["shift"]
        options.setdefault("calibrate", scale != 1)
        if scale == 1 and shift <= 0:
            options.setdefault("negative_rate", math.exp(shift))
    return options
