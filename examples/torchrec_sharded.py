"""Tables sharded over processes by TorchRec, with the fused IOFM interaction on top.

    torchrun --nproc-per-node=2 examples/torchrec_sharded.py

Each table lives in one process, which updates it during the backward pass. The interaction layer
is replicated. The log is generated.

TorchRec's FBGEMM is built for one release of torch, and --no-deps keeps pip from fetching its
CUDA build:

    pip install torch==2.14.1 tensordict pyre-extensions
    pip install --no-deps torchrec==1.9.2 fbgemm-gpu-cpu==1.9.0
"""

import gc

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

from iofm_ext.data.synthetic import click_log
from iofm_ext.models import Interaction
from iofm_ext.training import metrics

FIELDS = ["user", "item", "genre", "device"]
EMBED_DIM = 16
BATCH_SIZE = 256  # in each process
TEST_ROWS = 4096


class ShardedIOFM(nn.Module):
    def __init__(self, field_dims: list[int]) -> None:
        super().__init__()
        tables = [
            EmbeddingBagConfig(rows, EMBED_DIM, name=field, feature_names=[field])
            for field, rows in zip(FIELDS, field_dims, strict=True)
        ]
        # On the meta device no process ever allocates a table that is not its own.
        self.tables = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.interaction = Interaction(len(FIELDS), EMBED_DIM)
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, ids: Tensor) -> Tensor:
        """[B, m] -> [B]. TorchRec takes ids field by field, with the length of each bag."""
        flat = ids.T.flatten()
        pooled = self.tables(KeyedJaggedTensor(FIELDS, flat, lengths=torch.ones_like(flat)))
        embeddings = torch.stack([pooled[field] for field in FIELDS], 1)  # [B, m, k]
        return self.interaction(embeddings) + self.bias


def shard(model: ShardedIOFM) -> DistributedModelParallel:
    _apply_optimizer_in_backward(torch.optim.Adagrad, model.tables.parameters(), {"lr": 0.1})
    # Left alone, the planner would replicate tables as small as these.
    whole_tables = {field: ParameterConstraints(sharding_types=["table_wise"]) for field in FIELDS}
    planner = EmbeddingShardingPlanner(
        Topology(dist.get_world_size(), "cpu"), BATCH_SIZE, constraints=whole_tables
    )
    plan = planner.collective_plan(model, pg=dist.group.WORLD)
    return DistributedModelParallel(model, device=torch.device("cpu"), plan=plan)


def main() -> None:
    rank, processes = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)

    log = click_log(TEST_ROWS + 100 * BATCH_SIZE * processes)
    codes = [np.unique(log[field], return_inverse=True)[1] for field in FIELDS]
    ids, clicks = torch.from_numpy(np.stack(codes, 1)), torch.from_numpy(log["click"]).float()

    model = ShardedIOFM((ids.amax(0) + 1).tolist())
    sharded = shard(model)
    held = sum(bool(table.local_shards()) for table in model.tables.state_dict().values())
    print(f"process {rank} holds {held} of {len(FIELDS)} tables", flush=True)

    optimizer = torch.optim.Adam([model.bias, *model.interaction.parameters()], lr=0.01)
    for batch in torch.arange(TEST_ROWS + rank, len(ids), processes).split(BATCH_SIZE):
        loss = nn.functional.binary_cross_entropy_with_logits(sharded(ids[batch]), clicks[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    with torch.no_grad():  # Every process must take part, because each serves its tables.
        scores = sharded.eval()(ids[:TEST_ROWS])
    if rank == 0:
        print(f"test AUC {metrics.auc(clicks[:TEST_ROWS], scores):.3f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    gc.collect()  # or the sharded model keeps the group's threads running while Python exits
    dist.destroy_process_group()
