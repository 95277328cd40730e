"""`iofm predict`."""

from argparse import Namespace

from iofm_ext.cli.files import check_outputs, text_output
from iofm_ext.cli.scoring import open_inputs, report_class, report_unknown


def run(arguments: Namespace) -> None:
    check_outputs([arguments.out], [arguments.model, *arguments.files])
    predictor, source, tally = open_inputs(arguments)
    # Nine digits hold a float32. A regression's labels may lie far from 0, and need all.
    line = "%r\n" if predictor.task == "regression" else "%.9g\n"
    with text_output(arguments.out) as file:
        header = "score\n"  # held back, so that a file that cannot be read prints nothing
        for rows in predictor.encode(source, tally=tally):
            scores = predictor.finish(predictor.raw_scores(rows))
            file.write(header + line * len(scores) % tuple(scores.tolist()))
            header = ""
        file.write(header)
    report_class(predictor)
    report_unknown(tally)
