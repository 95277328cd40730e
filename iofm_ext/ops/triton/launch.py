"""Turns a problem into kernel launches: two forward and three backward."""

import functools
from typing import Any

import torch
from torch import Tensor

from iofm_ext.ops.cuda import tf32_allowed
from iofm_ext.ops.dropout import drop_threshold
from iofm_ext.ops.native import empty_gradients
from iofm_ext.ops.problem import Gradients, Outputs, Problem, pair_count
from iofm_ext.ops.triton import backward_kernels, forward_kernels, packing
from iofm_ext.ops.triton.runtime import card, ceil_div, launch, round_up
from iofm_ext.ops.triton.state import State, padded_sizes, rescores, state_bytes, view_state
from iofm_ext.ops.triton.tiles import Tile, choose_tiling, group_pairs, split_pairs

MAX_ROWS = 2**31 - 2**16  # row numbers are int32, with room for a tile past the end


@functools.cache
def _tile_options(tile: Tile, **constants: int) -> dict[str, Any]:
    sizes = {"SAMPLES": tile.samples, "COLUMNS": tile.columns, "UNITS": tile.units}
    compiler = {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": tile.registers}
    return sizes | compiler | constants


def _source(problem: Problem) -> tuple[Tensor | None, ...]:
    return problem.embeddings, problem.mask, problem.index, problem.values


def _sizes(problem: Problem) -> tuple[int, int, int]:
    """B, m and N."""
    return *problem.sizes[:2], 0 if problem.index is None else len(problem.embeddings)


def _dropout(problem: Problem) -> tuple[Tensor | None, int | None, int]:
    """The seed, the threshold, and 1 if each pair has its own mask."""
    threshold = None if problem.seed is None else drop_threshold(problem.dropout)
    return problem.seed, threshold, int(not problem.shared_dropout)


def forward(problem: Problem, outputs: Outputs) -> None:
    state = _score(problem, outputs)
    if outputs.attention is not None:
        batch, pairs = outputs.attention.shape
        launch(
            forward_kernels.list_pairs,
            tuple(ceil_div(size, forward_kernels.LISTED.value) for size in (batch, pairs)),
            *(state.logits, state.pair_scores, state.softmaxes, *outputs[1:3]),
            *(batch, pairs, padded_sizes(problem).stride),
        )


def forward_part(problem: Problem, scores: Tensor) -> Tensor:
    softmaxes = _score(problem, Outputs(scores, None, None, None)).softmaxes.view(4, -1)
    softmaxes[1].reciprocal_()
    return softmaxes[:2, : len(scores)]


def _score(problem: Problem, outputs: Outputs) -> State:
    scores, buffer, listed = outputs.scores, outputs.state, outputs.attention is not None
    save = buffer is not None or listed
    batch, fields, table_rows = sizes = _sizes(problem)
    stride, width, height = padded = padded_sizes(problem)
    embeddings, (pairs, embed) = problem.embeddings, problem.input_aware.shape
    if max(table_rows, stride * max(fields, 4)) > MAX_ROWS:  # a softmax is 4 numbers
        raise ValueError(
            f"the Triton kernels take up to {MAX_ROWS} table rows, and as many fields in a batch; "
            f"got N={table_rows}, B={batch} and m={fields}"
        )
    if buffer is None:
        buffer = embeddings.new_empty(state_bytes(problem, save), dtype=torch.uint8)
    state = view_state(problem, buffer, save)
    if listed and rescores(problem):
        state = state._replace(pair_scores=torch.empty_like(state.logits))
    tiling = choose_tiling(problem.sizes, card(buffer.device))
    tile = tiling.forward if embeddings.dtype == torch.float32 else tiling.forward_16_bit
    if tiling.resident and problem.values is not None:  # they do not fit the narrow tiles' limit
        tile = tile._replace(registers=255)
    tiles = ceil_div(stride, tile.samples)
    splits, span = split_pairs(pairs, tiles, tile, card(buffer.device))
    arrivals = buffer.new_empty(tiles, dtype=torch.int32)
    partials = buffer.new_empty(splits * 4 * stride, dtype=torch.float32)

    launch(
        packing.pack,
        (ceil_div(max(pairs * width, height * width, tiles), packing.ELEMENTS.value),),
        *(*problem[1:6], *state[:5], arrivals, pairs, embed, len(problem.bias), tiles),
        *(width, height, 1 / (1 - problem.dropout)),
        maxnreg=128,
    )
    split = embeddings.dtype == torch.float32 and not tf32_allowed()
    apart = embeddings.dtype == torch.float32 or card(buffer.device).capability >= 90
    launch(
        forward_kernels.score_samples,
        (tiles * splits,),
        *(_source(problem), state.aware, state.forward_weight, state.layer, arrivals, partials),
        *(scores, state.softmaxes, state.saved if save else None, *_dropout(problem)),
        *(*sizes, pairs, embed, *padded, padded.words, splits, span, 1 / problem.temperature),
        **_tile_options(tile, RESIDENT=tiling.resident, SPLIT=split, APART=apart),
    )
    return state


def _bfloat16_parts(dtype: torch.dtype) -> int:
    """Backward multiplies in bfloat16, 8 bits a part: float16 lacks the range for gradients."""
    if dtype == torch.float32 and not tf32_allowed():
        return 3
    return 1 if dtype == torch.bfloat16 else 2


def backward(problem: Problem, buffer: Tensor, grad_scores: Tensor) -> Gradients:
    batch, fields, embed, hidden = problem.sizes
    stride, width, height = padded = padded_sizes(problem)
    pairs, state = pair_count(fields), view_state(problem, buffer)
    tiling = choose_tiling(problem.sizes, card(buffer.device))
    parts, coldness = _bfloat16_parts(problem.embeddings.dtype), 1 / problem.temperature
    embedded = (_source(problem), state.aware)
    saved = (state.softmaxes, state.saved, grad_scores, *_dropout(problem))
    gradients = empty_gradients(problem)

    tile = tiling.embeddings
    launch(
        backward_kernels.embedding_gradients,
        (ceil_div(batch, tile.samples) * fields * ceil_div(width, tile.columns),),
        *(*embedded, state.scaled_parts, *saved, gradients.embeddings),
        *(*_sizes(problem), embed, hidden, *padded, padded.words, coldness),
        **_tile_options(tile, RESIDENT=tiling.resident, PARTS=parts),
    )

    tile = tiling.parameters
    unit_tiles = ceil_div(hidden, tile.units)
    weight_tiles = unit_tiles * ceil_div(width, tile.columns)
    # Each program leaves a partial sum, so there are only as many as keep the card busy.
    wanted = 16 * card(buffer.device).processors // (tile.warps * weight_tiles)
    groups, span = group_pairs(fields, wanted)
    shard_size = round_up(ceil_div(stride, max(wanted // pairs, 1)), tile.samples)
    shards = ceil_div(stride, shard_size)
    lengths = (unit_tiles * pairs * width, pairs * width, groups * height * width, groups * height)
    scratch = state.layer.new_empty(shards * sum(lengths))
    partials = scratch.split_with_sizes([shards * length for length in lengths])
    launch(
        backward_kernels.parameter_partials,
        (groups * weight_tiles, shards),
        *(*embedded, state.scaled_weight, *saved, *partials, *_sizes(problem), embed),
        *(*padded, padded.words, groups, span, unit_tiles, shard_size, coldness),
        **_tile_options(tile, PARTS=parts),
    )

    planes, columns = (512, 16) if width <= 64 else (32, 256)
    launch(
        backward_kernels.sum_partials,
        (hidden + ceil_div(pairs * width, backward_kernels.ELEMENTS.value),),
        *(*partials, problem.weight, state.layer, *gradients[1:6], pairs, embed, hidden),
        *(width, height, shards, groups, unit_tiles, 1 / (1 - problem.dropout), planes, columns),
        num_warps=8,
        maxnreg=128,
    )
    return gradients
