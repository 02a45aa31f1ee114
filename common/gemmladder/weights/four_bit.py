"""int4 and MXFP4: a code of four bits for each weight, and a scale for each group along a row."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from gemmladder.errors import ArgumentError
from gemmladder.planning.families.four_bit import ROWS
from gemmladder.products import arguments, grouped_quantized, packing, routing
from gemmladder.products.four_bit import FOUR_BIT, UNPACK, Options
from gemmladder.products.packing import Packing
from gemmladder.torch_state import modes
from gemmladder.weights.quantized import QuantizedWeight, View

Codes = tuple[Tensor, Tensor, Tensor | None]
"""Codes of (..., N, K) in uint8, and their scales and zeros, as `pack_4bit` takes them."""

_AT_ONCE = 2**24  # weights are rounded so many at a time, which bounds their copies in fp32


class FourBitWeight(QuantizedWeight):
    """int4's scales are in fp16 if the weight is, and otherwise in bf16."""

    PARTS = ("packed",)
    group: ClassVar[int | None]  # None for a whole row
    mxfp4: ClassVar[bool] = False
    packed: Tensor

    @classmethod
    def rounded(cls, groups: Tensor, dtype: torch.dtype) -> Codes:
        """The codes nearest to `groups`, which is (rows, groups, group) in fp32."""
        raise NotImplementedError

    @classmethod
    def packing_of(cls, shape: Sequence[int], dtype: torch.dtype) -> Packing:
        narrow = dtype if dtype == torch.float16 else torch.bfloat16
        return Packing(shape[-2], shape[-1], cls.group or 128, cls.mxfp4, narrow)

    @classmethod
    def from_codes(
        cls, codes: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype
    ) -> Self:
        """Nothing is checked."""
        packed = packing.pack(codes, scales, zeros, cls.packing_of(codes.shape, dtype))
        return cls.from_parts([packed], codes.shape, dtype)

    def unpack(self) -> Codes:
        """Those of the whole weight, in their plain order. The zeros are uint8, or MXFP4's None."""
        codes, scales, zeros = packing.unpack(self.packed, self.packing_of(*self.whole))
        if self.group is None and zeros is not None:
            scales, zeros = scales[..., :1].contiguous(), zeros[..., :1].contiguous()
        return codes, scales, zeros

    @classmethod
    def check_shape(cls, shape: Sequence[int], name: str = "the weight") -> None:
        if (k := shape[-1]) % (cls.group or 1):
            largest = next((it for it in (64, 32) if k % it == 0), '"row"')
            raise ArgumentError(
                f"a group of {cls.group} does not divide the {k} inputs of {name}: "
                f"use group={largest}, or filter that layer out"
            )

    @classmethod
    def encode(cls, matrix: Tensor) -> tuple[Tensor]:
        cls.check_shape(matrix.shape)
        it = cls.packing_of(matrix.shape, matrix.dtype)
        if matrix.is_meta or not matrix.numel():
            return (matrix.new_empty(*matrix.shape[:-2], *it.shape, dtype=torch.int32),)
        groups = matrix.view(-1, it.k // (cls.group or it.k), cls.group or it.k)
        bands = [cls.rounded(x.float(), it.dtype) for x in groups.split(-(-_AT_ONCE // it.k))]
        codes, scales, zeros = (
            None if parts[0] is None else torch.cat(parts).view(*matrix.shape[:-1], -1)
            for parts in zip(*bands, strict=True)
        )
        assert codes is not None and scales is not None
        return (packing.pack(codes, scales, zeros, it),)

    def decode(self) -> Tensor:
        return routing.call(UNPACK, Options(self.packing_of(*self.whole)), self.packed)[0]

    def linear(
        self, x: Tensor, bias: Tensor | None, activation: str | None,
        batch_invariant: bool = False, up: "FourBitWeight | None" = None,
    ) -> Tensor:  # fmt: skip
        """With `up`, of the same format and shape, it is the gated product. Both must `fit`."""
        if not isinstance(x, Tensor) or x.layout is not torch.strided or x.is_nested:
            arguments.check_tensors({"x": x})
        shape, dtype = self.shape, self.dtype
        if modes.autocasts(x):
            arguments.check_tensors({"bias": bias}, ("bias",))
            x, _, bias = modes.autocast(x, x, bias)
        elif x.dtype != dtype and not self.mxfp4:
            raise ArgumentError(
                f"x is {x.dtype} but the 4-bit weight is {dtype}: convert x, cast the model, or "
                "pack the weight with scales of x's type"
            )
        it = self.packing_of(shape, x.dtype if self.mxfp4 else dtype)
        options = Options(it, activation, batch_invariant or modes.batch_invariant)
        # A call of a method would pass the weight itself to `torch.cond`, which refuses it.
        rows = self.packed if self.is_whole else self.packed_rows()
        up_rows = None if up is None else up.packed_rows()
        return routing.call(FOUR_BIT, options, x, rows, up_rows, bias)[0]

    @classmethod
    def multiply_groups(
        cls, parts: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype,
        x: Tensor, offsets: Tensor, activation: str | None, tokens: Tensor | None,
    ) -> Tensor:  # fmt: skip
        it = cls.packing_of(shape, x.dtype if cls.mxfp4 else dtype)
        x = x if tokens is None else x.index_select(0, tokens)
        options = grouped_quantized.Options(it, activation)
        return grouped_quantized.multiply(options, x, parts[0], None, offsets, None)

    def packed_rows(self) -> Tensor | None:
        """The words of a matrix that the kernel can take: a whole one, or rows from a 64th on."""
        whole, dtype = self.whole
        if self.is_whole:
            return self.packed if len(whole) == 2 else None
        n, k = whole[-2:]
        if self.dtype != dtype or self.stride() != (k, 1) or self.shape[1] != k or not n * k:
            return None
        matrix, start = divmod(int(self.storage_offset()), n * k)
        if start % (ROWS * k) or start // k + self.shape[0] > n:
            return None
        first, packed = start // (ROWS * k), self.packed.flatten(0, -2)
        return packed[matrix * self.packed.shape[-2] + first :][: -(-self.shape[0] // ROWS)]

    # A cast changes the type of int4's scales.

    def with_type(self, dtype: torch.dtype) -> Self:
        """The whole weight, with the same codes, as one of `dtype`."""
        shape = self.whole[0]
        if self.mxfp4 or self.packing_of(shape, dtype) == self.packing_of(*self.whole):
            return self.from_parts(self.parts, shape, dtype)
        return self.from_codes(*self.unpack(), dtype)

    def converted(self, fn: Callable[[Tensor], Tensor]) -> Self:
        moved = super().converted(fn)
        return self.from_parts(moved.parts, *self.whole).with_type(moved.dtype)

    def _store(self, matrix: Tensor) -> None:
        if isinstance(matrix, type(self)) and matrix.is_whole:
            matrix = matrix.with_type(self.whole[1])
        elif matrix.is_floating_point() and matrix.itemsize > 1:
            matrix = matrix.to(self.whole[1])
        super()._store(matrix)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The plain order, two codes to a byte, so that a later release can pack it in its own."""
        rebuild, state = super().__reduce_ex__(protocol)
        if type(self.packed) is not Tensor or self.is_meta:  # it has no values
            return rebuild, state
        codes, scales, zeros = self.unpack()
        codes = nn.functional.pad(codes.flatten(), (0, codes.numel() % 2))
        pairs = codes[0::2] | codes[1::2] << 4
        return _unpickled, (type(self), pairs, scales, zeros, _sum_of(scales), *state[2:])


class Int4Weight(FourBitWeight):
    """(code - zero) * scale, rounded to the scale's type."""

    @classmethod
    def rounded(cls, groups: Tensor, dtype: torch.dtype) -> Codes:
        """The codes span each group from its least weight to its greatest, and 0 is among them."""
        low, high = groups.aminmax(dim=-1, keepdim=True)
        low, high, kind = low.clamp(max=0), high.clamp(min=0), torch.finfo(dtype)
        scales = (high / 15 - low / 15).clamp(min=kind.smallest_normal * kind.eps).to(dtype)
        zeros = (-low / scales).nan_to_num_().round_().clamp_(0, 15)
        codes = (groups / scales).nan_to_num_().round_().add_(zeros).clamp_(0, 15)
        return codes.byte(), scales, zeros.byte()


class Int4By32(Int4Weight):
    group = 32


class Int4By64(Int4Weight):
    group = 64


class Int4By128(Int4Weight):
    group = 128


class Int4ByRow(Int4Weight):
    group = None


class Mxfp4Weight(FourBitWeight):
    """An e2m1 float times 2^(scale - 127). A scale of 255 is NaN."""

    group, mxfp4 = 32, True

    @classmethod
    def rounded(cls, groups: Tensor, dtype: torch.dtype) -> Codes:
        """The scale puts a group's largest weight between 4 and 8."""
        largest = groups.abs().amax(-1, keepdim=True)
        exponents = (largest.frexp().exponent - 3).clamp(-127, 127)
        sizes = groups.new_tensor(packing.E2M1)
        codes = torch.bucketize(groups.abs().ldexp(-exponents), (sizes[:-1] + sizes[1:]) / 2)
        scales = (exponents + 127).where(largest.isfinite(), 255)
        return (codes + 8 * groups.signbit()).byte(), scales.byte(), None


_INT4 = {it.group: it for it in (Int4By32, Int4By64, Int4By128, Int4ByRow)}


def int4_format(group: object) -> type[Int4Weight]:
    """GPTQ's checkpoints call a whole row -1."""
    if type(group) in (int, str, type(None)) and group in ("row", -1, *_INT4):
        return _INT4.get(group, Int4ByRow)  # type: ignore[arg-type]
    raise ArgumentError(f'group must be 32, 64, 128 or "row", not {group!r}')


def fits(weight: object) -> bool:
    """Whether this is a frozen 4-bit matrix that can be multiplied as it is packed."""
    return (
        isinstance(weight, FourBitWeight)
        and not weight.requires_grad
        and weight.packed_rows() is not None
    )


def are_alike(first: Tensor, second: Tensor) -> bool:
    """Whether one kernel can take both."""
    same = type(first) is type(second) and first.dtype == second.dtype
    return same and fits(first) and fits(second)


def pack_4bit(
    codes: Tensor, scales: Tensor, zeros: Tensor | None = None, *, format: str = "int4"
) -> FourBitWeight:
    """Make a weight that `linear()` multiplies in four bits, and that reads as its true values.

    Args:
        codes: (N, K) in uint8, from 0 to 15. Further leading dimensions make a batch of weights.
        scales: (N, K / group). For int4 the group is 32, 64, 128 or K, and the type is that of the
            inputs: bf16 or fp16. For MXFP4 the group is 32, and the type uint8, read as e8m0.
        zeros: as `scales`, but whole numbers from 0 to 16, in any type. None stands for 8.
        format: "int4" for (codes - zeros) * scales, or "mxfp4", which has no zeros.
    """
    if not isinstance(format, str) or format not in ("int4", "mxfp4"):
        raise ArgumentError(f'format must be "int4" or "mxfp4", not {format!r}')
    given = {"codes": codes, "scales": scales, "zeros": zeros}
    arguments.check_tensors(given, ("zeros",))
    arguments.check_one_device(**given)
    if codes.dtype != torch.uint8 or codes.ndim < 2:
        raise ArgumentError(
            f"codes is {tuple(codes.shape)} {codes.dtype}, but must be (N, K) in uint8, "
            "with one code in each element"
        )
    kind, scales = _format_of(codes, scales, format), scales.detach()
    if kind.mxfp4:
        if zeros is not None:
            raise ArgumentError("MXFP4 has no zeros: leave them out")
        if scales.dtype not in (torch.uint8, torch.float8_e8m0fnu):
            raise ArgumentError(f"MXFP4's scales must be uint8, in e8m0, not {scales.dtype}")
        scales, dtype = scales.view(torch.uint8), torch.bfloat16
    elif (dtype := scales.dtype) not in (torch.bfloat16, torch.float16):
        raise ArgumentError(
            f"scales is {dtype}, but int4's must have the type of the inputs: "
            "convert it with .bfloat16() or .half()"
        )
    elif zeros is None:
        zeros = torch.full_like(scales, 8)
    else:
        _check_zeros(zeros := zeros.detach(), scales)
    if codes.numel() and not codes.is_meta and (largest := int(codes.max())) > 15:
        raise ArgumentError(f"codes holds {largest}, but a code of four bits is from 0 to 15")
    return kind.from_codes(codes, scales, zeros, dtype)


def _format_of(codes: Tensor, scales: Tensor, format: str) -> type[FourBitWeight]:
    sizes, k = f"codes is {tuple(codes.shape)} and scales is {tuple(scales.shape)}", codes.shape[-1]
    if scales.ndim != codes.ndim or scales.shape[:-1] != codes.shape[:-1]:
        raise ArgumentError(f"{sizes}: they must be (N, K) and (N, K / group)")
    groups = scales.shape[-1]
    for kind in (Mxfp4Weight,) if format == "mxfp4" else _INT4.values():
        if groups * (kind.group or 0) == k or (kind.group is None and groups == 1):
            return kind
    allowed = "32" if format == "mxfp4" else "32, 64, 128 or the whole row"
    found = f"groups of {k // groups}" if groups and k % groups == 0 else "no equal groups"
    raise ArgumentError(
        f"{sizes}, which gives {found}: a group of {format} is {allowed}, and must divide K"
    )


def _check_zeros(zeros: Tensor, scales: Tensor) -> None:
    if zeros.shape != scales.shape:
        raise ArgumentError(
            f"zeros is {tuple(zeros.shape)} but must be {tuple(scales.shape)}, as scales is"
        )
    if zeros.is_complex():
        raise ArgumentError(f"zeros must be real, not {zeros.dtype}")
    exact = zeros.double()
    if not zeros.is_meta and len(wrong := exact[exact != exact.round().clamp(0, 16)]):
        raise ArgumentError(f"zeros holds {float(wrong[0]):g}, but a zero is a whole 0 to 16")


def _sum_of(scales: Tensor) -> int:
    return int(scales.flatten().view(torch.uint8).sum())


def _unpickled(
    kind: type[FourBitWeight], pairs: Tensor, scales: Tensor, zeros: Tensor | None, checksum: int,
    shape: Sequence[int], dtype: torch.dtype, view: tuple[Any, ...], trains: bool | None,
) -> Tensor:  # fmt: skip
    """Pickles name this function and each format's class."""
    if not scales.is_meta and _sum_of(scales) != checksum:
        raise ArgumentError(
            "a 4-bit weight's scales are not those that were saved: the file is damaged, or in "
            "torch's old format, which reads its tensors last"
        )
    codes = torch.stack((pairs & 15, pairs >> 4), 1).flatten()[: torch.Size(shape).numel()]
    parts = kind.from_codes(codes.view(shape), scales, zeros, dtype).parts
    weight = kind.from_parts(parts, shape, dtype, View(*view))
    return weight if trains is None else nn.Parameter(weight, trains)


torch.serialization.add_safe_globals([_unpickled, Mxfp4Weight, *_INT4.values()])
