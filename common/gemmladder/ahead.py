"""`precompile()`: builds the kernels before a program waits for one."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gemmladder.errors import ArgumentError, GemmladderError
from gemmladder.lesson import ALL_TYPES, HOPPER
from gemmladder.planning import planner, quantization
from gemmladder.planning.device import H100, Device, arch_name
from gemmladder.planning.plan import Plan
from gemmladder.planning.problem import Problem
from gemmladder.products.arguments import check_options
from gemmladder.products.fp8_linear import input_block
from gemmladder.pytorch import survey
from gemmladder.pytorch.fp8_layers import Fp8Linear
from gemmladder.pytorch.layers import Linear
from gemmladder.pytorch.mlps import FusedMlp
from gemmladder.runtime import execution, gpu, workers
from gemmladder.runtime.variant import Variant
from gemmladder.torch_state import modes
from gemmladder.weights.four_bit import FourBitWeight
from gemmladder.weights.fp8 import Fp8Weight
from gemmladder.weights.quantized import QuantizedWeight
from gemmladder.weights.transposed import Transposed
from gemmladder.workloads import (
    LAYOUTS,
    Dense,
    FourBit,
    Gated,
    Grouped,
    Quantized,
    QuantizedGroups,
    Scaled,
    Workload,
)

# A family offers its tiles by ranges of a size, and an odd size can change an operand's layout.
_TOKENS = {2**power + more for power in range(19) for more in (0, 1)} | {24, 96, 384, 1536}
# M is the pitch of a column-major A, so there it decides the width of a vector too.
_PITCHES = _TOKENS | {2**power + more for power in range(2, 19) for more in (2, 4)}
_HOPPER_ONLY = (FourBit, Grouped, Quantized, QuantizedGroups, Scaled)  # in a model, at least
_WIDTHS = (8, 24, 32, 48, 64, 512, 4096, 32768)


def precompile(
    model: nn.Module | None = None, *, dtypes: Sequence[torch.dtype] | None = None,
    layouts: Sequence[str] = ("rc",), bias: bool = False, training: bool = False,
    precision: str | None = None, arch: str | None = None, gated: str | None = None,
) -> int:  # fmt: skip
    """Put on disk every kernel that the planner can choose, and return their count. Needs no GPU.

    Args:
        model: covers the products with its weights, at any count of tokens. It may be on "meta".
        dtypes: the input types. By default those of the model's weights, or else bf16.
        layouts: with no model, A and B as r(ow) or c(olumn) major. N and K are multiples of 8.
        bias: with no model, whether to cover each product with a bias too.
        training: whether to cover the two products of the backward pass too.
        precision: "tf32" covers those kernels too, as does allowing TF32 in torch or in a layer.
            "ieee" leaves out lesson 21's.
        arch: such as "sm_90". By default the current GPU's, or sm_90 if there is none.
        gated: with no model, an activation for which to cover `gated_mlp` and `gated_linear` too.
    """
    dtypes = None if dtypes is None else _listed(dtypes)
    for dtype in dtypes or ():
        if not isinstance(dtype, torch.dtype) or dtype not in modes.FLOATS:
            raise ArgumentError(f"a type must be one of {ALL_TYPES}, not {dtype!r}")
    if model is None:
        workloads = workloads_for(dtypes or [torch.bfloat16], _listed(layouts), bias, gated)
    else:
        workloads = _workloads_of(model, dtypes)
        layers = (it for it in survey.modules_of(model).values() if isinstance(it, Linear))
        precision = precision or next(
            (it.precision for it in layers if it.precision == "tf32"), None
        )
    return build(kernels_for(workloads, training, precision, arch))


def workloads_for(
    dtypes: Sequence[torch.dtype], layouts: Sequence[str], bias: bool, gated: str | None = None
) -> Iterator[Workload]:
    """Products of these kinds, with weights from tiny to huge."""
    if unknown := [layout for layout in layouts if layout not in LAYOUTS]:
        raise ArgumentError(f"a layout must be one of {LAYOUTS}, not {unknown[0]!r}")
    check_options(gated)
    for n, k, dtype, layout in itertools.product(_WIDTHS, _WIDTHS, dtypes, layouts):
        yield Dense(n, k, dtype, layout)
        if bias:
            yield Dense(n, k, dtype, layout, bias=dtype)
        if gated:
            yield Gated(n, k, dtype, layout, activation=gated)


def kernels_for(
    workloads: Iterable[Workload], training: bool, precision: str | None, arch: str | None
) -> set[Variant]:
    """Every kernel on offer for these products at any M. Which is fastest varies by GPU."""
    check_options(None, precision=precision)
    device, precision = _target(arch), precision or modes.allowed_precision()
    runs = {it for it in workloads if HOPPER.includes(device.arch) or type(it) not in _HOPPER_ONLY}
    plans = (plan for it in runs for plan in _plans(it, training, precision, device))
    return {step.variant for plan in plans for step in execution.steps(plan).values()}


def build(variants: set[Variant]) -> int:
    try:
        failures = workers.store_all(variants)
    except OSError as error:
        raise GemmladderError(
            f"the kernels could not be stored ({error}): "
            "set GEMMLADDER_CACHE_DIR to a folder of your own"
        ) from None
    if failures:
        raise GemmladderError(
            f"{len(failures)} of {len(variants)} kernels could not be stored: {failures[0]}"
        )
    return len(variants)


def _plans(
    workload: Workload, training: bool, precision: str | None, device: Device
) -> Iterator[Plan]:
    problems = list(workload.problems(1, training))  # which raises if no call could ever work
    for m in _PITCHES if isinstance(workload, Dense) and workload.layout[0] == "c" else _TOKENS:
        with contextlib.suppress(ArgumentError):  # too large at this M, so no call can need it
            problems += workload.problems(m, training)
    for problem in problems:
        if isinstance(workload, Quantized):  # it has no candidates to choose from
            yield quantization.plan(problem, workload.block, device)
        elif precision and type(workload) is Dense and workload.dtype == torch.float32:
            yield from _candidates(problem._replace(precision=precision), device)
        else:
            yield from _candidates(problem, device)


def _candidates(problem: Problem, device: Device) -> Iterator[Plan]:
    # Choices that differ only in their run-time settings share a kernel.
    distinct = {
        (it.lesson, *it.tile.items(), it.transposed, it.settings.get("SLICES", 1) > 1): it
        for asked in (problem, problem._replace(precision=None, batch_invariant=True))
        for it in planner.candidates(asked, device)
    }
    return (planner.plan(problem, device, choice) for choice in distinct.values())


def _workloads_of(model: nn.Module, dtypes: Sequence[torch.dtype] | None) -> Iterator[Workload]:
    for module in survey.modules_of(model).values():
        if isinstance(module, Fp8Linear):
            for dtype in dtypes or [module.weight.dtype]:
                yield from _fp8_uses(module, dtype)
        for held in module.parameters(recurse=False):
            if isinstance(held, FourBitWeight) and held.ndim == 2 and held.numel():
                yield from (_four_bit_use(module, held, it) for it in dtypes or [held.dtype])
            elif isinstance(held, QuantizedWeight) and held.ndim == 3 and held.numel():
                for dtype in set(dtypes or [held.dtype]) & {torch.float16, torch.bfloat16}:
                    for use in _uses_as_experts(module, held, dtype):
                        yield from _with_quantized(use, held)
        for weight in survey.matrices_of(module):
            for dtype in dtypes or [weight.dtype]:
                if dtype in modes.FLOATS and weight.numel():
                    yield from _uses(module, weight, dtype)
                    if dtype.itemsize == 2 and weight.ndim == 3:
                        yield from _uses_as_experts(module, weight, dtype)
        if isinstance(module, FusedMlp) and (fusion := module.gated_fusion):
            down, gate = (getattr(module, name).weight for name in (fusion.down, fusion.gate))
            for dtype in set(dtypes or [down.dtype]).intersection(modes.FLOATS):
                if isinstance(gate, Fp8Weight):  # which applies the activation by itself
                    n, k = gate.shape
                    yield Scaled(n, k, dtype, activation=fusion.activation, block=gate.block)
                    continue
                it = Gated(down.shape[1], down.shape[0], dtype, activation=fusion.activation)
                yield _in_four_bits(it, gate) if isinstance(gate, FourBitWeight) else it


def _uses(module: nn.Module, weight: Tensor, dtype: torch.dtype) -> Iterator[Workload]:
    """The forward products that `module` may compute with `weight`, cast to `dtype`."""
    rows, columns = weight.shape[-2:]
    if not isinstance(module, nn.Linear):  # only its forward knows which way round, and the bias
        for bias in (None, dtype):
            yield Dense(rows, columns, dtype, "rc", bias)
            yield Dense(columns, rows, dtype, "rr", bias)
        return
    yield (it := Dense(rows, columns, dtype, bias=None if module.bias is None else dtype))
    if isinstance(module, Linear):  # which never narrows its bias
        it = replace(it, bias=torch.float32) if it.bias and dtype != weight.dtype else it
        yield from (it, replace(it, activation=module.activation))


def _uses_as_experts(module: nn.Module, weight: Tensor, dtype: torch.dtype) -> Iterator[Grouped]:
    """The grouped products of a batch of weights. Only transformers' say which way round."""
    groups, rows, columns = weight.shape
    ways = {
        False: Grouped(rows, columns, dtype, "rc", groups=groups),
        True: Grouped(columns, rows, dtype, "rr", groups=groups),
    }
    if not hasattr(module, "is_concatenated"):
        yield from ways.values()
        return
    from gemmladder.pytorch.experts import fused_activation  # this model has imported transformers

    yield (it := ways[bool(module.is_transposed)])
    if weight is not module.down_proj and (activation := fused_activation(module)):
        yield replace(it, activation=activation)


