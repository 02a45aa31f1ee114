"""Evaluates CuTe's static layouts with numpy, from the text in which the DSL prints them."""

import ast
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

_LAYOUT = re.compile(r"([\d(][\d(),]*):([\d(][\d(),]*)")
_SWIZZLE = re.compile(r"S<(\d+),(\d+),(\d+)>( o )?")


def offsets(text: str) -> Ints:
    """Every offset of the one layout in `text`, with an axis for each mode. Ignores a swizzle."""
    [(shape, stride)] = _layouts(text)
    modes = zip(shape, stride, strict=True) if isinstance(shape, tuple) else [(shape, stride)]
    table: Ints = np.sum(np.meshgrid(*(_mode(*mode) for mode in modes), indexing="ij"), axis=0)
    return table


def tiler(text: str) -> list[Ints]:
    """The rows and the columns that a tiler such as "[32:1;64:1]" picks."""
    return [_mode(shape, stride) for shape, stride in _layouts(text)]


def swizzled(text: str, addresses: Ints, element_bytes: int) -> Ints:
    """Byte `addresses` after the swizzle in `text`, if it has one.

    A swizzle that is composed with a layout counts elements; one on a pointer counts bytes.
    """
    if not (found := _SWIZZLE.search(text)):
        return addresses
    bits, base, shift = map(int, found.groups()[:3])
    mask = ((1 << bits) - 1 << base) * (element_bytes if found[4] else 1)
    return addresses ^ (addresses >> shift & mask)


def _layouts(text: str) -> list[tuple[Any, Any]]:
    return [tuple(map(ast.literal_eval, pair)) for pair in _LAYOUT.findall(text)]


def _mode(shape: Any, stride: Any) -> Ints:
    """The offsets along one mode. Where it is nested, its first part runs fastest."""
    if isinstance(shape, int):
        return np.arange(shape) * int(stride)
    table = np.zeros(1, np.int64)
    for part in zip(shape, stride, strict=True):
        table = np.add.outer(_mode(*part), table).ravel()
    return table
