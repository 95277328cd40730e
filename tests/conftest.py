import os
from contextlib import ExitStack

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores


def pytest_itemcollected(item):
    if item.path.parent.name in ("cuda", "pretend", "triton_backend"):
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    torch.manual_seed(0)


@pytest.fixture
def pretending():
    """`pretending(75, rocm=True)` puts such a pretend device in place for the rest of the test."""
    if torch.cuda.is_available():
        pytest.skip("there is a GPU")
    import emulation
    import pretend

    if emulation.needs_emulator.args[0]:
        pytest.skip(emulation.needs_emulator.kwargs["reason"])
    pytest.importorskip("triton")
    with ExitStack() as stack:
        yield lambda *cards, **options: stack.enter_context(pretend.device(*cards, **options))


@pytest.fixture(params=["pretend", pytest.param("card", marks=pytest.mark.gpu)])
def gpu(request):
    """The test runs where "cuda" works: on the pretend device, and on a card."""
    if request.param == "pretend":
        request.getfixturevalue("pretending")()


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
