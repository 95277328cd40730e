"""One optimisation step. It never reads a value back to the host, so a CUDA graph can hold it."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from iofm_ext.models import Model
from iofm_ext.ops.backends import fuses_on_gpu
from iofm_ext.training import distributed
from iofm_ext.training.batches import Batch
from iofm_ext.training.settings import TrainSettings

_EAGER_STEPS = 3  # before a capture: they create optimizer state, load kernels and tune cuBLAS


class Updater(Protocol):
    """What a step needs of an optimizer."""

    @property
    def lags(self) -> bool: ...

    def catch_up(self, rows: Tensor | None = None) -> None: ...

    def step(self) -> Any: ...


def summed_loss(squared: bool, scores: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    """Half the squared error, or logloss."""
    labels = labels.to(scores.dtype)
    if squared:
        errors = scores - labels
        return torch.dot(errors, errors if weights is None else errors * weights) / 2
    return F.binary_cross_entropy_with_logits(scores, labels, weights, reduction="sum")


class Step:
    """Minimises the batch's summed loss over `batch_weight`, plus the model's penalty.

    `batch_weight` is that of an average batch, over all processes. Dividing by each batch's own
    weight would shrink the say of heavy rows.
    """

    def __init__(
        self, model: Model, optimizer: Updater, settings: TrainSettings, batch_weight: float
    ) -> None:
        self._model, self._optimizer = model, optimizer
        self._task, self._smoothing = settings.task, settings.label_smoothing
        self._parameters = list(model.parameters())
        self._lags = optimizer.lags and any(table.sparse for table in model.tables())
        self._rank, self._processes = distributed.rank(), distributed.world_size()
        self._forward: nn.Module = model
        if self._processes > 1:  # some builds of torch lack what this module imports
            from iofm_ext.training.replica import replicated

            self._forward = replicated(model)
        # Replicas average their gradients, and the shares of a batch must add up.
        self._scale = self._processes / batch_weight
        self.loss_sum = model.bias.new_zeros((), dtype=torch.float64)

    def __call__(self, batch: Batch) -> None:
        if self._lags:  # for the whole batch in every process, or their tables would drift apart
            self._optimizer.catch_up(self._model.table_rows(batch.ids))
        if self._processes > 1:
            batch = batch.share(self._rank, self._processes)
        scores = self._forward(batch.ids, batch.values)
        if self._task == "ranking":  # the loss is that of each pair's difference in score
            scores = scores[::2] - scores[1::2]
        self._descend(scores, batch)

    def _descend(self, scores: Tensor, batch: Batch) -> None:
        labels = batch.labels
        if self._smoothing:
            labels = labels * (1 - self._smoothing) + self._smoothing / 2
        self._differentiate(scores, labels, batch.weights)
        self._optimizer.step()
        for parameter in self._parameters:  # zero_grad() spends most of its time on profiler hooks
            parameter.grad = None

    def _differentiate(self, scores: Tensor, labels: Tensor, weights: Tensor | None) -> None:
        terms = (self._task == "regression", scores, labels, weights)
        slopes = None
        if fuses_on_gpu(scores):
            from iofm_ext.ops.triton.step.loss import add_loss  # which imports Triton

            root, slopes = scores, add_loss(self.loss_sum, *terms, self._scale)
        else:
            loss = summed_loss(*terms)
            self.loss_sum += loss.detach()
            root = loss * self._scale
        if (penalty := self._model.penalty()) is None or not penalty.requires_grad:
            root.backward(slopes)
        else:
            torch.autograd.backward([penalty, root], [None, slopes])


class GraphedStep:
    """Runs a step as a CUDA graph, with one graph for each of the few shapes that batches have.

    Every call is exactly one step: the warm-up runs on real batches, and a capture runs nothing.
    Dropout seeds come from torch's CUDA generator, which advances on each replay.
    """

    def __init__(self, step: Callable[[Batch], None]) -> None:
        self._step = step
        self._stream = torch.cuda.Stream()
        # The graphs can share memory because nothing that one allocates outlives its replay.
        self._pool = torch.cuda.graph_pool_handle()
        self._eager_steps: Counter[torch.Size] = Counter()
        self._inputs: dict[torch.Size, tuple[Tensor, Batch]] = {}
        self._graphs: dict[torch.Size, torch.cuda.CUDAGraph] = {}

    def __call__(self, batch: Batch) -> None:
        shape = batch.ids.shape
        inputs = self._at_fixed_addresses(batch)
        if self._eager_steps[shape] < _EAGER_STEPS:
            self._eager_steps[shape] += 1
            self._warm_up(inputs)
            return
        if shape not in self._graphs:
            self._graphs[shape] = self._capture(inputs)
        self._graphs[shape].replay()

    def _at_fixed_addresses(self, batch: Batch) -> Batch:
        """In one copy. For the warm-up too: Triton compiles anew for another alignment."""
        shape = batch.ids.shape
        # The widest type goes first, so that each part starts at a multiple of its own size.
        parts = {name: t for name, t in batch._asdict().items() if t is not None}
        names = sorted(parts, key=lambda name: -parts[name].element_size())
        pieces = [parts[name].reshape(-1).view(torch.uint8) for name in names]
        if shape not in self._inputs:
            memory = torch.cat(pieces)
            for name, piece in zip(names, memory.split([len(p) for p in pieces]), strict=True):
                parts[name] = piece.view(parts[name].dtype).view(parts[name].shape)
            self._inputs[shape] = memory, batch._replace(**parts)
        memory, inputs = self._inputs[shape]
        torch.cat(pieces, out=memory)
        return inputs

    def _warm_up(self, inputs: Batch) -> None:
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            self._step(inputs)
        main.wait_stream(self._stream)

    def _capture(self, inputs: Batch) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with (
            _collector_paused(),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            self._step(inputs)
        return graph


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Freeing an earlier run's graph, as the collector may at any moment, would void a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
