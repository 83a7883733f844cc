"""Backends for estimates, and for kernels that run with no card."""

import torch

from draftlight_backend.backends.gpu import TritonBackend
from draftlight_backend.backends.native import NativeBackend
from draftlight_backend.backends.pytorch import TorchBackend
from draftlight_backend.machine.device import CPU, Device
from draftlight_backend.planning.forecast import HostRates, Rates

FLOAT32 = TorchBackend(CPU, torch.float32)
ON_CPU = [NativeBackend(1), FLOAT32]
RATES = Rates(240e9, HostRates(40e9, 32e9, (0, 1e-12, 6e-12, 26e-12)))  # about an RTX 3060's and a desktop's


def triton_on(place=CPU.place, dtype=torch.bfloat16, tensor_cores=True, multiprocessors=28):
    """An RTX 3060 has 28 multiprocessors."""
    return TritonBackend(
        Device(place, "card", is_gpu=True, tensor_cores=tensor_cores, multiprocessors=multiprocessors), dtype
    )
