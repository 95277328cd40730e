"""What Python sees: a tensor's device, moves, and `device=` arguments. ops.py has the rules."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pretend.memory import card_of, unobserved
from pretend.ops import Ops

_ANSWERS = {
    Tensor.device.__get__: lambda card: torch.device("cuda", card),
    Tensor.is_cuda.__get__: lambda card: True,
    Tensor.is_cpu.__get__: lambda card: False,
    Tensor.get_device: lambda card: card,
    Tensor.record_stream: lambda card: None,
}
_MOVES = (Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as)
# These fill host memory without an op, and then move it.
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


@contextmanager
def everything(runtime):
    calls = Calls(runtime)
    with calls, Ops(runtime, calls):
        yield


@contextmanager
def _targeting(runtime, card):
    before, runtime.thread.target = runtime.thread.target, card
    try:
        yield
    finally:
        runtime.thread.target = before


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, runtime, card, non_blocking):
        ctx.back = runtime, card_of(tensor), non_blocking
        with _targeting(runtime, card), torch._C.DisableTorchFunction():
            return torch.empty_like(tensor, device="cpu").copy_(tensor, non_blocking)

    @staticmethod
    def backward(ctx, gradient):
        return _Move.apply(gradient, *ctx.back), None, None, None


class Calls(TorchFunctionMode):
    def __init__(self, runtime):
        self._runtime = runtime

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in (torch.device, torch._C._nn._parse_to):
            return function(*args, **kwargs)
        card = card_of((args, kwargs))
        if card is not None:
            if function in _ANSWERS:
                return _ANSWERS[function](card)
            if function in (Tensor.numpy, Tensor.__array__) and not kwargs.get("force"):
                raise TypeError(f"can't convert cuda:{card} device type tensor to numpy")
            if function in (Tensor.numpy, Tensor.tolist):
                return function(self._moved(args[0].detach(), None), **kwargs)
            if function is Tensor.__deepcopy__:
                with unobserved():
                    return self._runtime.memory.place(function(*args), card)
        if function is Tensor.pin_memory:
            return args[0].clone()
        if function in _MOVES:
            return self._to(function, *args, **kwargs)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if kwargs.get("device") is not None:
            card, kwargs["device"] = self._resolve(kwargs["device"])
        with _targeting(self._runtime, card):
            if function in _BACKWARDS:
                return self._backward(function, args, kwargs)
            result = function(*args, **kwargs)
        return self._moved(result, card) if function in _FROM_DATA else result

    def _resolve(self, device):
        """The card, and the device to tell torch."""
        if isinstance(device, int) or torch.device(device).type == "cuda":
            return self._runtime.number(device), torch.device("cpu")
        return None, device

    def _moved(self, tensor, card, non_blocking=False):
        if card_of(tensor) == card:
            return tensor
        return _Move.apply(tensor, self._runtime, card, non_blocking)

    def _to(self, function, tensor, *args, **kwargs):
        if function is Tensor.cpu:
            args = ("cpu",)
        elif function is Tensor.cuda:
            device = kwargs.pop("device", args[0] if args else None)
            args, kwargs["device"] = (), "cuda" if device is None else device
        card = card_of(tensor)
        if args and isinstance(args[0], Tensor):
            card = card_of(args[0])
        elif args and not isinstance(args[0], torch.dtype | None):
            card, device = self._resolve(args[0])
            args = (device, *args[1:])
        elif kwargs.get("device") is not None:
            card, kwargs["device"] = self._resolve(kwargs["device"])
        if card == card_of(tensor):
            return tensor.to(*args, **kwargs)
        non_blocking = kwargs.get("non_blocking", any(item is True for item in args))
        return self._moved(tensor.to(*args, **kwargs | {"copy": False}), card, non_blocking)

    def _backward(self, function, args, kwargs):
        """A mode is off within the call that it handles, but a backward in Python needs it."""
        run = torch.autograd._engine_run_backward

        def run_intercepted(*args, **kwargs):
            with self:
                return run(*args, **kwargs)

        with mock.patch.object(torch.autograd, "_engine_run_backward", run_intercepted):
            return function(*args, **kwargs)
