"""The loop's settings, which options.py declares, and the device that they name."""

import torch

from iofm_ext.options import TrainSettings

__all__ = ["TrainSettings", "choose_device"]


def choose_device(name: str = "auto") -> torch.device:
    """The device that a `device` setting stands for on this machine."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, number = name.partition(":")
    if kind not in ("cpu", "cuda") or (colon and not number.isdecimal()):
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cpu":
        return torch.device("cpu")
    if int(number or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {name!r}, but torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(number) if number else torch.cuda.current_device())
