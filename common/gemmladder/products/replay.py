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

from gemmladder.errors import ArgumentError
from gemmladder.products import launching
from gemmladder.runtime import dispatch, gpu
from gemmladder.torch_state import private, usage
from gemmladder.torch_state.modes import FLOATS

_ONE = 1.0


def replayed(
    function: Callable[..., Tensor],
    flag: Callable[[Tensor], Hashable] = Tensor.is_neg,
    fp32_setting: Callable[[], Hashable] = bool,
    as_floats: Callable[[Any, Any], tuple[float, float]] | None = None,
    served: str = "",
) -> Callable[..., Tensor]:
    """`function(setting, x, y[, z][, out=][, alpha=, beta=])`, for tensors that nothing watches.

    If its launch reads the arguments where they lie, all else that it does must be checks and
    views. Those may depend on the `flag` of each tensor too, and for fp32 on `fp32_setting()`.
    The launch of another replayed function would go unobserved.

    `served` names the operator of torch's that it is, for `usage()`. One that ends in "_" writes x.
    """
    name, in_place = served or function, served.endswith("_")

    # It calls no other Python, and has no loop: a backward pass finds the CPU's caches cold.
    def replay(
        setting: Hashable, x: Tensor, y: Tensor, z: Tensor | None = None,
        out: Tensor | None = None, alpha: Any = _ONE, beta: Any = _ONE,
    ) -> Tensor:  # fmt: skip
        key: Hashable
        try:
            if (dtype := x.dtype) not in FLOATS:
                raise TypeError
            times, plus = alpha, beta
            if as_floats and (alpha is not _ONE or beta is not _ONE):
                times, plus = as_floats(alpha, beta)
            at_x, at_y, at_z = x.data_ptr(), y.data_ptr(), 0
            key = (
                name, setting, not plus, dtype is torch.float32 and fp32_setting(),
                private.sm_carve_out(), index := private.current_device(), at_x == at_y,
                x.shape, x.stride(), dtype, x.get_device(), flag(x), at_x & 15 if at_x else -1,
                y.shape, y.stride(), y.dtype, y.get_device(), flag(y), at_y & 15 if at_y else -1,
            )  # fmt: skip
            if z is not None:
                at = at_z & 15 if (at_z := z.data_ptr()) else -1
                same = (at_z == at_x) + 2 * (at_z == at_y)
                key = key, z.shape, z.stride(), z.dtype, z.get_device(), flag(z), at, same
            if out is not None:
                at = at & 15 if (at := out.data_ptr()) else -1
                key = key, out.shape, out.stride(), out.dtype, out.get_device(), flag(out), at
            known = dispatch.prepared.get(key)
        except Exception:
            key = known = None  # the function will say what is wrong

        if known is not None:
            kernel, table, pick, call, order, shape, strides, dtype = known
            try:
                given = x if in_place else out
                result = private.allocate(shape, strides, dtype) if given is None else given
                addresses = result.data_ptr(), 0, at_x, at_y, at_z
                if given is not None:
                    call.check_overlap(order(addresses))
                stream = private.current_stream(index)
                if kernel is not None and gpu.thread.has_context:
                    kernel(table, times, plus, stream, *pick(addresses))
                else:
                    call.execution.run(order(addresses), (result,), times, plus, stream)
                if served:
                    usage.counts.served[served] += 1
                return result
            except (ArgumentError, torch.OutOfMemoryError):
                key = None  # nothing has been written
        tensors = (x, y) if z is None else (x, y, z)
        return _observed(function, key, setting, tensors, out, alpha, beta)

    return replay


def _observed(
    function: Callable[..., Tensor], key: Hashable, setting: Hashable, tensors: Sequence[Tensor],
    out: Tensor | None, alpha: Any, beta: Any,
) -> Tensor:  # fmt: skip
    """Run the function, and remember its launch if that was all."""
    keywords: dict[str, Any] = {} if out is None else {"out": out}
    if alpha is not _ONE:
        keywords["alpha"] = alpha
    if beta is not _ONE:
        keywords["beta"] = beta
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
        no_copies = written == result.data_ptr() and {*inputs} <= {*given} and all(given[1:])
        if no_copies and passed_on == (alpha, beta) and call.gpu == private.current_device():
            order = [*(1 + given.index(at) for at in inputs), 0]
            layout = tuple(result.shape), result.stride(), result.dtype
            alone = call.execution.alone(order)
            dispatch.remember(key, (*alone, call, operator.itemgetter(*order), *layout))
    return result
