"""The grouped product with a batch of 4-bit or FP8 weights, its gated form, and x's gradient.

| The call | Runs on |
|---|---|
| 4 bits on Hopper, with an x of the weight's own type | `variations/grouped_four_bit.py` |
| FP8 on Hopper, with a 16-bit x | `quantize()` by row, and then `variations/grouped_fp8.py` |
| any other 16-bit one on Hopper, and the gradient | lesson 19, on weights decoded for that call |
| fp32, or any other device | torch, which decodes a few weights at a time |
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from gemmladder.activations import gate, gate_gradients
from gemmladder.errors import ArgumentError
from gemmladder.planning.families.four_bit import ROWS
from gemmladder.planning.planner import Kernel
from gemmladder.planning.problem import Problem
from gemmladder.planning.quantization import BLOCK, Block
from gemmladder.products import arguments, four_bit, grouped, launching, packing, quantize, routing
from gemmladder.products.arguments import Result
from gemmladder.products.operators import register
from gemmladder.products.packing import Packing
from gemmladder.products.problems import matrix_of
from gemmladder.products.record import Call, Gradient, Product, Substitute, Tensors
from gemmladder.runtime import gpu
from gemmladder.torch_state import modes, usage

GATED_MULTIPLE = ROWS  # of a gated result's width, so that the up projection starts a tile
MANY_BYTES = 2**23  # of spread rows, from which halving their traffic pays for one more kernel
_AT_ONCE = 2**26  # weights are decoded by torch at a time


class Options(NamedTuple):
    format: Packing | Block  # of one weight. FP8's is what shares a scale
    activation: str | None = None  # makes it gated: a weight has the gate's rows, and then up's
    transposed: bool = False  # whether it is x @ weight, as a gradient is, and not x @ weight.T
    kernel: Kernel = None


class Rounded(NamedTuple):
    """The options of FP8's kernel, whose inputs have been rounded."""

    block: Block  # the weights'
    activation: str | None
    out_dtype: torch.dtype
    kernel: Kernel = None


def _sizes(options: Options, codes: Tensor) -> tuple[int, int]:
    """The outputs and the inputs of one product."""
    n, k = options.format[:2] if isinstance(options.format, Packing) else codes.shape[1:]
    return (k, n) if options.transposed else (n, k)


