"""Stand-ins for what torch.cuda asks of the driver. Its context managers run as they are."""

from types import SimpleNamespace

import torch

from pretend import streams

_MEMORY_BYTES = 16 << 30


def install(patch, runtime, rocm):
    thread, memory, number = runtime.thread, runtime.memory, runtime.number
    Stream = type("Stream", (streams.Stream,), {"runtime": runtime})

    def exchange_device(index):
        if index < 0:
            return -1
        before, thread.card = thread.card, number(index)
        return before

    def default_stream(device=None):
        stream = Stream(device)
        stream.cuda_stream = 0
        return stream

    def current_stream(device=None):
        return thread.streams.get(number(device)) or default_stream(device)

    def set_stream(stream):
        thread.card = stream.device.index
        thread.streams[thread.card] = stream

    def properties(device=None):
        card = runtime.cards[number(device)]
        return SimpleNamespace(
            name=f"Pretend sm_{card.architecture}",
            major=card.architecture // 10,
            minor=card.architecture % 10,
            multi_processor_count=card.multiprocessors,
            shared_memory_per_block_optin=card.shared_bytes,
            total_memory=_MEMORY_BYTES,
            warp_size=32,
        )

    def generator(device=None):
        return runtime.generators[number(device)]

    def set_sync_debug_mode(debug_mode):
        runtime.waiting_fails = debug_mode in ("error", 2)

    stand_ins = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda including_emulation=True: True,
        "init": lambda: None,
        "device_count": lambda: len(runtime.cards),
        "current_device": lambda: thread.card,
        "set_device": lambda device: exchange_device(number(device)),
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": exchange_device,
        "get_device_properties": properties,
        "Stream": Stream,
        "Event": streams.Event,
        "default_stream": default_stream,
        "current_stream": current_stream,
        "set_stream": set_stream,
        "synchronize": lambda device=None: runtime.wait("torch.cuda.synchronize"),
        "set_sync_debug_mode": set_sync_debug_mode,
        "_sleep": lambda cycles: None,
        "CUDAGraph": type("CUDAGraph", (streams.CUDAGraph,), {"runtime": runtime}),
        "graph_pool_handle": lambda: (0, 0),
        "is_current_stream_capturing": lambda: thread.capture is not None,
        "manual_seed": lambda seed: generator().manual_seed(seed),
        "manual_seed_all": lambda seed: [each.manual_seed(seed) for each in runtime.generators],
        "get_rng_state": lambda device="cuda": generator(device).get_state(),
        "set_rng_state": lambda new_state, device="cuda": generator(device).set_state(new_state),
        "memory_allocated": lambda device=None: memory.used,
        "max_memory_allocated": lambda device=None: memory.peak,
        "reset_peak_memory_stats": lambda device=None: setattr(memory, "peak", memory.used),
        "mem_get_info": lambda device=None: (_MEMORY_BYTES - memory.used, _MEMORY_BYTES),
    }
    for name, stand_in in stand_ins.items():
        patch.setattr(torch.cuda, name, stand_in)
    patch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: None)
    patch.setattr(torch.cuda.graph, "default_capture_stream", None)
    patch.setattr(torch._C, "_cuda_getCurrentRawStream", runtime.stream, raising=False)
    patch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
    patch.setattr(torch.version, "cuda", None if rocm else "13.0")
    patch.setattr(torch.version, "hip", "7.0.0" if rocm else None)
