"""Lesson 22's order of a 4-bit weight in memory, to and from plain codes, in plain torch.

A packed weight is (..., ceil(N / 64), words) in int32: see 22-four-bit/codes.py. The order may
change with any release, so nothing stores it.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gemmladder.planning.families.four_bit import ROWS, TILE_K

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
"""What MXFP4's codes from 0 to 7 stand for. The other eight are their negatives."""

_CODE_WORDS = ROWS * TILE_K // 8
_OFFSETS = {torch.bfloat16: 128, torch.float16: 1024}  # from which the type counts in ones

# A byte holds a code of each of a thread's two rows. The bytes of a matrix, as
# (strip, pair of rows, k-tile, load, step, k + 8, lane % 4, k + 1), are stored in the order
# (strip, k-tile, load, pair of rows, lane % 4, step, k + 1, k + 8).
_MODES = (2, 4, 2, 4, 2)
_ORDER = (0, 2, 3, 1, 6, 4, 7, 5)
_INVERSE = tuple(_ORDER.index(mode) for mode in range(8))


class Packing(NamedTuple):
    """What a packed weight does not say about itself."""

    n: int
    k: int
    group: int  # 32, 64 or 128. A whole row is packed as groups of 128 that repeat its scale
    mxfp4: bool
    dtype: torch.dtype  # of int4's scales, and of the decoded values

    @property
    def k_tiles(self) -> int:
        return -(-self.k // TILE_K)

    @property
    def tile_words(self) -> int:
        return _CODE_WORDS + ROWS * (1 if self.mxfp4 else TILE_K // self.group)

    @property
    def shape(self) -> tuple[int, int]:
        return -(-self.n // ROWS), self.k_tiles * self.tile_words


SCHEMA = "int n, int k, int group, bool mxfp4, ScalarType dtype"
"""The fields of a `Packing`, as the arguments of an operator."""


def pack(codes: Tensor, scales: Tensor, zeros: Tensor | None, packing: Packing) -> Tensor:
    """`codes` is (..., N, K), and the others are (..., N, groups) or (..., N, 1). No checks."""
    (n, k, group, _, dtype), k_tiles = packing, packing.k_tiles
    shape = (*codes.shape[:-2], *packing.shape)
    if not codes.numel():
        return codes.new_empty(shape, dtype=torch.int32)
    if k % TILE_K:  # x's padding is 0, so this must decode to something finite
        codes = torch.cat((codes, codes[..., -1:].expand(*codes.shape[:-1], -k % TILE_K)), -1)
    codes = functional.pad(codes, (0, 0, 0, -n % ROWS))
    pairs = (codes[..., 0::2, :] | codes[..., 1::2, :] << 4).reshape(-1, 32, k_tiles, *_MODES)
    words = pairs.permute(_ORDER).reshape(-1, k_tiles, 4 * _CODE_WORDS).view(torch.int32)

    groups = -(-k // group)
    if zeros is not None:
        scales = _words(torch.stack((scales.to(dtype), zeros.to(dtype) + _OFFSETS[dtype]), -1))
    padding = (0, k_tiles * TILE_K // group - groups, 0, -n % ROWS)
    scales = functional.pad(scales.expand(*scales.shape[:-1], groups), padding)
    scales = scales.reshape(-1, ROWS, k_tiles, TILE_K // group)
    if packing.mxfp4:
        scales = _words(scales)[..., None]
    return torch.cat((words, scales.permute(0, 2, 3, 1).flatten(2)), 2).view(shape)


def unpack(packed: Tensor, packing: Packing) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, the scales and the zeros, which MXFP4 lacks."""
    (n, k, group, mxfp4, dtype), k_tiles = packing, packing.k_tiles
    tiles = packed.flatten(0, -2).unflatten(1, (k_tiles, packing.tile_words))
    strips = len(tiles)

    def matrix(x: Tensor, columns: int) -> Tensor:
        """From (strips, 64, k_tiles, ...), without the padding."""
        rows = x.flatten(2).reshape(*packed.shape[:-2], packed.shape[-2] * ROWS, -1)
        return rows[..., :n, :columns].contiguous()

    if not packed.numel():
        codes, scales = (packed.new_zeros(*packed.shape[:-2], n, it) for it in (k, -(-k // group)))
        return codes.byte(), scales.byte() if mxfp4 else scales.to(dtype), scales.byte()
    pairs = tiles[..., :_CODE_WORDS].contiguous().view(torch.uint8)
    pairs = pairs.view(strips, k_tiles, 2, 32, 4, 4, 2, 2).permute(_INVERSE).flatten(2)
    codes = matrix(torch.stack((pairs & 15, pairs >> 4), 2).flatten(1, 2), k)
    words = tiles[..., _CODE_WORDS:].unflatten(2, (-1, ROWS)).permute(0, 3, 1, 2).flatten(1)
    values = words.contiguous().view(torch.uint8 if mxfp4 else dtype).view(strips, ROWS, -1)
    groups = -(-k // group)
    if mxfp4:
        return codes, matrix(values, groups), None
    scales, zeros = (matrix(values[..., half::2], groups) for half in range(2))
    return codes, scales, (zeros - _OFFSETS[dtype]).byte()


def decode(packed: Tensor, packing: Packing) -> Tensor:
    """The (..., N, K) matrix, with the very roundings of the kernel."""
    codes, scales, zeros = unpack(packed, packing)
    groups, k = scales.shape[-1], packing.k
    codes = functional.pad(codes, (0, -k % packing.group)).unflatten(-1, (groups, packing.group))
    values: Tensor
    if zeros is not None:
        values = (codes.to(packing.dtype) - zeros[..., None]) * scales[..., None]
    else:  # a code's three low bits count in halves up to 2, in ones up to 4, and then in twos
        size = (codes & 7).bfloat16()
        size = torch.maximum(torch.maximum(size / 2, size - 2), 2 * size - 8)
        powers = scales.view(torch.float8_e8m0fnu).bfloat16()
        values = size.where(codes < 8, -size) * powers[..., None]
    return values.flatten(-2)[..., :k].to(packing.dtype).contiguous()


def _words(x: Tensor) -> Tensor:
    """The four bytes along the last dimension, as one int32."""
    return x.flatten().view(torch.int32).view(x.shape[:-1])
