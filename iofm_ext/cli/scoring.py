"""What the commands that read a model and rows share."""

import sys
from argparse import Namespace
from typing import Any

from iofm_ext.data import Reading, UnknownTally, open_source
from iofm_ext.options import ReadingOptions, within
from iofm_ext.trained import Predictor, model_file

_MOST_FIELDS_NAMED = 8


def open_inputs(arguments: Namespace) -> tuple[Predictor, Any, UnknownTally]:
    predictor = model_file.load(arguments.model)
    predictor.to(arguments.device or "auto", arguments.backend or "auto")
    source = open_source(arguments.files, reading=reading_of(arguments))
    return predictor, source, UnknownTally(predictor.encoder)


def reading_of(arguments: Namespace) -> Reading:
    return Reading(**within(vars(arguments), ReadingOptions))


def report_class(predictor: Predictor) -> None:
    if predictor.positive is not None:
        print(f"scores are for the class {predictor.positive!r}", file=sys.stderr)


def report_unknown(tally: UnknownTally) -> None:
    shares = sorted(tally.shares().items(), key=lambda item: -item[1])
    named = [f"{field} {100 * share:.3g}%" for field, share in shares if share > 0]
    if len(named) > _MOST_FIELDS_NAMED:
        named[_MOST_FIELDS_NAMED:] = [f"and {len(named) - _MOST_FIELDS_NAMED} more fields"]
    if named:
        print(f"values scored as unknown: {', '.join(named)}", file=sys.stderr)
