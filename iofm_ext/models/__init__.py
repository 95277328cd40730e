"""The models of the IOFM and DeepFM papers, all built from `field_dims` and called alike."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from iofm_ext.models.afm import AFM
from iofm_ext.models.attention import Interaction
from iofm_ext.models.base import Model, Terms
from iofm_ext.models.deepfm import DeepFM
from iofm_ext.models.deepiofm import DeepIOFM
from iofm_ext.models.ffm import FFM
from iofm_ext.models.fm import FM
from iofm_ext.models.fnn import FNN
from iofm_ext.models.ifm import IFM
from iofm_ext.models.iofm import IOFM
from iofm_ext.models.lr import LR
from iofm_ext.models.nfm import NFM
from iofm_ext.models.pnn import PNN
from iofm_ext.models.widedeep import WideDeep

__all__ = [
    "AFM", "FFM", "FM", "FNN", "IFM", "IOFM", "LR", "MODELS", "NFM", "PNN",
    "DeepFM", "DeepIOFM", "Interaction", "Model", "Terms", "WideDeep", "build", "option_names",
]  # fmt: skip


class Entry(NamedTuple):
    """A class, and the options that a command-line name stands for."""

    cls: type[Model]
    options: dict[str, Any]


MODELS: dict[str, Entry] = {
    "lr": Entry(LR, {}),
    "fm": Entry(FM, {}),
    "ffm": Entry(FFM, {}),
    "nfm": Entry(NFM, {}),
    "afm": Entry(AFM, {}),
    "ifm": Entry(IFM, {}),
    "iofm": Entry(IOFM, {}),
    **{f"iofm-{name}": Entry(IOFM, {"variant": name}) for name in ("i", "o", "nf", "ns")},
    "deepiofm": Entry(DeepIOFM, {}),
    "deepfm": Entry(DeepFM, {}),
    "fnn": Entry(FNN, {}),
    "ipnn": Entry(PNN, {"product": "inner"}),
    "opnn": Entry(PNN, {"product": "outer"}),
    "pnn": Entry(PNN, {"product": "both"}),
    "widedeep": Entry(WideDeep, {"wide": "lr"}),
    "fm-dnn": Entry(WideDeep, {"wide": "fm"}),
}


def _entry(model: str | type[Model]) -> Entry:
    if isinstance(model, type) and issubclass(model, Model):
        return Entry(model, {})
    if not isinstance(model, str) or model not in MODELS:
        raise ValueError(
            f"unknown model {model!r}; the models are {', '.join(MODELS)}, and subclasses of Model"
        )
    return MODELS[model]


def option_names(name: str | type[Model]) -> list[str]:
    """The options that `build(name, ...)` takes."""
    return _entry(name).cls.option_names()


def build(name: str | type[Model], field_dims: Sequence[int], **options: Any) -> Model:
    """The model of that command-line name, or of that class."""
    known = option_names(name)
    for option in options:
        if option not in known:
            raise ValueError(f"{name} has no option {option!r}; it takes {', '.join(known)}")
    cls, implied = _entry(name)
    return cls(field_dims, **{**implied, **options})
