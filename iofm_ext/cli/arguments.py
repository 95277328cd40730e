"""The command line's grammar. It imports no torch."""

import argparse
import json
from collections.abc import Iterable
from typing import Any, NoReturn

from iofm_ext import presets
from iofm_ext.options import OPTIONS, SECTIONS, ReadingOptions, declared_in
from iofm_ext.ranges import PAIRS
from iofm_ext.version import __version__

_FILES = "CSV, Parquet, JSON Lines, libFM or libffm; files, folders and globs are read as one"
_SHORTLIST = "items that an attentional recommender rescores for each list (default 500)"
_SEEN = "rank the items that a user has already had too"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see `{self.prog} --help`)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="iofm", description="Train and use factorization machines.")
    parser.add_argument("--version", action="version", version=f"iofm_ext {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)

    _train_arguments(command("train", "train a model and save it as one file"))

    evaluate = _scoring_arguments(command("evaluate", "measure a model on labelled rows"))
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    _add_options(evaluate, ["label", "weight", "group"])
    evaluate.add_argument("--top", type=int, metavar="N", help="a recommender's N (default 10)")
    evaluate.add_argument("--include-seen", action="store_const", const=True, help=_SEEN)

    recommend = _scoring_arguments(command("recommend", "list the best items for each user"))
    recommend.add_argument("--top", type=int, default=10, metavar="N", help="default: 10")
    recommend.add_argument("--include-seen", action="store_true", help=_SEEN)
    recommend.add_argument("--allowed", metavar="FILE", help="a table of the items to choose from")
    for lister in (evaluate, recommend):
        lister.add_argument("--shortlist", type=int, metavar="N", help=_SHORTLIST)
    recommend.add_argument("--out", metavar="CSV", help="default: standard output")

    predict = _scoring_arguments(command("predict", "score rows, in their order"))
    predict.add_argument("--out", metavar="FILE", help="CSV or .parquet; default: standard output")
    predict.add_argument(
        "--keep", action="append", default=[], metavar="COL", help="copy a column beside the scores"
    )

    explain = _scoring_arguments(command("explain", "take each row's raw score apart"))
    explain.add_argument("--out", metavar="CSV", help="default: standard output, unless drawing")
    explain.add_argument(
        "--top", type=count, default=10, metavar="N", help="terms a row (default 10); 0 is all"
    )
    explain.add_argument("--heatmap", metavar="PNG", help="draw field-by-field contributions")
    explain.add_argument("--curves", metavar="PNG", help="draw the model's learning curves")

    export = command("export", "write a model as one ONNX file that takes the raw columns")
    export.add_argument("model", metavar="MODEL")
    export.add_argument("--out", metavar="ONNX", help="default: MODEL.onnx")
    export.add_argument(
        "--encoded", action="store_true", help="take ids, and describe the encoding in ONNX.json"
    )

    info = command("info", "show a model's columns, plan, metrics and size")
    info.add_argument("model", metavar="MODEL")
    info.add_argument("--json", action="store_true", help="print one JSON object")

    demo = command("demo", "train on a generated click log; needs no download")
    demo.add_argument("--rows", type=count, default=40_000, metavar="N", help="default: 40000")
    demo.add_argument("--out", metavar="FOLDER", help="keep the log and the model in a new folder")

    command("doctor", "list the backends, and check each against the reference")
    return parser


def count(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


def assignment(text: str) -> tuple[str, str]:
    name, value = text.rsplit("=", 1)
    return name, value


def setting(text: str) -> tuple[str, Any]:
    name, value = assignment(text)
    name = name.replace("-", "_")
    return name, OPTIONS[name].range.parse(value) if name in OPTIONS else value


def _train_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help=_FILES)
    add("--out", required=True, metavar="MODEL", help="the model file to write")
    add("--valid", action="append", metavar="FILE", help="default: some rows are held out")
    add("--items", metavar="FILE", help="a table of the items to recommend, with their features")
    add("--resume", action="store_true", help="continue from the checkpoint beside --out, if any")
    add("--from-fm", metavar="MODEL", help="start from a trained FM")
    add("--continue-from", metavar="MODEL", help="train a saved model further")
    add("--curves", metavar="PNG", help="draw the learning curves")
    add("--quiet", action="store_true", help="print no schema and no progress")
    for title, section in SECTIONS.items():
        group = parser.add_argument_group(title)
        _add_options(group, declared_in(section))
        if title == "run":
            group.add_argument(
                "--pretrain-set",
                type=setting,
                action="append",
                metavar="OPTION=VALUE",
                help="an option of that FM alone, such as epochs=10",
            )
    parser.epilog = f"presets: {', '.join(presets.names())}"


def _scoring_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("files", nargs="+", metavar="FILE", help=_FILES)
    _add_options(parser, ["backend", "device"])
    _add_options(parser.add_argument_group("reading"), declared_in(ReadingOptions))
    return parser


def _add_options(group: Any, names: Iterable[str]) -> None:
    for name, option in ((name, OPTIONS[name]) for name in names if OPTIONS[name].flag):
        parse, help = option.range.parse, option.help
        metavar = "N" if parse is int else "X" if parse is float else "TEXT"
        how: dict[str, Any] = {"type": parse, "metavar": metavar}
        if parse is json.loads:
            how = {"action": argparse.BooleanOptionalAction}
        elif option.range is PAIRS:
            how = {"type": assignment, "action": "append", "metavar": "NAME=VALUE"}
        elif option.range.wanted.startswith("one of"):
            help += f": {option.range.wanted}"
        if option.default is not None and not option.by_data:
            help += f" (default: {option.default})"
        group.add_argument(f"--{name.replace('_', '-')}", *option.flags, help=help, **how)
        if name == "day_first":
            group.add_argument(
                "--month-first", dest=name, action="store_const", const=False, help="the opposite"
            )
