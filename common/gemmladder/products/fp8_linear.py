"""What an FP8 layer computes: `quantize()` of its input, and then `scaled_gemm()`.

Calling those two would take four views, two look-ups and three allocations. That is enough to leave
a fast GPU waiting for the host, so here they share one look-up and one operator. For many rows,
fp8_compiled.py takes that operator apart again under torch.compile.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gemmladder.activations import ACTIVATIONS
from gemmladder.errors import ArgumentError
from gemmladder.planning.placement import round_up
from gemmladder.planning.planner import Kernel
from gemmladder.planning.problem import Problem
from gemmladder.planning.quantization import Block
from gemmladder.products import arguments, dense, launching, quantize, routing, scaled
from gemmladder.products.arguments import Result
from gemmladder.products.operators import register
from gemmladder.products.record import Call, Gradient, Product, Substitute, Tensors
from gemmladder.runtime import gpu
from gemmladder.torch_state import modes, private, usage


class Options(NamedTuple):
    block: Block  # the weight's
    activation: str | None
    out_dtype: torch.dtype
    kernel: Kernel = None


def fp8_linear(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None,
    block: Block, activation: str | None,
) -> Tensor:  # fmt: skip
    """`block` is the weight's. The result has the type of `x`, or autocast's."""
    if not isinstance(x, Tensor) or x.layout is not torch.strided or x.is_nested:
        arguments.check_tensors({"the input": x})
    options = Options(block, activation, modes.cast_type(x))
    return routing.call(FP8_LINEAR, options, x, weight, scales, bias)[0]


def input_block(block: Block) -> Block:
    return (1, 128) if block == (128, 128) else block


def imitate(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None,
    block: Block, activation: str | None,
) -> Tensor:  # fmt: skip
    """The same roundings around torch's fp32 product, for a device with no FP8 kernel."""
    x = quantize.dequantize(*quantize.reference(x, input_block(block)), input_block(block))
    weight = quantize.dequantize(weight, scales, block)
    with torch.autocast(x.device.type, enabled=False):
        result = functional.linear(x, weight, None if bias is None else bias.float())
    return ACTIVATIONS[activation].forward(result) if activation else result


def _check(options: Options, x: Tensor, weight: Tensor, *others: Tensor | None) -> list[Result]:
    if x.dtype not in modes.FLOATS or x.shape[-1:] != weight.shape[1:]:
        raise ArgumentError(
            f"this FP8 layer takes (..., {weight.shape[-1]}) in float16, bfloat16 or float32, "
            f"not {tuple(x.shape)} in {arguments.dtype_name(x.dtype)}"
        )
    if weight.dtype != quantize.VALUES:
        raise ArgumentError(f"an FP8 layer's codes must be e4m3, not {weight.dtype}")
    return [Result((*x.shape[:-1], weight.shape[0]), options.out_dtype)]


def _describe(
    options: Options, results: Sequence[Tensor],
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None,
) -> Problem:  # fmt: skip
    """The product, once `x` has been rounded."""
    rounding = quantize.Options(input_block(options.block))
    a, scale_a = quantize.QUANTIZE.results(rounding, (dense.as_rows(x),))
    asked, tensors = scaled.Options(*options[1:3]), (a, weight.T, scale_a, scales.T, bias)
    scaled.SCALED.check(asked, *tensors)
    return scaled.SCALED.describe(asked, [dense.as_rows(results[0])], *tensors)


def _substitute(
    options: Options, results: Sequence[Tensor], x: Tensor, weight: Tensor, *others: Tensor | None
) -> Substitute:
    if not (is_on_hopper(x) and x.numel() and weight.numel()):
        return _imitated
    if not x.is_contiguous():
        return _of_a_copy

    product = launching.prepare(FP8_LINEAR, options, (x, weight, *others), results)
    rows, block = (dense.as_rows(x),), quantize.Options(input_block(options.block))
    values, scales = quantize.QUANTIZE.results(block, rows)
    rounding = launching.prepare(quantize.QUANTIZE, block, rows, (values, scales)).execution
    scales_at = round_up(values.nbytes, 128)  # the two share one buffer
    size = (scales_at + scales.nbytes,)

    def round_and_multiply(
        options: Options, tensors: Tensors, outs: Sequence[Tensor]
    ) -> list[Tensor]:
        if private.current_device() != product.gpu:
            with torch.cuda.device(product.gpu):
                return round_and_multiply(options, tensors, outs)
        (x, weight, scales, bias), buffer = tensors, private.allocate(size, (1,), torch.uint8)
        a, stream = buffer.data_ptr(), private.current_stream(product.gpu)
        scale_a, c = a + scales_at, 0 if bias is None else bias.data_ptr()
        assert rounding and product.execution
        rounding.run((x.data_ptr(), a, scale_a), (buffer, buffer), 1.0, 1.0, stream)
        results = [private.allocate(*product.layouts[0])]
        addresses = a, weight.data_ptr(), scales.data_ptr(), c, scale_a, results[0].data_ptr()
        product.execution.run(addresses, results, 1.0, 1.0, stream)
        return results

    return round_and_multiply


def _imitated(options: Options, tensors: Tensors, outs: Sequence[Tensor]) -> list[Tensor]:
    usage.left_to_torch("FP8 layer", "not on Hopper" if tensors[0].numel() else "empty")
    return [FP8_LINEAR.reference(options, *tensors)[0].to(options.out_dtype).contiguous()]


def _of_a_copy(options: Options, tensors: Tensors, outs: Sequence[Tensor]) -> list[Tensor]:
    return launching.launch(FP8_LINEAR, options, (tensors[0].contiguous(), *tensors[1:]))


def is_on_hopper(x: Tensor) -> bool:
    return modes.is_on_gpu(x) and not gpu.why_torch_is_preferred(x.device)


def _keep(call: Call, results: Sequence[Tensor], x: Tensor, *others: Tensor | None) -> Tensors:
    return x if call.options.activation else None, *others


def _backward(
    call: Call, grads: Tensors, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor
) -> Tensors:
    """The weight is frozen, and the input's rounding counts as the identity."""
    (grad,), options, of_x = grads, call.options, None
    if options.activation:
        (inner,) = routing.call(
            FP8_LINEAR, options._replace(activation=None), x, weight, scales, bias
        )
        grad = ACTIVATIONS[options.activation].backward(grad, inner)
    if call.wanted[0]:
        matrix = quantize.dequantize(weight, scales, options.block).to(grad.dtype)
        if is_on_hopper(grad):
            of_x = dense.linear(dense.LINEAR, grad, matrix.T)
        else:
            usage.left_to_torch("FP8 layer", "not on Hopper")
            of_x = grad @ matrix
    return of_x, None, None, grad.sum_to_size(bias.shape) if call.wanted[3] else None


FP8_LINEAR = register(
    Product(
        name="fp8_linear",
        schema="(Tensor x, Tensor weight, Tensor scales, Tensor? bias, str block, "
        "str? activation, ScalarType out_dtype) -> Tensor",
        options=lambda block, *others: Options(quantize.unspelled(block), *others),
        spell=lambda options: (quantize.SPELLINGS[options.block], *options[1:]),
        operands={"a": 0, "b": 1, "scale_b": 2, "c": 3, "scale_a": 4},
        check=_check,
        describe=_describe,
        reference=lambda it, x, w, scales, bias: [imitate(x, w, scales, bias, *it[:2])],
        gradient=Gradient(_keep, _backward),
        substitute=_substitute,
    )
)
