"""Takes tokens to their experts and back, with no atomics and no wait for the host.

Each token makes a row for every expert that it chose, and the rows are sorted by expert. `spread`
copies the tokens to their rows, and `collect` adds each token's rows up. Either is the other's
gradient. torch would not know that, and would sort the indices again to add by them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Routes(NamedTuple):
    experts: Tensor  # (rows,): each row's expert
    order: Tensor  # (rows,): which of all the tokens' choices it is
    tokens: Tensor  # (rows,): whose choice that is
    rows: Tensor  # (tokens, choices): the other way round
    offsets: Tensor  # (experts,): where each expert's rows end


def route(choices: Tensor, count: int) -> Routes:
    """For each token's `choices` among `count` experts. Any other index goes after them all."""
    unsigned = choices.flatten() & torch.iinfo(choices.dtype).max  # -1 becomes the largest
    experts, order = unsigned.sort(stable=True)
    every = torch.arange(count, device=choices.device, dtype=choices.dtype)
    offsets = torch.searchsorted(experts, every, right=True, out_int32=True)
    places = torch.arange(order.shape[0], device=order.device)
    rows = torch.empty_like(order).scatter_(0, order, places)
    return Routes(experts, order, order // choices.shape[1], rows.view(choices.shape), offsets)


def spread(x: Tensor, routes: Routes) -> Tensor:
    return _differentiable(x, routes, outwards=True)


def collect(y: Tensor, routes: Routes) -> Tensor:
    return _differentiable(y, routes, outwards=False)


def _differentiable(x: Tensor, routes: Routes, outwards: bool) -> Tensor:
    move: Any = _Move
    result: Tensor = move.apply(x, routes.tokens, routes.rows, outwards)
    return result


def _move(x: Tensor, tokens: Tensor, rows: Tensor, outwards: bool) -> Tensor:
    if outwards:
        return x.index_select(0, tokens)
    return x.index_select(0, rows.flatten()).view(*rows.shape, x.shape[1]).sum(1, dtype=x.dtype)


class _Move(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(_move)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, tokens, rows, ctx.outwards = inputs
        ctx.save_for_backward(tokens, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        tokens, rows = ctx.saved_tensors
        return _move(grad, tokens, rows, not ctx.outwards), None, None, None
