"""Runs Python, and every Python that it starts, on the pretend device.

python tests/pretend/run.py [--cards 90,75] [--rocm] [--driver] -m iofm_ext doctor
"""

import argparse
import json
import os
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]


def environment(*architectures, rocm=False, driver=False):
    """For a child process; the arguments are those of `pretend.device`."""
    folders = [TESTS / "pretend/startup", TESTS.parent, TESTS, TESTS / "cuda"]
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    return os.environ | {
        "PRETEND_DEVICE": json.dumps([architectures, {"rocm": rocm, "driver": driver}]),
        "PYTHONPATH": os.pathsep.join([*map(str, folders), *inherited]),
        "TRITON_INTERPRET": str(int(not driver)),
    }


def main(words):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", default="90", help="the architecture of each card")
    parser.add_argument("--rocm", action="store_true", help="torch says that it is a ROCm build")
    parser.add_argument("--driver", action="store_true", help="compile and launch; run no kernel")
    own = 0
    while own < len(words) and words[own].startswith("--"):
        own += 2 if words[own] == "--cards" else 1
    options = parser.parse_args(words[:own])
    cards = [int(card.removeprefix("sm_")) for card in options.cards.split(",")]
    variables = environment(*cards, rocm=options.rocm, driver=options.driver)
    os.execve(sys.executable, [sys.executable, *words[own:]], variables)


if __name__ == "__main__":
    main(sys.argv[1:])
