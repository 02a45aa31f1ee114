"""A course in GEMM whose last lessons are the kernels that `gemm()` runs."""

from gemmladder.ahead import precompile
from gemmladder.api import explain, gated_linear, gated_mlp, gemm, linear
from gemmladder.errors import ArgumentError, ConfigError, DeviceError, GemmladderError
from gemmladder.planning.plan import Plan
from gemmladder.products.fused.api import fused_gemm
from gemmladder.products.grouped import grouped_gemm
from gemmladder.products.quantize import quantize
from gemmladder.products.scaled import explain_scaled, scaled_gemm
from gemmladder.pytorch.converter import convert, revert, to_fp8, to_int4
from gemmladder.pytorch.enable import disable, enable
from gemmladder.pytorch.fp8_layers import Fp8Linear
from gemmladder.pytorch.layers import Linear
from gemmladder.pytorch.pretrained import from_pretrained
from gemmladder.pytorch.registration import register_experts as _register_experts
from gemmladder.runtime.tuning import tune
from gemmladder.torch_state.usage import usage
from gemmladder.weights.four_bit import pack_4bit

__all__ = [
    "ArgumentError",
    "ConfigError",
    "DeviceError",
    "Fp8Linear",
    "GemmladderError",
    "Linear",
    "Plan",
    "convert",
    "disable",
    "enable",
    "explain",
    "explain_scaled",
    "from_pretrained",
    "fused_gemm",
    "gated_linear",
    "gated_mlp",
    "gemm",
    "grouped_gemm",
    "linear",
    "pack_4bit",
    "precompile",
    "quantize",
    "revert",
    "scaled_gemm",
    "to_fp8",
    "to_int4",
    "tune",
    "usage",
]

_register_experts()