def _check(
    options: Options,
    x: Tensor, codes: Tensor, scales: Tensor | None, offsets: Tensor, tokens: Tensor | None,
) -> list[Result]:  # fmt: skip
    """With `tokens`, row i is x[tokens[i]]. A packed weight holds its own scales."""
    arguments.check_options(options.activation)
    arguments.check_types({"x": x})
    if isinstance(it := options.format, Packing):
        fits = codes.dtype == torch.int32 and codes.shape[1:] == it.shape and scales is None
    else:
        fits = (
            (codes.dtype, codes.ndim) == (quantize.VALUES, 3)
            and scales is not None
            and scales.dtype == torch.float32
            and scales.shape == quantize.scales_shape(codes.shape, it)
        )
    if not fits:
        raise ArgumentError(f"these are not the codes and scales of a batch of weights by {it}")
    (n, k), count = _sizes(options, codes), codes.shape[0]
    if x.ndim != 2 or x.shape[1] != k:
        raise ArgumentError(f"x is {tuple(x.shape)}, but these weights take (rows, {k})")
    if offsets.dtype != torch.int32 or offsets.shape != (count,):
        raise ArgumentError(
            f"offsets is {tuple(offsets.shape)} {offsets.dtype}, but must be ({count},) in int32"
        )
    if options.activation and (options.transposed or n % (2 * GATED_MULTIPLE)):
        raise ArgumentError(f"a gate needs 2 N outputs, with N a multiple of {GATED_MULTIPLE}")
    rows = (x if tokens is None else tokens).shape[0]
    return [Result((rows, n // 2 if options.activation else n), x.dtype)]


# The kernels


def _as_lesson_19(
    activation: str | None, results: Sequence[Tensor], a: Tensor, b: Tensor, offsets: Tensor
) -> Problem:
    asked = grouped.Options(activation=activation)
    return grouped.GROUPED.describe(asked, results, a, b.mT, offsets)


def _describe_four_bit(
    options: Options, results: Sequence[Tensor],
    x: Tensor, packed: Tensor, scales: None, offsets: Tensor, tokens: None,
) -> Problem:  # fmt: skip
    assert isinstance(options.format, Packing)
    weights = torch.empty(len(packed), *options.format[:2], dtype=x.dtype, device="meta")
    plain = _as_lesson_19(options.activation, results, x, weights, offsets)
    table = four_bit.UNPACK.problem(four_bit.Options(options.format), (packed,))
    operands = {**plain.operands, "b": table.a}
    return plain._replace(operands=operands, product="grouped_four_bit", constants=table.constants)


def _describe_fp8(
    options: Rounded, results: Sequence[Tensor],
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offsets: Tensor,
) -> Problem:  # fmt: skip
    plain, (count, n, _) = _as_lesson_19(options.activation, results, a, b, offsets), b.shape
    of_a = matrix_of(scale_a, (len(a), 1, 1), "m1")
    if options.block == (BLOCK, BLOCK):
        of_b = matrix_of(scale_b, (scale_b.shape[1], scale_b.shape[2], count), "//")
    else:
        of_b = matrix_of(scale_b, (n, 1, count), "n1")
    operands = {**plain.operands, "scale_a": of_a, "scale_b": of_b}
    return plain._replace(operands=operands, product="grouped_fp8")


def _substitute(
    options: Options, results: Sequence[Tensor],
    x: Tensor, codes: Tensor, scales: Tensor | None, offsets: Tensor, tokens: Tensor | None,
) -> Substitute | None:  # fmt: skip
    if not (results[0].numel() and x.numel() and codes.numel()):
        return _zeros
    if not modes.is_on_gpu(x) or gpu.why_torch_is_preferred(x.device) or x.itemsize > 2:
        return _left_to_torch
    if not isinstance(options.format, Packing):
        return _decoded if options.transposed else _rounded_first
    if options.transposed or x.dtype != options.format.dtype:
        return _decoded
    lies_well = codes.is_contiguous() and codes.data_ptr() % 16 == 0
    return None if lies_well and tokens is None else _of_copies


def _zeros(options: Options, tensors: Tensors, outs: Sequence[Tensor]) -> list[Tensor]:
    return [_check(options, *tensors)[0].empty(tensors[0].device).zero_()]


def _rows(x: Tensor, tokens: Tensor | None) -> Tensor:
    return x if tokens is None else x.index_select(0, tokens)


def _of_copies(options: Options, tensors: Tensors, outs: Sequence[Tensor]) -> list[Tensor]:
    x, packed, _, offsets, tokens = tensors
    packed = packed.clone(memory_format=torch.contiguous_format)
    return launching.launch(FOUR_BIT, options, (_rows(x, tokens), packed, None, offsets, None))


def _rounded_first(options: Options, tensors: Tensors, outs: Sequence[Tensor]) -> list[Tensor]:
    """A row's codes and its one scale are its token's, so either order gives the same bits."""
    x, codes, scales, offsets, tokens = tensors
    assert not isinstance(options.format, Packing)
    rounded = Rounded(options.format, options.activation, x.dtype, options.kernel)
    rounding = quantize.Options("row")
    if tokens is None or len(tokens) * x.shape[1] * x.itemsize < MANY_BYTES:
        a, scale_a = launching.launch(quantize.QUANTIZE, rounding, (_rows(x, tokens),))
    else:
        a, scale_a = launching.launch(quantize.QUANTIZE, rounding, (x,))
        a = a.view(torch.uint8).index_select(0, tokens).view(a.dtype)
        scale_a = scale_a.index_select(0, tokens)
    return launching.launch(ROUNDED, rounded, (a, codes, scale_a, scales, offsets))


def _decoded(options: Options, tensors: Tensors, outs: Sequence[Tensor]) -> list[Tensor]:
    x, codes, scales, offsets, tokens = tensors
    if isinstance(options.format, Packing):
        (weights,) = launching.launch(four_bit.UNPACK, four_bit.Options(options.format), (codes,))
    else:
        weights = scaled(codes, scales, options.format, x.dtype)
    b = (weights if options.transposed else weights.mT).to(x.dtype)
    asked = grouped.Options(activation=options.activation)
    return launching.launch(grouped.GROUPED, asked, (_rows(x, tokens), b, offsets))[:1]


# Plain torch


def scaled(codes: Tensor, scales: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    """What FP8 codes stand for, rounded once, with no other tensor of their size on the way."""
    values = codes.to(dtype)
    if isinstance(block, str):
        return values.mul_(scales)
    scales, whole = quantize.spread(scales, codes.shape, (block[0], 1)), codes.shape[-1] // BLOCK
    values[..., : whole * BLOCK].unflatten(-1, (whole, BLOCK)).mul_(scales[..., :whole, None])
    values[..., whole * BLOCK :].mul_(scales[..., -1:])
    return values


def _sums(
    options: Options, a: Tensor, codes: Tensor, scales: Tensor | None, offsets: Tensor,
    narrow: torch.dtype,
) -> Tensor:  # fmt: skip
    """In the type of `a`. Only the weights that have rows are decoded."""

    def weights(chosen: Tensor | slice) -> Tensor:
        if isinstance(it := options.format, Packing):
            values = packing.decode(codes[chosen], it).to(narrow).to(a.dtype)
        else:
            assert scales is not None
            some = codes.view(torch.uint8)[chosen].view(codes.dtype)
            values = scaled(some, scales.expand(len(codes), -1, -1)[chosen], it, a.dtype)
        return values if options.transposed else values.mT

    (n, k), ends = _sizes(options, codes), offsets.clamp(0, len(a)).cummax(0).values
    sums = a.new_zeros(len(a), n)
    if a.is_cuda and torch.cuda.is_current_stream_capturing():  # the host cannot read the offsets
        groups = torch.bucketize(torch.arange(len(a), device=a.device), ends, right=True)
        step, last = -(-_AT_ONCE // (n * k)), len(codes) - 1
        for out, rows, chosen in zip(*(x.split(step) for x in (sums, a, groups)), strict=True):
            products = (rows[:, None] @ weights(chosen.clamp(max=last)))[:, 0]
            out.copy_(products.where(chosen[:, None] <= last, 0))
    else:
        cuts = [0, *ends.tolist()]
        for group, cut in enumerate(map(slice, cuts, cuts[1:])):
            if cut.start < cut.stop:
                sums[cut] = a[cut] @ weights(slice(group, group + 1))[0]
    return gate(options.activation, *sums.chunk(2, 1)) if options.activation else sums


def _reference(
    options: Options,
    x: Tensor, codes: Tensor, scales: Tensor | None, offsets: Tensor, tokens: Tensor | None,
    wide: torch.dtype = torch.float64,
) -> list[Tensor]:  # fmt: skip
    a = x
    if not (isinstance(options.format, Packing) or options.transposed):
        a = scaled(*quantize.reference(x, "row"), "row", wide)
    return [_sums(options, _rows(a, tokens).to(wide), codes, scales, offsets, x.dtype)]


def _left_to_torch(options: Options, tensors: Tensors, outs: Sequence[Tensor]) -> list[Tensor]:
    usage.left_to_torch("quantised experts", "not 16-bit inputs on Hopper")
    x, codes, scales, offsets, tokens = tensors
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        return [
            _reference(options, x, codes, scales, offsets, tokens, torch.float32)[0].to(x.dtype)
        ]


# The records


def _keep(call: Call, results: Sequence[Tensor], x: Tensor, *others: Tensor | None) -> Tensors:
    return x if call.options.activation else None, *others


def _backward(call: Call, grads: Tensors, x: Tensor, *others: Any) -> Tensors:
    """The weights are frozen, x's rounding counts as the identity, and a gate is computed again."""
    (grad,), (*weights, tokens), activation = grads, others, call.options.activation
    bare = call.options._replace(activation=None)
    if activation:
        products = multiply(bare, x, *others).chunk(2, 1)
        grad = torch.cat(gate_gradients(activation, grad, *products), 1)
    of_x = multiply(bare._replace(transposed=not bare.transposed), grad, *weights, None)
    if tokens is not None:
        of_x = of_x.new_zeros(call.layouts[0][0]).index_add(0, tokens, of_x)
    return of_x, None, None, None, None


def multiply(options: Options, *tensors: Tensor | None) -> Tensor:
    """For x, the codes, their scales, the offsets and the tokens, as `_check` takes them."""
    product = FOUR_BIT if isinstance(options.format, Packing) else FP8
    return routing.call(product, options, *tensors)[0]


_SCHEMA = (
    "(Tensor x, Tensor codes, Tensor? scales, Tensor offsets, Tensor? tokens, {}, "
    "str? activation, bool transposed) -> Tensor"
)

FOUR_BIT = register(
    Product(
        name="grouped_four_bit",
        schema=_SCHEMA.format(packing.SCHEMA),
        options=lambda *spelled: Options(Packing(*spelled[:5]), *spelled[5:]),
        spell=lambda options: (*options.format, *options[1:]),
        operands={"a": 0, "b": 1, "row_ends": 3},
        check=_check,
        describe=_describe_four_bit,
        reference=_reference,
        gradient=Gradient(_keep, _backward),
        substitute=_substitute,
        flops=None,
    )
)
# As if no row were left over. No tensor's shape gives N and K, which are the next two arguments.
register_flop_formula(torch.ops.gemmladder.grouped_four_bit)(
    lambda *inputs, out_shape, **_: 2 * out_shape[0] * inputs[5] * inputs[6]
)

FP8 = register(
    replace(
        FOUR_BIT,
        name="grouped_fp8",
        schema=_SCHEMA.format("str block"),
        options=lambda block, *others: Options(quantize.unspelled(block), *others),
        spell=lambda options: (quantize.SPELLINGS[options.format], *options[1:]),
        flops=lambda d, x, codes, *others: 2 * d[0] * codes[1] * codes[2],
    )
)


def _check_rounded(options: Rounded, a: Tensor, b: Tensor, *others: Tensor) -> list[Result]:
    return [Result((len(a), b.shape[1] // (2 if options.activation else 1)), options.out_dtype)]


def _reference_of_rounded(
    options: Rounded, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, offsets: Tensor
) -> list[Tensor]:
    a = scaled(a, scale_a, "row", torch.float64)
    return [_sums(Options(*options[:2]), a, b, scale_b, offsets, options.out_dtype)]


# FP8's kernel, for arguments that `_check` has passed. It needs no operator.
ROUNDED = Product(
    name="grouped_fp8",
    schema="(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor offsets) -> Tensor",
    options=Rounded,
    operands={"a": 0, "b": 1, "scale_a": 2, "scale_b": 3, "row_ends": 4},
    check=_check_rounded,
    describe=_describe_fp8,
    reference=_reference_of_rounded,
)
