"""`iofm recommend`."""

import os
from argparse import Namespace

from iofm_ext.cli.files import OTHER_FORMATS, as_cell, check_outputs, text_output
from iofm_ext.cli.scoring import open_inputs, reading_of, report_unknown
from iofm_ext.data import open_source
from iofm_ext.trained.recommending import RecommendingPredictor
from iofm_ext.training.retrieval import SHORTLIST

_OTHER_FORMATS = (".parquet", ".pq", *OTHER_FORMATS)


def run(arguments: Namespace) -> None:
    out, allowed = arguments.out, arguments.allowed
    suffix = os.path.splitext(out or "")[1].lower()
    if suffix in _OTHER_FORMATS:
        raise ValueError(f"cannot write {suffix} files: end the name with .csv or .tsv")
    check_outputs([out], [arguments.model, *arguments.files, allowed])
    predictor, users, tally = open_inputs(arguments)
    if not isinstance(predictor, RecommendingPredictor):
        raise ValueError(
            f"{arguments.model} is a model for the {predictor.task} task; train one with "
            "--task recommend"
        )
    allowed = allowed and open_source(allowed, reading=reading_of(arguments))
    mark, plan = "\t" if suffix == ".tsv" else ",", predictor.plan
    shortlist = SHORTLIST if arguments.shortlist is None else arguments.shortlist
    line = mark.join(["%s", "%d", "%s", "%.9g\n"])
    # Held back, so that a file that cannot be read prints nothing.
    header = mark.join([as_cell(plan.user), "rank", as_cell(plan.item), "score\n"])
    with text_output(out) as file:
        for part in predictor.recommend(
            users, arguments.top, arguments.include_seen, allowed, tally, shortlist
        ):
            names, items = (map(as_cell, ids.tolist()) for ids in (part.users, part.items))
            cells = zip(names, part.ranks.tolist(), items, part.scores.tolist(), strict=True)
            file.write(header + "".join(map(line.__mod__, cells)))
            header = ""
        file.write(header)
    report_unknown(tally)
