"""This says which build of the native kernels this CPU can run."""

import ctypes
import os
import platform
import sys
from typing import Literal

import torch

from draftlight_models.errors import DraftlightError

LINUX_HWCAP = 16
LINUX_DOT_PRODUCT = 1 << 20
WINDOWS_DOT_PRODUCT = 43
AVX2_FEATURES = ("avx2", "fma3", "f16c")
AVX512_FEATURES = (*AVX2_FEATURES, "avx512_f", "avx512_bw", "avx512_vl")
X86_FEATURES = {  # as PyTorch names them
    "avx512vnni": (*AVX512_FEATURES, "avx512_vnni"),
    "avxvnni": (*AVX2_FEATURES, "avx_vnni"),
    "avx512": AVX512_FEATURES,
    "avx2": AVX2_FEATURES,
}


def usable_variants() -> list[str]:
    """Lists the variants that this CPU can run, the fastest first."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return ["neon", "portable"] if _has_arm_dot_product() else ["portable"]
    # PyTorch asks CPUID, and reports a feature only if the system also saves the registers that it uses.
    features = torch.cpu.get_capabilities()
    return [*(name for name, needs in X86_FEATURES.items() if all(map(features.get, needs))), "portable"]


def best_variant() -> str:
    usable = usable_variants()
    variant = os.environ.get("DRAFTLIGHT_KERNELS") or usable[0]
    if variant not in usable:
        raise DraftlightError(f"DRAFTLIGHT_KERNELS is {variant!r}; this CPU can run {' or '.join(usable)}.")
    return variant


def core_family() -> Literal["INTEL", "ZEN3", "ZEN4"]:
    """Each reads memory fastest in its own pattern, which changes no result. ARM takes Intel's.

    AMD's cores count as Zen 4 if they have AVX-512, and else as Zen 3.
    """
    has = torch.cpu.get_capabilities().get
    return "INTEL" if not has("sse4a") else "ZEN4" if has("avx512_f") else "ZEN3"


def _has_arm_dot_product() -> bool:
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(WINDOWS_DOT_PRODUCT))
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(LINUX_HWCAP)) & LINUX_DOT_PRODUCT)
    return sys.platform == "darwin"  # every Apple chip in a Mac has it
