"""The product with a packed 4-bit weight, or the gated one with two, and the input's gradient.

On Hopper, 16-bit inputs of the weight's own type run on lesson 22. Any other call decodes the
weight into scratch memory, and so does the backward pass, which sums along N.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmladder.activations import ACTIVATIONS, gate, gate_gradients
from gemmladder.errors import ArgumentError
from gemmladder.planning import families
from gemmladder.planning.families.four_bit import TALLEST_GATED
from gemmladder.planning.planner import Kernel
from gemmladder.planning.problem import Formula, Matrix, Problem
from gemmladder.planning.slicing import LONGEST_SUM
from gemmladder.products import arguments, dense, gated, launching, packing, problems, routing
from gemmladder.products.arguments import Result
from gemmladder.products.operators import register
from gemmladder.products.packing import Packing
from gemmladder.products.record import Call, Gradient, Product, Substitute, Tensors
from gemmladder.runtime import gpu
from gemmladder.torch_state import modes, usage


class Options(NamedTuple):
    packing: Packing
    activation: str | None = None
    batch_invariant: bool = False
    out_dtype: torch.dtype | None = None  # fp32, or else the input's
    kernel: Kernel = None


_RECORD: dict[str, Any] = {
    "options": lambda *spelled: Options(Packing(*spelled[:5]), *spelled[5:]),
    "spell": lambda options: (*options.packing, *options[1:]),
}


def _check_packed(options: Options, packed: Tensor, stacked: bool = False) -> None:
    shape = options.packing.shape
    if packed.dtype != torch.int32 or packed.shape[-2 if stacked else 0 :] != shape:
        raise ArgumentError(
            f"the packed weight is {tuple(packed.shape)} {packed.dtype}, but must be {shape} "
            "torch.int32: make it with pack_4bit()"
        )


def _problem(product: str, options: Options, operands: dict[str, Matrix]) -> Problem:
    return Problem(
        operands, Formula(activation=options.activation), product=product,
        batch_invariant=options.batch_invariant,
        constants=(("GROUP", options.packing.group), ("MXFP4", options.packing.mxfp4)),
    )  # fmt: skip


def _as_table(packed: Tensor) -> Matrix:
    return problems.matrix_of(packed, (*packed.shape[-2:], packed.shape[:-2].numel()), "//")  # type: ignore[arg-type]


def _has_kernels(x: Tensor, needs_lead: bool = True) -> bool:
    """Whether it is on Hopper or, with no need of a lead, on any GPU that `gemm()` runs on."""
    return modes.is_on_gpu(x) and not gpu.why_torch_is_preferred(x.device, needs_lead)


def _lies_well(packed: Tensor | None) -> bool:
    return packed is None or (packed.is_contiguous() and packed.data_ptr() % 16 == 0)


# Decoding into memory


def _describe_unpack(options: Options, results: Sequence[Tensor], packed: Tensor) -> Problem:
    operands = {"a": _as_table(packed), "d": problems.result_matrix(results[0])}
    return _problem("unpack_4bit", options, operands)


def _check_unpack(options: Options, packed: Tensor) -> list[Result]:
    _check_packed(options, packed, stacked=True)
    return [Result((*packed.shape[:-2], *options.packing[:2]), options.packing.dtype)]


def _substitute_unpack(options: Options, results: Sequence[Tensor], packed: Tensor) -> Any:
    if _has_kernels(packed) and _lies_well(packed) and packed.numel() and packed.ndim <= 3:
        return None
    return _unpacked_by_torch


def _unpacked_by_torch(options: Options, tensors: Tensors, outs: Sequence[Tensor]) -> list[Tensor]:
    if modes.is_on_gpu(tensors[0]):  # elsewhere, the product itself is counted
        usage.left_to_torch("4-bit layer", "decoding needs Hopper, and an aligned weight")
    return [*UNPACK.reference(options, *tensors)]


UNPACK = register(
    Product(
        name="unpack_4bit",
        schema=f"(Tensor packed, {packing.SCHEMA}) -> Tensor",
        operands={"a": 0},
        check=_check_unpack,
        describe=_describe_unpack,
        reference=lambda options, packed: [packing.decode(packed, options.packing)],
        substitute=_substitute_unpack,
        flops=None,
        **_RECORD,
    )
)


def _by_decoded(
    options: Options, x: Tensor, packed: Tensor, c: Tensor | None, transposed: bool = False
) -> Tensor:
    """`activation(x @ weight.T + c)` for a matrix x, or `x @ weight`, summed in fp32."""
    weight = launching.launch(UNPACK, Options(options.packing), (packed,))[0].to(x.dtype)
    weight = weight if transposed else weight.T
    _, activation, batch_invariant, out_dtype, _ = options
    if _has_kernels(x, needs_lead=False):
        asked = dense.Options(1.0, 1.0, activation, out_dtype, None, None, batch_invariant)
        return launching.launch(dense.GEMM, asked, (x, weight, c))[0]
    usage.left_to_torch("4-bit layer", "not on a supported GPU")
    with torch.autocast(x.device.type, enabled=False):
        result = x.float() @ weight.float() + (0 if c is None else c)
        result = ACTIVATIONS[activation].forward(result) if activation else result
    return result.to(out_dtype or x.dtype)


# The product


def _check(
    options: Options, x: Tensor, packed: Tensor, up: Tensor | None, bias: Tensor | None
) -> list[Result]:
    arguments.check_options(options.activation)
    arguments.check_flag("batch_invariant", options.batch_invariant)
    arguments.check_types({"x": x})
    n, k = options.packing[:2]
    if x.shape[-1:] != (k,):
        raise ArgumentError(
            f"x is {tuple(x.shape)} and weight is {(n, k)}: "
            "they must be (..., in_features) and (out_features, in_features)"
        )
    for weight in (packed, *[up] * (up is not None)):
        _check_packed(options, weight)  # type: ignore[arg-type]
    if up is not None and (bias is not None or not options.activation):
        raise ArgumentError("a gated product takes an activation, and no bias")
    if bias is not None:
        arguments.check_wide_or_narrow("bias", bias.dtype, x.dtype)
        if not arguments.broadcasts(tuple(bias.shape), (n,)):
            raise ArgumentError(f"bias is {tuple(bias.shape)} but must be ({n},)")
    arguments.check_wide_or_narrow("the result", options.out_dtype, x.dtype)
    return [Result((*x.shape[:-1], n), options.out_dtype or x.dtype)]


def _describe(
    options: Options, results: Sequence[Tensor],
    x: Tensor, packed: Tensor, up: Tensor | None, bias: Tensor | None,
) -> Problem:  # fmt: skip
    n, k = options.packing[:2]
    weight = torch.empty(k, n, dtype=x.dtype, device="meta")
    plain = problems.dense(dense.as_rows(x), weight, bias, [dense.as_rows(results[0])])
    weights = {"b": _as_table(packed)} | ({} if up is None else {"up_weight": _as_table(up)})
    return _problem("four_bit", options, {**plain.operands, **weights})


def _reference(
    options: Options, x: Tensor, packed: Tensor, up: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    def times(packed: Tensor) -> Tensor:
        return x.double() @ packing.decode(packed, options.packing).to(x.dtype).double().T

    result = times(packed) if bias is None else times(packed) + bias.double()
    result = ACTIVATIONS[options.activation].forward(result) if options.activation else result
    return [result if up is None else result * times(up)]


def _substitute(
    options: Options, results: Sequence[Tensor], x: Tensor, *others: Any
) -> Substitute | None:
    if not (_has_kernels(x) and x.dtype == options.packing.dtype):
        return _decoded
    if not ((x.ndim == 2 or x.is_contiguous()) and all(map(_lies_well, others[:2]))):
        return _of_copies
    problem, device = _describe(options, results, x, *others), launching.device_of(x=x)
    if options.kernel is not None:
        return None

    def estimate(problem: Problem) -> float:
        return min((it.microseconds for it in families.choices(problem, device)), default=0.0)

    # Only the dense kernels cut a very long sum into slices, or take an empty one.
    if not (one := estimate(problem)) or (options.batch_invariant and x.shape[-1] > LONGEST_SUM):
        return _decoded
    if others[1] is None or options.batch_invariant or problem.mnkl[0] <= TALLEST_GATED:
        return None
    two = sum(map(estimate, apart(options, x, *others[:2])))
    return _in_two_kernels if two < one else None


def _of_copies(options: Options, tensors: Tensors, outs: Sequence[Tensor]) -> list[Tensor]:
    x, *weights, bias = tensors
    whole = torch.contiguous_format
    weights = [it if _lies_well(it) else it.clone(memory_format=whole) for it in weights]
    return launching.launch(FOUR_BIT, options, (x.contiguous(), *weights, bias))


def _decoded(options: Options, tensors: Tensors, outs: Sequence[Tensor]) -> list[Tensor]:
    x, packed, up, bias = tensors
    if up is None:
        result = _by_decoded(options, dense.as_rows(x), packed, bias)
    else:
        assert options.activation
        g, u = (_by_decoded(_in_fp32(options), dense.as_rows(x), it, None) for it in (packed, up))
        result = gate(options.activation, g, u).to(options.out_dtype or x.dtype)
    return [result.reshape(*x.shape[:-1], options.packing.n).contiguous().detach()]


def _in_fp32(options: Options) -> Options:
    return options._replace(activation=None, out_dtype=torch.float32)


def _in_two_kernels(options: Options, tensors: Tensors, outs: Sequence[Tensor]) -> list[Tensor]:
    """With many rows, a tall tile for each weight makes up for the gate's trip through memory."""
    x, packed, up, _ = tensors
    (g,) = launching.launch(FOUR_BIT, _in_fp32(options), (x, packed, None, None))
    return launching.launch(_UP, options, (x, up, g), outs)


