"""Adagrad and Adam: settings, state and the choice of a backend."""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from iofm_ext.ops.backends import has_step_kernels
from iofm_ext.ops.native import on_huge_pages
from iofm_ext.ops.torch_private import without_compiler
from iofm_ext.optim import reference
from iofm_ext.optim.rule import Backend, Rule, Target, Update

Group = dict[str, Any]
_CLOCKS = ("clock", "row_clock")
_RATE_DRIFT = 0.08  # of the learning rate, after which all rows catch up
_NEGLIGIBLE_RATE = 0.01  # of the highest so far; below, a drift is measured against that


class RowOptimizer(Optimizer):
    """Updates the rows that a sparse gradient names; the others make up for it later.

    A dense optimizer moves every row in every step, by weight decay and momentum. Here each row
    remembers when it was last updated, and replays the steps it missed when it is next needed.
    """

    _squares_name: str

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        self._ticks: dict[tuple[int, torch.device], tuple[Tensor, float | None]] = {}
        super().__init__(params, defaults)

    def _rule(self, group: Group) -> Rule:
        raise NotImplementedError

    @property
    def lags(self) -> bool:
        """Whether rows without a gradient can fall behind, so that `catch_up` has work to do."""
        return any(_moves_idle_rows(self._rule(group)) for group in self.param_groups)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        work: dict[tuple[Backend, torch.device], dict[int, Update]] = {}
        for number, group in enumerate(self.param_groups):
            if not getattr(group["lr"], "is_cuda", False):  # reading it would wait for the GPU
                self._follow_rate(group, float(group["lr"]))
            rule = self._rule(group)
            for param in group["params"]:
                grad = param.grad
                if grad is None:
                    continue
                if grad.is_sparse and grad.sparse_dim() != 1:
                    grad = grad.to_dense()
                target = self._prepare(param, group, rule, grad.is_sparse)
                updates = work.setdefault((_backend_for(param), param.device), {})
                if number not in updates:
                    updates[number] = Update(rule, self._tick(number, param.device), [], [])
                updates[number].targets.append(target)
                updates[number].grads.append(grad)
        for (backend, _), updates in work.items():
            backend.step(list(updates.values()))
            changed = [target.param for update in updates.values() for target in update.targets]
            torch.autograd.graph.increment_version(changed)
        return loss

    def catch_up(self, rows: Tensor | None = None) -> None:
        """Apply the steps that rows of sparsely updated tables have missed.

        Without `rows`, to whole tables: call this before you evaluate or save the model. With
        `rows` (integers of any shape; those outside a table are skipped), to these rows of every
        table: call this before a forward pass, so that it reads what a dense optimizer would hold.
        """
        if rows is not None:
            if rows.is_floating_point() or rows.dtype == torch.bool:
                raise TypeError(f"rows must hold row numbers, not {rows.dtype}")
            rows = rows.reshape(-1).long().contiguous()
        for group in self.param_groups:
            self._catch_up(group, rows)

    def _catch_up(self, group: Group, rows: Tensor | None) -> None:
        work: dict[tuple[Backend, torch.device], list[Target]] = {}
        for param in group["params"]:
            if "row_clock" in self.state.get(param, ()):
                work.setdefault((_backend_for(param), param.device), []).append(self._target(param))
        for (backend, device), targets in work.items():
            backend.catch_up(self._rule(group), targets, None if rows is None else rows.to(device))
            torch.autograd.graph.increment_version([target.param for target in targets])

    def _follow_rate(self, group: Group, rate: float) -> None:
        """Missed steps are replayed at their mean rate, so they must all have had about that one.

        The group keeps the rate at which all rows were last up to date, and the highest such.
        """
        level, highest = group.setdefault("level_lr", (rate, rate))
        if abs(rate - level) > _RATE_DRIFT * max(level, _NEGLIGIBLE_RATE * highest):
            for param in group["params"]:
                _refuse_under_capture(param.device, "take one step at this rate, or call set_lr,")
            self._catch_up(group, None)
            group["level_lr"] = rate, max(rate, highest)

    def set_lr(self, lr: float | Sequence[float]) -> None:
        """Set one learning rate, or one per group. Steps captured in a CUDA graph follow it."""
        rates = lr if isinstance(lr, Sequence) else [lr] * len(self.param_groups)
        if len(rates) != len(self.param_groups):
            raise ValueError(f"got {len(rates)} rates for {len(self.param_groups)} groups")
        for rate in rates:
            _check_setting("lr", rate)
        for group, rate in zip(self.param_groups, rates, strict=True):
            self._follow_rate(group, float(rate))
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate
        for number, device in self._ticks:
            self._tick(number, device)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            _check_group(self.defaults | param_group)
        without_compiler(Optimizer.add_param_group)(self, param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            without_compiler(Optimizer.zero_grad)(self, set_to_none)
            return
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    def state_dict(self) -> dict[str, Any]:
        return cast(dict[str, Any], without_compiler(Optimizer.state_dict)(self))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of `state_dict`, after checking that it fits the parameters."""
        states: dict[Tensor, dict[str, Tensor]] = {}

        def take(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            states.update(self._restored_states(saved))
            return saved | {"state": {}}  # torch would round the clocks to the parameter's dtype

        def put(_: Optimizer) -> None:
            self.state.update(states)
            for number, device in self._ticks:
                self._tick(number, device)

        # Innermost, so that the user's hooks see the whole state, before and after.
        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(put, prepend=True),
        ):
            without_compiler(Optimizer.load_state_dict)(self, state_dict)

    def _restored_states(self, state_dict: dict[str, Any]) -> dict[Tensor, dict[str, Tensor]]:
        saved_groups = state_dict["param_groups"]
        sizes = [[len(g["params"]) for g in groups] for groups in (saved_groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"the saved groups hold {sizes[0]} parameters, ours hold {sizes[1]}")
        states = {}
        for saved_group, group in zip(saved_groups, self.param_groups, strict=True):
            if missing := sorted(self.defaults.keys() - saved_group.keys() - {"differentiable"}):
                raise ValueError(f"the state is not from {type(self).__name__}: it lacks {missing}")
            _check_group(saved_group)
            for key, param in zip(saved_group["params"], group["params"], strict=True):
                if saved := state_dict["state"].get(key):
                    states[param] = self._restored(param, saved, key)
        return states

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("_ticks", {})

    def _restored(self, param: Tensor, saved: dict[str, Tensor], key: Any) -> dict[str, Tensor]:
        expected = {"clock": (2,), self._squares_name: tuple(param.shape)}
        if self._rule(self.defaults).adam:
            expected["exp_avg"] = tuple(param.shape)
        if "row_clock" in saved:
            expected["row_clock"] = (*param.shape[:1], 2)
        found = {name: tuple(value.shape) for name, value in saved.items()}
        if found != expected:
            raise ValueError(f"the saved state of parameter {key} is {found}; expected {expected}")
        return {
            name: value.to(
                param.device,
                torch.float64 if name in _CLOCKS else _state_dtype(param.dtype),
                copy=True,
                memory_format=torch.contiguous_format,
            )
            for name, value in saved.items()
        }

    def _prepare(self, param: Tensor, group: Group, rule: Rule, sparse: bool) -> Target:
        """Create whatever state a step with this kind of gradient needs."""
        state = self.state[param]
        if not state:
            if not param.is_floating_point():
                raise TypeError(f"cannot optimize a parameter of {param.dtype}")
            _refuse_under_capture(param.device, "take one step")
            start, dtype = group.get("initial_accumulator_value", 0.0), _state_dtype(param.dtype)
            state["clock"] = param.new_zeros(2, dtype=torch.float64)
            state[self._squares_name] = _filled(param, param.shape, dtype, start)
            if rule.adam:
                state["exp_avg"] = _filled(param, param.shape, dtype, 0.0)
        if "row_clock" not in state:
            if sparse and _moves_idle_rows(rule):
                _refuse_under_capture(param.device, "take one step")
                state["row_clock"] = _filled(param, (len(param), 2), torch.float64, state["clock"])
        elif not sparse:
            _refuse_under_capture(param.device, "take one step")
            _backend_for(param).catch_up(rule, [self._target(param)], None)
            del state["row_clock"]
        return self._target(param)

    def _target(self, param: Tensor) -> Target:
        state = self.state[param]
        squares = state[self._squares_name]
        # The kernels trust these sizes.
        if (
            squares.shape != param.shape
            or squares.dtype is not _state_dtype(param.dtype)
            or squares.device != param.device
        ):
            raise ValueError(
                f"a parameter is now {tuple(param.shape)}, {param.dtype}, on {param.device}, and "
                "no longer fits its optimizer state: create a new optimizer"
            )
        return Target(param, state.get("exp_avg"), squares, state["clock"], state.get("row_clock"))

    def _tick(self, number: int, device: torch.device) -> Tensor:
        """A group's `Update.tick`, at a fixed address so that a CUDA graph can read it."""
        lr = self.param_groups[number]["lr"]
        tick, held = self._ticks.get((number, device), (None, None))
        if tick is None:
            tick = torch.zeros(3, dtype=torch.float64, device=device)
            tick[0].fill_(1)
        if isinstance(lr, Tensor):
            tick[1].copy_(lr.detach().reshape(()))
            self._ticks[number, device] = tick, None
        elif lr != held:
            _refuse_under_capture(device, "take one step at this rate, or call set_lr,")
            tick[1].fill_(lr)
            self._ticks[number, device] = tick, lr
        return tick


class Adagrad(RowOptimizer):
    """Adagrad (Duchi et al. 2011) with the defaults of `torch.optim.Adagrad`.

    `weight_decay` is an L2 term on every row, whether or not a sparse gradient names it.
    """

    _squares_name = "sum"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
    ) -> None:
        settings = {"lr": lr, "weight_decay": weight_decay, "eps": eps}
        super().__init__(
            params, settings | {"initial_accumulator_value": initial_accumulator_value}
        )

    def _rule(self, group: Group) -> Rule:
        return Rule(False, 0.0, 1.0, float(group["eps"]), float(group["weight_decay"]))


