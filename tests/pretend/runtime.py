"""The state of the pretend cards, and the one way by which work reaches them."""

import threading
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from pretend.memory import Memory, arrays_in, card_of, map_tensors, name_of, tensors_in, unobserved


class Work(NamedTuple):
    """An entry of a log."""

    kind: str  # "aten", "copy", "triton" or "cuda"
    name: str  # of the op or the kernel; for a copy, its direction, as in "host to device"
    tensors: tuple[tuple[tuple[int, ...], int], ...]  # the shape and bytes of each, results last
    waits: bool = False  # whether the host waits for it
    grid: tuple[int, int, int] | None = None
    launch: Any = None  # what the stand-in driver received

    @property
    def bytes(self):
        return sum(size for _, size in self.tensors)


def describe(value):
    """`Work.tensors`: a tensor that comes twice counts once, and so do broadcast elements."""
    arrays = arrays_in(value)
    with unobserved():
        distinct = {(x.data_ptr(), x.shape): x for x in arrays}.values()
        return tuple(
            (tuple(x.shape), min(x.nbytes, x.untyped_storage().nbytes())) for x in distinct
        )


class _Thread(threading.local):
    def __init__(self):
        self.card = 0  # the current one
        self.streams = {}  # the current one of each card, unless that is its default stream
        self.capture = None  # the graph
        self.target = None  # the card of the call from Python that is under way


class Runtime:
    def __init__(self, cards, driver):
        self.cards, self.driver = cards, driver
        # NaN and -1 expose a read of unwritten memory, but would be bad indices if no kernel runs.
        self.memory = Memory(blank=0 if driver else 0xFF)
        self.generators = [torch.Generator() for _ in cards]
        self.thread = _Thread()
        self.graphs = []  # all that were captured; each has its `log` and its count of `replays`
        self.waiting_fails = False  # torch.cuda.set_sync_debug_mode
        self._logs = []

    @contextmanager
    def log(self):
        """Gives a list that fills with the `Work` that the cards run, replayed work included."""
        self._logs.append([])
        try:
            yield self._logs[-1]
        finally:
            self._logs.pop()

    def number(self, device=None):
        """The card of a device, a name or a number."""
        if device is not None and not isinstance(device, int):
            device = torch.device(device)
            if device.type != "cuda":
                raise ValueError(f"Expected a cuda device, but got: {device}")
            device = device.index
        if device is not None and not 0 <= device < len(self.cards):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return self.thread.card if device is None else device

    def stream(self, card):
        """The handle of the card's current stream."""
        return getattr(self.thread.streams.get(card), "cuda_stream", 0)

    def wait(self, what):
        """The host waits for a card."""
        if self.thread.capture:
            raise RuntimeError(
                f"CUDA error: operation not permitted when stream is capturing: {what}"
            )
        if self.waiting_fails:
            raise RuntimeError(f"called a synchronizing CUDA operation: {what}")

    def check_pointers(self, kernel, arguments, card):
        for tensor in tensors_in(arguments):
            if card_of(tensor) != card and tensor.data_ptr():
                raise ValueError(
                    f"{kernel} runs on cuda:{card}, and cannot access a pointer argument "
                    f"on {name_of(card_of(tensor))}"
                )

    def issue(self, card, log, repeat, *arguments):
        """Takes note of work that has run. A replay would call `repeat(*arguments)`."""
        graph = self.thread.capture
        if graph is None:
            return self.record(log)
        if self.stream(card) not in graph.streams:  # a card would run it once, outside the graph
            raise RuntimeError(f"work on a stream that is not capturing: {log}")
        graph.log += log
        with unobserved():  # A graph holds addresses, and the values of the host's numbers.
            frozen = map_tensors(lambda x: x.clone() if card_of(x) is None else x.data, arguments)
        graph.calls.append((repeat, frozen))

    def record(self, log):
        for open_log in self._logs:
            open_log += log

    @contextmanager
    def drawing_on(self, card):
        """Each card has random numbers of its own."""
        host = torch.get_rng_state()
        torch.set_rng_state(self.generators[card].get_state())
        try:
            yield
        finally:
            self.generators[card].set_state(torch.get_rng_state())
            torch.set_rng_state(host)
