import pytest
import torch

from tests.support.card.driver import HAS_CARD, emulated


@pytest.fixture
def card(request):
    """Triton launches on the real card if there is one. Otherwise `tensor_cores` picks one to emulate."""
    pytest.importorskip("triton")
    torch.manual_seed(0)
    if HAS_CARD:
        yield None
        return
    has_tensor_cores = (
        request.getfixturevalue("tensor_cores") if "tensor_cores" in request.fixturenames else True
    )
    with emulated(86 if has_tensor_cores else 75) as emulation:
        yield emulation