def _with_quantized(use: Grouped, weight: QuantizedWeight) -> Iterator[Workload]:
    weight = weight.as_packed() if isinstance(weight, Transposed) else weight
    it = QuantizedGroups(use.n, use.k, use.dtype, activation=use.activation, groups=use.groups)
    if isinstance(weight, Fp8Weight):
        yield Quantized(it.k, it.dtype, "row")
        yield replace(it, format=weight.block)
    elif isinstance(weight, FourBitWeight):
        dtype = it.dtype if weight.mxfp4 else weight.dtype
        yield replace(it, format=weight.packing_of(weight.shape, dtype))


def _fp8_uses(layer: Fp8Linear, dtype: torch.dtype) -> Iterator[Workload]:
    n, k, bias = layer.out_features, layer.in_features, layer.bias
    if n and k:
        bias_type = None if bias is None else dtype if bias.dtype == dtype else torch.float32
        yield Quantized(k, dtype, input_block(layer.block))
        yield Scaled(n, k, dtype, bias=bias_type, activation=layer.activation, block=layer.block)


def _four_bit_use(module: nn.Module, weight: FourBitWeight, dtype: torch.dtype) -> Workload:
    (n, k), bias = weight.shape, getattr(module, "bias", None)
    bias_type = None if bias is None else dtype if bias.dtype == dtype else torch.float32
    activation = module.activation if isinstance(module, Linear) else None
    return _in_four_bits(Dense(n, k, dtype, bias=bias_type, activation=activation), weight)


def _in_four_bits(it: Dense, weight: FourBitWeight) -> Workload:
    """With an input of another type, the weight is decoded for the dense product."""
    _, _, group, mxfp4, dtype = weight.packing_of(weight.shape, weight.dtype)
    if it.dtype != dtype and not (mxfp4 and it.dtype.itemsize == 2):
        return it
    return FourBit(**vars(it), group=group, mxfp4=mxfp4, gated=isinstance(it, Gated))


def _target(arch: str | None) -> Device:
    if arch is None and torch.cuda.is_available():
        return gpu.describe(torch.cuda.current_device())
    return replace(H100, arch=arch_name(arch or H100.arch))


def _listed(values: Sequence[Any]) -> Sequence[Any]:
    return [values] if isinstance(values, str | torch.dtype) else values
