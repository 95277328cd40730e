"""The little that training asks of torch.distributed. In a lone process all of it is a no-op."""

import importlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from iofm_ext.training.settings import choose_device


@contextmanager
def launched(device: str = "auto") -> Iterator[None]:
    """Join the other processes if torchrun started this one: NCCL on GPUs, gloo on CPUs."""
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or dist.is_initialized():
        yield
        return
    on_gpu = choose_device(device).type == "cuda"
    if on_gpu:
        if ":" in device:
            raise ValueError(f"each process takes its own GPU: use device cuda, not {device}")
        torch.cuda.set_device(choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}"))
    # DistributedDataParallel would import this later, and its default arguments would then keep
    # the group for good. A thread of the group that wakes while Python exits aborts the process.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group("nccl" if on_gpu else "gloo")
    yield
    # Not after an error: NCCL would wait here for peers that are themselves waiting for this one.
    dist.destroy_process_group()


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def is_writer() -> bool:
    """Whether this is the one process that prints and writes files."""
    return rank() == 0


def add_up(tensor: Tensor) -> Tensor:
    """The sum of `tensor` over the processes, on the CPU."""
    if world_size() > 1:
        tensor = tensor.to(_wire(), copy=True)
        dist.all_reduce(tensor)
    return tensor.cpu()


def copy_from_writer(tensors: Iterable[Tensor]) -> None:
    if world_size() > 1:
        for tensor in tensors:
            dist.broadcast(tensor, 0)


def from_writer(document: Any) -> Any:
    """The writer's JSON document, in every process."""
    if world_size() == 1:
        return document
    text = torch.frombuffer(bytearray(json.dumps(document).encode()), dtype=torch.uint8)
    length = int(add_up(torch.tensor(len(text) if is_writer() else 0)))
    received = add_up(text if is_writer() else text.new_zeros(length))
    return json.loads(received.numpy().tobytes())


def all_agree(document: Any) -> bool:
    """Whether every process passed an equal JSON document. All get the same answer."""
    differs = json.dumps(from_writer(document)) != json.dumps(document)
    return not add_up(torch.tensor(int(differs)))


@contextmanager
def reporting_lost_peers() -> Iterator[None]:
    """Turn the transport's error about a vanished process into one that says what to do."""
    try:
        yield
    except RuntimeError as error:
        # gloo raises a plain RuntimeError that starts with the place in its own source.
        if world_size() > 1 and (isinstance(error, dist.DistError) or "gloo/" in str(error)):
            raise ConnectionError(
                f"process {rank()} lost contact with another training process; "
                "start the job again with resume to continue from the last checkpoint"
            ) from error
        raise


def _wire() -> torch.device:
    return choose_device("cuda" if dist.get_backend() == "nccl" else "cpu")
