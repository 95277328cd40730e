"""The pretend device keeps to a card's rules. Without that, the jobs on it would show nothing."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from iofm_ext import interaction
from iofm_ext.ops import function
from iofm_ext.ops.backends import resolve
from pretend import run

triton = pytest.importorskip("triton")
tl = triton.language
CUDA = torch.device("cuda", 0)


@pytest.fixture
def device(pretending):
    return pretending(90, 75)


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def op_arguments():
    shapes = [(5, 3, 4), (3, 4), (3, 4), (2, 4), (2,), (2,)]
    return [torch.randn(shape, device="cuda", requires_grad=True) for shape in shapes]


@triton.jit
def add_all(tensors, launches, amount):
    for number in tl.static_range(len(tensors)):
        tl.store(tensors[number], tl.load(tensors[number]) + amount)
    tl.atomic_add(launches, 1)


def test_tensors_say_where_they_are(device):
    x, host = torch.ones(2, 2).cuda(), torch.ones(2)
    with torch.inference_mode():
        inferred = [x.double(), nn.functional.linear(x, x)]
    on_card = [
        *(x[0], x + 1, x.new_zeros(1), x.new_tensor([1]), torch.tensor([1], device="cuda")),
        *(host.to(x), host.type_as(x), torch.zeros_like(host, device=0), copy.deepcopy(x)),
        *(x.to_sparse(), nn.Linear(1, 1).to(device="cuda").weight, *inferred),
        ThreadPoolExecutor(1).submit(x.neg).result(),
    ]
    on_host = [host, x.cpu(), x.to("cpu"), x.to(host), x.new_ones(1, device="cpu"), x.cpu() + 1]
    assert {(t.device, t.is_cuda, t.is_cpu) for t in on_card} == {(CUDA, True, False)}
    assert {(t.device.type, t.is_cuda, t.is_cpu) for t in on_host} == {("cpu", False, True)}
    assert x.to("cuda") is x and x.cpu().data_ptr() != x.data_ptr()
    with torch.cuda.device(1):
        assert host.cuda().device == torch.device("cuda", 1)


def test_gradients_are_where_their_tensors_are(device):
    seen = []

    class Spy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, gradient):
            seen.extend([gradient.device, torch.ones(1).device.type])
            return gradient

    host, table = torch.ones(2, requires_grad=True), nn.Embedding(3, 2, sparse=True).cuda()
    Spy.apply(table(torch.tensor([1, 1]).cuda()) * host.cuda()).sum().backward()
    assert seen == [CUDA, "cpu"] and host.grad.is_cpu
    assert table.weight.grad.is_sparse and table.weight.grad._values().is_cuda


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(2),
        lambda x: x + x.to("cuda:1"),
        lambda x: torch.zeros(()).add_(x[0]),
        lambda x: torch.ones(2)[x.long()],
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: x.numpy(),
        lambda x: add_all[(1,)]((x, torch.ones(1)), x.int(), 1),
        lambda x: add_all[(1,)]((x.to("cuda:1"),), x.int().to("cuda:1"), 1),
    ],
)
def test_devices_do_not_mix(device, mistake):
    x = torch.ones(2, device="cuda")
    assert (x * torch.tensor(2))[torch.tensor([0])].tolist() == [2]
    with pytest.raises((RuntimeError, TypeError, ValueError), match="cuda:0"):
        mistake(x)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x[0].item(),
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[[0]],
        lambda x: x.unique(),
        lambda x: x.copy_(torch.ones(2), non_blocking=True),
        lambda x: torch.tensor([1], device="cuda"),
        lambda x: torch.sparse_coo_tensor(
            x.long()[None], x, (2,), check_invariants=False
        ).coalesce(),
        lambda x: torch.cuda.synchronize(),
    ],
)
def test_a_capture_refuses_the_host(device, mistake):
    x = torch.ones(2, device="cuda")
    mistake(x)
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        captured(lambda: mistake(x))


def test_a_capture_runs_nothing_and_a_replay_keeps_the_hosts_numbers(device):
    x, y, factor = torch.ones(1).cuda(), torch.ones(1).cuda(), torch.tensor(2.0)
    launches = torch.zeros(1, dtype=torch.int32, device="cuda")

    def work():
        add_all[(1,)]((x, y), launches, 10)
        return x.mul_(factor) + y, torch.rand(4, device="cuda")

    graph, (total, random) = captured(work)
    assert (x.item(), launches.item()) == (1, 0) and total.isnan().all()
    factor.zero_()
    graph.replay()
    first = random.clone()
    graph.replay()
    assert (x.item(), total.item(), launches.item()) == (64, 85, 2)
    assert not torch.equal(random, first)


def test_a_replay_gives_a_sparse_gradient_for_new_ids(device):
    table, ids = nn.Embedding(4, 1, sparse=True).cuda(), torch.tensor([0, 0]).cuda()
    graph, _ = captured(lambda: (table(ids) + 2 * table(ids[:1])).sum().backward())
    ids.copy_(torch.tensor([3, 1]))
    graph.replay()
    assert table.weight.grad.to_dense().flatten().tolist() == [0, 1, 0, 5]


def test_the_op_takes_its_eager_path(device, monkeypatch):
    monkeypatch.setattr(function, "forward_op", None)
    monkeypatch.setattr(function, "backward_op", None)
    arguments = op_arguments()
    with device.log() as log:
        interaction(*arguments).sum().backward()
    assert {"forward_kernel", "backward_kernel"} <= {w.name for w in log if w.kind == "cuda"}


def test_the_registered_op_runs_too(device):
    arguments = op_arguments()
    eager, registered = (
        torch.autograd.grad(interaction(*arguments).sum(), arguments, create_graph=create_graph)
        for create_graph in (False, True)
    )
    torch.testing.assert_close(registered, eager, rtol=0, atol=0)


def test_the_log_holds_work_but_no_views_or_allocations(device):
    x, launches = torch.ones(4, 2).cuda(), torch.zeros(1, dtype=torch.int32).cuda()
    table, ids = nn.Embedding(4, 1, sparse=True).cuda(), torch.tensor([0]).cuda()

    def work():
        torch.empty_like(x).copy_(x.t().t() + x[0])
        add_all[(3,)]((x,), launches, 1)

    with device.log() as log:
        graph, _ = captured(work)
        graph.replay()
        x.cpu()
    assert [(w.kind, w.name, w.bytes, w.grid, w.waits) for w in log] == [
        ("aten", "aten.add.Tensor", 72, None, False),
        ("copy", "device to device", 64, None, False),
        ("triton", "add_all", 36, (3, 1, 1), False),
        ("copy", "device to host", 64, None, True),
    ]
    assert graph.log == log[:3] and graph.replays == 1
    with device.log() as log:
        table(ids).square().sum().backward()
    assert "copy" not in {work.kind for work in log}


@pytest.mark.filterwarnings("ignore:no fused kernel")
@pytest.mark.parametrize(
    ("architecture", "rocm", "backend"),
    [(90, False, "cuda"), (75, False, "cuda"), (70, False, "reference"), (90, True, "reference")],
)
def test_the_package_sees_the_card_that_was_asked_for(pretending, architecture, rocm, backend):
    pretending(architecture, rocm=rocm)
    assert torch.cuda.get_device_capability() == divmod(architecture, 10)
    assert resolve("auto", CUDA, torch.float32) == backend


@pytest.mark.usefixtures("pretending")
def test_a_command_and_its_children_get_the_device():
    child = "import torch; print(torch.ones(1).to(1).device, torch.cuda.get_device_name(1))"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    command = [sys.executable, run.__file__, "--cards", "90,75", "-c", parent]
    assert subprocess.check_output(command, text=True) == "cuda:1 Pretend sm_75\n"
