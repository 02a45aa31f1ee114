"""The gated product, act(x @ Wg.T) * (x @ Wu.T), and the MLP around it. In training that is

    hidden, gate, up = GATED(x, gate_weight, up_weight)
    y = DOWN(hidden, gate, up, down_weight)

The second computes `hidden @ down_weight.T` and nothing more. But it knows how `hidden` came from
`gate` and `up`, so its backward product gives their gradients, and never stores that of `hidden`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmladder.activations import ACTIVATIONS, gate, gate_gradients
from gemmladder.errors import ArgumentError
from gemmladder.fusion.expression import Expression
from gemmladder.fusion.recorder import Recorder
from gemmladder.fusion.tracing import trace
from gemmladder.planning import gating
from gemmladder.planning.planner import Kernel
from gemmladder.planning.problem import Formula, Problem
from gemmladder.products import arguments, dense, launching, problems, replay, routing
from gemmladder.products.arguments import Result
from gemmladder.products.operators import register
from gemmladder.products.record import (
    Call,
    Gradient,
    Product,
    Substitute,
    Tensors,
    flops_of_one_product,
)
from gemmladder.torch_state import modes, private


class Options(NamedTuple):
    activation: str
    keep: bool = False  # whether the two products are results too, for a backward pass
    kernel: Kernel = None


def mlp(activation: str, tensors: dict[str, Tensor]) -> Tensor:
    """`gated_linear` or `gated_mlp`, by their arguments in order."""
    if private.is_any_autocast_enabled():
        tensors = {name: modes.autocast(x, x, None)[0] for name, x in tensors.items()}
    _check_layer(activation, tensors)
    return _mlp(activation, *tensors.values())


def _mlp(activation: str, x: Tensor, gate_weight: Tensor, up_weight: Any, *down: Tensor) -> Tensor:
    inputs = dense.as_rows(x), gate_weight, up_weight

    kept: list[Tensor] = []
    if private.are_func_transforms_active() or not modes.are_plain(*inputs):
        # torch.vmap and DTensor have rules for the dense product.
        result = gate(activation, *(dense.linear(dense.LINEAR, inputs[0], w) for w in inputs[1:]))
    else:
        result, *kept = routing.call(
            GATED, Options(activation, modes.needs_gradient(*inputs)), *inputs
        )
    if down and kept and modes.are_plain(*down):
        (result,) = routing.call(DOWN, Options(activation), result, *kept, *down)
    elif down:
        result = dense.linear(dense.LINEAR, result, *down)
    return result if x.ndim == 2 else result.view(*x.shape[:-1], result.shape[1])


def is_direct(x: Tensor, gate_weight: Any, up_weight: Any, *down: Any) -> bool:
    """Whether the call is eager, and the first launch's own checks are all that it still needs."""
    if not modes.is_eager(x, gate_weight, up_weight, *down) or private.is_any_autocast_enabled():
        return False
    try:
        width, depth = gate_weight.shape
        for it in down:
            alike = it.dtype is x.dtype and it.device == x.device and it.layout is torch.strided
            if not alike or it.ndim != 2 or it.shape[1] != width:
                return False
        return bool(x.shape[-1] == depth) and x.layout is torch.strided
    except (AttributeError, IndexError, RuntimeError, ValueError):
        return False


def directly(activation: str, x: Tensor, gate_weight: Tensor, up_weight: Any, *down: Any) -> Tensor:
    if modes.needs_gradient(x, gate_weight, up_weight, *down):
        return _mlp(activation, x, gate_weight, up_weight, *down)
    hidden = _hidden(activation, x, gate_weight, up_weight)
    return dense.launch(dense.LINEAR[2:], hidden, down[0]) if down else hidden


@replay.replayed
def _hidden(activation: str, x: Tensor, gate_weight: Tensor, up_weight: Any = None) -> Tensor:
    return _mlp(activation, x, gate_weight, up_weight)


def _check_layer(activation: str, tensors: dict[str, Tensor]) -> None:
    check_shapes(activation, tensors)
    arguments.check_types(tensors)


