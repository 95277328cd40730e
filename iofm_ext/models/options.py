"""What each model option may hold. One name means one thing in every model."""

from typing import Any

from iofm_ext.ops.backends import BACKENDS
from iofm_ext.options import ModelOptions, declared_in
from iofm_ext.ranges import SIZE, SIZES, SWITCH, one_of

_RANGES = {
    **{option.keyword or name: option.range for name, option in declared_in(ModelOptions).items()},
    "backend": one_of(*BACKENDS),
    # These follow from the data or from the model's name, so a run has no option for them.
    "field_dims": SIZES,
    "num_fields": SIZE,
    "fieldless": SWITCH,
    "sparse": SWITCH,
    "variant": one_of("shared", "i", "o", "nf", "ns"),
    "product": one_of("inner", "outer", "both"),
    "wide": one_of("lr", "fm"),
}


def checked(**options: Any) -> dict[str, Any]:
    """The options as plain JSON values, or an error that names the first bad one.

    Those of a user's own model pass as they are.
    """
    return {k: _RANGES[k].check(k, v) if k in _RANGES else v for k, v in options.items()}
