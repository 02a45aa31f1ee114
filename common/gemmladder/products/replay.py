"""Skips a function that comes down to one launch, once it has been seen to make that launch.

The checks and views around a small product cost the host more than the launch. What they decide
depends on the tensors' layouts alone, so the function runs once for each kind of call. Later calls
of that kind hand their own addresses and scalars to the same launch.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmladder.products import launching
from gemmladder.runtime import dispatch
from gemmladder.torch_state import private

_ONE, _HALVES = 1.0, (torch.bfloat16, torch.float16)


def replayed(
    function: Callable[..., Tensor],
    flag: Callable[[Tensor], Hashable] = Tensor.is_neg,
    setting_for: Callable[[torch.dtype], Hashable] = bool,
    as_floats: Callable[[Any, Any], tuple[float, float]] | None = None,
) -> Callable[..., Tensor]:
    """`function(setting, x, y[, z][, out=][, alpha=, beta=])`, for tensors that nothing watches.

    If its launch reads the arguments where they lie, all else that it does must be checks and
    views. Those may depend on the `flag` of each tensor too, and on the `setting_for` a type that
    is not of 16 bits. It must call no other replayed function, whose launch would go unobserved.
    """

    def replay(
        setting: Hashable, x: Tensor, y: Tensor, z: Tensor | None = None,
        out: Tensor | None = None, alpha: float = _ONE, beta: float = _ONE,
    ) -> Tensor:  # fmt: skip
        if as_floats and (alpha is not _ONE or beta is not _ONE):
            alpha, beta = as_floats(alpha, beta)
        key: Hashable
        try:  # a loop over the tensors would take a fifth longer
            at_x, at_y, at_z, dtype = x.data_ptr(), y.data_ptr(), 0, x.dtype
            key = (
                function, setting, not beta, dtype in _HALVES or setting_for(dtype),
                private.sm_carve_out(), gpu := private.current_device(), at_x == at_y,
                x.shape, x.stride(), dtype, x.get_device(), flag(x), at_x & 15 if at_x else -1,
                y.shape, y.stride(), y.dtype, y.get_device(), flag(y), at_y & 15 if at_y else -1,
            )  # fmt: skip
            if z is not None:
                at = at_z & 15 if (at_z := z.data_ptr()) else -1
                same = (at_z == at_x) + 2 * (at_z == at_y)
                key = key, z.shape, z.stride(), z.dtype, z.get_device(), flag(z), at, same
            if out is x:
                key = (key,)
            elif out is not None:
                at = at & 15 if (at := out.data_ptr()) else -1
                key = key, out.shape, out.stride(), out.dtype, out.get_device(), flag(out), at
            known = dispatch.prepared.get(key)
        except (AttributeError, TypeError, RuntimeError):
            key = known = None  # the function will say what is wrong
        if known is None:
            tensors = (x, y) if z is None else (x, y, z)
            return _observed(function, key, setting, tensors, out, (alpha, beta))

        call, order, shape, strides, dtype = known
        result = private.allocate(shape, strides, dtype) if out is None else out
        addresses = order((result.data_ptr(), 0, at_x, at_y, at_z))
        if out is not None:
            call.check_overlap(addresses)
        call.execution.run(addresses, (result,), alpha, beta, private.current_stream(gpu))
        return result

    return replay


def _observed(
    function: Callable[..., Tensor], key: Hashable, setting: Hashable, tensors: Sequence[Tensor],
    out: Tensor | None, scalars: tuple[float, float],
) -> Tensor:  # fmt: skip
    """Run the function, and remember its launch if that was all."""
    keywords: dict[str, Any] = {} if out is None else {"out": out}
    if scalars != (1, 1):
        keywords["alpha"], keywords["beta"] = scalars
    if key is None or (out is not None and not out.numel()):  # it may be resized
        return function(setting, *tensors, **keywords)
    launches: list[Any] = []
    token = launching.observer.set(launches.append)
    try:
        result = function(setting, *tensors, **keywords)
    finally:
        launching.observer.reset(token)

    if len(launches) == 1 and launches[0]:
        call, (*inputs, written), passed_on = launches[0]
        given = [0, *(x.data_ptr() for x in tensors)]  # 0 stands for an optional operand
        in_place = written == result.data_ptr() and {*inputs} <= {*given} and all(given[1:])
        if in_place and passed_on == scalars and call.gpu == private.current_device():
            order = operator.itemgetter(*(1 + given.index(at) for at in inputs), 0)
            layout = tuple(result.shape), result.stride(), result.dtype
            dispatch.remember(key, (call, order, *layout))
    return result
