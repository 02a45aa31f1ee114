"""FP8: e4m3 codes, each of which stands for itself times an fp32 scale."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from gemmladder.errors import ArgumentError
from gemmladder.planning.quantization import Block
from gemmladder.products import fp8_compiled, grouped_quantized, quantize  # noqa: F401
from gemmladder.products.fp8_linear import fp8_linear
from gemmladder.runtime import gpu
from gemmladder.torch_state import modes
from gemmladder.weights.quantized import QuantizedWeight


class Fp8Weight(QuantizedWeight):
    PARTS = ("codes", "scales")
    block: ClassVar[Block]  # what shares a scale
    codes: Tensor
    scales: Tensor

    def __new__(cls, data: Tensor, requires_grad: bool = False, **attributes: Any) -> Self:
        if _are_bare_codes(data):
            raise ArgumentError(
                "this weight holds FP8 codes, and its loader has left out their weight_scale_inv: "
                "load the checkpoint with load_state_dict, or without a device_map"
            )
        return super().__new__(cls, data, requires_grad)

    @classmethod
    def encode(cls, matrix: Tensor) -> tuple[Tensor, Tensor]:
        if modes.is_on_gpu(matrix) and matrix.dtype in modes.FLOATS:
            if not gpu.why_torch_is_preferred(matrix.device):
                return quantize.quantize(matrix, cls.block)
        codes, scales = quantize.reference(matrix, cls.block)
        return codes, scales.contiguous()

    def decode(self) -> Tensor:
        return quantize.dequantize(self.codes, self.scales, self.block).contiguous()

    def linear(self, x: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        return fp8_linear(x, self.codes, self.scales, bias, self.block, activation)

    @classmethod
    def multiply_groups(
        cls, parts: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype,
        x: Tensor, offsets: Tensor, activation: str | None, tokens: Tensor | None,
    ) -> Tensor:  # fmt: skip
        options = grouped_quantized.Options(cls.block, activation)
        return grouped_quantized.multiply(options, x, *parts, offsets, tokens)

    @classmethod
    def from_checkpoint(cls, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Self:
        """From `weight` and `weight_scale_inv`, which multiplies whatever its name suggests."""
        if codes.dtype != quantize.VALUES:
            raise ArgumentError(
                f"is {codes.dtype}, but one with scales must be {quantize.VALUES}: "
                "cast it if the scales are its own, or else leave weight_scale_inv out"
            )
        shape = quantize.scales_shape(codes.shape, cls.block)
        if scales.numel() == 1 or (cls.block == "row" and scales.shape == shape[:-1]):
            scales = scales.reshape(-1, 1).expand(shape)
        if scales.shape != shape:
            raise ArgumentError(
                f"has scales of shape {tuple(scales.shape)}, but block={cls.block!r} needs "
                f"{shape}, or one scale: give to_fp8 the checkpoint's block"
            )
        parts = codes.detach(), scales.detach().to(codes.device, torch.float32).contiguous()
        return cls.from_parts(parts, codes.shape, dtype)


class Fp8ByTensor(Fp8Weight):
    block = "tensor"


class Fp8ByRow(Fp8Weight):
    block = "row"


class Fp8ByBlock(Fp8Weight):
    block = (128, 128)


_FORMATS = {it.block: it for it in (Fp8ByTensor, Fp8ByRow, Fp8ByBlock)}
torch.serialization.add_safe_globals([*_FORMATS.values()])


def format_of(block: object) -> type[Fp8Weight]:
    """Either pair names the block recipe, whose inputs go by (1, 128)."""
    return _FORMATS.get(quantize.block_of(block), Fp8ByBlock)


def _are_bare_codes(x: Tensor) -> bool:
    """accelerate widens them before we see them, but each is an e4m3, and they fill its range."""
    if isinstance(x, QuantizedWeight) or x.is_meta or not x.numel():
        return False
    fills = x.abs().max().item() >= quantize.LARGEST_VALUE / 2
    return fills and torch.equal(x, x.to(quantize.VALUES).to(x.dtype))
