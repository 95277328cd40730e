"""Keeps torch's tracers off the pretend cards: they would ask a real one, and crash."""

from unittest import SkipTest

import torch

from pretend.memory import card_of


def install(patch):
    patch.setattr(torch, "compile", lambda model=None, **_: model or (lambda model: model))
    for module, name in ((torch.export, "export"), (torch.library, "opcheck")):
        patch.setattr(module, name, _on_the_host_only(getattr(module, name)))


def refuse(tracer):
    raise SkipTest(f"{tracer} cannot take the pretend device's tensors")


def _on_the_host_only(tracer):
    def checked(*args, **kwargs):
        if card_of((args, kwargs)) is not None:
            refuse(tracer.__name__)
        return tracer(*args, **kwargs)

    return checked