def apart(options: Options, x: Tensor, packed: Tensor, up: Tensor) -> tuple[Problem, Problem]:
    """The problems of `_in_two_kernels`."""
    (g,) = FOUR_BIT.results(_in_fp32(options), first := (x, packed, None, None))
    d = torch.empty_like(g, dtype=options.out_dtype or x.dtype)
    return FOUR_BIT.problem(_in_fp32(options), first), _describe_up(options, [d], x, up, g)


def _describe_up(
    options: Options, results: Sequence[Tensor], x: Tensor, up: Tensor, g: Tensor
) -> Problem:
    assert options.activation
    problem = _describe(options._replace(activation=None), results, x, up, None, None)
    return problems.ending_in(gated.after_up(options.activation), problem, [dense.as_rows(g)])


def _keep(call: Call, results: Sequence[Tensor], x: Tensor, *others: Tensor | None) -> Tensors:
    return x if call.options.activation else None, *others


def _backward(
    call: Call, grads: Tensors, x: Tensor, packed: Tensor, up: Tensor | None, bias: Tensor
) -> Tensors:
    """What an activation was given is computed again, which costs less than it would to keep."""
    (grad,), activation, of_x = grads, call.options.activation, None
    bare = call.options._replace(activation=None, out_dtype=None)
    weights, of_products = [packed] if up is None else [packed, up], [grad]
    if activation:
        inner = [routing.call(FOUR_BIT, bare, x, it, None, bias)[0] for it in weights]
        if up is None:
            of_products = [ACTIVATIONS[activation].backward(grad, *inner)]
        else:
            of_products = [*gate_gradients(activation, grad, *inner)]
    if call.wanted[0]:
        for of_product, weight in zip(of_products, weights, strict=True):
            (of_x,) = routing.call(TRANSPOSED, bare, of_product, weight, of_x)
    wants_bias = call.wanted[3]
    of_bias = dense.addend_gradient(of_products[0], 1.0, call.layouts[3]) if wants_bias else None
    return of_x, None, None, of_bias


