"""`fit`: check the inputs, set a run up, and drive it to its end."""

import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np
import torch

from iofm_ext.models import Model
from iofm_ext.models.tables import check_fits
from iofm_ext.training import distributed
from iofm_ext.training.checkpoint import DECIDING, Checkpoint
from iofm_ext.training.history import Check, History
from iofm_ext.training.objective import Objective
from iofm_ext.training.progress import Progress
from iofm_ext.training.randomness import own_draws
from iofm_ext.training.run import Run
from iofm_ext.training.scoring import predict_scores
from iofm_ext.training.settings import TrainSettings, choose_device
from iofm_ext.training.sources import Source, read
from iofm_ext.training.storage import PathLike

OnCheck = Callable[[Check], object]  # one that returns True stops the run


def fit(
    model: Model,
    train: Source,
    valid: Source | None = None,
    settings: TrainSettings | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    progress: bool = False,
    *,
    label_scale: float = 1.0,
    identity: Mapping[str, Any] | None = None,
    on_check: OnCheck | None = None,
) -> History:
    """Train `model` in place. It ends on the settings' device, in eval mode, with its best weights.

    Without `valid`, every epoch is run and the last weights are kept. In a process group, every
    process makes the same call, with all of the rows.

    `checkpoint` is a file to keep up to date, and with `resume` to continue from. It outlives the
    run, for the caller to delete once the model is safe. `identity` is any further JSON that a
    resumed run must match. `label_scale` multiplies the RMSE of standardised labels.
    """
    settings = settings or TrainSettings()
    if settings.task == "recommend":
        raise ValueError("the recommend task needs a log's histories: use Recommender")
    fitting = Fitting(Objective(model, train, valid, settings, label_scale=label_scale))
    return fitting.run(checkpoint, resume, progress, identity, on_check)


class Fitting:
    """`fit` in two steps. The first writes nothing, and refuses whatever can be refused."""

    def __init__(self, objective: Objective) -> None:
        model, train, settings = objective.model, objective.rows, objective.settings
        self.model, self.objective, self._data = model, objective, objective.checksums
        self._device = choose_device(settings.device)
        batch_size = settings.batch_size_for(len(train))
        if objective.feed.smallest_batch < distributed.world_size():
            raise ValueError(
                f"{len(train)} rows in batches of {batch_size} cannot be shared among "
                f"{distributed.world_size()} processes: raise batch_size, or use fewer processes"
            )
        self._reads = min(batch_size, len(train)) * read(train, 0, 1).ids.shape[1]
        self._sparse = _use_sparse(model, settings, self._device, self._reads)
        _check_memory(model, settings, self._device, self._sparse, objective.held_by is not None)
        predict_scores(model.to(self._device), read(train, 0, 2))  # a kernel may refuse its sizes
        self._agree(_describe(model, settings) | self._data)

    def run(
        self,
        checkpoint: PathLike | None,
        resume: bool,
        progress: bool,
        identity: Mapping[str, Any] | None,
        on_check: OnCheck | None,
    ) -> History:
        if resume and checkpoint is None:
            raise ValueError("resume needs the path of a checkpoint")
        objective = self.objective
        model, settings, feed = self.model, objective.settings, objective.feed
        # What a user chose comes first, for an error names the first differences.
        described = {**_describe(model, settings), **(identity or {}), **self._data}
        self._agree(described)
        with ExitStack() as stack:
            stack.enter_context(distributed.reporting_lost_peers())
            stack.enter_context(_in_training(model, self._device, self._sparse))
            _start_bias(model, settings.task, objective.seen.mean_label)
            run = Run(objective, _sweep_steps(model, self._reads))
            file = None if checkpoint is None else Checkpoint(checkpoint, described)
            if file is not None and resume and (saved := file.read()) is not None:
                run.load(*saved)
                del saved

            writer = distributed.is_writer()
            display = Progress(progress and writer, run.step, feed.steps_per_epoch)
            stack.callback(display.close)
            batches = stack.enter_context(closing(feed.batches(run.step)))
            while run.history.stopped is None:
                check = run.run_leg(batches)
                display.advance(run.step)
                if file and writer and (run.history.stopped or file.is_due(bool(check))):
                    file.write(*run.state())
                if check is not None:
                    display.checked(run.history)
                    if _asks_to_stop(on_check, check):
                        run.history.stopped = "callback"
            run.restore_best()
            display.finished(run.history)

        if run.history.stopped == "diverged":
            _report_divergence(run.history, run.step / feed.steps_per_epoch)
        return run.history

    @staticmethod
    def _agree(described: dict[str, Any]) -> None:
        with distributed.reporting_lost_peers():
            if not distributed.all_agree(described):
                raise ValueError("the processes were given different data, models or settings")


