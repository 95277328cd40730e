"""A model whose backward leaves the mean gradient of all the processes."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from iofm_ext.models import Model


def replicated(model: Model) -> nn.Module:
    replica = DistributedDataParallel(model)
    # Checks share the buffers. The constructor's name for this varies with the release.
    replica.broadcast_buffers = False
    if any(table.sparse for table in model.tables()):
        replica.register_comm_hook(replica.process_group, _average)
    return replica


def _average(group: dist.ProcessGroup, bucket: dist.GradBucket) -> Future[Tensor]:
    """Exchanges only a table's touched rows, by gathering them.

    NCCL has no sparse all-reduce, and gloo's can corrupt the heap.
    In torch 2.13, gloo's threads write each operation's name to one string without a lock. That
    operation's name is too long to be stored inline, so two threads may free it.
    """
    if not bucket.buffer().is_sparse:
        return allreduce_hook(group, bucket)
    own = bucket.buffer().coalesce()
    count = own.indices().new_full((1,), len(own.values()))
    counts = torch.cat(_gathered(count, [1] * group.size())).tolist()
    rows = torch.cat(_gathered(own.indices()[0], counts))
    values = torch.cat(_gathered(own.values(), counts)).div_(group.size())
    # A row may come from several processes. The optimizer adds its copies up, in this order.
    mean: Future[Tensor] = Future()
    mean.set_result(torch.sparse_coo_tensor(rows[None], values, own.shape, check_invariants=False))
    return mean


def _gathered(own: Tensor, lengths: list[int]) -> list[Tensor]:
    """Every process's tensor. They travel padded, for gloo takes one shape from all."""
    padded = own.new_zeros(max(lengths), *own.shape[1:])
    padded[: len(own)] = own
    received = [torch.empty_like(padded) for _ in lengths]
    dist.all_gather(received, padded)
    return [tensor[:length] for tensor, length in zip(received, lengths, strict=True)]
