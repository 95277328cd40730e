"""What each function of iofm_ext/ops/torch_private.py saves in a whole job, in CPU time.

python bench/private_api.py
"""

import resource
import subprocess
import sys
import time
from unittest import mock

from iofm_ext import Classifier
from iofm_ext.data.synthetic import click_log
from iofm_ext.ops import backends

_SMALL_JOB = """
import iofm_ext, iofm_ext.optim.optimizers as optimizers
from iofm_ext.data.synthetic import click_log
if {public}:
    optimizers.without_compiler = lambda method: method
iofm_ext.Classifier().fit(click_log(3000), "click")
"""


def one_row(model: Classifier, public: bool) -> float:
    row = {name: column[0] for name, column in click_log(1).items()}
    with mock.patch.object(backends, "is_intercepted", lambda: public):
        began = time.process_time()
        for _ in range(300):
            model.predict_proba(row)
        return (time.process_time() - began) / 300


def small_job(public: bool) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, "-c", _SMALL_JOB.format(public=public)], check=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def training(public: bool) -> float:
    with mock.patch.object(backends, "is_intercepted", lambda: public):
        began = time.process_time()
        Classifier(epochs=5).fit(click_log(3000), "click")
        return time.process_time() - began


if __name__ == "__main__":
    fitted = Classifier(epochs=1).fit(click_log(1000), "click")
    for name, measure, rounds in (
        ("is_intercepted, scoring one row", lambda public: one_row(fitted, public), 7),
        ("is_intercepted, training on 3,000 rows", training, 3),
        ("without_compiler, a process that trains on 3,000 rows", small_job, 1),
    ):
        times = [(measure(False), measure(True)) for _ in range(rounds)]
        ours, public = map(min, zip(*times, strict=True))
        print(f"{name}: {ours:.4g} s; with public API {public / ours:.2f} times that", flush=True)
