import pytest
import torch

from iofm_ext.ops.backends import why_unavailable


@pytest.fixture(
    params=[pytest.param("cuda", marks=pytest.mark.gpu) if torch.cuda.is_available() else "cpu"]
)
def device(request):
    """Where Triton's kernels run: on a GPU if there is one, else in the checked interpreter."""
    if reason := why_unavailable(
        "triton", torch.empty(0, device=request.param).device, torch.float32
    ):
        pytest.skip(reason)
    if request.param == "cuda":
        yield "cuda"
    else:
        from memory_checker import checked_launches

        with checked_launches():
            yield "cpu"
