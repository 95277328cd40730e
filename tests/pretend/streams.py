"""Streams, events and graphs. All work runs at once, in the order in which it is issued."""

import itertools
import time

import torch

from pretend.memory import unobserved

_handles = itertools.count(1)


class Stream:
    runtime = None

    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", self.runtime.number(device))
        self.cuda_stream = next(_handles)

    def __eq__(self, other):
        return isinstance(other, Stream) and vars(self) == vars(other)

    def wait_stream(self, stream):
        graph = self.runtime.thread.capture
        if graph and stream.cuda_stream in graph.streams:
            graph.streams.add(self.cuda_stream)

    def wait_event(self, event):
        self.wait_stream(event.stream)

    def record_event(self, event=None):
        event = event or torch.cuda.Event()
        event.record(self)
        return event

    def synchronize(self):
        self.runtime.wait("Stream.synchronize")


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._timed = enable_timing

    def record(self, stream=None):
        self.stream, self._time = stream or torch.cuda.current_stream(), time.perf_counter()

    def synchronize(self):
        self.stream.synchronize()

    def elapsed_time(self, end_event):
        if not (self._timed and end_event._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'")
        return 1000 * (end_event._time - self._time)


class CUDAGraph:
    """Captured work does run, for later work needs its results' shapes, and is then undone."""

    runtime = None

    def __init__(self):
        self.log, self.calls, self.replays = [], [], 0

    def capture_begin(self, pool=None, capture_error_mode="global", check_input_liveness=False):
        runtime = self.runtime
        self.streams = {runtime.stream(runtime.thread.card)}
        if self.streams == {0} or runtime.thread.capture or self in runtime.graphs:
            raise RuntimeError("a graph is captured once, on a stream that is not the default one")
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(f"Unknown capture error mode {capture_error_mode}")
        self._before = runtime.memory.snapshot(), [g.get_state() for g in runtime.generators]
        runtime.thread.capture = self

    def capture_end(self):
        runtime, (memory, states) = self.runtime, vars(self).pop("_before")
        runtime.thread.capture = None
        runtime.memory.restore(memory)
        for generator, state in zip(runtime.generators, states, strict=True):
            generator.set_state(state)
        runtime.graphs.append(self)

    def replay(self):
        if self.runtime.thread.capture or self not in self.runtime.graphs:
            raise RuntimeError("a replay needs a finished capture, and cannot be captured")
        with torch.inference_mode(), unobserved():
            for repeat, arguments in self.calls:
                repeat(*arguments)
        self.replays += 1
        self.runtime.record(self.log)

    def pool(self):
        return 0, 0
