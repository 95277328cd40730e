"""`_iofm_cuda` for the pretend cards: the emulator's build, with its launches issued as work."""

import ctypes
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import emulation

from iofm_ext.version import __version__
from pretend.memory import unobserved
from pretend.runtime import Work, describe

_Observer = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, *[ctypes.c_uint] * 3)


def install(patch, runtime):
    patch.setitem(sys.modules, "_iofm_cuda", _Module(runtime))


@functools.cache
def _emulator():
    """The module, the same as a C library, and the names of its functions by address."""
    path = Path(os.environ.get("IOFM_EMULATOR") or emulation.build())
    library = ctypes.CDLL(path)
    listing = subprocess.check_output(["nm", "--demangle", path], text=True)
    symbols = re.findall(r"^(\w+) [tTW] (?:void )?(?:[\w ()]+::)*(\w+)", listing, re.MULTILINE)
    offset = next(int(offset, 16) for offset, name in symbols if name == "add_card")
    base = ctypes.cast(library.add_card, ctypes.c_void_p).value - offset
    return emulation.load(path), library, {base + int(at, 16): name for at, name in symbols}


class _Module:
    __version__ = __version__

    def __init__(self, runtime):
        self._runtime = runtime

    @functools.cached_property
    def _numbers(self):
        """The emulator's own, of the cards."""
        return [_emulator()[1].add_card(*card[:3], 0) for card in self._runtime.cards]

    def check_device(self, index):
        _emulator()[0].check_device(self._numbers[index])

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        function = getattr(_emulator()[0], name)
        return function if name == "plans" else functools.partial(self._launch, function)

    def _launch(self, function, *arguments):
        """The last argument is the context of csrc/cuda/module.cpp."""
        runtime, (*arguments, (card, stream, tf32, allocate)) = self._runtime, arguments
        runtime.check_pointers(function.__name__, arguments, card)
        if stream != runtime.stream(card):
            raise RuntimeError(f"{function.__name__} was not given the current stream")
        _, library, names = _emulator()
        tensors = describe(arguments)

        def run(arguments, allocate):
            log = []

            def observe(kernel, *grid):  # The call's tensors are counted once, at its first launch.
                log.append(Work("cuda", names[kernel], () if log else tensors, grid=grid))
                return not runtime.driver

            def scratch(size):
                return runtime.memory.allocated(allocate(size), card)

            library.observe_launches(observer := _Observer(observe))
            try:
                with unobserved():
                    function(*arguments, (self._numbers[card], stream, tf32, scratch))
            finally:
                library.observe_launches(None)
                del observer
            return log

        runtime.issue(card, run(arguments, allocate), run, arguments, allocate)
