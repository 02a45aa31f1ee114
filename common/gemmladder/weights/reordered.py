"""int4 with act-order, whose groups are scattered over the inputs."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from gemmladder.activations import gate
from gemmladder.weights import four_bit
from gemmladder.weights.four_bit import FourBitWeight, Int4Weight
from gemmladder.weights.quantized import QuantizedWeight, View


class Int4Reordered(Int4Weight):
    """The columns are packed sorted by group, and each call sorts its input likewise."""

    PARTS = ("packed", "order")  # type: ignore[assignment]
    order: Tensor  # (..., bands, K): the input of each packed column, in equal bands of the rows

    @classmethod
    def around(cls, columns: FourBitWeight, order: Tensor) -> Self:
        return cls.from_parts([columns.packed, order], *columns.whole)

    def as_packed(self) -> Int4Weight:
        """The weight with its columns sorted."""
        return four_bit.int4_format(self.group).from_parts([self.packed], *self.whole)

    @classmethod
    def encode(cls, matrix: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        order = torch.arange(matrix.shape[-1], dtype=torch.int32, device=matrix.device)
        return *super().encode(matrix), order.repeat(*matrix.shape[:-2], 1, 1)

    def decode(self) -> Tensor:
        bands: Tensor = super().decode().unflatten(-2, (self.order.shape[-2], -1))
        return bands.gather(-1, self.order.argsort()[..., None, :].expand_as(bands)).flatten(-3, -2)

    def linear(
        self, x: Tensor, bias: Tensor | None, activation: str | None,
        batch_invariant: bool = False, up: FourBitWeight | None = None,
    ) -> Tensor:  # fmt: skip
        if up is not None and activation:  # it has an order of its own
            halves = (it.linear(x, None, None, batch_invariant) for it in (self, up))
            return gate(activation, *halves).to(x.dtype)
        if isinstance(x, Tensor) and x.shape[-1:] == self.shape[-1:]:  # or else it is refused
            x = x.index_select(-1, self.order[0])
        return super().linear(x, bias, activation, batch_invariant)

    @classmethod
    def multiply_groups(
        cls, parts: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype,
        x: Tensor, offsets: Tensor, activation: str | None, tokens: Tensor | None,
    ) -> Tensor:  # fmt: skip
        """A row takes its expert's order. Where the bands differ, each needs a product."""
        packed, orders = parts
        x = x if tokens is None else x.index_select(0, tokens)
        rows = torch.arange(x.shape[0], device=x.device, dtype=offsets.dtype)
        experts = torch.bucketize(rows, offsets, right=True).clamp(max=shape[0] - 1)
        bands, plain = orders.shape[1], four_bit.int4_format(cls.group)

        def product(band: int, activation: str | None) -> Tensor:
            ordered = x.gather(1, orders[:, band].long().index_select(0, experts))
            return plain.multiply_groups([packed], shape, dtype, ordered, offsets, activation, None)

        if bands == 1:
            return product(0, activation)
        results = [product(band, None).chunk(bands, 1)[band] for band in range(bands)]
        return gate(activation, *results) if activation else torch.cat(results, 1)

    def packed_rows(self) -> Tensor | None:
        return super().packed_rows() if self.order.shape[:-1] == (1,) else None

    def with_type(self, dtype: torch.dtype) -> Self:
        return self.around(self.as_packed().with_type(dtype), self.order)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return reduced(self, self.as_packed())


class Int4ReorderedBy32(Int4Reordered):
    group = 32


class Int4ReorderedBy64(Int4Reordered):
    group = 64


class Int4ReorderedBy128(Int4Reordered):
    group = 128


REORDERED = {it.group: it for it in (Int4ReorderedBy32, Int4ReorderedBy64, Int4ReorderedBy128)}


def reduced(weight: QuantizedWeight, packed: QuantizedWeight) -> tuple[Any, ...]:
    """`packed` pickles itself, in an order that every release can read."""
    kind, _, *others = QuantizedWeight.__reduce_ex__(weight, None)[1]
    return _unpickled, (kind, packed, weight.parts[len(packed.parts) :], *others)


def _unpickled(
    kind: type[QuantizedWeight], packed: QuantizedWeight, others: Sequence[Tensor],
    shape: Sequence[int], dtype: torch.dtype, view: tuple[Any, ...], trains: bool | None,
) -> Tensor:  # fmt: skip
    """Pickles name this function and each format's class."""
    weight = kind.from_parts([*packed.parts, *others], shape, dtype, View(*view))
    return weight if trains is None else nn.Parameter(weight, trains)


torch.serialization.add_safe_globals([_unpickled, *REORDERED.values()])
