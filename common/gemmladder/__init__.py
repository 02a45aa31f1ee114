"""A course in GEMM whose last lessons are the kernels that `gemm()` runs."""

from gemmladder.api import explain, gemm
from gemmladder.errors import ArgumentError, ConfigError, DeviceError, GemmladderError
from gemmladder.planning.plan import Plan

__all__ = [
    "ArgumentError",
    "ConfigError",
    "DeviceError",
    "GemmladderError",
    "Plan",
    "explain",
    "gemm",
]