def _asks_to_stop(on_check: OnCheck | None, check: Check) -> bool:
    """In any process. Only True does, not the count that a callback's `write` may return."""
    answer = None if on_check is None else on_check(check)
    return bool(distributed.add_up(torch.tensor(int(answer is True or answer is np.True_))))


def _describe(model: Model, settings: TrainSettings) -> dict[str, Any]:
    """All but the data that decides the result."""
    options = dict(model.config())
    options["field_dims"] = f"{zlib.crc32(str(list(model.field_dims)).encode()):08x}"
    chosen = {name: getattr(settings, name) for name in DECIDING}
    chosen["monitor"] = settings.monitored
    return {
        "model": type(model).__name__,
        **chosen,
        **{f"model {k}": v for k, v in options.items()},
    }


def _start_bias(model: Model, task: str, mean_label: float) -> None:
    """Start an untrained bias at the base rate, which all the embeddings would learn otherwise."""
    if task in ("binary", "regression") and model.bias.requires_grad and not model.bias.any():
        mean = torch.tensor(mean_label, dtype=torch.float64)
        torch.nn.init.constant_(model.bias, float(mean.logit(1e-6) if task == "binary" else mean))


def _use_sparse(model: Model, settings: TrainSettings, device: torch.device, reads: int) -> bool:
    """Whether tables get sparse gradients, when a step reads `reads` of their rows."""
    if settings.sparse is not None:
        return settings.sparse
    # On a GPU, streaming through a table is cheap, and sorting rows is not.
    most_dense_rows = 16 * reads if device.type == "cuda" else reads
    return any(table.num_embeddings > most_dense_rows for table in model.tables())


def _check_memory(
    model: Model, settings: TrainSettings, device: torch.device, sparse: bool, anchored: bool
) -> None:
    copies = {
        "weights": 1,
        "optimizer state": 2 if settings.optimizer == "adam" else 1,
        "earlier weights and their shifts": 2 * anchored,
        "gradients": not sparse,
        "average": settings.average_epochs > 0,
        "best weights": device.type == "cpu",
    }
    size = sum(parameter.numel() for parameter in model.parameters())
    what = f"training {size:,} parameters ({', '.join(k for k, n in copies.items() if n)})"
    check_fits(what, size * sum(copies.values()), model.bias.new_empty(0, device=device))


def _sweep_steps(model: Model, reads: int) -> int:
    """The model's size, over the number of weights that one step touches."""
    size = sum(parameter.numel() for parameter in model.parameters())
    untouched = sum(max(t.num_embeddings - reads, 0) * t.embedding_dim for t in model.tables())
    return -(-size // (size - untouched))


@contextmanager
def _in_training(model: Model, device: torch.device, sparse: bool) -> Iterator[None]:
    """Leaves the caller's random state, current GPU and choice of sparse tables as they were."""
    with own_draws(device), torch.enable_grad(), model.sparse_tables(sparse):
        try:
            model.to(device).train().zero_grad()
            yield
        finally:
            model.eval()


def _report_divergence(history: History, epoch: float) -> None:
    what = f"the loss stopped being finite by epoch {epoch:.2f}"
    advice = "lower the learning rate, or scale down very large values and labels"
    if history.best_index is None:
        raise ValueError(f"{what}, before there were trained weights to keep: {advice}")
    kept = f"the weights of epoch {history.best.epoch:.2f} were kept"
    if distributed.is_writer():
        warnings.warn(f"{what}, so {kept}: {advice}", RuntimeWarning, stacklevel=4)
