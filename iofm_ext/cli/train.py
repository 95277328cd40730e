"""`iofm train`."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from iofm_ext import job, presets
from iofm_ext.cli.files import check_outputs
from iofm_ext.options import OPTIONS
from iofm_ext.ranges import PAIRS
from iofm_ext.trained import model_file, pictures
from iofm_ext.training import distributed, storage


def run(arguments: Namespace) -> None:
    out = arguments.out
    checkpoint = None if storage.is_stream(out) else f"{out}.checkpoint"
    checkpoints = job.checkpoint_files(checkpoint) if checkpoint else []
    earlier = {name: getattr(arguments, name) for name in ("from_fm", "continue_from")}
    preset = arguments.preset and presets.locate(arguments.preset)
    inputs = [*arguments.files, *(arguments.valid or []), arguments.items, *earlier.values()]
    check_outputs([out, arguments.curves, *checkpoints], [*inputs, arguments.field_groups, preset])
    if arguments.curves:
        pictures.check_format(arguments.curves)
    if checkpoint:
        arguments.if_interrupted = "the same command with --resume continues from the checkpoint"

    with distributed.launched(arguments.device or "auto"):
        models: dict[str, Any] = {k: model_file.load(path) for k, path in earlier.items() if path}
        # The cache lies beside the model: the system's temporary folder may live in memory.
        folder = Path(out).parent if checkpoint else None
        decided = job.decide(
            arguments.files,
            _options(arguments),
            valid=arguments.valid,
            items=arguments.items,
            cache_folder=folder,
            checkpoint=checkpoint,
            resume=arguments.resume,
            **models,
        )
        trained = job.run(decided, not arguments.quiet)
        if not distributed.is_writer():
            return
        if checkpoint:
            storage.remove_partial_writes(out)
        model_file.save(trained, out)
        for file in checkpoints:
            file.unlink(missing_ok=True)
    if not arguments.quiet:
        print(f"saved {out}", file=sys.stderr)
    if arguments.curves:
        pictures.learning_curves(trained.history, arguments.curves)


def _options(arguments: Namespace) -> dict[str, Any]:
    options = {name: getattr(arguments, name, None) for name in OPTIONS}
    options |= {k: dict(v) for k, v in options.items() if v and OPTIONS[k].range is PAIRS}
    if arguments.pretrain_set and arguments.pretrain is not False:
        options["pretrain"] = dict(arguments.pretrain_set)
    return options
