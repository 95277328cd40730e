"""A pretend GPU: host tensors that say they are on a card, and are held to a card's rules.

`with pretend.device() as gpu:` makes "cuda" work in this process; run.py does so for a command.
"""

import sys
import threading
from contextlib import contextmanager

import emulation
import pytest

from pretend import cuda_module, interception, torch_cuda, tracers
from pretend.runtime import Runtime

_CARDS = (emulation.T4, emulation.A100, emulation.RTX_3090, emulation.H100)

current = None  # the Runtime, while there is a pretend device


@contextmanager
def device(*architectures, rocm=False, driver=False):
    """Gives the `Runtime` of one card for each architecture, such as 75; by default, of one H100.

    With `driver`, Triton compiles its kernels and launches them through a stand-in libcuda, and no
    kernel runs, Triton's or the CUDA module's. That needs a process without TRITON_INTERPRET.
    """
    runtime = Runtime([_card(number) for number in architectures or (90,)], driver)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "current", runtime)
        torch_cuda.install(patch, runtime, rocm)
        tracers.install(patch)
        cuda_module.install(patch, runtime)
        _install_triton(patch, runtime)
        patch.setattr(threading.Thread, "_bootstrap_inner", _intercepting_threads(runtime))
        _forget_devices()
        try:
            with interception.everything(runtime):
                yield runtime
        finally:
            _forget_devices()


def _card(architecture):
    like = next((card for card in _CARDS if card.architecture == architecture), emulation.RTX_3090)
    return like._replace(architecture=architecture)


def _install_triton(patch, runtime):
    try:
        from pretend import triton_launches
    except ModuleNotFoundError as error:
        if not error.name.startswith("triton"):
            raise
    else:
        triton_launches.install(patch, runtime)


def _intercepting_threads(runtime):
    """Torch's modes belong to one thread."""
    bootstrap = threading.Thread._bootstrap_inner

    def intercepted(thread):
        with interception.everything(runtime):
            bootstrap(thread)

    return intercepted


def _forget_devices():
    """The package caches what it has learnt about a device."""
    for name, module in list(sys.modules.items()):
        if name.startswith("iofm_ext.") and module is not None:
            for value in list(vars(module).values()):
                if hasattr(type(value), "cache_clear"):
                    value.cache_clear()
