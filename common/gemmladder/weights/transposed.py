"""A batch of weights that a model holds as (experts, K, N), as gpt-oss does, in any format.

The parts are those of the (experts, N, K) weight, so that the scales still run along the inputs.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from gemmladder.weights import four_bit, fp8, reordered
from gemmladder.weights.quantized import QuantizedWeight


class Transposed(QuantizedWeight):
    stored: ClassVar[type[QuantizedWeight]]

    @classmethod
    def around(cls, weight: QuantizedWeight) -> Self:
        return cls.from_parts(weight.parts, _swapped(weight.shape), weight.dtype)

    def as_packed(self) -> QuantizedWeight:
        return self.stored.from_parts(self.parts, _swapped(self.whole[0]), self.whole[1])

    @classmethod
    def encode(cls, matrix: Tensor) -> tuple[Tensor, ...]:
        return cls.stored.encode(matrix.mT.contiguous())

    @classmethod
    def check_shape(cls, shape: Sequence[int], name: str = "the weight") -> None:
        cls.stored.check_shape(_swapped(shape), name)

    def decode(self) -> Tensor:
        return self.as_packed().decode().mT.contiguous()

    @classmethod
    def multiply_groups(cls, parts: Any, shape: Sequence[int], *others: Any) -> Tensor:
        return cls.stored.multiply_groups(parts, _swapped(shape), *others)

    def converted(self, fn: Callable[[Tensor], Tensor]) -> Self:
        return self.around(self.as_packed().converted(fn))

    def _store(self, matrix: Tensor) -> None:
        is_one = isinstance(matrix, Transposed) and matrix.is_whole
        self.as_packed()._store(matrix.as_packed() if is_one else matrix.mT)  # type: ignore[attr-defined]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return reordered.reduced(self, self.as_packed())


def _swapped(shape: Sequence[int]) -> tuple[int, ...]:
    return *shape[:-2], shape[-1], shape[-2]


TRANSPOSED: dict[type[QuantizedWeight], type[Transposed]] = {
    it: type(f"{it.__name__}Transposed", (Transposed,), {"stored": it, "PARTS": it.PARTS})
    for it in (
        fp8.Fp8ByRow, fp8.Fp8ByBlock, four_bit.Mxfp4Weight,
        *map(four_bit.int4_format, (32, 64, 128, "row")), *reordered.REORDERED.values(),
    )
}  # fmt: skip
for _kind in TRANSPOSED.values():  # pickles name them
    _kind.__module__, globals()[_kind.__name__] = __name__, _kind
torch.serialization.add_safe_globals([*TRANSPOSED.values()])
