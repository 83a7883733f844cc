"""This finds a device, and says what it offers."""

import contextlib
import ctypes
import errno
import gc
import importlib.util
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import psutil
import torch

from draftlight_models.errors import NoSuchDevice
from draftlight_models.kernels.gpu.builtin import CHANNEL_INT8, PACKED_INT4
from draftlight_models.kernels.gpu.formats import FormatSet

from .graphs import Capture, CudaCapture
from .nvidia import is_under_windows, reported_free_bytes, unused_card
from .timing import synchronize

AMD_WITH_TENSOR_CORES = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
PLAIN_PYTORCH = FormatSet({})
NVIDIA_BUILT_IN = FormatSet({4: PACKED_INT4}, fast_quants=("int4",))
# Metal's int4 kernel reads the weights once for each row, so verifying a draft would save nothing.
APPLE_BUILT_IN = FormatSet({8: CHANNEL_INT8, 4: PACKED_INT4}, fast_quants=("int8",))


@dataclass(frozen=True)
class Device:
    place: torch.device
    name: str
    is_gpu: bool = False
    dtype: torch.dtype = torch.float32  # most CPUs emulate the 16-bit types, slowly
    free_bytes: int = 0
    total_bytes: int = 0
    wide_dtype: torch.dtype = torch.float32  # takes the place of float16 for a model that would overflow it
    new_capture: Callable[[], Capture] | None = None  # each pair has its own, so its graphs go with it
    no_triton: str | None = None  # why Triton cannot run here
    tensor_cores: bool = True  # whether Triton can use tensor cores here
    multiprocessors: int = 1
    built_in: FormatSet = PLAIN_PYTORCH  # what PyTorch offers here in place of Triton
    shares_memory: bool = False  # it reads the CPU's memory, and so may be no faster

    def has_faulted(self) -> bool:
        try:
            synchronize(self.place)
        except RuntimeError:
            return True
        return False


CPU = Device(torch.device("cpu"), "CPU")


def device_list(names: str) -> list[str]:
    return [name.strip() for name in names.split(",")]


def check_device_name(name: str) -> None:
    if (names := device_list(name))[1:]:
        if len(set(names)) < len(names) or not all(each.startswith("cuda:") for each in names):
            raise NoSuchDevice(
                f"Several devices must be different cards, such as cuda:0,cuda:1, not {name!r}."
            )
        for each in names:
            check_device_name(each)
        return
    if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", name):
        raise NoSuchDevice(f"device must be auto, cpu, mps, cuda or cuda:N, not {name!r}.")
    if name.startswith("cuda") and (torch.device(name).index or 0) >= (cards := torch.cuda.device_count()):
        reason = unused_card() or f"torch {torch.__version__} sees {cards} CUDA cards."
        raise NoSuchDevice(f"There is no device {name}. {reason}")
    if name == "mps" and not torch.backends.mps.is_available():
        raise NoSuchDevice("There is no device mps: it needs a Mac with an Apple GPU.")


def device_names() -> dict[str, str]:
    """Names every device for the user, by the value that --device takes."""
    cards = {f"cuda:{index}": torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())}
    if len(cards) > 1:
        cards = {device: f"{name} ({device})" for device, name in cards.items()}
    return cards | ({"mps": "Apple GPU"} if torch.backends.mps.is_available() else {}) | {"cpu": CPU.name}


def open_device(name: str) -> Device:
    """ROCm builds of torch present AMD cards as CUDA ones."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if name == "cpu":
        return CPU
    return _apple_gpu() if name == "mps" else _card(torch.device(name).index)


def limited(device: Device, most_bytes: float) -> Device:
    """PyTorch is held to the limit too, so an estimate that was too low leads to a smaller plan."""
    free = int(min(device.free_bytes, most_bytes))
    if device.place.type == "cuda":
        held = torch.cuda.memory_reserved(device.place)
        torch.cuda.set_per_process_memory_fraction(min((free + held) / device.total_bytes, 1.0), device.place)
    return replace(device, free_bytes=free, total_bytes=int(min(device.total_bytes, most_bytes)))


def _apple_gpu() -> Device:
    total = torch.mps.recommended_max_memory()
    return Device(
        torch.device("mps"),
        "Apple GPU",
        is_gpu=True,
        dtype=torch.float16,
        wide_dtype=torch.bfloat16,
        # Metal counts only this process, and other programs use the same memory.
        free_bytes=min(total - torch.mps.driver_allocated_memory(), psutil.virtual_memory().available),
        total_bytes=total,
        no_triton="Triton does not run on Apple GPUs",
        built_in=APPLE_BUILT_IN,
        shares_memory=True,
    )


def _card(index: int | None) -> Device:
    cards = [torch.cuda.get_device_properties(each) for each in range(torch.cuda.device_count())]
    if index is None:  # an integrated GPU may come first, and claim most of the main memory
        index = max(
            range(len(cards)), key=lambda each: (not cards[each].is_integrated, cards[each].total_memory)
        )
    card = cards[index]
    place = torch.device("cuda", index)
    torch.cuda.set_device(place)  # Triton and graph capture work on the thread's current card
    torch.cuda.empty_cache()

    is_amd = torch.version.hip is not None
    tensor_cores = card.gcnArchName.startswith(AMD_WITH_TENSOR_CORES) if is_amd else card.major >= 8
    no_triton = None
    if not importlib.util.find_spec("triton"):
        no_triton = "Triton is not installed" + " (its package is triton-windows)" * (sys.platform == "win32")
    elif card.major < 7:
        no_triton = "Triton needs a card of compute capability 7.0 or more"

    free, total = torch.cuda.mem_get_info(place)
    if not is_amd and is_under_windows():
        # Windows counts memory that it could evict as free, and then spills to main memory without a word.
        free = min(free, reported_free_bytes(f"GPU-{card.uuid}") or free)
        torch.cuda.set_per_process_memory_fraction(
            min((free + torch.cuda.memory_reserved(place)) / total, 1.0)
        )
    return Device(
        place,
        card.name,
        is_gpu=True,
        dtype=torch.bfloat16 if tensor_cores else torch.float16,
        free_bytes=free,
        total_bytes=total,
        new_capture=partial(CudaCapture, place),
        no_triton=no_triton,
        tensor_cores=tensor_cores,
        multiprocessors=card.multi_processor_count,
        built_in=NVIDIA_BUILT_IN if tensor_cores and not is_amd else PLAIN_PYTORCH,
        shares_memory=bool(card.is_integrated),
    )


def is_out_of_memory(error: BaseException | None) -> bool:
    """PyTorch, cuBLAS, a graph, Triton, Python and mmap each refuse in their own way."""
    return error is not None and (
        isinstance(error, torch.OutOfMemoryError | MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or bool(re.search("DefaultCPUAllocator|out of memory|_STATUS_ALLOC_FAILED", str(error)))
        or is_out_of_memory(error.__context__)  # ending a failed capture raises an error of its own
    )


def is_out_of_card_memory(error: BaseException) -> bool:
    on_host = isinstance(error, MemoryError | OSError) or "DefaultCPUAllocator" in str(error)
    return is_out_of_memory(error) and not on_host


def release_memory() -> None:
    """Hands a dropped pair's memory back to the system."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()  # compiled code holds on to what it was compiled for
    gc.collect()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()
    with contextlib.suppress(RuntimeError):  # a card that has faulted
        torch.cuda.empty_cache()  # which does nothing until a card has been used
    trim_heap()


def trim_heap() -> None:
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc keeps freed memory otherwise
