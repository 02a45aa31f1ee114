"""The facts about a GPU that planning and compiling need."""

import functools
from dataclasses import dataclass

import torch

from gemmladder.errors import ArgumentError, DeviceError

_SHARED_KB = {"80": 163, "87": 163, "90": 227, "100": 227, "103": 227, "110": 227}
_SMALLEST_SHARED_KB = 99  # sm_86, sm_89 and sm_120
_KNOWN = (*_SHARED_KB, "86", "89", "120", "121")
_CUDA_13 = 13000


@dataclass(frozen=True)
class Device:
    arch: str  # as the compiler names it: "sm_80", "sm_90a"
    sms: int
    bytes_per_us: float  # peak memory bandwidth


H100 = Device("sm_90a", sms=132, bytes_per_us=3.352e6)


def arch_name(text: str) -> str:
    """The compiler's name for "sm_90", "sm_90a" or "90"."""
    number = text.removeprefix("sm_").removesuffix("a")
    if number not in _KNOWN:
        known = ", ".join(f"sm_{known}" for known in sorted(_KNOWN, key=int))
        raise ArgumentError(f"{text!r} is not an architecture that gemmladder knows: {known}")
    return f"sm_{number}a" if int(number) >= 90 else f"sm_{number}"


def shared_memory_limit(arch: str) -> int:
    """The bytes of shared memory that one block may have."""
    return 1024 * _SHARED_KB.get(arch.removeprefix("sm_").removesuffix("a"), _SMALLEST_SHARED_KB)


@functools.cache
def describe(index: int) -> Device:
    """The facts of `cuda:index`, or an error if gemmladder cannot run there."""
    if not torch.cuda.is_available():
        raise DeviceError("no CUDA GPU is visible: check nvidia-smi and torch.version.cuda")
    gpu = torch.cuda.get_device_properties(index)
    if f"{gpu.major}{gpu.minor}" not in _KNOWN:
        raise DeviceError(
            f"{gpu.name} is sm_{gpu.major}{gpu.minor}; gemmladder runs on Ampere (sm_80) to "
            "Blackwell (sm_121), so use torch.matmul on this GPU"
        )
    if (version := _driver_version()) < _CUDA_13:
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}; "
            "gemmladder needs CUDA 13, so install driver 580 or later"
        )
    bytes_per_us = 2 * gpu.memory_clock_rate * gpu.memory_bus_width / 8 / 1000  # from kHz and bits
    return Device(arch_name(f"{gpu.major}{gpu.minor}"), gpu.multi_processor_count, bytes_per_us)


def _driver_version() -> int:
    from cuda.bindings import driver

    return int(driver.cuDriverGetVersion()[1])
