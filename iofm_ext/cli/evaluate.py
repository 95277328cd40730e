"""`iofm evaluate`."""

import json
import math
from argparse import Namespace

from iofm_ext.cli.scoring import open_inputs, report_unknown


def run(arguments: Namespace) -> None:
    predictor, source, tally = open_inputs(arguments)
    names = {role: getattr(arguments, role) for role in ("label", "weight", "group")}
    flags = ("top", "include_seen", "shortlist")
    lists = {k: v for k in flags if (v := getattr(arguments, k)) is not None}
    if lists and predictor.task != "recommend":
        raise ValueError(f"--top, --include-seen and --shortlist do not apply to {predictor.task}")
    found = predictor.evaluate(source, tally, **names, **lists)
    report_unknown(tally)
    defined = {name: value for name, value in found.items() if math.isfinite(value)}
    if arguments.json:
        always = [] if predictor.task == "recommend" else ["auc", "logloss", "rmse"]
        print(json.dumps(dict.fromkeys([*always, *found]) | defined))
        return
    width = max(18, *map(len, found))
    for name, value in found.items():
        print(f"{name:<{width}} {f'{value:.6g}' if name in defined else 'undefined on these rows'}")
