"""`auto` takes only what can run: each kind of machine trains, and says what it lacks."""

import sys
import warnings

import pytest
import torch
from planted import assert_same_weights, new_model, planted_rows, quick

from iofm_ext.ops import backends
from iofm_ext.training import fit

triton = pytest.importorskip("triton")


def forget_triton_kernels(patch):
    for name in [name for name in sys.modules if name.startswith("iofm_ext.ops.triton")]:
        patch.delitem(sys.modules, name)


def no_triton(patch):
    forget_triton_kernels(patch)
    patch.setitem(sys.modules, "triton", None)


def old_triton(patch):
    forget_triton_kernels(patch)
    patch.setattr(triton, "__version__", "3.2.0")


def no_c_compiler(patch):
    def launch(*_, **__):
        raise RuntimeError("Failed to find C compiler.")

    patch.setattr(triton.runtime.interpreter.InterpretedFunction, "run", launch)


def old_driver(patch):
    def check_device(index):
        raise RuntimeError("CUDA error: CUDA driver version is insufficient")

    patch.setattr(sys.modules["_iofm_cuda"], "check_device", check_device)


def no_cpu_module(patch):
    patch.setitem(sys.modules, "iofm_ext.ops.cpu", None)


# The card, what is wrong, the kernels that then run, and the causes that the warning names.
MACHINES = {
    "complete": ({}, [], {"cuda", "triton"}, []),
    "no Triton": ({}, [no_triton], {"cuda"}, ["import of triton"]),
    "old Triton": ({}, [old_triton], {"cuda"}, ["3.2.0 is installed"]),
    "no C compiler": ({}, [no_c_compiler], {"cuda"}, ["C compiler"]),
    "sm_75": ({"card": 75}, [], {"cuda"}, ["this card is sm_75"]),
    "old driver": ({}, [old_driver], {"triton"}, []),
    "neither": ({}, [old_driver, no_triton], set(), ["driver version", "import of triton"]),
    "ROCm": ({"rocm": True}, [], set(), ["ROCm"]),
}


def trained(device, sparse):
    model = new_model("iofm")
    settings = {"optimizer": "adagrad", "initial_accumulator": 0.1, "table_decay": 0.01}
    fit(
        model,
        planted_rows(32),
        None,
        quick(batch_size=16, device=device, sparse=sparse, **settings),
    )
    return model.cpu()


def messages_while(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        results = work()
    return results, [str(each.message) for each in caught if each.category is UserWarning]


@pytest.mark.parametrize("name", MACHINES)
def test_each_machine_trains_after_at_most_one_warning(pretending, monkeypatch, name):
    options, faults, kernels, causes = MACHINES[name]
    device = pretending(options.get("card", 90), rocm=options.get("rocm", False))
    for fault in faults:
        fault(monkeypatch)
    with device.log() as log:
        models, messages = messages_while(lambda: [trained("cuda", s) for s in (False, True)])
    for model, sparse in zip(models, (False, True), strict=True):
        assert_same_weights(model, trained("cpu", sparse), 1e-5)
    assert {work.kind for work in log} & {"cuda", "triton"} == kernels
    assert len(messages) == bool(causes) and all(cause in messages[0] for cause in causes)
    for backend in {"cuda", "triton"} - kernels:
        with pytest.raises(RuntimeError, match=f"backend '{backend}' cannot take"):
            backends.resolve(backend, torch.device("cuda", 0), torch.float32)


def test_a_cpu_without_its_module_trains_after_one_warning(pretending, monkeypatch):
    expected = trained("cpu", True)
    pretending()  # which forgets what the package has learnt about devices, now and afterwards
    no_cpu_module(monkeypatch)
    model, messages = messages_while(lambda: trained("cpu", True))
    assert_same_weights(model, expected, 1e-5)
    assert len(messages) == 1 and "iofm_ext.ops.cpu" in messages[0]
