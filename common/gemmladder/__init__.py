"""A course in GEMM whose last lessons are the kernels that `gemm()` runs."""

from gemmladder.api import explain, gemm
from gemmladder.errors import ArgumentError, ConfigError, DeviceError, GemmladderError
from gemmladder.planning.plan import Plan
from gemmladder.pytorch.layers import Linear, convert, linear

__all__ = [
    "ArgumentError",
    "ConfigError",
    "DeviceError",
    "GemmladderError",
    "Linear",
    "Plan",
    "convert",
    "explain",
    "gemm",
    "linear",
]