FOUR_BIT = register(
    Product(
        name="four_bit",
        schema=f"(Tensor x, Tensor packed, Tensor? up, Tensor? bias, {packing.SCHEMA}, "
        "str? activation, bool batch_invariant) -> Tensor",
        operands={"a": 0, "b": 1, "up_weight": 2, "c": 3},
        check=_check,
        describe=_describe,
        reference=_reference,
        gradient=Gradient(_keep, _backward),
        substitute=_substitute,
        flops=lambda d, x, packed, up, bias: 2 * (1 + (up is not None)) * d.numel() * x[-1],
        **_RECORD,
    )
)

# The second of two kernels, which is given the first's result. It needs no operator.
_UP = replace(
    FOUR_BIT,
    schema="(Tensor x, Tensor up, Tensor gate) -> Tensor",
    operands={"a": 0, "b": 1, "c01": 2},
    check=lambda options, x, up, g: _check(options, x, up, None, None),
    describe=_describe_up,
    reference=lambda options, x, up, g: [
        gate(options.activation, g.double(), *_reference(_in_fp32(options), x, up, None, None))
    ],
    substitute=None,
)


# The input's gradient: grad @ weight + c. As one operator, it keeps a compiler from decoding early.


def _transposed(options: Options, tensors: Tensors, outs: Sequence[Tensor]) -> list[Tensor]:
    grad, packed, c = tensors
    rows, c = dense.as_rows(grad), None if c is None else dense.as_rows(c)
    result = _by_decoded(options, rows, packed, c, transposed=True)
    return [result.reshape(*grad.shape[:-1], options.packing.k).contiguous().detach()]


def _check_transposed(options: Options, grad: Tensor, packed: Tensor, c: Any) -> list[Result]:
    _check_packed(options, packed)
    return [Result((*grad.shape[:-1], options.packing.k), grad.dtype)]


def _transposed_backward(call: Call, grads: Tensors, packed: Tensor) -> Tensors:
    (of_grad,) = routing.call(FOUR_BIT, call.options, grads[0], packed, None, None)
    return of_grad, None, grads[0] if call.wanted[2] else None


TRANSPOSED = register(
    Product(
        name="four_bit_backward",
        schema=f"(Tensor grad, Tensor packed, Tensor? c, {packing.SCHEMA}) -> Tensor",
        operands={"a": 1},
        check=_check_transposed,
        describe=lambda options, d, grad, packed, c: UNPACK.problem(
            Options(options.packing), (packed,)
        ),
        reference=lambda options, grad, packed, c: [
            grad.double() @ packing.decode(packed, options.packing).double()
            + (0 if c is None else c)
        ],
        gradient=Gradient(lambda call, results, grad, packed, c: (packed,), _transposed_backward),
        substitute=lambda *call: _transposed,
        **_RECORD,
    )
)