class Adam(RowOptimizer):
    """Adam (Kingma and Ba 2015) with the defaults of `torch.optim.Adam`.

    With sparse gradients it follows dense Adam, not `torch.optim.SparseAdam`: momentum and the L2
    term `weight_decay` go on acting on rows without a gradient.
    """

    _squares_name = "exp_avg_sq"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings)

    def _rule(self, group: Group) -> Rule:
        beta1, beta2 = map(float, group["betas"])
        return Rule(True, beta1, beta2, float(group["eps"]), float(group["weight_decay"]))


def _moves_idle_rows(rule: Rule) -> bool:
    return rule.adam or rule.weight_decay != 0


def _state_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def _check_setting(name: str, value: float, limit: float = math.inf) -> None:
    if not 0 <= value < limit:
        raise ValueError(f"{name} must be at least 0 and below {limit}, not {value}")


def _check_group(group: Group) -> None:
    for name in ("lr", "weight_decay", "eps", "initial_accumulator_value"):
        _check_setting(name, group.get(name, 0))
    betas = group.get("betas", (0, 0))
    if len(betas) != 2:
        raise ValueError(f"betas must be two numbers, not {betas}")
    for beta in betas:
        _check_setting("each of betas", beta, 1)


def _refuse_under_capture(device: torch.device, remedy: str) -> None:
    """Set-up that is captured would be repeated by every replay."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"{remedy} before capturing the optimizer in a CUDA graph")


def _filled(like: Tensor, shape: Sequence[int], dtype: torch.dtype, value: Any) -> Tensor:
    tensor = on_huge_pages(like.new_empty(shape, dtype=dtype))
    tensor[...] = value
    return tensor


def _backend_for(param: Tensor) -> Backend:
    if param.is_contiguous():
        if param.is_cpu and param.dtype in (torch.float32, torch.float64):
            return _load("native", param.device)
        if param.is_cuda and param.dtype is torch.float32:
            return _load("fused_gpu", param.device)
    return cast(Backend, reference)


@functools.cache
def _load(backend: str, device: torch.device) -> Backend:
    name = backend if has_step_kernels(device) else "reference"
    return cast(Backend, importlib.import_module(f"iofm_ext.optim.{name}"))
