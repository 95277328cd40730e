"""`iofm explain`."""

import csv
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from iofm_ext.cli.files import as_text, check_outputs, text_output
from iofm_ext.cli.scoring import open_inputs, report_class, report_unknown
from iofm_ext.trained import pictures
from iofm_ext.trained.explain import Explanation, explain_stream
from iofm_ext.trained.strengths import Sample, strengths

_HEADER = "row,term,field,value,other_field,other_value,contribution,attention"


def run(arguments: Namespace) -> None:
    drawings = [arguments.heatmap, arguments.curves]
    check_outputs([arguments.out, *drawings], [arguments.model, *arguments.files])
    for drawing in filter(None, drawings):
        pictures.check_format(drawing)
    predictor, source, tally = open_inputs(arguments)
    if arguments.curves:
        pictures.learning_curves(predictor.history, arguments.curves)

    sample, blocks = Sample(), predictor.encode(source, tally=tally)
    if arguments.out or not any(drawings):
        with text_output(arguments.out) as file:
            table, done = csv.writer(file), 0
            table.writerow(_HEADER.split(","))
            for part in explain_stream(predictor, sample.watching(blocks)):
                table.writerows(_lines(part, done + 1, arguments.top or None))
                done += len(part)
    elif arguments.heatmap:
        for rows in blocks:
            sample.add(rows)
    if arguments.heatmap:
        names = predictor.encoder.field_names
        pictures.heat_map(names, strengths(predictor, sample.rows), arguments.heatmap)
    report_class(predictor)
    report_unknown(tally)


def _lines(part: Explanation, first_row: int, top: int | None) -> Iterator[list[Any]]:
    for row in range(len(part)):
        for term in part.terms(row, top):
            pairs = zip(term.fields, term.values, strict=True)
            names = [as_text(name) for pair in pairs for name in pair]
            attention = "" if term.attention is None else f"{term.attention:.6g}"
            padding = [""] * (4 - len(names))
            yield [first_row + row, term.kind, *names, *padding, term.contribution, attention]
