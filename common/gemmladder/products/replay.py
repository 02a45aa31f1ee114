"""Skips a function that comes down to one launch, once it has been seen to make that launch.

The checks and views around a small product cost the host more than the launch. What they decide
depends on the tensors' layouts alone, so the function runs once for each kind of call. Later calls
of that kind hand their own addresses to the same launch.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmladder.products import launching
from gemmladder.runtime import dispatch
from gemmladder.torch_state import private


def replayed(
    function: Callable[..., Tensor],
    flag: Callable[[Tensor], Hashable] = Tensor.is_neg,
    fp32_setting: Callable[[], Hashable] = bool,
) -> Callable[..., Tensor]:
    """`function(setting, x, y[, z][, out=], **scalars)`, for tensors that nothing is watching.

    Whatever it does besides a launch must be a check or a view, if the launch reads the arguments
    where they lie. It may depend on `flag` of each tensor too, and for fp32 on `fp32_setting`.
    """

    def replay(
        setting: Hashable, x: Tensor, y: Tensor, z: Tensor | None = None,
        out: Tensor | None = None, **scalars: Any,
    ) -> Tensor:  # fmt: skip
        # A loop over the tensors would take a fifth longer.
        key: Hashable
        try:
            at_x, at_y, at_z, dtype = x.data_ptr(), y.data_ptr(), 0, x.dtype
            key = (
                function, setting, private.sm_carve_out(), gpu := private.current_device(),
                dtype is torch.float32 and fp32_setting(), at_x == at_y,
                x.shape, x.stride(), dtype, x.get_device(), flag(x), at_x & 15 if at_x else -1,
                y.shape, y.stride(), y.dtype, y.get_device(), flag(y), at_y & 15 if at_y else -1,
            )  # fmt: skip
            if z is not None:
                at = at_z & 15 if (at_z := z.data_ptr()) else -1
                key = key, at_z == at_x, at_z == at_y
                key = key, z.shape, z.stride(), z.dtype, z.get_device(), flag(z), at
            if out is not None:
                at = at & 15 if (at := out.data_ptr()) else -1
                key = key, out.shape, out.stride(), out.dtype, out.get_device(), flag(out), at
            if scalars:
                key = key, *scalars.items()
            known = dispatch.prepared.get(key)
        except (AttributeError, TypeError, RuntimeError):
            key = known = None  # the function will say what is wrong
        if known is None:
            return _observed(
                function, key, setting, (x, y) if z is None else (x, y, z), out, scalars
            )

        call, order, alpha, beta, shape, strides, dtype = known
        result = private.allocate(shape, strides, dtype) if out is None else out
        addresses = order((result.data_ptr(), 0, at_x, at_y, at_z))
        if out is not None:
            call.check_overlap(addresses)
        call.execution.run(addresses, (result,), alpha, beta, private.current_stream(gpu))
        return result

    return replay


def _observed(
    function: Callable[..., Tensor], key: Hashable, setting: Hashable, tensors: Sequence[Tensor],
    out: Tensor | None, keywords: dict[str, Any],
) -> Tensor:  # fmt: skip
    """Run the function, and remember its launch if that was all."""
    if out is not None:
        keywords["out"] = out
    if key is None or (out is not None and not out.numel()):  # it may be resized
        return function(setting, *tensors, **keywords)
    launches: list[Any] = []
    token = launching.observer.set(launches.append)
    try:
        result = function(setting, *tensors, **keywords)
    finally:
        launching.observer.reset(token)

    if len(launches) == 1 and launches[0]:
        call, (*inputs, written), alpha, beta = launches[0]
        given = [0, *(x.data_ptr() for x in tensors)]  # 0 stands for an optional operand
        is_all = written == result.data_ptr() and {*inputs} <= {*given} and all(given[1:])
        if is_all and call.gpu == private.current_device():
            order = operator.itemgetter(*(1 + given.index(at) for at in inputs), 0)
            layout = tuple(result.shape), result.stride(), result.dtype
            dispatch.remember(key, (call, order, alpha, beta, *layout))
    return result
