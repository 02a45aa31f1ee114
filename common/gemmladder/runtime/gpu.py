"""All that the library asks of the driver itself: the facts about a GPU, and a context."""

import functools
import threading
from typing import Any

import torch

from gemmladder.errors import DeviceError
from gemmladder.loader import import_dsl
from gemmladder.planning.device import Device, known_archs, shared_memory_limit

_AHEAD_ON = ("sm_90a",)
_CUDA_13 = 13000
_LARGEST_CLUSTER = 8  # the largest that is portable
_EMPTY_KERNEL = b".version 8.0\n.target sm_90\n.address_size 64\n.entry empty() { ret; }\n\0"


@functools.cache
def describe(index: int) -> Device:
    """The facts of `cuda:index`, or an error if gemmladder cannot run there."""
    if not torch.cuda.is_available() or torch.version.hip:
        raise DeviceError("no CUDA GPU is visible to torch")
    gpu = torch.cuda.get_device_properties(index)
    name = f"sm_{gpu.major}{gpu.minor}"
    if not (arch := known_archs().get(name)):
        raise DeviceError(
            f"{gpu.name} is {name}; gemmladder runs on Ampere and later "
            f"({', '.join(known_archs())}), so use torch.matmul on this GPU"
        )
    if (version := _driver_version()) < _CUDA_13:
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}; "
            "gemmladder needs CUDA 13, so install driver 580 or later"
        )
    bytes_per_us = 2 * gpu.memory_clock_rate * gpu.memory_bus_width / 8 / 1000  # from kHz and bits
    clusters = _count_clusters(index, shared_memory_limit(arch)) if arch == "sm_90a" else ()
    return Device(arch, gpu.multi_processor_count, bytes_per_us, clusters, gpu.name)


@functools.cache
def why_torch_is_preferred(device: torch.device, needs_lead: bool = True) -> str | None:
    """None if the kernels run on this GPU and, unless that is waived, were measured to lead."""
    try:
        arch = describe(device.index or 0).arch
    except DeviceError as error:
        return str(error)
    if needs_lead and arch not in _AHEAD_ON:
        return f"cuBLAS is likely faster on {arch.removesuffix('a')}"
    return None


def is_capturing() -> bool:
    """Whether the current stream's work goes into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class _Thread(threading.local):
    has_context = False


thread = _Thread()


def need_context() -> None:
    """The driver fills in no TMA descriptor for a thread that has yet to use CUDA."""
    if not int(_call("cuCtxGetCurrent")):
        _call("cuCtxSetCurrent", _primary_context(torch.cuda.current_device()))
    thread.has_context = True


def _primary_context(index: int) -> Any:
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", index))


def _driver_version() -> int:
    return int(_call("cuDriverGetVersion"))


def _count_clusters(index: int, smem_bytes: int) -> tuple[int, ...]:
    """How many clusters of each size are resident, if each block has an SM's shared memory."""
    driver = _driver()
    _call("cuCtxPushCurrent", _primary_context(index))
    try:
        kernel = _call("cuModuleGetFunction", _call("cuModuleLoadData", _EMPTY_KERNEL), b"empty")
        most_smem = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call("cuFuncSetAttribute", kernel, most_smem, smem_bytes)
        launch, shape = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
        launch.gridDimX = launch.gridDimY = launch.gridDimZ = 1
        launch.blockDimX = launch.blockDimY = launch.blockDimZ = 1
        launch.sharedMemBytes = smem_bytes
        largest = _call("cuOccupancyMaxPotentialClusterSize", kernel, launch)
        shape.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape.value.clusterDim.y = shape.value.clusterDim.z = 1
        counts = []
        for size in range(1, min(largest, _LARGEST_CLUSTER) + 1):
            launch.gridDimX = shape.value.clusterDim.x = size
            launch.attrs, launch.numAttrs = [shape], 1
            counts.append(_call("cuOccupancyMaxActiveClusters", kernel, launch))
        return tuple(counts)
    finally:
        _call("cuCtxPopCurrent")


def _call(function: str, *arguments: object) -> Any:
    """What a function of the driver returns beside its status."""
    status, *values = getattr(_driver(), function)(*arguments)
    if status:
        raise DeviceError(f"the NVIDIA driver's {function} failed with {status.name}")
    return values[0] if values else None


def _driver() -> Any:
    import_dsl()
    from cuda.bindings import driver

    return driver
