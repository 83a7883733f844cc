"""This finds a device, and says what it offers."""

import ctypes
import gc
import importlib.util
import re
import subprocess
import sys
from dataclasses import dataclass

import torch

from draftlight_models.errors import NoSuchDevice

from .graphs import Capture, CudaCapture


@dataclass(frozen=True)
class Device:
    place: torch.device
    name: str
    is_gpu: bool = False
    dtype: torch.dtype = torch.float32  # most CPUs emulate the 16-bit types, slowly
    free_bytes: int | None = None
    capture: Capture | None = None
    no_triton: str | None = None  # why neither Triton kernels nor torch.compile can run here


CPU = Device(torch.device("cpu"), "CPU")


def check_device_name(name: str) -> None:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", name):
        raise NoSuchDevice(f"device must be auto, cpu, mps, cuda or cuda:N, not {name!r}.")
    if name.startswith("cuda") and (torch.device(name).index or 0) >= (cards := torch.cuda.device_count()):
        reason = unused_card() or f"torch {torch.__version__} sees {cards} CUDA cards."
        raise NoSuchDevice(f"There is no device {name}. {reason}")
    if name == "mps" and not torch.backends.mps.is_available():
        raise NoSuchDevice("There is no device mps: it needs a Mac with an Apple GPU.")


def open_device(name: str) -> Device:
    """ROCm builds of torch present AMD cards as CUDA ones."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if name == "cpu":
        return CPU
    if name == "mps":
        free = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
        return Device(torch.device("mps"), "Apple GPU", True, torch.float16, free, None, "mps runs eagerly")
    place = torch.device("cuda", torch.device(name).index or 0)
    torch.cuda.set_device(place)  # Triton and graph capture work on the thread's current card
    torch.cuda.empty_cache()
    capability = torch.cuda.get_device_capability(place)
    no_triton = None
    if not importlib.util.find_spec("triton"):
        no_triton = "Triton is not installed"
    elif capability < (7, 0):
        no_triton = "Triton needs a card of compute capability 7.0 or more"
    dtype = torch.bfloat16 if capability >= (8, 0) else torch.float16
    free = torch.cuda.mem_get_info(place)[0]
    return Device(place, torch.cuda.get_device_name(place), True, dtype, free, CudaCapture(place), no_triton)


def release_memory() -> None:
    """Hands a dropped pair's memory back to the system. `open_device` does so for a CUDA card."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()  # compiled code holds on to what it was compiled for
    gc.collect()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc keeps freed memory otherwise


def unused_card() -> str | None:
    """Says so if the driver lists an NVIDIA card that this torch cannot use."""
    if torch.cuda.is_available():
        return None
    try:
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=15).stdout
        card, driver = listing.splitlines()[0].rsplit(", ", 1)
    except (OSError, subprocess.SubprocessError, IndexError, ValueError):
        return None
    if torch.version.cuda is None:
        return (
            f"This machine has an NVIDIA card ({card}), but torch {torch.__version__} is a CPU-only build. "
            "Delete .venv and run launch.py again, or install a CUDA build of torch."
        )
    return (
        f"This machine has an NVIDIA card ({card}), but torch {torch.__version__} cannot use it. Check "
        f"CUDA_VISIBLE_DEVICES, and that the driver ({driver}) supports CUDA {torch.version.cuda}."
    )
