"""`iofm demo`."""

import tempfile
from argparse import Namespace
from pathlib import Path

from iofm_ext import job
from iofm_ext.data.synthetic import click_log, write_click_log
from iofm_ext.trained import Predictor, model_file
from iofm_ext.trained.explain import explain

_FEWEST_ROWS = 100


def run(arguments: Namespace) -> None:
    if arguments.rows < _FEWEST_ROWS:
        raise ValueError(f"the demo needs at least {_FEWEST_ROWS} rows")
    if arguments.out:
        Path(arguments.out).mkdir()  # a new one, so that nothing is overwritten
        _show(Path(arguments.out), arguments.rows)
        print(f"\nThe logs and the model are in {arguments.out}.")
    else:
        with tempfile.TemporaryDirectory() as folder:
            _show(Path(folder), arguments.rows)
    print("\nOn your own data:  iofm train clicks.csv --label click --out clicks.model")


def _show(folder: Path, rows: int) -> None:
    train, test, saved = (folder / name for name in ("train.csv", "test.csv", "demo.model"))
    print(
        f"This click log of {rows:,} rows is generated, not real. Its clicks depend on pairs of\n"
        "fields: a user with an item, and a genre with a device.\n",
        flush=True,
    )
    write_click_log(train, rows, seed=0)
    write_click_log(test, rows // 4, seed=1)
    model_file.save(job.run(job.decide(train, {"label": "click"}), progress=True), saved)
    predictor = model_file.load(saved)
    baseline = Predictor.of(job.run(job.decide(train, {"label": "click", "model": "lr"})))

    print(f"\nOn {rows // 4:,} other generated rows:")
    for trained in (predictor, baseline):
        found = trained.evaluate(test)
        print(f"  {trained.plan.model:<5} AUC {found['auc']:.4f}  logloss {found['logloss']:.4f}")

    explanation = explain(predictor, predictor.encoder.encode(click_log(100, seed=2)))
    likeliest = int(explanation.score.argmax())
    chance = predictor.finish(explanation.score)[likeliest]
    print(f"\nWhy one row gets a click probability of {chance:.2f}, in log-odds:")
    for term in explanation.terms(likeliest, top=4):
        print(f"  {term.contribution:+.2f}  {term.name}")
