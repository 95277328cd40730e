"""The interaction in plain PyTorch: the definition that every kernel is tested against."""

import torch
from torch import Tensor
from torch.nn import functional as F

from iofm_ext.ops.dropout import keep_mask
from iofm_ext.ops.problem import Problem, pair_count, pair_fields


def gather(
    table: Tensor, index: Tensor, values: Tensor | None, sparse: bool
) -> tuple[Tensor, Tensor]:
    """The embeddings [B, m, k] and mask [B, m] that the table form stands for."""
    present = index >= 0
    if values is not None:
        present = present & (values != 0)
    scale = torch.where(present & (index >= table.shape[0]), torch.nan, 1.0).to(table.dtype)
    if values is not None:
        scale = scale * torch.where(present, values, 0).to(table.dtype)
    rows = F.embedding(index.clamp(0, table.shape[0] - 1), table, sparse=sparse)
    return rows * scale[..., None], present


def reference(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """y [B], a [B, l] and s [B, l] of a problem in the dense form."""
    embeddings, mask = problem.embeddings, problem.mask
    batch, fields, embed = embeddings.shape
    first, second = pair_fields(fields, embeddings.device)
    if mask is not None:
        embeddings = torch.where(mask[..., None], embeddings, 0)

    products = embeddings.index_select(1, first) * embeddings.index_select(1, second)
    hidden = F.linear(products * problem.input_aware, problem.weight, problem.bias).relu()
    logits = hidden @ problem.projection / problem.temperature

    weighted = products * problem.output_aware
    if problem.seed is not None:
        masks = 1 if problem.shared_dropout else pair_count(fields)
        weighted = weighted * keep_mask(problem.seed, problem.dropout, batch, masks, embed)
    pair_scores = weighted.sum(-1) / (1 - problem.dropout)

    if mask is None:
        attention = logits.softmax(-1)
    else:
        live = mask[:, first] & mask[:, second]
        # The lowest finite logit, not -inf, keeps a row with no live pair free of NaN.
        logits = torch.where(live, logits, torch.finfo(logits.dtype).min)
        attention = torch.where(live, logits.softmax(-1), 0)
        pair_scores = torch.where(live, pair_scores, 0)
    return (attention * pair_scores).sum(-1), attention, pair_scores