def check_shapes(activation: str, tensors: dict[str, Tensor]) -> None:
    if not (isinstance(activation, str) and activation in ACTIVATIONS):
        raise ArgumentError(f"activation must be one of {tuple(ACTIVATIONS)}, not {activation!r}")
    x, gate_weight, up_weight, *down = (tuple(it.shape) for it in tensors.values())
    if len(gate_weight) != 2 or not x or x[-1] != gate_weight[1]:
        raise ArgumentError(
            f"x is {x} and gate_weight is {gate_weight}: "
            "they must be (..., in_features) and (width, in_features)"
        )
    if up_weight != gate_weight:
        raise ArgumentError(
            f"gate_weight is {gate_weight} but up_weight is {up_weight}: "
            "they must have the same shape"
        )
    if down and down[0][1:] != gate_weight[:1]:
        raise ArgumentError(
            f"down_weight is {down[0]} but must be (out_features, {gate_weight[0]})"
        )
    arguments.check_one_device(**tensors)


# The gated product


def _check(options: Options, x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> list[Result]:
    _check_layer(options.activation, {"x": x, "gate_weight": gate_weight, "up_weight": up_weight})
    if x.ndim != 2:
        raise ArgumentError(f"x is {tuple(x.shape)}, but the operator takes only a matrix")
    return [Result((x.shape[0], gate_weight.shape[0]), x.dtype)] * (3 if options.keep else 1)


def _describe(
    options: Options, results: Sequence[Tensor], x: Tensor, gate_weight: Tensor, up_weight: Tensor
) -> Problem:
    first, second = (problems.dense(x, w.T, None, results[:1]) for w in (gate_weight, up_weight))
    kept = dict(zip(("gate", "up"), map(problems.result_matrix, results[1:]), strict=False))
    operands = {**first.operands, "up_weight": second.b, **kept}
    return Problem(operands, Formula(activation=options.activation), ("d", *kept), product="gated")


def _reference(options: Options, x: Tensor, gate_weight: Tensor, up_weight: Tensor) -> Tensors:
    return _after_up(options, *(x.double() @ w.double().T for w in (up_weight, gate_weight)))


def _keep(call: Call, results: Sequence[Tensor], x: Tensor, *weights: Tensor) -> Tensors:
    needs_x = not call.options.keep or any(call.wanted[1:])
    return x if needs_x else None, *weights, *results[1:]


def _backward(call: Call, grads: Tensors, x: Tensor, *others: Tensor) -> Tensors:
    """Either the gated result has a gradient, or else `DOWN` has sent those of the products."""
    options, weights, products = call.options, others[:2], others[2:]
    of_products = grads[1:] or [None, None]
    if grads[0] is not None:
        if not options.keep:  # as in a program that was exported for inference
            products = tuple(routing.call(GATED, options._replace(keep=True), x, *weights)[1:])
        more = gate_gradients(options.activation, grads[0], *products)
        of_products = [b if a is None else a + b for a, b in zip(of_products, more, strict=True)]

    of_x, of_weights = None, []
    for grad, weight, wanted in zip(of_products, weights, call.wanted[1:], strict=True):
        if grad is not None and call.wanted[0]:
            of_x = dense.matmul(dense.PLAIN, grad, weight, of_x)
        of_weights.append(_weight_gradient(grad, x) if grad is not None and wanted else None)
    return of_x, *of_weights


def _weight_gradient(grad: Tensor, x: Tensor) -> Tensor | None:
    return dense.linear_gradients(dense.LINEAR, grad, x, None)[1]


def _substitute(options: Options, results: Sequence[Tensor], *tensors: Tensor) -> Substitute | None:
    problem, device = _describe(options, results, *tensors), launching.device_of(x=tensors[0])
    return None if options.kernel or gating.prefers_one_kernel(problem, device) else _in_two_kernels


def _in_two_kernels(options: Options, tensors: Tensors, outs: Sequence[Tensor]) -> list[Tensor]:
    x, gate_weight, up_weight = tensors
    (in_fp32,) = launching.launch(dense.GEMM, GATE_IN_FP32, (x, gate_weight, None))
    return launching.launch(UP, options, (x, up_weight, in_fp32), outs)


GATED = register(
    Product(
        name="gated",
        schema="(Tensor x, Tensor gate_weight, Tensor up_weight, str activation, bool keep) "
        "-> Tensor[]",
        options=Options,
        operands={"a": 0, "b": 1, "up_weight": 2},
        check=_check,
        describe=_describe,
        reference=_reference,
        gradient=Gradient(_keep, _backward),
        substitute=_substitute,
        flops=lambda *shapes: 2 * flops_of_one_product(*shapes),
    )
)


# The gate as the epilogue of a dense product


def _after_up(options: Options, u: Tensor, g: Tensor) -> tuple[Tensor, ...]:
    """Its results are lesson 17's."""
    return (gate(options.activation, g, u), g, u)[: 3 if options.keep else 1]


def _after_down(options: Options, grad: Tensor, g: Tensor, u: Tensor) -> tuple[Tensor, ...]:
    with torch.no_grad():
        return gate_gradients(options.activation, grad, g, u)


@functools.cache
def _traced(epilogue: Callable[..., Any], activation: str, keep: bool, operands: int) -> Expression:
    recorder = Recorder((False,) * (1 + operands))
    traced = trace(functools.partial(epilogue, Options(activation, keep)), recorder)
    return traced.select(traced.graph.results)


def after_up(activation: str) -> Expression:
    """The epilogue of the up projection, whose operand is the gate's product."""
    return _traced(_after_up, activation, False, 1)


def _ending_in(
    epilogue: Callable[..., Any], options: Options, results: Sequence[Tensor],
    a: Tensor, b: Tensor, *operands: Tensor,
) -> Problem:  # fmt: skip
    expression = _traced(epilogue, options.activation, options.keep, len(operands))
    return problems.ending_in(expression, problems.dense(a, b, None, results), operands)


GATE_IN_FP32 = dense.Options(out_dtype=torch.float32, as_linear=True)

# The second of two kernels, which is given the first's result. It needs no operator.
UP = Product(
    name="gated_up",
    schema="(Tensor x, Tensor up_weight, Tensor gate, str activation, bool keep) -> Tensor[]",
    options=Options,
    operands={"a": 0, "b": 1, "c01": 2},
    check=lambda options, x, weight, g: _check(options, x, weight, weight),
    describe=lambda options, d, x, weight, g: _ending_in(_after_up, options, d, x, weight.T, g),
    reference=lambda options, x, w, g: _after_up(options, x.double() @ w.double().T, g.double()),
)


# The down projection


def _down_backward(
    call: Call, grads: Tensors, hidden: Tensor, g: Tensor, u: Tensor, weight: Tensor
) -> Tensors:
    (grad,), options = grads, call.options
    of_products: Tensors = None, None
    if torch.is_grad_enabled():  # this pass is being differentiated in turn
        of_hidden = dense.matmul(dense.PLAIN, grad, weight)
        of_products = gate_gradients(options.activation, of_hidden, g, u)
    elif call.wanted[1] or call.wanted[2]:
        of_products = routing.call(DOWN_BACKWARD, options, grad, weight, g, u)
    return None, *of_products, _weight_gradient(grad, hidden) if call.wanted[3] else None


DOWN = register(
    Product(
        name="gated_down",
        schema="(Tensor hidden, Tensor gate, Tensor up, Tensor weight, str activation) -> Tensor",
        options=Options,
        operands={"a": 0, "b": 3},
        check=lambda _, x, g, u, weight: dense.check(dense.LINEAR, x, weight),
        describe=lambda _, d, x, g, u, weight: dense.describe(dense.LINEAR, d, x, weight),
        reference=lambda _, x, g, u, weight: [x.double() @ weight.double().T],
        gradient=Gradient(
            lambda call, _, x, *others: (x if call.wanted[3] else None, *others), _down_backward
        ),
    )
)

DOWN_BACKWARD = register(
    Product(
        name="gated_down_backward",
        schema="(Tensor grad, Tensor weight, Tensor gate, Tensor up, str activation) "
        "-> (Tensor, Tensor)",
        options=Options,
        operands={"a": 0, "b": 1, "c01": 2, "c02": 3},
        check=lambda _, a, b, g, u: [arguments.result_of(a, b, {"gate": g, "up": u}, None)] * 2,
        describe=functools.partial(_ending_in, _after_down),
        reference=lambda options, a, b, g, u: _after_down(
            options, a.double() @ b.double(), g.double(), u.double()
        ),
    )
)
