"""From tensors to a launch: one key to find what was prepared, and one foreign call."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from gemmladder.errors import ArgumentError
from gemmladder.planning.device import Device
from gemmladder.planning.plan import Plan
from gemmladder.planning.problem import Problem
from gemmladder.products import arguments
from gemmladder.products.record import Product, Substitute, Tensors
from gemmladder.runtime import dispatch, gpu, tuning, winners
from gemmladder.runtime.dispatch import Prepared
from gemmladder.torch_state import private

observer: ContextVar[Callable[[Any], None] | None] = ContextVar("observer", default=None)
"""Is told of each launch, for replay.py. It is told None of one that cannot be repeated alone."""


def launch(
    product: Product, options: Any, tensors: Tensors, outs: Sequence[Tensor] = ()
) -> list[Tensor]:
    """The results, without autograd or autocast. The caller may give the first ones, as `outs`.

    Every product pays for each line of this, so it is written out rather than divided.
    """
    split = product.per_call
    fixed, alpha, beta, constants = split(options) if split else (options, 1.0, 1.0, ())
    key: Hashable = product, fixed, private.sm_carve_out(), len(outs)
    addresses: list[int] = []
    try:
        for x in (*tensors, *outs) if outs else tensors:
            if x is None:
                addresses.append(0)
                key = (key,)
            else:
                addresses.append(at := x.data_ptr())
                alignment = at & 15 if at else -1
                key = key, x.shape, x.stride(), x.dtype, x.get_device(), x.is_neg(), alignment
        call = dispatch.prepared.get(key)
    except (AttributeError, TypeError, RuntimeError):
        key = call = None  # not a dense tensor, or not a name: the checks will say which

    if call is None:
        if any(map(arguments.is_lazy, tensors)):
            return launch(product, options, [arguments.written_out(x) for x in tensors], outs)
        arguments.check_memory(**product.named(tensors, outs))
        blank = product.results(options, tensors, outs)
        if key is None:
            raise ArgumentError(f"{product.name} takes ordinary tensors, which have memory")
        call = product.substitute and product.substitute(options, blank, *tensors)
        dispatch.remember(key, call := call or prepare(product, options, tensors, blank))
    observe = observer.get()
    if not isinstance(call, Prepared):
        if observe:
            observe(None)
        substitute: Substitute = call
        return substitute(options, tensors, outs)

    if private.current_device() != call.gpu:
        with torch.cuda.device(call.gpu):
            return launch(product, options, tensors, outs)
    results = [*outs]
    for shape, strides, dtype in call.layouts:
        results.append(new := private.allocate(shape, strides, dtype))
        addresses.append(new.data_ptr())
    if outs:
        call.check_overlap(addresses)
    if call.execution:
        stream = private.current_stream(call.gpu)
        call.execution.run(addresses, results, alpha, beta, stream, constants)
        if observe:
            observe(None if constants or len(results) > 1 else (call, addresses, (alpha, beta)))
    return results


def prepare(
    product: Product, options: Any, tensors: Tensors, results: Sequence[Tensor]
) -> Prepared:
    """Plan and compile a call that has been checked."""
    problem = product.describe(options, results, *tensors)
    index = arguments.common_gpu(**product.named(tensors))
    inputs = {i: name for name, i in product.operands.items() if name in problem.operands}
    count = max(len(tensors), max(inputs) + 1)  # a substitute may add operands of its own
    names = [*(inputs.get(i, "") for i in range(count)), *problem.results]
    if options.kernel is None and tuning.is_due(problem, _device(index)):
        tuning.measure(problem, _device(index), operands_of(product, problem, tensors, results))
    return Prepared(problem, plan(product, options, problem, _device(index)), index, results, names)


def plan(product: Product, options: Any, problem: Problem, device: Device) -> Plan:
    """With the kernel that the caller has named, or that won in `tune()`, or else the planner's."""
    if options.kernel is None and (winner := winners.choice_for(problem, device)):
        options = options._replace(kernel=winner)
    return product.plan(options, problem, device)


def operands_of(
    product: Product, problem: Problem, tensors: Tensors, results: Sequence[Tensor]
) -> dict[str, Tensor]:
    """A call's tensors, by their names in its problem."""
    named = {name: tensors[i] for name, i in product.operands.items() if i < len(tensors)}
    named.update(zip(problem.results, results, strict=False))
    return {name: x for name, x in named.items() if name in problem.operands}


def explain(product: Product, options: Any, tensors: Tensors, outs: Sequence[Tensor] = ()) -> Plan:
    """What `launch` would do. Compiles nothing."""
    arguments.check_memory(**(named := product.named(tensors, outs)))
    return plan(product, options, product.problem(options, tensors, outs), device_of(**named))


def device_of(**tensors: Tensor | None) -> Device:
    """The GPU that holds these tensors, as the planner is to see it."""
    return _device(arguments.common_gpu(**tensors))


def _device(index: int) -> Device:
    return gpu.describe(index).without(private.sm_carve_out() or 0)
