"""A quantised matrix in its plain order, and the way from several of those to one weight."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmladder.errors import ArgumentError
from gemmladder.planning.quantization import Block
from gemmladder.weights import four_bit, fp8
from gemmladder.weights.quantized import QuantizedWeight
from gemmladder.weights.reordered import REORDERED, Int4Reordered
from gemmladder.weights.transposed import Transposed


class Int4(NamedTuple):
    codes: Tensor  # (N, K), uint8
    scales: Tensor  # (N, groups)
    zeros: Tensor  # (N, groups), uint8
    groups: Tensor  # (K,): each input's
    size: int = 0  # of a group, as a checkpoint declares it: -1 for a whole row


class Mxfp4(NamedTuple):
    codes: Tensor  # (N, K), uint8
    scales: Tensor  # (N, K / 32), uint8


class Fp8(NamedTuple):
    codes: Tensor  # (N, K), e4m3
    scales: Tensor  # in two dimensions
    block: Block


Matrix = Int4 | Mxfp4 | Fp8


class Scheme(NamedTuple):
    """All that decides which formats can hold a weight."""

    type: str  # "int4", "mxfp4" or "fp8"
    group: Any  # what shares a scale: a count of inputs, -1 for all of them, or FP8's block
    zeros: tuple[int, int] = (8, 8)  # the least and the greatest
    act_order: bool = False

    def __str__(self) -> str:
        zeros = f", zeros from {self.zeros[0]} to {self.zeros[1]}" * (self.zeros != (8, 8))
        return f"{self.type} (by {self.group}{zeros}{', act-order' * self.act_order})"


def join(matrices: Sequence[Any], shape: Sequence[int], dtype: torch.dtype) -> QuantizedWeight:
    """The weight of this shape, (N, K) or (experts, N, K), whose rows are those of `matrices`."""
    if len({(type(it), getattr(it, "block", None)) for it in matrices}) > 1:
        raise ArgumentError("its experts are not all quantised in the same way")
    count = shape[0] if len(shape) == 3 else 1
    bands = len(matrices) // count
    experts = [matrices[first : first + bands] for first in range(0, len(matrices), bands)]
    if isinstance(matrices[0], Int4):
        group, reordered = _grouping(matrices)
        weights = [_int4(it, group, reordered, dtype) for it in experts]
    elif isinstance(matrices[0], Mxfp4):
        plain = (map(_concatenated, zip(*it, strict=True)) for it in experts)
        weights = [four_bit.Mxfp4Weight.from_codes(a, b, None, dtype) for a, b in plain]
    else:
        weights = [_fp8(it, len(shape) == 3, dtype) for it in experts]
    if len(shape) == 2:
        return weights[0]
    parts = [torch.stack(it) for it in zip(*(weight.parts for weight in weights), strict=True)]
    if isinstance(weights[0], Int4Reordered) and (parts[1] == parts[1][:, :1]).all():
        parts[1] = parts[1][:, :1].contiguous()  # as a rule, since the bands share their input
    return type(weights[0]).from_parts(parts, shape, dtype)


def interleave(gate: Any, up: Any) -> Matrix:
    """The matrix whose even rows are the gate's, and whose odd ones are up's."""

    def rows(*halves: Tensor) -> Tensor:
        return torch.stack([it.expand(len(gate.codes), -1) for it in halves], 1).flatten(0, 1)

    if isinstance(gate, Fp8) and isinstance(up, Fp8) and (128, 128) not in (gate.block, up.block):
        return Fp8(rows(gate.codes, up.codes), rows(gate.scales, up.scales), "row")
    if isinstance(gate, Int4) and isinstance(up, Int4) and torch.equal(gate.groups, up.groups):
        codes, scales, zeros = map(rows, gate[:3], up[:3])
        return gate._replace(codes=codes, scales=scales, zeros=zeros)
    raise ArgumentError(
        "the gate's rows and up's alternate, so they need the same groups, and no blocks"
    )


def deinterleave(matrix: Any) -> list[Matrix]:
    by_row = matrix._fields[: 3 if isinstance(matrix, Int4) else 2]
    return [matrix._replace(**{it: getattr(matrix, it)[i::2] for it in by_row}) for i in range(2)]


def _grouping(matrices: Sequence[Int4]) -> tuple[int | None, bool]:
    """The largest of the kernel's groups that fits in theirs, and whether columns must move."""
    groups = torch.stack([it.groups for it in matrices])
    ordered, k = groups.sort().values, groups.shape[1]
    if (matrices[0].size == -1 or k not in REORDERED) and (groups == groups[:, :1]).all():
        return None, False
    for size in (128, 64, 32):
        if k % size == 0 and not ordered.view(-1, size).diff().any():
            return size, not torch.equal(groups, ordered)
    sizes = sorted({*groups[0].bincount().tolist()})
    raise ArgumentError(f"its groups have {sizes} inputs, but each must have a multiple of 32")


