"""Attention-based factorization machines on fused CUDA, Triton and CPU kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from iofm_ext.version import __version__

if TYPE_CHECKING:
    from iofm_ext import models, optim
    from iofm_ext.estimators import Classifier, Ranker, Recommender, Regressor, load
    from iofm_ext.models import IOFM, Interaction
    from iofm_ext.ops import interaction, table_interaction

__all__ = [
    "IOFM",
    "Classifier",
    "Interaction",
    "Ranker",
    "Recommender",
    "Regressor",
    "__version__",
    "interaction",
    "load",
    "models",
    "optim",
    "table_interaction",
]

# Names load on first use: the models need only torch, and `iofm --help` not even that.
_HOMES = {
    "IOFM": "models",
    "Interaction": "models",
    "interaction": "ops",
    "table_interaction": "ops",
    "Classifier": "estimators",
    "Regressor": "estimators",
    "Ranker": "estimators",
    "Recommender": "estimators",
    "load": "estimators",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