def _int4(
    bands: Sequence[Int4], group: int | None, reordered: bool, dtype: torch.dtype
) -> QuantizedWeight:
    rows, orders = [], []
    for codes, scales, zeros, groups, _ in bands:
        ordered, order = groups.sort(stable=True)
        firsts = ordered[:: group or len(groups)]
        rows.append((codes[:, order] if reordered else codes, scales[:, firsts], zeros[:, firsts]))
        orders.append(order.to(codes.device, torch.int32))
    codes, scales, zeros = map(_concatenated, zip(*rows, strict=True))
    weight = four_bit.int4_format(group).from_codes(codes, scales, zeros, dtype)
    return REORDERED[group].around(weight, torch.stack(orders)) if group and reordered else weight


def _fp8(bands: Sequence[Fp8], is_expert: bool, dtype: torch.dtype) -> QuantizedWeight:
    block, rows = bands[0].block, len(bands[0].codes)
    if block == (128, 128) and len(bands) > 1 and rows % 128:
        raise ArgumentError(f"its experts are {rows} wide, but blocks need a multiple of 128")
    if block == "tensor" and is_expert:  # each band has a scale of its own
        block, bands = "row", [it._replace(scales=it.scales.expand(rows, 1)) for it in bands]
    codes, scales = (_concatenated([it[part] for it in bands]) for part in (0, 1))  # type: ignore[misc]
    return fp8.format_of(block).from_checkpoint(codes, scales, dtype)


def _concatenated(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat([*tensors])


def split(weight: QuantizedWeight, bands: int = 1) -> Iterator[Matrix]:
    """Undoes `join`: each expert's rows, in equal `bands`."""
    if isinstance(weight, Transposed):
        weight = weight.as_packed()
    batch = weight.parts if weight.ndim == 3 else [part[None] for part in weight.parts]
    for parts in zip(*batch, strict=True):
        one = type(weight).from_parts(parts, weight.shape[-2:], weight.dtype)
        if isinstance(one, fp8.Fp8Weight):
            pairs = zip(one.codes.chunk(bands), one.scales.chunk(bands), strict=True)
            yield from (Fp8(codes, scales, one.block) for codes, scales in pairs)
            continue
        assert isinstance(one, four_bit.FourBitWeight)
        plain, k = (it.chunk(bands) for it in one.unpack() if it is not None), one.shape[1]
        for band, (codes, scales, *zeros) in enumerate(zip(*plain, strict=True)):
            groups = torch.arange(k, device=one.device) // (one.group or k)
            if isinstance(one, Int4Reordered):
                places = one.order.expand(bands, k)[band].argsort()
                codes, groups = codes[:, places], groups[places]
            yield Int4(codes, scales, zeros[0], groups) if zeros else Mxfp4(codes, scales)


def scheme_of(weight: QuantizedWeight) -> Scheme:
    if isinstance(weight, Transposed):
        weight = weight.as_packed()
    if isinstance(weight, fp8.Fp8Weight):
        return Scheme("fp8", weight.block)
    if not isinstance(weight, four_bit.Int4Weight):
        return Scheme("mxfp4", 32)
    zeros: Any = weight.unpack()[2]
    act_order = isinstance(weight, Int4Reordered)
    return Scheme("int4", weight.group or -1, (int(zeros.min()), int(zeros.max())), act_order)
